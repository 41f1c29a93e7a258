//! A library that passes for the driver of two H100s, and runs nothing. The tests build it with rustc.
//!
//! A variable named after a function gives the status that it fails with. It has only the functions of CUDA 12.1 that
//! opening, preparing, launching and capturing may call, so allocating or synchronizing there would panic.
//! `--cfg green` adds those of green contexts, and `--cfg memory` those that `mvnorm bench` needs.
//!
//! It refuses what driver 580 refuses on an H100: a cluster or a cooperative grid that is too large for a green
//! context, and unloading during a capture.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

const JIT_ERROR_LOG_BUFFER: u32 = 5;
const RELAXED_CAPTURE: u32 = 2;
const ALL_MULTIPROCESSORS: u32 = 132;

const INVALID_CONTEXT: u32 = 201;
const INVALID_HANDLE: u32 = 400;
const COOPERATIVE_LAUNCH_TOO_LARGE: u32 = 720;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const INVALID_CLUSTER_SIZE: u32 = 912;

/// Libraries loaded, libraries unloaded, and kernels launched.
#[unsafe(no_mangle)]
static COUNTS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// Since a test last cleared them: the context of the last launch, the largest cluster, and the launches that were
/// cooperative and dependent.
#[unsafe(no_mangle)]
static LAUNCHED: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

/// A hash of its own last value and each launch's PTX, grid, block and shared memory.
#[unsafe(no_mangle)]
static DIGEST: AtomicU64 = AtomicU64::new(0);

/// As `CUstreamCaptureStatus` has it: none, active or invalidated.
static CAPTURE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CURRENT: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A context's address is its handle, and also that of its own stream.
#[derive(Clone, Copy)]
struct Context {
    id: u64,
    device: u32,
    /// The id of the context whose kernels it runs.
    kernels_of: u64,
    multiprocessors: u32,
    largest_cluster: u32,
}

static PRIMARY: [Context; 2] = [Context::whole(1, 0), Context::whole(2, 1)];

impl Context {
    const fn whole(id: u64, device: u32) -> Self {
        Self { id, device, kernels_of: id, multiprocessors: ALL_MULTIPROCESSORS, largest_cluster: 16 }
    }

    fn of_stream(stream: usize) -> Option<&'static Self> {
        // SAFETY: any other stream is a context's address.
        if stream <= 2 { CURRENT.get() } else { unsafe { (stream as *const Self).as_ref() } }
    }
}

/// Makes a green context of GPU 0, or with no `multiprocessors` one that is neither green nor primary. With `reused`,
/// it takes the place of one that was destroyed.
#[unsafe(no_mangle)]
extern "C" fn new_context(multiprocessors: u32, largest_cluster: u32, reused: Option<&mut Context>) -> *const Context {
    static NEXT_ID: AtomicU32 = AtomicU32::new(3);
    let whole = Context::whole(NEXT_ID.fetch_add(1, Relaxed).into(), 0);
    let green = Context { kernels_of: PRIMARY[0].id, multiprocessors, largest_cluster, ..whole };
    let place = reused.unwrap_or_else(|| Box::leak(Box::new(whole)));
    *place = if multiprocessors == 0 { whole } else { green };
    place
}

#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attributes: *const [u32; 18],
    attribute_count: u32,
}

impl Config {
    fn has(&self, id: u32) -> bool {
        // SAFETY: the caller has that many attributes.
        (0..self.attribute_count as usize).any(|at| unsafe { (*self.attributes.add(at))[0] } == id)
    }
}

