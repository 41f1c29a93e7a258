//! From a formula's terms to nodes, for one step of the operation.

use super::{Graph, Id, Node, Scope, Statistic, Tensor, Usage};
use crate::formula::{Aggregate, Function, Normalization, Term, TermId};
use crate::{DType, Operand, Operands, PerOperand, Role, Step};

/// Each distance doubles the vectors that a thread must hold at once.
const MAX_DISTANCES: usize = 3;

/// The values of which a formula takes statistics.
const MAX_REDUCED: usize = 8;

/// What a call makes of a formula's operands.
pub(crate) struct Binding {
    pub step: Step,
    /// The inputs, and the outputs that the formula does not name itself.
    pub tensors: PerOperand<Option<Tensor>>,
    pub scalars: Operands,
    /// The formula's outputs that the call has.
    pub stored: Operands,
    /// Going backward, each input or output whose gradient the call has, with that gradient.
    pub gradients: Vec<(Operand, Operand)>,
    /// The length of the last axis, or why blocks and rotations cannot run along it.
    pub last_axis: Result<u64, &'static str>,
}

/// Why a term cannot be carried out.
pub(crate) struct Objection {
    pub term: TermId,
    pub message: String,
}

/// What a norm computes besides its result.
#[derive(Clone, Copy)]
pub(super) struct Normalizer {
    pub mean: Id,
    pub rstd: Id,
}

pub(super) struct Lowering<'a> {
    pub terms: &'a [Term],
    pub binding: &'a Binding,
    pub graph: Graph,
    /// For each term.
    pub values: Vec<Id>,
    pub normalizers: Vec<Option<Normalizer>>,
}

pub(crate) fn lower(terms: &[Term], binding: &Binding) -> Result<Graph, Objection> {
    let graph = Graph { tensors: binding.tensors, scalars: binding.scalars, ..Graph::default() };
    let mut lowering = Lowering { terms, binding, graph, values: Vec::new(), normalizers: vec![None; terms.len()] };
    for term in 0..terms.len() {
        let value = lowering.term(term);
        lowering.values.push(value);
        lowering.check(term).map_err(|message| Objection { term, message })?;
    }
    if binding.step == Step::Backward {
        lowering.derive()?;
    }
    lowering.graph.results.sort();
    Ok(lowering.graph.simplified())
}

