//! Every specimen under each of compute-sanitizer's tools. A tool must also find a fault that is planted for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use mvn_codegen::Embedded;
use mvn_runtime::DType::{F16, F32, I8};
use mvn_runtime::cuda::Prepared;
use mvn_runtime::cudarc::driver::{CudaSlice, CudaStream, result};
use mvn_runtime::{Error, Role, SpecError, Step};
use mvn_tests::formula::{self, FormulaCase, Memory};
use mvn_tests::{Buffers, Case, each, judge, process, specimen, table};

use crate::card::{Card, context, shared, with_slice};

/// Set in the process that runs the planted fault.
const PLANTED: &str = "MVN_TEST_PLANTED";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    ShortX,
    UnwrittenX,
    /// The first text is replaced by the second throughout the PTX.
    Edit(&'static str, &'static str),
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn memcheck() {
    sanitize(&["memcheck", "--padding", "256"], Fault::ShortX, "Invalid __global__ read");
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn initcheck() {
    sanitize(&["initcheck"], Fault::UnwrittenX, "Uninitialized __global__ memory read");
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn racecheck() {
    sanitize(&["racecheck"], Fault::Edit("bar.sync 0;", ""), "Race reported");
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn synccheck() {
    // Half of each warp waits at a barrier of its own.
    let diverged = "{ .reg .pred %odd; .reg .b32 %lane; mov.u32 %lane, %laneid; setp.lt.u32 %odd, %lane, 16; \
                    @%odd bar.warp.sync 0xffff0000; @%odd bar.sync 0; @!%odd bar.sync 0; }";
    sanitize(&["synccheck"], Fault::Edit("bar.sync 0;", diverged), "Barrier error");
}

fn sanitize(tool: &[&str], fault: Fault, report: &str) {
    if std::env::var_os(PLANTED).is_some() {
        // The tool may end the launch. Either way the test passes, so that only the tool can fail the process.
        return println!("{:?}", run_with(fault).map(drop));
    }
    if process::is_child() {
        each(&formulas(), |case| {
            let before = Memory::new(case);
            formula::judge(case, &before, &run_formula(case, &before).unwrap()).map(drop)
        });
        each(&backward_formulas(), |case| {
            let Some([forward, before]) = formula::before_backward(&Card::new(), case)? else { return Ok(()) };
            formula::judge_gradients(case, &forward, &before, &run_formula(case, &before).unwrap()).map(drop)
        });
        return each(&cases(), |case| {
            let (prepared, before) = (Card::new().prepare(case).unwrap(), Buffers::new(case));
            judge(case, &before, &run(&prepared, case, &before, None).unwrap())
        });
    }
    let _turn = shared();
    let tool = [&["compute-sanitizer", "--error-exitcode", "1", "--print-limit", "8", "--tool"], tool].concat();
    let (succeeded, text) = process::outcome(process::rerun(&tool).env(PLANTED, "1"));
    let clean = process::passes(&mut process::rerun(&tool));
    assert!(clean.contains("SUMMARY: 0 "), "{clean}");
    assert!(!succeeded && text.contains(report), "the planted fault was not found:\n{text}");
    println!("{clean}");
}

/// Outputs are dense, since the tool would object to copying their unwritten gaps.
fn cases() -> Vec<Case> {
    let fused = |case: Case| case.affine().statistics().full(Role::Residual, F32).full(Role::Sum, F32);
    let in_steps = |name| {
        let steps = [Step::Moments, Step::Merge(3), Step::Apply];
        steps.map(|step| Case { step, ..specimen::named(name, F16) }.named(format_args!("{step:?}")))
    };
    let forward = specimen::in_some_type(0).into_iter().map(fused);
    let steps = ["cluster rows", "split rows", "interleaved split"].into_iter().flat_map(in_steps);
    let quantized = ["wide rows", "streaming rows"].map(|name| specimen::named(name, F16).full(Role::Y, I8));
    let opened = table::request_sizes().into_iter().filter(|case| case.opened && case.elements() > 30_000).step_by(3);
    let transposed = table::mixed_layouts().into_iter().step_by(7);
    forward
        .chain(steps)
        .chain(quantized)
        .chain(opened)
        .chain(transposed)
        .chain(specimen::cycling_types(1, specimen::backward))
        .collect()
}

/// One over each specimen, with dense outputs.
fn formulas() -> Vec<FormulaCase> {
    let cases = specimen::in_some_type(2).into_iter().zip(0..).map(|(norm, seed)| FormulaCase::over(&norm, seed));
    cases.filter(has_its_instructions).collect()
}

/// One over every other specimen, and those of models.
fn backward_formulas() -> Vec<FormulaCase> {
    let norms = specimen::cycling_types(2, specimen::backward).into_iter().step_by(2);
    let random = norms.zip(0..).map(|(norm, seed)| FormulaCase::backward_over(&norm, seed, false));
    random.chain(formula::training(2, 9, 256)).filter(has_its_instructions).collect()
}

fn has_its_instructions(case: &FormulaCase) -> bool {
    !matches!(case.plan(&Card::new().gpu, None), Err(Error::Spec(SpecError::OldGpu { .. })))
}

fn run_with(fault: Fault) -> Result<Buffers, Error> {
    let case = Case { block: Some(128), ..Case::layer("rows", F32, &[4, 4096]) };
    let problem = case.problem()?;
    let mut targets = Embedded::for_targets(&problem, &[75])?;
    if let Fault::Edit(right, wrong) = fault {
        targets[0].ptx = targets[0].ptx.replace(right, wrong).into();
    }
    // SAFETY: the edits change how threads wait for each other, and no address.
    let prepared = unsafe { Prepared::embedded(&context(), problem, &targets) }?;
    run(&prepared, &case, &Buffers::new(&case), Some(fault))
}

/// Unlike in the other tests, buffers have no guards, and nothing is written to outputs or the workspace beforehand.
fn run(prepared: &Prepared, case: &Case, before: &Buffers, fault: Option<Fault>) -> Result<Buffers, Error> {
    let (stream, mut slices) = (context().new_stream()?, BTreeMap::new());
    for (&role, buffer) in &before.0 {
        let (bytes, planted) = (buffer.bytes(), fault.filter(|_| role == Role::X));
        let owned = bytes.len() - if planted == Some(Fault::ShortX) { 4 } else { 0 };
        let mut slice = allocate(&stream, owned, bytes.len())?;
        if !role.is_output() && planted != Some(Fault::UnwrittenX) {
            stream.memcpy_htod(&bytes[..owned], &mut slice)?;
        }
        slices.insert(role, slice);
    }
    let needed = prepared.workspace_bytes(None, None)?;
    let mut workspace = allocate(&stream, needed.max(1), needed)?;
    let add = |args, (&role, slice)| with_slice(args, role, before.0[&role].dtype, slice);
    prepared.launch(&stream, slices.iter_mut().fold(case.args(), add).workspace(&mut workspace))?;

    let mut after = before.clone();
    for (role, buffer) in after.0.iter_mut().filter(|(role, _)| role.is_output()) {
        stream.memcpy_dtoh(&slices[role], buffer.bytes_mut())?;
    }
    stream.synchronize()?;
    Ok(after)
}

/// Likewise.
fn run_formula(case: &FormulaCase, before: &Memory) -> Result<Memory, Error> {
    let (prepared, stream, mut slices) =
        (Card::new().prepare_formula(case, None)?, context().new_stream()?, Vec::new());
    for region in &before.regions {
        let mut slice = allocate(&stream, region.buffer.range.len(), region.buffer.range.len())?;
        if !region.is_output {
            stream.memcpy_htod(region.buffer.bytes(), &mut slice)?;
        }
        slices.push(slice);
    }
    let needed = prepared.workspace_bytes(None, None)?;
    let mut workspace = allocate(&stream, needed.max(1), needed)?;
    let args = before.regions.iter().zip(&mut slices).fold(case.args(None), |args, (it, slice)| match it.is_output {
        true => args.output_bytes_of(&it.name, it.buffer.dtype, slice),
        false => args.input_bytes_of(&it.name, it.buffer.dtype, &*slice),
    });
    prepared.launch(&stream, args.workspace(&mut workspace))?;

    let mut after = before.clone();
    for (region, slice) in after.regions.iter_mut().zip(&slices).filter(|(region, _)| region.is_output) {
        stream.memcpy_dtoh(slice, region.buffer.bytes_mut())?;
    }
    stream.synchronize()?;
    Ok(after)
}

/// An allocation of its own, outside cudarc's pool, of `owned` bytes. The slice claims `len` of them.
fn allocate(stream: &Arc<CudaStream>, owned: usize, len: usize) -> Result<CudaSlice<u8>, Error> {
    // SAFETY: only the planted fault claims more than it owns, to be read under memcheck, which stops that.
    Ok(unsafe { stream.upgrade_device_ptr(result::malloc_sync(owned)?, len) })
}
