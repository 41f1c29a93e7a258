//! A call through the macro neither parses nor prepares. A launch passes its arguments on by the same code.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use mvn_runtime::{Args, Cpu, mvn_kernel};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

mvn_kernel! {
    struct Options { norm: rms, dtype: f32, len: 2, arch: sm_90 }
    struct Written { formula: { y = rms(x) }, dtype: f32, len: 2, arch: sm_90 }
}

fn allocations_of_second(call: impl Fn(&mut [f32])) -> usize {
    call(&mut [0.0; 2]);
    let before = ALLOCATIONS.get();
    call(&mut [0.0; 2]);
    ALLOCATIONS.get() - before
}

#[test]
fn a_later_call_allocates_only_what_a_prepared_operation_does() {
    let (x, epsilon) = (&[3f32, 4.0], 1e-5);
    let prepared = Options::norm().prepare(&Cpu, &Options::layout()).unwrap();
    assert_eq!(
        allocations_of_second(|y| Options::run_on_cpu(OptionsArgs { x, y, epsilon }).unwrap()),
        allocations_of_second(|y| prepared.run(Args::new().x(x).y(y)).unwrap()),
    );
    let formula = Written::formula();
    let prepared = Written::norm().prepare(&Cpu, &Written::layout()).unwrap();
    assert_eq!(
        allocations_of_second(|y| Written::run_on_cpu(WrittenArgs { x, y, epsilon }).unwrap()),
        allocations_of_second(|y| prepared.run(Args::of(formula).x(x).y(y)).unwrap()),
    );
}
