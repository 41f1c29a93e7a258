//! A library that passes for the driver of two H100s, and runs nothing. The tests build it with rustc.
//!
//! A variable named after a function gives the status that it fails with. It has only the functions that opening,
//! preparing and launching may call, so allocating or synchronizing there would panic.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const JIT_ERROR_LOG_BUFFER: u32 = 5;

/// Libraries loaded, libraries unloaded, and kernels launched.
#[unsafe(no_mangle)]
static COUNTS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

fn number(name: &str) -> Option<u32> {
    std::env::var(name).ok()?.parse().ok()
}

/// Each function may leave out the last arguments, which C's calling convention allows.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $body;
            number(stringify!($name)).unwrap_or(0)
        }
    )+};
}

functions! {
    cuDriverGetVersion(version: &mut u32) { *version = number("STAND_IN_VERSION").unwrap_or(12010) }
    cuInit() {}
    cuGetErrorString(_status: u32, text: &mut *const c_char) { *text = c"as asked".as_ptr() }
    cuDeviceGetCount(count: &mut u32) { *count = 2 }
    cuDeviceGet(device: &mut u32, ordinal: u32) { *device = ordinal }
    cuDeviceGetAttribute(value: &mut u32, attribute: u32) { *value = attribute_of_an_h100(attribute) }
    cuDevicePrimaryCtxRetain(context: &mut usize, device: u32) { *context = 1 + device as usize }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxGetCurrent(context: &mut usize) { *context = CURRENT.get() }
    cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    cuLibraryLoadData(library: &mut usize, _text: usize, options: &[u32; 2], values: &[*mut c_char; 2]) {
        if number("cuLibraryLoadData").is_none() {
            *library = 1 + COUNTS[0].fetch_add(1, Relaxed);
        }
        if number("STAND_IN_LOG").is_some() {
            write_log(c"line 7; error: the stand-in objects\n", options, values);
        }
    }
    cuLibraryGetModule(module: &mut usize, library: usize) { *module = library }
    cuLibraryUnload() { COUNTS[1].fetch_add(1, Relaxed) }
    cuModuleGetFunction(function: &mut usize, module: usize) { *function = module }
    cuFuncSetAttribute() {}
    cuLaunchKernelEx() { COUNTS[2].fetch_add(1, Relaxed) }
}

fn attribute_of_an_h100(attribute: u32) -> u32 {
    const MULTIPROCESSORS: u32 = 16;
    const MAJOR: u32 = 75;
    const SHARED_BYTES: u32 = 97;
    match attribute {
        MULTIPROCESSORS => 132,
        MAJOR => 9,
        SHARED_BYTES => 227 << 10,
        _ => 0,
    }
}

fn write_log(text: &CStr, options: &[u32; 2], values: &[*mut c_char; 2]) {
    let log = options.iter().position(|&option| option == JIT_ERROR_LOG_BUFFER).expect("a log is asked for");
    // SAFETY: the caller's log has room for far more.
    unsafe { values[log].copy_from(text.as_ptr(), text.count_bytes() + 1) }
}