/// A library's handle has its cluster in one byte and a hash of its text in the next three. A module's or a
/// function's has the context's kernels above that.
fn launch(config: &Config, function: u64) -> Result<(), u32> {
    let context = Context::of_stream(config.stream).ok_or(INVALID_CONTEXT)?;
    // A launch that chooses its cluster has one for each column of the grid.
    let cluster = if config.has(4) { config.grid[1] } else { u32::from(function as u8) };
    let (cooperative, dependent) = (config.has(2), config.has(6));
    match CAPTURE.load(Relaxed) {
        _ if function >> 32 != context.kernels_of => Err(INVALID_HANDLE),
        _ if cluster > context.largest_cluster => Err(INVALID_CLUSTER_SIZE),
        _ if cooperative && config.grid[0] * config.grid[1] > 2 * context.multiprocessors => {
            Err(COOPERATIVE_LAUNCH_TOO_LARGE)
        }
        1 if dependent && version() < 12030 => Err(CAPTURE_UNSUPPORTED),
        2 => Err(CAPTURE_INVALIDATED),
        _ => Ok(()),
    }?;
    COUNTS[2].fetch_add(1, Relaxed);
    DIGEST.store(hash((DIGEST.load(Relaxed), function, config.grid, config.block, config.shared_bytes)), Relaxed);
    LAUNCHED[0].store(std::ptr::from_ref(context).addr(), Relaxed);
    LAUNCHED[1].fetch_max(cluster as usize, Relaxed);
    LAUNCHED[2].fetch_add(cooperative.into(), Relaxed);
    LAUNCHED[3].fetch_add(dependent.into(), Relaxed);
    Ok(())
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Its cluster is the largest that any of its kernels asks for.
fn library_of(text: *const c_char) -> u64 {
    // SAFETY: the text ends in NUL.
    let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    let size = |rest: &str| rest.split([',', '\n']).nth(1).unwrap().trim().parse().unwrap();
    let cluster: u64 = text.split(".reqnctapercluster").skip(1).map(size).max().unwrap_or(1);
    hash(text) & 0xffff_ff00 | cluster
}

fn current() -> Result<&'static Context, u32> {
    CURRENT.get().ok_or(INVALID_CONTEXT)
}

fn version() -> u32 {
    number("STAND_IN_VERSION").unwrap_or(12010)
}

fn number(name: &str) -> Option<u32> {
    std::env::var(name).ok()?.parse().ok()
}

/// Each function may leave out the last arguments, which C's calling convention allows, and may fail with `?`.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let outcome: Result<(), u32> = (|| Ok({ $body; }))();
            number(stringify!($name)).or(outcome.err()).unwrap_or(0)
        }
    )+};
}

