mod backend;
mod init;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, PoisonError},
};

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use parking_lot::Mutex;
use rekindle_state::{Integrity, Placement, Restored, Role, State, Stateful, raw::usual_role};

use crate::{Result, error::invalid};

pub(crate) type Selector = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// A model's parameters: seeded, and always in the order of their names. Clones share them.
///
/// A parameter's first values depend only on the seed and its name, so adding a layer changes no
/// other. BatchNorm's `running_mean` and `running_var` count as buffers.
///
/// ```
/// use rekindle_train::{Params, candle_core::Device, candle_nn::linear};
///
/// let params = Params::seeded(7, &Device::Cpu);
/// params.freeze(|name| name.starts_with("body."));
/// let body = linear(8, 8, params.builder().pp("body"))?;
/// let head = linear(8, 2, params.builder().pp("head"))?;
/// assert_eq!(Vec::from_iter(params.trainable().into_keys()), ["head.bias", "head.weight"]);
/// # Ok::<(), rekindle_train::Error>(())
/// ```
#[derive(Clone)]
pub struct Params {
    registry: Arc<Mutex<Registry>>,
    device: Device,
    pub(crate) integrity: Integrity,
}

#[derive(Default)]
struct Registry {
    seed: u64,
    vars: BTreeMap<String, Var>,
    /// From a tied name to the one that owns the tensor.
    aliases: BTreeMap<String, String>,
    /// Values that the model has not asked for yet.
    starting: BTreeMap<String, Tensor>,
    roles: Vec<(Selector, Role)>,
    placements: BTreeMap<String, Placement>,
    may_lack_gradient: Vec<Selector>,
    seeded: BTreeSet<String>,
    zeros: BTreeSet<String>,
}

/// Where the parameters' first values came from. Names are in order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParamsReport {
    /// Drawn from the seed, since no starting value was given.
    pub seeded: Vec<String>,
    /// Among those, trainable zeros that are not biases: perhaps tables that the model expects to
    /// load. Each is also logged as a warning.
    pub zeros: Vec<String>,
    /// Starting values that the model has not asked for.
    pub unused: Vec<String>,
}

impl Params {
    /// No parameters yet: they are made as a model asks the [`builder`](Self::builder) for them.
    pub fn seeded(seed: u64, device: &Device) -> Self {
        let registry = Arc::new(Mutex::new(Registry { seed, ..Registry::default() }));
        Self { registry, device: device.clone(), integrity: Integrity::new() }
    }

    /// Gives first values by name, from a checkpoint or a safetensors file, before the model is
    /// built. Each is copied and cast when the model asks for it; other names are seeded.
    #[must_use]
    pub fn starting_from(self, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Self {
        self.registry.lock().starting.extend(tensors);
        self
    }

    /// Takes over the variables that a `VarMap` holds now, without copying them. Two names for one
    /// variable become a [tie](Self::tie).
    #[must_use]
    pub fn adopting(self, var_map: &VarMap) -> Self {
        let vars = var_map.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut owners = std::collections::HashMap::new();
        let mut registry = self.registry.lock();
        for (name, var) in BTreeMap::from_iter(vars) {
            match owners.entry(var.id()).or_insert_with(|| name.clone()) {
                owner if *owner == name => drop(registry.vars.insert(name, var)),
                owner => drop(registry.aliases.insert(name, owner.clone())),
            }
        }
        drop(registry);
        self
    }

    /// A builder for any `VarBuilder` model, in `f32`. Use its `to_dtype` for another.
    pub fn builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(
            Box::new(backend::Backend(self.clone())),
            DType::F32,
            self.device.clone(),
        )
    }

    /// Makes `alias` a second name for `name`. The tensor is stored once, restored under both names
    /// and updated once a step, as `name`.
    ///
    /// # Errors
    ///
    /// If the model has already been given another tensor for `alias`, or the starting values of the
    /// two differ.
    pub fn tie(&self, alias: &str, name: &str) -> Result<()> {
        let mut registry = self.registry.lock();
        let owner = registry.owner(name).to_owned();
        let is_taken =
            registry.aliases.iter().any(|(a, o)| o == alias || (a == alias && *o != owner));
        if is_taken || owner == alias || registry.vars.contains_key(alias) {
            return Err(invalid(format_args!(
                "cannot tie `{alias}` to `{name}`: it names a tensor already; tie it before building the model"
            )));
        }
        if let Some((own, owners)) = registry.starting.get(alias).zip(registry.starting.get(&owner))
            && (own.shape() != owners.shape()
                || own.ne(owners)?.flatten_all()?.to_vec1::<u8>()?.contains(&1))
        {
            return Err(invalid(format_args!(
                "cannot tie `{alias}` to `{name}`: their starting values differ; leave one of them out"
            )));
        }
        if let Some(values) = registry.starting.remove(alias) {
            registry.starting.entry(owner.clone()).or_insert(values);
        }
        registry.aliases.insert(alias.to_owned(), owner);
        Ok(())
    }

