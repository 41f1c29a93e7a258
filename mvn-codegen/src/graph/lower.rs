//! From a formula's terms to nodes, for one step of the operation.

use super::{Graph, Id, Node, Scope, Statistic, Tensor, Usage};
use crate::formula::{Aggregate, Function, Normalization, Term, TermId};
use crate::{DType, Operand, Operands, PerOperand, Role};

/// Each distance doubles the vectors that a thread must hold at once.
const MAX_DISTANCES: usize = 3;

/// The values of which a formula takes statistics.
const MAX_REDUCED: usize = 8;

/// Where the statistics of sets come from, and where they go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Statistics {
    Measured,
    /// The forward step measures them and leaves them in [`Operand::SAVED`], and the backward step reads them there.
    Saved,
    /// They are measured for [`Role::Moments`].
    Written,
    /// From [`Role::GivenMoments`].
    GivenMoments,
    /// From [`Role::GivenMean`] and [`Role::GivenVariance`].
    GivenVariance,
    /// From [`Role::GivenMean`] and [`Role::GivenRstd`].
    GivenRstd,
}

/// What a call makes of a formula's operands.
pub(crate) struct Binding {
    pub statistics: Statistics,
    /// The inputs, and the outputs that the formula does not name itself.
    pub tensors: PerOperand<Option<Tensor>>,
    pub scalars: Operands,
    /// The type of an output that has a value for each element, and is not cast.
    pub dtype: DType,
    /// The formula's outputs that the call has.
    pub stored: Operands,
    /// Going backward, each input or output whose gradient the call has, with that gradient.
    pub gradients: Vec<(Operand, Operand)>,
    /// Going backward, the inputs and outputs that the call has only if they are worth reading.
    pub optional: Operands,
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
    normalizers: Vec<Option<Normalizer>>,
    /// The values of each set from which all others follow without a reduction.
    saved: Vec<Id>,
}

pub(crate) fn lower(terms: &[Term], binding: &Binding) -> Result<Graph, Objection> {
    let graph = Graph { tensors: binding.tensors, scalars: binding.scalars, ..Graph::default() };
    let normalizers = vec![None; terms.len()];
    let mut lowering = Lowering { terms, binding, graph, values: Vec::new(), normalizers, saved: Vec::new() };
    for term in 0..terms.len() {
        let value = lowering.term(term);
        lowering.values.push(value);
        lowering.check(term).map_err(|message| Objection { term, message })?;
    }
    lowering.saved.retain(|_| binding.statistics == Statistics::Saved);
    let mut graph = match binding.gradients.is_empty() {
        true => lowering.graph.leaving(Operand::SAVED, &lowering.saved),
        false => lowering.backward()?,
    };
    graph.results.sort_by_key(|&(output, _)| output);
    Ok(graph.simplified())
}

impl Lowering<'_> {
    fn backward(mut self) -> Result<Graph, Objection> {
        self.derive()?;
        let (mut graph, optional) = (self.graph, self.binding.optional);
        // As results for a moment, the outputs follow their nodes through the rewrite.
        let gradients = graph.results.len();
        let outputs = self.terms.iter().zip(&self.values).filter_map(|(term, &value)| match *term {
            Term::Output(output, _) if optional.has(output) => Some((output, value)),
            _ => None,
        });
        graph.results.extend(outputs);
        graph = graph.taking(Operand::SAVED, &self.saved);
        let outputs = graph.results.split_off(gradients);
        let needed: Operands = self.binding.tensors.iter().filter_map(|(operand, it)| it.map(|_| operand)).collect();
        Ok(graph.reading_least(&outputs).without_unread(needed - optional))
    }

    pub(super) fn normalizer(&self, norm: TermId) -> Normalizer {
        self.normalizers[norm].expect("only a norm has a mean and an rstd")
    }

    fn save(&mut self, values: impl IntoIterator<Item = Id>) {
        for value in values {
            self.saved.extend(Some(value).filter(|value| !self.saved.contains(value)));
        }
    }

    fn term(&mut self, term: TermId) -> Id {
        let (graph, values) = (&mut self.graph, &self.values);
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
            Term::MeanOf(norm) => self.normalizer(norm).mean,
            Term::RstdOf(norm) => self.normalizer(norm).rstd,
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
            _ if scope == Scope::Element => self.binding.dtype,
            _ => DType::F32,
        };
        let rounded = graph.round(dtype, value);
        if self.binding.stored.has(operand) {
            graph.tensors[operand] = Some(Tensor::new(dtype, scope, Usage::Stored));
            graph.results.push((operand, rounded));
        }
        rounded
    }

    fn aggregate(&mut self, aggregate: Aggregate, value: Id) -> Id {
        let statistics: &[_] = match aggregate {
            Aggregate::Mean => &[Statistic::Pivot, Statistic::Offset],
            // Its gradient needs the mean.
            Aggregate::Variance => &[Statistic::Variance, Statistic::Pivot, Statistic::Offset],
            Aggregate::MeanSquare => &[Statistic::MeanSquare],
            Aggregate::Largest => &[Statistic::Largest],
        };
        let found: Vec<_> = statistics.iter().map(|&it| self.graph.add(Node::Reduce(it, value))).collect();
        self.save(found.iter().copied());
        match aggregate {
            Aggregate::Mean => self.graph.apply(Function::Add, &found),
            Aggregate::Variance | Aggregate::MeanSquare => self.graph.nan_unless_finite(found[0]),
            Aggregate::Largest => found[0],
        }
    }

    fn norm(&mut self, term: TermId, norm: Normalization) -> Id {
        use Statistics::*;
        let (value, source, graph) = (self.values[norm.value], self.binding.statistics, &mut self.graph);
        let spread = if norm.mean { Statistic::Variance } else { Statistic::MeanSquare };
        let mut find = |statistic, is_wanted: bool| {
            let node = match (source, statistic) {
                (GivenMoments, _) => Node::Given(statistic, Role::GivenMoments.into()),
                (GivenVariance | GivenRstd, Statistic::Pivot) => Node::Input(Role::GivenMean.into()),
                (GivenVariance | GivenRstd, Statistic::Offset) => return None,
                (GivenVariance, _) => Node::Input(Role::GivenVariance.into()),
                _ => Node::Reduce(statistic, value),
            };
            is_wanted.then(|| graph.add(node))
        };
        let (pivot, offset) = (find(Statistic::Pivot, norm.mean), find(Statistic::Offset, norm.mean));
        let variance = find(spread, norm.variance);
        let rstd = match variance {
            None => graph.constant(1.0),
            Some(_) if source == GivenRstd => graph.add(Node::Input(Role::GivenRstd.into())),
            Some(variance) => {
                graph.results.extend((source == Written).then_some((Role::Moments.into(), variance)));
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
        let z = graph.apply(Function::Normalize, &[&[value, rstd], pivot.as_slice(), shift.as_slice()].concat());
        // An ε for each element makes an rstd for each.
        let saved =
            if graph.scope(rstd) <= Scope::Set { [Some(rstd), pivot, shift] } else { [variance, pivot, offset] };
        self.save(saved.into_iter().flatten());
        z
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
    /// The input that vectors are laid over.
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
