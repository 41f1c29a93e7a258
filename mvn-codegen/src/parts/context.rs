//! A kernel's parameters, and the offsets that its geometry gives.

use super::window::Window;
use crate::geometry::{merged, volume};
use crate::graph::{Graph, Phases};
use crate::ptx::{Builder, F32, Index, Op, Pointer, Pred, Special};
use crate::schedule::{Cut, Frame, MAX_BLOCKS, MAX_PIECES, Slot};
use crate::{DType, Dim, Extent, MAX_SPAN, Operand, PerOperand, Schedule, Spec, Variant};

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
    /// The shared memory of the tensors that are staged.
    pub windows: PerOperand<Option<Pointer<'k>>>,
    slots: Vec<Slot>,
    tensors: PerOperand<Option<Pointer<'k>>>,
    len: Option<Index<'k>>,
}

impl<'k> Context<'k> {
    pub fn new(k: &'k Builder, variant: &'k Variant) -> Self {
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
            len: position(Slot::Len).map(|param| k.index_param(param, schedule.len.max)),
            thread: k.special_index(Special::Thread, u64::from(schedule.threads()) - 1),
            block: k.special_index(Special::BlockX, MAX_BLOCKS - 1),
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
        match self.len {
            Some(len) if extent.times_len => (len * extent.factor).known_at_most(MAX_SPAN * DType::F64.bytes() as u64),
            _ => self.k.index(extent.factor),
        }
    }

    /// Elements in a set.
    pub fn set_len(&self) -> Index<'k> {
        self.extent(volume(&self.variant.geometry.reduced))
    }

    /// The blocks along x that share a unit.
    pub fn strips(&self) -> Index<'k> {
        self.parts(self.frame.grid.groups)
    }

    pub fn chunks(&self) -> Index<'k> {
        self.parts(self.frame.grid.length)
    }

    fn parts(&self, cut: Cut) -> Index<'k> {
        self.extent(cut.all).div_ceil(cut.each)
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

    /// The offset in `tensor` of position `index` of `dims`, where an element counts as `unit`.
    pub fn offset(&self, tensor: Operand, dims: &[Dim], index: Index<'k>, unit: Extent) -> Index<'k> {
        let add = |offset, (dim, at): (Dim, Index<'k>)| at * self.extent(dim.strides[tensor].times(unit)) + offset;
        self.coordinates(tensor, dims, index).into_iter().fold(self.k.index(0), add)
    }

    /// Splits position `index` of `dims` over the dimensions that `tensor` tells apart, innermost first.
    pub fn coordinates(&self, tensor: Operand, dims: &[Dim], index: Index<'k>) -> Vec<(Dim, Index<'k>)> {
        let mut rest = index;
        let split = |(depth, dim): (usize, Dim)| {
            let size = self.extent(dim.size);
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
