//! Vectors at any alignment: the aligned granules that cover them are read, and they are shifted out of those.

use crate::ptx::{Index, Pointer, Pred, Word};
use crate::schedule::VECTOR_BYTES;

/// How far a tensor's vectors lie past the aligned granules. It is the same for all of a team's.
#[derive(Clone, Copy)]
pub(super) struct Shift<'k> {
    bytes: Index<'k>,
    vector_bytes: u64,
    element_bytes: u64,
}

impl<'k> Shift<'k> {
    pub fn of(vector: Pointer<'k>, width: u64, element_bytes: u64) -> Self {
        let vector_bytes = width * element_bytes;
        Self { bytes: vector.misalignment(vector_bytes.min(VECTOR_BYTES)), vector_bytes, element_bytes }
    }

    fn granule(self) -> u64 {
        self.vector_bytes.min(VECTOR_BYTES)
    }

    /// Reads the granules that cover a vector. A peeled set keeps a margin for this.
    pub fn load_cover(self, vector: Pointer<'k>, live: Pred<'k>) -> Vec<Word<'k>> {
        let start = vector.back(self.bytes);
        let mut words = start.load(self.vector_bytes, live);
        // With no shift the tensor may be in place, and the next granule is then another thread's to write.
        words.extend((start + self.vector_bytes).load(self.granule(), live & !self.bytes.is_zero()));
        words
    }

    /// Replaces each cover by its vector. One branch for all of them takes a third of the instructions of selecting.
    pub fn extract(self, covers: &mut [&mut Vec<Word<'k>>]) {
        let (k, words) = (self.bytes.k, self.vector_bytes.div_ceil(4) as usize);
        let vectors: Vec<Vec<_>> =
            covers.iter().map(|_| (0..words).map(|_| k.constant(0).variable()).collect()).collect();
        let bits = (self.bytes * 8).word();
        k.switch(self.bytes / 4, 0..self.granule().div_ceil(4), &|skipped| {
            for (vector, cover) in vectors.iter().zip(covers.iter()) {
                for (word, pair) in vector.iter().zip(cover[skipped as usize..].windows(2)) {
                    word.assign(if self.element_bytes < 4 { pair[0].funnel(pair[1], bits) } else { pair[0] });
                }
            }
        });
        covers.iter_mut().zip(vectors).for_each(|(cover, vector)| **cover = vector);
    }
}
