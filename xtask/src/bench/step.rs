//! Whole training steps. Each model has processes of its own, so that their peak memory is its.

use anyhow::Result;

use super::{Bench, Worker, training};
use crate::programs::{Python, Run, cargo, command};

/// Each model, its peer, and how often it is timed.
const CASES: [(&str, &str, u16); 3] = [
    ("gpt", "PyTorch eager", 11),
    ("lora", "PyTorch with PEFT", 11),
    ("long-lora", "PEFT with checkpointing", 3),
];

/// These keep our kernels, and PyTorch's three libraries, to AVX2.
const AVX2: [(&str, &str); 4] = [
    ("REKINDLE_NO_AVX512", "1"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
];

pub fn run(bench: &mut Bench) -> Result<()> {
    // With the features of the other benchmarks, it shares their build.
    let built = cargo("bench --no-run -p rekindle --features aws --bench step").executables()?;
    for (model, peer, rounds) in CASES {
        for (instructions, limits) in [("native", &[][..]), ("AVX2", &AVX2)] {
            let case = format!("{model} step, {instructions}");
            if !bench.is_selected(&case) {
                continue;
            }
            let ours = &Worker::start(command(&built["step"], model).envs(limits.to_vec()))?;
            let torch =
                &Worker::start(Python::PEFT.script("step.py")?.arg(model).envs(limits.to_vec()))?;
            bench.case(&case, rounds, (ours, "step"), &[(peer, torch, "step")])?;
            let share = ours.ask("product")? / ours.ask("step")?;
            println!("  our step has {share:.2} of the rate of one large matrix product");
        }
        let case = format!("{model} checks");
        if model != "long-lora" && bench.is_selected(&case) {
            let ours = Worker::start(&mut command(&built["step"], model))?;
            let unchecked = ours.ask("unchecked start")?;
            let checks = ours.ask("checked start")? - unchecked;
            let percent = 100. * checks / (unchecked * 1000. / 21.);
            println!("{case}\n  they take {checks:.1} s, and add {percent:.1}% to 1,000 steps");
        }
    }
    if bench.is_selected("adamw step") {
        training::train(bench)?;
    }
    Ok(())
}
