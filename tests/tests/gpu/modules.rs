//! When the driver compiles and unloads.

use std::path::Path;

use mvn_codegen::Embedded;
use mvn_runtime::ANY;
use mvn_runtime::DType::{F16, F32};
use mvn_runtime::cuda::Prepared;
use mvn_tests::{Buffers, Case, judge, process};

use crate::card::{Call, context, shared};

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
