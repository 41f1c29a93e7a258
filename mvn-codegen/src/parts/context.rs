//! A kernel's parameters, and the offsets that its geometry gives.

use super::wave::Wave;
use super::window::Window;
use crate::geometry::{merged, volume};
use crate::graph::{Graph, Phases};
use crate::ptx::{Builder, F32, Index, Op, Pointer, Pred, Special};
use crate::schedule::{Cut, Frame, MAX_BLOCKS, MAX_PIECES, Slot};
use crate::{DType, Dim, Extent, LenRange, MAX_SPAN, Operand, PerOperand, Schedule, Sink, Spec, Symbols, Variant};

/// An index into one of the [`Frame`]'s lists of dimensions, and whether it is in range.
#[derive(Clone, Copy)]
pub(crate) struct Coordinate<'k> {
    pub index: Index<'k>,
    pub live: Pred<'k>,
}

impl<'k> Coordinate<'k> {
    pub fn below(index: Index<'k>, size: Index<'k>) -> Self {
        Self { index, live: index.less_than(size) }
    }

    /// An index that is always in range.
    pub fn at(index: Index<'k>) -> Self {
        Self { index, live: index.k.constant(true) }
    }
}

pub(crate) struct Context<'k> {
    pub k: &'k Builder,
    pub variant: &'k Variant,
    pub spec: &'k Spec,
    pub graph: &'k Graph,
    pub phases: &'k Phases,
    pub schedule: &'k Schedule,
    /// The distances of the rotations whose partners lie in another vector, shortest first.
    pub partners: Vec<u64>,
    pub frame: Frame,
    pub thread: Index<'k>,
    /// The block's place among those that share no set.
    pub block: Index<'k>,
    /// Set in a cooperative launch.
    pub wave: Option<Wave<'k>>,
    /// The shared memory of the tensors that are staged or transposed.
    pub windows: PerOperand<Option<Pointer<'k>>>,
    slots: Vec<Slot>,
    tensors: PerOperand<Option<Pointer<'k>>>,
    /// The symbols of the kept dimensions, and those of the reduced ones.
    size_symbols: [Symbols; 2],
}

impl<'k> Context<'k> {
    pub fn new(k: &'k Builder, variant: &'k Variant, wave: Option<Wave<'k>>) -> Self {
        let (slots, schedule, frame) = (variant.slots(), &variant.schedule, variant.frame());
        let position = |slot| slots.iter().position(|&other| other == slot);
        Self {
            k,
            variant,
            spec: &variant.spec,
            graph: &variant.spec.graph,
            phases: &variant.spec.phases,
            schedule,
            partners: variant.spec.graph.partners(schedule.width.into()),
            windows: Window::reserve(k, variant, &frame),
            frame,
            tensors: PerOperand::from_fn(|tensor| position(Slot::Tensor(tensor)).map(|param| k.pointer_param(param))),
            size_symbols: [&variant.geometry.kept, &variant.geometry.reduced].map(|dims| volume(dims).symbols),
            thread: k.special_index(Special::Thread, u64::from(schedule.threads()) - 1),
            block: wave.map_or_else(|| k.special_index(Special::BlockX, MAX_BLOCKS - 1), |wave| wave.block),
            wave,
            slots,
        }
    }

    fn position(&self, slot: Slot) -> usize {
        self.slots.iter().position(|&other| other == slot).expect("a part asks only for what the signature has")
    }

