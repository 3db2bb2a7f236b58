//! Runs the examples that fine-tune, and every kind of export, beside transformers and PEFT.

mod classifier;
mod exports;
mod llama;
mod served;

use std::path::Path;

use anyhow::Result;

use crate::{
    checks::Checks,
    programs::{Python, Run, build_programs},
};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(clap::Args)]
pub struct Args {
    /// Take tiny models with random weights, and download none
    #[arg(long)]
    pub tiny: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let programs = build_programs()?;
    let mut checks = Checks::default();
    if args.tiny {
        let scratch = tempfile::tempdir()?;
        exports::check(scratch.path(), &programs, &mut checks)?;
        // Random weights cannot be expected to learn the labels.
        classifier::check(&scratch.path().join("bases/bert"), 0., &programs, &mut checks)?;
        let model = scratch.path().join("llama");
        Python::PEFT.script("tiny_llama.py")?.arg(&model).read_quietly()?;
        llama::check(&model, 60, &programs, &mut checks)?;
    } else {
        println!("{SMOLLM2}");
        llama::check(Path::new(SMOLLM2), 20, &programs, &mut checks)?;
        println!("{MINILM}");
        classifier::check(Path::new(MINILM), 0.9, &programs, &mut checks)?;
    }
    checks.conclude()
}
