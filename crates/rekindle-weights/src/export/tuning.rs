//! What training has changed in a base, and which class of transformers is to serve that.
//!
//! The checkpoint, the base's files and the served class may each have another name for one tensor.
//! So tensors are matched by a key, which is the same for all three.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    TensorSpec, TrainedModel,
    entry::{Adapter, Entry},
};
use crate::{
    Base, Error, Result, Task,
    peft::{self, LayerKind, Matrix},
    transformers::{Architecture, Family, LM_HEAD, is_head, is_lm_head},
};

/// What PEFT puts into the names of an adapted layer's own tensors.
pub const BASE_LAYER: &str = ".base_layer.";
/// With `bias="all"`, PEFT also saves the biases of a wrapped module under these, and never reads them.
const WRAPPER_PARTS: [&str; 2] = [".original_module.", ".modules_to_save."];

pub struct Tuning<'a> {
    pub architecture: Option<&'a Architecture>,
    pub family: Option<&'static Family>,
    /// `None` for a class of transformers that has none of the known tasks.
    pub task: Option<Task>,
    /// Whether PEFT has trained it, and not a program of ours.
    pub is_imported: bool,
    /// The stored tensors that are not adapters, each under its name in the base.
    pub weights: BTreeMap<String, Entry<'a>>,
    /// Among those, the ones that PEFT has loaded into the base's own parameter, and not a copy.
    pub in_place: BTreeSet<String>,
    /// By the key of the weight that each adapts, with that weight's name in the base.
    pub adapters: BTreeMap<String, (String, Adapter<'a>)>,
    /// The base's tensors. It is empty if the base is not at hand.
    pub base: BTreeMap<String, Entry<'a>>,
    /// The heads and poolers of the base that the model has not read, if that is known.
    pub unused: Option<BTreeSet<String>>,
}

impl<'a> Tuning<'a> {
    pub fn new(
        model: &'a TrainedModel,
        base: Option<&'a Base>,
        task: Option<Task>,
    ) -> Result<Self> {
        let provenance = &model.provenance;
        let record = provenance.base();
        let of_base = base.and_then(|base| base.architecture.as_ref());
        let architecture = of_base.or_else(|| record?.architecture.as_ref());
        let lora = provenance.settings.lora.as_ref();
        let mut tuning = Self {
            architecture,
            family: architecture.and_then(Architecture::family),
            task: None,
            is_imported: lora.is_some_and(|lora| lora.targets.is_empty()),
            weights: BTreeMap::new(),
            in_place: BTreeSet::new(),
            adapters: BTreeMap::new(),
            base: BTreeMap::new(),
            unused: None,
        };
        if let Some(unused) = record.and_then(|record| record.unused.as_ref()) {
            tuning.unused = Some(unused.iter().map(|name| tuning.key(name)).collect());
        }
        let held_as = model.held_dtype();
        for (name, tensor) in base.into_iter().flat_map(Base::tensors) {
            tuning.base.insert(tuning.key(name), Entry::of_base(name, tensor, held_as));
        }
        for (name, spec) in &model.tensors {
            match Matrix::parse(name) {
                Some(matrix) => tuning.add_adapter(model, matrix)?,
                None => tuning.add_weight(model, name, spec)?,
            }
        }
        let imported_task = || provenance.peft.as_ref()?.task();
        tuning.task = task.or_else(imported_task).or_else(|| tuning.infer_task());
        Ok(tuning)
    }

    fn key(&self, name: &str) -> String {
        let name = peft::without_prefix(name);
        self.family.map_or_else(|| name.to_owned(), |family| family.key(name))
    }

    fn add_weight(&mut self, model: &TrainedModel, name: &'a str, spec: &TensorSpec) -> Result<()> {
        if self.is_imported && WRAPPER_PARTS.iter().any(|part| name.contains(part)) {
            return Ok(());
        }
        let is_in_place = self.is_imported && name.contains(BASE_LAYER);
        let unwrapped = if is_in_place { name.replace(BASE_LAYER, ".") } else { name.to_owned() };
        let name_in_base = model.provenance.settings.name_in_base(&unwrapped);
        let key = self.key(name_in_base);
        if is_in_place {
            self.in_place.insert(key.clone());
        }
        match self.weights.insert(key, Entry::stored(name, spec).named(name_in_base)) {
            Some(_) => Err(read_twice(name_in_base)),
            None => Ok(()),
        }
    }

