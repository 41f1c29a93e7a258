//! Types, shapes and strides, which options and formulas write alike.

use mvn_codegen::{ANY, DType};
use syn::Result;

use crate::in_place::Replacements;
use crate::keys::Keys;
use crate::parse::{Form, Value};
use crate::spell::SpelledLayout;

pub const FLOATS: &[DType] = &[DType::F16, DType::BF16, DType::F32];

pub fn default_dtype(keys: &Keys) -> Result<DType> {
    let dtype = keys.read("dtype", |value| dtype(value, FLOATS))?;
    dtype.ok_or_else(|| keys.error(&[], "`dtype` is missing; add `dtype: f16`, bf16 or f32"))
}

pub fn default_shape(keys: &Keys) -> Result<Vec<usize>> {
    match keys.read("shape", shape)? {
        Some(shape) => keys.refuse(&["len"], "is short for `shape: [_, len]`; keep one of the two").map(|()| shape),
        None => Ok(vec![ANY, keys.read("len", size)?.unwrap_or(ANY)]),
    }
}

/// A type, a shape, or both. `other` is what else the value might have been.
pub fn type_and_shape(
    value: &Value,
    other: &str,
    dtype: impl Fn(&Value) -> Result<DType>,
) -> Result<(Option<DType>, Option<Vec<usize>>)> {
    match &value.form {
        Form::Word(_) => Ok((Some(dtype(value)?), None)),
        Form::List(_) => Ok((None, Some(shape(value)?))),
        Form::Applied(name, sizes) => Ok((Some(dtype(name)?), Some(shape(sizes)?))),
        _ => Err(value.error(format!("expected {other}, a type, a shape, or both as in `f32[4096]`"))),
    }
}

/// `true` for the `usual` type, `false` for none, or a type. `shape` tells why a shape cannot be given.
pub fn optional_type(value: &Value, usual: DType, shape: &str) -> Result<Option<DType>> {
    match value.form {
        Form::Bool(wanted) => Ok(wanted.then_some(usual)),
        Form::Word(_) => dtype(value, FLOATS).map(Some),
        _ => Err(value.error(format!("expected `true`, `false` or a type; {shape}"))),
    }
}

/// An output that is written in place has its input's strides, unless it states its own.
pub fn with_strides(mut layout: SpelledLayout, keys: &Keys, in_place: &Replacements) -> Result<SpelledLayout> {
    let stated = |name: &str| keys.get(&format!("{name}_strides"));
    for (name, value) in keys.strides() {
        let strides = value.each(|stride| stride.number("a stride of 0 or more"))?;
        let heirs = in_place.names().filter(|&(input, output)| input == name && stated(output).is_none());
        layout = heirs.fold(layout.strides_of(&name, &strides), |layout, (_, heir)| layout.strides_of(heir, &strides));
    }
    Ok(layout)
}

pub fn dtype(value: &Value, allowed: &[DType]) -> Result<DType> {
    value.choice(&allowed.iter().map(|&dtype| (dtype.name(), dtype)).collect::<Vec<_>>())
}

fn shape(value: &Value) -> Result<Vec<usize>> {
    if matches!(value.form, Form::List(_)) {
        value.each(size)
    } else {
        Err(value.error("expected a shape, such as `[_, 64]`"))
    }
}

fn size(value: &Value) -> Result<usize> {
    if matches!(value.form, Form::Open) {
        Ok(ANY)
    } else {
        value.number("a size, or `_` for one that each call chooses")
    }
}
