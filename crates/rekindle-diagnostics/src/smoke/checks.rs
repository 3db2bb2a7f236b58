//! The computations, each compared with its reference.

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{
    Check, CheckStatus, DeviceSmoke, MatmulSmoke,
    reference::{self, Matrix},
};

const SAMPLED_ENTRIES: usize = 256;

/// Stands between the device and each comparison, so that tests can plant a fault.
pub type Tamper = fn(Tensor) -> Result<Tensor>;

struct Bench<'a> {
    device: &'a Device,
    tamper: Tamper,
    memory_in_use: &'a dyn Fn() -> Option<u64>,
    rng: ChaCha8Rng,
    found: DeviceSmoke,
}

pub fn run_all(
    device: &Device,
    size: usize,
    repeats: usize,
    tamper: Tamper,
    memory_in_use: &dyn Fn() -> Option<u64>,
) -> DeviceSmoke {
    let mut bench = Bench {
        device,
        tamper,
        memory_in_use,
        rng: ChaCha8Rng::seed_from_u64(0),
        found: DeviceSmoke::default(),
    };
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        bench.check("matmul", dtype, |bench| bench.matmul(dtype, size, repeats));
        bench.check("kernel", dtype, |bench| bench.kernel(dtype));
    }
    bench.check("backward", DType::F32, Bench::backward);
    bench.check("gram_sum", DType::F32, Bench::gram_sum);
    bench.check("attention", DType::F32, Bench::attention);
    bench.note_memory();
    bench.found
}

/// The error allowed in a result whose entries are about 1. Rounding alone stays under half of it.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 6e-2,
        DType::F16 => 2e-2,
        _ => 1e-4,
    }
}

/// Returns the largest error, if that is within `allowed`.
fn compare(what: &str, pairs: impl IntoIterator<Item = (f64, f64)>, allowed: f64) -> Result<f64> {
    pairs.into_iter().try_fold(0., |largest: f64, (found, expected)| {
        match (found - expected).abs() {
            error if error <= allowed => Ok(largest.max(error)),
            _ => Err(Error::Msg(format!(
                "{what} is {found}, and should be {expected} within {allowed:.1e}"
            ))),
        }
    })
}

fn on_host(tensor: &Tensor) -> Result<Matrix> {
    let values = tensor.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::F64)?.to_vec1()?;
    Ok(Matrix { columns: tensor.dims().last().copied().unwrap_or(1), values })
}

