//! A tensor that has not changed is pointed to, and not written again.

use std::{fs, path::Path};

use crate::support::*;

const LAYER: usize = 1 << 16;

/// Twenty layers, of which only the last trains.
struct Layers(Vec<Var>, Role);

impl Stateful for Layers {
    fn state(&self) -> state::Result<State> {
        Ok(self.0.iter().enumerate().fold(State::new(), |state, (index, layer)| {
            let role = if index == 19 { Role::Trainable } else { self.1 };
            state.tensor(format!("layer.{index}"), layer, role)
        }))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

fn layers(role: Role, factor: f32) -> Result<Layers> {
    let layer = |index| Var::from_vec(vec![factor * index as f32; LAYER], LAYER, CPU);
    Ok(Layers((1..=20).map(layer).collect::<Result<_, _>>()?, role))
}

fn size(directory: &Path) -> usize {
    files(directory).values().map(Vec::len).sum()
}

#[test]
fn with_95_percent_unchanged_a_save_writes_little_more_than_what_changed() -> Result<()> {
    // Unchanged weights are found by their content, so they need not be declared frozen.
    for role in [Role::Frozen, Role::Trainable] {
        let (directory, mut model) = (tempdir()?, layers(role, 1.)?);
        let store = Store::open(&directory)?;
        writer(&store).resume(&mut model)?.save(&model)?;
        let mut run = writer(&store).resume(&mut model)?;
        model.0[19].set(&model.0[19].neg()?)?;
        let before = size(directory.path());
        run.save(&model)?;
        let (written, changed) = (size(directory.path()) - before, LAYER * size_of::<f32>());
        assert!((changed..changed + changed / 10).contains(&written), "{written} for {changed}");

        store.prune(&[Keep::Last(1)])?;
        let mut restored = layers(role, 0.)?;
        store.head()?.unwrap().restore(&mut restored)?;
        assert_eq!(state::fingerprint(&restored)?, state::fingerprint(&model)?);
    }
    Ok(())
}

#[test]
fn a_full_rewrite_needs_no_older_file() -> Result<()> {
    let (directory, mut model) = (tempdir()?, layers(Role::Frozen, 1.)?);
    let store = Store::open(&directory)?;
    let mut run = writer(&store).resume(&mut model)?;
    let first = run.save(&model)?;
    run.save_with(&model, &SaveOptions::new().full_rewrite())?;
    fs::remove_dir_all(directory.path().join("checkpoints").join(first.id))?;
    assert_eq!(store.verify(&Pick::Head)?.damage, []);
    Ok(())
}
