//! The cheapest way in which each tensor's share of a vector can be reached.

use super::{Frame, Schedule, Sink, Tiling, Turns, VECTOR_BYTES, Variant, gcd};
use crate::geometry::{is_contiguous, merged, varies};
use crate::graph::Usage;
use crate::{Dim, Extent, Operand, Operands};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Adjacent and aligned.
    Vector,
    /// Adjacent, at any alignment: the aligned vectors round it are read, and shifted.
    Shifted,
    /// One value for the whole vector.
    Splat,
    /// A value lasts for this many elements, so a vector meets at most two.
    Straddle(Extent),
    /// Through a window in shared memory, which holds the block's sets as they lie.
    Staged,
    /// Through shared memory, since its adjacent elements are of adjacent pixels. This many of those go together.
    Transposed(u64),
    /// Element by element.
    Gather,
}

/// How a transposed chunk lies in shared memory: pixel after pixel, with a gap after each run of them.
#[derive(Clone, Copy)]
pub(crate) struct Transposition {
    pub pixels: u64,
    pub tracks: u64,
    pub run: u64,
    /// These are in bytes: of an element, of a pixel, and of the gap, which puts the runs of a track on different banks.
    pub size: u64,
    pub pitch: u64,
    pub gap: u64,
}

impl Transposition {
    pub fn bytes(self) -> u64 {
        self.pixels * self.pitch + self.pixels / self.run * self.gap
    }
}

impl Variant {
    pub(crate) fn transposition(&self, tensor: Operand, run: u64) -> Transposition {
        let Schedule { tiling, width, vectors, .. } = self.schedule;
        let Tiling::Interleaved { columns, rows, .. } = tiling else { unreachable!("rows are not transposed") };
        let (tracks, size) = (u64::from(columns * width), self.spec.dtype(tensor).bytes() as u64);
        let gap = (u64::from(width) * size).clamp(4, VECTOR_BYTES);
        Transposition { pixels: (rows * vectors).into(), tracks, run, size, pitch: tracks * size, gap }
    }

    /// The longest run of adjacent and aligned pixels, if `tensor` is a large one that lies across the guide.
    fn transposed_run(&self, tensor: Operand, frame: &Frame) -> Option<u64> {
        let (Schedule { tiling, vectors, aligned, len, .. }, described) = (self.schedule, self.spec.tensor(tensor));
        let Tiling::Interleaved { rows, fold: 1, .. } = tiling else { return None };
        let pixels = merged(&frame.pixels, tensor);
        let (inner, outer) = pixels.split_last().filter(|(inner, _)| inner.strides[tensor] == Extent::ONE)?;
        self.geometry
            .guide
            .filter(|&guide| guide != tensor && matches!(described.usage, Usage::Stream | Usage::Stored))?;
        let others = outer.iter().chain(&frame.units).chain(&frame.tracks).filter(|dim| dim.size != Extent::ONE);
        let extents = others.map(|dim| dim.strides[tensor]).chain([inner.size, Extent::fixed((rows * vectors).into())]);
        let widest = if aligned { (VECTOR_BYTES / described.dtype.bytes() as u64).min(8) } else { 1 };
        Some(extents.fold(widest, |run, extent| gcd(run, extent.at(len.multiple))))
    }

    /// The tensor whose alignment a peeled set follows.
    pub(crate) fn anchor(&self) -> Operand {
        if self.sink == Sink::Outputs { self.spec.anchor() } else { self.spec.lead() }
    }

    /// Whether its reductions take vectors of their own, which lie at fixed places in a set and are shifted out of
    /// aligned ones. Those of a peeled set would make the order of a batch-invariant sum depend on the address.
    pub(crate) fn measures_shifted(&self) -> bool {
        self.spec.batch_invariant && self.schedule.is_peeled() && !self.measured.is_empty()
    }

    /// The elements that a peeled set leaves at each end besides those before a boundary, so that shifted reads stay in it.
    pub(crate) fn margin(&self, frame: &Frame) -> u64 {
        let is_shifted = |tensor| self.access(tensor, frame) == Some(Access::Shifted);
        if self.measures_shifted() || self.tiled().any(is_shifted) { self.schedule.width.into() } else { 0 }
    }

    /// The most elements of a set that lie outside its vectors.
    pub(crate) fn most_edges(&self, frame: &Frame) -> u64 {
        // A launch that only merges partials has no tensor to align to.
        let is_peeled = self.schedule.is_peeled() && !self.tiled().is_empty();
        if is_peeled { 2 * (self.margin(frame) + u64::from(self.schedule.width) - 1) } else { 0 }
    }

