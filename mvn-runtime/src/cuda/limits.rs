//! Asks the driver what a context can run.

use std::num::NonZeroUsize;
use std::sync::{LazyLock, Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, result};
use lru::LruCache;
use mvn_codegen::{Entry, Gpu};

use super::context::{current_id, enter};
use super::driver::{Resource, driver};
use super::module::Module;
use crate::Error;

const CONTEXTS_KEPT: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The driver tells the largest cluster only of a kernel.
const EMPTY_KERNEL: &str = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry mvn_empty() { ret; }\n";

/// What the planner knows of a context's GPU, or of its part if that is a green context or one is current.
pub fn describe(context: &CudaContext) -> Result<Gpu, Error> {
    static KNOWN: Known = LazyLock::new(|| Mutex::new(LruCache::new(CONTEXTS_KEPT)));
    let gpu = describe_but_for_clusters(context)?;
    let ask =
        || Ok(if gpu.limited(1, true) == gpu { gpu } else { gpu.limited(largest_cluster(gpu.shared_bytes)?, true) });
    remembered(&KNOWN, ask)
}

/// The same if it runs the largest clusters that its architecture has.
pub(super) fn describe_but_for_clusters(context: &CudaContext) -> Result<Gpu, Error> {
    static KNOWN: Known = LazyLock::new(|| Mutex::new(LruCache::new(CONTEXTS_KEPT)));
    driver()?;
    enter(context)?;
    remembered(&KNOWN, || ask(context))
}

/// By the id of a context.
type Known = LazyLock<Mutex<LruCache<u64, Gpu>>>;

/// The answer for the current context.
fn remembered(known: &Known, ask: impl FnOnce() -> Result<Gpu, Error>) -> Result<Gpu, Error> {
    let id = current_id()?;
    known.lock().unwrap_or_else(PoisonError::into_inner).try_get_or_insert(id, ask).copied()
}

fn ask(context: &CudaContext) -> Result<Gpu, Error> {
    let (major, minor) = context.compute_capability()?;
    let all = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
    let shared_bytes = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32;
    let gpu = Gpu::new((major * 10 + minor) as u32, own_multiprocessors()?.unwrap_or(all), shared_bytes);
    // Parts of a GPU may overlap, and are made so that other work can run beside them.
    let cooperative = context.attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0 && gpu.multiprocessors == all;
    let has_clusters = context.attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0;
    rated(gpu.limited(if has_clusters { u32::MAX } else { 1 }, cooperative), context)
}

fn rated(gpu: Gpu, context: &CudaContext) -> Result<Gpu, Error> {
    let ask = |attribute| context.attribute(attribute).map(|value| value as u32);
    // Clocks are in kilohertz, and memory moves its bus's width in bits twice in a cycle.
    let (memory_megahertz, bus) =
        (ask(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? / 1000, ask(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?);
    let (l2_bytes, clock) = (ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?, ask(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?);
    Ok(gpu.rated(memory_megahertz.saturating_mul(bus) / 4000, l2_bytes >> 20, clock / 1000))
}

/// Those of the current context. `None` if the driver knows of no parts of this GPU.
fn own_multiprocessors() -> Result<Option<u32>, Error> {
    let (Some(context_resource), Some(current)) = (driver()?.context_resource, result::ctx::get_current()?) else {
        return Ok(None);
    };
    let mut resource = Resource::default();
    // SAFETY: it writes one resource.
    let status = unsafe { context_resource(current, &mut resource, Resource::MULTIPROCESSORS) };
    Ok(Some(resource.multiprocessors).filter(|&count| status == 0 && count > 0))
}

/// Of blocks that each take a whole multiprocessor, so the answer holds for any kernel. No answer is no cluster.
fn largest_cluster(shared_bytes: u32) -> Result<u32, Error> {
    let name = "mvn_empty".to_owned();
    let entry = Entry {
        name,
        threads: 1024,
        cluster: u32::MAX,
        elastic: false,
        cooperative: false,
        shared_bytes,
        dependent: false,
    };
    Ok(Module::load(EMPTY_KERNEL)?.function(&entry)?.largest_cluster().unwrap_or(1))
}
