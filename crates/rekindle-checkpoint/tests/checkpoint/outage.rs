//! Training goes on while the store is away, and gives up when it has said that it would.

use std::{
    fs,
    sync::{Barrier, mpsc},
    thread,
    time::Duration,
};

use crate::support::*;

const FOR_EVER: Duration = Duration::from_secs(3600);
const A_MOMENT: Duration = Duration::from_millis(200);

fn go_away(client: &Flaky) {
    client.on_call(|_| Some(Fault::Before));
}

#[test]
fn steps_go_on_and_the_missed_save_follows_once_the_store_is_back() -> Result<()> {
    let client = Flaky::default();
    let mut run = start(writer(&client.store()).every_steps(10).tolerate_outages(FOR_EVER));
    go_away(&client);
    let mut saved_at = Vec::new();
    for step in 1..=35 {
        if run.save_if_due(&Model::at(step))? {
            saved_at.push(step);
        }
    }
    assert_eq!(saved_at, [10]);
    assert!(!run.is_due(&Model::at(35))?);

    client.heal();
    assert_eq!(run.wait()?.map(|saved| saved.step), Some(10));
    assert!(run.save_if_due(&Model::at(36))?);
    assert!(run.finish(&Model::at(36))?.is_none());
    assert_eq!(steps(client.store().list()?), [10, 36]);
    assert_eq!(head_step(&client.store())?, Some(36));
    Ok(())
}

#[test]
fn an_outage_from_any_call_on_fails_no_save_and_commits_nothing_twice() -> Result<()> {
    // More calls in a row than the retries of one request.
    const LENGTH: usize = 14;
    thread::scope(|scope| {
        for first in 0..16 {
            for fault in [Fault::Before, Fault::After] {
                scope.spawn(move || {
                    let client = Flaky::default();
                    let checkpointer = writer(&client.store()).keep_last(2);
                    let mut run = start(checkpointer.tolerate_outages(FOR_EVER));
                    run.save(&Model::at(1)).unwrap();
                    crate::faults::fail_calls(&client, first, LENGTH, fault);
                    run.save(&Model::at(2)).unwrap();
                    client.heal();
                    let store = client.store();
                    assert_eq!(steps(store.list().unwrap()), [1, 2], "{fault:?} at {first}");
                    assert_eq!(head_step(&store).unwrap(), Some(2));
                });
            }
        }
    });
    Ok(())
}

#[test]
fn a_directory_that_loses_its_mount_is_waited_for_by_default() -> Result<()> {
    let parent = tempdir()?;
    let mounted = parent.path().join("store");
    let unmounted = parent.path().join("elsewhere");
    let store = Store::open(&mounted)?;
    let mut run = start(Checkpointer::new(&store, "test").every_steps(1));
    fs::rename(&mounted, &unmounted)?;
    assert!(run.save_if_due(&Model::at(1))?);
    assert!(!run.save_if_due(&Model::at(2))?);

    fs::rename(&unmounted, &mounted)?;
    run.finish(&Model::at(2))?;
    assert_eq!(steps(store.list()?), [1, 2]);
    Ok(())
}

#[test]
fn past_the_limit_the_save_is_given_up_and_the_run_can_save_again() -> Result<()> {
    let client = Flaky::default();
    let mut run = start(writer(&client.store()).tolerate_outages(A_MOMENT));
    go_away(&client);
    fails(run.save(&Model::at(1)), ErrorKind::OutcomeUnknown, "the limit is 200ms");
    client.heal();
    run.save(&Model::at(2))?;
    assert_eq!(head_step(&client.store())?, Some(2));
    Ok(())
}

/// The signal is the whole process's, so no other test here may listen for it.
#[cfg(unix)]
#[test]
fn a_stop_request_cuts_the_wait_short() -> Result<()> {
    let client = Flaky::default();
    let stop = runtime::StopSignal::install()?;
    let checkpointer = writer(&client.store()).every_steps(1).on_stop(&stop);
    let mut run = start(checkpointer.tolerate_outages(FOR_EVER).stop_deadline(A_MOMENT));
    go_away(&client);
    assert!(run.save_if_due(&Model::at(1))?);
    signal_hook::low_level::raise(signal_hook::consts::SIGUSR1)?;
    fails(run.finish(&Model::at(2)), ErrorKind::OutcomeUnknown, "after a stop request");
    Ok(())
}

