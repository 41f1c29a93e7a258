//! Holds a layout against a formula's text.

use super::sets::Domain;
use super::{Bound, Declared};
use crate::graph::{Binding, Objection, Scope, Tensor, Usage, lower};
use crate::layout::Entry;
use crate::{DType, Flags, Flaw, Formula, Layout, Operand, Operation, Sets, Spec, SpecError};

/// An input that is a tensor.
struct Input<'a> {
    operand: Operand,
    name: &'a str,
    dtype: DType,
    shape: &'a [usize],
}

pub(super) fn bind(formula: &Formula, operation: &Operation, layout: &Layout) -> Result<Bound, SpecError> {
    let flags = &operation.flags;
    if *flags != (Flags { batch_invariant: flags.batch_invariant, ..Flags::default() }) {
        let needs = "none of the options that it replaces, and no step; choose only the sets, and write the rest in it";
        return Err(SpecError::Needs { feature: "a formula", needs });
    }
    let inputs = inputs(formula, layout)?;
    let domain = Domain::new(&operation.sets, &common_shape(&inputs, &operation.sets)?)?;

    let is_scalar = |&(_, name, _): &(Operand, &str, bool)| layout.entries.get(name).is_some_and(|it| it.is_scalar);
    let mut binding = Binding {
        step: flags.step,
        tensors: Default::default(),
        scalars: formula.operands().filter(is_scalar).map(|(operand, ..)| operand).collect(),
        stored: formula.operands().filter(|&(.., is_output)| is_output).map(|(operand, ..)| operand).collect(),
        gradients: Vec::new(),
        last_axis: domain.last_axis(),
    };
    inputs.iter().for_each(|input| binding.tensors[input.operand] = Some(input.tensor(&domain)));
    let graph = lower(formula.terms(), &binding).map_err(|Objection { term, message }| formula.blame(term, message))?;
    let spec = Spec::new(graph, flags, false);

    for (operand, name, _) in formula.operands().filter(|&(operand, ..)| binding.stored.has(operand)) {
        let is_described =
            |entry: &Entry| entry.shape.is_some() || entry.dtype.is_some_and(|it| it != spec.dtype(operand));
        if layout.entries.get(name).is_some_and(is_described) {
            return Err(flawed(name, Flaw::NotAnInput));
        }
    }
    let shape_of = |operand| inputs.iter().find(|input| input.operand == operand).map(|input| input.shape.to_vec());
    let declared = spec.tensors().map(|operand| Declared { operand, shape: shape_of(operand) }).collect();
    Ok(Bound { spec, domain, declared })
}

fn flawed(name: &str, flaw: Flaw) -> SpecError {
    SpecError::about(name, None, flaw)
}

fn inputs<'a>(formula: &'a Formula, layout: &'a Layout) -> Result<Vec<Input<'a>>, SpecError> {
    if let Some(name) = layout.entries.keys().find(|name| formula.operand(name).is_none()) {
        let known = formula.operands().map(|(_, name, _)| name.to_owned()).collect();
        return Err(flawed(name, Flaw::Unknown { known }));
    }
    let mut inputs = Vec::new();
    for (operand, name, is_output) in formula.operands() {
        match (layout.entries.get(name), is_output) {
            (Some(Entry { is_scalar: true, .. }), true) => return Err(flawed(name, Flaw::NotAnInput)),
            (Some(Entry { is_scalar: true, strides: Some(strides), .. }), _) if !strides.is_empty() => {
                return Err(flawed(name, Flaw::StrideCount { rank: 0, strides: strides.len() }));
            }
            (Some(Entry { is_scalar: true, .. }), _) | (_, true) => {}
            (Some(&Entry { dtype: Some(dtype), shape: Some(ref shape), .. }), _) => {
                if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::U8) {
                    return Err(flawed(name, Flaw::DType { dtype, allowed: "f16, bf16, f32, or u8 for a mask" }));
                }
                inputs.push(Input { operand, name, dtype, shape });
            }
            _ => return Err(flawed(name, Flaw::Undeclared)),
        }
    }
    Ok(inputs)
}

/// By NumPy's rule. With groups, 1-D inputs run along the channels and have no say.
fn common_shape(inputs: &[Input], sets: &Sets) -> Result<Vec<usize>, SpecError> {
    let has_axes = inputs.iter().any(|input| input.shape.len() > 1);
    let has_say = |input: &&Input| !(matches!(sets, Sets::Groups { .. }) && has_axes && input.shape.len() == 1);
    let mut common = Vec::new();
    for Input { name, shape, .. } in inputs.iter().filter(has_say) {
        if shape.iter().rev().zip(common.iter().rev()).any(|(&own, &size)| own != size && own != 1 && size != 1) {
            let fix = "counted from the last axis, each size must be theirs or 1";
            return Err(flawed(name, Flaw::Broadcast { shape: shape.to_vec(), others: common, fix }));
        }
        common.splice(..0, vec![1; shape.len().saturating_sub(common.len())]);
        common
            .iter_mut()
            .rev()
            .zip(shape.iter().rev())
            .filter(|(size, _)| **size == 1)
            .for_each(|(size, own)| *size = *own);
    }
    if common.is_empty() {
        return Err(SpecError::Needs {
            feature: "a formula",
            needs: "an input that is a tensor with at least one axis",
        });
    }
    Ok(common)
}

impl Input<'_> {
    fn tensor(&self, domain: &Domain) -> Tensor {
        let reduced = &domain.reduced[domain.first_axis(self.shape).unwrap_or(0)..];
        let varies_in_a_set = self.shape.iter().zip(reduced).any(|(&size, &reduced)| reduced && size != 1);
        let (scope, usage) = match self.shape == domain.shape {
            true => (Scope::Element, Usage::Stream),
            false => (if varies_in_a_set { Scope::Element } else { Scope::Set }, Usage::Weight),
        };
        Tensor { dtype: self.dtype, scope, usage }
    }
}
