//! Runs formulas' cases.

use std::sync::Mutex;

use mvn_runtime::{Cpu, DType, Error, Simulator, SpecError, Step};

use super::backward::before_backward;
use super::buffers::Memory;
use super::case::{FormulaCase, first_axis, strides};
use super::judge::{Tightness, judge};
use super::tree::Node;
use crate::{Bend, Simulated, Tensor, Verdict, each};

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
        let whole = case.frame.whole_plan(&problem, &self.0)?;
        let plan = if case.frame.bend == Bend::None { whole } else { lean };
        Simulator::new(self.0).seed(case.seed + memory.run).with_plan(problem, plan).run(memory.args(case)).map(drop)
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

/// The memory after the call; `None` if the GPU is too old for the formula's fp8.
pub(super) fn outcome(device: &dyn Device, case: &FormulaCase, before: &Memory) -> Result<Option<Memory>, String> {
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
    (all.frame.batch_invariant, all.frame.bend) = (true, Bend::None);
    let (mut alone, last) = (all.clone(), all.frame.shape()[0] - 1);
    let inputs = alone.inputs.iter_mut().flat_map(|it| it.tensor.iter_mut().chain(&mut it.gradient));
    let outputs = alone.outputs.iter_mut().flat_map(|it| [&mut it.tensor].into_iter().chain(&mut it.gradient));
    inputs.chain(outputs).for_each(|it| it.shift += it.shape.len());

    let before = |case: &FormulaCase| match case.frame.step {
        Step::Backward => before_backward(device, case).map(|both| both.map(|[_, backward]| backward)),
        _ => Ok(Some(Memory::new(case))),
    };
    let (Some(whole), Some(mut memory)) = (before(&all)?, before(&alone)?) else { return Ok(()) };
    let tensors = alone.all_tensors();
    let tensor = |name: &str| -> &Tensor { &tensors.iter().find(|it| it.0 == name).expect("it has a buffer").1 };
    for region in &mut memory.regions {
        let (tensor, name) = (tensor(&region.name), region.name.as_str());
        let is_input = alone.inputs.iter().any(|it| it.name == name || name.strip_prefix('d') == Some(&it.name));
        if (!is_input || first_axis(&alone.frame, &tensor.shape) == 0) && tensor.shape[0] > 1 {
            region.buffer.bytes_mut().copy_within(last * strides(tensor)[0] * tensor.dtype.bytes().., 0);
        }
    }
    let outcomes = (outcome(device, &all, &whole)?, outcome(device, &alone, &Memory { samples: Some(1), ..memory })?);
    let (Some(among_others), Some(by_itself)) = outcomes else { return Ok(()) };
    // The promise leaves out the gradients that are sums over a broadcast.
    let is_promised = |name: &str| all.frame.step != Step::Backward || tensor(name).shape == all.frame.shape();
    for (name, offsets) in all.results().into_iter().filter(|(name, _)| is_promised(name)) {
        for (&first, &offset) in offsets.iter().zip(&offsets[last * all.frame.elements() / (last + 1)..]) {
            let (a, b) = (by_itself.buffer(&name).value(first), among_others.buffer(&name).value(offset));
            if a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan()) {
                return Err(format!("{name}[{offset}] is {a:e} alone, and {b:e} among others"));
            }
        }
    }
    Ok(())
}
