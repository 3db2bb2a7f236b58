//! A store that fails: each call in turn, before and after it acts.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use crate::support::*;

/// Has `client` fail `count` calls from the `first` on, and returns the number of calls so far.
pub fn fail_calls(client: &Flaky, first: usize, count: usize, fault: Fault) -> Arc<AtomicUsize> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    client.on_call(move |_| {
        let index = counter.fetch_add(1, Ordering::SeqCst);
        (index >= first && index - first < count).then_some(if index == first {
            fault
        } else {
            Fault::Before
        })
    });
    calls
}

/// Runs `scenario` with each call as the first to fail, until it makes too few calls to meet one.
pub fn for_each_call(scenario: impl Fn(usize, Fault) -> usize + Sync) {
    std::thread::scope(|scope| {
        for fault in [Fault::Before, Fault::After] {
            let scenario = &scenario;
            scope.spawn(move || {
                assert!((0..).find(|&first| scenario(first, fault) <= first) > Some(5))
            });
        }
    });
}

/// Resumes from step 1 and saves steps 2 and 3, and returns the last step that was acknowledged.
fn resume_and_save_twice(store: &Store) -> u64 {
    let Ok(mut run) = writer(store).keep_last(1).resume(&mut Model::blank()) else { return 1 };
    (2..=3).take_while(|step| run.save(&Model::at(*step)).is_ok()).last().unwrap_or(1)
}

/// After one more save, the store holds that checkpoint's three files and nothing else.
fn assert_recovers(client: &Flaky, run: &mut Run) {
    run.save(&Model::at(50)).unwrap();
    assert_eq!(head_step(&client.store()).unwrap(), Some(50));
    assert_eq!(client.keys("checkpoints").len(), 3, "{:?}", client.keys("checkpoints"));
}

#[test]
fn killed_at_any_call_the_last_commit_loads_and_the_next_run_clears_up() {
    for_each_call(|first, fault| {
        let client = Flaky::default();
        start(writer(&client.store()).keep_last(1)).save(&Model::at(1)).unwrap();
        let calls = fail_calls(&client, first, usize::MAX, fault);
        let acknowledged = resume_and_save_twice(&client.store());

        let next = client.other();
        let head = head_step(&next.store()).unwrap().unwrap();
        assert!(
            head == acknowledged || head == acknowledged + 1,
            "call {first}: {head} after {acknowledged}"
        );
        assert_recovers(&next, &mut start(writer(&next.store()).keep_last(1)));
        calls.load(Ordering::SeqCst)
    });
}

#[test]
fn one_lost_request_or_reply_fails_nothing_and_commits_nothing_twice() {
    for_each_call(|first, fault| {
        let client = Flaky::default();
        save_steps(&client.store(), [1]);
        let calls = fail_calls(&client, first, 1, fault);
        assert_eq!(resume_and_save_twice(&client.store()), 3, "call {first}, {fault:?}");
        assert_eq!(
            (head_step(&client.other().store()).unwrap(), client.keys("log").len()),
            (Some(3), 5)
        );
        calls.load(Ordering::SeqCst)
    });
}

#[test]
fn after_an_outage_at_any_call_the_same_writer_carries_on() {
    for_each_call(|first, fault| {
        let (client, committed) = (Flaky::default(), Arc::new(Mutex::new(Vec::new())));
        let report = committed.clone();
        let mut run = start(
            writer(&client.store())
                .keep_last(1)
                .on_commit(move |info| report.lock().push(info.step)),
        );
        run.save(&Model::at(1)).unwrap();
        let calls = fail_calls(&client, first, usize::MAX, fault);
        let outcome = run.save(&Model::at(2)).map(drop).map_err(|error| error.kind());

        client.heal();
        let head = head_step(&client.store()).unwrap().unwrap();
        assert_recovers(&client, &mut run);
        match outcome {
            Ok(()) => assert_eq!((head, &committed.lock()[..]), (2, &[1, 2, 50][..])),
            Err(ErrorKind::Unavailable) => {
                assert_eq!((head, &committed.lock()[..]), (1, &[1, 50][..]))
            }
            // The next save settles it, by finding the record or by sending it again.
            Err(ErrorKind::OutcomeUnknown) => assert_eq!(committed.lock()[..], [1, 2, 50]),
            Err(other) => panic!("call {first}: {other:?}"),
        }
        calls.load(Ordering::SeqCst)
    });
}

#[test]
fn a_missing_bucket_or_a_failing_listing_is_not_a_fresh_start() {
    for (fault, mention) in [
        (Fault::NotFound, "bucket does not exist"),
        (Fault::Denied, "credentials"),
        (Fault::Before, "reset"),
    ] {
        let client = Flaky::default();
        client.on_call(move |call| (call.op == Op::List).then_some(fault));
        fails(client.store().head(), ErrorKind::Unavailable, mention);
        fails(writer(&client.store()).resume(&mut Model::blank()), ErrorKind::Unavailable, mention);
    }
}

#[test]
fn a_missing_directory_is_an_error_for_a_reader_and_is_made_by_a_writer() -> Result<()> {
    let parent = tempdir()?;
    let store = Store::open(parent.path().join("not/there"))?;
    fails(store.head(), ErrorKind::Unavailable, "not/there");
    assert!(!parent.path().join("not").exists());
    save_steps(&store, [1]);
    assert_eq!(head_step(&store)?, Some(1));
    Ok(())
}

#[test]
fn a_server_that_ignores_conditional_writes_is_found_out_at_the_claim() {
    let client = Flaky::default();
    client.on_call(|_| Some(Fault::IgnoreCondition));
    fails(
        writer(&client.store()).resume(&mut Model::blank()),
        ErrorKind::Unsupported,
        "conditional writes",
    );
}

#[test]
fn uploads_have_equal_parts_restart_when_forgotten_and_are_aborted_on_failure() -> Result<()> {
    let (client, calls) = (Flaky::default(), Arc::new(Mutex::new(Vec::new())));
    let mut model = Model::sized((17 << 20) / 4);
    let mut run = writer(&client.store()).resume(&mut model)?;
    let seen = calls.clone();
    client.on_call(move |call| {
        let mut seen = seen.lock();
        let is_first_completion = call.op == Op::Complete && !seen.contains(&Op::Complete);
        seen.push(call.op);
        is_first_completion.then_some(Fault::NotFound)
    });
    run.save(model.go_to(1))?;
    let count = |op| calls.lock().iter().filter(|seen| **seen == op).count();
    assert_eq!(
        [Op::StartUpload, Op::Part(8 << 20), Op::Abort, Op::Complete].map(count),
        [2, 4, 1, 2]
    );

    calls.lock().clear();
    let seen = calls.clone();
    client.on_call(move |call| {
        seen.lock().push(call.op);
        matches!(call.op, Op::Part(_)).then_some(Fault::Before)
    });
    fails(run.save(model.go_to(2)), ErrorKind::Unavailable, "safetensors");
    assert_eq!((count(Op::Abort), count(Op::Complete)), (count(Op::StartUpload), 0));
    Ok(())
}
