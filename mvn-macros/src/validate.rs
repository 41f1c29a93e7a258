//! From a declaration's keys to a checked problem and its PTX.

use mvn_codegen::{ANY, Activation, Embedded, Flags, Operation, Problem, Sets, Step};
use syn::Result;

use crate::blame::blame;
use crate::fields::{Field, fields};
use crate::in_place::Replacements;
use crate::keys::Keys;
use crate::parse::{Declaration, Form, Value};
use crate::spell::SpelledLayout;
use crate::tensors::with_strides;
use crate::{gradients, inputs, options};

pub struct Kernel {
    pub operation: Operation,
    pub layout: SpelledLayout,
    pub problem: Problem,
    pub fields: Vec<Field>,
    pub targets: Vec<Embedded>,
}

#[derive(Clone, Copy, PartialEq)]
enum Norm {
    Layer,
    Rms,
    Group,
    Instance,
}

impl Kernel {
    pub fn new(declaration: &Declaration) -> Result<Self> {
        let keys = Keys::of(declaration)?;
        let (operation, replacements) = (operation(&keys)?, Replacements::read(&keys)?);
        let layout = match &keys.written {
            Some(written) => gradients::layout(&keys, written, &operation, inputs::layout(&keys, written)?)?,
            None => options::layout(&keys, &operation, &replacements)?,
        };
        let layout = with_strides(layout, &keys, &replacements)?;
        let problem = Problem::new(&operation, &layout.value).map_err(|error| blame(&keys, &error))?;
        // An open size of 1 would hide a stride.
        let sizes = problem.sizes(problem.batch.map_or(1, |batch| if batch == ANY { 2 } else { batch }), 2);
        problem.check_batch(sizes).map_err(|error| blame(&keys, &error))?;
        let in_place = replacements.check(&problem, sizes)?;
        let fields = fields(&keys, &problem, &in_place, &declaration.args())?;
        let arch = keys.read("arch", arch)?.unwrap_or_else(|| Embedded::default_targets(&problem));
        let targets = Embedded::for_targets(&problem, &arch).map_err(|error| blame(&keys, &error))?;
        Ok(Self { operation, layout, problem, fields, targets })
    }
}

fn operation(keys: &Keys) -> Result<Operation> {
    let names = [("layer", Norm::Layer), ("rms", Norm::Rms), ("group", Norm::Group), ("instance", Norm::Instance)];
    let formula = keys.written.as_ref().map(|written| written.formula.clone());
    let norm = match (keys.read("norm", |value| value.choice(&names))?, &formula) {
        (Some(Norm::Rms), Some(_)) => {
            return Err(keys.error(&["norm"], "with a formula, `norm` only chooses the sets; call `rms(x)` there"));
        }
        (Some(norm), _) => norm,
        (None, Some(_)) if keys.get("groups").is_some() => Norm::Group,
        (None, _) if formula.is_some() || keys.get("axes").is_some() => Norm::Layer,
        (None, _) => {
            let message = "`norm` is missing; add `norm: layer`, rms, group or instance, or else a `formula`";
            return Err(keys.error(&[], message));
        }
    };
    let block = keys.read("block", |value| value.number("a multiple of 32 up to 1024"))?;
    let portable = keys.read("portable", Value::flag)?;
    Ok(Operation { sets: sets(keys, norm)?, flags: flags(keys, norm)?, formula, block, portable })
}

fn sets(keys: &Keys, norm: Norm) -> Result<Sets> {
    let axis = |value: &Value| value.number("an axis, such as 1 or -1");
    if norm != Norm::Group {
        keys.refuse(&["groups"], "needs `norm: group`")?;
    }
    if matches!(norm, Norm::Layer | Norm::Rms) {
        keys.refuse(&["channel_axis"], "needs `norm: group` or `norm: instance`")?;
        return Ok(Sets::Axes(keys.read("axes", |value| value.each(axis))?.unwrap_or(vec![-1])));
    }
    keys.refuse(&["axes"], "needs `norm: layer` or `norm: rms`; groups have a `channel_axis` instead")?;
    let count = keys.read("groups", |value| value.number("a number of groups, such as 32"))?;
    if norm == Norm::Group && count.is_none() {
        return Err(keys.error(&["norm"], "the number of groups is missing; add it, as in `groups: 32`"));
    }
    Ok(Sets::Groups { count, channel_axis: keys.read("channel_axis", axis)?.unwrap_or(1) })
}

fn flags(keys: &Keys, norm: Norm) -> Result<Flags> {
    let flag = |key, default| keys.read(key, Value::flag).map(|given| given.unwrap_or(default));
    let mean = flag("mean", norm != Norm::Rms)?;
    if mean && norm == Norm::Rms {
        return Err(keys.error(&["mean"], "RMSNorm subtracts no mean; use `norm: layer`"));
    }
    let activations: Vec<_> = Activation::ALL.iter().map(|&activation| (activation.name(), activation)).collect();
    Ok(Flags {
        step: keys.read("step", if keys.written.is_some() { step_of_formula } else { step })?.unwrap_or_default(),
        mean,
        variance: flag("variance", true)?,
        epsilon_outside: flag("epsilon_outside", false)?,
        scale_offset: keys.read("scale_offset", |value| value.number("a number, such as 1"))?.map_or(0, f32::to_bits),
        round_before_scale: flag("round_before_scale", false)?,
        activation: keys.read("activation", |value| value.choice(&activations))?,
        nan_to_zero: flag("nan_to_zero", false)?,
        batch_invariant: flag("batch_invariant", false)?,
    })
}

fn step_of_formula(value: &Value) -> Result<Step> {
    let step = value.choice(&[("normalize", Step::Normalize), ("backward", Step::Backward)]);
    step.map_err(|_| value.error("a formula has the steps `normalize` and `backward`; the others need options"))
}

fn step(value: &Value) -> Result<Step> {
    match &value.form {
        Form::Applied(name, shards) if name.word() == Some("merge") => {
            shards.number("a number of shards, such as 4").map(Step::Merge)
        }
        _ => value.choice(&[
            ("normalize", Step::Normalize),
            ("moments", Step::Moments),
            // No word equals this, so it only shows in the message.
            ("merge(shards)", Step::Merge(0)),
            ("apply", Step::Apply),
            ("stored", Step::ApplyStored),
            ("backward", Step::Backward),
        ]),
    }
}

fn arch(list: &Value) -> Result<Vec<u32>> {
    let expected = |value: &Value| value.error("expected a target such as `sm_90`, or a list of them");
    if list.items().is_empty() {
        return Err(expected(list));
    }
    list.each(|value| {
        value.word().and_then(|name| name.strip_prefix("sm_")?.parse().ok()).ok_or_else(|| expected(value))
    })
}