functions! {
    cuDriverGetVersion(out: &mut u32) { *out = version() }
    cuInit() {}
    cuGetErrorString(_status: u32, text: &mut *const c_char) { *text = c"as asked".as_ptr() }
    cuDeviceGetCount(count: &mut u32) { *count = 2 }
    cuDeviceGet(device: &mut u32, ordinal: u32) { *device = ordinal }
    cuDeviceGetAttribute(value: &mut u32, attribute: u32) { *value = attribute_of_an_h100(attribute) }
    cuDevicePrimaryCtxRetain(context: &mut *const Context, device: u32) { *context = &PRIMARY[device as usize] }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxGetCurrent(context: &mut Option<&Context>) { *context = CURRENT.get() }
    cuCtxSetCurrent(context: Option<&'static Context>) { CURRENT.set(context) }
    cuCtxGetDevice(device: &mut u32) { *device = current()?.device }
    cuCtxGetId(context: Option<&'static Context>, id: &mut u64) { *id = context.map_or_else(current, Ok)?.id }
    cuStreamGetCtx(stream: usize, context: &mut Option<&Context>) { *context = Context::of_stream(stream) }
    cuLibraryLoadData(library: &mut u64, text: *const c_char, options: &[u32; 2], values: &[*mut c_char; 2]) {
        if number("cuLibraryLoadData").is_none() {
            COUNTS[0].fetch_add(1, Relaxed);
            *library = library_of(text);
        }
        if number("STAND_IN_LOG").is_some() {
            write_log(c"line 7; error: the stand-in objects\n", options, values);
        }
    }
    cuLibraryGetModule(module: &mut u64, library: u64) { *module = current()?.kernels_of << 32 | library }
    cuLibraryUnload() {
        if CAPTURE_MODE.get() != RELAXED_CAPTURE && CAPTURE.compare_exchange(1, 2, Relaxed, Relaxed).is_ok() {
            Err(CAPTURE_UNSUPPORTED)?
        }
        COUNTS[1].fetch_add(1, Relaxed)
    }
    cuModuleGetFunction(function: &mut u64, module: u64) { *function = module }
    cuFuncSetAttribute() {}
    cuOccupancyMaxPotentialClusterSize(blocks: &mut u32) {
        *blocks = number("STAND_IN_CLUSTER").unwrap_or(current()?.largest_cluster)
    }
    cuLaunchKernelEx(config: &Config, function: u64) { launch(config, function)? }
    cuThreadExchangeStreamCaptureMode(mode: &mut u32) { *mode = CAPTURE_MODE.replace(*mode) }
    cuStreamBeginCapture_v2() { CAPTURE.store(1, Relaxed) }
    cuStreamIsCapturing(_stream: usize, status: &mut u32) { *status = CAPTURE.load(Relaxed) }
    cuStreamEndCapture(_stream: usize, graph: &mut usize) {
        *graph = if CAPTURE.swap(0, Relaxed) == 1 { 1 } else { Err(CAPTURE_INVALIDATED)? }
    }
}

#[cfg(green)]
functions! {
    cuStreamGetGreenCtx(stream: usize, green: &mut Option<&Context>) {
        *green = Context::of_stream(stream).filter(|context| context.kernels_of != context.id)
    }
    cuCtxGetDevResource(context: &Context, resource: &mut [u32; 36]) { resource[24] = context.multiprocessors }
}

#[cfg(memory)]
functions! {
    cuDeviceGetName(name: &mut [u8; 9]) { *name = *b"stand-in\0" }
    cuMemAlloc_v2(address: &mut usize, bytes: usize) {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 32);
        *address = NEXT.fetch_add(bytes.next_multiple_of(256), Relaxed)
    }
    cuMemFree_v2() {}
    cuMemsetD8Async() {}
    cuMemcpyHtoDAsync_v2() {}
    cuMemcpyDtoDAsync_v2() {}
    cuStreamSynchronize() {}
    cuEventCreate(event: &mut usize) { *event = 1 }
    cuEventRecord() {}
    cuEventSynchronize() {}
    cuEventElapsedTime(milliseconds: &mut f32) { *milliseconds = 1.0 }
    cuEventDestroy_v2() {}
    cuGraphInstantiateWithFlags(executable: &mut usize) { *executable = 1 }
    cuGraphLaunch() {}
    cuGraphExecDestroy() {}
    cuGraphDestroy() {}
}

fn attribute_of_an_h100(attribute: u32) -> u32 {
    const MULTIPROCESSORS: u32 = 16;
    const MAJOR: u32 = 75;
    const COOPERATIVE_LAUNCH: u32 = 95;
    const SHARED_BYTES: u32 = 97;
    const CLUSTER_LAUNCH: u32 = 120;
    match attribute {
        MULTIPROCESSORS => ALL_MULTIPROCESSORS,
        MAJOR => 9,
        COOPERATIVE_LAUNCH => number("STAND_IN_COOPERATIVE").unwrap_or(1),
        SHARED_BYTES => 227 << 10,
        CLUSTER_LAUNCH => 1,
        _ => 0,
    }
}

fn write_log(text: &CStr, options: &[u32; 2], values: &[*mut c_char; 2]) {
    let log = options.iter().position(|&option| option == JIT_ERROR_LOG_BUFFER).expect("a log is asked for");
    // SAFETY: the caller's log has room for far more.
    unsafe { values[log].copy_from(text.as_ptr(), text.count_bytes() + 1) }
}
