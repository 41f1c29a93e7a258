//! Runs a test on the stand-in, and reads what that has seen.

use std::fs;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mvn_runtime::cudarc::driver::sys::{self, CUcontext};
use mvn_tests::{process, stand_in};

static LEAST: LazyLock<PathBuf> = LazyLock::new(|| stand_in::build(env!("CARGO_TARGET_TMPDIR"), "least"));
static GREEN: LazyLock<PathBuf> = LazyLock::new(|| stand_in::build(env!("CARGO_TARGET_TMPDIR"), "green"));

fn rerun(folder: &Path, settings: &[(&str, u32)]) {
    let settings = settings.iter().map(|(name, value)| (name, value.to_string()));
    // malloc counts the freed blocks in a thread's cache as in use, which would pass for a leak.
    let no_cache = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    process::passes(process::rerun(&[]).env("LD_LIBRARY_PATH", folder).envs([no_cache]).envs(settings));
}

/// Runs `test` in a process whose driver is the stand-in, with these variables set.
pub fn with_stand_in(settings: &[(&str, u32)], test: impl FnOnce()) {
    if process::is_child() { test() } else { rerun(&LEAST, settings) }
}

/// Likewise, as a driver for CUDA 12.4.
pub fn with_green_contexts(test: impl FnOnce()) {
    if process::is_child() { test() } else { rerun(&GREEN, &[("STAND_IN_VERSION", 12040)]) }
}

/// Runs `test` in a process that finds an empty file for the driver, even on a machine that has one.
pub fn without_a_driver(test: impl FnOnce()) {
    if process::is_child() {
        return test();
    }
    let folder = tempfile::tempdir().unwrap();
    stand_in::NAMES.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
    rerun(folder.path(), &[]);
}

/// A green context of GPU 0, at the address of a destroyed one if that is given. It is also its own stream.
pub fn green_context(multiprocessors: u32, largest_cluster: u32, reused: Option<CUcontext>) -> CUcontext {
    type New = extern "C" fn(u32, u32, CUcontext) -> CUcontext;
    // SAFETY: the library is the stand-in, whose symbol has this type.
    let new = unsafe { sys::culib().get::<New>("new_context") }.unwrap();
    new(multiprocessors, largest_cluster, reused.unwrap_or(null_mut()))
}

/// What the stand-in has been asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub loads: usize,
    pub unloads: usize,
    pub launches: usize,
}

impl Counts {
    pub fn now() -> Self {
        // SAFETY: the library is the stand-in, whose symbol has this type, and it is never unloaded.
        let counts = unsafe { *sys::culib().get::<&[AtomicUsize; 3]>("COUNTS").unwrap() };
        let [loads, unloads, launches] = counts.each_ref().map(|count| count.load(Relaxed));
        Self { loads, unloads, launches }
    }
}

/// What the stand-in has launched since it was last asked.
#[derive(Clone, Copy, Debug)]
pub struct Launched {
    pub context: CUcontext,
    pub largest_cluster: usize,
    pub cooperative: bool,
    pub dependent: bool,
}

impl Launched {
    pub fn take() -> Self {
        // SAFETY: as for `Counts`.
        let seen = unsafe { *sys::culib().get::<&[AtomicUsize; 4]>("LAUNCHED").unwrap() };
        let [context, largest_cluster, cooperative, dependent] = seen.each_ref().map(|value| value.swap(0, Relaxed));
        Self { context: context as _, largest_cluster, cooperative: cooperative > 0, dependent: dependent > 0 }
    }
}
