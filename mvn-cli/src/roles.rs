//! The step and the layout of an operation that options spell.

use anyhow::{Context, Result, bail, ensure};
use mvn_runtime::{DType, Layout, Norm, Role, Step};

use crate::call::Call;
use crate::options::{Options, StepName};
use crate::tensor::{Form, Forms};

/// Without `wants_sum`, the sum is left out where that changes no other result.
pub fn call(options: &Options, inputs: &Forms, call: Call, wants_sum: bool) -> Result<(Norm, Layout)> {
    let writes_y = matches!(options.step, None | Some(StepName::Apply));
    ensure!(writes_y || !options.stats, "--stats needs a step that normalizes; leave it out");
    if let Some(shards) = inputs.get(&Role::Shards.into()) {
        return merge(options, shards);
    }
    let x = inputs.get(&Role::X.into()).context("there is no x")?;
    let (step, layout) = (step(options, inputs, call)?, layout(options, x, inputs, wants_sum)?);
    Ok((options.norm().step(step), if options.stats || call == Call::Saving { layout.mean().rstd() } else { layout }))
}

/// A merge needs only the number of sets, so any x with that many serves.
fn merge(options: &Options, shards: &Form) -> Result<(Norm, Layout)> {
    let [count, sets @ .., 3] = shards.shape() else {
        bail!("moments has shape {:?}; a merge needs [shards, ..., 3]", shards.shape());
    };
    let norm = Norm::layer().step(Step::Merge(*count)).block(options.block);
    Ok((norm, Layout::new(DType::F32, &[sets.iter().product(), 1])))
}

fn step(options: &Options, inputs: &Forms, call: Call) -> Result<Step> {
    let has = |role: Role| inputs.contains_key(&role.into());
    if has(Role::Dy) {
        ensure!(options.step.is_none(), "there are no gradients in steps; leave out --step, or remove `dy`");
        if let Some(y) = options.out_dtype.filter(|y| y.saturation().is_some()) {
            bail!("a quantized y has no gradients; leave out --out-dtype {y}, or dy (--backward)");
        }
        return Ok(if call == Call::Backward { Step::Backward } else { Step::Normalize });
    }
    ensure!(!has(Role::Dsum), "the input has `dsum` but no `dy`; add dy, or remove dsum");
    let has_stored = has(Role::GivenMean) || has(Role::GivenVariance);
    Ok(match (options.step, has(Role::GivenMoments), has_stored) {
        (Some(StepName::Apply), true, false) => Step::Apply,
        (Some(StepName::Apply), false, true) => Step::ApplyStored,
        (Some(StepName::Apply), ..) => bail!("--step apply needs, beside x, either `moments` or `mean` and `variance`"),
        (Some(StepName::Moments), ..) => Step::Moments,
        _ => Step::Normalize,
    })
}

/// Each gradient has its input's type. Only the backward step writes them.
fn layout(options: &Options, x: &Form, inputs: &Forms, wants_sum: bool) -> Result<Layout> {
    let mut layout = Layout::new(x.dtype(), x.shape()).y(options.out_dtype.unwrap_or(x.dtype())).dx(x.dtype());
    for (role, form) in inputs.iter().filter_map(|(operand, form)| Some((operand.role()?, form))) {
        layout = match role {
            Role::Scale => layout.scale(form.dtype(), form.shape()).dscale(form.dtype()),
            Role::Bias => layout.bias(form.dtype(), form.shape()).dbias(form.dtype()),
            Role::Residual => layout.residual(form.dtype(), form.shape()),
            Role::OutScale => layout.out_scale(),
            Role::Dy => layout.dy(form.dtype(), form.shape()),
            Role::Dsum => layout.dsum(form.dtype(), form.shape()),
            _ => layout,
        };
    }
    let sum_dtype = options.sum_dtype.unwrap_or(x.dtype());
    match inputs.get(&Role::Residual.into()) {
        Some(residual) if wants_sum || residual.dtype() != sum_dtype => layout = layout.sum(sum_dtype),
        Some(_) => {}
        None => ensure!(options.sum_dtype.is_none(), "--sum-dtype needs a residual"),
    }
    Ok(layout)
}
