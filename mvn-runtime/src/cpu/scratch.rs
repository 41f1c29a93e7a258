//! The memory in which a thread works on a tile. It is kept from task to task and from call to call, since allocating
//! and clearing it would cost as much as a pass.

use std::cell::Cell;

use super::floats::Floats;
use super::tile::Reader;

thread_local! {
    static IDLE: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// What one pass of one task works in.
#[derive(Default)]
pub(super) struct Scratch {
    pub readers: Vec<Reader>,
    /// For strips.
    pub buffers: Vec<Floats>,
    /// For the tiles of outputs that cannot be written a strip at a time.
    pub outputs: Vec<Floats>,
}

impl Scratch {
    /// Lends `work` the thread's own, or else a new one. The thread keeps it afterwards if it `is_kept`.
    #[inline]
    pub fn lend(readers: usize, buffers: usize, is_kept: bool, work: impl FnOnce(&mut Self)) {
        let mut scratch = IDLE.try_with(Cell::take).ok().flatten().unwrap_or_default();
        if scratch.readers.len() < readers || scratch.buffers.len() < buffers {
            scratch.grow(readers, buffers);
        }
        scratch.readers[..readers].iter_mut().for_each(Reader::forget);
        work(&mut scratch);
        if is_kept {
            _ = IDLE.try_with(|idle| idle.set(Some(scratch)));
        }
    }

    #[cold]
    fn grow(&mut self, readers: usize, buffers: usize) {
        self.readers.resize_with(readers.max(self.readers.len()), Reader::default);
        self.buffers.resize_with(buffers.max(self.buffers.len()), Floats::default);
    }
}