    /// Whether an input has the same values for a thread in every chunk.
    pub(crate) fn is_invariant(&self, input: Operand, frame: &Frame) -> bool {
        let along = if frame.pixels.is_empty() { &frame.tracks } else { &frame.pixels };
        self.spec.tensor(input).usage == Usage::Weight && !varies(along, input)
    }

    /// What is worth reading before the streams: the weights that serve every chunk and, if registers allow, all else.
    pub(crate) fn early_inputs(&self, frame: &Frame, has_one_chunk: bool) -> Operands {
        let has_registers = (self.schedule.hints.early_inputs || self.schedule.is_staged()) && has_one_chunk;
        let streamed = self.spec.phases.load.inputs & self.spec.used_as(Usage::Stream);
        // A turn reads its weights once for all its passes.
        let takes_turns = Turns::of(self, frame).is_some();
        let is_early = |input| match self.spec.is_backward() {
            true => has_registers || (takes_turns && self.spec.tensor(input).usage == Usage::Weight),
            false => has_registers || self.is_invariant(input, frame),
        };
        // A transposed input is waited for, so reading it early would only hold the streams up.
        let is_transposed = |input| self.transposed_run(input, frame).is_some();
        (self.inputs() - streamed).such_that(|input| is_early(input) && !is_transposed(input))
    }

    /// The size of a block's sets of `tensor`.
    pub(crate) fn window_bytes(&self, tensor: Operand, frame: &Frame) -> u64 {
        frame.grid.units.each * frame.grid.length.all.factor * self.spec.dtype(tensor).bytes() as u64
    }

    /// Whether a block's sets of `tensor` make whole vectors together.
    fn fills_window(&self, tensor: Operand, frame: &Frame) -> bool {
        is_contiguous(frame.units.iter().chain(&frame.tracks), tensor)
            && self.window_bytes(tensor, frame).is_multiple_of(VECTOR_BYTES)
    }

    /// `None` unless the kernel touches `tensor` element by element.
    pub(crate) fn access(&self, tensor: Operand, frame: &Frame) -> Option<Access> {
        self.tiled().has(tensor).then(|| Access::of(tensor, self, frame))
    }

    /// Whether an output that goes by single elements may be written over `input`.
    fn may_scatter_over(&self, input: Operand, frame: &Frame) -> bool {
        let dims = || frame.units.iter().chain(&frame.tracks);
        let lies_alike = |output| dims().all(|dim| dim.strides[output] == dim.strides[input]);
        let mut replacing =
            self.spec.outputs().filter(|&output| self.spec.may_replace(output, input) && lies_alike(output));
        replacing.any(|output| self.access(output, frame) == Some(Access::Gather))
    }
}

impl Access {
    pub fn needs_alignment(self) -> bool {
        matches!(self, Self::Vector | Self::Staged | Self::Transposed(2..))
    }

    pub fn of(tensor: Operand, variant: &Variant, frame: &Frame) -> Self {
        let (schedule, anchor) = (&variant.schedule, variant.anchor());
        let width = u64::from(schedule.width);
        let on_grid = |extent| schedule.len.divides(width, extent);
        if schedule.is_staged() && variant.fills_window(tensor, frame) {
            return Self::Staged;
        }
        if let Some(run) = variant.transposed_run(tensor, frame) {
            return Self::Transposed(run);
        }
        let tracks = merged(&frame.tracks, tensor);
        let Some((inner, outer)) = tracks.split_last().filter(|_| width > 1) else { return Self::Gather };
        let within_inner = outer.is_empty() || (!schedule.is_peeled() && on_grid(inner.size));
        let others = || outer.iter().chain(&frame.units).chain(&frame.pixels);
        let in_step = |dim: &Dim| {
            dim.strides[tensor] == dim.strides[anchor] || (on_grid(dim.strides[tensor]) && on_grid(dim.strides[anchor]))
        };
        match inner.strides[tensor] {
            Extent::ZERO if within_inner => Self::Splat,
            Extent::ZERO if inner.size.at(schedule.len.min.max(1)) >= width => Self::Straddle(inner.size),
            Extent::ONE if within_inner && !schedule.is_peeled() => {
                if schedule.aligned && others().all(|dim| on_grid(dim.strides[tensor])) {
                    Self::Vector
                } else {
                    Self::Gather
                }
            }
            Extent::ONE if within_inner => match tensor {
                _ if tensor == anchor || (schedule.aligned && others().all(in_step)) => Self::Vector,
                _ if variant.spec.outputs().has(tensor) => Self::Gather,
                // A shifted read would touch the neighbours' results while they are written.
                _ if variant.may_scatter_over(tensor, frame) => Self::Gather,
                _ => Self::Shifted,
            },
            _ => Self::Gather,
        }
    }
}
