//! From the keys that give options their tensors to a layout.

use mvn_codegen::{DType, Flags, Layout, Operation, Problem, Role, Sets};
use syn::Result;

use crate::blame::blame;
use crate::in_place::Replacements;
use crate::keys::Keys;
use crate::parse::{Form, Value};
use crate::spell::SpelledLayout;
use crate::tensors::{FLOATS, default_dtype, default_shape, dtype, optional_type, type_and_shape};

const QUANTIZED: &[DType] = &[DType::F8E4M3, DType::F8E5M2, DType::I8];

/// What the other tensors take their defaults from.
struct Tensors<'a> {
    keys: &'a Keys,
    operation: &'a Operation,
    dtype: DType,
    shape: Vec<usize>,
    is_residual_in_place: bool,
}

pub fn layout(keys: &Keys, operation: &Operation, in_place: &Replacements) -> Result<SpelledLayout> {
    let (dtype, shape) = (default_dtype(keys)?, default_shape(keys)?);
    // The usual shapes of the other tensors follow from the sets, so those are checked first.
    let plain = Operation { flags: Flags::default(), ..operation.clone() };
    Problem::new(&plain, &Layout::new(dtype, &shape)).map_err(|error| blame(keys, &error))?;
    let is_residual_in_place = in_place.names().any(|(input, _)| input == Role::Residual.name());
    Tensors { keys, operation, dtype, shape, is_residual_in_place }.layout()
}

impl Tensors<'_> {
    fn layout(&self) -> Result<SpelledLayout> {
        let mut layout = SpelledLayout::new().input(Role::X.name(), self.dtype, &self.shape);
        for role in [Role::Scale, Role::Bias, Role::Residual] {
            layout = self.with_input(layout, role, self.dtype)?;
        }
        if let Some(dtype) = self.sum()? {
            layout = layout.typed(Role::Sum, dtype);
        }
        layout = self.with_stats(self.with_output(layout)?)?;
        if self.keys.have_gradients(self.operation.flags.step) {
            layout = self.with_gradients(layout)?;
        }
        Ok(layout)
    }

    /// An input that broadcasts: `true`, a type, a shape, or both.
    fn operand(&self, role: Role, usual: DType) -> Result<Option<(DType, Vec<usize>)>> {
        let Some(value) = self.keys.get(role.name()) else { return Ok(None) };
        let (dtype, shape) = match value.form {
            Form::Bool(false) => return Ok(None),
            Form::Bool(true) => (None, None),
            _ => type_and_shape(value, "`true`", |name| dtype(name, FLOATS))?,
        };
        Ok(Some((dtype.unwrap_or(usual), shape.map_or_else(|| self.natural_shape(role, value), Ok)?)))
    }

    fn with_input(&self, layout: SpelledLayout, role: Role, usual: DType) -> Result<SpelledLayout> {
        let operand = self.operand(role, usual)?;
        Ok(operand.into_iter().fold(layout, |layout, (dtype, shape)| layout.input(role.name(), dtype, &shape)))
    }

    fn operand_dtype(&self, role: Role) -> Result<Option<DType>> {
        Ok(self.operand(role, self.dtype)?.map(|(dtype, _)| dtype))
    }

    /// An output that may be left out, and whose usual type is that of its `model`.
    fn optional_output(&self, value: &Value, model: Option<DType>) -> Result<Option<DType>> {
        optional_type(value, model.unwrap_or(self.dtype), "an output has the shape of its input")
    }

    fn natural_shape(&self, role: Role, value: &Value) -> Result<Vec<usize>> {
        let rank = self.shape.len();
        let from_front = |axis: isize| axis.rem_euclid(rank as isize) as usize;
        match &self.operation.sets {
            _ if !matches!(role, Role::Scale | Role::Bias) => Ok(self.shape.clone()),
            &Sets::Groups { channel_axis, .. } => Ok(vec![self.shape[from_front(channel_axis)]]),
            Sets::Axes(axes) if axes.iter().all(|&axis| from_front(axis) >= rank - axes.len()) => {
                Ok(self.shape[rank - axes.len()..].to_vec())
            }
            Sets::Axes(_) => Err(value.error(format!(
                "the reduced axes are not the last ones, so {role} has no usual shape; give it, as in `[64, 1, 1]`"
            ))),
        }
    }

    fn sum(&self) -> Result<Option<DType>> {
        let (residual, in_place) = (self.operand_dtype(Role::Residual)?, self.is_residual_in_place);
        if in_place && residual.is_none() {
            return Err(self.keys.error(&["in_place"], "there is no residual; add `residual: true`"));
        }
        let Some(value) = self.keys.get("sum") else { return Ok(residual.filter(|_| in_place)) };
        match value.form {
            Form::Bool(false) if in_place => Err(value.error("a residual in place becomes the sum; leave `sum` out")),
            _ => self.optional_output(value, residual),
        }
    }

    fn y(&self) -> Result<DType> {
        Ok(self.keys.read("out_dtype", |value| dtype(value, &[FLOATS, QUANTIZED].concat()))?.unwrap_or(self.dtype))
    }

    fn with_output(&self, layout: SpelledLayout) -> Result<SpelledLayout> {
        let y = self.y()?;
        if !QUANTIZED.contains(&y) {
            self.keys.refuse(&["out_scale"], "needs an `out_dtype` of f8e4m3, f8e5m2 or i8")?;
        }
        let given = self.keys.read("out_scale", |value| value.choice(&[("given", true), ("computed", false)]))?;
        let layout = layout.typed(Role::Y, y);
        Ok(if given == Some(true) { layout.typed(Role::OutScale, DType::F32) } else { layout })
    }

    fn with_stats(&self, layout: SpelledLayout) -> Result<SpelledLayout> {
        let Some(value) = self.keys.get("stats") else { return Ok(layout) };
        match (&value.form, value.word()) {
            (Form::Bool(false), _) => Ok(layout),
            (Form::Bool(true), _) => Ok(layout.typed(Role::Mean, DType::F32).typed(Role::Rstd, DType::F32)),
            (_, Some("mean")) => Ok(layout.typed(Role::Mean, DType::F32)),
            (_, Some("rstd")) => Ok(layout.typed(Role::Rstd, DType::F32)),
            _ => Err(value.error("expected `mean`, `rstd`, or `true` for both")),
        }
    }

    /// Each gradient is by default like the tensor that it belongs to.
    fn with_gradients(&self, mut layout: SpelledLayout) -> Result<SpelledLayout> {
        if let Some(value @ Value { form: Form::Bool(false), .. }) = self.keys.get("dy") {
            return Err(value.error("the backward step always reads dy; leave `dy` out"));
        }
        let y = Some(self.y()?).filter(|y| FLOATS.contains(y)).unwrap_or(self.dtype);
        let sum = self.sum()?.or(self.operand_dtype(Role::Residual)?).unwrap_or(self.dtype);
        layout = self.with_input(self.with_input(layout, Role::Dy, y)?, Role::Dsum, sum)?;

        let (scale, bias) = (self.operand_dtype(Role::Scale)?, self.operand_dtype(Role::Bias)?);
        for (role, input) in [(Role::Dx, Some(self.dtype)), (Role::Dscale, scale), (Role::Dbias, bias)] {
            let stated = self.keys.read(role.name(), |value| self.optional_output(value, input))?;
            if let Some(dtype) = stated.unwrap_or(input) {
                layout = layout.typed(role, dtype);
            }
        }
        Ok(layout)
    }
}
