//! Low-rank adapters, as PEFT has them.

use std::{cell::RefCell, collections::BTreeSet};

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use rekindle_weights::{
    LoraSettings,
    peft::{self, LayerKind, Matrix, selects},
};

use crate::{Dropout, Linear, path::wide_dtype};

thread_local! {
    /// That of the innermost `Lora::apply` on this thread.
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// LoRA: gives some of a model's [`linear`](crate::linear) layers an adapter as they are built.
///
/// A layer then computes `x Wᵀ + b + (alpha / rank) · dropout(x) Aᵀ Bᵀ`. Names, first values and
/// scaling are PEFT's: `A` is the layer's `lora_A.weight`, and `B` its `lora_B.weight`, which starts
/// as zeros. Adapters of a 16-bit model are `f32`. The model's own weights stay trainable until you
/// freeze those that [are not adapters](Self::is_adapter).
///
/// ```
/// use rekindle_nn::candle_core::{DType, Device};
/// use rekindle_nn::candle_nn::{VarBuilder, VarMap};
/// use rekindle_nn::{Lora, linear};
///
/// let vars = VarMap::new();
/// let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
/// Lora::new(8, ["q_proj"]).alpha(16.).apply(|| {
///     linear(64, 64, builder.pp("attention.q_proj"))?;
///     linear(64, 64, builder.pp("attention.k_proj"))
/// })?;
///
/// let mut adapters = Vec::from_iter(vars.data().lock().unwrap().keys().cloned());
/// adapters.retain(|name| Lora::is_adapter(name));
/// adapters.sort();
/// assert_eq!(adapters, ["attention.q_proj.lora_A.weight", "attention.q_proj.lora_B.weight"]);
/// # Ok::<(), rekindle_nn::candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
    dropout: Option<Dropout>,
}

/// One layer's two matrices.
#[derive(Clone, Debug)]
pub struct Adapter {
    down: Linear,
    pub up: Linear,
    scale: f64,
    dropout: Option<Dropout>,
}

struct Scope {
    lora: Lora,
    /// The name of each linear layer that has been built.
    layers: BTreeSet<String>,
}

/// Puts the outer scope back, also if building the model panics.
struct OuterScope(Option<Scope>);

impl Lora {
    /// A target selects the layers whose name it is, or ends with after a dot: `q_proj` selects
    /// `layers.0.self_attn.q_proj`.
    pub fn new(rank: usize, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let targets = targets.into_iter().map(Into::into).collect();
        Self { rank, alpha: 8., targets, dropout: None }
    }

    /// An adapter's output is scaled by `alpha / rank`. By default it is 8, as in PEFT.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Applies this to each adapter's input. It is off in a model whose adapters are not variables,
    /// such as one that is built for evaluation from detached weights.
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Runs `build`, and adapts the selected layers that it makes on this thread.
    ///
    /// # Errors
    ///
    /// If `build` fails, the rank is 0, or there is no target or one that selects no layer.
    pub fn apply<M>(&self, build: impl FnOnce() -> Result<M>) -> Result<M> {
        if self.rank == 0 || self.targets.is_empty() || !self.alpha.is_finite() {
            bail!(
                "LoRA needs a rank of 1 or more, a finite alpha and a target, and has {}, {} and {:?}",
                self.rank,
                self.alpha,
                self.targets
            );
        }
        let scope = Scope { lora: self.clone(), layers: BTreeSet::new() };
        let _outer = OuterScope(SCOPE.replace(Some(scope)));
        let model = build()?;
        let layers = SCOPE.take().map(|scope| scope.layers).unwrap_or_default();
        for target in &self.targets {
            if !layers.iter().any(|layer| selects(target, layer)) {
                let endings = layers.iter().filter_map(|layer| layer.rsplit('.').next());
                bail!(
                    "the LoRA target `{target}` selects no layer; those built with rekindle's `linear` \
                     end in {:?}, and candle's cannot be adapted",
                    Vec::from_iter(BTreeSet::from_iter(endings))
                );
            }
        }
        Ok(model)
    }

    /// Whether a parameter of this name is one of an adapter's two matrices.
    pub fn is_adapter(name: &str) -> bool {
        peft::is_adapter(name)
    }

    fn build_adapter(
        &self,
        in_dim: usize,
        out_dim: usize,
        builder: &VarBuilder<'_>,
    ) -> Result<Adapter> {
        // In 16 bits, the small updates of a fine-tune would be rounded away.
        let builder = builder.to_dtype(wide_dtype(builder.dtype()));
        let bound = 1. / (in_dim as f64).sqrt();
        let uniform = Init::Uniform { lo: -bound, up: bound };
        let down =
            builder.get_with_hints((self.rank, in_dim), LayerKind::Linear.down(), uniform)?;
        let up = builder.get_with_hints(
            (out_dim, self.rank),
            LayerKind::Linear.up(),
            Init::Const(0.),
        )?;
        Ok(Adapter {
            dropout: self.dropout.clone().filter(|_| down.track_op()),
            down: Linear::new(down, None),
            up: Linear::new(up, None),
            scale: self.alpha / self.rank as f64,
        })
    }
}

impl Adapter {
    /// `scale · dropout(x) Aᵀ`. The scale goes here, where the tensor is smallest.
    pub fn project_down(&self, xs: &Tensor) -> Result<Tensor> {
        let mut xs = xs.to_dtype(self.down.weight().dtype())?;
        if let Some(dropout) = &self.dropout {
            xs = dropout.forward(&xs, true)?;
        }
        self.down.forward(&xs)? * self.scale
    }
}

impl Drop for OuterScope {
    fn drop(&mut self) {
        SCOPE.set(self.0.take());
    }
}

/// The adapter of the layer that `builder` names, if it is being built within [`Lora::apply`].
pub fn adapter_for(
    in_dim: usize,
    out_dim: usize,
    builder: &VarBuilder<'_>,
) -> Result<Option<Adapter>> {
    let layer = builder.prefix();
    let lora = SCOPE.with_borrow_mut(|scope| {
        let scope = scope.as_mut()?;
        scope.layers.insert(layer.clone());
        Some(scope.lora.clone())
    });
    match lora {
        Some(lora) if lora.targets.iter().any(|target| selects(target, &layer)) => {
            lora.build_adapter(in_dim, out_dim, builder).map(Some)
        }
        _ => Ok(None),
    }
}

/// If `name` is an adapter's first matrix within [`Lora::apply`]: its layer, and its settings.
pub fn adapter_being_built(name: &str) -> Option<(&str, LoraSettings)> {
    let layer = Matrix::parse(name).filter(|matrix| matrix.is_down)?.layer;
    let lora = SCOPE.with_borrow(|scope| scope.as_ref().map(|scope| scope.lora.clone()))?;
    let dropout = lora.dropout.as_ref().map_or(0., Dropout::probability);
    let mut settings = LoraSettings::new(lora.alpha, dropout);
    settings.targets = lora.targets.into_iter().collect();
    Some((layer, settings))
}
