//! What the operands are called in files and messages, and which of them an input file holds.

use anyhow::{Context, Result, bail, ensure};
use mvn_codegen::{Operand, Operands};
use mvn_runtime::{Flaw, Formula, Role};

use crate::options::{Options, StepName};
use crate::tensor::Forms;

impl Options {
    /// An operand's role, unless a formula names it.
    pub fn role(&self, operand: Operand) -> Option<Role> {
        operand.role().filter(|_| self.formula.is_none())
    }

    pub fn name(&self, operand: Operand) -> &str {
        let in_text = || self.formula.as_ref()?.name(operand);
        self.role(operand).map(role_name).or_else(in_text).unwrap_or_default()
    }

    /// Those of the `inputs` that are gradients of outputs.
    pub fn seeds(&self, inputs: &Forms) -> Operands {
        let is_seed = |operand| match &self.formula {
            Some(formula) => formula.inputs().all(|input| input != self.name(operand)),
            None => matches!(operand.role(), Some(Role::Dy | Role::Dsum)),
        };
        inputs.keys().copied().collect::<Operands>().such_that(is_seed)
    }

    /// Each tensor of statistics as a forward call writes it, and as a backward call reads it.
    pub fn saved(&self) -> Vec<(Operand, Operand)> {
        match self.formula {
            Some(_) => vec![(Operand::SAVED, Operand::SAVED)],
            None => vec![(Role::Mean.into(), Role::GivenMean.into()), (Role::Rstd.into(), Role::GivenRstd.into())],
        }
    }

    /// The operand of each of a file's arrays, given their names. That of a .npy file has none.
    pub fn identify(&self, names: &[Option<&str>]) -> Result<Vec<Operand>> {
        match &self.formula {
            Some(formula) => inputs_named(names, formula),
            None => roles_named(names, &self.input_roles()),
        }
    }

    /// The tensors that an input file may hold. The first is required, and is what a file with one tensor gives.
    fn input_roles(&self) -> Vec<Role> {
        let mut roles = vec![Role::X, Role::Scale, Role::Bias, Role::Residual, Role::OutScale, Role::Dy, Role::Dsum];
        match self.step {
            Some(StepName::Merge) => roles = vec![Role::Shards],
            Some(StepName::Apply) => roles.extend([Role::GivenMoments, Role::GivenMean, Role::GivenVariance]),
            Some(StepName::Moments) | None => {}
        }
        roles
    }
}

pub fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().collect::<Vec<_>>().join(", ")
}

/// The output whose gradient has this `name`, unless that is an input's.
pub fn seeded_by<'a>(formula: &'a Formula, name: &str) -> Option<&'a str> {
    formula.outputs().find(|&output| name.strip_prefix('d') == Some(output) && formula.inputs().all(|it| it != name))
}

/// The operand of an output's gradient.
pub fn seed_of(formula: &Formula, output: &str) -> Result<Operand> {
    let name = format!("d{output}");
    ensure!(formula.range_of(&name).is_none(), "{name} {}", Flaw::Taken);
    formula.operand(&name).context("a gradient needs a formula with at most 19 inputs and outputs; split it")
}

fn role_name(role: Role) -> &'static str {
    match role {
        Role::RowScale => "out_scale",
        Role::GivenMoments | Role::Shards => "moments",
        Role::GivenMean => "mean",
        Role::GivenVariance => "variance",
        _ => role.name(),
    }
}

fn inputs_named(names: &[Option<&str>], formula: &Formula) -> Result<Vec<Operand>> {
    let inputs: Vec<_> = formula.inputs().collect();
    let known = inputs.join(", ");
    let Some(names) = names.iter().copied().collect::<Option<Vec<_>>>().or((inputs.len() == 1).then(|| inputs.clone()))
    else {
        bail!("a .npy file holds one array, and the formula reads {known}; save them in a .safetensors file");
    };
    let unused = names.iter().find(|name| !inputs.contains(name) && seeded_by(formula, name).is_none());
    if let Some(missing) = inputs.iter().find(|input| !names.contains(input)) {
        let or_rename = unused.map(|name| format!(", or rename `{}`", name.escape_debug())).unwrap_or_default();
        bail!("it has no tensor named `{missing}`, which the formula reads; add one{or_rename}");
    }
    if let Some(name) = unused {
        let is_gradient = inputs.iter().any(|input| name.strip_prefix('d') == Some(input));
        ensure!(!is_gradient, "the tensor `{name}` is the gradient of an input, which is a result; remove it");
        bail!("the formula reads {known}, and not the tensor `{}`; use it or remove it", name.escape_debug());
    }
    let seed = |name| seeded_by(formula, name).map(|output| seed_of(formula, output));
    names.into_iter().filter_map(|name| seed(name).or_else(|| formula.operand(name).map(Ok))).collect()
}

fn roles_named(names: &[Option<&str>], roles: &[Role]) -> Result<Vec<Operand>> {
    let found: Vec<_> = match names {
        [_] => vec![roles[0]],
        _ => names.iter().flatten().map(|name| role_named(name, roles)).collect::<Result<_>>()?,
    };
    ensure!(found.contains(&roles[0]), "it has no tensor named `{}`", role_name(roles[0]));
    Ok(found.into_iter().map(Operand::from).collect())
}

fn role_named(given: &str, roles: &[Role]) -> Result<Role> {
    roles.iter().copied().find(|&role| role_name(role) == given).with_context(|| {
        let known = list(roles.iter().map(|&role| role_name(role)));
        let fix = match given {
            "input" | "X" => "rename it to `x`",
            "weight" | "gamma" | "w" => "rename it to `scale`",
            "beta" | "b" => "rename it to `bias`",
            "grad" | "grad_output" | "grad_y" => "rename it to `dy`",
            "moments" | "mean" | "variance" if roles[0] == Role::X => "add --step apply to use it",
            _ => "rename or remove it",
        };
        format!("the tensor `{}` is none of {known}; {fix}", given.escape_debug())
    })
}
