//! A block's sets of one tensor, in shared memory.
//!
//! Short sets of odd length have no aligned vectors of their own, but a block's sets together do. So they travel
//! between global and shared memory as vectors, and the threads pick their elements from there.

use super::{Context, Coordinate};
use crate::ptx::{Builder, Index, Op, Pointer, Pred};
use crate::schedule::{Access, Frame, VECTOR_BYTES};
use crate::{Operand, PerOperand, Variant};

pub(crate) struct Window<'k> {
    cx: &'k Context<'k>,
    tensor: Operand,
    shared: Pointer<'k>,
    /// The block's first unit.
    first: Index<'k>,
    /// The thread's unit, counted from the first.
    own: Index<'k>,
}

/// A part of the window that one thread moves.
struct Stretch<'k> {
    offset: Index<'k>,
    bytes: u64,
    /// Whether it is part of the tensor, and whether it is part of the window at least.
    live: Pred<'k>,
    inside: Pred<'k>,
}

impl<'k> Window<'k> {
    /// The shared memory of each staged or transposed tensor. A staged output takes over that of an input of the same size, since each
    /// thread writes just the elements that it read.
    pub fn reserve(k: &'k Builder, variant: &Variant, frame: &Frame) -> PerOperand<Option<Pointer<'k>>> {
        let staged = variant.tiled().such_that(|tensor| variant.access(tensor, frame) == Some(Access::Staged));
        let (mut free, outputs) = (staged - variant.spec.outputs(), staged & variant.spec.outputs());
        let bytes = |tensor| variant.window_bytes(tensor, frame);
        let mut windows: PerOperand<_> = free.map(|input| (input, Some(k.shared(bytes(input))))).collect();
        for output in outputs {
            let input = free.such_that(|input| bytes(input) == bytes(output)).first();
            windows[output] = input.map_or_else(|| Some(k.shared(bytes(output))), |input| windows[input]);
            free = input.map_or(free, |input| free - input);
        }
        for tensor in variant.tiled() {
            if let Some(Access::Transposed(run)) = variant.access(tensor, frame) {
                windows[tensor] = Some(k.shared(variant.transposition(tensor, run).bytes()));
            }
        }
        windows
    }

    /// The window of the block that has `unit`, if `tensor` is staged.
    pub fn of(cx: &'k Context<'k>, tensor: Operand, unit: Coordinate<'k>) -> Option<Self> {
        let (shared, own) =
            (cx.windows[tensor].filter(|_| cx.schedule.is_staged())?, unit.index % cx.frame.grid.units.each);
        Some(Self { cx, tensor, shared, first: unit.index - own, own })
    }

    fn element_bytes(&self) -> u64 {
        self.cx.dtype(self.tensor).bytes() as u64
    }

    fn set_bytes(&self) -> u64 {
        self.cx.set_len().max() * self.element_bytes()
    }

    fn global(&self) -> Pointer<'k> {
        self.cx.element(self.tensor, &[(&self.cx.frame.units, self.first)])
    }

    /// The thread's vectors, and an element of what the last block has left over.
    fn stretches(&self) -> Vec<Stretch<'k>> {
        let (cx, teams) = (self.cx, self.cx.frame.grid.units.each);
        let capacity = teams * self.set_bytes();
        let remaining = (cx.units() - self.first).if_else(self.first.less_than(cx.units()), 0);
        let sets = remaining.if_else(remaining.less_than(teams), teams);
        let bytes = sets.known_at_most(teams) * self.set_bytes();
        let in_vectors = bytes / VECTOR_BYTES * VECTOR_BYTES;
        let vector = |start: u64| {
            let offset = cx.thread * VECTOR_BYTES + start;
            Stretch {
                offset,
                bytes: VECTOR_BYTES,
                live: offset.less_than(in_vectors),
                inside: offset.less_than(capacity),
            }
        };
        let offset = in_vectors + cx.thread * self.element_bytes();
        let live = offset.less_than(bytes);
        let leftover = Stretch { offset, bytes: self.element_bytes(), live, inside: live };
        let stride = cx.k.threads() as usize * VECTOR_BYTES as usize;
        (0..capacity).step_by(stride).map(vector).chain([leftover]).collect()
    }

    fn copy(&self, from: Pointer<'k>, readable: fn(&Stretch<'k>) -> Pred<'k>, to: Pointer<'k>) {
        let stretches = self.stretches();
        let words: Vec<_> =
            stretches.iter().map(|stretch| (from + stretch.offset).load(stretch.bytes, readable(stretch))).collect();
        for (stretch, words) in stretches.iter().zip(words) {
            (to + stretch.offset).store(stretch.bytes, &words, stretch.live);
        }
    }

    /// Reads the window, and gives where the thread's set now starts.
    pub fn fill(&self) -> Pointer<'k> {
        self.copy(self.global(), |stretch| stretch.live, self.shared);
        self.cx.k.emit(Op::Barrier);
        self.shared + self.own * self.set_bytes()
    }

    /// Has `store` put the thread's elements in its set, and then writes the window.
    pub fn drain(&self, store: impl FnOnce(Pointer<'k>)) {
        store(self.shared + self.own * self.set_bytes());
        self.cx.k.emit(Op::Barrier);
        self.copy(self.shared, |stretch| stretch.inside, self.global());
    }

    pub fn prefetch(&self) {
        let vectors = self.stretches().into_iter().filter(|stretch| stretch.bytes == VECTOR_BYTES);
        vectors.for_each(|stretch| (self.global() + stretch.offset).prefetch(stretch.live));
    }
}
