//! From the keys that describe a formula's inputs to a layout.

use mvn_codegen::{DType, Flaw};
use syn::{Error, Result};

use crate::formula::Written;
use crate::keys::Keys;
use crate::parse::{Entry, Form, Value};
use crate::spell::SpelledLayout;
use crate::suggest::no_such;
use crate::tensors::{FLOATS, default_dtype, default_shape, type_and_shape};

pub fn layout(keys: &Keys, written: &Written) -> Result<SpelledLayout> {
    let (entries, mut layout) = (entries(keys)?, SpelledLayout::new());
    for Entry { key, .. } in &entries {
        let name = key.to_string();
        if written.has_output(&name) {
            return Err(Error::new(key.span(), format!("`{name}` {}", Flaw::NotAnInput)));
        } else if !written.has_input(&name) {
            return Err(Error::new(key.span(), no_such("input", &name, written.formula.inputs())));
        }
    }

    let (mut takes_dtype, mut takes_shape) = (false, false);
    for name in written.formula.inputs() {
        let (dtype, shape) = match entries.iter().find(|entry| entry.key == name) {
            Some(entry) if entry.value.word() == Some("scalar") => {
                layout = layout.scalar(name);
                continue;
            }
            Some(entry) => tensor(&entry.value)?,
            None => (None, None),
        };
        takes_dtype |= dtype.is_none();
        takes_shape |= shape.is_none();
        let dtype = dtype.map_or_else(|| default_dtype(keys), Ok)?;
        layout = layout.input(name, dtype, &shape.map_or_else(|| default_shape(keys), Ok)?);
    }
    // Such a key might be taken to hold for the outputs.
    if !takes_dtype {
        keys.refuse(&["dtype"], "is for inputs with no type of their own, and there is none; leave it out")?;
    }
    if !takes_shape {
        keys.refuse(&["shape", "len"], "is for inputs with no shape of their own, and there is none; leave it out")?;
    }
    Ok(layout)
}

fn entries(keys: &Keys) -> Result<Vec<Entry>> {
    let read = |value: &Value| match &value.form {
        Form::Block { tokens, .. } => Entry::list(tokens.clone()),
        _ => Err(value.error("expected names with their types and shapes, as in `{ weight: f32[4096], p: scalar }`")),
    };
    keys.read("inputs", read).map(Option::unwrap_or_default)
}

fn tensor(value: &Value) -> Result<(Option<DType>, Option<Vec<usize>>)> {
    let floats = FLOATS.iter().map(|&dtype| (dtype.name(), dtype));
    let types: Vec<_> = floats.chain([("bool", DType::U8), ("u8", DType::U8)]).collect();
    let expected = "expected f16, bf16 or f32; bool or u8 for a mask; or `scalar` alone, for a number in each call";
    type_and_shape(value, "`scalar`", |name| name.choice(&types).map_err(|_| name.error(expected)))
}

/// An error on the description of an input, or else where the formula first names it.
pub fn blame(keys: &Keys, name: &str, flaw: &Flaw) -> Option<Error> {
    let entries = entries(keys).ok()?;
    if let Some(entry) = entries.iter().find(|entry| entry.key == name) {
        return Some(entry.value.error(format!("{name} {flaw}")));
    }
    // Of two shapes that clash the generator blames the later, but the default is the less likely to be wrong.
    let clash = |Entry { key, value }: &Entry| {
        let (Flaw::Broadcast { shape: usual, others, fix }, (_, Some(shape))) = (flaw, tensor(value).ok()?) else {
            return None;
        };
        let mut sizes = shape.iter().rev().zip(others.iter().rev()).zip(usual.iter().rev());
        let clashes = sizes.any(|((&own, &common), &usual)| own == common && own != usual && own != 1 && usual != 1);
        clashes.then(|| value.error(format!("{key} {}", Flaw::Broadcast { shape, others: usual.clone(), fix })))
    };
    let in_formula = || Some(Error::new(keys.written.as_ref()?.token(name)?.span(), format!("{name} {flaw}")));
    entries.iter().find_map(clash).or_else(in_formula)
}
