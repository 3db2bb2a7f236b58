//! Writers, retention and crashes, interleaved at random down to single store calls.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use object_store::ObjectStoreExt;
use parking_lot::Mutex;

use crate::support::*;

struct World {
    rng: fastrand::Rng,
    objects: Flaky,
    writers: [Option<(Flaky, Run)>; 2],
    /// Every save has a step of its own, so a step names a save.
    last_step: u64,
    acknowledged: Vec<u64>,
    fenced: Vec<u64>,
}

type Shared = Arc<Mutex<World>>;

/// One party claims or saves. At one of its store calls the other may take turns, and it may die.
fn act(world: &Shared, party: usize, others_turns: usize) {
    let (mut rng, held, objects, step) = {
        let mut world = world.lock();
        world.last_step += 1;
        (world.rng.fork(), world.writers[party].take(), world.objects.clone(), world.last_step)
    };
    let (client, run) =
        held.filter(|_| rng.u8(..6) > 0).map_or((objects.other(), None), |(c, run)| (c, Some(run)));
    let (at_call, dies) = (rng.usize(..12), rng.u8(..6) == 0);
    let last_fault = if rng.bool() { Fault::Denied } else { Fault::After };
    let (calls, dead) = (AtomicUsize::new(0), Arc::new(AtomicBool::new(false)));
    let (shared, is_dead) = (world.clone(), dead.clone());
    client.on_call(move |_| {
        if calls.fetch_add(1, Ordering::SeqCst) != at_call {
            return is_dead.load(Ordering::SeqCst).then_some(Fault::Denied);
        }
        (0..others_turns).for_each(|_| act(&shared, 1 - party, 0));
        is_dead.store(dies, Ordering::SeqCst);
        dies.then_some(last_fault)
    });

    let outcome = match run {
        Some(mut run) => {
            let saved = run.save(&Model::at(step));
            match saved.as_ref().map_err(Error::kind) {
                Ok(_) => world.lock().acknowledged.push(step),
                Err(ErrorKind::Fenced) => world.lock().fenced.push(step),
                Err(_) => {}
            }
            saved.map(|_| run)
        }
        None => {
            let (mut model, promised) =
                (Model::blank(), world.lock().acknowledged.iter().max().copied());
            let run = writer(&client.store()).keep_last(rng.usize(1..=3)).resume(&mut model);
            run.inspect(|run| assert!(run.resumed().map(|_| model.whole_step()) >= promised))
        }
    };
    client.heal();
    match outcome {
        _ if dead.load(Ordering::SeqCst) => {}
        Ok(run) => world.lock().writers[party] = Some((client, run)),
        // A claimer is fenced, or its checkpoint dropped, if the other takes over while it restores.
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::Fenced | ErrorKind::Expired), "{error}")
        }
    }
    let head = head_step(&objects.store()).unwrap();
    assert!(head >= world.lock().acknowledged.iter().max().copied());
}

/// The step of each commit in the log. Each has to be by the writer of the last claim before it.
fn commits(objects: &Flaky) -> Vec<u64> {
    let (mut epoch, mut steps) = (0, Vec::new());
    for key in objects.keys("log") {
        let path = format!("base/{key}").into();
        let bytes =
            pollster::block_on(async { objects.objects.get(&path).await?.bytes().await }).unwrap();
        let record = serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["content"].take();
        if record["kind"] == "claim" {
            epoch = record["seq"].as_u64().unwrap();
        } else {
            let (step, rest) =
                record["head"]["id"].as_str().unwrap()["step-".len()..].split_once('.').unwrap();
            assert!(rest.starts_with(&format!("{epoch}-")), "a fenced writer committed: {record}");
            steps.push(step.parse().unwrap());
        }
    }
    steps
}

#[test]
fn no_acknowledged_save_is_lost_no_fenced_one_counts_and_no_litter_stays() {
    let mut fences = 0;
    for seed in 0..60 {
        let (mut rng, objects) = (fastrand::Rng::with_seed(seed), Flaky::default());
        let (acknowledged, fenced) = (Vec::new(), Vec::new());
        let world = World {
            rng: rng.fork(),
            objects: objects.clone(),
            writers: [None, None],
            last_step: 0,
            acknowledged,
            fenced,
        };
        let world = Arc::new(Mutex::new(world));
        for _ in 0..14 {
            act(&world, rng.usize(..2), rng.usize(..4));
        }
        let (committed, world) = (commits(&objects), world.lock());
        assert!(world.acknowledged.iter().all(|step| committed.contains(step)), "seed {seed}");
        assert!(!world.fenced.iter().any(|step| committed.contains(step)), "seed {seed}");
        fences += world.fenced.len();

        // Three saves, so that the last 3 of any earlier rule are this run's.
        let mut last_run = start(writer(&objects.store()).keep_last(3));
        for step in 998..=1000 {
            last_run.save(&Model::at(step)).unwrap();
        }
        assert_eq!(
            (head_step(&objects.store()).unwrap(), objects.keys("checkpoints").len()),
            (Some(1000), 3 * 2 + 1),
            "seed {seed}"
        );
    }
    assert!(fences > 60, "only {fences} saves met a fence");
}
