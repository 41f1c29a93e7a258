//! A block's sets of one tensor, in shared memory.
//!
//! Short sets of odd length have no aligned vectors of their own, but a block's sets together do. So they travel
//! between global and shared memory as vectors, and the threads pick their elements from there.

use super::{Context, Coordinate};
use crate::ptx::{Builder, Index, Op, Pointer, Pred};
use crate::schedule::{Access, Frame, VECTOR_BYTES};
use crate::{PerRole, Role, Variant};

pub(crate) struct Window<'k> {
    cx: &'k Context<'k>,
    role: Role,
    shared: Pointer<'k>,
    /// The block's first unit.
    first: Index<'k>,
    /// The thread's unit, counted from the first.
    own: Index<'k>,
}

/// A stretch of the window that one thread moves.
struct Piece<'k> {
    offset: Index<'k>,
    bytes: u64,
    /// Whether it is part of the tensor, and whether it is part of the window at least.
    live: Pred<'k>,
    inside: Pred<'k>,
}

impl<'k> Window<'k> {
    /// The shared memory of each staged tensor. An output takes over its input's if that has the same size, since each
    /// thread writes just the elements that it read.
    pub fn reserve(k: &'k Builder, variant: &Variant, frame: &Frame) -> PerRole<Option<Pointer<'k>>> {
        let bytes =
            |role| (variant.access(role, frame) == Some(Access::Staged)).then(|| variant.window_bytes(role, frame));
        let mut windows = PerRole::<Option<Pointer>>::default();
        for &role in Role::ALL {
            let input =
                Role::ALL.iter().find(|input| input.in_place_output() == Some(role) && bytes(**input) == bytes(role));
            windows[role] = input.map_or_else(|| bytes(role).map(|bytes| k.shared(bytes)), |&input| windows[input]);
        }
        windows
    }

    /// The window of the block that has `unit`, if `role` is staged.
    pub fn of(cx: &'k Context<'k>, role: Role, unit: Coordinate<'k>) -> Option<Self> {
        let (shared, own) = (cx.windows[role]?, unit.index % cx.frame.grid.units.1);
        Some(Self { cx, role, shared, first: unit.index - own, own })
    }

    fn element_bytes(&self) -> u64 {
        self.cx.dtype(self.role).bytes() as u64
    }

    fn set_bytes(&self) -> u64 {
        self.cx.set_len().max() * self.element_bytes()
    }

    fn global(&self) -> Pointer<'k> {
        self.cx.element(self.role, &[(&self.cx.frame.units, self.first)])
    }

    /// The thread's vectors, and an element of what the last block has left over.
    fn pieces(&self) -> Vec<Piece<'k>> {
        let (cx, teams) = (self.cx, self.cx.frame.grid.units.1);
        let capacity = teams * self.set_bytes();
        let remaining = (cx.units() - self.first).if_else(self.first.less_than(cx.units()), 0);
        let sets = remaining.if_else(remaining.less_than(teams), teams);
        let bytes = sets.known_at_most(teams) * self.set_bytes();
        let in_vectors = bytes / VECTOR_BYTES * VECTOR_BYTES;
        let vector = |start: u64| {
            let offset = cx.thread * VECTOR_BYTES + start;
            Piece {
                offset,
                bytes: VECTOR_BYTES,
                live: offset.less_than(in_vectors),
                inside: offset.less_than(capacity),
            }
        };
        let offset = in_vectors + cx.thread * self.element_bytes();
        let live = offset.less_than(bytes);
        let leftover = Piece { offset, bytes: self.element_bytes(), live, inside: live };
        let stride = cx.k.threads() as usize * VECTOR_BYTES as usize;
        (0..capacity).step_by(stride).map(vector).chain([leftover]).collect()
    }

    fn copy(&self, from: Pointer<'k>, readable: fn(&Piece<'k>) -> Pred<'k>, to: Pointer<'k>) {
        let pieces = self.pieces();
        let words: Vec<_> =
            pieces.iter().map(|piece| (from + piece.offset).load(piece.bytes, readable(piece))).collect();
        for (piece, words) in pieces.iter().zip(words) {
            (to + piece.offset).store(piece.bytes, &words, piece.live);
        }
    }

    /// Reads the window, and gives where the thread's set now starts.
    pub fn fill(&self) -> Pointer<'k> {
        self.copy(self.global(), |piece| piece.live, self.shared);
        self.cx.k.emit(Op::Barrier);
        self.shared + self.own * self.set_bytes()
    }

    /// Has `store` put the thread's elements in its set, and then writes the window.
    pub fn drain(&self, store: impl FnOnce(Pointer<'k>)) {
        store(self.shared + self.own * self.set_bytes());
        self.cx.k.emit(Op::Barrier);
        self.copy(self.shared, |piece| piece.inside, self.global());
    }

    pub fn prefetch(&self) {
        let vectors = self.pieces().into_iter().filter(|piece| piece.bytes == VECTOR_BYTES);
        vectors.for_each(|piece| (self.global() + piece.offset).prefetch(piece.live));
    }
}
