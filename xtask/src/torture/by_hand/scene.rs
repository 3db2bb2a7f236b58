//! One store, and all that has been done to it.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::Value;

use super::{
    Case,
    damage::{Damage, Harm},
    view::View,
};
use crate::torture::{Place, Programs};

pub struct Scene<'a> {
    pub programs: &'a Programs,
    pub place: Place<'a>,
    pub damage: Damage,
    pub view: View,
    /// The log has to be whole from this record on.
    pub whole_since: u64,
    pub cases: BTreeSet<Case>,
    /// What has been done, for the report of a failure.
    pub events: Vec<String>,
}

impl<'a> Scene<'a> {
    pub fn new(programs: &'a Programs) -> Result<Self> {
        let place = Place::new(programs, None)?;
        Ok(Self {
            programs,
            damage: Damage::new(&place.location),
            place,
            view: View::default(),
            whole_since: 1,
            cases: BTreeSet::new(),
            events: Vec::new(),
        })
    }

    /// Returns the view that it has replaced.
    pub fn refresh(&mut self) -> Result<View> {
        let before = self.view.clone();
        self.damage.forget_mended();
        self.view.refresh(&self.place, &self.damage)?;
        Ok(before)
    }

    pub fn harm(&mut self, harm: Harm, key: &str, rng: &mut Rng) -> Result<()> {
        self.events.push(format!("{harm:?} {key}"));
        self.damage.inflict(harm, key, rng)?;
        self.refresh()?;
        Ok(())
    }

    /// Harms a file of a checkpoint, most often of the head, unless none is left to harm.
    pub fn harm_checkpoint(&mut self, rng: &mut Rng) -> Result<()> {
        let any = rng.choice(&self.view.0).context("there is no checkpoint")?;
        let victim = if rng.bool() { self.view.head()? } else { any };
        let Some(key) = rng.choice(&victim.sound_files).cloned() else { return Ok(()) };
        let harms = [Harm::Remove, Harm::RemoveDirectory, Harm::Empty, Harm::FlipBit];
        self.harm(harms[rng.usize(..harms.len())], &key, rng)
    }

    /// Harms one of the last few log records.
    pub fn harm_log(&mut self, rng: &mut Rng) -> Result<()> {
        // Without a record that is past the pointer, the store looks as if its save was killed.
        let last = self.pointer()?;
        let seq = last.saturating_sub(rng.u64(..3)).max(self.whole_since);
        let key = format!("log/{seq:020}.json");
        if self.damage.harm_to(&key).is_some() {
            return Ok(());
        }
        let harms = [Harm::Remove, Harm::Empty, Harm::FlipBit];
        self.harm(harms[rng.usize(..harms.len())], &key, rng)
    }

    pub fn put_back(&mut self) -> Result<()> {
        self.events.push("put every file back".into());
        self.damage.undo()?;
        self.refresh()?;
        Ok(())
    }

    /// The record that `latest.json` speaks of.
    pub fn pointer(&self) -> Result<u64> {
        let bytes = fs::read(Path::new(&self.place.location).join("latest.json"))?;
        let pointer: Value = serde_json::from_slice(&bytes)?;
        pointer["content"]["seq"].as_u64().context("the pointer has no number")
    }
}
