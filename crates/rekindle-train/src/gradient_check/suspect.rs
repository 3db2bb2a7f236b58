//! Guesses which operation has made a gradient wrong.
//!
//! candle does not show what a node of its graph computes. So the guess goes by the shape and the
//! name of the wrong parameter that is nearest to the loss, since the fault lies just after it.

/// Parts of the names that models give to the projections of queries and keys.
const ATTENTION_NAMES: [&str; 6] = ["attn", "attention", "qkv", "query", "q_proj", "k_proj"];

/// Parts of the names of the layers after attention's scores.
const OUTPUT_NAMES: [&str; 4] = ["o_proj", "out", "c_proj", "dense"];

/// `max_pool2d` with a window of 2 gives a quarter of the true gradient.
const ERROR_OF_MAX_POOL: std::ops::Range<f64> = 0.72..0.78;

pub fn likely_operation(name: &str, rank: usize, relative_error: f64) -> &'static str {
    let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    if relative_error.is_nan() {
        return "a `sqrt`, a `log` or a division at 0, or candle's `binary_cross_entropy_with_logit`";
    }
    if has_any(&ATTENTION_NAMES) && !has_any(&OUTPUT_NAMES) {
        return "candle's `softmax_last_dim`, `rope`, `sdpa` or `KvCache`, which cut the gradient";
    }
    match rank {
        4 if ERROR_OF_MAX_POOL.contains(&relative_error) => "candle's `max_pool2d`",
        4 => "candle's `max_pool2d`, `avg_pool2d` or `upsample_nearest2d`",
        3 => "candle's `conv1d` or `upsample_nearest1d`",
        _ => {
            "a `detach`, or candle's LayerNorm, RmsNorm, `softmax_last_dim`, `QMatMul` or `scatter`, \
             or its pooling"
        }
    }
}
