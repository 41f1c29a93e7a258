//! Runs the backward step of a formula's case, and holds its gradients to the bound.

use std::sync::Mutex;

use mvn_runtime::{ANY, DType, Error};

use super::buffers::Memory;
use super::case::FormulaCase;
use super::device::{Device, outcome};
use super::judge::{judge, wrote_only_its_results};
use super::reverse::Point;
use crate::terms::{Bound, LONG_SET};
use crate::{Verdict, each};

/// The memory of the forward call, and that of the backward call before it is made. `None` if the GPU is too old.
///
/// If the backward step reads anything that the forward step writes, the same device makes that call, and is judged.
pub fn before_backward(device: &dyn Device, case: &FormulaCase) -> Result<Option<[Memory; 2]>, String> {
    let listed = case.norm().inputs(&case.layout()).map_err(|error: Error| error.to_string())?;
    let is_listed = |name: &str| listed.iter().any(|(listed, ..)| listed == name);
    let (forward, before) = (case.forward(), Memory::new(case));
    let mut after = before.clone();
    if before.regions.iter().any(|region| region.is_output && is_listed(&region.name)) {
        let blame = |why| format!("in the forward step, {why}");
        let Some(written) = outcome(device, &forward, &before).map_err(blame)? else { return Ok(None) };
        judge(&forward, &before, &written).map_err(blame)?;
        after = written;
    }
    Ok(Some([before, after.for_backward(case, |name| case.passes_all || is_listed(name))]))
}

/// Judges every gradient, and that nothing else was written. Gives the share of their elements whose doubt is within
/// the bound. `forward` has the formula's inputs.
pub fn judge_gradients(case: &FormulaCase, forward: &Memory, before: &Memory, after: &Memory) -> Result<f64, String> {
    wrote_only_its_results(case, before, after)?;
    let (sets, mut shares) = (case.sets(), Vec::new());
    for (input, exact) in case.inputs.iter().zip(Point::new(case, forward, before).gradients(case)) {
        let Some(tensor) = &input.gradient else { continue };
        let (name, offsets) = (format!("d{}", input.name), case.input_offsets(tensor));
        let is_summed = tensor.shape.iter().product::<usize>() != case.frame.elements();
        let (bound, buffer) = (Bound { dtype: tensor.dtype, is_summed }, after.buffer(&name));
        let element = |&offset: &usize| (offset, buffer.value(offset), exact[offset]);
        let all = if is_summed { (0..exact.len()).collect() } else { offsets.clone() };
        bound.hold(all.iter().map(element)).map_err(|wrong| format!("{name}{wrong}"))?;
        for (number, set) in sets.iter().enumerate().filter(|(_, set)| !is_summed && set.len() >= LONG_SET) {
            let elements = set.iter().map(|&at| element(&offsets[at]));
            bound.hold(elements).map_err(|wrong| format!("{name}{wrong}, in set {number}"))?;
        }
        let covered = all.iter().filter(|&&offset| bound.covers(exact[offset], tensor.dtype)).count();
        shares.push(covered as f64 / all.len() as f64);
    }
    Ok(shares.iter().sum::<f64>() / shares.len() as f64)
}

/// Runs and [judges](judge_gradients) a case. A GPU with no fp8 may refuse that instead, and nothing is judged.
pub fn check_gradients(device: &dyn Device, case: &FormulaCase) -> Result<Option<f64>, String> {
    describes_its_tensors(case)?;
    let Some([forward, before]) = before_backward(device, case)? else { return Ok(None) };
    outcome(device, case, &before)?.map(|after| judge_gradients(case, &forward, &before, &after)).transpose()
}

/// [Checks](check_gradients) every case, and gives the share of their elements whose doubt is within the bound.
pub fn check_all_gradients(device: &dyn Device, cases: &[FormulaCase]) -> f64 {
    let shares = Mutex::new(Vec::new());
    each(cases, |case| check_gradients(device, case).map(|share| shares.lock().unwrap().extend(share)));
    let shares = shares.into_inner().unwrap();
    let covered = shares.iter().sum::<f64>() / shares.len() as f64;
    println!("{:.1}% of the gradients of {} cases were well conditioned", 100.0 * covered, shares.len());
    assert!(2 * shares.len() > cases.len(), "most cases were refused");
    covered
}

/// A second run, in which the simulator's warps take other turns, writes the same bits.
pub fn repeatability(device: &dyn Device, cases: &[FormulaCase]) {
    each(cases, |case| {
        let Some([_, before]) = before_backward(device, case)? else { return Ok(()) };
        let runs = (outcome(device, case, &before)?, outcome(device, case, &Memory { run: 1, ..before })?);
        let (Some(first), Some(second)) = runs else { return Ok(()) };
        let differs = first.regions.iter().zip(&second.regions).find(|(a, b)| a.buffer != b.buffer);
        differs.map_or(Ok(()), |(region, _)| Err(format!("{} has other bits in a second run", region.name)))
    });
}

/// The step writes the gradients that are asked for and no more. What it lists has the case's types and shapes.
fn describes_its_tensors(case: &FormulaCase) -> Verdict {
    let (norm, layout) = (case.norm(), case.layout());
    let described = || Ok::<_, Error>([norm.outputs(&layout)?, norm.inputs(&layout)?]);
    let [written, read] = described().map_err(|error| error.to_string())?;
    let asked = case.inputs.iter().filter(|input| input.gradient.is_some()).map(|input| format!("d{}", input.name));
    if written.len() != asked.clone().count() || !asked.into_iter().all(|name| written.iter().any(|it| it.0 == name)) {
        return Err(format!("it writes {written:?}"));
    }
    let tensors = case.all_tensors();
    let is_right = |(name, dtype, shape): &&(String, DType, Vec<usize>)| match tensors.iter().find(|it| it.0 == *name) {
        Some((_, own)) => {
            let agrees = |(&given, &size): (&usize, &usize)| given == size || given == ANY;
            own.dtype == *dtype && own.shape.len() == shape.len() && shape.iter().zip(&own.shape).all(agrees)
        }
        None => case.inputs.iter().any(|input| input.name == *name),
    };
    written.iter().chain(&read).find(|it| !is_right(it)).map_or(Ok(()), |wrong| Err(format!("it lists {wrong:?}")))
}
