//! The cheapest way in which each tensor's share of a vector can be reached.

use super::{Frame, Sink, VECTOR_BYTES, Variant};
use crate::geometry::{is_contiguous, merged};
use crate::{Dim, Extent, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Adjacent and aligned.
    Vector,
    /// Adjacent, at any alignment: the aligned vectors round it are read, and shifted.
    Shifted,
    /// One value for the whole vector.
    Splat,
    /// A value lasts for this many elements, so a vector meets at most two.
    Straddle(u64),
    /// Through a window in shared memory, which holds the block's sets as they lie.
    Staged,
    /// Element by element.
    Gather,
}

impl Variant {
    /// The tensor whose alignment a peeled set follows.
    pub(crate) fn anchor(&self) -> Role {
        if self.sink == Sink::Normalize { self.spec.anchor() } else { Role::X }
    }

    /// The size of a block's sets of `role`.
    pub(crate) fn window_bytes(&self, role: Role, frame: &Frame) -> u64 {
        let elements = frame.grid.units.each * frame.grid.length.all.factor;
        self.spec.dtypes[role].map_or(0, |dtype| elements * dtype.bytes() as u64)
    }

    /// Whether a block's sets of `role` make whole vectors together.
    fn fills_window(&self, role: Role, frame: &Frame) -> bool {
        is_contiguous(&[&frame.units[..], &frame.lanes].concat(), role)
            && self.window_bytes(role, frame).is_multiple_of(VECTOR_BYTES)
    }

    /// `None` unless the kernel touches `role` element by element.
    pub(crate) fn access(&self, role: Role, frame: &Frame) -> Option<Access> {
        let saved = self.spec.is_backward() && matches!(role, Role::GivenMean | Role::GivenRstd);
        ((role.is_elementwise() || saved) && self.touches(role) && self.sink != Sink::Totals)
            .then(|| Access::of(role, self, frame))
    }
}

impl Access {
    pub fn of(role: Role, variant: &Variant, frame: &Frame) -> Self {
        let (schedule, anchor) = (&variant.schedule, variant.anchor());
        let width = u64::from(schedule.width);
        let on_grid = |extent| schedule.len.divides(width, extent);
        if schedule.staged && variant.fills_window(role, frame) {
            return Self::Staged;
        }
        let lanes = merged(&frame.lanes, &[role]);
        let Some((inner, outer)) = lanes.split_last().filter(|_| width > 1) else { return Self::Gather };
        let within_inner = outer.is_empty() || (!schedule.is_peeled() && on_grid(inner.size));
        let others = || outer.iter().chain(&frame.units).chain(&frame.pixels);
        let in_step = |dim: &Dim| {
            dim.strides[role] == dim.strides[anchor] || (on_grid(dim.strides[role]) && on_grid(dim.strides[anchor]))
        };
        match (inner.strides[role], inner.size.constant()) {
            (Extent::ZERO, _) if within_inner => Self::Splat,
            (Extent::ZERO, Some(size)) if size >= width => Self::Straddle(size),
            (Extent::ONE, _) if within_inner && !schedule.is_peeled() => {
                if schedule.aligned && others().all(|dim| on_grid(dim.strides[role])) {
                    Self::Vector
                } else {
                    Self::Gather
                }
            }
            (Extent::ONE, _) if within_inner => match role {
                _ if role == anchor || (schedule.aligned && others().all(in_step)) => Self::Vector,
                // In place, a shifted read would touch the neighbours' sums while they are written.
                Role::Residual if variant.access(Role::Sum, frame) == Some(Self::Gather) => Self::Gather,
                _ if role.is_output() => Self::Gather,
                _ => Self::Shifted,
            },
            _ => Self::Gather,
        }
    }
}
