//! Writes the tensors of one safetensors file.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Tensor};
use rekindle_device::{all_finite, batches, cast};
use rekindle_state::Role;

use super::{
    TrainedModel,
    entry::{Change, Entry},
    staged::Put,
};
use crate::{Error, Result, header, stamp::Stamp};

/// Enough tensors at once to keep a source's readers busy.
const BATCH_SIZE: u64 = 64 << 20;
const CHUNK_SIZE: usize = 4 << 20;

pub struct ShardWriter<'a> {
    model: &'a TrainedModel<'a>,
    stamp: &'a Stamp,
    scratch: Vec<u8>,
    rounding: Rounding,
}

impl<'a> ShardWriter<'a> {
    pub fn new(model: &'a TrainedModel, stamp: &'a Stamp) -> Self {
        Self { model, stamp, scratch: Vec::new(), rounding: Rounding::default() }
    }

    /// Says how much of the adapters the files' dtype has lost, if it is narrow.
    pub fn rounding_note(&self) -> Option<String> {
        self.rounding.note()
    }

    /// Writes one safetensors file: its header, and then its tensors, read a batch at a time.
    pub fn write(&mut self, entries: &[Entry], put: Put) -> Result<()> {
        let listed =
            entries.iter().map(|entry| (entry.name.as_str(), entry.dtype, &entry.shape[..]));
        // transformers asks for the format.
        let metadata =
            BTreeMap::from([("format", "pt".into()), (Stamp::KEY, self.stamp.to_text())]);
        put(&header::encode(listed, &metadata)?)?;

        for batch in batches(entries, BATCH_SIZE, Entry::size) {
            let names = BTreeSet::from_iter(batch.iter().flat_map(Entry::stored_names));
            let names = Vec::from_iter(names);
            let tensors = self.model.load(&names)?;
            let loaded = names.into_iter().zip(tensors).collect();
            for entry in batch {
                let (exact, update) = entry.values(&loaded)?;
                let written = cast(&exact, entry.dtype)?;
                if let Some(update) = update {
                    self.rounding.add(&update, &exact, &written)?;
                }
                // A cast may overflow. Buffers are exempt, since a mask holds infinities on purpose.
                let is_computed =
                    entry.dtype != exact.dtype() || !matches!(entry.change, Change::None);
                self.write_tensor(entry, &written, is_computed && entry.role != Role::Buffer, put)?;
            }
        }
        Ok(())
    }

    fn write_tensor(
        &mut self,
        entry: &Entry,
        tensor: &Tensor,
        must_be_finite: bool,
        put: Put,
    ) -> Result<()> {
        rekindle_device::for_each_chunk(tensor, CHUNK_SIZE, &mut self.scratch, |chunk| {
            if must_be_finite && !all_finite(entry.dtype, chunk) {
                return Err(Error::NonFinite(format!(
                    "`{}` is not finite as {}; export it uncast, or as bf16",
                    entry.name.escape_debug(),
                    entry.dtype.as_str()
                )));
            }
            put(chunk)
        })
    }
}

/// How much of the adapters' updates a narrow dtype gets wrong.
#[derive(Default)]
struct Rounding {
    squared_updates: f64,
    squared_errors: f64,
}

impl Rounding {
    fn add(&mut self, update: &Tensor, exact: &Tensor, written: &Tensor) -> Result<()> {
        if written.dtype() != exact.dtype() {
            let error = (cast(written, exact.dtype())? - exact)?;
            self.squared_updates += sum_of_squares(update)?;
            self.squared_errors += sum_of_squares(&error)?;
        }
        Ok(())
    }

    fn note(&self) -> Option<String> {
        let share = (self.squared_errors / self.squared_updates).sqrt();
        share.is_finite().then(|| {
            format!(
                "this dtype rounds the merged weights by {:.1}% of what the adapters add to them; f32 \
                 would keep it all",
                100. * share
            )
        })
    }
}

fn sum_of_squares(matrix: &Tensor) -> Result<f64> {
    let by_row = matrix.sqr()?.sum(1)?;
    Ok(by_row.to_dtype(DType::F64)?.sum_all()?.to_scalar()?)
}
