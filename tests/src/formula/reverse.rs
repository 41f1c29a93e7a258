//! The gradients of a tree in f64, by one pass back over its nodes. Central differences check it.
//!
//! A slope is taken at the exact values, and again at the ends of their [`Bounds`]. The difference is its doubt.

use super::bounds::Bounds;
use super::buffers::Memory;
use super::case::FormulaCase;
use super::exact::{self, Table};
use super::oracle::{self, Moments};
use super::tree::{Id, Node, Operator, Scope, Statistic};
use crate::terms::{Factor, Total};

/// What a backward call starts from, at each element of the formula's shape.
pub(super) struct Point {
    pub inputs: Vec<Vec<f64>>,
    /// Each output's gradient, or zeros. A value that several elements share is at the first of them alone.
    pub given: Vec<Vec<f64>>,
}

impl Point {
    /// `forward` has the inputs, and `backward` the outputs' gradients.
    pub fn new(case: &FormulaCase, forward: &Memory, backward: &Memory) -> Self {
        let (sets, mut given) = (case.sets(), vec![vec![0.0; case.frame.elements()]; case.outputs.len()]);
        for (output, values) in case.outputs.iter().zip(&mut given) {
            let Some(gradient) = output.as_gradient() else { continue };
            let (buffer, offsets) = (backward.buffer(&gradient.name), case.output_offsets(&gradient));
            for set in &sets {
                let sharing = if let Scope::Run(len) = output.scope { len } else { set.len() };
                set.iter().step_by(sharing).for_each(|&at| values[at] = buffer.value(offsets[at]));
            }
        }
        Self { inputs: (0..case.inputs.len()).map(|input| case.input_values(input, forward)).collect(), given }
    }

    /// Each input's gradient by offset, or nothing if it is not asked for.
    pub fn gradients(&self, case: &FormulaCase) -> Vec<Vec<Total>> {
        let offsets = case.inputs.iter().map(|input| input.gradient.as_ref().map(|it| case.input_offsets(it)));
        let offsets: Vec<_> = offsets.map(Option::unwrap_or_default).collect();
        let blank = |offsets: &Vec<usize>| vec![Total::default(); offsets.iter().max().map_or(0, |last| last + 1)];
        let (mut gradients, flows) = (offsets.iter().map(blank).collect::<Vec<_>>(), case.flows());
        for set in case.sets() {
            let mut pass = Pass::new(case, &exact::members(&self.inputs, &set));
            // Where a value may be infinite or NaN, nothing is promised of its set's gradients.
            let is_finite = pass.bounds.iter().flatten().all(|bounds| bounds.is_finite());
            for (id, &(node, _)) in case.tree.nodes.iter().enumerate().rev().filter(|&(id, _)| flows[id]) {
                let mut own = std::mem::take(&mut pass.totals[id]);
                if let Node::Output(output, _) = node {
                    own.iter_mut().zip(&set).for_each(|(total, &at)| *total += Total::term(self.given[output][at]));
                }
                let Node::Input(input) = node else {
                    pass.hand_on(id, &own);
                    continue;
                };
                for (mut total, &at) in own.into_iter().zip(&set).filter(|_| !offsets[input].is_empty()) {
                    total.doubt = if is_finite { total.doubt } else { f64::INFINITY };
                    gradients[input][offsets[input][at]] += total;
                }
            }
        }
        gradients
    }
}

/// The way back through one set.
struct Pass<'a> {
    case: &'a FormulaCase,
    values: Table,
    bounds: Table<Bounds>,
    totals: Table<Total>,
}

impl<'a> Pass<'a> {
    fn new(case: &'a FormulaCase, inputs: &Table) -> Self {
        let bounds = oracle::in_one_set(case, inputs);
        let totals = vec![vec![Total::default(); inputs[0].len()]; bounds.len()];
        Self { case, values: exact::rounded(case, inputs, &bounds), bounds, totals }
    }

    /// Adds a node's gradient to those of its arguments.
    fn hand_on(&mut self, id: Id, own: &[Total]) {
        match self.case.tree.node(id) {
            Node::Number(_) | Node::Input(_) | Node::BlockMax(..) | Node::PerSet(Statistic::Amax, _) => {}
            Node::Output(_, v) | Node::Cast(_, v) => self.add(v, |_, at| own[at]),
            Node::Negate(v) => self.add(v, |_, at| own[at] * Factor::exactly(-1.0)),
            Node::Binary(Operator::Multiply, a, b) => {
                self.add(a, |pass, at| own[at] * pass.factor(b, at));
                self.add(b, |pass, at| own[at] * pass.factor(a, at));
            }
            Node::Binary(operator, a, b) => {
                for (side, argument) in [a, b].into_iter().enumerate() {
                    self.add(argument, |pass, at| own[at] * pass.slope([a, b], at, |a, b| operator.slopes(a, b)[side]));
                }
            }
            Node::Call(function, v) => self.add(v, |pass, at| {
                let slope = Factor::exactly(function.slope(pass.values[v][at]));
                let slope = slope.or_any_of(pass.ends(v, at).map(|end| function.slope(end)));
                own[at] * Factor { doubt: slope.doubt + function.slope_error(), ..slope }
            }),
            Node::Choice(comparison, [a, b, yes, no]) => {
                for (branch, is_yes) in [(yes, true), (no, false)] {
                    self.add(branch, |pass, at| {
                        let is_taken = comparison.holds(pass.values[a][at], pass.values[b][at]) == is_yes;
                        let [yes, no] = [is_yes, !is_yes].map(|is_taken| Bounds::exactly(is_taken.into()));
                        let taken = Bounds::choice(comparison, [pass.bounds[a][at], pass.bounds[b][at], yes, no]);
                        own[at] * Factor::exactly(is_taken.into()).or_any_of([taken.low, taken.high])
                    });
                }
            }
            Node::Rotate(distance, v) => self.add(v, |_, at| {
                let (partner, sign) = exact::partner(distance, at);
                own[partner] * Factor::exactly(-sign)
            }),
            Node::PerSet(statistic, v) => self.spread(statistic, v, own.iter().copied().sum()),
            Node::Norm { centered, value, epsilon } => self.through_norm(id, centered, value, epsilon, own),
        }
    }