#[test]
fn a_refusal_is_no_outage() {
    let client = Flaky::default();
    let mut run = start(writer(&client.store()).tolerate_outages(FOR_EVER));
    client.on_call(|_| Some(Fault::Denied));
    fails(run.save(&Model::at(1)), ErrorKind::Unavailable, "credentials");
}

#[test]
fn all_ranks_train_on_while_one_has_lost_the_store() -> Result<()> {
    let objects = Flaky::default();
    let all_have_trained = Barrier::new(3);
    job(3, |rank, ranks| {
        let client = objects.other();
        let checkpointer = writer(&client.store()).every_steps(10).tolerate_outages(FOR_EVER);
        let mut run = checkpointer.resume_with_ranks(ranks, &mut Model::blank()).unwrap();
        if rank.index() == 1 {
            go_away(&client);
        }
        for step in 1..=25 {
            assert_eq!(run.save_if_due(&Model::at(step)).unwrap(), step == 10);
        }
        all_have_trained.wait();
        client.heal();
        run.finish(&Model::at(25)).unwrap();
    });
    assert_eq!(steps(objects.store().list()?), [10, 25]);
    Ok(())
}

#[test]
fn all_ranks_give_up_together() {
    let objects = Flaky::default();
    let (report, reports) = mpsc::channel();
    job(2, |rank, ranks| {
        let client = objects.other();
        let checkpointer = writer(&client.store()).tolerate_outages(A_MOMENT);
        let mut run = checkpointer.resume_with_ranks(ranks, &mut Model::blank()).unwrap();
        if rank.index() == 1 {
            go_away(&client);
        }
        let error = fails(run.save(&Model::at(1)), ErrorKind::OutcomeUnknown, "on rank 1");
        report.send(error.to_string()).unwrap();
    });
    assert_eq!(reports.recv(), reports.recv());
}

#[test]
fn a_directory_that_comes_and_goes_costs_no_checkpoint_and_no_metric() -> Result<()> {
    let parent = tempdir()?;
    let mounted = parent.path().join("store");
    let unmounted = parent.path().join("elsewhere");
    let store = Store::open(&mounted)?;
    let mut state = Recording::new();
    let mut run = Checkpointer::new(&store, "test").keep_last(2).resume(&mut state)?;
    thread::scope(|scope| {
        let trainer = scope.spawn(|| {
            for step in 1..=40 {
                run.save(state.train_to(step)).unwrap();
            }
        });
        let mut random = fastrand::Rng::with_seed(22);
        while !trainer.is_finished() {
            fs::rename(&mounted, &unmounted).unwrap();
            thread::sleep(Duration::from_millis(5));
            fs::rename(&unmounted, &mounted).unwrap();
            thread::sleep(Duration::from_millis(random.u64(10..80)));
        }
    });
    assert_eq!(steps(store.list()?), [39, 40]);
    assert_eq!(store.verify_all()?.damage, []);
    assert_eq!(store.history(&Pick::Head)?, curve_up_to(40));
    Ok(())
}

#[test]
fn a_rank_that_waits_for_the_store_is_not_late() -> Result<()> {
    let objects = Flaky::default();
    job(2, |rank, ranks| {
        let client = objects.other();
        let ranks = ranks.timeout(5 * A_MOMENT);
        let checkpointer = Checkpointer::new(&client.store(), "test");
        let mut run = checkpointer.resume_with_ranks(ranks, &mut Model::blank()).unwrap();
        if rank.index() == 1 {
            go_away(&client);
            thread::spawn(move || {
                thread::sleep(12 * A_MOMENT);
                client.heal();
            });
        }
        run.save(&Model::at(1)).unwrap();
    });
    assert_eq!(head_step(&objects.store())?, Some(1));
    Ok(())
}

#[test]
fn a_run_that_is_dropped_waits_only_as_long_as_after_a_stop_request() -> Result<()> {
    let client = Flaky::default();
    let mut run = start(Checkpointer::new(&client.store(), "test").stop_deadline(A_MOMENT));
    go_away(&client);
    run.save_in_background(&Model::at(1), &SaveOptions::new())?;
    drop(run);
    assert_eq!(head_step(&client.other().store())?, None);
    Ok(())
}
