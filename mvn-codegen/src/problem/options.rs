//! Which tensors a call has where options spell the formula, and which combinations make sense.

use super::sets::Domain;
use super::{Bound, Declared};
use crate::formula::spell;
use crate::graph::{Binding, Graph, Scope, Statistics, Tensor, Usage, lower};
use crate::{DType, Flags, Flaw, Layout, Operands, Operation, PerOperand, Role, Spec, SpecError, Step};

/// The inputs that a layout gives a shape.
const SHAPED: [Role; 6] = [Role::X, Role::Residual, Role::Scale, Role::Bias, Role::Dy, Role::Dsum];

const GRADIENTS: [(Role, Role); 5] = [
    (Role::Y, Role::Dy),
    (Role::Sum, Role::Dsum),
    (Role::X, Role::Dx),
    (Role::Scale, Role::Dscale),
    (Role::Bias, Role::Dbias),
];

pub(super) fn bind(operation: &Operation, layout: &Layout) -> Result<Bound, SpecError> {
    check_names(layout)?;
    check_types(layout)?;
    check_combination(&operation.flags, layout)?;
    let domain = Domain::new(&operation.sets, layout.shape(Role::X))?;
    let is_present = |role: Role| role.is_elementwise() && layout.dtype(role).is_some();
    let takes_strides = |role: Role| is_present(role) && role.summed_for().is_none();
    if let Some(&role) =
        Role::ALL.iter().find(|&&role| layout.strides_for(role.name()).is_some() && !takes_strides(role))
    {
        return Err(SpecError::StridesNotTaken { role });
    }

    let flags = for_its_step(operation.flags);
    let binding = binding(&flags, layout, &domain);
    let graph = match flags.step {
        Step::Merge(_) => Graph::of_tensors(binding.tensors),
        _ => {
            let inputs = binding.tensors.iter().filter_map(|(operand, tensor)| tensor.map(|_| operand)).collect();
            lower(&spell(&flags, layout, inputs), &binding).ok().expect("options spell nothing that is refused")
        }
    };
    let spec = Spec::new(graph, &flags, true);
    // The tensors that the step has no use for are checked too, so that one layout is right for all steps or for none.
    let declare = |&role: &Role| match role {
        Role::OutScale => Declared { operand: role.into(), shape: Some(Vec::new()) },
        _ => Declared { operand: role.into(), shape: role.is_elementwise().then(|| layout.shape(role).to_vec()) },
    };
    let declared = Role::ALL.iter().filter(|&&role| is_present(role) || spec.has(role)).map(declare).collect();
    Ok(Bound { spec, domain, declared, ignored: Operands::default() })
}

/// Less those that the step has no use for.
fn for_its_step(flags: Flags) -> Flags {
    let Flags { step, mean, batch_invariant, .. } = flags;
    match step {
        Step::Moments => Flags { step, mean, batch_invariant, ..Flags::default() },
        Step::Merge(_) => Flags { step, ..Flags::default() },
        _ => flags,
    }
}

fn binding(flags: &Flags, layout: &Layout, domain: &Domain) -> Binding {
    use Role::*;
    let when = |condition: bool, role: Role| condition.then_some(role);
    let (shared, own): (&[Role], _) = match flags.step {
        Step::Normalize => (&[X, Residual, Scale, Bias, OutScale], [None, None]),
        Step::Apply => (&[X, Residual, Scale, Bias, OutScale], [Some(GivenMoments), None]),
        Step::ApplyStored => {
            (&[X, Residual, Scale, Bias, OutScale], [when(flags.mean, GivenMean), when(flags.variance, GivenVariance)])
        }
        Step::Moments => (&[X, Residual], [Some(Moments), None]),
        Step::Merge(_) => (&[], [Some(Shards), Some(Moments)]),
        Step::Backward => (
            &[X, Residual, Scale, Bias, Dy, Dsum, Dx, Dscale, Dbias],
            [when(flags.mean, GivenMean), when(flags.variance, GivenRstd)],
        ),
    };
    let tensor = |role: Role| {
        let own_type = if matches!(role, GivenMoments | Shards | Moments) { DType::F64 } else { DType::F32 };
        let usage = match role {
            X | Residual | Dy | Dsum if layout.shape(role) == domain.shape => Usage::Stream,
            Dscale | Dbias => Usage::Summed,
            Dx | Moments => Usage::Stored,
            _ => Usage::Weight,
        };
        let scope = if role.is_elementwise() { Scope::Element } else { Scope::Set };
        (role, Some(Tensor::new(layout.dtype(role).unwrap_or(own_type), scope, usage)))
    };
    let has = |role: &Role| layout.dtype(*role).is_some();
    let tensors: PerOperand<_> =
        shared.iter().copied().filter(has).chain(own.into_iter().flatten()).map(tensor).collect();
    let stored = match flags.step {
        Step::Normalize | Step::Apply | Step::ApplyStored => {
            [Y, Sum, Mean, Rstd].into_iter().filter(has).chain(when(computes_scale(layout), RowScale)).collect()
        }
        _ => Operands::default(),
    };
    let gradients = GRADIENTS.into_iter().filter(|pair| tensors[pair.1].is_some());
    let gradients = gradients.map(|(role, gradient)| (role.into(), gradient.into())).collect();
    Binding {
        statistics: match flags.step {
            Step::Normalize | Step::Merge(_) => Statistics::Measured,
            Step::Moments => Statistics::Written,
            Step::Apply => Statistics::GivenMoments,
            Step::ApplyStored => Statistics::GivenVariance,
            Step::Backward => Statistics::GivenRstd,
        },
        tensors,
        scalars: Operands::default(),
        dtype: layout.dtype(X).unwrap_or(DType::F32),
        stored,
        gradients,
        optional: Operands::default(),
        last_axis: domain.last_axis(),
    }
}

