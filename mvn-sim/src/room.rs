//! Notices that the host's memory is running out, before a failed allocation aborts the process.

/// More than a launch allocates between two checks.
const MARGIN: usize = 64 << 20;

/// The warp-instructions between two checks.
pub(crate) const STEPS_PER_CHECK: u64 = 4096;

/// Whether the host can give this many more bytes, and a margin.
pub fn has_room(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let is_granted = trial.try_reserve_exact(bytes.saturating_add(MARGIN)).is_ok();
    // An allocation that nothing uses may be optimized away.
    std::hint::black_box(trial);
    is_granted
}
