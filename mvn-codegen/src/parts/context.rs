//! A kernel's parameters, and the offsets that its geometry gives.

use super::window::Window;
use crate::geometry::{merged, volume};
use crate::ptx::{Builder, F32, Index, Op, Pointer, Pred, Special};
use crate::schedule::{Cut, Frame, MAX_BLOCKS, MAX_PIECES, Slot};
use crate::{DType, Dim, Extent, MAX_SPAN, PerRole, Role, Schedule, Spec, Variant};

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
    pub schedule: &'k Schedule,
    pub frame: Frame,
    pub thread: Index<'k>,
    /// The block's place among those that share no set.
    pub block: Index<'k>,
    /// The shared memory of the tensors that are staged.
    pub windows: PerRole<Option<Pointer<'k>>>,
    slots: Vec<Slot>,
    tensors: PerRole<Option<Pointer<'k>>>,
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
            schedule,
            windows: Window::reserve(k, variant, &frame),
            frame,
            tensors: PerRole::from_fn(|role| position(Slot::Tensor(role)).map(|param| k.pointer_param(param))),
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

    pub fn dtype(&self, role: Role) -> DType {
        self.spec.dtypes[role].expect("a part asks only for what the call has")
    }

    /// The element of `role` at each position, which is an index into a list of dimensions.
    pub fn element(&self, role: Role, positions: &[(&[Dim], Index<'k>)]) -> Pointer<'k> {
        let start = self.tensors[role].expect("a part asks only for what the signature has");
        let size = Extent::fixed(self.dtype(role).bytes() as u64);
        positions.iter().fold(start, |pointer, &(dims, index)| pointer + self.offset(role, dims, index, size))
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

    /// Whether sums are taken about a pivot near the mean, and not about 0.
    pub fn moves_pivots(&self) -> bool {
        self.spec.flags.mean && !self.spec.is_backward()
    }

    /// The count in a whole set's [`Sums`](super::Sums), where it need not be added up.
    pub fn known_count(&self) -> Option<F32<'k>> {
        (!self.spec.is_backward()).then(|| self.set_len().to_f32())
    }

    /// The most blocks that a launch spreads one set over.
    pub fn max_pieces(&self) -> u64 {
        self.frame.grid.chunks(self.schedule.len.max).min(MAX_PIECES)
    }

    /// The units of the whole call, where blocks hold several.
    pub fn units(&self) -> Index<'k> {
        self.number(Slot::Count, MAX_SPAN) * self.extent(self.frame.grid.units.all)
    }

    /// The offset in `role` of position `index` of `dims`, where an element counts as `unit`.
    pub fn offset(&self, role: Role, dims: &[Dim], index: Index<'k>, unit: Extent) -> Index<'k> {
        let add = |offset, (dim, at): (Dim, Index<'k>)| at * self.extent(dim.strides[role].times(unit)) + offset;
        self.coordinates(role, dims, index).into_iter().fold(self.k.index(0), add)
    }

    /// Splits position `index` of `dims` over the dimensions that `role` tells apart, innermost first.
    pub fn coordinates(&self, role: Role, dims: &[Dim], index: Index<'k>) -> Vec<(Dim, Index<'k>)> {
        let mut rest = index;
        let split = |(depth, dim): (usize, Dim)| {
            let size = self.extent(dim.size);
            let at = if depth == 0 { rest } else { rest % size };
            rest = if depth == 0 { rest } else { rest / size };
            (dim, at)
        };
        merged(dims, &[role]).into_iter().enumerate().rev().map(split).collect()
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
