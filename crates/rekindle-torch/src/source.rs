//! The public entry point, and the order of an import's steps.

use std::{collections::BTreeSet, path::Path};

use rekindle_checkpoint::{
    ImportOptions, Imported, Result, Store,
    raw::{Folder, Foreign},
};

use crate::{
    adapter,
    choice::{self, Choice, Request},
    error::invalid_input,
    extras,
    layout::{self, Layout},
    optimizer::{self, Clues, Optimizer},
    parts::{Part, Parts},
    schedule::Schedule,
    step::Counts,
    syvain,
    weights::Weights,
};

/// A checkpoint of PyTorch's, to [import](Self::import).
///
/// # Examples
///
/// ```
/// use candle_core::{Device, Tensor};
/// use rekindle_torch::{
///     Source,
///     checkpoint::{ImportOptions, Store},
/// };
///
/// // Weights as `DistributedDataParallel` names them.
/// let folder = tempfile::tempdir()?;
/// let file = folder.path().join("model.safetensors");
/// let bias = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
/// bias.save_safetensors("module.head.bias", &file)?;
///
/// let store = Store::memory();
/// Source::open(&file)?.import(&store, &ImportOptions::new())?;
///
/// let checkpoint = store.head()?.expect("the import is the head");
/// let weights = checkpoint.tensors("model", &Device::Cpu)?;
/// assert_eq!(weights["head.bias"].to_vec1::<f32>()?, [1., 2.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    folder: Folder,
    /// `None` if the folder itself is the checkpoint.
    file: Option<String>,
    weights_key: Option<String>,
    optimizer_key: Option<String>,
    parameter_names: Option<Vec<String>>,
    step: Option<u64>,
}

