//! Saved on some ranks, restored on others.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use crate::support::*;

/// Cuts `0..len` into `count` ranges in any order, some of which may be empty.
fn cuts(random: &mut fastrand::Rng, len: usize, count: usize) -> Vec<Range<usize>> {
    let mut edges = Vec::from_iter((1..count).map(|_| random.usize(..=len)).chain([0, len]));
    edges.sort_unstable();
    let mut ranges = Vec::from_iter(edges.windows(2).map(|pair| pair[0]..pair[1]));
    random.shuffle(&mut ranges);
    ranges
}

/// Restores into a blank copy of each rank's state, and requires that state.
fn require_restored(
    store: impl Fn(Rank) -> Store + Sync,
    world_size: usize,
    state: impl Fn(Rank) -> Placed + Sync,
) {
    job(world_size, |rank, ranks| {
        let (expected, mut live) = (state(rank), state(rank).blank());
        writer(&store(rank)).resume_with_ranks(ranks, &mut live).unwrap();
        assert!(live.values() == expected.values(), "{rank:?} of {:?}", expected.0);
    });
}

#[test]
fn any_layout_restores_as_any_other_and_a_gap_or_an_overlap_is_refused() -> Result<()> {
    for seed in 0..120 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let shape = Vec::from_iter((0..random.usize(1..=3)).map(|_| random.usize(..7)));
        let whole =
            counting(&shape).to_dtype([DType::F32, DType::BF16, DType::U8][seed as usize % 3])?;
        let [(dim, mut ranges), (new_dim, new_ranges)] = [(); 2].map(|()| {
            let (dim, ranks) = (random.usize(..shape.len()), random.usize(1..=5));
            (dim, cuts(random, shape[dim], ranks))
        });
        let state = |dim, range: &Range<usize>| {
            Placed::default().with_slice("sliced", &whole, dim, range.clone()).with(
                "copy",
                &whole,
                Placement::Replicated,
            )
        };
        let store = Store::memory();
        for saved in save_on(&store, ranges.len(), |rank| state(dim, &ranges[rank.index()])) {
            saved?;
        }
        assert!(store.verify_all()?.damage.is_empty());
        assert_eq!(
            values(&store.head()?.unwrap().tensors("model", CPU)?["sliced"]),
            values(&whole)
        );
        require_restored(
            |_| store.clone(),
            new_ranges.len(),
            |rank| state(new_dim, &new_ranges[rank.index()]),
        );

        let Some(range) = ranges.iter_mut().find(|range| range.start < range.end) else { continue };
        let cause = if range.start > 0 && random.bool() {
            range.start -= 1;
            "both have"
        } else {
            range.end -= 1;
            "no rank has"
        };
        let store = Store::memory();
        for saved in save_on(&store, ranges.len(), |rank| state(dim, &ranges[rank.index()])) {
            fails(saved, ErrorKind::InvalidInput, cause);
        }
        assert!(store.head()?.is_none());
    }
    Ok(())
}

#[test]
fn a_rank_reads_little_more_than_its_share() -> Result<()> {
    const CHUNK: usize = 4 << 20;
    const ROW: usize = 4 * 4099;
    let (whole, client) = (counting(&[4001, 4099]), Flaky::default());
    let state = |range| Placed::default().with_slice("rows", &whole, 0, range);
    let uneven = [0..700, 700..701, 701..2900, 2900..4001];
    for saved in save_on(&client.store(), 4, |rank| state(uneven[rank.index()].clone())) {
        saved?;
    }
    for world_size in 1..=3 {
        let clients = Vec::from_iter((0..world_size).map(|_| client.other()));
        require_restored(
            |rank| clients[rank.index()].store(),
            world_size,
            |rank| state(rank.share(4001)),
        );
        for (index, client) in clients.iter().enumerate() {
            let share = Rank::new(index, world_size)?.share(4001).len() * ROW;
            let read = client.bytes_read.load(Ordering::Relaxed) as usize;
            assert!((share..share + 2 * CHUNK).contains(&read), "{read} bytes for {share}");
        }
    }
    // Across the stored slices, so that chunks begin and end within rows.
    let columns = |rank: Rank| Placed::default().with_slice("rows", &whole, 1, rank.share(4099));
    require_restored(|_| client.store(), 2, columns);
    Ok(())
}

