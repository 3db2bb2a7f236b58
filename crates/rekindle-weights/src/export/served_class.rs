//! The class of transformers that serves a tuning, and whether the two have the same layers.

use super::tuning::Tuning;
use crate::{
    Error, Result, Task,
    transformers::{LM_HEAD, is_head, is_lm_head},
};

/// Where the classifiers of other families usually end.
const USUAL_OUTPUTS: [&str; 3] =
    ["classifier.out_proj.weight", "classifier.weight", "score.weight"];

impl Tuning<'_> {
    /// The base's own task, unless the model has the family's head for labelling a text.
    pub fn infer_task(&self) -> Option<Task> {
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
        let Some(family) = self.family else {
            let key = USUAL_OUTPUTS.into_iter().find(|key| self.base.contains_key(*key))?;
            return Some(key.to_owned());
        };
        Some(format!("{}.weight", family.head_layers(task).last()?))
    }

    /// The key of the weight that gives a classifier's logits, if the model is one.
    pub fn classifier_weight(&self) -> Option<String> {
        match self.task? {
            task @ (Task::SequenceClassification | Task::TokenClassification) => {
                self.output_weight(task)
            }
            _ => None,
        }
    }

    /// Whether a stored weight has nothing to do with the base's tensor of that key.
    pub fn is_replaced(&self, key: &str) -> bool {
        let Some(stored) = self.weights.get(key) else { return false };
        let is_unused = self.unused.as_ref().is_some_and(|unused| unused.contains(key));
        is_unused || self.base.get(key).is_none_or(|own| own.shape != stored.shape)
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