impl Source {
    /// Opens a `torch.save` file, a safetensors file, a Hugging Face folder or a store of
    /// syvain-training-utils. It is a path, or a URL as for [`Store::open`].
    ///
    /// # Errors
    ///
    /// [`NotFound`](rekindle_checkpoint::ErrorKind::NotFound) if there is nothing at `location`. It
    /// also fails if [`Store::open`] would refuse the location, or if it cannot be listed. The
    /// content is not read until [`import`](Self::import).
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        let no_options: [(&str, &str); 0] = [];
        Self::open_with(location, no_options)
    }

    /// Like [`open`](Self::open), with the options of [`Store::open_with`].
    ///
    /// # Errors
    ///
    /// Fails as [`open`](Self::open) does, or if an option is unknown or invalid.
    pub fn open_with(
        location: impl AsRef<Path>,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let options: Vec<(String, String)> =
            options.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let (folder, file) = Folder::open(location.as_ref(), &options)?;
        Ok(Self {
            folder,
            file,
            weights_key: None,
            optimizer_key: None,
            parameter_names: None,
            step: None,
        })
    }

    /// Says where the weights are: keys joined by dots, or the name of a folder's file. A dict of
    /// several state dicts is taken as one model, and `.` is the whole source.
    ///
    /// It is needed if there are several sets, and it is not certain which the optimizer has trained.
    pub fn weights_key(self, key: impl Into<String>) -> Self {
        Self { weights_key: Some(key.into()), ..self }
    }

    /// Says which of several optimizers to import, as keys joined by dots.
    pub fn optimizer_key(self, key: impl Into<String>) -> Self {
        Self { optimizer_key: Some(key.into()), ..self }
    }

    /// Names the optimizer's parameters in its own order: group by group, which need not be the
    /// order of the model. It is needed unless the file records them, no two have one shape, or a
    /// `Trainer` has saved a model of a family whose order is known.
    pub fn parameter_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        Self { parameter_names: Some(names), ..self }
    }

    /// Says how many updates the run has made, where the source does not, or counts something else.
    pub fn step(self, step: u64) -> Self {
        Self { step: Some(step), ..self }
    }

    /// Commits the checkpoint to `store`, as its head.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`] if an option is missing or wrong, or if `store` already has a history and
    ///   `options` do not say to replace it.
    /// - [`Corrupt`] if the source is truncated or damaged, and [`Incomplete`] if one of its files
    ///   is missing.
    /// - [`NotFound`] if the source is a folder with no checkpoint in it.
    /// - [`Unsupported`] if the file, a tensor or the optimizer is of another kind.
    /// - [`NonFinite`] if a tensor holds a NaN or an infinity, unless `options` allow that.
    ///
    /// The store's head is then unchanged. Reading the source or writing the store can also fail,
    /// as in any save.
    ///
    /// [`InvalidInput`]: rekindle_checkpoint::ErrorKind::InvalidInput
    /// [`Corrupt`]: rekindle_checkpoint::ErrorKind::Corrupt
    /// [`Incomplete`]: rekindle_checkpoint::ErrorKind::Incomplete
    /// [`NotFound`]: rekindle_checkpoint::ErrorKind::NotFound
    /// [`Unsupported`]: rekindle_checkpoint::ErrorKind::Unsupported
    /// [`NonFinite`]: rekindle_checkpoint::ErrorKind::NonFinite
    pub fn import(&self, store: &Store, options: &ImportOptions) -> Result<Imported> {
        let file = self.file.as_deref();
        let location = self.folder.locate(file.unwrap_or_default());
        let mut foreign = Foreign::new(location, options);

        let weights_only = foreign.is_weights_only();
        if weights_only && self.step.is_some() {
            return Err(invalid_input(
                "weights alone are imported as step 0; leave out the step, or `--weights-only`",
            ));
        }

        let mut layout = layout::read(&self.folder, file, weights_only)?;
        optimizer::unflatten_all(&mut layout.root);
        if !layout.has_checksums {
            foreign
                .notes
                .push("the source has no checksums, so damage to it cannot be told".into());
        }

        let mut parts = Parts::of(&layout.root);
        let request = Request {
            weights_key: self.weights_key.as_deref(),
            optimizer_key: self.optimizer_key.as_deref(),
            weights_only,
        };
        let choice = choice::choose(&layout, &mut parts, request)?;
        let weights = Weights::read(&choice.weights, &mut foreign)?;
        let mut trained = None;
        if !weights_only {
            let optimizer = choice.optimizer.as_ref();
            trained =
                self.add_training_state(&layout, optimizer, &weights, &mut parts, &mut foreign)?;
        }
        let adapter_files = layout.adapter_files(&choice.weights.path);
        let adapter =
            adapter_files.map(|files| adapter::read(files, &weights, &mut foreign)).transpose()?;
        weights.add_to(&mut foreign, adapter, trained.as_ref());

        syvain::add_run(&layout.root, &mut foreign)?;
        foreign
            .notes
            .push("on resume, the RNG, the sampler and the configuration start fresh".into());
        extras::add(&layout, parts, &mut foreign);
        self.report_options(&choice, &mut foreign);
        foreign.commit(store)
    }

    /// Adds the step, the optimizer and its scheduler. Returns the names of the parameters that
    /// the optimizer trains, if there is an optimizer.
    fn add_training_state(
        &self,
        layout: &Layout,
        optimizer: Option<&Part>,
        weights: &Weights,
        parts: &mut Parts,
        foreign: &mut Foreign,
    ) -> Result<Option<BTreeSet<String>>> {
        let schedule = Schedule::find(parts);
        let Some(optimizer) = optimizer else {
            let counts = Counts::find(&layout.root, parts, None, schedule, self.step)?;
            counts.add_loop(&[], parts, foreign);
            return Ok(None);
        };
        let clues =
            Clues { weights, given: self.parameter_names.as_deref(), hub: layout.hub.as_ref() };
        let optimizer = Optimizer::read(optimizer.item, clues, foreign)?;

        let counts = Counts::find(&layout.root, parts, Some(&optimizer), schedule, self.step)?;
        let rates: Vec<f64> = optimizer.rates().iter().filter_map(|group| group.current).collect();
        let step = counts.add_loop(&rates, parts, foreign);
        optimizer.add_to(schedule, step, foreign)?;
        schedule.add_to(optimizer.rates(), step, foreign)?;
        Ok(Some(optimizer.parameter_names()))
    }

    /// Reports the options that have had no effect, or a doubtful one.
    fn report_options(&self, choice: &Choice, foreign: &mut Foreign) {
        if choice.optimizer.is_some() {
            if choice.weights.is_average() {
                let path = &choice.weights.path;
                foreign.notes.push(format!(
                    "{path:?} looks like an average, which the optimizer did not train"
                ));
            }
            return;
        }
        let options = [
            ("--parameter-names", self.parameter_names.is_some()),
            ("--optimizer-key", self.optimizer_key.is_some()),
        ];
        for (option, is_given) in options {
            if is_given {
                foreign.left_out.push(format!("`{option}`: no optimizer was imported"));
            }
        }
    }
}