impl Lowering<'_> {
    fn term(&mut self, term: TermId) -> Id {
        let (graph, values) = (&mut self.graph, &self.values);
        let normalizer = |norm: TermId| self.normalizers[norm].expect("only a norm has a mean and an rstd");
        match self.terms[term] {
            Term::Number(number) => graph.constant(number),
            Term::Epsilon => graph.add(Node::Epsilon),
            Term::Alpha => graph.add(Node::Alpha),
            Term::Input(operand) if graph.scalars.has(operand) => graph.add(Node::Scalar(operand)),
            Term::Input(operand) => graph.add(Node::Input(operand)),
            Term::Output(operand, value) => self.output(operand, value),
            Term::Apply(function, ref arguments) => {
                graph.add(Node::Apply(function, arguments.iter().map(|&argument| values[argument]).collect()))
            }
            Term::Cast(dtype, value) => graph.round(dtype, values[value]),
            Term::Norm(norm) => self.norm(term, norm),
            Term::MeanOf(norm) => normalizer(norm).mean,
            Term::RstdOf(norm) => normalizer(norm).rstd,
            Term::PerSet(aggregate, value) => self.aggregate(aggregate, values[value]),
            Term::BlockMax(len, value) => graph.add(Node::BlockMax(len, values[value])),
            Term::Rotate(distance, value) => graph.add(Node::Rotate(distance, values[value])),
        }
    }

    fn output(&mut self, operand: Operand, term: TermId) -> Id {
        let (graph, value) = (&mut self.graph, self.values[term]);
        let scope = graph.scope(value).max(Scope::Set);
        let dtype = match self.terms[term] {
            Term::Cast(dtype, _) => dtype,
            _ if scope == Scope::Element => graph.first_float_stream().map_or(DType::F32, |it| graph.tensor(it).dtype),
            _ => DType::F32,
        };
        let rounded = graph.round(dtype, value);
        if self.binding.stored.has(operand) {
            graph.tensors[operand] = Some(Tensor { dtype, scope, usage: Usage::Stored });
            graph.results.push((operand, rounded));
        }
        rounded
    }

    fn aggregate(&mut self, aggregate: Aggregate, value: Id) -> Id {
        let graph = &mut self.graph;
        let statistic = match aggregate {
            Aggregate::Mean => Statistic::Pivot,
            Aggregate::Variance => Statistic::Variance,
            Aggregate::MeanSquare => Statistic::MeanSquare,
            Aggregate::Largest => Statistic::Largest,
        };
        let found = graph.add(Node::Reduce(statistic, value));
        match aggregate {
            Aggregate::Mean => {
                let offset = graph.add(Node::Reduce(Statistic::Offset, value));
                graph.apply(Function::Add, &[found, offset])
            }
            Aggregate::Variance | Aggregate::MeanSquare => graph.nan_unless_finite(found),
            Aggregate::Largest => found,
        }
    }

    fn norm(&mut self, term: TermId, norm: Normalization) -> Id {
        let (value, step, graph) = (self.values[norm.value], self.binding.step, &mut self.graph);
        let spread = if norm.mean { Statistic::Variance } else { Statistic::MeanSquare };
        let mut find = |statistic, is_wanted: bool| {
            let node = match (step, statistic) {
                (Step::Apply, _) => Node::Given(statistic, Role::GivenMoments.into()),
                (Step::ApplyStored | Step::Backward, Statistic::Pivot) => Node::Input(Role::GivenMean.into()),
                (Step::ApplyStored | Step::Backward, Statistic::Offset) => return None,
                (Step::ApplyStored, _) => Node::Input(Role::GivenVariance.into()),
                _ => Node::Reduce(statistic, value),
            };
            is_wanted.then(|| graph.add(node))
        };
        let (pivot, offset) = (find(Statistic::Pivot, norm.mean), find(Statistic::Offset, norm.mean));
        let rstd = match find(spread, norm.variance) {
            None => graph.constant(1.0),
            Some(_) if step == Step::Backward => graph.add(Node::Input(Role::GivenRstd.into())),
            Some(variance) => {
                graph.results.extend((step == Step::Moments).then_some((Role::Moments.into(), variance)));
                graph.rstd(variance, self.values[norm.epsilon], norm.epsilon_outside)
            }
        };

        let shift = offset.map(|offset| graph.apply(Function::Neg, &[offset]));
        let shift = shift.map(|shift| graph.apply(Function::Mul, &[shift, rstd]));
        let mean = match (pivot, offset) {
            (Some(pivot), Some(offset)) => graph.apply(Function::Add, &[pivot, offset]),
            _ => pivot.unwrap_or_else(|| graph.constant(0.0)),
        };
        self.normalizers[term] = Some(Normalizer { mean, rstd });
        graph.add(Node::Apply(Function::Normalize, [value, rstd].into_iter().chain(pivot).chain(shift).collect()))
    }

    /// Holds the newest term against the last axis, and against the limits.
    fn check(&self, term: TermId) -> Result<(), String> {
        let (graph, last_axis) = (&self.graph, self.binding.last_axis);
        let (period, what) = match self.terms[term] {
            Term::BlockMax(len, _) => (len, "blocks"),
            Term::Rotate(distance, _) => (2 * distance, "runs"),
            Term::Norm(_) | Term::PerSet(..) if graph.reduced_values() > MAX_REDUCED => {
                return Err(format!("a formula has at most {MAX_REDUCED} reductions over sets; split it"));
            }
            _ => return Ok(()),
        };
        let len = last_axis.map_err(|reason| format!("this works along the last axis, {reason}"))?;
        if !len.is_multiple_of(period) {
            return Err(format!(
                "{what} of {period} do not divide the last axis, which has {len}; choose ones that do"
            ));
        }
        let (distances, blocks) = (graph.distances(), graph.blocks());
        if distances.len() > MAX_DISTANCES {
            return Err(format!("a formula rotates by at most {MAX_DISTANCES} different distances; split it"));
        }
        let runs_nest = distances.windows(2).all(|pair| pair[1].is_multiple_of(2 * pair[0]));
        let holds = |&distance: &u64| blocks.iter().all(|len| distance % len == 0 || len % (2 * distance) == 0);
        if !(runs_nest && distances.iter().all(holds)) {
            return Err("this cuts across another block or run, and each must fit evenly into a block or into half \
                        a run; choose sizes that do, or split the formula"
                .to_owned());
        }
        Ok(())
    }
}

impl Graph {
    /// The input whose type outputs have unless they are cast, and whose memory order a reduction follows.
    pub(crate) fn first_float_stream(&self) -> Option<Operand> {
        let is_it = |tensor: Tensor| tensor.usage == Usage::Stream && tensor.dtype != DType::U8;
        self.tensors.iter().find(|(_, tensor)| tensor.is_some_and(is_it)).map(|(operand, _)| operand)
    }

    fn rstd(&mut self, variance: Id, epsilon: Id, epsilon_outside: bool) -> Id {
        let mut value = self.nan_unless_finite(variance);
        if epsilon_outside {
            value = self.apply(Function::Sqrt, &[value]);
        }
        value = self.apply(Function::Add, &[value, epsilon]);
        self.apply(if epsilon_outside { Function::Recip } else { Function::Rsqrt }, &[value])
    }

    /// An overflow must give NaN, and not the plausible 0 that 1/∞ is.
    fn nan_unless_finite(&mut self, value: Id) -> Id {
        let zero_or_nan = self.apply(Function::Sub, &[value, value]);
        self.apply(Function::Add, &[value, zero_or_nan])
    }

    /// A mean and a variance of one value come from one reduction.
    fn reduced_values(&self) -> usize {
        let counts = |(_, node): &(Id, &Node)| match **node {
            Node::Reduce(Statistic::Offset, _) => false,
            Node::Reduce(Statistic::Variance, value) => {
                !self.nodes().any(|(_, other)| *other == Node::Reduce(Statistic::Pivot, value))
            }
            ref node => matches!(node, Node::Reduce(..)),
        };
        self.nodes().filter(counts).count()
    }
}
