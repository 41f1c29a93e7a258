//! Works out the values that a whole set shares.

use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Id, Node, Statistic};

use super::bounds::{FARTHEST_MEAN, LEAST_VARIANCE};
use super::distance::Terms;
use super::evaluator::{Evaluator, Scratch};
use super::function::{self, larger_magnitude, ranges};
use super::moments::Moments;
use super::range::Range;
use super::set::{Measured, Set};
use super::value::Value;

/// What becomes of the statistics that overflow f32. Both are right.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    Exact,
    Nan,
}

impl Evaluator<'_> {
    /// Computes the shared ones among `nodes`, for the set with this `first` position.
    pub fn measure(&self, first: usize, nodes: &[Id], overflow: Overflow, scratch: &mut Scratch) -> Set {
        let (values, ideals) = (vec![Value::default(); self.facts.len()], vec![None; self.facts.len()]);
        let mut set =
            Set { first, values, ideals, latest: None, overflows: false, underflows: false, is_covered: true };
        let mut forward = None;
        for &id in nodes.iter().filter(|id| self.facts[id.number()].is_shared) {
            let (value, ideal) = match (&self.graph[id], self.origin.as_ref().zip(self.facts[id.number()].saved)) {
                (_, Some((origin, saved))) => {
                    let measure =
                        || origin.forward.measure(first, &origin.nodes, overflow, &mut origin.forward.scratch());
                    let forward = forward.get_or_insert_with(measure);
                    let ideal = forward.ideals[saved.number()];
                    let is_in_range = !forward.overflows && !forward.underflows;
                    set.is_covered &= forward.is_covered && is_in_range && ideal.is_none_or(|it| it.value.is_finite());
                    // The gradient's own bound takes in the error of an rstd.
                    let rstd = ideal.filter(|_| origin.forward.facts[saved.number()].is_rstd);
                    (rstd.map_or(forward.values[saved.number()], Value::of), ideal)
                }
                (&Node::Reduce(Statistic::Largest, value), _) => {
                    let (mut largest, pass) = (Range::default(), &self.facts[id.number()].pass);
                    self.each(&set, pass, scratch, |at| largest = larger_magnitude(largest, at.read(value).range));
                    (Value::of(largest), None)
                }
                (&Node::Reduce(Statistic::Sum, value), _) => (self.sum(&set, id, value, scratch), None),
                (&Node::Reduce(statistic, value), _) => {
                    let mut measured = self.moments(&mut set, id, value, statistic != Statistic::MeanSquare, scratch);
                    if measured.overflows && overflow == Overflow::Nan {
                        (measured.moments.offset, measured.moments.m2) = (f64::NAN, f64::NAN);
                    }
                    self.statistic(statistic, measured)
                }
                (&Node::Given(statistic, operand), _) => {
                    let given = Moments::stored(self.tensor(operand).0, self.walk.set_of.at(first));
                    let mut moments = Moments::of_parts(statistic != Statistic::MeanSquare, |visit| visit(given));
                    let overflows = moments.m2 > f32::MAX.into() || moments.pivot.abs() > f32::MAX.into();
                    set.overflows |= overflows;
                    if overflows && overflow == Overflow::Nan {
                        (moments.offset, moments.m2) = (f64::NAN, f64::NAN);
                    }
                    self.statistic(statistic, Measured { moments, ..Measured::default() })
                }
                (&Node::Apply(function, ref arguments), _) if self.origin.is_none() => {
                    let at = self.at(&set, &[], scratch, first);
                    let ranges = ranges(function, arguments, |argument| at.ideal(argument));
                    let ideal = function::exact(function, &ranges[..arguments.len()]);
                    if self.facts[id.number()].is_rstd {
                        let widened = self.widened_variance(id, |id| at.ideal(id).value);
                        set.underflows |= widened > 0.0 && widened < LEAST_VARIANCE;
                        (Value::of(ideal.widened(self.t, 0.0).overflowed()), Some(ideal))
                    } else {
                        (at.compute(id), Some(ideal))
                    }
                }
                _ => (self.at(&set, &[], scratch, first).compute(id), None),
            };
            (set.values[id.number()], set.ideals[id.number()]) = (value, ideal);
        }
        set
    }

    /// var + ε, from an rstd that is 1 / sqrt(var + ε) or 1 / (sqrt(var) + ε).
    fn widened_variance(&self, rstd: Id, value: impl Fn(Id) -> f64) -> f64 {
        let divisor = self.graph[rstd].arguments()[0];
        match (&self.graph[rstd], self.graph[divisor].arguments()) {
            (Node::Apply(Function::Recip, _), &[deviation, epsilon]) => value(deviation).powi(2) + value(epsilon),
            _ => value(divisor),
        }
    }

    fn sum(&self, set: &Set, id: Id, value: Id, scratch: &mut Scratch) -> Value {
        let (facts, mut terms, mut sum, mut error) = (&self.facts[id.number()], Terms::default(), 0.0, 0.0);
        self.each(set, &facts.pass, scratch, |at| match at.read(value) {
            Value { terms: Some(own), .. } => terms = terms + own,
            Value { range, .. } => (sum, error) = (sum + range.value, error + range.error()),
        });
        if facts.is_gradient { Value::gradient(terms) } else { Value::of(Range::point(sum).widened(0.0, error)) }
    }

    fn moments(&self, set: &mut Set, id: Id, value: Id, has_mean: bool, scratch: &mut Scratch) -> Measured {
        if let Some((.., measured)) = set.latest.filter(|&(of, about_mean, _)| (of, about_mean) == (value, has_mean)) {
            return measured;
        }
        let (mut magnitudes, mut errors, mut square_errors) = (0.0, 0.0, 0.0);
        let moments = Moments::of_parts(has_mean, |visit| {
            (magnitudes, errors, square_errors) = (0.0, 0.0, 0.0);
            self.each(set, &self.facts[id.number()].pass, scratch, |at| {
                let range = at.read(value).range;
                let error = range.error();
                magnitudes += range.value.abs();
                (errors, square_errors) = (errors + error, square_errors + error * error);
                visit(Moments::single(range.value));
            });
        });
        let overflows = !(magnitudes <= f32::MAX.into() && moments.m2 <= f32::MAX.into());
        let (mean_error, mean_square_error) = (errors / moments.count, square_errors / moments.count);
        let measured = Measured { moments, mean_error, mean_square_error, overflows };
        set.overflows |= overflows;
        set.is_covered &= moments.mean().abs() <= FARTHEST_MEAN * moments.spread();
        set.latest = Some((value, has_mean, measured));
        measured
    }

    /// With and without an error of its own: t deviations for the mean, and 2t of the variance.
    fn statistic(&self, statistic: Statistic, measured: Measured) -> (Value, Option<Range>) {
        let Measured { moments, mean_error, mean_square_error, .. } = measured;
        let (ideal, relative, absolute) = match statistic {
            _ if mean_error.is_infinite() => (Range::open(f64::NAN), 0.0, 0.0),
            Statistic::Pivot => (Range::point(moments.pivot), 0.0, 0.0),
            Statistic::Offset => {
                (Range::point(moments.offset).widened(0.0, mean_error), 0.0, self.t * moments.spread())
            }
            _ => {
                // The deviation moves by no more than the errors' root mean square.
                let (variance, moved) = (moments.variance(), mean_square_error.sqrt());
                let ends = [(variance.sqrt() - moved).max(0.0), variance.sqrt() + moved];
                let widen = |range: Range, end: f64| range.or(Range::point(end * end));
                let ends = ends.into_iter().filter(|_| moved > 0.0 && variance.is_finite());
                (ends.fold(Range::point(variance), widen), 2.0 * self.t, variance.min(f32::MIN_POSITIVE.into()))
            }
        };
        let mut own = ideal.widened(relative, absolute);
        if relative > 0.0 && own.low < 0.0 && ideal.low >= 0.0 {
            own.low = 0.0;
        }
        (Value::of(own), Some(ideal))
    }
}