impl Bench<'_> {
    fn check(&mut self, name: &str, dtype: DType, run: impl FnOnce(&mut Self) -> Result<f64>) {
        const LACKING: [&str; 5] =
            ["unsupported", "not supported", "not_supported", "not found", "arch_mismatch"];
        let (status, detail) = match run(self) {
            Ok(error) => (CheckStatus::Passed, format!("largest error {error:.1e}")),
            Err(error) => {
                // The rest is a backtrace.
                let detail = error.to_string().lines().next().unwrap_or_default().to_owned();
                let is_lacking = dtype != DType::F32
                    && LACKING.iter().any(|sign| detail.to_lowercase().contains(sign));
                (if is_lacking { CheckStatus::Unsupported } else { CheckStatus::Failed }, detail)
            }
        };
        self.found.checks.push(Check {
            name: name.into(),
            dtype: dtype.as_str().into(),
            status,
            detail,
        });
    }

    fn note_memory(&mut self) {
        self.found.memory_in_use_mib = (self.memory_in_use)();
        self.found.memory_peak_mib = self.found.memory_peak_mib.max(self.found.memory_in_use_mib);
    }

    /// Seeded normal values, made and rounded on the host, there and on the device.
    fn normal(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<(Tensor, Matrix)> {
        let shape = shape.into();
        let values: Vec<f32> =
            (&mut self.rng).sample_iter(StandardNormal).take(shape.elem_count()).collect();
        let tensor = Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?;
        Ok((tensor.to_device(self.device)?, on_host(&tensor)?))
    }

    fn expect(&self, result: Tensor, expected: &[f64], allowed: f64) -> Result<f64> {
        let found = on_host(&(self.tamper)(result)?)?.values;
        compare("an entry", found.into_iter().zip(expected.iter().copied()), allowed)
    }

    fn matmul(&mut self, dtype: DType, size: usize, repeats: usize) -> Result<f64> {
        let ((a, host_a), (b, host_b)) =
            (self.normal((size, size), dtype)?, self.normal((size, size), dtype)?);
        let first = on_host(&(self.tamper)(a.matmul(&b)?)?)?;
        let (mut elapsed, mut odd_repeat) = (Duration::ZERO, None);
        for repeat in 1..=repeats {
            self.device.synchronize()?;
            let started = Instant::now();
            let product = a.matmul(&b)?;
            self.device.synchronize()?;
            elapsed += started.elapsed();
            self.note_memory();
            if on_host(&(self.tamper)(product)?)?.values != first.values {
                odd_repeat.get_or_insert(repeat);
            }
        }
        let mean = first.values.iter().sum::<f64>() / first.values.len() as f64;
        self.found.matmuls.push(MatmulSmoke {
            dtype: dtype.as_str().into(),
            matrix_size: size,
            repeats,
            elapsed_seconds: elapsed.as_secs_f64(),
            gflops: 2. * (size as f64).powi(3) * repeats as f64 / elapsed.as_nanos().max(1) as f64,
            mean_checksum: mean.is_finite().then_some(mean),
            finite: mean.is_finite(),
        });

        let allowed = tolerance(dtype) * (size as f64).sqrt();
        let sample = |_| {
            let (row, column) = (self.rng.random_range(..size), self.rng.random_range(..size));
            (first.values[row * size + column], host_a.product_at(&host_b, row, column))
        };
        let error = compare("an entry", (0..SAMPLED_ENTRIES).map(sample), allowed)?;
        // Sampling would miss one bad entry. These sums take in all of them, and cost as little.
        let sums = first.row_sums().values.into_iter().zip(host_a.times(&host_b.row_sums()).values);
        compare("the sum of a row", sums, allowed * (size as f64).sqrt())?;
        odd_repeat.map_or(Ok(error), |repeat| {
            Err(Error::Msg(format!("repeat {repeat} differs from the first product")))
        })
    }

    /// A product goes to the vendor's library, and so proves nothing about candle's own kernels.
    fn kernel(&mut self, dtype: DType) -> Result<f64> {
        let (xs, host) = self.normal(4099, dtype)?;
        self.expect(
            xs.affine(0.5, 0.25)?.tanh()?,
            &host.map(|x| (0.5 * x + 0.25).tanh()).values,
            tolerance(dtype),
        )
    }

    fn backward(&mut self) -> Result<f64> {
        let ((inputs, host_inputs), (weights, host_weights)) =
            (self.normal((8, 4), DType::F32)?, self.normal((4, 6), DType::F32)?);
        let weights = Var::from_tensor(&weights)?;
        let gradient = inputs.matmul(&weights)?.tanh()?.sum_all()?.backward()?.remove(&weights);
        let gradient = gradient.ok_or_else(|| Error::Msg("there is no gradient".into()))?;
        self.expect(
            gradient,
            &reference::tanh_gradient(&host_inputs, &host_weights).values,
            tolerance(DType::F32),
        )
    }

    fn gram_sum(&mut self) -> Result<f64> {
        let a = Tensor::arange(0f32, 16., self.device)?.reshape((4, 4))?;
        self.expect(a.matmul(&a.t()?)?.sum_all()?, &[3680.], 0.)
    }

    fn attention(&mut self) -> Result<f64> {
        const HEAD_SIZE: usize = 8 * 16;
        let mut input = || self.normal((2, 2, 8, 16), DType::F32);
        let [(queries, host_q), (keys, host_k), (values, host_v)] = [input()?, input()?, input()?];
        let weights = candle_nn::ops::softmax_last_dim(&(queries.matmul(&keys.t()?)? / 4.)?)?;
        let head = |all: &Matrix, index: usize| Matrix {
            columns: 16,
            values: all.values[index * HEAD_SIZE..][..HEAD_SIZE].into(),
        };
        let expected = (0..4).flat_map(|i| {
            reference::attention(&head(&host_q, i), &head(&host_k, i), &head(&host_v, i)).values
        });
        self.expect(weights.matmul(&values)?, &expected.collect::<Vec<_>>(), tolerance(DType::F32))
    }
}
