//! Every kind of tensor comes back, and other programs can read it.

use rekindle_checkpoint::state::fingerprint;

use crate::support::*;

const DTYPES: [(&str, DType, usize); 14] = [
    ("u8", DType::U8, 8),
    ("u32", DType::U32, 32),
    ("i16", DType::I16, 16),
    ("i32", DType::I32, 32),
    ("i64", DType::I64, 64),
    ("bf16", DType::BF16, 16),
    ("f16", DType::F16, 16),
    ("f32", DType::F32, 32),
    ("f64", DType::F64, 64),
    ("f8e4m3", DType::F8E4M3, 8),
    ("f8e8m0", DType::F8E8M0, 8),
    ("f6e2m3", DType::F6E2M3, 6),
    ("f6e3m2", DType::F6E3M2, 6),
    ("f4", DType::F4, 4),
];

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
}

/// Saves `state` both ways, and checks that each brings a `blank` one to the same bits.
fn assert_comes_back(mut state: Tensors, blank: impl Fn() -> Tensors) -> Result<()> {
    let store = Store::memory();
    let mut run = writer(&store).resume(&mut state)?;
    for in_background in [false, true] {
        let options = SaveOptions::new().full_rewrite();
        if in_background {
            run.save_in_background(&state, &options)?
        } else {
            drop(run.save_with(&state, &options)?)
        }
        run.wait()?;
        let mut restored = blank();
        assert_ne!(fingerprint(&restored)?, fingerprint(&state)?);
        store.head()?.unwrap().restore(&mut restored)?;
        assert_eq!(fingerprint(&restored)?, fingerprint(&state)?);
    }
    Ok(())
}

fn of_every_dtype(seed: u64) -> Tensors {
    let tensor = |dtype, bits| {
        Tensor::from_raw_buffer(&random_bytes(seed, 12 * bits / 8), dtype, &[3, 4], CPU).unwrap()
    };
    Tensors(DTYPES.map(|(name, dtype, bits)| (name, tensor(dtype, bits))).into())
}

#[test]
fn every_dtype_comes_back() -> Result<()> {
    assert_comes_back(of_every_dtype(1), || of_every_dtype(2))?;
    let read = saved(&mut of_every_dtype(1)).tensors("model", CPU)?;
    let read = Tensors(DTYPES.map(|(name, ..)| (name, read[name].clone())).into());
    assert_eq!(fingerprint(&read)?, fingerprint(&of_every_dtype(1))?);
    Ok(())
}

#[test]
fn a_shard_is_a_plain_and_aligned_safetensors_file() -> Result<()> {
    let (directory, mut state) = (tempdir()?, of_every_dtype(1));
    let id = writer(&Store::open(&directory)?).resume(&mut state)?.save(&state)?.id;
    let bytes = std::fs::read(
        directory.path().join(format!("checkpoints/{id}/model-r0000-00.safetensors")),
    )?;
    let shard = safetensors::SafeTensors::deserialize(&bytes)?;
    for (name, dtype, bits) in DTYPES {
        let view = shard.tensor(name)?;
        assert_eq!(
            (view.dtype(), view.shape(), view.data()),
            (dtype.into(), &[3, 4][..], &random_bytes(1, 12 * bits / 8)[..])
        );
        assert_eq!(
            (view.data().as_ptr().addr() - bytes.as_ptr().addr()) % bits.div_ceil(8),
            0,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn scalars_empty_tensors_views_and_odd_names_come_back() -> Result<()> {
    let build = |start: f32| {
        let grid = |len: usize| Tensor::arange(start, start + len as f32, CPU).unwrap();
        let cube = || grid(24).reshape((2, 3, 4)).unwrap();
        Tensors(vec![
            ("scalar", Tensor::new(start, CPU).unwrap()),
            ("empty", Tensor::zeros((3, 0), DType::F16, CPU).unwrap()),
            ("transposed", cube().permute((2, 0, 1)).unwrap()),
            ("narrowed", cube().narrow(2, 1, 2).unwrap()),
            ("offset", cube().get(1).unwrap()),
            ("one row", grid(2).broadcast_as((1, 2)).unwrap()),
            (
                "over a chunk",
                grid(1100 * 1000).reshape((1100, 1000)).unwrap().narrow(1, 1, 999).unwrap(),
            ),
            ("../é \"x\"\n:", grid(1)),
        ])
    };
    assert_comes_back(build(1.), || build(100.))?;

    let transposed = Tensor::new(&[[1f32, 2.], [3., 4.]], CPU)?.t()?;
    assert_eq!(
        values(&saved(&mut Tensors(vec![("t", transposed)])).tensors("model", CPU)?["t"]),
        [1., 3., 2., 4.]
    );
    Ok(())
}

#[test]
fn two_contents_for_one_tied_tensor_are_a_mismatch() -> Result<()> {
    let [one, two, tied] = [1f32, 2., 0.].map(|value| Tensor::new(&[value], CPU).unwrap());
    let mut live = Tensors(vec![("a", tied.clone()), ("b", tied.clone())]);
    let apart = saved(&mut Tensors(vec![("a", one.clone()), ("b", two)]));
    fails(apart.restore(&mut live), ErrorKind::Mismatch, "tied");
    assert_eq!(values(&tied), [0.]);
    saved(&mut Tensors(vec![("a", one.copy()?), ("b", one)])).restore(&mut live)?;
    assert_eq!(values(&tied), [1.]);
    Ok(())
}

#[test]
fn a_state_that_could_not_be_restored_is_refused_at_the_save() {
    let tensor = Tensor::new(1f32, CPU).unwrap();
    let mut run = start(writer(&Store::memory()));
    for (names, mention) in
        [(&["w", "w"][..], "twice"), (&["__metadata__"], "reserves"), (&[], "empty")]
    {
        let state = Tensors(names.iter().map(|name| (*name, tensor.clone())).collect());
        fails(run.save(&state), ErrorKind::InvalidInput, mention);
    }
    let repeated = Tensors(vec![("w", tensor.broadcast_as(3).unwrap())]);
    fails(run.save(&repeated), ErrorKind::InvalidInput, "broadcast");
    fails(run.save(&Components::new().with("../up", Value(1))), ErrorKind::InvalidInput, "ASCII");
}
