//! Mistakes that only a launch on a GPU can make. Each gives a typed error, and writes nothing.

use mvn_codegen::Embedded;
use mvn_runtime::DType::F32;
use mvn_runtime::cuda::{self, Prepared, Raw};
use mvn_runtime::{Args, Error, Role};
use mvn_tests::{Buffers, Case, Device, specimen};

use crate::card::{Call, Card, context, shared};

#[test]
#[ignore = "needs a GPU"]
fn bad_raw_buffers_are_refused() {
    let _turn = shared();
    let case = Case::layer("rows", F32, &[4, 64]);
    let (prepared, before) = (Card::new().prepare(&case).unwrap(), Buffers::new(&case));
    let mut call = Call::upload(&context().new_stream().unwrap(), &prepared, &case, &before).unwrap();
    let (x, y) = (call.address(Role::X), call.address(Role::Y));
    let launch = |y: u64, len| {
        let args = Args::new().x(Raw::<f32>::new(x, 256)).y(Raw::<f32>::new(y, len));
        // SAFETY: every y lies within a buffer of `call` or its guard, and `call` uses them on this stream alone.
        unsafe { prepared.launch_raw(call.stream.cu_stream(), args) }.unwrap_err()
    };
    assert_eq!(launch(x + 16, 256), Error::Overlap { output: Role::Y, other: Role::X });
    assert_eq!(launch(y + 2, 256), Error::Misaligned { role: Role::Y, address: y + 2, dtype: F32 });
    assert_eq!(launch(y, 255), Error::TooShort { role: Role::Y, given: 255, needed: 256 });
    assert!(call.download().unwrap() == before, "a refused call wrote something");
}

#[test]
#[ignore = "needs a GPU"]
fn a_missing_or_short_workspace_is_refused() {
    let _turn = shared();
    let (case, stream) = (specimen::named("split rows", F32), context().new_stream().unwrap());
    let (prepared, before) = (Card::new().prepare(&case).unwrap(), Buffers::new(&case));
    let needed = prepared.workspace_bytes(None, None).unwrap() as u64;
    let mut call = Call::upload(&stream, &prepared, &case, &before).unwrap();
    assert_eq!(prepared.launch(&stream, call.views().0.args()), Err(Error::NoWorkspace { needed }));
    let mut short = stream.alloc_zeros::<u8>(needed as usize - 1).unwrap();
    assert_eq!(
        prepared.launch(&stream, call.views().0.args().workspace(&mut short)),
        Err(Error::TooShort { role: Role::Workspace, given: needed - 1, needed })
    );
    assert!(call.download().unwrap() == before, "a refused call wrote something");
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_jit_returns_the_drivers_log() {
    let _turn = shared();
    let case = Case::layer("rows", F32, &[4, 64]);
    let problem = case.problem().unwrap();
    let mut targets = Embedded::for_targets(&problem, &[75]).unwrap();
    targets[0].ptx = targets[0].ptx.replacen("ret;", "nonsense;", 1).into();
    // SAFETY: the text differs from the generated one only in that it cannot compile.
    match unsafe { Prepared::embedded(&context(), problem, &targets) } {
        Err(Error::Jit { log, .. }) => assert!(log.contains("line") && log.contains("error"), "{log}"),
        other => panic!("{:?}", other.map(drop)),
    }
    Card::new().outputs(&case).expect("the context is still usable");
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_that_is_not_there_is_refused() {
    assert!(matches!(cuda::open(1000), Err(Error::NoGpu { ordinal: 1000, count: 1.. })));
}
