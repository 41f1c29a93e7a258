//! What preparing and dropping leave behind. This reads the free memory of the whole GPU, which must be otherwise idle.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::collections::HashSet;

use mvn_runtime::Args;
use mvn_runtime::DType::F32;
use mvn_tests::{Case, process};
use rayon::prelude::*;

use crate::card::{Card, alone, context};

/// Half of what the smallest allocation takes.
const BYTES_PER_CYCLE: usize = 16;

/// The driver keeps about 400 bytes of each kernel that it has unloaded. A loaded one takes tens of thousands.
const BYTES_PER_KERNEL: usize = 2048;

/// The driver takes the GPU's memory in pages of this size.
const PAGE: usize = 2 << 20;

#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_cycles_leave_nothing_behind() {
    if !process::is_child() {
        let _turn = alone();
        return println!("{}", process::passes(&mut process::rerun(&[])));
    }
    // Some rows are so long that they need a workspace.
    let len = |at: usize| if at.is_multiple_of(25) { (1 << 22) + 4 * at } else { 256 + 4 * at };
    let cases: Vec<_> = (0..250).map(|at| Case::layer("rows", F32, &[1, len(at)])).collect();
    assert_no_growth(&cases[..50], 10_000, 10_000 * BYTES_PER_CYCLE);

    let variants = |case: &Case| case.plan(&Card::new().gpu).unwrap().1.variants().to_vec();
    let kernels = cases.iter().flat_map(variants).collect::<HashSet<_>>().len();
    assert!(kernels > 600, "the cache has room for most of {kernels} kernels, so few would be compiled again");
    assert_no_growth(&cases, cases.len(), kernels * BYTES_PER_KERNEL);
}

/// The first two rounds fill the cache and the driver's pools.
fn assert_no_growth(cases: &[Case], cycles: usize, host_bytes: usize) {
    let [_, before, after] = [(); 3].map(|()| round(cases, cycles));
    let [host, gpu] = [0, 1].map(|at| after[at] as isize - before[at] as isize);
    println!("{cycles} cycles over {} operations: {host:+} bytes on the host, {gpu:+} on the GPU", cases.len());
    assert!(host < host_bytes as isize && gpu <= PAGE as isize);
}

/// Prepares, launches and drops. Gives the bytes that are then in use on the host and on the GPU.
fn round(cases: &[Case], cycles: usize) -> [usize; 2] {
    let (context, stream) = (context(), context().default_stream());
    cases.par_iter().for_each(|case| {
        let mut x = stream.alloc_zeros::<f32>(case.elements()).unwrap();
        for _ in 0..cycles / cases.len() {
            let prepared = case.norm().prepare(&context, &case.layout()).unwrap();
            prepared.with_workspace(&stream).unwrap().launch(&stream, Args::new().x_in_place(&mut x)).unwrap();
        }
    });
    context.synchronize().unwrap();
    let (free, total) = context.mem_get_info().unwrap();
    [process::heap_bytes(), total - free]
}