    /// Keeps the selected parameters from training. If this comes before the model is built, their
    /// gradients are not even computed.
    pub fn freeze(&self, select: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.registry.lock().roles.push((Arc::new(select), Role::Frozen));
    }

    /// Declares buffers: tensors that the model changes by itself, and that may hold infinities.
    /// They are saved, and never trained.
    pub fn declare_buffers(&self, select: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.registry.lock().roles.push((Arc::new(select), Role::Buffer));
    }

    /// Says how the ranks of a job share a parameter or a buffer. The built-in optimizers place
    /// their state for it likewise.
    ///
    /// Place a slice before the model is built: it is then seeded as its part of the whole, on any
    /// number of ranks.
    pub fn place(&self, name: &str, placement: Placement) {
        let mut registry = self.registry.lock();
        let owner = registry.owner(name).to_owned();
        registry.placements.insert(owner, placement);
    }

    /// Lets the selected parameters sit out a step in which they get no gradient, as an expert
    /// that was not routed to does. For others that is an error.
    pub fn allow_missing_gradients(&self, select: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.registry.lock().may_lack_gradient.push(Arc::new(select));
    }

    /// The parameters that are neither frozen nor buffers. A tied one appears once.
    pub fn trainable(&self) -> BTreeMap<String, Var> {
        let registry = self.registry.lock();
        let trainable =
            registry.vars.iter().filter(|(name, _)| registry.role(name) == Role::Trainable);
        trainable.map(|(name, var)| (name.clone(), var.clone())).collect()
    }

    /// The parameter or buffer of this name.
    pub fn get(&self, name: &str) -> Option<Var> {
        let registry = self.registry.lock();
        registry.vars.get(registry.owner(name)).cloned()
    }

    /// Where the first values came from. Ask once the model is built.
    pub fn report(&self) -> ParamsReport {
        let Registry { seeded, zeros, starting, .. } = &*self.registry.lock();
        ParamsReport {
            seeded: seeded.iter().cloned().collect(),
            zeros: zeros.iter().cloned().collect(),
            unused: starting.keys().cloned().collect(),
        }
    }

    /// The device that parameters are made on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// That of a trainable parameter.
    pub(crate) fn placement(&self, name: &str) -> Placement {
        self.registry.lock().placements.get(name).copied().unwrap_or(Placement::Replicated)
    }

    pub(crate) fn may_lack_gradient(&self, name: &str) -> bool {
        self.registry.lock().may_lack_gradient.iter().any(|select| select(name))
    }
}

impl Registry {
    fn owner<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    fn role(&self, name: &str) -> Role {
        // A running statistic changes even in a frozen layer.
        if usual_role(name) == Role::Buffer {
            return Role::Buffer;
        }
        let roles = self.roles.iter().filter(|(select, _)| select(name)).map(|(_, role)| *role);
        roles.max().unwrap_or(Role::Trainable)
    }
}

impl Stateful for Params {
    fn state(&self) -> rekindle_state::Result<State> {
        let registry = self.registry.lock();
        let mut state = State::new().guarded_by(&self.integrity);
        for name in registry.vars.keys().chain(registry.aliases.keys()) {
            let owner = registry.owner(name);
            if let Some(var) = registry.vars.get(owner) {
                state = state.tensor(name, var, registry.role(owner));
            }
        }
        for name in registry.placements.keys().chain(registry.aliases.keys()) {
            if let Some(placement) = registry.placements.get(registry.owner(name)) {
                state = state.place(name, *placement);
            }
        }
        Ok(state)
    }

    fn restore(&mut self, _: &Restored<'_>) -> rekindle_state::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.registry.lock().vars.iter().map(|(name, var)| (name, var.dims())))
            .finish()
    }
}
