//! The values that belong to a whole set, as the team that owns the set works them out.

use super::function::apply;
use super::packed::Packed;
use super::{Moments, Owner, Sums};
use crate::graph::{Id, Node, Reducer, Reduction, Statistic};
use crate::ptx::{F32, Index, Pointer, Pred};
use crate::schedule::Slot;
use crate::{DType, Operand};

pub(crate) struct SetValues<'k> {
    owner: Owner<'k>,
    /// The block's place among those that share the set. Only the first stores its outputs.
    piece: Index<'k>,
    /// For each node, once it is known.
    values: Vec<Option<F32<'k>>>,
}

impl<'k> SetValues<'k> {
    /// Reads the set's inputs, which then arrive during the first pass.
    pub fn start(owner: Owner<'k>, piece: Index<'k>) -> Self {
        let cx = owner.team.cx;
        let mut sets = Self { owner, piece, values: vec![None; cx.graph.nodes().len()] };
        let mut given = None;
        for id in cx.variant.shared() {
            sets.values[id.number()] = match cx.graph[id] {
                Node::Input(input) | Node::Field(input, _) => Some(sets.load(input, cx.graph[id].field())),
                Node::Given(statistic, input) => {
                    Some(given.get_or_insert_with(|| Moments::load(owner.pointer(input), owner.live())).get(statistic))
                }
                _ => None,
            };
        }
        sets
    }

    fn stores(&self) -> Pred<'k> {
        self.owner.leads() & self.piece.is_zero()
    }

    /// An input that an output may replace is read only by the thread that writes that.
    fn load(&self, input: Operand, field: usize) -> F32<'k> {
        let (cx, dtype) = (self.owner.team.cx, self.owner.team.cx.dtype(input));
        let live = if cx.spec.reaches_elements(input) { self.owner.live() } else { self.stores() };
        Packed { dtype, len: 1, words: self.field(input, field).load(dtype.bytes() as u64, live) }.floats()[0]
    }

    fn field(&self, tensor: Operand, field: usize) -> Pointer<'k> {
        self.owner.pointer(tensor) + (field * self.owner.team.cx.dtype(tensor).bytes()) as u64
    }

    /// Takes in a whole set's settled `sums`.
    pub fn learn(&mut self, reduction: &Reduction, sums: Sums<'k>) {
        let cx = self.owner.team.cx;
        cx.k.section("statistics");
        for (position, &id) in reduction.statistics.iter().enumerate() {
            self.values[id.number()] = Some(match (sums.reducer, &cx.graph[id]) {
                (Reducer::Largest | Reducer::Sums(_), _) => sums.totals()[position],
                (_, Node::Reduce(Statistic::Pivot, _)) => sums.pivot.frozen(),
                (_, Node::Reduce(Statistic::Offset, _)) => sums.offset(),
                _ => (-sums.offset()).mul_add(sums.sum, sums.squares) * sums.count.at_least(1.0).recip(),
            });
        }
        for &(output, id) in cx.graph.results() {
            if cx.dtype(output) == DType::F64 && reduction.statistics.contains(&id) {
                Moments::of(sums, cx.set_len().to_f64()).store(self.owner.pointer(output), self.stores());
            }
        }
    }

    /// A value of the set or of the call, whose reductions have been learned.
    pub fn get(&mut self, wanted: Id) -> F32<'k> {
        let cx = self.owner.team.cx;
        for id in cx.graph.reach([wanted], |id| self.values[id.number()].is_some()) {
            let arguments =
                || cx.graph[id].arguments().iter().filter_map(|id| self.values[id.number()]).collect::<Vec<_>>();
            let value = self.values[id.number()].unwrap_or_else(|| match cx.graph[id] {
                Node::Constant(bits) => cx.k.number(f32::from_bits(bits)),
                Node::Epsilon => cx.float(Slot::Epsilon),
                Node::Alpha => cx.float(Slot::Alpha),
                Node::SetLen => cx.set_len().to_f32(),
                Node::Scalar(input) => cx.float(Slot::Scalar(input)),
                Node::Apply(function, _) => apply(function, &arguments()).unfolded(),
                Node::Round(dtype, _) => Packed::round(dtype, &arguments()).floats()[0].unfolded(),
                ref node => unreachable!("{node:?} is needed before it is known"),
            });
            self.values[id.number()] = Some(value);
        }
        self.values[wanted.number()].expect("it was just worked out")
    }

    /// Writes the outputs that have one value for each set.
    pub fn store(&mut self) {
        let cx = self.owner.team.cx;
        for output in cx.spec.stored_by_set() {
            for (field, id) in cx.graph.values_of(output).enumerate() {
                let value = Packed::round(cx.dtype(output), &[self.get(id)]);
                self.field(output, field).store(value.bytes(), &value.words, self.stores());
            }
        }
    }
}
