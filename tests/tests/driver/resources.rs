//! What is compiled, kept and allocated.

use std::alloc::{GlobalAlloc, System};
use std::cell::Cell;
use std::ptr::null_mut;

use mvn_runtime::cuda::{self, Prepared, Raw};
use mvn_runtime::{ANY, Args, DType, Layout, Norm};
use mvn_tests::process::heap_bytes;

use crate::harness::{Counts, with_stand_in};

/// The kernels that the cache is said to hold.
const CACHED: usize = 512;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn rows(batch: usize, len: usize) -> Prepared {
    Norm::layer().prepare(&cuda::open(0).unwrap(), &Layout::new(DType::F32, &[batch, len])).unwrap()
}

fn loaded() -> usize {
    Counts::now().loads - Counts::now().unloads
}

#[test]
fn the_cache_is_bounded_and_an_operation_keeps_its_own_kernels() {
    with_stand_in(&[], || {
        let (first, its_kernels) = (rows(4, 7), loaded());
        for len in 8..8 + CACHED {
            rows(4, len);
        }
        assert_eq!(loaded(), CACHED + its_kernels);
        drop(first);
        assert_eq!(loaded(), CACHED);
    });
}

#[test]
fn ten_thousand_cycles_compile_once_and_leave_nothing_behind() {
    with_stand_in(&[], || {
        let cycles = |count| (0..count).for_each(|cycle| drop(rows(1 + cycle, 64 << (cycle % 10))));
        cycles(100);
        let (counts, heap) = (Counts::now(), heap_bytes());
        cycles(10_000);
        assert_eq!(Counts::now(), counts);
        assert!(heap_bytes() < heap + 10_000, "the heap grew from {heap} to {} bytes", heap_bytes());
    });
}

#[test]
fn a_launch_with_any_row_count_neither_compiles_nor_allocates() {
    with_stand_in(&[], || {
        for len in [8, 1000, 4096, 1 << 16, 1 << 22] {
            let (prepared, before) = (rows(ANY, len), Counts::now());
            let launch = |batch: usize| {
                let [x, y] = [1, 2].map(|place| Raw::<f32>::new((place << 44) + 4 * (batch as u64 % 2), batch * len));
                let workspace = Raw::<u8>::new(3 << 44, prepared.workspace_bytes(Some(batch), None).unwrap());
                // SAFETY: the stand-in touches no memory.
                unsafe { prepared.launch_raw(null_mut(), Args::new().x(x).y(y).workspace(workspace)) }.unwrap();
            };
            // cudarc looks each function of the driver up when the process first calls it.
            launch(1);
            let allocations = ALLOCATIONS.get();
            (2..=5000).for_each(launch);
            assert_eq!(ALLOCATIONS.get(), allocations);
            assert_eq!(Counts::now().loads, before.loads);
            assert!(Counts::now().launches >= before.launches + 5000);
        }
    });
}

#[test]
fn rows_of_an_open_len_do_without_a_workspace_that_is_missing_or_short() {
    use mvn_runtime::half::f16;
    with_stand_in(&[], || {
        let (context, len) = (cuda::open(0).unwrap(), 1 << 23);
        let prepared = Norm::layer().prepare(&context, &Layout::new(DType::F16, &[2, ANY])).unwrap();
        let wanted = prepared.workspace_bytes(None, Some(len)).unwrap();
        let launches = |bytes: Option<usize>| {
            let ([x, y], before) = ([1, 2].map(|place| Raw::<f16>::new(place << 44, 2 * len)), Counts::now());
            let workspace = bytes.map(|bytes| Raw::<u8>::new(3 << 44, bytes));
            let args = workspace.into_iter().fold(Args::new().x(x).y(y).len(len), Args::workspace);
            // SAFETY: the stand-in touches no memory.
            unsafe { prepared.launch_raw(null_mut(), args) }.unwrap();
            Counts::now().launches - before.launches
        };
        assert_eq!([None, Some(wanted - 1), Some(wanted)].map(launches), [1, 1, 2]);
    });
}