    fn add_adapter(&mut self, model: &'a TrainedModel, matrix: Matrix) -> Result<()> {
        let mut adapter = model.adapter(matrix)?;
        if !matrix.is_down {
            return Ok(());
        }
        let weight = format!("{}.weight", matrix.layer);
        let name_in_base = model.provenance.settings.name_in_base(&weight);
        let key = self.key(name_in_base);

        let says_transposed =
            model.provenance.peft.as_ref().is_some_and(peft::Config::has_transposed_weights);
        let is_transposed =
            says_transposed || self.family.is_some_and(Family::has_transposed_weights);
        // A layer of ours takes its weight as it is, so only PEFT can have transposed it.
        adapter.is_transposed |= self.is_imported && is_transposed && !is_head(&key);
        match self.adapters.insert(key, (name_in_base.to_owned(), adapter)) {
            Some(_) => Err(read_twice(name_in_base)),
            None => Ok(()),
        }
    }

    /// The base's own task, unless the model has the family's head for labelling a text.
    fn infer_task(&self) -> Option<Task> {
        let own = self.architecture?.task();
        let has_classifier = self
            .output_weight(Task::SequenceClassification)
            .is_some_and(|key| self.weights.contains_key(&key));
        if has_classifier && !own.is_some_and(Task::has_new_head) {
            return Some(Task::SequenceClassification);
        }
        own
    }

    /// The key of the weight that gives a task's logits.
    pub fn output_weight(&self, task: Task) -> Option<String> {
        let layer = self.family?.head_layers(task).last()?;
        Some(format!("{layer}.weight"))
    }

    /// The layers that the served class runs after the body.
    pub fn head_layers(&self) -> &'static [&'static str] {
        self.family.zip(self.task).map_or(&[], |(family, task)| family.head_layers(task))
    }

    pub fn is_in_served_head(&self, key: &str) -> bool {
        let layer = key.rsplit_once('.').map_or(key, |(layer, _)| layer);
        self.head_layers().contains(&layer)
    }

    /// The class that serves it, if that is another than the base's. Any class gives hidden states.
    pub fn new_class(&self) -> Result<Option<String>> {
        let (Some(architecture), Some(task)) = (self.architecture, self.task) else {
            return Ok(None);
        };
        let keeps_class = matches!(task, Task::Custom | Task::FeatureExtraction);
        if keeps_class || architecture.task() == Some(task) {
            return Ok(None);
        }
        match self.family.and_then(|family| family.class(task)) {
            Some(class) => Ok(Some(class)),
            None => Err(Error::invalid(format_args!(
                "rekindle does not know the class of a {:?} model for {}; give `--task custom`, and \
                 load the export with your own code",
                architecture.model_type,
                task.name()
            ))),
        }
    }

    /// Refuses a model that has other layers than the class which is to serve it.
    pub fn check_fits_class(&self) -> Result<()> {
        if self.architecture.is_none() || self.task == Some(Task::Custom) {
            return Ok(());
        }
        let has_new_class = self.new_class()?.is_some();
        for (key, weight) in &self.weights {
            let is_kept_from_base = self.base.contains_key(key) && !(has_new_class && is_head(key));
            let may_be_tied = is_lm_head(key) && !self.task.is_some_and(Task::has_new_head);
            if !is_kept_from_base && !may_be_tied && !self.is_in_served_head(key) {
                return Err(self.other_layers("has no place for", &weight.name));
            }
        }
        for layer in self.head_layers() {
            let key = format!("{layer}.weight");
            let is_unused = self.unused.as_ref().is_some_and(|unused| unused.contains(&key));
            let is_from_base = self.base.contains_key(&key) && !is_unused;
            let is_present = is_from_base || self.weights.contains_key(&key);
            // A model may train the body alone, and leave the base's head as it is.
            let is_excused = key == LM_HEAD
                && (!has_new_class || self.architecture.is_some_and(|found| found.is_tied));
            if !is_present && !is_excused {
                return Err(self.other_layers("uses a layer that the trained model lacks,", layer));
            }
        }
        Ok(())
    }

    fn other_layers(&self, problem: &str, name: &str) -> Error {
        let task = self.task.map_or("this base", Task::name);
        Error::invalid(format_args!(
            "transformers' class for {task} {problem} {name:?}, so it would compute something else; \
             name the layers as that class does, give the right `--task`, or give `--task custom` \
             and load the export with your own code"
        ))
    }
}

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
        Ok(match peft {
            Some(config) => config.alpha_of(peft::without_prefix(layer), rank),
            None => lora.alphas.get(layer).copied().unwrap_or(lora.alpha),
        })
    }
}

fn read_twice(name: &str) -> Error {
    Error::invalid(format_args!(
        "the model has changed the base's {name:?} in two places, and a served model has it once; \
         keep each copy in a component of its own"
    ))
}
