//! Holds the oracle's gradients to central differences of its forward values.
//!
//! Each rounding is frozen as an offset, so that it counts as the identity.

use std::cmp::Ordering;

use super::buffers::Memory;
use super::case::FormulaCase;
use super::exact::{self, Table};
use super::oracle;
use super::reverse::Point;
use super::tree::{Function, Node, Operator};
use crate::data::noise;

/// A long step suits values far from 0, and a short one sharp curves. One of them must agree.
const STEPS: [f64; 6] = [1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8];

/// Relative to the magnitudes of the terms, and at least to a thousandth of those of the loss.
const TOLERANCE: f64 = 1e-7;

/// Moves each input whose gradient is asked for in a random direction. Gives how many were compared, and how many
/// could not be, since a value was not finite, lay on a kink, or left the differences too scattered to tell.
pub fn agrees_with_differences(case: &FormulaCase) -> Result<(usize, usize), String> {
    let forward = Memory::new(case);
    let point = Point::new(case, &forward, &forward.for_backward(case, |_| false));
    let (sets, mut compared, mut skipped) = (case.sets(), 0, 0);
    let frozen: Vec<_> = sets.iter().map(|set| Frozen::new(case, &point, set)).collect();
    for (number, (input, gradient)) in case.inputs.iter().zip(point.gradients(case)).enumerate() {
        let Some(offsets) = input.gradient.as_ref().map(|tensor| case.input_offsets(tensor)) else { continue };
        let direction = |offset: usize| noise([number, offset]);
        let slope: f64 = gradient.iter().zip(0..).map(|(total, offset)| total.value * direction(offset)).sum();
        let size: f64 = gradient.iter().map(|total| total.magnitudes).sum();
        let difference = |step: f64| {
            let of_set = |(frozen, set): (&Frozen, &Vec<usize>)| {
                frozen.difference(case, number, |member| step * direction(offsets[set[member]]))
            };
            Some(frozen.iter().zip(&sets).map(of_set).sum::<Option<f64>>()? / (2.0 * step))
        };
        let found: Vec<_> = STEPS.into_iter().filter_map(difference).collect();
        let allowed = TOLERANCE * (size + 1e-3 * point.given.iter().flatten().map(|it| it.abs()).sum::<f64>());
        let miss = found.iter().map(|found| (found - slope).abs()).fold(f64::INFINITY, f64::min);
        let scatter = found.windows(2).map(|pair| (pair[0] - pair[1]).abs()).fold(f64::INFINITY, f64::min);
        if miss <= allowed {
            compared += 1;
        } else if miss <= 10.0 * scatter || gradient.iter().any(|total| total.doubt == f64::INFINITY) {
            skipped += 1;
        } else {
            return Err(format!("along {} the differences are {found:?}, but the gradient gives {slope}", input.name));
        }
    }
    Ok((compared, skipped))
}

/// One set, with what rounding added to each of its values.
struct Frozen {
    inputs: Table,
    given: Table,
    offsets: Table,
}

impl Frozen {
    fn new(case: &FormulaCase, point: &Point, set: &[usize]) -> Self {
        let inputs = exact::members(&point.inputs, set);
        let values = exact::rounded(case, &inputs, &oracle::in_one_set(case, &inputs));
        let offsets = case.tree.nodes.iter().zip(&values).map(|(&(node, _), rounded)| {
            rounded.iter().zip(exact::unrounded(case, node, &inputs, &values)).map(|(a, b)| a - b).collect()
        });
        Self { offsets: offsets.collect(), given: exact::members(&point.given, set), inputs }
    }

    /// How much Σ dy · y grows from one side of an input to the other; `None` if a kink lies between.
    fn difference(&self, case: &FormulaCase, input: usize, step: impl Fn(usize) -> f64) -> Option<f64> {
        let [above, below] = [1.0, -1.0].map(|sign| {
            let mut inputs = self.inputs.clone();
            inputs[input].iter_mut().enumerate().for_each(|(member, value)| *value += sign * step(member));
            exact::evaluate(case, &inputs, |id, member, value| value + self.offsets[id][member])
        });
        let mut growth = 0.0;
        for (id, &(node, _)) in case.tree.nodes.iter().enumerate() {
            for member in 0..above[id].len() {
                if side(node, &above, member) != side(node, &below, member) {
                    return None;
                } else if let Node::Output(output, _) = node {
                    growth += self.given[output][member] * (above[id][member] - below[id][member]);
                }
            }
        }
        Some(growth)
    }
}

/// Which side of its kink a node is on, if it has one.
fn side(node: Node, values: &Table, member: usize) -> Option<Ordering> {
    match node {
        Node::Call(Function::Abs | Function::Relu, v) | Node::Binary(Operator::LeakyRelu | Operator::Elu, v, _) => {
            values[v][member].partial_cmp(&0.0)
        }
        Node::Binary(Operator::Min | Operator::Max, a, b) | Node::Choice(_, [a, b, ..]) => {
            values[a][member].partial_cmp(&values[b][member])
        }
        _ => None,
    }
}
