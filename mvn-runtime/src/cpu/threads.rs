//! Starts rayon's threads, and shares work with them. Left to itself, rayon panics where the system refuses a thread.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rayon::ThreadPoolBuilder;

/// The address space of a thread: its stack, and the arena that glibc's allocator gives it.
const THREAD_BYTES: usize = (2 + 64) << 20;

/// With more shares than threads, a thread that starts late or runs slowly holds up the others less.
pub(super) const SHARES_PER_THREAD: usize = 4;

/// How long a caller stays awake for its helpers. Being woken costs about as much.
const PATIENCE: Duration = Duration::from_micros(100);

/// Does `jobs` on the calling thread and on helpers from the pool, `threads` at most in all.
///
/// Rayon's own ways would put the caller to sleep, and wait for a thread to wake both before and after the work.
pub(super) fn share<T>(
    threads: usize,
    jobs: impl DoubleEndedIterator<Item = T> + ExactSizeIterator + Send,
    work: impl Fn(T) + Sync,
) {
    let helpers = threads.min(jobs.len()) - 1;
    let (jobs, busy) = (Mutex::new(jobs), AtomicUsize::new(helpers));
    let jobs = || jobs.lock().unwrap_or_else(PoisonError::into_inner);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                // From the other end, so that the caller gets the same memory in each pass and each call.
                std::iter::from_fn(|| jobs().next_back()).for_each(&work);
                busy.fetch_sub(1, Ordering::Relaxed);
            });
        }
        std::iter::from_fn(|| jobs().next()).for_each(&work);
        let start = Instant::now();
        while busy.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE {
            thread::yield_now();
        }
    });
}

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
