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
        let (axes, groups): (Option<Vec<isize>>, Option<isize>) = (field(fields, 0)?, field(fields, 1)?);
        let groups = groups.map(usize::try_from).transpose().map_err(|_| error("groups is negative; use 1 or more"))?;
        let channel_axis = Some(field(fields, 2)?).filter(|&axis| groups.is_some() || axis != 1);
        let activation: Option<PyBackedStr> = field(fields, 9)?;
        let mean = field(fields, 3)?;
        let norm = channel_axis
            .into_iter()
            .fold(over_sets(axes.as_deref(), groups)?, Norm::channel_axis)
            .mean(mean)
            .variance(field(fields, 4)?)
            .epsilon_outside(field(fields, 6)?)
            .scale_offset(field(fields, 7)?)
            .round_before_scale(field(fields, 8)?)
            .activation(parse_activation(activation.as_deref())?)
            .nan_to_zero(field(fields, 11)?)
            .batch_invariant(field(fields, 12)?)
            .step(step);
        Ok(Self { norm, formula: None, axes, mean, step, epsilon: field(fields, 5)?, alpha: field(fields, 10)? })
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

/// An error names the keyword.
fn field<'py, T: FromPyObjectOwned<'py>>(fields: &Bound<'py, PyTuple>, position: usize) -> PyResult<T> {
    fields.get_borrowed_item(position)?.extract::<T>().or_else(|cause| {
        let (python, cause) = (fields.py(), Into::<PyErr>::into(cause));
        let name = fields.getattr("_fields")?.get_item(position)?;
        Err(PyErr::from_type(cause.get_type(python), format!("{name}: {}", cause.value(python))))
    })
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