fn with_private_parts(rank: Rank) -> Components<'static> {
    let statistics = Tensor::full(rank.index() as f32, 1 + rank.index() % 2, CPU).unwrap();
    let model = Placed::default().with_slice("weight", &counting(&[3, 5]), 1, rank.share(5));
    Components::new()
        .with("model", model.with("mean", &statistics.sum_all().unwrap(), Placement::Private))
        .with_private("cursor", Value(10 + rank.index()))
        .with("shared", Value(7))
}

#[test]
fn private_state_comes_back_to_its_rank_or_is_reported() -> Result<()> {
    let (store, fork) = (Store::memory(), Store::memory());
    save_on(&store, 3, with_private_parts).into_iter().try_for_each(|saved| saved.map(drop))?;
    store.head()?.unwrap().fork(&fork, &ImportOptions::new())?;
    for (store, world_size) in
        [(&store, 3), (&store, 1), (&store, 2), (&store, 5), (&fork, 3), (&fork, 5)]
    {
        job(world_size, |rank, ranks| {
            let (mean, mut cursor) = (Tensor::new(-1f32, CPU).unwrap(), Value(0_usize));
            let model = Placed(vec![("mean".into(), mean.clone(), Placement::Private)]);
            let mut live = Components::new()
                .with("model", model.with_slice("weight", &counting(&[3, 5]), 0, rank.share(3)))
                .with_private("cursor", &mut cursor)
                .with("shared", Value(0));
            let run = writer(store).resume_with_ranks(ranks, &mut live).unwrap();
            drop(live);
            let (stored_rank, reassigned) =
                (rank.index() % 3, &run.resumed().unwrap().report.reassigned);
            assert_eq!((*cursor, values(&mean)[0]), (10 + stored_rank, [0., 2., 2.][stored_rank]));
            assert_eq!(
                reassigned,
                &["cursor", "model:mean"][..if world_size == 3 { 0 } else { 2 }]
            );
        });
    }
    Ok(())
}

#[test]
fn readers_see_whole_tensors() -> Result<()> {
    let (store, directory) = (Store::memory(), tempdir()?);
    save_on(&store, 3, with_private_parts).into_iter().try_for_each(|saved| saved.map(drop))?;
    let head = store.head()?.unwrap();
    let description = head.describe();
    assert_eq!(
        (description.world_size, &description.components["model"].tensors["weight"].shape[..]),
        (3, &[3, 5][..])
    );

    let alone = saved(&mut with_private_parts(Rank::SOLO));
    let diff = head.diff(&alone)?;
    assert_eq!(diff.equal_tensors, 2);
    assert_eq!(
        Vec::from_iter(diff.tensors.iter().map(|t| &*t.name)),
        ["model@1:mean", "model@2:mean"]
    );

    let out = directory.path().join("model.safetensors");
    head.export(&out, &ExportOptions::new())?;
    let exported = candle_core::safetensors::load(out, CPU)?;
    assert_eq!((exported.len(), values(&exported["weight"])), (2, values(&counting(&[3, 5]))));
    Ok(())
}

#[test]
fn a_slice_alone_or_out_of_bounds_is_refused() -> Result<()> {
    let mut half = Placed::default().with_slice("rows", &counting(&[4]), 0, 0..2);
    fails(
        writer(&Store::memory()).resume(&mut half)?.save(&half),
        ErrorKind::InvalidInput,
        "resume_with_ranks",
    );
    for (dim, start, total) in [(1, 0, 4), (0, 1, 4), (0, usize::MAX, 4), (0, 0, usize::MAX)] {
        let mut odd = Placed::default().with(
            "rows",
            &counting(&[4]),
            Placement::Sliced { dim, start, total },
        );
        fails(
            writer(&Store::memory()).resume(&mut odd),
            ErrorKind::InvalidInput,
            "correct its placement",
        );
    }
    Ok(())
}

