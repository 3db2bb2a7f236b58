//! What is promised about memory, in a process of its own so that nothing else allocates.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rekindle_nn::{
    Linear, Recompute, Rng,
    candle_core::{DType, Device, Module, Result, Tensor, Var},
    loss::CrossEntropy,
    ops::{gelu, sdpa},
    raw::with_portable_path,
};

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[expect(unsafe_code, reason = "an allocator is the only way to count")]
// SAFETY: both calls are passed on to the system's allocator as they are.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that the graph holds after `forward`, and the peak up to the end of the backward pass.
fn measure(forward: impl Fn() -> Result<Tensor>) -> Result<(usize, usize)> {
    // The first pass leaves scratch memory with each thread.
    forward()?.backward()?;
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    let output = forward()?;
    let kept = HELD.load(Relaxed).saturating_sub(before);
    output.backward()?;
    Ok((kept, PEAK.load(Relaxed) - before))
}

/// One test, since tests that run side by side would count each other's memory.
#[test]
fn the_graph_keeps_only_what_the_backward_pass_needs() -> Result<()> {
    attention_keeps_no_scores_and_the_fused_head_never_holds_all_logits()?;
    frozen_layers_keep_no_inputs_and_a_recomputed_block_keeps_only_its_own()?;
    with_portable_path(frozen_layers_keep_no_inputs_and_a_recomputed_block_keeps_only_its_own)
}

fn frozen_layers_keep_no_inputs_and_a_recomputed_block_keeps_only_its_own() -> Result<()> {
    const BLOCKS: usize = 8;
    const ACTIVATION: usize = 4 * 1024 * 16;
    let xs = Var::ones((1024, 16), DType::F32, &Device::Cpu)?;
    let up = Var::zeros((64, 16), DType::F32, &Device::Cpu)?;
    let down = Var::zeros((16, 64), DType::F32, &Device::Cpu)?;
    let kept_by = |weight_of: fn(&Var) -> Tensor, recompute: Option<Recompute>| {
        let (up, down) = (Linear::new(weight_of(&up), None), Linear::new(weight_of(&down), None));
        let block = move |[xs]: [&Tensor; 1]| down.forward(&gelu(&up.forward(xs)?)?);
        let forward = || {
            (0..BLOCKS).try_fold(xs.as_tensor().clone(), |xs, _| match &recompute {
                Some(recompute) => recompute.run([&xs], block.clone()),
                None => block([&xs]),
            })
        };
        measure(forward).map(|(kept, _)| (kept as f64 / (BLOCKS * ACTIVATION) as f64).round())
    };
    let trained: fn(&Var) -> Tensor = |var| var.as_tensor().clone();

    // A block's input, and four times as much before GELU and again after it.
    assert_eq!(kept_by(trained, None)?, 9.);
    let frozen = kept_by(Var::as_detached_tensor, None)?;
    assert!(frozen <= 5., "{frozen}");
    assert_eq!(kept_by(trained, Some(Recompute::new(&Rng::seeded(1), Vec::new)))?, 1.);
    Ok(())
}

fn attention_keeps_no_scores_and_the_fused_head_never_holds_all_logits() -> Result<()> {
    const TOKENS: usize = 1024;
    const SCORES: usize = 4 * TOKENS * TOKENS;
    let xs = Var::ones((1, 1, TOKENS, 4), DType::F32, &Device::Cpu)?;
    let attend = || sdpa(&xs, &xs, &xs, None, true, 1., 1.);
    let (_, peak) = measure(attend)?;
    assert!(peak < SCORES / 4, "{peak}");
    let (kept, _) = with_portable_path(|| measure(attend))?;
    assert!(kept < SCORES / 4, "{kept}");

    const ROWS: usize = 8192;
    const LOGITS: usize = 4 * ROWS * 512;
    let hidden = Var::ones((ROWS, 4), DType::F32, &Device::Cpu)?;
    let head = Linear::new(Var::ones((512, 4), DType::F32, &Device::Cpu)?.into_inner(), None);
    let labels = Tensor::zeros(ROWS, DType::U32, &Device::Cpu)?;
    let loss = || CrossEntropy::new().of_head(&head, &hidden, &labels);
    let (_, peak) = measure(loss)?;
    assert!(peak < LOGITS / 8, "{peak}");
    let (_, peak) = with_portable_path(|| measure(loss))?;
    assert!(peak < LOGITS / 2, "{peak}");
    Ok(())
}
