//! Checks under qemu that a run has the same bits on every processor.

use std::process::Command;

use anyhow::Result;

use crate::programs::{Run, cargo, cross_cargo};

const TEST: &str = "test -p rekindle --test processors";

#[derive(Clone, Copy, Debug)]
enum Processor {
    ThisOne,
    X86(&'static str),
    Arm(&'static str),
}

/// Nehalem has no AVX, Sandy Bridge no FMA, and Haswell no AVX-512, which qemu cannot emulate.
const PROCESSORS: [Processor; 6] = [
    Processor::ThisOne,
    Processor::X86("Nehalem"),
    Processor::Arm("cortex-a53"),
    Processor::X86("SandyBridge"),
    Processor::Arm("max"),
    Processor::X86("Haswell"),
];

pub fn run() -> Result<()> {
    for processor in PROCESSORS {
        eprintln!("== the whole run on {processor:?}");
        processor.test()?.run()?;
    }
    let store = tempfile::tempdir()?;
    for (part, processor) in (1..).zip(PROCESSORS) {
        eprintln!("== part {part} of a run that moves, on {processor:?}");
        processor
            .test()?
            .args(["--", "--ignored"])
            .env("REKINDLE_PART_STORE", store.path())
            .env("REKINDLE_PART", format!("{part}"))
            .env("REKINDLE_PARTS", PROCESSORS.len().to_string())
            .run()?;
    }
    Ok(())
}

impl Processor {
    fn test(self) -> Result<Command> {
        let mut test = match self {
            Self::ThisOne | Self::X86(_) => cargo(TEST),
            Self::Arm(_) => cross_cargo(&format!("{TEST} --target aarch64-unknown-linux-gnu"))?,
        };
        if let Self::X86(model) | Self::Arm(model) = self {
            test.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-x86_64");
            test.env("QEMU_CPU", model);
        }
        Ok(test)
    }
}
