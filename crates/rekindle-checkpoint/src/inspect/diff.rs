use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};
use rekindle_state::raw::{Json, canonical, compare, memory};
use serde::Serialize;

use crate::{Checkpoint, Result, TensorInfo, format::manifest::Component, load::Name};

/// How one checkpoint, `a`, differs from another, `b`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The kinds, settings and values that differ.
    pub values: Vec<ValueDiff>,
    /// The tensors that differ.
    pub tensors: Vec<TensorDiff>,
    /// How many tensors have the same bits in both.
    pub equal_tensors: usize,
}

/// A kind, a setting or part of a value that differs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ValueDiff {
    /// Such as `optimizer.lr` or `sampler.offset`.
    pub name: String,
    /// What the first checkpoint has, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub a: Option<serde_json::Value>,
    /// What the second has, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub b: Option<serde_json::Value>,
}

/// A tensor that differs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// As `component:tensor`.
    pub name: String,
    /// The tensor in the first checkpoint, if it is there.
    pub a: Option<TensorInfo>,
    /// The tensor in the second, if it is there.
    pub b: Option<TensorInfo>,
    /// The largest change of one element, if both have one shape and candle can read the dtypes.
    pub max_abs: Option<f64>,
    /// Likewise `‖b − a‖₂ / ‖a‖₂`.
    pub relative_l2: Option<f64>,
}

impl Diff {
    /// Whether the two hold the same state, bit for bit.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.tensors.is_empty()
    }
}

impl Checkpoint {
    /// Compares this checkpoint with `b`, which may be in another store. Only tensors whose
    /// checksums differ are read, a few at a time.
    pub fn diff(&self, b: &Self) -> Result<Diff> {
        let (a, b) = (&self.stored, &b.stored);
        let manifests = [&a.manifest, &b.manifest];
        let mut diff = Diff::default();
        for name in BTreeSet::from_iter(manifests.iter().flat_map(|m| m.components.keys())) {
            diff.add_values(name, manifests.map(|manifest| manifest.components.get(name)));
        }

        let entry = |(component, name): Name| {
            let [a, b] = manifests.map(|m| m.tensor(component, name).map(TensorInfo::new));
            TensorDiff {
                name: format!("{component}:{name}"),
                a,
                b,
                max_abs: None,
                relative_l2: None,
            }
        };
        let names = manifests.iter().flat_map(|m| m.tensors()).map(|(c, name, _)| (c, name));
        let mut to_read = Vec::new();
        for name in BTreeSet::from_iter(names) {
            match manifests.map(|manifest| manifest.tensor(name.0, name.1)) {
                [Some(a), Some(b)] if a.is_known_to_equal(b) => diff.equal_tensors += 1,
                [Some(a), Some(b)] if a.shape == b.shape => to_read.push(name),
                _ => diff.tensors.push(entry(name)),
            }
        }
        a.check_files(to_read.iter().copied())?;
        b.check_files(to_read.iter().copied())?;
        let meter = a.storage.meter(false, a.size_of(&to_read) + b.size_of(&to_read));
        for batch in a.batches(&to_read) {
            let pairs = a.load(batch, &Device::Cpu, &meter)?.into_iter();
            for ((a, b), name) in pairs.zip(b.load(batch, &Device::Cpu, &meter)?).zip(batch) {
                // The checksums also differ when one tensor is sliced in two ways.
                if a.dtype() == b.dtype() && memory::hash(&a)? == memory::hash(&b)? {
                    diff.equal_tensors += 1;
                } else {
                    let (max_abs, relative_l2) = distance(&a, &b)?.unzip();
                    diff.tensors.push(TensorDiff { max_abs, relative_l2, ..entry(*name) });
                }
            }
        }
        diff.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(diff)
    }
}

impl Diff {
    fn add_values(&mut self, name: &str, components: [Option<&Component>; 2]) {
        let parts: [fn(&Component) -> Option<Json>; 3] =
            [|c| c.kind.clone().map(Json::from), |c| c.settings.clone(), |c| c.value.clone()];
        for part in parts {
            let [a, b] = components.map(|component| component.and_then(part).map(canonical));
            compare(name, [a.as_ref(), b.as_ref()], &mut |name, sides| {
                let differ = |[a, b]: [Option<&Json>; 2]| ValueDiff {
                    name: name.into(),
                    a: a.cloned(),
                    b: b.cloned(),
                };
                self.values.extend(sides.map(differ));
            });
        }
    }
}

/// The largest change, and the relative change in the L2 norm.
fn distance(a: &Tensor, b: &Tensor) -> Result<Option<(f64, f64)>> {
    const PIECE: usize = 1 << 18;
    if memory::is_opaque(a.dtype()) || memory::is_opaque(b.dtype()) {
        return Ok(None);
    }
    let (mut largest, mut change, mut norm) = (0f64, 0., 0.);
    for start in (0..a.elem_count()).step_by(PIECE) {
        let piece = |tensor: &Tensor| -> Result<Vec<f64>> {
            let piece =
                tensor.flatten_all()?.narrow(0, start, PIECE.min(a.elem_count() - start))?;
            Ok(memory::cast(&piece, DType::F64)?.to_vec1()?)
        };
        for (a, b) in piece(a)?.into_iter().zip(piece(b)?) {
            // Masks hold infinities, whose difference would be NaN.
            let step = if a.to_bits() == b.to_bits() { 0. } else { (b - a).abs() };
            largest = std::cmp::max_by(largest, step, f64::total_cmp);
            change += step * step;
            norm += if a.is_finite() { a * a } else { 0. };
        }
    }
    Ok(Some((largest, if change == 0. { 0. } else { (change / norm).sqrt() })))
}
