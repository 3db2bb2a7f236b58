//! The step's decisions, which are those of the whole job if it has several ranks.

use candle_core::Tensor;
use rekindle_runtime::{Collectives, Rank};
use rekindle_state::Placement;
use serde::{Deserialize, Serialize};

use super::{TrainingState, batch_source::BatchSource};
use crate::{
    Clipping, Gradients, Optimizer, Result,
    error::{invalid, require_non_negative},
    gradients::GradientStats,
    job::{Exact, Job},
};

/// This rank's part of a batch, after its backward pass.
pub struct Batch {
    pub gradients: Gradients,
    /// It holds no graph.
    pub loss: Tensor,
    /// The weight that the program gave it.
    pub weight: Option<f64>,
}

/// How a batch counts.
#[derive(Clone, Copy)]
pub struct Share {
    /// That of the whole job's batch, among the batches of an update.
    pub weight: f64,
    /// How much of that batch is this rank's, from 0 to 1.
    pub fraction: f64,
}

/// What holds for the whole job's batch.
pub struct BatchStats {
    pub loss: f64,
    /// The first parameter whose gradient is not finite.
    pub non_finite: Option<String>,
    /// Only if there is clipping.
    pub norm: Option<f64>,
}

/// How much one rank's part of a batch weighs.
#[derive(Serialize, Deserialize)]
struct Part {
    weight: Exact,
    /// Whether the program gave that weight. Otherwise it is a number of samples.
    is_given: bool,
}

/// What one rank adds to the [`BatchStats`].
#[derive(Serialize, Deserialize)]
struct Report {
    loss: Exact,
    non_finite: Option<String>,
    norm_part: Option<Exact>,
}

impl<O: Optimizer, B> TrainingState<O, B> {
    /// Trains as one rank of a data-parallel job. Each rank makes the same calls.
    ///
    /// The loader or the sampler then hands out this rank's share of each batch, and an update has
    /// the gradient of the mean over all shares. The loss, the clipping norm and whether a batch is
    /// finite are those of the whole job, to the bit on every rank. If one rank cannot take its part
    /// in a step, all get an error.
    ///
    /// Gradients are summed once for each update, whatever the accumulation. Those of
    /// [sliced or private](crate::Params::place) parameters are not summed, but count in the norm.
    #[must_use]
    pub fn with_collectives(
        mut self,
        collectives: impl Collectives + Send + Sync + 'static,
    ) -> Self {
        let rank = collectives.rank();
        if let BatchSource::Loader(loader) = self.batches {
            let loader = loader.for_rank(rank.index(), rank.world_size());
            self.batches = BatchSource::Loader(Box::new(loader));
        }
        Self { job: Some(Job::new(collectives)), ..self }
    }

    /// The weighted mean of a number that each rank has, such as the loss on its part of the
    /// validation data. It is what to [`record`](Self::record) and [`observe`](Self::observe), so that
    /// all ranks go on alike. A value of weight 0 does not count.
    ///
    /// # Errors
    ///
    /// Unless each weight is finite and at least 0, and if the ranks cannot talk.
    pub fn mean_over_ranks(&self, value: f64, weight: f64) -> Result<f64> {
        let own = require_non_negative("weight", weight).map(|()| [value, weight].map(Exact::new));
        let pairs = match &self.job {
            Some(job) => job.exchange("mean_over_ranks", own)?,
            None => vec![own?],
        };
        let total: f64 = pairs.iter().map(|[_, weight]| weight.get()).sum();
        if total == 0. {
            return Ok(f64::NAN);
        }
        Ok(pairs.iter().map(|[value, weight]| part_of(value.get(), weight.get() / total)).sum())
    }

    pub(super) fn rank(&self) -> Option<Rank> {
        self.job.as_ref().map(Job::rank)
    }

