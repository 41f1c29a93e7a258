//! The place of an instruction in a run, and happens-before.

/// Who executed which instruction, and when.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// The block's place in the order of running.
    pub block: u32,
    /// How many barriers the block had passed.
    pub epoch: u32,
    pub thread: u32,
    pub position: u32,
}

impl Origin {
    /// Whether this happens before `later`, which ran after it.
    pub fn precedes(self, later: Self) -> bool {
        self.block == later.block && (self.epoch < later.epoch || self.thread == later.thread)
    }
}
