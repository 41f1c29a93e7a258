//! The gradients in f64. With u = z·scale + bias, du = dy·activation′(u) and g = du·scale:
//!
//! ```text
//! dscale = Σ du·z      dbias = Σ du      dx = rstd·(g − mean(g) − z·mean(g·z)) + dsum
//! ```

use anyhow::{Context, Result};
use mvn_runtime::{DType, Role};
use rayon::prelude::*;

use super::distance::Terms;
use super::exact::round;
use super::walk::Place;
use super::{Reference, Report, each_set};
use crate::tensor::{Tensor, Tensors};

/// The bound holds for sets whose mean is within this many deviations of zero.
const FARTHEST_MEAN: f64 = 10.0;

/// From this size of a set on, its moments are at most a sixth of x, y and dx.
const LEAST_KEPT_BYTES: usize = 2 * size_of::<[f64; 2]>();

#[derive(Clone, Copy)]
struct Statistics {
    mean: f64,
    deviation: f64,
    rstd: f64,
}

/// What the gradients need of one element.
struct Element {
    z: f64,
    /// z as it was multiplied by the scale.
    scaled: f64,
    du: Terms,
    g: Terms,
}

/// With an empty x, the gradients of scale and bias are sums of nothing.
pub fn compare_empty(tensors: &Tensors) -> Report {
    let mut report = Report::default();
    for (&role, tensor) in tensors.iter().filter(|(role, _)| matches!(role, Role::Dscale | Role::Dbias)) {
        (0..tensor.form.len()).for_each(|index| report.of(role).add(tensor, index, 0.0, 0.0));
    }
    report
}

impl Reference<'_> {
    pub(super) fn compare_gradients(&self) -> Result<Report> {
        let Some(dx) = self.tensors.get(&Role::Dx) else { return Ok(Report::default()) };
        let mut report = each_set(self.walk.sets(), |set| self.compare_dx(dx, set));
        let sums = [Role::Dscale, Role::Dbias].into_iter().filter(|role| self.tensors.contains_key(role));
        if sums.clone().next().is_some() {
            let kept = self.kept_moments()?;
            report = sums.map(|role| self.compare_total(role, &kept)).fold(report, Report::merge);
        }
        Ok(report)
    }

    /// The elements of dscale and dbias cut across the sets, so each set's moments are kept. Those of sets so short that
    /// this would show in the memory are not: they are soon found again.
    fn kept_moments(&self) -> Result<Vec<[f64; 2]>> {
        let (sets, mut kept) = (self.walk.sets(), Vec::new());
        if self.x.form.bytes() / sets >= LEAST_KEPT_BYTES {
            kept.try_reserve_exact(sets).context("there is not enough memory to check the gradients")?;
            kept.par_extend((0..sets).into_par_iter().map(|set| self.covered_moments(set)));
        }
        Ok(kept)
    }

    /// A set's mean and variance, or NaN if the bound does not cover its gradients.
    fn covered_moments(&self, set: usize) -> [f64; 2] {
        let moments = self.moments(set);
        let is_in_range = self.rstd(moments.variance()).is_finite() && !self.underflows(moments);
        let is_near_zero = moments.mean().abs() <= FARTHEST_MEAN * moments.spread();
        let is_covered = is_in_range && is_near_zero && !self.overflows(set, moments);
        if is_covered { [moments.mean(), moments.variance()] } else { [f64::NAN; 2] }
    }

    fn statistics(&self, [mean, variance]: [f64; 2]) -> Option<Statistics> {
        (!mean.is_nan()).then(|| Statistics { mean, deviation: variance.sqrt(), rstd: self.rstd(variance) })
    }

    fn element(&self, place: Place, Statistics { mean, deviation, rstd }: Statistics) -> Element {
        let (z, (gain, bias)) = ((self.s(place) - mean) * rstd, self.affine(place));
        let scaled = |z| if self.options.round_before_scale { round(self.x.form.dtype(), z) } else { z };
        let dy = self.at(Role::Dy, place).unwrap_or(0.0);
        let du = self.activation.map_or(Terms::one(dy), |(activation, alpha)| {
            let curve = activation.definition();
            let u = |z| scaled(z) * gain + bias;
            let du = |z| dy * (curve.slope)(u(z), alpha);
            // Where z's own bound leaves the side of a kink open, either slope is right.
            let margin = self.t() * (if self.options.no_variance { deviation } else { 1.0 } + z.abs());
            let (below, above) = (z - margin, z + margin);
            let is_on_kink = curve.kinks.iter().any(|&kink| (u(below) > kink) != (u(above) > kink));
            let doubt = if is_on_kink { (du(above) - du(below)).abs() } else { 0.0 };
            Terms::one(du(z)).give_or_take(doubt)
        });
        Element { z, scaled: scaled(z), du, g: du * gain }
    }

    fn compare_dx(&self, dx: &Tensor, set: usize) -> Report {
        let Some(statistics) = self.statistics(self.covered_moments(set)) else { return Report::uncovered() };
        let (mut count, mut of_one, mut of_z) = (0.0, Terms::default(), Terms::default());
        self.walk.each(set, |place| {
            let Element { z, g, .. } = self.element(place, statistics);
            (count, of_one, of_z) = (count + 1.0, of_one + g, of_z + g * z);
        });
        let Statistics { deviation, rstd, .. } = statistics;
        let of_one = if self.options.no_mean { Terms::default() } else { of_one * (-1.0 / count) };
        let of_z = match self.options.epsilon_outside {
            _ if self.options.no_variance || deviation == 0.0 => Terms::default(),
            true => of_z * (-1.0 / (count * deviation * rstd)),
            false => of_z * (-1.0 / count),
        };

        let mut report = Report::default();
        let distance = report.of_gradient(Role::Dx, self.precision(dx));
        self.walk.each(set, |place| {
            let (Element { z, g, .. }, dsum) = (self.element(place, statistics), self.at(Role::Dsum, place));
            distance.add(dx, place.of(Role::Dx), (g + of_one + of_z * z) * rstd + Terms::one(dsum.unwrap_or(0.0)));
        });
        report
    }

    /// dscale or dbias. An element is let off if it depends on a set that the bound does not cover.
    fn compare_total(&self, role: Role, kept: &[[f64; 2]]) -> Report {
        let (stored, is_scale) = (&self.tensors[&role], role == Role::Dscale);
        let walk = self.walk.by_element_of(if is_scale { Role::Scale } else { Role::Bias });
        let term = |place: Place| {
            if !is_scale && self.activation.is_none() {
                return self.at(Role::Dy, place).map(Terms::one);
            }
            let moments = kept.get(place.set()).copied().unwrap_or_else(|| self.covered_moments(place.set()));
            let Element { du, scaled, .. } = self.element(place, self.statistics(moments)?);
            Some(if is_scale { du * scaled } else { du })
        };
        each_set(walk.sets(), |index| {
            let (mut total, mut report) = (Some(Terms::default()), Report::default());
            walk.each(index, |place| total = total.and_then(|total| Some(total + term(place)?)));
            if let Some(total) = total {
                report.of_gradient(role, self.precision(stored)).add(stored, index, total);
            }
            report
        })
    }

    /// The type whose bound a gradient is held to. It is no finer than a z that was rounded on the way.
    fn precision(&self, gradient: &Tensor) -> DType {
        let own = gradient.form.dtype();
        if own == DType::F32 && self.options.round_before_scale { self.x.form.dtype() } else { own }
    }
}
