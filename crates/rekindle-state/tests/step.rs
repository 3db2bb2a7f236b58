//! Asking our own types for the step costs nothing, and the answer agrees with the description.

use rekindle_state::{Components, Restored, Result, Settings, State, Stateful, Value, raw::Live};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Deserialize)]
struct NeverEncoded;

impl Serialize for NeverEncoded {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        panic!("a value was encoded only to find the step");
    }
}

/// A type of a user's, which leaves `current_step` to the default.
struct Own<T>(Option<u64>, T);

impl<T: Serialize + for<'a> Deserialize<'a>> Stateful for Own<T> {
    fn state(&self) -> Result<State> {
        let state = State::new().value(&self.1);
        Ok(match self.0 {
            Some(step) => state.step(step),
            None => state,
        })
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn values_and_settings_are_not_encoded_to_find_the_step() -> Result<()> {
    let state = || {
        Components::new()
            .with("value", Value(NeverEncoded))
            .with("settings", Settings(NeverEncoded))
            .with_private("private", Value(NeverEncoded))
            .with("own", Own(Some(3), 0))
    };
    assert_eq!(state().current_step()?, 3);
    assert_eq!(state().with_step(&mut 2).current_step()?, 2);
    Ok(())
}

#[test]
fn the_step_is_that_of_the_whole_description() -> Result<()> {
    let steps = [None, Some(0), Some(2), Some(5)];
    for base in steps {
        for inner in steps {
            for part in steps {
                for name in ["part", "step"] {
                    let base = Components::extending(Own(base, 0)).with("inner", Own(inner, 0));
                    let state = Components::extending(base).with(name, Own(part, 0));
                    assert_eq!(state.current_step()?, Live::of(&state)?.step.unwrap_or(0));
                }
            }
        }
    }
    Ok(())
}
