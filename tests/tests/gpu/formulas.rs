//! Formulas on the GPU. `PROPTEST_CASES` sets how many random ones.

use mvn_runtime::DType::F32;
use mvn_runtime::cuda::{Prepared, Raw};
use mvn_runtime::cudarc::driver::DevicePtr;
use mvn_runtime::{Args, Error, Formula, Layout, Norm};
use mvn_tests::formula::{self, Device, FormulaCase, Memory, check_all_gradients, small_backward_cases};
use mvn_tests::random::{LARGE, config};
use mvn_tests::{Bend, Case};

use crate::card::{Card, WORKSPACE_GUARD, assert_guards_hold, context, shared, workspace};

impl Card {
    pub fn prepare_formula(&self, case: &FormulaCase, samples: Option<usize>) -> Result<Prepared, Error> {
        let (problem, plan) = case.plan(&self.gpu, samples)?;
        // SAFETY: the plan is this problem's, and the simulator has the same plans to check.
        unsafe { Prepared::with_plan(&context(), problem, plan) }
    }
}

impl Device for Card {
    fn run_formula(&self, case: &FormulaCase, memory: &mut Memory) -> Result<(), Error> {
        let (prepared, stream) = (self.prepare_formula(case, memory.samples)?, context().new_stream()?);
        let uploads = memory.regions.iter().map(|region| stream.clone_htod(region.buffer.whole()));
        let (mut slices, mut guarded) =
            (uploads.collect::<Result<Vec<_>, _>>()?, workspace(&stream, &prepared, &case.frame)?);
        {
            let views =
                memory.regions.iter().zip(&mut slices).map(|(it, slice)| slice.slice_mut(it.buffer.range.clone()));
            let mut views: Vec<_> = views.collect();
            let args = memory.regions.iter().zip(&mut views).fold(case.args(memory.samples), |args, (region, view)| {
                match region.is_output {
                    true => args.output_bytes_of(&region.name, region.buffer.dtype, view),
                    false => args.input_bytes_of(&region.name, region.buffer.dtype, &*view),
                }
            });
            let mut workspace = guarded.slice_mut(WORKSPACE_GUARD..guarded.len() - WORKSPACE_GUARD);
            prepared.launch(&stream, args.workspace(&mut workspace))?;
        }
        for (region, slice) in memory.regions.iter_mut().zip(&slices) {
            stream.memcpy_dtoh(slice, region.buffer.whole_mut())?;
        }
        assert_guards_hold(&stream, &guarded, &case.frame)
    }
}

#[test]
#[ignore = "needs a GPU"]
fn thousands_of_random_ones() {
    let _turn = shared();
    assert!(formula::check_all(&Card::new(), &formula::small_cases(10, config(3072).cases)) > 0.95);
}

#[test]
#[ignore = "needs a GPU"]
fn random_ones_as_for_older_gpus() {
    let _turn = shared();
    for sm in [75, 80] {
        formula::check_all(&Card::as_old_as(sm), &formula::small_cases(sm.into(), 192));
    }
}

/// Here the planner itself chooses clusters, stashes, splits and cooperative launches.
#[test]
#[ignore = "needs a GPU"]
fn large_random_ones() {
    let (_turn, mut cases) = (shared(), formula::cases(0..128, LARGE));
    for case in &mut cases {
        case.frame = Case { bend: Bend::None, block: None, ..case.frame.clone() };
    }
    formula::check_all(&Card::new(), &cases);
}

#[test]
#[ignore = "needs a GPU"]
fn batch_invariance() {
    let _turn = shared();
    formula::batch_invariance(&Card::new(), formula::small_cases(11, 288));
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_of_random_ones() {
    let _turn = shared();
    assert!(check_all_gradients(&Card::new(), &small_backward_cases(30, config(720).cases)) > 0.5);
    for sm in [75, 80] {
        check_all_gradients(&Card::as_old_as(sm), &small_backward_cases(sm.into(), 72));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_of_large_random_ones() {
    let (_turn, mut cases) = (shared(), formula::backward_cases(0..48, LARGE / 4));
    for case in &mut cases {
        case.frame = Case { bend: Bend::None, block: None, ..case.frame.clone() };
    }
    check_all_gradients(&Card::new(), &cases);
}

/// The last sizes have enough rows for turns.
#[test]
#[ignore = "needs a GPU"]
fn gradients_of_written_ones() {
    let _turn = shared();
    let training =
        [(2, 9, 256), (2, 70, 4096), (4, 1031, 384)].map(|(n, tokens, width)| formula::training(n, tokens, width));
    let broadcasts =
        [formula::every_broadcast(2, 5, 3), formula::every_broadcast(3, 300, 8), formula::over_tokens(3, 3001)];
    let exact = [training.concat(), broadcasts.concat()].concat();
    let open = |case: &FormulaCase| FormulaCase { frame: Case { opened: true, ..case.frame.clone() }, ..case.clone() };
    let opened = exact.iter().map(open).collect();
    assert!(check_all_gradients(&Card::new(), &[exact, opened].concat()) > 0.7);
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_have_the_same_bits_again_and_alone() {
    let _turn = shared();
    formula::repeatability(&Card::new(), &[small_backward_cases(31, 72), formula::training(4, 1031, 384)].concat());
    formula::batch_invariance(&Card::new(), small_backward_cases(32, 72));
}

#[test]
#[ignore = "needs a GPU"]
fn functions_keep_their_bounds() {
    let _turn = shared();
    formula::functions_keep_their_bounds(&Card::new(), 1 << 22);
    formula::functions_keep_their_bounds(&Card::as_old_as(75), 1 << 16);
    formula::nothing_is_folded(&Card::new());
}

/// Each row holds q, k and v. The call replaces q, writes k, and must leave v alone.
#[test]
#[ignore = "needs a GPU"]
fn outputs_side_by_side_in_one_buffer() {
    const ROWS: usize = 5;
    const LEN: usize = 64;
    let (_turn, stream) = (shared(), context().new_stream().unwrap());
    let formula: Formula = "q = rms(x, 0); k = x + v".parse().unwrap();
    let layout = Layout::default().input("x", F32, &[ROWS, LEN]).input("v", F32, &[ROWS, LEN]);
    let layout = ["x", "v", "q", "k"].iter().fold(layout, |layout, name| layout.strides_of(name, &[3 * LEN, 1]));
    let prepared = Norm::layer().formula(&formula).prepare(&context(), &layout).unwrap();
    let packed = |values: fn(f32) -> [f32; 3]| -> Vec<f32> {
        (0..ROWS).flat_map(|row| values(row as f32)).flat_map(|value| [value; LEN]).collect()
    };
    let buffer = stream.clone_htod(&packed(|row| [-2.0, f32::NAN, row])).unwrap();
    let start = buffer.device_ptr(&stream).0;
    let [q, k, v] = [0, 1, 2].map(|part| Raw::<f32>::new(start + (4 * part * LEN) as u64, (3 * ROWS - part) * LEN));
    let args = Args::of(&formula).input("x", q).input("v", v).output("q", q).output("k", k);
    // SAFETY: every part lies within `buffer`, which only this stream uses, and which outlives the copy below.
    unsafe { prepared.launch_raw(stream.cu_stream(), args) }.unwrap();
    let written = stream.clone_dtoh(&buffer).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(written, packed(|row| [-1.0, row - 2.0, row]));
}
