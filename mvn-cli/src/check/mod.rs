//! `--check`: the results against the operation in f64, which shares no code with the devices.
//!
//! It goes set by set and keeps nothing for an element, so it takes no memory to speak of.

mod distance;
mod exact;
mod gradients;
mod report;
#[cfg(test)]
mod tests;
mod walk;

use anyhow::Result;
use mvn_runtime::{Activation, DType, Role};
use rayon::prelude::*;

use self::exact::{Moments, round, ulp};
pub use self::report::Report;
use self::walk::{Place, Walk};
use crate::options::Options;
use crate::sets::Sets;
use crate::tensor::{Tensor, Tensors};

/// The bound's t for f32 results, and for narrower ones.
const T_WIDE: f64 = 1.0 / (1 << 18) as f64;
const T_NARROW: f64 = 1.0 / (1 << 12) as f64;
/// The least var + ε for which the bound holds.
const LEAST_VARIANCE: f64 = 1.0 / (1u128 << 100) as f64;

pub fn compare(options: &Options, tensors: &Tensors) -> Result<Report> {
    if let (Some(shards), Some(merged)) = (tensors.get(&Role::Shards), tensors.get(&Role::Moments)) {
        return Ok(each_set(merged.form.len() / 3, |set| compare_merge(shards, merged, set)));
    }
    let x = &tensors[&Role::X];
    if x.form.len() == 0 {
        return Ok(gradients::compare_empty(tensors));
    }
    let activation = options.activation.map(|(activation, alpha)| (activation, alpha.unwrap_or_default().into()));
    let walk = Walk::new(&Sets::new(options, &x.form)?, tensors);
    let reference = Reference { options, tensors, x, walk, activation };
    Ok(each_set(reference.walk.sets(), |set| reference.compare(set)).merge(reference.compare_gradients()?))
}

fn each_set(sets: usize, compare: impl Fn(usize) -> Report + Send + Sync) -> Report {
    (0..sets).into_par_iter().map(compare).reduce(Report::default, Report::merge)
}

fn compare_merge(shards: &Tensor, merged: &Tensor, set: usize) -> Report {
    let (count, sets) = (shards.form.shape()[0], merged.form.len() / 3);
    let parts = || (0..count).map(|shard| Moments::stored(shards, shard * sets + set)).filter(|part| part.count != 0.0);
    compare_moments(merged, set, Moments::of_parts(true, |visit| parts().for_each(visit)))
}

/// Moments are as good as an f32 y needs them to be.
fn compare_moments(stored: &Tensor, set: usize, exact: Moments) -> Report {
    let mut report = Report::default();
    let least_m2 = exact.count * LEAST_VARIANCE;
    let mean_bound = 4.0 * ulp(DType::F64, exact.mean()) + T_WIDE * (exact.spread() + LEAST_VARIANCE.sqrt());
    let expected = [(exact.count, 0.0), (exact.mean(), mean_bound), (exact.m2, 2.0 * T_WIDE * (exact.m2 + least_m2))];
    for (which, (value, bound)) in expected.into_iter().enumerate() {
        report.of(Role::Moments).add(stored, 3 * set + which, value, bound);
    }
    report
}

struct Reference<'a> {
    options: &'a Options,
    tensors: &'a Tensors,
    x: &'a Tensor,
    walk: Walk,
    /// With its α.
    activation: Option<(Activation, f64)>,
}

