//! A user who changes and forgets rules, rolls back, replaces the run, half copies the store, and runs
//! every command. Only what the user has named, or what its rules let go, is ever deleted.

mod oracle;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicUsize, Ordering},
};

use oracle::{METRIC, MISSPELT, Oracle, Saved};

use crate::support::*;

struct User {
    rng: fastrand::Rng,
    client: Flaky,
    oracle: Oracle,
    /// The newest whole checkpoint whose log record a copy has left behind.
    orphan: Option<usize>,
    /// How often each thing has happened, which shows that the seeds reach it.
    tally: BTreeMap<&'static str, usize>,
}

impl User {
    fn act(&mut self) -> Result<()> {
        let store = self.client.store();
        let Some(index) = self.rng.choice(self.oracle.listed()) else { return self.train() };
        let pick = Pick::Id(self.oracle.all[index].id.clone());
        match self.rng.u8(..20) {
            0..=7 => self.train()?,
            8..=9 => {
                store.rollback(&pick)?;
                self.oracle.head = Some(index);
            }
            10 => {
                let is_pinned = &mut self.oracle.all[index].is_pinned;
                *is_pinned = !*is_pinned;
                if *is_pinned {
                    store.pin(&pick)?
                } else {
                    store.unpin(&pick)?
                };
            }
            11 => {
                let is_labelled = &mut self.oracle.all[index].is_labelled_by_hand;
                *is_labelled = !*is_labelled;
                store.label(&pick, is_labelled.then_some("mine"))?;
            }
            12 => self.drop_by_step(index)?,
            13..=14 => self.prune()?,
            15 => self.replace_by_import()?,
            16 => self.repair()?,
            17 => self.move_to_a_copy()?,
            _ => self.lose_the_last_record()?,
        }
        self.take_losses(|_, _| Some("nothing was to be dropped"))?;
        Ok(())
    }

    fn train(&mut self) -> Result<()> {
        let rules = self.some_rules();
        let mut state = Recording::new();
        let checkpointer =
            rules.iter().cloned().fold(writer(&self.client.store()), Checkpointer::keep);
        let mut run = checkpointer.resume(&mut state)?;
        for _ in 0..self.rng.u8(1..=4) {
            let value = self.save(&mut run, &mut state, &rules)?;
            // The save was judged before a late value came.
            let dropped =
                self.take_losses(|oracle, index| oracle.reason_against_save(index, &rules))?;
            *self.tally.entry("dropped by a save").or_default() += dropped;
            for index in self.oracle.listed() {
                assert!(
                    !self.oracle.must_go_at_save(index, &rules),
                    "{:?}",
                    self.oracle.all[index]
                );
            }
            self.oracle.all.last_mut().unwrap().value = value;
        }
        Ok(())
    }

    /// Returns the checkpoint's value, which is given, recorded, recorded late or left out.
    fn save(
        &mut self,
        run: &mut Run,
        state: &mut Recording,
        rules: &[Keep],
    ) -> Result<Option<f64>> {
        let step = state.model.step + self.rng.u64(1..=3);
        state.train_to(step);
        let value = self.rng.f64();
        let way = self.rng.u8(..4);
        let mut options = SaveOptions::new();
        match way {
            0 => options = options.metric(METRIC, value),
            1 => state.metrics.record(step, METRIC, value)?,
            _ => {}
        }
        let id = run.save_with(state, &options)?.id;
        if way == 2 {
            state.metrics.record(step, METRIC, value)?;
            run.wait()?;
        }
        let parent = self.oracle.head;
        let known = (way < 2).then_some(value);
        self.oracle.add_head(Saved {
            id,
            step,
            parent,
            rules: rules.to_vec(),
            value: known,
            ..Saved::default()
        });
        Ok((way < 3).then_some(value))
    }

    fn some_rules(&mut self) -> Vec<Keep> {
        let last = Keep::Last(self.rng.usize(1..=2));
        let best = Keep::Lowest(self.rng.usize(1..=2), METRIC.into());
        match self.rng.u8(..12) {
            0 => Vec::new(),
            1 => vec![last, Keep::Lowest(1, MISSPELT.into())],
            2 => vec![last, Keep::EverySteps(5)],
            3 => vec![best],
            4..=7 => vec![last, best],
            _ => vec![last],
        }
    }

    fn drop_by_step(&mut self, index: usize) -> Result<()> {
        let namesakes_of = |index: usize| {
            let mut namesakes = self.oracle.listed();
            namesakes.retain(|other| self.oracle.all[*other].step == self.oracle.all[index].step);
            namesakes
        };
        // A step that has several checkpoints is rare, so it is preferred.
        let shared = self.oracle.listed().into_iter().find(|other| namesakes_of(*other).len() > 1);
        let index = shared.unwrap_or(index);
        let namesakes = namesakes_of(index);
        let saved = self.oracle.all[index].clone();
        let may_go = namesakes.len() == 1 && !saved.is_pinned && self.oracle.head != Some(index);
        let dropped = self.client.store().drop_checkpoint(&Pick::Step(saved.step));
        assert_eq!(dropped.is_ok(), may_go, "{dropped:?}");
        self.oracle.all[index].is_listed = !may_go;
        self.count(if namesakes.len() > 1 { "an ambiguous drop" } else { "a drop" });
        Ok(())
    }

