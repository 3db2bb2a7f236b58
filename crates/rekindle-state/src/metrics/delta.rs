use super::{Change, Event, MetricHistory};

/// What has changed in a history since some earlier time. Applying it twice does no harm.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    /// The earlier history holds only up to this step, since the run has gone back to it.
    pub rewound_to: Option<u64>,
    /// It goes on top of what is left of the earlier history.
    pub added: MetricHistory,
}

impl Delta {
    /// Whether applying it would do nothing.
    pub fn is_empty(&self) -> bool {
        self.rewound_to.is_none() && self.added.is_empty()
    }

    /// Whether it adds a value or an event after `step`.
    pub fn reaches_past(&self, step: u64) -> bool {
        let mut last_points = self.added.names().filter_map(|name| self.added.series(name).last());
        last_points.any(|(last, _)| *last > step)
            || self.added.events().any(|event| event.step > step)
    }

    pub(super) fn apply(&mut self, change: Change<'_>) {
        match change {
            Change::Value { step, name, value } => self.added.insert(step, name, value),
            Change::Event(event) => self.added.insert_event(event.clone()),
            Change::Rewind { step } => self.rewind(step),
        }
    }

    /// Takes back all that came after `step`, here and in the earlier history.
    pub fn rewind(&mut self, step: u64) {
        self.rewound_to = Some(self.rewound_to.map_or(step, |earlier| earlier.min(step)));
        self.added.truncate(step);
    }

    /// `points` are in the order of their steps, with no step twice.
    pub fn add_series(&mut self, name: &str, points: &[(u64, f64)]) {
        self.added.insert_series(name, points);
    }

    /// Adds the changes that came after these.
    pub fn append(&mut self, later: &Self) {
        if let Some(step) = later.rewound_to {
            self.rewind(step);
        }
        self.add_with_prefix("", &later.added);
    }

    pub(super) fn add_with_prefix(&mut self, prefix: &str, history: &MetricHistory) {
        for name in history.names() {
            self.add_series(&format!("{prefix}{name}"), history.series(name));
        }
        for Event { step, name, text } in history.events() {
            self.added.insert_event(Event::new(*step, format!("{prefix}{name}"), text));
        }
    }
}
