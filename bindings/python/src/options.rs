//! Reads `mvnorm._options.Options`.

use mvn_runtime::{Activation, Formula, Norm, Role, Step};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::error;

pub struct Options {
    pub norm: Norm,
    pub formula: Option<Formula>,
    /// `None` with groups.
    axes: Option<Vec<isize>>,
    mean: bool,
    step: Step,
    pub epsilon: f32,
    pub alpha: Option<f32>,
}

impl Options {
    /// Fields are read by position, which costs a call far less than by name.
    pub fn read(fields: &Bound<'_, PyTuple>, step: Step) -> PyResult<Self> {
        let field = |position| fields.get_borrowed_item(position);
        let (axes, groups): (Option<Vec<isize>>, Option<isize>) = (field(0)?.extract()?, field(1)?.extract()?);
        let groups = groups.map(usize::try_from).transpose().map_err(|_| error("groups is negative; use 1 or more"))?;
        let channel_axis = Some(field(2)?.extract()?).filter(|&axis| groups.is_some() || axis != 1);
        let activation: Option<PyBackedStr> = field(9)?.extract()?;
        let mean = field(3)?.extract()?;
        let norm = channel_axis
            .into_iter()
            .fold(over_sets(axes.as_deref(), groups)?, Norm::channel_axis)
            .mean(mean)
            .variance(field(4)?.extract()?)
            .epsilon_outside(field(6)?.extract()?)
            .scale_offset(field(7)?.extract()?)
            .round_before_scale(field(8)?.extract()?)
            .activation(parse_activation(activation.as_deref())?)
            .nan_to_zero(field(11)?.extract()?)
            .batch_invariant(field(12)?.extract()?)
            .step(step);
        Ok(Self { norm, formula: None, axes, mean, step, epsilon: field(5)?.extract()?, alpha: field(10)?.extract()? })
    }

    pub fn with_formula(self, formula: &Formula) -> Self {
        Self { norm: self.norm.formula(formula), formula: Some(formula.clone()), ..self }
    }

    pub fn has_groups(&self) -> bool {
        self.axes.is_none()
    }

    /// What the forward step saves, or the backward step is given.
    pub fn statistics(&self) -> &'static [Role] {
        let both = match self.step {
            Step::Backward => &[Role::GivenMean, Role::GivenRstd],
            _ => &[Role::Mean, Role::Rstd],
        };
        if self.mean { both } else { &both[1..] }
    }

    /// How many of the first axes only tell sets apart.
    pub fn batch_axes(&self, rank: usize) -> usize {
        let from_front = |&axis: &isize| if axis < 0 { rank.saturating_add_signed(axis) } else { axis as usize };
        self.axes.as_ref().map_or(1, |axes| axes.iter().map(from_front).min().unwrap_or(0)).min(rank)
    }
}

pub fn over_sets(axes: Option<&[isize]>, groups: Option<usize>) -> PyResult<Norm> {
    match (axes, groups) {
        (Some(_), Some(_)) => Err(error("both axes and groups are given; choose one")),
        (Some(axes), None) => Ok(Norm::axes(axes)),
        (None, Some(groups)) => Ok(Norm::group(groups)),
        (None, None) => Ok(Norm::layer()),
    }
}

pub fn parse_activation(name: Option<&str>) -> PyResult<Option<Activation>> {
    name.map(str::parse).transpose().map_err(error)
}

/// Only the merge step reads `shards`.
pub fn parse_step(name: &str, shards: usize) -> PyResult<Step> {
    match name {
        "normalize" => Ok(Step::Normalize),
        "backward" => Ok(Step::Backward),
        "moments" => Ok(Step::Moments),
        "merge" => Ok(Step::Merge(shards)),
        "apply" => Ok(Step::Apply),
        _ => Err(error(format!("there is no step `{name}`; choose one of normalize, backward, moments, merge, apply"))),
    }
}
