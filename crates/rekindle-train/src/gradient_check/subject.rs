//! The model under test: it is moved about and evaluated, and in the end put back.

use std::collections::{BTreeMap, HashMap};

use candle_core::Tensor;
use rekindle_state::Rng;

use super::{
    BUILD_IN_F32, WrongGradient, inconclusive,
    probe::{Displacement, Probe},
    require_precise,
};
use crate::{
    Error, Gradients, Params, Result, buffers::BufferBackup, error::require, gradients::to_f64,
};

/// A unit is this many times the rounding error of the loss.
const UNIT_IN_NOISE: f64 = 256.;

/// The most that a tensor is moved for one unit, relative to the size of its weights.
const LARGEST_MOVE: f64 = 0.25;

type Loss<'a> = &'a mut dyn FnMut() -> candle_core::Result<Tensor>;

pub struct Subject<'a> {
    params: &'a Params,
    rng: &'a Rng,
    loss: Loss<'a>,
    stream_positions: BTreeMap<String, u128>,
    buffers: BufferBackup,
    probes: Vec<Probe>,
    center_loss: f64,
    unit: f64,
    is_put_back: bool,
}

/// What moving both ways along one direction has shown, in units.
#[derive(Clone, Copy)]
pub struct Sample {
    pub measured: f64,
    pub predicted: f64,
    /// How much the two ways differ: by curvature, or by a kink.
    pub asymmetry: f64,
}

impl<'a> Subject<'a> {
    pub fn new(params: &'a Params, rng: &'a Rng, loss: Loss<'a>) -> Result<Self> {
        params.integrity.check()?;
        let mut probes = Vec::new();
        for (name, var) in params.trainable() {
            if var.elem_count() > 0 && var.dtype().is_float() {
                probes.push(Probe::new(name, var, probes.len() as u32)?);
            }
        }
        require(!probes.is_empty(), "params", "empty", "those of a model that has been built")?;
        Ok(Self {
            params,
            rng,
            loss,
            stream_positions: rng.positions(),
            buffers: BufferBackup::of(params)?,
            probes,
            center_loss: 0.,
            unit: 0.,
            is_put_back: false,
        })
    }

    pub fn len(&self) -> usize {
        self.probes.len()
    }

    pub fn name(&self, index: usize) -> &str {
        &self.probes[index].name
    }

    /// Takes the gradients at one of the points to check, and settles how large a unit is there.
    pub fn move_to(&mut self, point: u32) -> Result<()> {
        for probe in &mut self.probes {
            probe.move_to(point)?;
        }
        self.take_gradients()?;
        self.unit = UNIT_IN_NOISE * self.rounding_error()?;

        // Gradients of zero can still be refuted. Others have to be large enough to be confirmed.
        let reach = self.length_of(|probe| LARGEST_MOVE * probe.scale * probe.gradient_norm);
        if reach > 0. && reach < self.unit {
            return Err(inconclusive(format_args!(
                "the loss of {:.3e} is rounded by about {:.0e}, which drowns gradients this small; \
                 {BUILD_IN_F32}, or in f64",
                self.center_loss,
                self.unit / UNIT_IN_NOISE
            )));
        }
        Ok(())
    }

    /// Moves each tensor of a group both ways by `step` units. They are left there.
    pub fn sample(&mut self, group: &[usize], direction: u32, step: f64) -> Result<Sample> {
        let change = step * self.unit;
        let mut predicted = 0.;
        for &index in group {
            let displacement = displacement(&self.probes[index], self.unit, direction, step);
            predicted += self.probes[index].predict(displacement);
        }
        let unit = self.unit;
        let ahead = self.loss_at(group, |probe| displacement(probe, unit, direction, step))?;
        let behind = self.loss_at(group, |probe| displacement(probe, unit, direction, -step))?;
        Ok(Sample {
            measured: (ahead - behind) / (2. * change),
            predicted: predicted / change,
            asymmetry: (ahead + behind - 2. * self.center_loss) / (2. * change),
        })
    }

    pub fn return_to_center(&self, group: &[usize]) -> Result<()> {
        group.iter().try_for_each(|&index| self.probes[index].return_to_center())
    }

    pub fn put_back(&mut self) -> Result<()> {
        self.is_put_back = true;
        self.rng.set_positions(&self.stream_positions);
        // If this fails halfway, the weights must not be trained on or saved.
        self.params.integrity.update(|| {
            self.buffers.put_back()?;
            self.probes.iter().try_for_each(Probe::put_back)
        })
    }

