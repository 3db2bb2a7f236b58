use serde::{Deserialize, Serialize};
use serde_json::Value;
use subprocess::Exec;

use crate::deadline::{Deadline, side_by_side};

/// ccache or sccache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompilerCache {
    /// Which of them.
    pub name: String,
    /// The compiles that it has answered.
    pub hits: u64,
    /// Those that it has had to run.
    pub misses: u64,
    /// The share of hits, from 0 to 1, once it has been used.
    pub hit_rate: Option<f64>,
    /// Why it gave no figures.
    pub error: Option<String>,
}

type Counter = fn(&str) -> Option<(u64, u64)>;

impl CompilerCache {
    pub(super) fn ask_all(deadline: Deadline) -> Vec<Self> {
        let known: [(&str, &[&str], Counter); 2] = [
            ("ccache", &["--print-stats"], ccache),
            ("sccache", &["--show-stats", "--stats-format=json"], sccache),
        ];
        let installed = known.into_iter().filter(|(name, ..)| which::which(name).is_ok());
        side_by_side(installed, |(name, arguments, count)| {
            let output = deadline
                .succeed(Exec::cmd(name).args(arguments))
                .map_err(|why| format!("{name} {why}"));
            match output.and_then(|output| {
                count(&output.stdout).ok_or(format!("{name} printed no statistics"))
            }) {
                Ok((hits, misses)) => {
                    let hit_rate = (hits > 0 || misses > 0)
                        .then(|| hits as f64 / (hits as f64 + misses as f64));
                    Self { name: name.into(), hits, misses, hit_rate, error: None }
                }
                Err(error) => Self { name: name.into(), error: Some(error), ..Self::default() },
            }
        })
    }
}

fn ccache(statistics: &str) -> Option<(u64, u64)> {
    let count = |key: &str| {
        statistics.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u64>().ok())
    };
    Some((
        count("direct_cache_hit")?.saturating_add(count("preprocessed_cache_hit")?),
        count("cache_miss")?,
    ))
}

fn sccache(statistics: &str) -> Option<(u64, u64)> {
    let json: Value = serde_json::from_str(statistics).ok()?;
    let count = |key: &str| {
        let by_language = json["stats"][key]["counts"].as_object()?;
        Some(by_language.values().filter_map(Value::as_u64).fold(0, u64::saturating_add))
    };
    count("cache_hits").zip(count("cache_misses"))
}
