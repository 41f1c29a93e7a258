//! Whether calls may assume that they have a GPU to themselves.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_PORTABLE: AtomicBool = AtomicBool::new(false);

/// Rules out cooperative launches, and clusters of more than 8 blocks, for the whole process. It is off by default.
///
/// A cooperative launch waits until the GPU is free, so it can deadlock against a kernel that waits for it, such as
/// NCCL's. Turn this on in a program that uses several GPUs.
pub fn set_portable(on: bool) {
    IS_PORTABLE.store(on, Ordering::Relaxed);
}

pub(crate) fn is_portable() -> bool {
    IS_PORTABLE.load(Ordering::Relaxed)
}
