//! The names of what a `Trainer` or accelerate saves beside the weights.

use rekindle_weights::file_name::split_number;

/// The key of the optimizer or the scheduler that a `Trainer` or accelerate has left in this file.
pub fn training_key(name: &str) -> Option<String> {
    let (stem, format) = name.split_once('.')?;
    let (kind, number) = split_number(stem);
    if !matches!(kind, "optimizer" | "scheduler") {
        return None;
    }
    match (format, number) {
        ("pt", None) | ("bin", Some(_)) => Some(stem.to_owned()),
        ("bin", None) => Some(format!("{stem}_bin")),
        _ => None,
    }
}

pub fn is_random_state(name: &str) -> bool {
    name.starts_with("rng_state") || name.starts_with("random_states_")
}

/// Whether it is one of accelerate's further models, which it numbers in the order of `prepare`.
pub fn is_further_model(key: &str) -> bool {
    split_number(key).1.is_some()
}
