//! A graph's values at the elements of one tile.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::ops::Range;

use super::function::{apply, larger_magnitude};
use super::packed::Packed;
use super::tile::{Fetched, Loaded};
use super::{Chunk, Tile, tree};
use crate::formula::Function;
use crate::graph::{Id, Node, Pass, Scope, Usage};
use crate::ptx::{F32, Pred};
use crate::{DType, Operand, Operands};

/// What a thread knows before it takes a chunk.
#[derive(Clone, Default)]
pub(crate) struct Known<'k> {
    /// The fields of the inputs that were read ahead of need.
    inputs: Vec<(Operand, Vec<Fetched<'k>>)>,
    /// Values of the call, and of the set of each run of a vector.
    shared: Vec<(Id, Vec<F32<'k>>)>,
    /// What an earlier pass over the same tile has worked out, for each node.
    table: Vec<Vec<Value<'k>>>,
}

impl<'k> Known<'k> {
    /// Also reads those of `inputs` that it lacks.
    pub fn with_inputs(mut self, tile: &Tile<'k>, inputs: Operands) -> Self {
        let lacking = inputs - self.inputs.iter().map(|input| input.0).collect::<Operands>();
        let fields = |input| (0..tile.cx.spec.tensor(input).fields).map(move |field| tile.fetch(input, field.into()));
        // A transposed input is waited for, so the others are asked for first.
        let waited_for = lacking.such_that(|input| tile.cx.windows[input].is_some() && !tile.cx.schedule.is_staged());
        self.inputs.extend((lacking - waited_for).chain(waited_for).map(|input| (input, fields(input).collect())));
        self
    }

    pub fn with_shared_of(self, later: &Self) -> Self {
        Self { shared: later.shared.clone(), ..self }
    }

    /// What also holds for a tile with other spots.
    pub fn only_shared(&self) -> Self {
        Self::default().with_shared_of(self)
    }

    pub fn keep(&mut self, values: Values<'k>) {
        self.table = values.table;
    }

    pub fn has(&self, id: Id) -> bool {
        self.shared.iter().any(|known| known.0 == id)
    }

    pub fn learn(&mut self, id: Id, runs: Vec<F32<'k>>) {
        self.shared.push((id, runs));
    }
}

/// One node at one spot. It is unpacked only if something computes with it.
#[derive(Clone)]
struct Value<'k> {
    loaded: Option<Loaded<'k>>,
    floats: OnceCell<Vec<F32<'k>>>,
}

impl<'k> From<Loaded<'k>> for Value<'k> {
    fn from(loaded: Loaded<'k>) -> Self {
        Self { loaded: Some(loaded), floats: OnceCell::new() }
    }
}

impl<'k> From<Vec<F32<'k>>> for Value<'k> {
    fn from(floats: Vec<F32<'k>>) -> Self {
        Self { loaded: None, floats: floats.into() }
    }
}

pub(crate) struct Values<'k> {
    pub tile: Tile<'k>,
    known: Known<'k>,
    /// For each node, at each spot. A node that has not been worked out has no spots.
    table: Vec<Vec<Value<'k>>>,
}

impl<'k> Values<'k> {
    /// Only what is `known`, and what the `chunk` holds.
    pub fn of(tile: &Tile<'k>, chunk: &Chunk<'k>, known: &Known<'k>) -> Self {
        let (mut known, mut table) = (known.clone(), Vec::new());
        std::mem::swap(&mut known.table, &mut table);
        let is_first = table.is_empty();
        table.resize(tile.cx.graph.nodes().len(), Vec::new());
        for (id, spots) in tile.cx.phases.held.iter().zip(&chunk.held).filter(|_| is_first) {
            table[id.number()] = spots.iter().map(|packed| Loaded::Each(packed.clone()).into()).collect();
        }
        for (id, runs) in &known.shared {
            let spread =
                |width: usize| (0..width).map(|element| runs[element * runs.len() / width]).collect::<Vec<_>>();
            table[id.number()] = tile.spots.iter().map(|spot| spread(spot.width as usize).into()).collect();
        }
        Self { tile: tile.clone(), known, table }
    }

    /// Reads all the inputs of a pass, so that their latencies overlap, and then works its values out.
    pub fn after(mut self, pass: &Pass) -> Self {
        let (cx, spots) = (self.tile.cx, self.tile.spots.len());
        let new = pass.nodes.iter().copied().filter(|id| self.table[id.number()].is_empty());
        let input = |id: Id| cx.graph[id].input();
        let (read, computed): (Vec<_>, Vec<_>) = new.partition(|&id| input(id).is_some());
        self.known = self.known.with_inputs(&self.tile, read.iter().filter_map(|&id| input(id)).collect());
        for id in read {
            let fetched = self.known.inputs.iter().filter(|known| Some(known.0) == input(id));
            let arrived = fetched.flat_map(|known| known.1[cx.graph[id].field()].clone().arrived());
            self.table[id.number()] = arrived.map(Value::from).collect();
        }
        // A few spots at a time, which keeps few values live.
        for first in (0..spots).step_by(cx.bundle()) {
            for &id in &computed {
                let values = self.compute(id, first..first + cx.bundle());
                self.table[id.number()].extend(values);
            }
        }
        self
    }

    pub fn floats(&self, id: Id, spot: usize) -> &[F32<'k>] {
        let Value { loaded, floats } = &self.table[id.number()][spot];
        floats.get_or_init(|| loaded.iter().flat_map(Loaded::floats).collect())
    }