/// Only a formula has names of its own.
fn check_names(layout: &Layout) -> Result<(), SpecError> {
    if layout.is_saved || layout.entries.values().any(|entry| entry.gradient.is_some()) {
        let needs = "a formula; with options, use `mean`, `rstd`, `dx`, `dscale` and `dbias`";
        return Err(SpecError::Needs { feature: "a layout with `saved` or `gradient`", needs });
    }
    for (name, entry) in &layout.entries {
        let role = name
            .parse::<Role>()
            .ok()
            .filter(|role| !entry.is_scalar && (entry.shape.is_none() || SHAPED.contains(role)));
        if role.is_none() {
            let known = SHAPED.iter().map(Role::to_string).collect();
            return Err(SpecError::about(name, None, Flaw::Unknown { known }));
        }
    }
    Ok(())
}

fn is_quantized(layout: &Layout) -> bool {
    layout.dtype(Role::Y).and_then(DType::saturation).is_some()
}

fn computes_scale(layout: &Layout) -> bool {
    is_quantized(layout) && layout.dtype(Role::OutScale).is_none()
}

fn check_types(layout: &Layout) -> Result<(), SpecError> {
    // dy has a type even where the layout gives it none.
    for &role in Role::ALL.iter().filter(|role| layout.entries.get(role.name()).is_some_and(|it| it.dtype.is_some())) {
        match (role, layout.dtype(role)) {
            (_, None | Some(DType::F16 | DType::BF16 | DType::F32)) => {}
            (Role::Y, _) if is_quantized(layout) => {}
            (Role::Y, Some(dtype)) => {
                return Err(SpecError::DType { role, dtype, allowed: "f16, bf16, f32, f8e4m3, f8e5m2 or i8" });
            }
            (_, Some(dtype)) => return Err(SpecError::DType { role, dtype, allowed: "f16, bf16 or f32" }),
        }
    }
    Ok(())
}

fn check_combination(flags: &Flags, layout: &Layout) -> Result<(), SpecError> {
    let has = |role| layout.dtype(role).is_some();
    let offset = f32::from_bits(flags.scale_offset);
    if !offset.is_finite() {
        return Err(SpecError::ScaleOffset { value: offset });
    }
    let applies = matches!(flags.step, Step::Apply | Step::ApplyStored);
    let (backward, gradients) = (flags.step == Step::Backward, [Role::Dx, Role::Dscale, Role::Dbias]);
    let conflicts = [
        (backward && !gradients.into_iter().any(has), "the backward step", "a dx, a dscale or a dbias in the layout"),
        (backward && is_quantized(layout), "the backward step", "a y of type f16, bf16 or f32"),
        (has(Role::Dscale) && !has(Role::Scale), "dscale", "a scale"),
        (has(Role::Dbias) && !has(Role::Bias), "dbias", "a bias"),
        (has(Role::Dsum) && !has(Role::Dx), "dsum", "a dx to be added to"),
        (offset != 0.0 && !has(Role::Scale), "scale_offset", "a scale to be added to"),
        (has(Role::Sum) && !has(Role::Residual), "sum", "a residual"),
        (has(Role::OutScale) && !is_quantized(layout), "out_scale", "a y of type f8e4m3, f8e5m2 or i8"),
        (applies && computes_scale(layout), "a quantized y in the apply step", "an out_scale"),
        (flags.step == Step::Merge(0), "a merge", "at least one shard"),
    ];
    match conflicts.into_iter().find(|(conflict, ..)| *conflict) {
        Some((_, feature, needs)) => Err(SpecError::Needs { feature, needs }),
        None => Ok(()),
    }
}
