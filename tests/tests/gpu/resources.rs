//! What preparing and dropping leave behind, and when the driver compiles.

use std::path::Path;

use mvn_codegen::Embedded;
use mvn_runtime::DType::{F16, F32};
use mvn_runtime::cuda::Prepared;
use mvn_runtime::{ANY, Args};
use mvn_tests::{Buffers, Case, judge, process};

use crate::card::{Call, alone, context, shared};

/// Each round has more kernels than the cache holds, so the second loads and unloads them all again.
///
/// It reads the free memory of the whole GPU, which nothing else may use meanwhile.
#[test]
#[ignore = "needs a GPU"]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn ten_thousand_cycles_leave_nothing_behind() {
    use std::collections::HashSet;

    use rayon::prelude::*;

    const CYCLES: usize = 10_000;
    const OPERATIONS: usize = 250;
    if !process::is_child() {
        let _turn = alone();
        return println!("{}", process::passes(&mut process::rerun(&[])));
    }
    let (context, card) = (context(), crate::card::Card::new());
    let operation =
        |at: usize| Case::layer("rows", F32, &[1, if at.is_multiple_of(25) { 1 << 22 } else { 256 } + 4 * at]);
    let cases: Vec<_> = (0..OPERATIONS).map(operation).collect();
    let kernels: HashSet<_> =
        cases.iter().flat_map(|case| case.plan(&card.gpu).unwrap().1.variants().to_vec()).collect();
    assert!(kernels.len() > 600, "the cache has room for most of {} kernels", kernels.len());

    let round = || {
        cases.par_iter().for_each(|case| {
            let stream = context.default_stream();
            let mut x = stream.alloc_zeros::<f32>(case.elements()).unwrap();
            for _ in 0..CYCLES / OPERATIONS {
                let prepared = case.norm().prepare(&context, &case.layout()).unwrap();
                prepared.with_workspace(&stream).unwrap().launch(&stream, Args::new().x_in_place(&mut x)).unwrap();
            }
        });
        context.synchronize().unwrap();
        let (free, total) = context.mem_get_info().unwrap();
        [process::heap_bytes(), total - free]
    };
    let (before, after) = (round(), round());
    let [host, device] = [0, 1].map(|at| after[at] as isize - before[at] as isize);
    println!("{CYCLES} cycles over {} kernels: {host:+} bytes on the host, {device:+} on the GPU", kernels.len());
    // The cache ends each round with slightly different kernels, and the driver takes the GPU's memory in 2 MB pages.
    assert!(host < 1 << 20 && device <= 2 << 20);
}

fn files_under(folder: &Path) -> usize {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { files_under(&path) } else { 1 }).sum()
}

/// The driver leaves a file in its cache for everything that it compiles.
#[test]
#[ignore = "needs a GPU"]
fn another_row_count_compiles_nothing() {
    if !process::is_child() {
        let (_turn, cache) = (shared(), tempfile::tempdir().unwrap());
        process::passes(process::rerun(&[]).env("CUDA_CACHE_PATH", cache.path()).env("CUDA_CACHE_DISABLE", "0"));
        return;
    }
    let compiled = || files_under(std::env::var_os("CUDA_CACHE_PATH").unwrap().as_ref());
    let stream = context().new_stream().unwrap();
    for (len, batches) in [(1024, [1, 7, 200, 5000]), (1 << 17, [1, 3, 17, 70])] {
        let rows = |batch| Case::layer("rows", F16, &[batch, len]).affine().declaring(0, ANY);
        let at_first = compiled();
        let prepared = rows(1).norm().prepare(&context(), &rows(1).layout()).unwrap();
        let once_prepared = compiled();
        assert!(once_prepared > at_first, "the driver's cache does not show what it compiles");
        for case in batches.map(rows) {
            let before = Buffers::new(&case);
            let mut call = Call::upload(&stream, &prepared, &case, &before).unwrap();
            call.launch().unwrap();
            assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()));
        }
        assert_eq!(compiled(), once_prepared);
    }
}

/// Embedded kernels are not cached, so the drop unloads them.
#[test]
#[ignore = "needs a GPU"]
fn an_operation_may_be_dropped_while_its_launches_are_queued() {
    let _turn = shared();
    let case = Case::layer("rows", F32, &[2048, 4096]);
    let (problem, before) = (case.problem().unwrap(), Buffers::new(&case));
    let targets = Embedded::for_targets(&problem, &[75]).unwrap();
    // SAFETY: the targets are this problem's.
    let load = || unsafe { Prepared::embedded(&context(), problem.clone(), &targets) }.unwrap();
    let (kept, dropped, stream) = (load(), load(), context().new_stream().unwrap());
    let [mut busy, mut call] = [(); 2].map(|()| Call::upload(&stream, &kept, &case, &before).unwrap());
    (0..500).for_each(|_| busy.launch().unwrap());
    dropped.launch(&stream, call.views().0.args()).unwrap();
    drop(dropped);
    assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()));
}