    fn take_gradients(&mut self) -> Result<()> {
        let loss = self.evaluate()?;
        require_precise("the loss", loss.dtype())?;
        self.center_loss = to_f64(&loss)?;
        if !self.center_loss.is_finite() {
            let loss = self.center_loss;
            return Err(inconclusive(format_args!(
                "the loss is {loss}; check the batch and the model"
            )));
        }
        let gradients = Gradients::of(&loss, self.params)?;
        drop(loss);

        let by_name: HashMap<_, _> =
            gradients.iter().map(|(name, _, gradient)| (name, gradient)).collect();
        let mut non_finite = Vec::new();
        for probe in &mut self.probes {
            probe.set_gradient(by_name.get(probe.name.as_str()).copied())?;
            if !probe.gradient_norm.is_finite() {
                non_finite
                    .push(WrongGradient { name: probe.name.clone(), relative_error: f64::NAN });
            }
        }
        if !non_finite.is_empty() {
            let unexamined = self.len() - non_finite.len();
            return Err(Error::WrongGradients { parameters: non_finite, unexamined });
        }
        Ok(())
    }

    /// About how far an evaluation of the loss is from the truth.
    fn rounding_error(&mut self) -> Result<f64> {
        const EPSILON: f64 = f32::EPSILON as f64;
        let in_the_loss = self.center_loss.abs() * EPSILON / 4.;
        let in_the_weights =
            self.length_of(|probe| probe.scale * probe.gradient_norm) * EPSILON / 2.;
        let expected = in_the_loss.hypot(in_the_weights).max(f64::from(f32::MIN_POSITIVE));

        // A GPU may sum in another order each time, but only by as much as it rounds.
        let again = to_f64(&self.evaluate()?)?;
        let difference = (again - self.center_loss).abs();
        if difference > 100. * expected || difference.is_nan() {
            return Err(inconclusive(format_args!(
                "the same weights gave a loss of {} and then of {again}; use one batch at every call, and \
                 draw randomness only from the `Rng` that is passed (candle's `Dropout` does not)",
                self.center_loss
            )));
        }

        // Over so small a move the loss is a straight line, and any bend in it is rounding.
        let all = Vec::from_iter(0..self.len());
        let tiny_move = |sign: f64| {
            move |probe: &Probe| Displacement {
                direction: u32::MAX / 2,
                random: sign * 8. * EPSILON * probe.scale,
                along_gradient: 0.,
            }
        };
        let bend = self.loss_at(&all, tiny_move(1.))? + self.loss_at(&all, tiny_move(-1.))?
            - 2. * self.center_loss;
        self.return_to_center(&all)?;
        // Three evaluations, with the weights 1, 1 and -2.
        Ok(expected.max(bend.abs() / 6f64.sqrt()))
    }

    fn loss_at(
        &mut self,
        group: &[usize],
        displacement: impl Fn(&Probe) -> Displacement,
    ) -> Result<f64> {
        for &index in group {
            let probe = &self.probes[index];
            probe.displace(displacement(probe))?;
        }
        to_f64(&self.evaluate()?)
    }

    fn evaluate(&mut self) -> Result<Tensor> {
        self.rng.set_positions(&self.stream_positions);
        self.buffers.put_back()?;
        let loss = (self.loss)()?;
        let shape = format_args!("of shape {:?}", loss.shape());
        require(loss.elem_count() == 1, "loss", shape, "one number; take its mean")?;
        Ok(loss)
    }

    /// The length of the vector that has one element for each tensor.
    fn length_of(&self, element: impl Fn(&Probe) -> f64) -> f64 {
        self.probes.iter().map(|probe| element(probe).powi(2)).sum::<f64>().sqrt()
    }
}

impl Drop for Subject<'_> {
    /// For a panic in the loss, which the caller may catch.
    fn drop(&mut self) {
        if !self.is_put_back {
            let _ = self.put_back();
        }
    }
}

/// The move along `direction` by which one tensor changes the loss by about `step` units.
fn displacement(probe: &Probe, unit: f64, direction: u32, step: f64) -> Displacement {
    let largest = LARGEST_MOVE * probe.scale;
    let needed = unit / probe.gradient_norm;
    if needed <= largest {
        return Displacement { direction, random: step * needed, along_gradient: 0. };
    }
    // The gradient is too small for a random direction to show much of it. A move along the
    // gradient itself does far more, though it shows only an error in that direction.
    let mut along_gradient = 0.;
    if probe.gradient_norm > 1e-20 {
        let length = needed.min(largest * (probe.len() as f64).sqrt());
        let share = probe.random_share(direction);
        along_gradient = share * length / probe.gradient_norm;
    }
    Displacement { direction, random: step * largest, along_gradient: step * along_gradient }
}
