//! Which optimizer it is, and each group's settings under our names.

use rekindle_checkpoint::{ErrorKind, Result, raw::error};
use rekindle_state::raw::{Json, encode};
use serde_json::json;

use super::WAY_OUT;
use crate::item::Item;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Before 2.6, PyTorch does not record whether the weight decay is decoupled.
    Adam {
        decoupled: Option<bool>,
    },
    Sgd,
}

impl Method {
    /// A state dict does not name its class, but no other optimizer has these settings.
    pub fn of(groups: &[Item]) -> Result<Self> {
        let of_group = |group: &Item| {
            let has = |key| group.get(key).is_some();
            let decoupled =
                has("decoupled_weight_decay").then(|| group.is_set("decoupled_weight_decay"));
            let adam = (has("amsgrad") && has("betas")).then_some(Self::Adam { decoupled });
            let sgd = (has("nesterov") && has("dampening")).then_some(Self::Sgd);
            adam.or(sgd).filter(|_| !group.is_set("maximize"))
        };
        let first = groups.first().and_then(of_group);
        first.filter(|_| groups.iter().all(|group| of_group(group) == first)).ok_or_else(|| {
            let message =
                format_args!("the optimizer is not a minimising Adam, AdamW or SGD; {WAY_OUT}");
            error(ErrorKind::Unsupported, message)
        })
    }

    pub fn kind(self) -> Option<&'static str> {
        match self {
            Self::Adam { decoupled } => decoupled.map(|is| if is { "adamw" } else { "adam" }),
            Self::Sgd => Some("sgd"),
        }
    }

    pub fn keeps(self, tensor: &str) -> bool {
        match self {
            Self::Adam { .. } => matches!(tensor, "exp_avg" | "exp_avg_sq" | "max_exp_avg_sq"),
            Self::Sgd => tensor == "momentum_buffer",
        }
    }

    /// A scheduler overwrites `lr`, and perhaps the momentum; ours start from the base rate.
    pub fn settings(self, group: &Item) -> Result<Json> {
        let base_rate = ["max_lr", "initial_lr", "lr"].into_iter().find_map(|key| group.get(key));
        let is_cycled = group.get("max_momentum").is_some();
        let beta = |index| group.get("betas").and_then(|betas| betas.items().get(index));
        let (switch, own) = match self {
            Self::Adam { .. } => (
                "amsgrad",
                vec![
                    ("beta1", beta(0).filter(|_| !is_cycled)),
                    ("beta2", beta(1)),
                    ("eps", group.get("eps")),
                ],
            ),
            Self::Sgd => {
                let momentum = group.get("momentum").filter(|_| !is_cycled);
                ("nesterov", vec![("momentum", momentum), ("dampening", group.get("dampening"))])
            }
        };
        let mut settings = json!({ switch: group.is_set(switch) });
        for (name, item) in
            [("lr", base_rate), ("weight_decay", group.get("weight_decay"))].into_iter().chain(own)
        {
            if let Some(number) = item.map_or(Ok(None), Item::number)? {
                settings[name] = encode(&number).unwrap_or_default();
            }
        }
        Ok(settings)
    }
}
