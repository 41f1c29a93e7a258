//! A buffer for vector loops.

use std::ops::Deref;

/// The values in a cache line.
pub(super) const LINE: usize = 16;

/// Values that start at a cache line, so that no vector lies across two.
#[derive(Default)]
pub(super) struct Floats {
    storage: Vec<f32>,
    start: usize,
    len: usize,
}

impl Floats {
    /// Room for `len` values, which are all to be written.
    #[inline(always)]
    pub fn resized(&mut self, len: usize) -> &mut [f32] {
        if self.storage.len() < len + LINE {
            self.grow(len);
        }
        self.len = len;
        &mut self.storage[self.start..][..len]
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.storage = vec![0.0; len + LINE];
        self.start = self.storage.as_ptr().align_offset(size_of::<[f32; LINE]>()).min(LINE);
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..][..self.len]
    }
}
