//! Starts rayon's threads. Left to itself, rayon panics where the system refuses one.

use std::error::Error;
use std::sync::LazyLock;
use std::{env, fs, thread};

use rayon::ThreadPoolBuilder;

/// The address space of a thread: its stack, and the arena that glibc's allocator gives it.
const THREAD_BYTES: usize = (2 + 64) << 20;

/// After this, rayon has a pool for the calling thread. Where no other thread starts, that is the caller alone.
#[inline]
pub fn ensure_pool() {
    // An error with no cause says that the program has made the global pool itself.
    static HAS_GLOBAL_POOL: LazyLock<bool> =
        LazyLock::new(|| builder().build_global().err().is_none_or(|error| error.source().is_none()));
    if rayon::current_thread_index().is_none() && !*HAS_GLOBAL_POOL {
        work_alone();
    }
}

/// Makes the calling thread a pool of one for life, unless it is in a pool already.
pub fn work_alone() {
    std::mem::forget(ThreadPoolBuilder::new().num_threads(1).use_current_thread().build());
}

/// Rayon's usual pool, but for threads that would take over a quarter of what a limit on the address space leaves.
pub fn builder() -> ThreadPoolBuilder {
    let Some(bytes) = address_space_left() else { return ThreadPoolBuilder::new() };
    let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let wanted = asked.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    ThreadPoolBuilder::new().num_threads(wanted.min(bytes / 4 / THREAD_BYTES).max(1))
}

/// `None` if there is no limit, or the system is not Linux.
fn address_space_left() -> Option<usize> {
    let number_after = |label: &str, file: &str| -> Option<usize> {
        fs::read_to_string(file).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
    };
    let limit = number_after("Max address space", "/proc/self/limits")?;
    Some(limit.saturating_sub(number_after("VmSize:", "/proc/self/status")? << 10))
}
