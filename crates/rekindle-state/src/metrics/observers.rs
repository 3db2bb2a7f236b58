//! Tells observers of each change, also of those that they make themselves.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
};

use super::{Change, Event};
use crate::{Error, Result};

/// How often a value may be derived from a derived one. An observer that goes further is most likely
/// reacting to its own values without end.
const MAX_DERIVATIONS: usize = 8;

pub type Observer = Box<dyn FnMut(Change<'_>) -> Result<()> + Send>;

/// One thread uses it at a time, and may come back to it from within an observer.
#[derive(Default)]
pub struct Observers {
    /// Borrowed for as long as they are being told.
    listening: RefCell<Vec<Observer>>,
    /// Those that start to listen at the next change.
    joining: RefCell<Vec<Observer>>,
    /// What observers have recorded, each after the number of derivations that led to it.
    derived: RefCell<VecDeque<(usize, OwnedChange)>>,
    /// That number for the change that is being told.
    derivations: Cell<usize>,
    /// The step that a restore has gone back to. It counts only once training goes on from there.
    rewind: Cell<Option<u64>>,
}

enum OwnedChange {
    Value { step: u64, name: String, value: f64 },
    Event(Event),
    Rewind { step: u64 },
}

impl Observers {
    pub fn add(&self, observer: Observer) {
        self.joining.borrow_mut().push(observer);
    }

    pub fn note_restore(&self, step_before: u64, step: u64) {
        if step < step_before || self.rewind.get().is_some() {
            self.rewind.set(Some(step));
        }
    }

    /// Every observer is told, even if one fails. The first error is returned.
    pub fn tell(&self, change: Change<'_>) -> Result<()> {
        let Ok(mut listening) = self.listening.try_borrow_mut() else {
            return self.postpone(change);
        };
        listening.append(&mut self.joining.borrow_mut());

        let mut outcome = Ok(());
        let mut tell_all = |derivations: usize, change: Change<'_>| {
            self.derivations.set(derivations);
            for observer in listening.iter_mut() {
                let told = observer(change);
                if outcome.is_ok() {
                    outcome = told;
                }
            }
        };
        if let Some(step) = self.rewind.get().filter(|rewound_to| change.step() > *rewound_to) {
            self.rewind.set(None);
            tell_all(0, Change::Rewind { step });
        }
        tell_all(0, change);
        while let Some((derivations, change)) = self.next_derived() {
            tell_all(derivations, change.borrow());
        }
        outcome
    }

    /// Keeps what an observer has recorded until the change that it reacts to has been told.
    fn postpone(&self, change: Change<'_>) -> Result<()> {
        let derivations = self.derivations.get() + 1;
        if derivations > MAX_DERIVATIONS {
            let problem =
                "keeps recording in answer to its own values; have it pass over their names";
            return Err(Error::invalid("an observer of the metrics", problem));
        }
        self.derived.borrow_mut().push_back((derivations, OwnedChange::of(change)));
        Ok(())
    }

    fn next_derived(&self) -> Option<(usize, OwnedChange)> {
        self.derived.borrow_mut().pop_front()
    }
}

impl OwnedChange {
    fn of(change: Change<'_>) -> Self {
        match change {
            Change::Value { step, name, value } => Self::Value { step, name: name.into(), value },
            Change::Event(event) => Self::Event(event.clone()),
            Change::Rewind { step } => Self::Rewind { step },
        }
    }

    fn borrow(&self) -> Change<'_> {
        match self {
            Self::Value { step, name, value } => Change::Value { step: *step, name, value: *value },
            Self::Event(event) => Change::Event(event),
            Self::Rewind { step } => Change::Rewind { step: *step },
        }
    }
}
