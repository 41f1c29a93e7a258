//! Runs formulas' cases.

use std::sync::Mutex;

use mvn_codegen::Plan;
use mvn_runtime::{Cpu, DType, Error, Simulator, SpecError};

use super::buffers::Memory;
use super::case::{FormulaCase, first_axis, strides};
use super::judge::{Tightness, judge};
use super::tree::Node;
use crate::{Route, Simulated, Verdict, each};

/// Something that can carry a formula out.
pub trait Device: crate::Device {
    /// Prepares the operation and makes the call.
    fn run_formula(&self, case: &FormulaCase, memory: &mut Memory) -> Result<(), Error>;
}

impl Device for Cpu {
    fn run_formula(&self, case: &FormulaCase, memory: &mut Memory) -> Result<(), Error> {
        case.norm().prepare(self, &case.layout())?.run(memory.args(case))
    }
}

impl Device for Simulated {
    fn run_formula(&self, case: &FormulaCase, memory: &mut Memory) -> Result<(), Error> {
        let (problem, lean) = case.plan(&self.0, memory.samples)?;
        let whole = Plan::new(&problem, &self.0)?;
        let plan = if case.frame.route == Route::Planned { whole } else { lean };
        Simulator::new(self.0).seed(case.seed).with_plan(problem, plan).run(memory.args(case)).map(drop)
    }
}

/// Runs and judges a case. A GPU with no fp8 may refuse that instead, and nothing is judged.
pub fn check(device: &dyn Device, case: &FormulaCase) -> Result<Tightness, String> {
    let described = case.norm().outputs(&case.layout()).map_err(|error| error.to_string())?;
    for ((name, dtype, shape), output) in described.iter().zip(&case.outputs) {
        let agrees = |(&given, &size): (&usize, &usize)| given == size || given == mvn_runtime::ANY;
        let has_shape = shape.len() == output.tensor.shape.len() && shape.iter().zip(&output.tensor.shape).all(agrees);
        if (name, *dtype) != (&output.name, output.tensor.dtype) || !has_shape {
            return Err(format!("{name} is described as {dtype} {shape:?}, not as {output:?}"));
        }
    }
    let before = Memory::new(case);
    outcome(device, case, &before)?.map_or(Ok(Tightness::default()), |after| judge(case, &before, &after))
}

/// [Checks](check) every case, and gives the share of their values that had tight bounds.
pub fn check_all(device: &dyn Device, cases: &[FormulaCase]) -> f64 {
    let verdicts = Mutex::new(Vec::new());
    each(cases, |case| check(device, case).map(|tightness| verdicts.lock().unwrap().push(tightness)));
    // Each case has the same weight, whatever its size.
    let mut verdicts = verdicts.into_inner().unwrap();
    verdicts.retain(|it| it.values > it.nan);
    let shares = verdicts.iter().map(|it| it.tight as f64 / (it.values - it.nan) as f64);
    let tight = shares.sum::<f64>() / verdicts.len() as f64;
    println!("{:.1}% of the values of {} cases had tight bounds", 100.0 * tight, verdicts.len());
    assert!(2 * verdicts.len() > cases.len(), "most cases were refused, or gave only NaN");
    tight
}

fn outcome(device: &dyn Device, case: &FormulaCase, before: &Memory) -> Result<Option<Memory>, String> {
    let has_fp8 = case.tree.nodes.iter().any(|(node, _)| matches!(node, Node::Cast(DType::F8E4M3 | DType::F8E5M2, _)));
    let mut after = before.clone();
    match device.run_formula(case, &mut after) {
        Ok(()) => Ok(Some(after)),
        Err(Error::Spec(SpecError::OldGpu { needs: 89, sm: ..89, .. })) if has_fp8 => Ok(None),
        Err(error) => Err(error.to_string()),
    }
}

/// In batch-invariant mode, the last sample has the same bits when it is alone, and at other addresses.
pub fn batch_invariance(device: &dyn Device, mut cases: Vec<FormulaCase>) {
    cases.retain(|case| !case.frame.reduces(0) && case.frame.shape()[0] > 1);
    each(&cases, |case| compare_last_sample(device, case.clone()));
}

fn compare_last_sample(device: &dyn Device, mut all: FormulaCase) -> Verdict {
    (all.frame.batch_invariant, all.frame.route) = (true, Route::Planned);
    let mut alone = all.clone();
    let inputs = alone.inputs.iter_mut().filter_map(|input| input.tensor.as_mut());
    inputs.chain(alone.outputs.iter_mut().map(|output| &mut output.tensor)).for_each(|it| it.shift += it.shape.len());

    let (last, mut memory) = (all.frame.shape()[0] - 1, Memory { samples: Some(1), ..Memory::new(&alone) });
    for region in &mut memory.regions {
        let (_, tensor) = alone.tensors().find(|&(name, _)| name == region.name).expect("each buffer has a tensor");
        let starts_at_0 = region.is_output || first_axis(&alone.frame, &tensor.shape) == 0;
        if starts_at_0 && tensor.shape[0] > 1 {
            region.buffer.bytes_mut().copy_within(last * strides(tensor)[0] * tensor.dtype.bytes().., 0);
        }
    }
    let outcomes = (outcome(device, &all, &Memory::new(&all))?, outcome(device, &alone, &memory)?);
    let (Some(among_others), Some(by_itself)) = outcomes else { return Ok(()) };
    for output in &all.outputs {
        let (offsets, each) = (all.output_offsets(output), all.frame.elements() / (last + 1));
        for (&first, &offset) in offsets.iter().zip(&offsets[last * each..]) {
            let (a, b) = (by_itself.buffer(&output.name).value(first), among_others.buffer(&output.name).value(offset));
            if a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan()) {
                return Err(format!("{}[{offset}] is {a:e} alone, and {b:e} among others", output.name));
            }
        }
    }
    Ok(())
}
