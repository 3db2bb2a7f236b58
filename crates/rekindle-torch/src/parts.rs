//! Sorts a checkpoint's content into weights, optimizers, schedulers and the rest.

use rekindle_checkpoint::Result;

use crate::{item::Item, some_of, undecided};

const USUAL_KEYS: [&str; 3] = ["state_dict", "model", "model_state_dict"];
const MAX_DEPTH: usize = 4;
const MAX_KEY: usize = 100;

/// A part, and the keys that lead to it, joined by dots.
#[derive(Clone, Debug)]
pub struct Part<'a> {
    pub path: String,
    pub item: &'a Item,
}

#[derive(Debug, Default)]
pub struct Parts<'a> {
    pub weights: Vec<Part<'a>>,
    pub optimizers: Vec<Part<'a>>,
    pub schedulers: Vec<Part<'a>>,
    pub others: Vec<Part<'a>>,
}

impl<'a> Parts<'a> {
    pub fn of(root: &'a Item) -> Self {
        let mut parts = Self::default();
        parts.add(Part { path: String::new(), item: root }, 0);
        parts
    }

    fn add(&mut self, part: Part<'a>, depth: usize) {
        let item = part.item;
        let list = if part.is_rng() {
            &mut self.others
        } else if item.get("param_groups").is_some() && item.get("state").is_some() {
            &mut self.optimizers
        } else if is_scheduler(item) {
            &mut self.schedulers
        } else if is_state_dict(item) {
            &mut self.weights
        } else if depth < MAX_DEPTH && !item.is_tensor() && (depth == 0 || holds_parts(item)) {
            let items = item.items().iter().zip(0..).map(|(item, index)| (index.to_string(), item));
            let entries = item
                .entries()
                .iter()
                .map(|(key, item)| (key.chars().take(MAX_KEY).collect(), item));
            for (key, item) in items.chain(entries) {
                let path = if depth == 0 { key } else { format!("{}.{key}", part.path) };
                self.add(Part { path, item }, depth + 1);
            }
            return;
        } else {
            &mut self.others
        };
        list.push(part);
    }

    pub fn take_weights(&mut self, root: &Item, key: Option<&str>) -> Result<Part<'a>> {
        let is_usual = |part: &&Part| USUAL_KEYS.contains(&part.key());
        let usual =
            Vec::from_iter(self.weights.iter().filter(is_usual).map(|part| part.path.clone()));
        // Any other dict of tensors, such as a moving average, must not stand in for such a model.
        let mut models = self.others.iter().filter(is_usual).map(|part| part.item).chain([root]);
        if let Some(class) =
            models.find_map(Item::class).filter(|_| key.is_none() && usual.is_empty())
        {
            let others = some_of(self.weights.iter().map(|part| &part.path));
            let or = if self.weights.is_empty() {
                String::new()
            } else {
                format!(", or take {others} with `--weights-key`")
            };
            return Err(undecided(format_args!(
                "the source holds a whole {class:?}, which only Python can rebuild; save its `state_dict()`{or}"
            )));
        }
        let key = key.or(if let [only] = &usual[..] { Some(only) } else { None });
        take(&mut self.weights, key, "weights")?.ok_or_else(|| {
            undecided(format_args!(
                "the source holds no dict of tensors, but [{}]; save the model's `state_dict()`",
                some_of(self.others.iter().chain(&self.optimizers).map(|part| &part.path))
            ))
        })
    }

    pub fn take_optimizer(&mut self, key: Option<&str>) -> Result<Option<Part<'a>>> {
        take(&mut self.optimizers, key, "optimizer")
    }
}

impl Part<'_> {
    pub fn key(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    pub fn is_rng(&self) -> bool {
        self.key().split('_').any(|word| word.eq_ignore_ascii_case("rng"))
    }
}

fn take<'a>(parts: &mut Vec<Part<'a>>, key: Option<&str>, what: &str) -> Result<Option<Part<'a>>> {
    let found = some_of(parts.iter().map(|part| &part.path));
    let index = match (key, parts.len()) {
        (Some(key), _) => parts.iter().position(|part| part.path == key).ok_or_else(|| {
            undecided(format_args!(
                "the source has no {what} under {key:?}; the candidates are [{found}]"
            ))
        })?,
        (None, 0) => return Ok(None),
        (None, 1) => 0,
        (None, _) => {
            return Err(undecided(format_args!(
                "the {what} may be any of {found}; choose with `--{what}-key`"
            )));
        }
    };
    Ok(Some(parts.remove(index)))
}

/// A module may put anything under `_extra_state`.
fn is_state_dict(item: &Item) -> bool {
    let entries = item.entries().iter().filter(|(key, _)| !key.ends_with("_extra_state"));
    let (tensors, rest): (Vec<_>, Vec<_>) =
        entries.map(|(_, item)| item).partition(|item| item.is_tensor());
    let holds_a_model = USUAL_KEYS.iter().any(|key| item.get(key).and_then(Item::class).is_some());
    tensors.len() > rest.len() && !holds_a_model && !rest.into_iter().any(Item::holds_tensors)
}

/// A `ChainedScheduler` has no position of its own.
fn is_scheduler(item: &Item) -> bool {
    item.get("last_epoch").or(item.get("_schedulers")).is_some()
}

fn holds_parts(item: &Item) -> bool {
    let is_part = |item: &Item| is_scheduler(item) || item.get("param_groups").is_some();
    let children = item.items().iter().chain(item.entries().iter().map(|(_, item)| item));
    children
        .into_iter()
        .any(|child| is_part(child) || (!child.is_tensor() && child.holds_tensors()))
}
