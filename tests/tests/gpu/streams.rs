//! Launches among other launches: chains, reused scratch, graphs and threads.

use std::sync::Barrier;

use mvn_codegen::Embedded;
use mvn_runtime::DType::{F16, F32};
use mvn_runtime::cuda::{Prepared, Raw};
use mvn_runtime::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use mvn_runtime::{Activation, Args, Role};
use mvn_tests::data::{Data, noise};
use mvn_tests::{Bend, Buffers, Case, Device, each, judge, specimen};

use crate::card::{Call, Card, alone, context, shared};

/// A plan of each kind: one launch, a cluster, two launches with a workspace, and a cooperative launch. The last of
/// those fills the GPU, so that two of them cannot run at once.
fn plans() -> Vec<Case> {
    let names = [
        "wide rows",
        "cluster rows",
        "split rows",
        "interleaved cluster",
        "interleaved split",
        "interleaved cooperative",
    ];
    let filling = Case::layer("a row across the GPU", F32, &[1, 9 << 18]);
    names.map(|name| specimen::named(name, F32)).into_iter().chain([filling]).map(Case::affine).collect()
}

/// Each launch adds a residual to the last one's output and only centres it, so no launch's work fades away. Launches
/// are raw: cudarc's events between them would keep them from overlapping.
#[test]
#[ignore = "needs a GPU"]
fn a_chain_of_1000_dependent_launches() {
    const LAUNCHES: usize = 1000;
    let _turn = alone();
    let large = [
        Case::layer("decode", F32, &[32, 4096]),
        Case::layer("many rows", F32, &[600, 1024]),
        Case::layer("one long row", F32, &[1, 1 << 20]),
        Case::interleaved("image", F32, &[1, 4096, 64], 8),
    ];
    let link = |case: Case| {
        let case = Case { variance: false, ..case }
            .with(|case| case.tensors.retain(|role, _| !matches!(role, Role::Scale | Role::Bias)));
        case.full(Role::Residual, F32)
    };
    each(&plans().into_iter().chain(large).map(link).collect::<Vec<_>>(), |case| {
        let (prepared, stream) = (Card::new().prepare(case).unwrap(), context().new_stream().unwrap());
        let chain = |waits: bool| {
            let mut call = Call::upload(&stream, &prepared, case, &Buffers::new(case)).unwrap();
            let [mut x, mut y, residual] = [Role::X, Role::Y, Role::Residual].map(|role| call.raw::<f32>(role));
            let workspace = call.raw_workspace();
            for _ in 0..LAUNCHES {
                let args = Args::new().x(x).residual(residual).y(y).workspace(workspace);
                // SAFETY: `call` keeps the buffers, uses them on this stream alone, and waits for it in `download`.
                unsafe { prepared.launch_raw(stream.cu_stream(), args) }.unwrap();
                if waits {
                    stream.synchronize().unwrap();
                }
                (x, y) = (y, x);
            }
            call.download().unwrap()
        };
        let (overlapped, serial) = (chain(false), chain(true));
        overlapped
            .same_bits(&serial)
            .map_err(|difference| format!("{difference} when launches wait for each other"))?;
        // The last launch read y's buffer and wrote x's.
        let last = case.clone().x(Data::listed(overlapped.0[&Role::Y].values().collect()));
        let (before, mut after) = (Buffers::new(&last), Buffers::new(&last));
        after.0.get_mut(&Role::Y).unwrap().bytes_mut().copy_from_slice(overlapped.0[&Role::X].bytes());
        judge(&last, &before, &after)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn reused_scratch_gives_the_same_bits_200_times() {
    let _turn = shared();
    let large = [
        Case::layer("reused scratch", F32, &[2048, 4096]),
        Case::layer("long rows", F32, &[2, 1 << 20]),
        Case::interleaved("groups", F32, &[2, 4096, 128], 32),
    ];
    let cases: Vec<_> = plans().into_iter().chain(large).map(|case| case.x(Data::normal(100.0, 1.0))).collect();
    same_bits_200_times(&cases);
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_have_the_same_bits_200_times() {
    let _turn = shared();
    let silu = |case: Case| Case { activation: Some(Activation::Silu), ..case };
    let large = [
        Case::layer("rows", F32, &[2048, 768]),
        Case::layer("long rows", F16, &[24, 1 << 15]),
        silu(Case::planar("planar groups", F16, &[4, 320, 32, 32], 32)),
        silu(Case::interleaved("interleaved groups", F16, &[4, 32, 32, 320], 32)),
        Case::interleaved("split groups", F32, &[1, 192, 192, 32], 4),
    ];
    // In f32, dscale and dbias show any change in the order of their sums.
    let wide = |case: Case, role| case.edit(role, |gradient| gradient.dtype = F32);
    same_bits_200_times(
        &large.map(|case| [Role::Dscale, Role::Dbias].into_iter().fold(case.affine().backward(), wide)),
    );
}

/// Outputs are poisoned before each run, and the workspace before every other one.
fn same_bits_200_times(cases: &[Case]) {
    each(cases, |case| {
        let (prepared, stream, before) =
            (Card::new().prepare(case).unwrap(), context().new_stream().unwrap(), Buffers::new(case));
        let mut call = Call::upload(&stream, &prepared, case, &before).unwrap();
        call.launch().unwrap();
        let first = call.download().unwrap();
        judge(case, &before, &first)?;
        let outputs = before.0.iter().filter(|(role, _)| role.is_output());
        let mut outputs: Vec<_> =
            outputs.map(|(&role, buffer)| (role, stream.clone_htod(buffer.whole()).unwrap(), buffer.clone())).collect();
        (1..200).try_for_each(|run| {
            outputs.iter().for_each(|(role, poison, _)| stream.memcpy_dtod(poison, call.slice(*role)).unwrap());
            if run % 2 == 0 {
                call.workspace = crate::card::workspace(&stream, &prepared, case).unwrap();
            }
            call.launch().unwrap();
            outputs.iter_mut().try_for_each(|(role, _, output)| {
                stream.memcpy_dtoh(&*call.slice(*role), output.whole_mut()).unwrap();
                stream.synchronize().unwrap();
                (*output == first.0[role]).then_some(()).ok_or(format!("{role} has other bits in run {run}"))
            })
        })
    });
}

/// Turns cudarc's events off while it lives: a capture cannot wait for an event from outside it.
struct Untracked;

impl Untracked {
    fn new() -> Self {
        // SAFETY: the test has the GPU to itself, and uses one stream.
        unsafe { context().disable_event_tracking() };
        Self
    }
}

impl Drop for Untracked {
    fn drop(&mut self) {
        // SAFETY: the buffers that were made without events are gone.
        unsafe { context().enable_event_tracking() };
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_replay_on_new_data_and_can_be_captured_again() {
    let (_turn, _untracked) = (alone(), Untracked::new());
    let stream = context().new_stream().unwrap();
    for case in plans() {
        let prepared = Card::new().prepare(&case).unwrap();
        for capture in 0..2 {
            let mut call = Call::upload(&stream, &prepared, &case, &Buffers::new(&case)).unwrap();
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
            let launched = call.launch().and_then(|()| call.launch());
            let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
            launched.unwrap();
            let graph = graph.unwrap().expect("something was captured");
            for replay in 0..3 {
                let case = case.clone().x(Data::new(move |at| 5.0 + noise([capture, replay, at.offset])));
                let before = Buffers::new(&case);
                call.refill(&before).unwrap();
                graph.launch().unwrap();
                assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()), "{}", case.name);
            }
        }
    }
    context().synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_may_be_loaded_and_unloaded_during_a_capture() {
    let (_turn, _untracked) = (alone(), Untracked::new());
    let (case, stream) = (Case::layer("rows", F32, &[8, 1000]), context().new_stream().unwrap());
    let (prepared, before, problem) =
        (Card::new().prepare(&case).unwrap(), Buffers::new(&case), case.problem().unwrap());
    let targets = Embedded::for_targets(&problem, &[75]).unwrap();
    // SAFETY: the targets are this problem's. Embedded kernels are not cached, so the drop unloads them.
    let load_and_unload = || drop(unsafe { Prepared::embedded(&context(), problem.clone(), &targets) }.unwrap());
    let mut call = Call::upload(&stream, &prepared, &case, &before).unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    load_and_unload();
    std::thread::scope(|scope| scope.spawn(load_and_unload).join()).unwrap();
    let launched = call.launch();
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    launched.unwrap();
    graph.unwrap().expect("something was captured").launch().unwrap();
    assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_fresh_thread_needs_no_setup() {
    let _turn = shared();
    for case in plans() {
        let (prepared, before) = (Card::new().prepare(&case).unwrap(), Buffers::new(&case));
        let mut call = Call::upload(&context().new_stream().unwrap(), &prepared, &case, &before).unwrap();
        std::thread::scope(|scope| scope.spawn(|| call.launch()).join()).unwrap().unwrap();
        assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()), "{}", case.name);
    }
}

/// They share one prepared operation, and each owns a workspace.
#[test]
#[ignore = "needs a GPU"]
fn eight_threads_launch_at_once_on_their_own_streams() {
    let _turn = shared();
    for case in plans() {
        let (prepared, start) = (Card::new().prepare(&case).unwrap(), Barrier::new(8));
        let work = |thread: usize| {
            start.wait();
            let case = case.clone().x(Data::normal(10.0 * thread as f64, 1.0 + thread as f64));
            let (stream, before) = (context().new_stream().unwrap(), Buffers::new(&case));
            let mut owning = prepared.clone().with_workspace(&stream).unwrap();
            let mut call = Call::upload(&stream, &prepared, &case, &before).unwrap();
            for _ in 0..100 {
                owning.launch(&stream, call.views().0.args()).unwrap();
            }
            assert_eq!(judge(&case, &before, &call.download().unwrap()), Ok(()), "{}", case.name);
        };
        std::thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    }
}

/// The raw form of a launch in place is one pointer under both roles.
#[test]
#[ignore = "needs a GPU"]
fn a_raw_launch_gives_what_a_safe_one_does() {
    let _turn = shared();
    let case = Case { bend: Bend::None, ..specimen::named("odd peeled rows", F16) }.overwriting(Role::X);
    let (prepared, stream) = (Card::new().prepare(&case).unwrap(), context().default_stream());
    let mut call = Call::upload(&stream, &prepared, &case, &Buffers::new(&case)).unwrap();
    let both: Raw<mvn_runtime::half::f16> = call.raw(Role::Y);
    // SAFETY: `call` keeps the buffer, uses it on this stream alone, and waits for it in `download`.
    unsafe { prepared.launch_raw(stream.cu_stream(), Args::new().x(both).y(both)) }.unwrap();
    assert_eq!(call.download().unwrap().same_bits(&Card::new().outputs(&case).unwrap()), Ok(()));
}