#[test]
fn requests_and_the_manifest_grow_no_faster_than_the_slices() -> Result<()> {
    let whole = counting(&[256, 2]);
    let cost = |world_size: usize| -> Result<[usize; 2]> {
        let (client, requests) = (Flaky::default(), Arc::new(AtomicUsize::new(0)));
        let counter = requests.clone();
        client.on_call(move |call| {
            // How often a rank looks for a message or a takeover goes by the clock, not by the ranks.
            let is_poll = match call.op {
                Op::List => call.key.contains("ranks"),
                Op::Get => ["r0000.json", "00000002.json", "00000003.json"]
                    .iter()
                    .any(|end| call.key.ends_with(end)),
                _ => false,
            };
            counter.fetch_add(usize::from(!is_poll), Ordering::Relaxed);
            None
        });
        let state = |rank: Rank| {
            let slices = ["a", "b"].iter().fold(Placed::default(), |state, name| {
                state.with_slice(name, &whole, 0, rank.share(256))
            });
            slices.with("copy", &whole, Placement::Replicated)
        };
        let id = save_on(&client.store(), world_size, state).remove(world_size - 1)?.id;
        require_restored(|_| client.store(), world_size, state);
        let key = format!("base/checkpoints/{id}/manifest.json").into();
        let manifest =
            pollster::block_on(object_store::ObjectStoreExt::head(&*client.objects, &key))?;
        Ok([requests.load(Ordering::Relaxed), manifest.size as usize])
    };
    let (few, many) = (cost(16)?, cost(256)?);
    assert!(many[0] <= 16 * few[0] && many[1] <= 16 * few[1], "{few:?} became {many:?}");
    Ok(())
}

#[test]
fn empty_slices_are_not_taken_for_tied_tensors() -> Result<()> {
    let (store, nothing) = (Store::memory(), Tensor::zeros(0, DType::F32, CPU)?);
    let other = (counting(&[2]) * 2.)?;
    let mut whole = Placed::default().with_slice("a", &counting(&[2]), 0, 0..2).with_slice(
        "b",
        &other,
        0,
        0..2,
    );
    writer(&store).resume(&mut whole)?.save(&whole)?;
    let empty = Placement::Sliced { dim: 0, start: 0, total: 2 };
    let mut live = Placed(["a", "b"].map(|name| (name.into(), nothing.clone(), empty)).into());
    assert_eq!(store.head()?.unwrap().restore(&mut live)?.applied.len(), 2);
    Ok(())
}

#[test]
fn private_state_that_no_live_component_takes_is_reported() -> Result<()> {
    let store = Store::memory();
    let state = |rank: Rank| {
        let names = if rank.index() == 1 { &["queue"][..] } else { &[] };
        let own = names.iter().fold(Placed::default(), |own, name| {
            own.with(name, &counting(&[2]), Placement::Private)
        });
        Components::new()
            .with("model", own.with("weight", &counting(&[2]), Placement::Replicated))
            .with_private("cursor", Value(0))
    };
    save_on(&store, 2, state).into_iter().try_for_each(|saved| saved.map(drop))?;
    let mut model = Placed::default().with("weight", &counting(&[2]), Placement::Replicated);
    let mut reassigned =
        |options| store.head()?.unwrap().restore_with(&mut model, &options).map(|r| r.reassigned);
    assert_eq!(reassigned(RestoreOptions::new().allow_partial())?, ["cursor", "model:queue"]);
    assert_eq!(reassigned(RestoreOptions::new().weights_only())?, ["model:queue"]);
    Ok(())
}

/// Sums of gradients that wait for the update, as a loop holds them.
struct Pending(Option<Tensor>);

impl Stateful for Pending {
    fn state(&self) -> state::Result<State> {
        let state = State::new().private().variable_names(CPU);
        Ok(self.0.iter().fold(state, |state, sum| state.variable_tensor("w", sum, Role::Trainable)))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

#[test]
fn another_number_of_ranks_is_refused_in_mid_accumulation() -> Result<()> {
    let state = |sum| {
        let model = Placed::default().with("w", &counting(&[2]), Placement::Replicated);
        Components::new().with("model", model).with("loop", Pending(sum))
    };
    for (stored_ranks, live_ranks) in [(1, 2), (2, 1), (2, 3), (2, 2)] {
        for sum in [None, Some(counting(&[2]))] {
            let store = Store::memory();
            for saved in save_on(&store, stored_ranks, |_| state(sum.clone())) {
                saved?;
            }
            let resume = |_, ranks: Ranks<'_>| {
                writer(&store).resume_with_ranks(ranks, &mut state(None)).map(drop)
            };
            for resumed in job(live_ranks, resume) {
                if sum.is_some() && stored_ranks != live_ranks {
                    fails(resumed, ErrorKind::Mismatch, "mid-accumulation");
                } else {
                    resumed?;
                }
            }
            store
                .head()?
                .unwrap()
                .restore_with(&mut state(None), &RestoreOptions::new().weights_only())?;
        }
    }
    Ok(())
}
