//! The bounds of every node of a tree, from the inputs' values and the manual's promises.

use mvn_runtime::DType::{self, F32};
use mvn_runtime::Step;

use super::accuracy::COARSE_GATE;
use super::bounds::Bounds;
use super::case::FormulaCase;
use super::exact::partner;
use super::tree::{Function, Id, Node, Operator, Scope, Statistic};
use crate::oracle::FINE;

/// Below this var + ε, nothing is promised of a norm.
const LEAST_VARIANCE: f64 = 1.0 / (1u128 << 100) as f64;

/// Sums past this may overflow, and their set may then be NaN.
const OVERFLOW: f64 = f32::MAX as f64 / 2.0;

/// What stands for [`FINE`] going backward. Norms are that good in practice, and the doubt that the manual's bound would
/// leave is wider than the bound on gradients.
const FINER: f64 = FINE / 4.0;

/// The bounds of each output at each element of the formula's shape, in row-major order, from `inputs` in that order.
pub(super) fn outputs(case: &FormulaCase, inputs: &[Vec<f64>]) -> Vec<Vec<Bounds>> {
    let (nodes, coarse) = (&case.tree.nodes, may_be_coarse(case));
    let mut oracle = Oracle { case, inputs, sets: case.sets(), values: Vec::new() };
    let mut outputs = vec![Vec::new(); case.outputs.len()];
    for (id, &(node, _)) in nodes.iter().enumerate() {
        let values = oracle.of(node, coarse[id]);
        if let Node::Output(output, _) = node {
            outputs[output] = values.clone();
        }
        oracle.values.push(values);
        let is_read_later = |value: &Id| nodes[id + 1..].iter().any(|(later, _)| later.arguments().contains(value));
        node.arguments().into_iter().filter(|it| !is_read_later(it)).for_each(|it| oracle.values[it] = Vec::new());
    }
    outputs
}

/// The bounds of each node at each member of one set, from the `inputs` there.
pub(super) fn in_one_set(case: &FormulaCase, inputs: &[Vec<f64>]) -> Vec<Vec<Bounds>> {
    let mut oracle = Oracle { case, inputs, sets: vec![(0..inputs[0].len()).collect()], values: Vec::new() };
    for &(node, _) in &case.tree.nodes {
        oracle.values.push(oracle.of(node, false));
    }
    oracle.values
}

/// For each node, whether it is only rounded to 16 bits and stored.
fn may_be_coarse(case: &FormulaCase) -> Vec<bool> {
    let nodes = &case.tree.nodes;
    let (mut is_used, mut coarse) = (vec![false; nodes.len()], vec![true; nodes.len()]);
    for (id, &(node, _)) in nodes.iter().enumerate().rev() {
        let (is_output, dtype) = match node {
            Node::Output(output, _) => (true, case.outputs[output].tensor.dtype),
            Node::Cast(dtype, _) => (false, dtype),
            _ => (false, F32),
        };
        let counts = is_used[id] || is_output;
        for argument in node.arguments().into_iter().filter(|_| counts) {
            is_used[argument] = true;
            coarse[argument] &= coarse[id] && matches!(dtype, DType::F16 | DType::BF16);
        }
    }
    coarse
}

struct Oracle<'a> {
    case: &'a FormulaCase,
    inputs: &'a [Vec<f64>],
    /// The elements of each set.
    sets: Vec<Vec<usize>>,
    /// For each node that is yet to be read, at each element.
    values: Vec<Vec<Bounds>>,
}

impl Oracle<'_> {
    fn of(&self, node: Node, is_coarse: bool) -> Vec<Bounds> {
        let (values, tree) = (&self.values, &self.case.tree);
        match node {
            Node::Number(number) => self.each(|_| Bounds::exactly(number.into())),
            Node::Input(input) => self.each(|at| Bounds::exactly(self.inputs[input][at])),
            Node::Output(output, v) => self.each(|at| values[v][at].rounded(self.case.outputs[output].tensor.dtype)),
            Node::Cast(dtype, v) => self.each(|at| values[v][at].rounded(dtype)),
            Node::Negate(v) => self.each(|at| -values[v][at]),
            Node::Binary(operator, a, b) => {
                let is_shared = tree.scope(a) == Scope::ELEMENT && tree.scope(b) != Scope::ELEMENT;
                self.each(|at| binary(operator, values[a][at], values[b][at], is_shared))
            }
            Node::Call(gate @ (Function::Silu | Function::GeluTanh), v) if is_coarse => {
                self.each(|at| values[v][at].call(gate).off_by(0.0, COARSE_GATE * values[v][at].magnitude()))
            }
            Node::Call(function, v) => self.each(|at| values[v][at].call(function)),
            Node::Choice(comparison, ids) => self.each(|at| Bounds::choice(comparison, ids.map(|id| values[id][at]))),
            Node::Norm { centered, value, epsilon } => self.by_set(value, |set| {
                let (moments, usual) =
                    (Moments::of(self.case, set, centered), Bounds::exactly(self.case.frame.epsilon.into()));
                move |at| match moments {
                    Ok(moments) => moments.normalize(values[value][at], epsilon.map_or(usual, |id| values[id][at])),
                    Err(spoiled) => spoiled,
                }
            }),
            Node::PerSet(statistic, v) => self.by_set(v, |set| {
                let found = per_set(self.case, statistic, set);
                move |_| found
            }),
            Node::BlockMax(len, v) => values[v].chunks(len).flat_map(|block| vec![largest(block); len]).collect(),
            Node::Rotate(distance, v) => self.each(|at| {
                let (partner, sign) = partner(distance, at);
                if sign < 0.0 { -values[v][partner] } else { values[v][partner] }
            }),
        }
    }

    fn each(&self, value: impl Fn(usize) -> Bounds) -> Vec<Bounds> {
        (0..self.inputs[0].len()).map(value).collect()
    }

    /// `measure` gets each set of a value, and gives the function of that set's elements.
    fn by_set<F: Fn(usize) -> Bounds>(&self, value: Id, measure: impl Fn(&[Bounds]) -> F) -> Vec<Bounds> {
        let mut results = self.each(|_| Bounds::NAN);
        for set in &self.sets {
            let result = measure(&set.iter().map(|&at| self.values[value][at]).collect::<Vec<_>>());
            set.iter().for_each(|&at| results[at] = result(at));
        }
        results
    }
}

