//! A copy of a state in memory, which stands in for a checkpoint.

use std::collections::BTreeMap;

use candle_core::Tensor;
use rekindle_state::{
    MODEL, RestoreOptions, Stateful,
    raw::{JsonText, Live, LiveComponent, Outline, Plan, StoredComponent, StoredTensor},
};

use super::Failure;

/// How many bytes of a tensor are read at a time.
const CHUNK_SIZE: usize = 1 << 20;

#[derive(Default)]
pub struct Replica {
    outline: Outline,
    /// By component, and then by tensor; `None` is the component's value.
    parts: BTreeMap<(String, Option<String>), Part>,
}

#[derive(PartialEq)]
enum Part {
    Value(JsonText),
    Tensor { shape: Vec<usize>, bytes: Vec<u8> },
}

impl Replica {
    pub fn of(state: &impl Stateful) -> Result<Self, Failure> {
        let mut replica = Self::default();
        for (name, component) in Live::of(state)?.components {
            replica.add_component(name, component)?;
        }
        Ok(replica)
    }

    fn add_component(&mut self, name: String, live: LiveComponent) -> Result<(), Failure> {
        let value = live.value.map(|value| value.json);
        if let Some(value) = &value {
            self.parts.insert((name.clone(), None), Part::Value(value.clone()));
        }

        let mut tensors = BTreeMap::new();
        for (tensor_name, entry) in live.tensors {
            let shape = entry.tensor.dims().to_vec();
            let bytes = read_bytes(&entry.tensor)?;
            let stored = StoredTensor {
                role: entry.role,
                dtype: entry.tensor.dtype(),
                shape: shape.clone(),
                // Tied names that disagree show up in the comparison, so no hash is needed.
                content: 0,
            };
            tensors.insert(tensor_name.clone(), stored);
            self.parts.insert((name.clone(), Some(tensor_name)), Part::Tensor { shape, bytes });
        }

        let stored = StoredComponent {
            kind: live.kind,
            settings: live.settings,
            value,
            tensors,
            ..StoredComponent::default()
        };
        self.outline.components.insert(name, stored);
        Ok(())
    }

    /// Restores `state` through the same plan as a checkpoint would.
    pub fn restore(&self, state: &mut impl Stateful) -> Result<(), Failure> {
        let mut plan = Plan::new(&Live::of(state)?, &self.outline, &RestoreOptions::new())?;
        for target in plan.begin()? {
            let key = (target.component, Some(target.name));
            if let Some(Part::Tensor { bytes, .. }) = self.parts.get(&key) {
                rekindle_device::write(&target.tensor, 0, bytes)?;
            }
        }
        plan.finish(state)?;
        Ok(())
    }

    /// Of the parts that differ, the likeliest cause, as `component` or `component:tensor`.
    pub fn first_difference(&self, other: &Self) -> Option<String> {
        let keys = self.parts.keys().chain(other.parts.keys());
        let differing = keys.filter(|key| self.parts.get(key) != other.parts.get(key));
        let (component, tensor) = differing.min_by_key(|key| (report_order(&key.0), *key))?;
        match tensor {
            Some(tensor) => Some(format!("{component}:{tensor}")),
            None => Some(component.clone()),
        }
    }
}

/// A difference anywhere else spreads to the model, the optimizer and the loop within the step, so
/// they are rarely its cause and come last.
fn report_order(component: &str) -> u8 {
    match component {
        MODEL => 1,
        "optimizer" => 2,
        "loop" => 3,
        _ => 0,
    }
}

fn read_bytes(tensor: &Tensor) -> rekindle_state::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut scratch = Vec::new();
    let append = |chunk: &[u8]| -> rekindle_state::Result<()> {
        bytes.extend_from_slice(chunk);
        Ok(())
    };
    rekindle_device::for_each_chunk(tensor, CHUNK_SIZE, &mut scratch, append)?;
    Ok(bytes)
}