    /// The first exchange of a step, in which a rank also tells the others if it has no batch.
    pub(super) fn agree_on_share(&self, batch: Result<Batch>) -> Result<(Batch, Share)> {
        let batch = batch.and_then(|batch| self.validate(batch));
        let Some(job) = &self.job else {
            let batch = batch?;
            let share = Share { weight: batch.weight.unwrap_or(1.), fraction: 1. };
            return Ok((batch, share));
        };
        let call = format!("batch {}", self.progress.position.batches);
        let batch = batch.map_err(|error| job.share_error(&call, error))?;
        let samples = self.samples_taken.unwrap_or(1) as f64;
        let own = Part {
            weight: Exact::new(batch.weight.unwrap_or(samples)),
            is_given: batch.weight.is_some(),
        };
        let parts = job.exchange(&call, Ok(own))?;
        let is_given = parts[0].is_given;
        if parts.iter().any(|part| part.is_given != is_given) {
            return Err(invalid(
                "only some ranks have weighed their batch; make the same call on all",
            ));
        }

        let total: f64 = parts.iter().map(|part| part.weight.get()).sum();
        if total == 0. {
            return Ok((batch, Share { weight: 0., fraction: 0. }));
        }
        let fraction = parts[job.rank().index()].weight.get() / total;
        let weight = if is_given { total } else { 1. };
        Ok((batch, Share { weight, fraction }))
    }

    /// The last exchange of a step.
    pub(super) fn agree_on_stats(
        &self,
        gradients: &Gradients,
        loss: &Tensor,
        share: Share,
        is_update: bool,
    ) -> Result<BatchStats> {
        let clipping = self.progress.settings.clipping.filter(|_| is_update);
        let own_report = || {
            if is_update && self.job.is_some() {
                // After this exchange, one rank's refusal would come too late for the others.
                self.optimizer.check(gradients, self.rates())?;
            }
            let stats = GradientStats::of(gradients, Some(loss), clipping)?;
            self.report(stats, share, clipping)
        };
        let own = own_report();
        let reports = match &self.job {
            Some(job) => job.exchange("verdict", own)?,
            None => vec![own?],
        };
        let norm_parts = reports.iter().filter_map(|report| report.norm_part).map(Exact::get);
        Ok(BatchStats {
            loss: reports.iter().map(|report| report.loss.get()).sum(),
            norm: clipping.map(|clipping| clipping.norm(clipping.join(norm_parts))),
            non_finite: reports.into_iter().filter_map(|report| report.non_finite).min(),
        })
    }

    fn report(
        &self,
        stats: GradientStats,
        share: Share,
        clipping: Option<Clipping>,
    ) -> Result<Report> {
        let is_first = self.rank().is_none_or(|rank| rank.index() == 0);
        let mut parts = Vec::new();
        for (name, part) in stats.norm_parts {
            if self.job.is_none() {
                self.check_clipping_alone(&name)?;
            }
            // All ranks have a replicated gradient, and it counts once.
            if is_first || self.params.placement(&name) != Placement::Replicated {
                parts.push(part);
            }
        }
        Ok(Report {
            loss: Exact::new(part_of(stats.loss, share.fraction)),
            non_finite: stats.non_finite,
            norm_part: clipping.map(|clipping| Exact::new(clipping.join(parts))),
        })
    }

    /// Without collectives, a rank cannot know what the others add to the norm.
    fn check_clipping_alone(&self, name: &str) -> Result<()> {
        let placement = self.params.placement(name);
        if let Some(parameter) = self.params.get(name)
            && placement.whole_dims(parameter.dims()) != parameter.dims()
        {
            return Err(invalid(format_args!(
                "cannot clip: this rank has only a slice of `{name}`, and so only part of the norm; \
                 add `with_collectives`, or leave out `with_clipping`"
            )));
        }
        // In a single process, a private parameter is like any other.
        let has_peers = || Rank::from_env().is_ok_and(|rank| rank.world_size() > 1);
        if placement == Placement::Private && has_peers() {
            return Err(invalid(format_args!(
                "cannot clip: `{name}` is private, so each rank would clip by another norm, and the \
                 replicas would drift apart; add `with_collectives`, or leave out `with_clipping`"
            )));
        }
        Ok(())
    }
}

/// A fraction of 0 also leaves nothing of a NaN, which is the mean of no samples.
fn part_of(value: f64, fraction: f64) -> f64 {
    if fraction == 0. { 0. } else { fraction * value }
}
