//! The tensors of a formula's backward step.

use super::sets::Domain;
use super::written::{flawed, lowered};
use super::{Bound, Declared};
use crate::formula::MAX_DIFFERENTIATED;
use crate::graph::{Binding, Scope, Tensor, Usage};
use crate::{DType, Flags, Flaw, Formula, Layout, Operand, Operands, Spec, SpecError};

/// Each input and output whose gradient the layout has, with that gradient's type.
fn gradients<'a>(formula: &'a Formula, layout: &'a Layout) -> impl Iterator<Item = (Operand, &'a str, DType)> {
    formula.operands().filter_map(|(operand, name, _)| Some((operand, name, layout.entries.get(name)?.gradient?)))
}

/// Both steps check this, so that one layout is right for both or for neither.
pub(super) fn check_layout(formula: &Formula, layout: &Layout) -> Result<(), SpecError> {
    if !formula.has_room_for_gradients() && (layout.is_saved || gradients(formula, layout).next().is_some()) {
        const { assert!(MAX_DIFFERENTIATED == 19) };
        let needs = "a formula with at most 19 inputs and outputs; split it";
        return Err(SpecError::Needs { feature: "a gradient", needs });
    }
    let derived = gradients(formula, layout).map(|(operand, ..)| formula.gradient(operand));
    let mut names = derived.chain(layout.is_saved.then_some(Operand::SAVED)).filter_map(|it| formula.name(it));
    if let Some(name) = names.find(|name| formula.range_of(name).is_some()) {
        return Err(flawed(name, Flaw::Taken));
    }
    for (_, name, dtype) in gradients(formula, layout) {
        let entry = &layout.entries[name];
        let (name, flaw) = match dtype {
            _ if entry.is_scalar => (name, Flaw::NoGradient { reason: "it is a scalar; make it a tensor" }),
            _ if entry.dtype == Some(DType::U8) => (name, Flaw::NoGradient { reason: "it is a mask; leave that out" }),
            DType::F16 | DType::BF16 | DType::F32 => continue,
            _ => (&*format!("d{name}"), Flaw::DType { dtype, allowed: "f16, bf16 or f32" }),
        };
        return Err(flawed(name, flaw));
    }
    match formula.name(Operand::SAVED) {
        Some(name) if layout.is_saved && layout.strides_for(name).is_some() => Err(flawed(name, Flaw::Dense)),
        _ => Ok(()),
    }
}

/// From the `forward` step, and the `binding` that it was lowered with.
pub(super) fn bind(
    formula: &Formula,
    flags: &Flags,
    layout: &Layout,
    Bound { spec: forward, domain, mut declared, .. }: Bound,
    mut binding: Binding,
) -> Result<Bound, SpecError> {
    let outputs = std::mem::take(&mut binding.stored);
    let wanted: Operands = gradients(formula, layout).map(|(operand, ..)| operand).collect();
    if (wanted & outputs).is_empty() || (wanted - outputs).is_empty() {
        let needs = "the gradient of an output and that of an input in the layout";
        return Err(SpecError::Needs { feature: "the backward step", needs });
    }
    for (operand, name, dtype) in gradients(formula, layout) {
        let (gradient, Tensor { scope, usage, .. }) = (formula.gradient(operand), forward.tensor(operand));
        let shape = declared.iter().find(|it| it.operand == operand).and_then(|it| it.shape.clone());
        let (scope, usage) = match (&shape, usage) {
            (None, _) => (scope, if scope == Scope::Element { Usage::Stream } else { Usage::Weight }),
            (_, Usage::Stream) => (scope, Usage::Stored),
            _ if layout.strides_for(&format!("d{name}")).is_some() => {
                return Err(flawed(&format!("d{name}"), Flaw::Dense));
            }
            (Some(shape), _) if domain.has_one_value_for_each_set(shape) => (Scope::Set, Usage::Stored),
            _ => (Scope::Element, Usage::Summed),
        };
        binding.tensors[gradient] = Some(Tensor::new(dtype, scope, usage));
        binding.gradients.push((operand, gradient));
        declared.push(Declared { operand: gradient, shape });
    }

    let is_readable =
        |output| forward.tensor(output).scope == Scope::Element && forward.dtype(output).saturation().is_none();
    let readable = outputs.such_that(is_readable);
    readable.for_each(|it| binding.tensors[it] = Some(Tensor { usage: Usage::Stream, ..forward.tensor(it) }));
    binding.optional = (forward.tensors() - forward.outputs()) | readable;
    let spec = Spec::new(lowered(formula, &binding)?, flags, false);
    declared.retain(|it| spec.has(it.operand) || it.shape.is_some());
    Ok(Bound { ignored: forward.tensors() | forward.scalars(), spec, domain, declared })
}

impl Domain {
    /// Whether a tensor of this `shape` has a value of its own for each set, whatever the batch of a call.
    fn has_one_value_for_each_set(&self, shape: &[usize]) -> bool {
        let padded = [&vec![1; self.shape.len() - shape.len()], shape].concat();
        self.groups.is_none() && padded == self.per_set() && !(self.has_batch() && padded[0] == 1)
    }
}
