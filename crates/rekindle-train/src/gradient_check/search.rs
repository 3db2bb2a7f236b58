//! Finds the wrong gradients among some tensors, by bisection.

use super::{
    WrongGradient,
    group::{GroupResult, GroupTest},
    model::ModelUnderTest,
};
use crate::Result;

/// Where rounding or a kink leaves a tensor undecided, it is tried at another point nearby.
const POINTS: u32 = 3;

/// With more undecided tensors than this, the others will not be decided either.
const MOST_UNCLEAR: usize = 16;

/// Every tensor that was not found to be right.
#[derive(Default)]
pub struct Findings {
    /// Each with its distance from the loss.
    pub wrong: Vec<(usize, WrongGradient)>,
    /// The finite differences of these change too much with their step.
    pub unclear: Vec<String>,
    pub unexamined: Vec<String>,
}

/// The same at one point, by the tensors' indices.
#[derive(Default)]
struct Round {
    wrong: Vec<(usize, f64)>,
    unclear: Vec<usize>,
    unexamined: Vec<usize>,
}

impl Findings {
    /// Adds the findings on the model's first `count` tensors.
    pub fn search(&mut self, model: &mut ModelUnderTest<'_>, count: usize) -> Result<()> {
        let mut round = Round { unclear: Vec::from_iter(0..count), ..Round::default() };
        for point in 0..POINTS {
            let mut suspects = round.unclear;
            round = Round::default();
            match model.move_to(point) {
                Err(_) if model.budget.spent().is_some() => round.unexamined = suspects,
                Err(error) => return Err(error),
                Ok(()) => {
                    // The faulty operation lies just after the first wrong tensor in this order.
                    suspects.sort_by_key(|&index| model.distance(index));
                    round.examine(model, &suspects)?;
                }
            }
            if round.unclear.is_empty() || !round.wrong.is_empty() || !round.unexamined.is_empty() {
                break;
            }
        }

        let name = |index| model.name(index).to_owned();
        for (index, relative_error) in round.wrong {
            self.wrong
                .push((model.distance(index), WrongGradient { name: name(index), relative_error }));
        }
        self.unclear.extend(round.unclear.into_iter().map(name));
        self.unexamined.extend(round.unexamined.into_iter().map(name));
        Ok(())
    }
}

impl Round {
    fn examine(&mut self, model: &mut ModelUnderTest<'_>, group: &[usize]) -> Result<()> {
        if self.unclear.len() > MOST_UNCLEAR {
            self.unexamined.extend(group);
            return Ok(());
        }
        match GroupTest::run(model, group) {
            Ok(GroupResult::Right) => {}
            Ok(GroupResult::Wrong { relative_error }) => {
                model.budget.note_fault();
                self.wrong.push((group[0], relative_error));
            }
            Ok(GroupResult::Unclear) if group.len() == 1 => self.unclear.push(group[0]),
            Ok(GroupResult::Unclear) => {
                let (first, second) = group.split_at(group.len() / 2);
                self.examine(model, first)?;
                self.examine(model, second)?;
            }
            Err(_) if model.budget.spent().is_some() => self.unexamined.extend(group),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
