//! What a file holds, as plain data.

use std::sync::Arc;

use candle_core::DType;
use rekindle_checkpoint::Result;
use rekindle_state::raw::{Json, encode, memory};

use crate::tensor::View;

pub type Text = Arc<str>;

#[derive(Clone, Debug, Default)]
pub enum Item {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Text),
    List(Vec<Item>),
    /// In the file's order. Keys that are numbers are written out.
    Dict(Vec<(Text, Item)>),
    Tensor(Arc<View>),
    /// A tensor that candle cannot hold, and why.
    Unheld(Text),
    /// Anything that only Python could rebuild, by the name of its class.
    Object(Text),
}

impl Item {
    pub fn entries(&self) -> &[(Text, Item)] {
        if let Self::Dict(entries) = self { entries } else { &[] }
    }

    pub fn items(&self) -> &[Item] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.entries().iter().find(|(name, _)| **name == *key).map(|(_, item)| item)
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn class(&self) -> Option<&str> {
        if let Self::Object(class) = self { Some(class) } else { None }
    }

    /// How it is written as a dict's key.
    pub fn key(&self) -> Text {
        match self {
            Self::Text(text) => text.clone(),
            Self::Int(number) => number.to_string().into(),
            _ => "?".into(),
        }
    }

    pub fn is_tensor(&self) -> bool {
        matches!(self, Self::Tensor(_) | Self::Unheld(_))
    }

    pub fn holds_tensors(&self) -> bool {
        self.is_tensor()
            || self.items().iter().any(Self::holds_tensors)
            || self.entries().iter().any(|(_, item)| item.holds_tensors())
    }

    pub fn is_set(&self, key: &str) -> bool {
        matches!(self.get(key), Some(Self::Bool(true)))
    }

    /// PyTorch keeps a number either plainly, or as a tensor of one element.
    pub fn number(&self) -> Result<Option<f64>> {
        Ok(match self {
            Self::Int(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Tensor(view)
                if view.shape.iter().all(|len| *len == 1) && !memory::is_opaque(view.dtype) =>
            {
                Some(memory::cast(&view.load()?, DType::F64)?.reshape(())?.to_scalar()?)
            }
            _ => None,
        })
    }

    pub fn number_at(&self, key: &str) -> Result<Option<f64>> {
        self.get(key).map_or(Ok(None), Self::number)
    }

    pub fn count_at(&self, key: &str) -> Result<Option<u64>> {
        let is_count = |number: &f64| (0.0..9e15).contains(number) && number.fract() == 0.;
        Ok(self.number_at(key)?.filter(is_count).map(|number| number as u64))
    }

    /// `None` if it is not plain data, or takes more than `budget`, which counts about in bytes.
    pub fn to_json(&self, budget: &mut usize) -> Option<Json> {
        *budget = budget.checked_sub(8 + self.text().map_or(0, str::len))?;
        Some(match self {
            Self::None => Json::Null,
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Float(value) => encode(value).ok()?,
            Self::Text(text) => (**text).into(),
            Self::List(items) => {
                items.iter().map(|item| item.to_json(budget)).collect::<Option<_>>()?
            }
            Self::Dict(entries) => {
                let entry = |(key, item): &(Text, Item)| {
                    *budget = budget.checked_sub(key.len())?;
                    Some((key.to_string(), item.to_json(budget)?))
                };
                Json::Object(entries.iter().map(entry).collect::<Option<_>>()?)
            }
            Self::Tensor(_) | Self::Unheld(_) | Self::Object(_) => return None,
        })
    }
}