    /// In the node's own type.
    pub fn packed(&self, id: Id, spot: usize) -> Packed<'k> {
        match &self.table[id.number()][spot].loaded {
            Some(loaded) => loaded.packed(),
            None => Packed::round(self.tile.cx.graph.dtype(id), self.floats(id, spot)),
        }
    }

    /// With zeros where the spot does not count.
    pub fn masked(&self, id: Id, spot: usize) -> Vec<F32<'k>> {
        let counted = self.mask(id, self.tile.spots[spot].counted);
        self.floats(id, spot).iter().map(|&value| counted.select(value, 0.0)).collect()
    }

    /// `sum` plus a node's values at some `elements` of a spot, if they `count`.
    pub fn add_to(&self, sum: F32<'k>, id: Id, spot: usize, elements: Range<usize>, count: Pred<'k>) -> F32<'k> {
        let cx = self.tile.cx;
        let total = match &cx.graph[id] {
            Node::Apply(Function::Mul, factors) if cx.graph.is_only_summed(id) && !cx.phases.held.contains(&id) => {
                let [a, b] = [0, 1].map(|factor| self.floats(factors[factor], spot));
                elements.fold(sum, |sum, element| a[element].mul_add(b[element], sum))
            }
            _ => self.floats(id, spot)[elements].iter().fold(sum, |sum, &value| sum + value),
        };
        self.mask(id, count).select(total, sum)
    }

    /// Streams read as 0 where they are masked, so that their sums and products need no mask of their own.
    fn mask(&self, id: Id, counted: Pred<'k>) -> Pred<'k> {
        let cx = self.tile.cx;
        let keeps_zero = |&id: &Id| match cx.graph[id] {
            Node::Input(operand) => cx.spec.tensor(operand).usage == Usage::Stream,
            Node::Round(..) | Node::Apply(Function::Add | Function::Sub | Function::Mul | Function::MulAdd, _) => true,
            _ => false,
        };
        if cx.graph.reach([id], |_| false).iter().all(keeps_zero) { cx.k.constant(true) } else { counted }
    }

    /// Writes the outputs. ptxas moves no load above a store that might alias it, so this comes last.
    pub fn store(&self) {
        let (cx, spots) = (self.tile.cx, 0..self.tile.spots.len());
        cx.k.section("store");
        let stored = cx.spec.stored_by_element();
        for &(output, id) in cx.graph.results().iter().filter(|result| stored.has(result.0)) {
            // `as f32` leaves no node behind, so the value may still have a narrower type.
            let at = |spot| match cx.dtype(output) {
                DType::F32 => Packed::round(DType::F32, self.floats(id, spot)),
                _ => self.packed(id, spot),
            };
            let values: Vec<_> = spots.clone().map(at).collect();
            match cx.spec.tensor(output).scope {
                Scope::Block(Reverse(len)) => self.tile.store_blocks(output, len, &values),
                _ => self.tile.store(output, &values),
            }
        }
    }

    /// A node's values at the spots of one bundle.
    fn compute(&self, id: Id, bundle: Range<usize>) -> Vec<Value<'k>> {
        let at = |spot: usize| match self.tile.cx.graph[id] {
            Node::Apply(function, ref arguments) => {
                let columns: Vec<_> = arguments.iter().map(|&argument| self.floats(argument, spot)).collect();
                let of = |element| {
                    apply(function, &columns.iter().map(|column| column[element]).collect::<Vec<_>>()).unfolded()
                };
                // A block's value is the same for a whole vector.
                match self.tile.cx.graph.scope(id) {
                    Scope::Element => (0..columns[0].len()).map(of).collect::<Vec<_>>().into(),
                    _ => vec![of(0); columns[0].len()].into(),
                }
            }
            Node::Round(dtype, value) => Loaded::Each(Packed::round(dtype, self.floats(value, spot))).into(),
            Node::Rotate(distance, value) => self.rotated(value, distance, spot).into(),
            Node::BlockMax(len, value) => self.block_max(value, len, spot).into(),
            ref node => unreachable!("{node:?} is read or shared, and not computed for each element"),
        };
        let mut values: Vec<Value> = Vec::new();
        for spot in bundle.clone() {
            let twin = match self.tile.cx.graph[id] {
                Node::BlockMax(len, _) => spot - spot % self.spots_in_block(len),
                _ => spot,
            };
            values.push(if twin < spot { values[twin - bundle.start].clone() } else { at(spot) });
        }
        values
    }

    /// An element's partner is in its own vector, or at the same place in another spot of its bundle.
    fn rotated(&self, id: Id, distance: u64, spot: usize) -> Vec<F32<'k>> {
        let turned = |partner: F32<'k>, is_first_half: bool| if is_first_half { -partner } else { partner };
        match self.tile.cx.partners.iter().position(|&apart| apart == distance) {
            Some(bit) => self.floats(id, spot ^ 1 << bit).iter().map(|&it| turned(it, spot >> bit & 1 == 0)).collect(),
            None => {
                let (own, distance) = (self.floats(id, spot), distance as usize);
                (0..own.len()).map(|element| turned(own[element ^ distance], element & distance == 0)).collect()
            }
        }
    }

    /// A block lies in a few spots of a bundle from `first` on, and in a few neighbouring lanes.
    fn block_max(&self, id: Id, len: u64, first: usize) -> Vec<F32<'k>> {
        let spots = first..first + self.spots_in_block(len);
        let own: Vec<_> = spots.flat_map(|spot| self.floats(id, spot)).map(|value| value.abs()).collect();
        let across = |largest: F32<'k>, bit: u32| larger_magnitude(largest, largest.of_other_lane(1 << bit));
        let largest = (0..(len / own.len() as u64).ilog2()).fold(tree(&own, &larger_magnitude), across);
        vec![largest; self.tile.spots[first].width as usize]
    }

    fn spots_in_block(&self, len: u64) -> usize {
        1 << self.tile.cx.partners.iter().filter(|&&distance| distance < len).count()
    }
}
