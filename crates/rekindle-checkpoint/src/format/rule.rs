//! A rule for keeping checkpoints, as a store records it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Last(usize),
    EverySteps(u64),
    Lowest(usize, String),
    Highest(usize, String),
}

impl Rule {
    pub fn metric(&self) -> Option<&str> {
        match self {
            Self::Lowest(_, metric) | Self::Highest(_, metric) => Some(metric),
            Self::Last(_) | Self::EverySteps(_) => None,
        }
    }

    /// Of two values of its metric, the one with the lower cost is the better.
    pub fn cost(&self, value: f64) -> f64 {
        if matches!(self, Self::Highest(..)) { -value } else { value }
    }

    /// Whether it keeps all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Lowest(count, metric), Self::Lowest(other_count, other_metric))
            | (Self::Highest(count, metric), Self::Highest(other_count, other_metric)) => {
                metric == other_metric && count >= other_count
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Last(count) => write!(f, "keep the last {count}"),
            Self::EverySteps(steps) => write!(f, "keep one every {steps} steps"),
            Self::Lowest(count, metric) => write!(f, "keep the {count} with the lowest {metric:?}"),
            Self::Highest(count, metric) => {
                write!(f, "keep the {count} with the highest {metric:?}")
            }
        }
    }
}
