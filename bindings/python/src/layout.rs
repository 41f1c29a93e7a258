//! A layout from a call's tensors.

use mvn_codegen::{Operand, Problem};
use mvn_runtime::{ANY, DType, Formula, Layout, Norm, Role};
use pyo3::PyResult;

use crate::dlpack::{Form, dense_strides};
use crate::error;
use crate::formula::gradient_of;
use crate::name::Fit;

pub fn of_forms(formula: Option<&Formula>, forms: &[Form]) -> PyResult<Layout> {
    let start = match (formula, forms.first()) {
        (Some(formula), _) => formula.inputs().fold(Layout::default(), Layout::scalar),
        (None, Some(x)) if x.operand == Role::X.into() => Layout::new(x.dtype, &x.shape),
        (None, _) => return Err(error("x is missing; pass an array")),
    };
    forms.iter().try_fold(start, |layout, form| {
        let (name, layout) = match (formula.and_then(|formula| formula.name(form.operand)), form.operand.role()) {
            (Some(name), _) => match formula.and_then(|formula| gradient_of(formula, name)) {
                Some(value) => (name, layout.gradient(value, form.dtype)),
                None if form.operand == Operand::SAVED => (name, layout.saved()),
                None if form.fit == Fit::Input => (name, layout.input(name, form.dtype, &form.shape)),
                None => (name, layout),
            },
            (_, Some(role)) if role.is_elementwise() || matches!(role, Role::OutScale | Role::Mean | Role::Rstd) => {
                (role.name(), add(layout, role, form.dtype, &form.shape)?)
            }
            _ => return Ok(layout),
        };
        Ok(if needs_strides(form) { layout.strides_of(name, &form.strides) } else { layout })
    })
}

/// A launch has less to check where the layout names no strides.
fn needs_strides(form: &Form) -> bool {
    let mut form = form.clone();
    if let Some(batch @ &mut ANY) = form.shape.first_mut() {
        *batch = 2;
    }
    !form.is_dense()
}

/// Refuses a formula's outputs and gradients that do not suit it. A layout has no place for their types and shapes.
pub fn check(norm: &Norm, formula: Option<&Formula>, forms: &[Form]) -> PyResult<()> {
    if let Some(formula) = formula {
        let dense: Vec<_> =
            forms.iter().map(|form| Form { strides: dense_strides(&form.shape), ..form.clone() }).collect();
        if let Ok(problem) = norm.problem(&of_forms(Some(formula), &dense)?) {
            forms.iter().try_for_each(|form| check_form(&problem, form))?;
        }
    }
    Ok(())
}

fn check_form(problem: &Problem, form: &Form) -> PyResult<()> {
    if !problem.spec.tensors().has(form.operand) {
        return Ok(());
    }
    let (dtype, shape) = (problem.spec.dtype(form.operand), problem.output_shape(form.operand));
    if form.dtype == dtype && *form.shape == *shape {
        return Ok(());
    }
    let given = format!("{} is {} of shape {:?}", problem.name(form.operand), form.dtype, form.shape);
    Err(error(format!("{given}, but the formula gives {dtype} of shape {shape:?}; pass that")))
}

pub fn add(layout: Layout, role: Role, dtype: DType, shape: &[usize]) -> PyResult<Layout> {
    Ok(match role {
        Role::X => layout,
        Role::Scale => layout.scale(dtype, shape),
        Role::Bias => layout.bias(dtype, shape),
        Role::Residual => layout.residual(dtype, shape),
        Role::Y => layout.y(dtype),
        Role::Sum => layout.sum(dtype),
        Role::Dy => layout.dy(dtype, shape),
        Role::Dsum => layout.dsum(dtype, shape),
        Role::Dx => layout.dx(dtype),
        Role::Dscale => layout.dscale(dtype),
        Role::Dbias => layout.dbias(dtype),
        Role::OutScale | Role::Mean | Role::Rstd if dtype != DType::F32 => {
            return Err(error(format!("{role} cannot be {dtype}; use f32")));
        }
        Role::OutScale => layout.out_scale(),
        Role::Mean => layout.mean(),
        Role::Rstd => layout.rstd(),
        _ => return Err(error(format!("{role} follows from the operation; pass it to the launch alone"))),
    })
}