fn binary(operator: Operator, a: Bounds, b: Bounds, is_shared: bool) -> Bounds {
    match operator {
        Operator::Add => (a + b).rounded(F32),
        Operator::Subtract => (a + -b).rounded(F32),
        Operator::Multiply => (a * b).as_product(),
        Operator::Divide => a.over(b, is_shared),
        Operator::Min => a.with(b, f64::min),
        Operator::Max => a.with(b, f64::max),
        Operator::LeakyRelu => a.leaky_relu(b),
        Operator::Elu => a.elu(b),
    }
}

fn largest(values: &[Bounds]) -> Bounds {
    values.iter().fold(Bounds::exactly(0.0), |largest, value| largest.with(value.call(Function::Abs), f64::max))
}

fn per_set(case: &FormulaCase, statistic: Statistic, set: &[Bounds]) -> Bounds {
    if statistic == Statistic::Amax {
        return largest(set);
    }
    let moments = match Moments::of(case, set, statistic != Statistic::MeanSquare) {
        Ok(moments) => moments,
        // The mean of a set with an infinity is that, or NaN.
        Err(_) if statistic == Statistic::Mean => {
            let sum = set.iter().fold(Bounds::exactly(0.0), |sum, &value| sum + value);
            return if sum.low.is_infinite() && sum.high.is_infinite() {
                sum.or_nan_if(true)
            } else {
                Bounds::ANYTHING
            };
        }
        Err(spoiled) => return spoiled,
    };
    let Moments { mean, variance, may_overflow, fine } = moments;
    let found = match statistic {
        Statistic::Mean => mean.off_by(1.0, fine * variance.high.sqrt()),
        _ => variance.off_by(1.0, 2.0 * fine * variance.high + f64::from(f32::MIN_POSITIVE)).within(0.0, f64::INFINITY),
    };
    found.rounded(F32).or_nan_if(may_overflow)
}

/// The exact statistics of all the sets that lie within the bounds.
#[derive(Clone, Copy)]
pub(super) struct Moments {
    mean: Bounds,
    variance: Bounds,
    may_overflow: bool,
    /// What measuring may move z by.
    fine: f64,
}

impl Moments {
    /// If an element is not surely finite, it gives what comes of the set instead.
    pub fn of(case: &FormulaCase, set: &[Bounds], centered: bool) -> Result<Self, Bounds> {
        if !set.iter().all(|value| value.is_finite()) {
            let spoils = |value: &Bounds| !value.within(f64::MIN, f64::MAX).has_numbers();
            return Err(if set.iter().any(spoils) { Bounds::NAN } else { Bounds::ANYTHING });
        }
        let (len, middle) = (set.len() as f64, |value: &Bounds| (value.low + value.high) / 2.0);
        let average = |term: &dyn Fn(f64, f64) -> f64| {
            set.iter().map(|value| term(middle(value), (value.high - value.low) / 2.0)).sum::<f64>() / len
        };
        let (first, radius) = (middle(&set[0]), average(&|_, radius| radius));
        let (mean, radius) = if centered { (first + average(&|value, _| value - first), radius) } else { (0.0, 0.0) };
        // Moving each element by δ adds 2 · mean(deviation · δ) and the variance of δ.
        let variance = average(&|value, _| (value - mean).powi(2));
        let linear = 2.0 * average(&|value, radius| (value - mean).abs() * radius);
        let variance =
            Bounds::between((variance - linear).max(0.0), variance + linear + average(&|_, radius| radius * radius));
        let may_overflow = len * variance.high.max(average(&|value, radius| value.abs() + radius)) > OVERFLOW;
        let mean = Bounds::between(mean - radius, mean + radius);
        Ok(match case.frame.step {
            // It may have the mean as an f32.
            Step::Backward => Self { mean: mean.off_by(0.5, 0.0), variance, may_overflow, fine: FINER },
            _ => Self { mean, variance, may_overflow, fine: FINE },
        })
    }

    pub fn deviation(self, value: Bounds) -> Bounds {
        (value + -self.mean).off_by(0.0, self.fine * self.variance.high.sqrt())
    }

    pub fn rstd(self, epsilon: Bounds) -> Bounds {
        let rstd = (self.variance + epsilon).through(|square| 1.0 / square.sqrt());
        rstd.off_by(0.0, self.fine * rstd.high)
    }

    fn normalize(self, value: Bounds, epsilon: Bounds) -> Bounds {
        let square = self.variance + epsilon;
        if !square.has_numbers() {
            return Bounds::NAN;
        } else if square.low < LEAST_VARIANCE || !square.is_finite() {
            return Bounds::ANYTHING;
        }
        let z = (value + -self.mean) * square.through(|square| 1.0 / square.sqrt());
        z.off_by(1.0, self.fine * (1.0 + z.magnitude())).rounded(F32).or_nan_if(self.may_overflow)
    }
}
