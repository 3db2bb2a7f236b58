//! Files that real PyTorch wrote.

mod corpus;
mod files;
mod resume;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rekindle_checkpoint::{Checkpointer, ErrorKind, ImportOptions, Imported, Store};
use rekindle_torch::Source;
use rekindle_train::*;

const CPU: &Device = &Device::Cpu;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn source(name: &str) -> Source {
    Source::open(fixture(name)).unwrap()
}

fn import(source: Source) -> rekindle_checkpoint::Result<(Store, Imported)> {
    let store = Store::memory();
    source.import(&store, &ImportOptions::new()).map(|imported| (store, imported))
}

/// What PyTorch has for one case, by name.
fn expected(case: &str) -> Result<HashMap<String, Tensor>> {
    let all = candle_core::safetensors::load(fixture("expected.safetensors"), CPU)?;
    let own = |(name, tensor): (String, _)| {
        Some((name.strip_prefix(&format!("{case}/"))?.into(), tensor))
    };
    Ok(all.into_iter().filter_map(own).collect())
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    Ok((a - b)?.abs()?.max_all()?.to_scalar()?)
}

#[track_caller]
fn fails<T: std::fmt::Debug>(
    result: rekindle_checkpoint::Result<T>,
    kind: ErrorKind,
    mention: &str,
) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(mention), "{mention:?}: {error:?}");
}
