//! Finds an adapter's two matrices among the stored tensors, and its scale.

use super::{TrainedModel, entry::Adapter};
use crate::{
    Error, Result,
    peft::{self, LayerKind, Matrix},
};

impl TrainedModel<'_> {
    /// The adapter that `matrix` is part of.
    pub(super) fn adapter(&self, matrix: Matrix) -> Result<Adapter<'_>> {
        let Matrix { layer, kind, .. } = matrix;
        let find = |ending: &str| self.tensors.get_key_value(&format!("{layer}.{ending}"));
        let not_a_pair = || {
            Error::invalid(format_args!("the adapter of {layer:?} is not two matrices that fit"))
        };
        let (down, down_spec) = find(kind.down()).ok_or_else(not_a_pair)?;
        let (up, up_spec) = find(kind.up()).ok_or_else(not_a_pair)?;
        let (&[rank, inputs], &[outputs, up_rank]) = (&down_spec.shape[..], &up_spec.shape[..])
        else {
            return Err(not_a_pair());
        };
        if rank != up_rank || rank == 0 {
            return Err(not_a_pair());
        }
        Ok(Adapter {
            kind,
            down,
            up,
            rank,
            scale: self.alpha_of(layer, rank)? / rank as f64,
            product_shape: [outputs, inputs],
            is_transposed: kind == LayerKind::Embedding,
        })
    }

    fn alpha_of(&self, layer: &str, rank: usize) -> Result<f64> {
        let Some(lora) = &self.provenance.settings.lora else {
            return Err(Error::invalid(
                "the checkpoint does not say how its adapters are applied; export their tensors \
                 with `--trainable-only`",
            ));
        };
        let peft = self.provenance.peft.as_ref();
        let unmergeable = peft.map_or_else(|| lora.unsupported.clone(), peft::Config::unmergeable);
        if !unmergeable.is_empty() {
            return Err(Error::invalid(format_args!(
                "the adapter uses {unmergeable:?}, which rekindle does not implement; merge it with PEFT"
            )));
        }
        let Some(config) = peft else {
            return Ok(lora.alphas.get(layer).copied().unwrap_or(lora.alpha));
        };
        let layer = peft::without_prefix(layer);
        if !config.adapts(layer) {
            return Err(Error::invalid(format_args!(
                "the adapter has matrices for {layer:?}, which its configuration does not target, so \
                 PEFT would ignore them; correct the configuration, and import it again"
            )));
        }
        config.alpha_of(layer, rank).ok_or_else(|| {
            Error::invalid(format_args!(
                "{layer:?} matches several keys of `alpha_pattern`, and the checkpoint does not have \
                 their order; import the adapter again"
            ))
        })
    }
}