impl Reference<'_> {
    fn compare(&self, set: usize) -> Report {
        let moments = self.moments(set);
        let report = match self.tensors.get(&Role::Moments) {
            Some(stored) => compare_moments(stored, set, moments),
            None if self.underflows(moments) => return Report::out_of_range(),
            None => self.compare_y(set, moments).merge(self.compare_statistics(set, moments)),
        };
        let is_excused = !report.passes() && self.overflows(set, moments) && self.is_all_nan(set);
        (if is_excused { Report::out_of_range() } else { report }).merge(self.compare_sum(set))
    }

    fn at(&self, role: Role, place: Place) -> Option<f64> {
        self.tensors.get(&role).map(|tensor| tensor.get(place.of(role)))
    }

    /// The value that is normalized. A stored sum is taken as it is, and checked on its own.
    fn s(&self, place: Place) -> f64 {
        let x = self.x.get(place.of(Role::X));
        let rounded = |sum| round(self.options.sum_dtype.unwrap_or(self.x.form.dtype()), sum);
        self.at(Role::Residual, place)
            .map_or(x, |addend| self.at(Role::Sum, place).unwrap_or_else(|| rounded(x + addend)))
    }

    fn moments(&self, set: usize) -> Moments {
        let has_mean = !self.options.no_mean;
        let given = |role| self.tensors.get(&role).map(|tensor| tensor.get(set));
        match (self.tensors.get(&Role::GivenMoments), given(Role::GivenMean), given(Role::GivenVariance)) {
            (Some(moments), ..) => Moments::of_parts(has_mean, |visit| visit(Moments::stored(moments, set))),
            (None, None, None) => {
                Moments::of_parts(has_mean, |visit| self.walk.each(set, |at| visit(Moments::single(self.s(at)))))
            }
            (None, mean, variance) => Moments { m2: variance.unwrap_or(0.0), ..Moments::single(mean.unwrap_or(0.0)) },
        }
    }

    fn rstd(&self, variance: f64) -> f64 {
        let epsilon = f64::from(self.options.epsilon);
        match self.options {
            Options { no_variance: true, .. } => 1.0,
            Options { epsilon_outside: true, .. } => 1.0 / (variance.sqrt() + epsilon),
            _ => 1.0 / (variance + epsilon).sqrt(),
        }
    }

    fn t(&self) -> f64 {
        if self.options.out_dtype.unwrap_or(self.x.form.dtype()) == DType::F32 { T_WIDE } else { T_NARROW }
    }

    /// What multiplies z, and what is added to it.
    fn affine(&self, place: Place) -> (f64, f64) {
        let gain = self.at(Role::Scale, place).map_or(1.0, |scale| scale + f64::from(self.options.scale_offset));
        (gain, self.at(Role::Bias, place).unwrap_or(0.0))
    }

    /// y before it is rounded, and the bound less the ulp of y.
    fn exact(&self, place: Place, moments: Moments, rstd: f64) -> (f64, f64) {
        let options = self.options;
        let mut z = (self.s(place) - moments.pivot - moments.offset) * rstd;
        let (gain, bias) = self.affine(place);
        let unit = if options.no_variance { moments.spread() } else { 1.0 };

        let mut rounding = 0.0;
        if options.round_before_scale {
            // The bound allows for the rounding, unless it overflows.
            rounding = gain.abs() * ulp(self.x.form.dtype(), z);
            z = Some(round(self.x.form.dtype(), z)).filter(|z| z.is_infinite()).unwrap_or(z);
        }
        let u = z * gain + bias;
        let y = self.activation.map_or(u, |(activation, alpha)| (activation.definition().value)(u, alpha));
        let size = gain.abs() * (unit + z.abs()) + bias.abs();
        let slack = match options.activation {
            None | Some((Activation::Relu, _)) => self.t() * size,
            Some(_) => 4.0 * self.t() * (size + y.abs()),
        };
        let slack = Some(slack + rounding).filter(|slack| slack.is_finite()).unwrap_or(0.0);
        if y.is_nan() && options.nan_to_zero { (0.0, 0.0) } else { (y, slack) }
    }

    fn compare_y(&self, set: usize, moments: Moments) -> Report {
        let (y, rstd, mut report) = (&self.tensors[&Role::Y], self.rstd(moments.variance()), Report::default());
        let (dtype, computed) = (y.form.dtype(), self.tensors.get(&Role::RowScale));
        let divisor =
            computed.map(|scale| scale.get(set)).or(self.tensors.get(&Role::OutScale).map(|scale| scale.get(0)));
        let (divisor, limit) = (divisor.unwrap_or(1.0), dtype.saturation().map_or(f64::INFINITY, f64::from));

        let (errors, mut largest, mut widest) = (report.of(Role::Y), 0.0, 0.0);
        self.walk.each(set, |place| {
            let (exact, slack) = self.exact(place, moments, rstd);
            // In this order a NaN magnitude is the largest.
            (largest, widest) = (std::cmp::max_by(largest, exact.abs(), f64::total_cmp), slack.max(widest));
            let exact =
                Some((exact / divisor).clamp(-limit, limit)).filter(|y| !y.is_nan()).unwrap_or(self.stored_nan());
            errors.add(y, place.of(Role::Y), exact, ulp(dtype, exact) + slack / divisor.abs());
        });
        if let Some(scale) = computed {
            // Results that are zero within the bound may be all zero, and then have a scale of 1.
            let exact = if largest <= widest && scale.get(set) == 1.0 { 1.0 } else { largest / limit };
            report.of(Role::RowScale).add(scale, set, exact, ulp(DType::F32, exact) + widest / limit);
        }
        report
    }

    fn compare_statistics(&self, set: usize, moments: Moments) -> Report {
        let (mut report, rstd) = (Report::default(), self.rstd(moments.variance()));
        for (role, exact, size) in [(Role::Mean, moments.mean(), moments.spread()), (Role::Rstd, rstd, rstd)] {
            if let Some(stored) = self.tensors.get(&role) {
                report.of(role).add(stored, set, exact, ulp(DType::F32, exact) + self.t() * size);
            }
        }
        report
    }

    fn compare_sum(&self, set: usize) -> Report {
        let mut report = Report::default();
        if let Some(sum) = self.tensors.get(&Role::Sum) {
            let errors = report.of(Role::Sum);
            self.walk.each(set, |place| {
                let exact = self.x.get(place.of(Role::X)) + self.at(Role::Residual, place).unwrap_or(0.0);
                errors.add(sum, place.of(Role::Sum), exact, ulp(sum.form.dtype(), exact));
            });
        }
        report
    }

    /// What y holds for a NaN.
    fn stored_nan(&self) -> f64 {
        if self.options.nan_to_zero || self.options.out_dtype == Some(DType::I8) { 0.0 } else { f64::NAN }
    }

    fn underflows(&self, moments: Moments) -> bool {
        let widened = moments.variance() + f64::from(self.options.epsilon);
        !self.options.no_variance && widened > 0.0 && widened < LEAST_VARIANCE
    }

    /// Whether Σ|s| or M2 does not fit f32, so that the set may be all NaN.
    fn overflows(&self, set: usize, moments: Moments) -> bool {
        let mut total = 0.0;
        self.walk.each(set, |place| total += self.s(place).abs());
        !(total <= f32::MAX.into() && moments.m2 <= f32::MAX.into())
    }

    fn is_all_nan(&self, set: usize) -> bool {
        let Some(y) = self.tensors.get(&Role::Y) else {
            return !Moments::stored(&self.tensors[&Role::Moments], set).m2.is_finite();
        };
        let mut all = true;
        self.walk.each(set, |place| {
            let got = y.get(place.of(Role::Y));
            all &= got == self.stored_nan() || (got.is_nan() && self.stored_nan().is_nan());
        });
        all
    }
}
