use std::path::Path;

use rekindle_checkpoint::{
    ImportOptions, Imported, Result, Store,
    raw::{Folder, Foreign},
};

use crate::{layout, optimizer::Optimizer, parts::Parts, progress, weights::Weights};

/// A checkpoint of PyTorch's, to [import](Self::import).
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    folder: Folder,
    file: Option<String>,
    weights_key: Option<String>,
    optimizer_key: Option<String>,
    parameter_names: Option<Vec<String>>,
}

impl Source {
    /// A `torch.save` file, a safetensors file, a Hugging Face folder or a store of
    /// syvain-training-utils. It is a path, or a URL as for [`Store::open`].
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(location, [("", ""); 0])
    }

    /// Like [`open`](Self::open), with the options of [`Store::open_with`].
    pub fn open_with(
        location: impl AsRef<Path>,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let options = options.into_iter().map(|(name, value)| (name.into(), value.into()));
        let (folder, file) = Folder::open(location.as_ref(), &Vec::from_iter(options))?;
        Ok(Self { folder, file, weights_key: None, optimizer_key: None, parameter_names: None })
    }

    /// Says where the weights are, as keys joined by dots. It is needed if there are several sets,
    /// and not just one of them is under `state_dict`, `model` or `model_state_dict`.
    pub fn weights_key(self, key: impl Into<String>) -> Self {
        Self { weights_key: Some(key.into()), ..self }
    }

    /// Likewise says which of several optimizers to take.
    pub fn optimizer_key(self, key: impl Into<String>) -> Self {
        Self { optimizer_key: Some(key.into()), ..self }
    }

    /// Names the optimizer's parameters in its own order: group by group, which need not be the
    /// order of the model. It is needed unless the file records them, or no two have one shape.
    pub fn parameter_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { parameter_names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Commits the checkpoint to `store`, as its head.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](rekindle_checkpoint::ErrorKind::InvalidInput) if an option has to settle
    /// something, [`Corrupt`](rekindle_checkpoint::ErrorKind::Corrupt) if the source is cut or
    /// damaged, and [`Unsupported`](rekindle_checkpoint::ErrorKind::Unsupported) if it is of another
    /// kind. The store's head is then unchanged.
    pub fn import(&self, store: &Store, options: &ImportOptions) -> Result<Imported> {
        let file = self.file.as_deref();
        let mut foreign = Foreign::new(self.folder.locate(file.unwrap_or_default()), options);
        let content = layout::read(&self.folder, file, foreign.is_weights_only())?;
        if !content.has_checksums {
            foreign
                .notes
                .push("the source has no checksums, so damage to it cannot be told".into());
        }
        let (root, mut parts) = (&content.root, Parts::of(&content.root));
        let weights =
            Weights::read(&parts.take_weights(root, self.weights_key.as_deref())?, &mut foreign)?;
        let mut trained = None;
        if !foreign.is_weights_only() {
            let optimizer = parts.take_optimizer(self.optimizer_key.as_deref())?;
            let names = self.parameter_names.as_deref();
            let optimizer =
                optimizer.map(|part| Optimizer::read(part.item, &weights, names)).transpose()?;
            let step = progress::add_loop(root, optimizer.as_ref(), &mut parts, &mut foreign)?;
            if let Some(optimizer) = optimizer {
                optimizer.add_to(&mut foreign, step)?;
                trained = Some(optimizer.parameters());
                if let [scheduler] = &parts.schedulers[..] {
                    progress::add_scheduler(scheduler, step, &mut foreign)?;
                }
            }
        }
        weights.add_to(&mut foreign, trained.as_ref());
        progress::add_run(root, &mut foreign)?;
        foreign
            .notes
            .push("on resume, the RNG, the sampler and the configuration start fresh".into());
        progress::add_extras(parts, &mut foreign);
        foreign.commit(store)
    }
}
