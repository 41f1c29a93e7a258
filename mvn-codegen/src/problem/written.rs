//! Holds a layout against a formula's text.

use super::sets::Domain;
use super::{Bound, Declared, backward};
use crate::graph::{Binding, Graph, Objection, Scope, Statistics, Tensor, Usage, lower};
use crate::layout::Entry;
use crate::{DType, Flags, Flaw, Formula, Layout, Operand, Operands, Operation, Sets, Spec, SpecError, Step};

/// An input that is a tensor.
struct Input<'a> {
    operand: Operand,
    name: &'a str,
    dtype: DType,
    shape: &'a [usize],
}

pub(super) fn bind(formula: &Formula, operation: &Operation, layout: &Layout) -> Result<Bound, SpecError> {
    let flags @ &Flags { step, batch_invariant, .. } = &operation.flags;
    if *flags != (Flags { step, batch_invariant, ..Flags::default() }) {
        let needs = "none of the options that it replaces; choose only the sets, and write the rest in it";
        return Err(SpecError::Needs { feature: "a formula", needs });
    }
    if !matches!(step, Step::Normalize | Step::Backward) {
        return Err(SpecError::Needs { feature: "a formula", needs: "the forward or the backward step" });
    }
    let inputs = inputs(formula, layout)?;
    let domain = Domain::new(&operation.sets, &common_shape(&inputs, &operation.sets)?)?;
    backward::check_layout(formula, layout)?;

    let is_scalar = |&(_, name, _): &(Operand, &str, bool)| layout.entries.get(name).is_some_and(|it| it.is_scalar);
    let is_float_stream = |input: &&Input| input.shape == domain.shape && input.dtype != DType::U8;
    let binding = Binding {
        statistics: if layout.is_saved { Statistics::Saved } else { Statistics::Measured },
        tensors: inputs.iter().map(|input| (input.operand, Some(input.tensor(&domain)))).collect(),
        scalars: formula.operands().filter(is_scalar).map(|(operand, ..)| operand).collect(),
        dtype: inputs.iter().find(is_float_stream).map_or(DType::F32, |input| input.dtype),
        stored: formula.operands().filter(|&(.., is_output)| is_output).map(|(operand, ..)| operand).collect(),
        gradients: Vec::new(),
        optional: Operands::default(),
        last_axis: domain.last_axis(),
    };
    let spec = Spec::new(lowered(formula, &binding)?, flags, false);
    for (operand, name, _) in formula.operands().filter(|&(operand, ..)| binding.stored.has(operand)) {
        let is_described =
            |entry: &Entry| entry.shape.is_some() || entry.dtype.is_some_and(|it| it != spec.dtype(operand));
        if layout.entries.get(name).is_some_and(is_described) {
            return Err(flawed(name, Flaw::NotAnInput));
        }
    }
    let shape_of = |operand| inputs.iter().find(|input| input.operand == operand).map(|input| input.shape.to_vec());
    let declared = spec.tensors().map(|operand| Declared { operand, shape: shape_of(operand) }).collect();
    let forward = Bound { spec, domain, declared, ignored: Operands::default() };
    if step == Step::Backward { backward::bind(formula, flags, layout, forward, binding) } else { Ok(forward) }
}

pub(super) fn lowered(formula: &Formula, binding: &Binding) -> Result<Graph, SpecError> {
    lower(formula.terms(), binding).map_err(|Objection { term, message }| formula.blame(term, message))
}

pub(super) fn flawed(name: &str, flaw: Flaw) -> SpecError {
    SpecError::about(name, None, flaw)
}

fn inputs<'a>(formula: &'a Formula, layout: &'a Layout) -> Result<Vec<Input<'a>>, SpecError> {
    // The text does not have the names of the gradients, which take only strides.
    let is_known = |name: &str, entry: &Entry| {
        let has_only_strides = *entry == Entry { strides: entry.strides.clone(), ..Entry::default() };
        formula.range_of(name).is_some() || (formula.operand(name).is_some() && has_only_strides)
    };
    if let Some((name, _)) = layout.entries.iter().find(|(name, entry)| !is_known(name, entry)) {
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
        Tensor::new(self.dtype, scope, usage)
    }
}