    pub fn float(&self, slot: Slot) -> F32<'k> {
        self.k.float_param(self.position(slot))
    }

    pub fn number(&self, slot: Slot, max: u64) -> Index<'k> {
        self.k.index_param(self.position(slot), max)
    }

    pub fn pointer(&self, slot: Slot) -> Pointer<'k> {
        self.k.pointer_param(self.position(slot))
    }

    pub fn dtype(&self, tensor: Operand) -> DType {
        self.spec.dtype(tensor)
    }

    /// The element of `tensor` at each position, which is an index into a list of dimensions.
    pub fn element(&self, tensor: Operand, positions: &[(&[Dim], Index<'k>)]) -> Pointer<'k> {
        let start = self.tensors[tensor].expect("a part asks only for what the signature has");
        let size = Extent::fixed(self.dtype(tensor).bytes() as u64);
        positions.iter().fold(start, |pointer, &(dims, index)| pointer + self.offset(tensor, dims, index, size))
    }

    pub fn extent(&self, extent: Extent) -> Index<'k> {
        if let Some(constant) = extent.constant() {
            return self.k.index(constant);
        }
        let values = extent.symbols.iter().map(|it| self.number(Slot::Symbol(it), self.most(Symbols::only(it))));
        let product =
            values.fold(self.k.index(1), |product, value| value * product).known_at_most(self.most(extent.symbols));
        (product * extent.factor).known_at_most(MAX_SPAN * DType::F64.bytes() as u64)
    }

    /// A bound on the product of some symbols.
    fn most(&self, symbols: Symbols) -> u64 {
        let ([of_sets, of_a_set], max) = (self.size_symbols, self.schedule.len.max);
        match symbols {
            _ if max <= LenRange::NARROW && of_a_set.includes(symbols) => max,
            _ if self.has_few_sets() && of_sets.includes(symbols) => LenRange::NARROW,
            _ => MAX_SPAN,
        }
    }

    /// Whether there are at most [`LenRange::NARROW`]. A pass that only sums may have more sets than its call.
    fn has_few_sets(&self) -> bool {
        self.schedule.len.max <= LenRange::NARROW && self.variant.sink != Sink::Subtotals
    }

    /// Elements in a set.
    pub fn set_len(&self) -> Index<'k> {
        self.extent(volume(&self.variant.geometry.reduced))
    }

    /// The blocks along x that share a unit.
    pub fn strips(&self) -> Index<'k> {
        self.parts(self.frame.grid.groups)
    }

    /// The blocks along x of the whole call.
    pub fn blocks(&self) -> Index<'k> {
        (self.units().div_ceil(self.frame.grid.units.each) * self.strips()).known_at_most(MAX_BLOCKS)
    }

    pub fn chunks(&self) -> Index<'k> {
        self.parts(self.frame.grid.length)
    }

    fn parts(&self, cut: Cut) -> Index<'k> {
        self.extent(cut.all).div_ceil(cut.each)
    }

    /// The blocks in a cluster.
    pub fn cluster(&self) -> Index<'k> {
        let most = self.schedule.cluster().into();
        if self.schedule.is_elastic() { self.k.special_index(Special::BlocksY, most) } else { self.k.index(most) }
    }

    /// How many spots make a *bundle*, which has the rotation partners of all its elements.
    pub fn bundle(&self) -> usize {
        1 << self.partners.len()
    }

    /// The most blocks that a launch spreads one set over.
    pub fn max_pieces(&self) -> u64 {
        self.frame.grid.chunks(self.schedule.len.max).min(MAX_PIECES)
    }

    /// The units of the whole call, where blocks hold several.
    pub fn units(&self) -> Index<'k> {
        self.number(Slot::Count, MAX_SPAN) * self.extent(self.frame.grid.units.all)
    }

    /// The offset in `tensor` of position `index` of `dims`, where an element counts as `element_size`.
    pub fn offset(&self, tensor: Operand, dims: &[Dim], index: Index<'k>, element_size: Extent) -> Index<'k> {
        let add =
            |offset, (dim, at): (Dim, Index<'k>)| at * self.extent(dim.strides[tensor].times(element_size)) + offset;
        self.coordinates(tensor, dims, index).into_iter().fold(self.k.index(0), add)
    }

    /// Splits position `index` of `dims` over the dimensions that `tensor` tells apart, innermost first.
    pub fn coordinates(&self, tensor: Operand, dims: &[Dim], index: Index<'k>) -> Vec<(Dim, Index<'k>)> {
        let mut rest = index;
        let split = |(depth, dim): (usize, Dim)| {
            let mut size = self.extent(dim.size);
            if depth > 0 && self.size_symbols[0].meets(dim.size.symbols) && self.has_few_sets() {
                [size, rest] = [size, rest].map(|sets| sets.known_at_most(LenRange::NARROW));
            }
            let at = if depth == 0 { rest } else { rest % size };
            rest = if depth == 0 { rest } else { rest / size };
            (dim, at)
        };
        merged(dims, tensor).into_iter().enumerate().rev().map(split).collect()
    }

    /// Ends the part of the kernel that may overlap the launch before it.
    pub fn await_prior_launch(&self) {
        if self.variant.is_dependent() {
            self.k.emit(Op::AwaitPriorGrid);
            if self.schedule.hints.early_trigger {
                self.k.emit(Op::LaunchDependents);
            }
        }
    }
}
