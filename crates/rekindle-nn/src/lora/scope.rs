//! One call of `Lora::apply_to` or `Lora::apply`, and the layers that it has seen.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use candle_core::{Result, bail};
use parking_lot::Mutex;
use rekindle_weights::peft;

use super::adapter::Recipe;

thread_local! {
    /// The scope of the innermost `Lora::apply` on this thread.
    static CURRENT: RefCell<Option<Arc<Scope>>> = const { RefCell::new(None) };
}
/// The scope of each `Lora::apply` that is running on any thread.
static RUNNING: Mutex<Vec<Arc<Scope>>> = Mutex::new(Vec::new());

/// Tells apart the stores of weights that builders draw from, such as two `VarMap`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreId(pub usize);

#[derive(Debug)]
pub struct Scope {
    recipe: Recipe,
    seen: Mutex<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    /// The name of each layer that has been built in the scope.
    layers: BTreeSet<String>,
    /// Where those layers took their weights from.
    stores: BTreeSet<StoreId>,
    /// Selected layers that were meanwhile built outside any scope.
    plain_layers: Vec<(StoreId, String)>,
}

impl Scope {
    pub fn new(recipe: &Recipe) -> Result<Arc<Self>> {
        let Recipe { rank, alpha, targets, .. } = recipe;
        if *rank == 0 || targets.is_empty() || !alpha.is_finite() {
            bail!(
                "LoRA needs a rank of 1 or more, a finite alpha and a target, and has {rank}, \
                 {alpha} and {targets:?}"
            );
        }
        Ok(Arc::new(Self { recipe: recipe.clone(), seen: Mutex::default() }))
    }

    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// Notes a layer that is being built. Returns whether it gets an adapter.
    pub fn admit(&self, store: StoreId, layer: &str) -> bool {
        let mut seen = self.seen.lock();
        seen.layers.insert(layer.to_owned());
        seen.stores.insert(store);
        self.recipe.selects(layer)
    }

    /// A selected layer of this model that another thread has built without an adapter.
    pub fn missed_layer(&self) -> Option<String> {
        let seen = self.seen.lock();
        let is_ours = |store| seen.stores.is_empty() || seen.stores.contains(store);
        let (_, layer) = seen.plain_layers.iter().find(|(store, _)| is_ours(store))?;
        Some(layer.clone())
    }

    pub fn check_targets(&self) -> Result<()> {
        let layers = &self.seen.lock().layers;
        for target in &self.recipe.targets {
            if !layers.iter().any(|layer| peft::selects(target, layer)) {
                let endings = layers.iter().filter_map(|layer| layer.rsplit('.').next());
                bail!(
                    "the LoRA target `{target}` selects no layer; those built with rekindle's \
                     `linear` and `embedding` end in {:?}, and candle's cannot be adapted",
                    Vec::from_iter(BTreeSet::from_iter(endings))
                );
            }
        }
        Ok(())
    }
}

/// Makes a scope this thread's, until it is dropped. That happens also if building the model panics.
pub struct Ambient {
    scope: Arc<Scope>,
    outer: Option<Arc<Scope>>,
}

impl Ambient {
    pub fn enter(scope: &Arc<Scope>) -> Self {
        RUNNING.lock().push(scope.clone());
        Self { scope: scope.clone(), outer: CURRENT.replace(Some(scope.clone())) }
    }

    pub fn current() -> Option<Arc<Scope>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Tells the scopes of other threads of a layer that has been built outside any scope.
    pub fn report_plain_layer(store: StoreId, layer: &str) {
        for scope in RUNNING.lock().iter().filter(|scope| scope.recipe.selects(layer)) {
            scope.seen.lock().plain_layers.push((store, layer.to_owned()));
        }
    }
}

impl Drop for Ambient {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
        RUNNING.lock().retain(|scope| !Arc::ptr_eq(scope, &self.scope));
    }
}
