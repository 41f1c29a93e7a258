//! The values of a tree in plain f64, one set at a time.

use super::bounds::Bounds;
use super::case::FormulaCase;
use super::tree::{Comparison, Id, Node, Operator, Statistic};
use crate::number::round;

/// For each input or node, its value at each member of one set.
pub(super) type Table<T = f64> = Vec<Vec<T>>;

/// The members of one set, from values at each element of the formula's shape.
pub(super) fn members(values: &[Vec<f64>], set: &[usize]) -> Table {
    values.iter().map(|values| set.iter().map(|&at| values[at]).collect()).collect()
}

/// The values at which gradients are taken: casts round, and so does f32 where that has only one answer.
pub(super) fn rounded(case: &FormulaCase, inputs: &Table, bounds: &Table<Bounds>) -> Table {
    evaluate(case, inputs, |id, at, value| {
        let value = match case.tree.node(id) {
            Node::Cast(dtype, _) => round(dtype, value),
            Node::Output(output, _) => round(case.outputs[output].tensor.dtype, value),
            _ => value,
        };
        value.max(bounds[id][at].low).min(bounds[id][at].high)
    })
}

/// Nothing is rounded here. `settle` gets a node, a member and its value, and gives what later nodes read.
pub(super) fn evaluate(case: &FormulaCase, inputs: &Table, settle: impl Fn(Id, usize, f64) -> f64) -> Table {
    let mut values = Table::new();
    for (id, &(node, _)) in case.tree.nodes.iter().enumerate() {
        let mut own = unrounded(case, node, inputs, &values);
        own.iter_mut().enumerate().for_each(|(at, value)| *value = settle(id, at, *value));
        values.push(own);
    }
    values
}

/// One node, from the `values` of those that it reads.
pub(super) fn unrounded(case: &FormulaCase, node: Node, inputs: &Table, values: &Table) -> Vec<f64> {
    let each = |value: &dyn Fn(usize) -> f64| (0..inputs[0].len()).map(value).collect();
    match node {
        Node::Number(number) => each(&|_| number.into()),
        Node::Input(input) => inputs[input].clone(),
        Node::Output(_, v) | Node::Cast(_, v) => values[v].clone(),
        Node::Negate(v) => each(&|at| -values[v][at]),
        Node::Binary(operator, a, b) => each(&|at| operator.exact(values[a][at], values[b][at])),
        Node::Call(function, v) => each(&|at| function.exact(values[v][at])),
        Node::Choice(comparison, [a, b, yes, no]) => {
            each(&|at| values[if comparison.holds(values[a][at], values[b][at]) { yes } else { no }][at])
        }
        Node::Norm { centered, value, epsilon } => {
            let (mean, variance) = moments(&values[value], centered);
            let epsilon = |at: usize| epsilon.map_or(case.frame.epsilon.into(), |id| values[id][at]);
            each(&|at| (values[value][at] - mean) / (variance + epsilon(at)).sqrt())
        }
        Node::PerSet(statistic, v) => vec![statistic.exact(&values[v]); values[v].len()],
        Node::BlockMax(len, v) => values[v].chunks(len).flat_map(|run| vec![Statistic::Amax.exact(run); len]).collect(),
        Node::Rotate(distance, v) => each(&|at| {
            let (partner, sign) = partner(distance, at);
            sign * values[v][partner]
        }),
    }
}

/// Where a rotation takes a member's value from, and with which sign.
pub(super) fn partner(distance: usize, at: usize) -> (usize, f64) {
    if at % (2 * distance) < distance { (at + distance, -1.0) } else { (at - distance, 1.0) }
}

/// The mean and the variance, or 0 and the mean square.
pub(super) fn moments(set: &[f64], centered: bool) -> (f64, f64) {
    let len = set.len() as f64;
    let mean = if centered { set[0] + set.iter().map(|value| value - set[0]).sum::<f64>() / len } else { 0.0 };
    (mean, set.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / len)
}

impl Statistic {
    fn exact(self, set: &[f64]) -> f64 {
        match self {
            Self::Mean => moments(set, true).0,
            Self::Var => moments(set, true).1,
            Self::MeanSquare => moments(set, false).1,
            Self::Amax => set.iter().fold(0.0, |largest, value| value.abs().max(largest)),
        }
    }
}

impl Operator {
    fn exact(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::LeakyRelu | Self::Elu if a > 0.0 => a,
            Self::LeakyRelu => a * b,
            Self::Elu => a.exp_m1() * b,
        }
    }
}

impl Comparison {
    pub(super) fn holds(self, a: f64, b: f64) -> bool {
        match self {
            Self::Less => a < b,
            Self::AtMost => a <= b,
            Self::Greater => a > b,
            Self::AtLeast => a >= b,
            Self::Equal => a == b,
            Self::Unequal => a != b,
        }
    }
}