    fn add(&mut self, id: Id, total: impl Fn(&Self, usize) -> Total) {
        for at in 0..self.values[id].len() {
            let total = total(self, at);
            self.totals[id][at] += total;
        }
    }

    fn ends(&self, id: Id, at: usize) -> [f64; 2] {
        [self.bounds[id][at].low, self.bounds[id][at].high]
    }

    /// A node's own value.
    fn factor(&self, id: Id, at: usize) -> Factor {
        let factor = Factor::exactly(self.values[id][at]).or_any_of(self.ends(id, at));
        Factor { magnitude: self.magnitude(id, at), ..factor }
    }

    /// z counts as 1 + |z|, in products too.
    fn magnitude(&self, id: Id, at: usize) -> f64 {
        match self.case.tree.node(id) {
            Node::Norm { .. } => 1.0 + self.values[id][at].abs(),
            Node::Binary(Operator::Multiply, a, b) => self.magnitude(a, at) * self.magnitude(b, at),
            Node::Output(_, v) | Node::Cast(_, v) | Node::Negate(v) => self.magnitude(v, at),
            _ => self.values[id][at].abs(),
        }
    }

    fn slope(&self, [a, b]: [Id; 2], at: usize, slope: impl Fn(f64, f64) -> f64) -> Factor {
        let corners = self.ends(a, at).map(|a| self.ends(b, at).map(|b| slope(a, b)));
        Factor::exactly(slope(self.values[a][at], self.values[b][at])).or_any_of(corners.into_iter().flatten())
    }

    /// Hands the gradient of a statistic on to the members of `v`.
    fn spread(&mut self, statistic: Statistic, v: Id, total: Total) {
        let share = total.gathered() * Factor::exactly(1.0 / self.values[v].len() as f64);
        if statistic == Statistic::Mean {
            return self.add(v, |_, _| share);
        }
        let centered = statistic == Statistic::Var;
        let (mean, variance) = exact::moments(&self.values[v], centered);
        let Ok(moments) = Moments::of(self.case, &self.bounds[v], centered) else { return };
        self.add(v, |pass, at| {
            let (deviation, bounds) = (pass.values[v][at] - mean, moments.deviation(pass.bounds[v][at]));
            let factor = Factor::exactly(deviation).or_any_of([bounds.low, bounds.high]);
            share * Factor::exactly(2.0) * Factor { magnitude: deviation.abs() + variance.sqrt(), ..factor }
        });
    }

    /// z = (v − mean) · rstd, where ε and so rstd may differ from member to member.
    fn through_norm(&mut self, z: Id, centered: bool, v: Id, epsilon: Option<Id>, own: &[Total]) {
        let (variance, usual) = (exact::moments(&self.values[v], centered).1, self.case.frame.epsilon.into());
        let Ok(moments) = Moments::of(self.case, &self.bounds[v], centered) else { return };
        let totals = |at: usize| {
            let (epsilon, bounds) =
                epsilon.map_or((usual, Bounds::exactly(usual)), |id| (self.values[id][at], self.bounds[id][at]));
            let Bounds { low, high, .. } = moments.rstd(bounds);
            let rstd = Factor::exactly(1.0 / (variance + epsilon).sqrt()).or_any_of([low, high]);
            (own[at] * rstd, own[at] * self.factor(z, at) * rstd * rstd * Factor::exactly(-0.5))
        };
        let (of_deviation, of_square): (Vec<_>, Vec<_>) = (0..own.len()).map(totals).unzip();
        self.add(v, |_, at| of_deviation[at]);
        epsilon.into_iter().for_each(|epsilon| self.add(epsilon, |_, at| of_square[at]));
        self.spread(if centered { Statistic::Var } else { Statistic::MeanSquare }, v, of_square.into_iter().sum());
        if centered {
            self.spread(Statistic::Mean, v, of_deviation.into_iter().sum::<Total>() * Factor::exactly(-1.0));
        }
    }
}
