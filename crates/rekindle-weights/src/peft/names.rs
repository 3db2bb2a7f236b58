//! The names that PEFT saves an adapter's tensors under.

/// What PEFT puts before the names of the model that it wraps. Build a model under
/// `builder.pp(PREFIX)`, and an imported adapter fits it.
pub const PREFIX: &str = "base_model.model";
/// The part of a name that marks a linear layer's first matrix.
pub const DOWN_MODULE: &str = "lora_A";
/// The part of a name that marks a linear layer's second matrix.
pub const UP_MODULE: &str = "lora_B";

/// The kinds of layer that can have an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// Its weight is `(outputs, inputs)`, and the adapter adds `B A` to that.
    Linear,
    /// Its table is `(inputs, outputs)`, and the adapter adds the transpose of `B A` to that.
    Embedding,
}

impl LayerKind {
    /// The name, within its layer, of the matrix `A` of shape `(rank, inputs)`.
    pub fn down(self) -> &'static str {
        match self {
            Self::Linear => "lora_A.weight",
            Self::Embedding => "lora_embedding_A",
        }
    }

    /// The name, within its layer, of the matrix `B` of shape `(outputs, rank)`.
    pub fn up(self) -> &'static str {
        match self {
            Self::Linear => "lora_B.weight",
            Self::Embedding => "lora_embedding_B",
        }
    }
}

/// What the name of one of an adapter's two matrices says.
///
/// ```
/// use rekindle_weights::peft::Matrix;
///
/// let matrix = Matrix::parse("attention.q_proj.lora_A.weight").expect("it is an adapter's");
/// assert_eq!(matrix.layer, "attention.q_proj");
/// assert!(matrix.is_down);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matrix<'a> {
    /// The layer that it adapts.
    pub layer: &'a str,
    /// What kind of layer that is.
    pub kind: LayerKind,
    /// Whether it is `A`, and not `B`.
    pub is_down: bool,
}

impl<'a> Matrix<'a> {
    /// Returns `None` for the name of any other tensor.
    pub fn parse(name: &'a str) -> Option<Self> {
        for kind in [LayerKind::Linear, LayerKind::Embedding] {
            for (ending, is_down) in [(kind.down(), true), (kind.up(), false)] {
                if selects(ending, name) {
                    let layer = name[..name.len() - ending.len()].trim_end_matches('.');
                    return Some(Self { layer, kind, is_down });
                }
            }
        }
        None
    }
}

/// Whether a tensor of this name is one of an adapter's two matrices.
pub fn is_adapter(name: &str) -> bool {
    Matrix::parse(name).is_some()
}

/// Whether `name` is `target`, or ends with it after a dot. That is how PEFT selects layers.
pub fn selects(target: &str, name: &str) -> bool {
    name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// A name without [`PREFIX`], as the model has it before PEFT wraps it.
pub fn without_prefix(name: &str) -> &str {
    let rest = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_prefix('.'));
    rest.unwrap_or(name)
}