    fn prune(&mut self) -> Result<()> {
        let rule = Keep::Last(self.rng.usize(1..=2));
        let is_forced = self.rng.u8(..4) == 0;
        let options = if is_forced { PruneOptions::new().force() } else { PruneOptions::new() };
        let pruned = self.client.store().prune_with(std::slice::from_ref(&rule), &options)?;
        self.orphan.take_if(|_| is_forced);
        let dropped =
            self.take_losses(|oracle, index| oracle.reason_against_prune(index, &rule, is_forced))?;
        assert_eq!(dropped, pruned.dropped.len());
        *self.tally.entry("pruned").or_default() += dropped;
        *self.tally.entry("spared").or_default() += pruned.spared.len();
        Ok(())
    }

    fn replace_by_import(&mut self) -> Result<()> {
        let mut other = Recording::new();
        other.train_to(self.rng.u64(1..10));
        let options = ImportOptions::new().replace();
        let head = saved(&mut other).fork(&self.client.store(), &options)?.checkpoint;
        self.oracle.add_head(Saved { id: head.id, step: head.step, ..Saved::default() });
        self.count("an import");
        Ok(())
    }

    /// It lists every whole checkpoint that it finds.
    fn repair(&mut self) -> Result<()> {
        let repaired = self.client.store().repair(&Pick::Head)?;
        for (index, saved) in self.oracle.all.iter_mut().enumerate() {
            saved.is_listed |= repaired.checkpoints.iter().any(|info| info.id == saved.id);
            saved.is_pinned |= repaired.pinned_in_doubt.contains(&saved.id);
            if repaired.head.id == saved.id {
                self.oracle.head = Some(index);
            }
        }
        assert!(self.orphan.take().is_none_or(|orphan| self.oracle.all[orphan].is_listed));
        self.count("a repair");
        Ok(())
    }

    /// The first try is interrupted.
    fn move_to_a_copy(&mut self) -> Result<()> {
        let copy = Flaky::default();
        let calls_left = AtomicUsize::new(self.rng.usize(..60));
        copy.on_call(move |_| {
            let counted = calls_left
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
            counted.err().map(|_| Fault::Denied)
        });
        if self.client.store().copy_to(&copy.store(), &CopyOptions::new()).is_err() {
            self.count("an interrupted copy");
        }
        copy.heal();
        assert_eq!(self.client.store().copy_to(&copy.store(), &CopyOptions::new())?.damage, []);
        self.client = copy;
        self.orphan = None;
        Ok(())
    }

    /// Another tool has updated a copy with a new checkpoint's files, and stopped before the log.
    fn lose_the_last_record(&mut self) -> Result<()> {
        let mut state = Recording::new();
        let mut run = writer(&self.client.store()).resume(&mut state)?;
        let mut contents = self.client.contents();
        let step = state.model.step + self.rng.u64(2..10);
        let id = run.save(state.train_to(step))?.id;
        drop(run);
        for (key, bytes) in self.client.contents() {
            if !key.as_ref().contains("/log/") {
                contents.entry(key).or_insert(bytes);
            }
        }
        self.client.replace_contents(&contents);

        self.oracle.all.push(Saved { id, step, parent: self.oracle.head, ..Saved::default() });
        self.orphan = Some(self.oracle.all.len() - 1);
        self.count("a lost record");
        Ok(())
    }

    /// Compares the store with the oracle, and returns how many checkpoints have gone.
    fn take_losses(
        &mut self,
        reason_against: impl Fn(&Oracle, usize) -> Option<&str>,
    ) -> Result<usize> {
        let store = self.client.store();
        let listed = BTreeSet::from_iter(store.list()?.into_iter().map(|info| info.id));
        let mut lost = self.oracle.listed();
        lost.retain(|index| !listed.contains(&self.oracle.all[*index].id));
        for &index in &lost {
            let reason = reason_against(&self.oracle, index);
            assert_eq!(reason, None, "{index} is lost, of {:#?}", self.oracle);
        }
        for &index in &lost {
            self.oracle.all[index].is_listed = false;
        }
        assert_eq!(self.oracle.listed().len(), listed.len());

        let head = &self.oracle.all[self.oracle.head.unwrap()];
        assert_eq!(store.head()?.unwrap().info().id, head.id);
        self.orphan.take_if(|orphan| self.oracle.all[*orphan].step <= head.step);
        if let Some(orphan) = self.orphan {
            let manifest = format!("checkpoints/{}/manifest.json", self.oracle.all[orphan].id);
            assert!(self.client.keys("checkpoints").contains(&manifest), "{manifest}");
        }
        Ok(lost.len())
    }

    fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }
}

#[test]
fn a_forgetful_user_loses_only_what_was_named_or_what_its_rules_let_go() -> Result<()> {
    let mut tally = BTreeMap::new();
    for seed in 0..16 {
        println!("seed {seed}");
        let rng = fastrand::Rng::with_seed(seed);
        let mut user =
            User { rng, client: Flaky::default(), oracle: Oracle::default(), orphan: None, tally };
        for _ in 0..30 {
            user.act()?;
        }
        assert_eq!(user.client.store().verify_all()?.damage, []);
        tally = user.tally;
    }
    assert!(tally.len() == 9 && tally.values().all(|count| *count >= 3), "{tally:?}");
    Ok(())
}
