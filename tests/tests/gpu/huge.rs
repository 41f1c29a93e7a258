//! The huge cases, whole. They need 28 GB of the GPU's memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mvn_runtime::DType::BF16;
use mvn_runtime::cudarc::driver::{CudaSlice, CudaStream};
use mvn_runtime::{Error, Role};
use mvn_tests::huge::{self, PERIOD};
use mvn_tests::{Buffers, Case, Verdict, judge, judge_set, number};

use crate::card::{context, shared, with_slice, workspace};

/// `bytes` of `period` over and over.
fn repeated(stream: &Arc<CudaStream>, period: &[u8], bytes: usize) -> Result<CudaSlice<u8>, Error> {
    let (mut slice, mut filled) = (stream.alloc_zeros(bytes)?, period.len().min(bytes));
    stream.memcpy_htod(&period[..filled], &mut slice.slice_mut(..filled))?;
    while filled < bytes {
        let more = filled.min(bytes - filled);
        let (done, mut rest) = slice.split_at_mut(filled);
        stream.memcpy_dtod(&done.slice(..more), &mut rest.slice_mut(..more))?;
        filled += more;
    }
    Ok(slice)
}

/// Judges the first and last sets, and those round the offsets 2³⁰, 2³¹ and 2³².
fn run(case: &Case) -> Result<Verdict, Error> {
    let (stream, walks) = (context().new_stream()?, case.walks());
    let (prepared, y_walk) = (case.norm().prepare(&context(), &case.layout())?, &walks[&Role::Y]);
    let (mut periods, mut inputs) = (BTreeMap::new(), Vec::new());
    for (&role, walk) in walks.iter().filter(|(role, _)| !role.is_output()) {
        let period = periods.entry(role).or_insert(huge::period(role, walk.dtype));
        inputs.push((role, walk.dtype, repeated(&stream, period, walk.span() * walk.dtype.bytes())?));
    }
    let size = y_walk.dtype.bytes();
    let (mut y, mut workspace) =
        (stream.alloc_zeros::<u8>(y_walk.span() * size)?, workspace(&stream, &prepared, case)?);
    let args = inputs.iter().fold(case.args(), |args, (role, dtype, slice)| args.input_bytes(*role, *dtype, slice));
    prepared.launch(&stream, args.output_bytes(Role::Y, y_walk.dtype, &mut y).workspace(&mut workspace))?;

    let near = |offset: usize| [0, 1].map(|before| (offset / y_walk.len).saturating_sub(before).min(y_walk.sets - 1));
    let mut sets = [0, 1 << 30, 1 << 31, 1 << 32, usize::MAX].map(near).concat();
    sets.sort_unstable();
    sets.dedup();
    for set in sets {
        let Range { start, end } = y_walk.set(set)(0).offset..y_walk.set(set)(y_walk.len - 1).offset + 1;
        let stored = stream.clone_dtoh(&y.slice(start * size..end * size))?;
        stream.synchronize()?;
        let read = |role, offset: usize| match role {
            Role::Y => Some(number::read(y_walk.dtype, &stored, offset - start)),
            _ => periods.get(&role).map(|period| number::read(walks[&role].dtype, period, offset % PERIOD)),
        };
        if let wrong @ Err(_) = judge_set(case, &walks, set, 0..y_walk.len, &read) {
            return Ok(wrong);
        }
    }
    Ok(Ok(()))
}

/// Repeats a backward case along axis 0 until it passes 2³² elements, and judges the repeats round those offsets.
///
/// They number a power of two, so that dscale and dbias can be divided by that without rounding.
fn run_repeated(part: &Case) -> Result<Verdict, Error> {
    let repeats = (1usize << 32).div_ceil(part.elements()).next_power_of_two();
    let (whole, before) = (part.clone().with_batch(part.shape()[0] * repeats), Buffers::new(part));
    let (stream, walks) = (context().new_stream()?, whole.walks());
    let prepared = whole.norm().prepare(&context(), &whole.layout())?;
    let (mut slices, mut workspace) = (BTreeMap::new(), workspace(&stream, &prepared, &whole)?);
    for (&role, buffer) in &before.0 {
        slices.insert(role, repeated(&stream, buffer.bytes(), walks[&role].span() * buffer.dtype.bytes())?);
    }
    let add = |args, (&role, slice)| with_slice(args, role, walks[&role].dtype, slice);
    prepared.launch(&stream, slices.iter_mut().fold(whole.args(), add).workspace(&mut workspace))?;

    let mut after = before.clone();
    for role in [Role::Dscale, Role::Dbias] {
        let (sums, buffer) = (stream.clone_dtoh(&slices[&role])?, after.0.get_mut(&role).expect("the case has it"));
        stream.synchronize()?;
        for at in 0..walks[&role].span() {
            number::write(BF16, buffer.bytes_mut(), at, number::read(BF16, &sums, at) / repeats as f64);
        }
    }
    for repeat in [0, 1 << 31, 1 << 32, usize::MAX].map(|offset| (offset / part.elements()).min(repeats - 1)) {
        let dx = after.0.get_mut(&Role::Dx).expect("the case has it").bytes_mut();
        stream.memcpy_dtoh(&slices[&Role::Dx].slice(repeat * dx.len()..(repeat + 1) * dx.len()), dx)?;
        stream.synchronize()?;
        if let Err(wrong) = judge(part, &before, &after) {
            return Ok(Err(format!("{wrong}, in repeat {repeat}")));
        }
    }
    Ok(Ok(()))
}

/// One at a time, for the sake of memory.
#[test]
#[ignore = "needs a GPU"]
fn huge_cases() {
    let _turn = shared();
    let forward = huge::many_sets().into_iter().chain([huge::huge_row()]).map(|case| (run(&case), case.name));
    // With an odd batch, an offset that wraps at a power of two meets other values.
    let parts = [
        Case::layer("backward rows", BF16, &[33, 4096]),
        Case::layer("backward long rows", BF16, &[33, 1 << 15]),
        Case::planar("backward planar groups", BF16, &[33, 64, 256], 32),
        Case::interleaved("backward interleaved groups", BF16, &[33, 16, 16, 64], 32),
    ];
    let backward = parts.map(|part| (run_repeated(&part.clone().affine().backward()), part.name));
    let failures: Vec<_> = forward.chain(backward).filter(|(outcome, _)| *outcome != Ok(Ok(()))).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}
