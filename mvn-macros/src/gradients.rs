//! From the keys of a formula's backward step to a layout.

use mvn_codegen::{DType, Flags, Operation, Problem, Step};
use syn::Result;

use crate::blame::blame;
use crate::formula::Written;
use crate::keys::{Keys, gradient_key};
use crate::parse::Value;
use crate::spell::SpelledLayout;
use crate::tensors::{FLOATS, optional_type};

/// Adds `saved` and the gradients to a `layout` of the inputs. Each is by default like the tensor that it belongs to.
pub fn layout(keys: &Keys, written: &Written, operation: &Operation, layout: SpelledLayout) -> Result<SpelledLayout> {
    let mut layout = if keys.read("saved", Value::flag)? == Some(true) { layout.saved() } else { layout };
    if !keys.have_gradients(operation.flags.step) {
        return Ok(layout);
    }

    // The outputs get their types from the forward step.
    let forward = Operation { flags: Flags { step: Step::Normalize, ..operation.flags }, ..operation.clone() };
    let Problem { spec, .. } = Problem::new(&forward, &layout.value).map_err(|error| blame(keys, &error))?;
    for name in written.names() {
        let tensor = written.formula.operand(name).filter(|&operand| spec.has(operand));
        let own = tensor.map(|tensor| spec.dtype(tensor)).filter(|&dtype| dtype != DType::U8);
        // The generator tells why a scalar, a mask or a quantized output has no gradient.
        let usual = own.filter(|dtype| FLOATS.contains(dtype)).unwrap_or(DType::F32);
        let wanted = match gradient_key(written, name).and_then(|key| keys.get(&key)) {
            Some(value) => optional_type(value, usual, &format!("a gradient has the shape of `{name}`"))?,
            None => own.map(|_| usual),
        };
        match wanted {
            Some(dtype) => layout = layout.gradient(name, dtype),
            None => keys.refuse(&[&format!("d{name}_strides")], "is for a gradient that is left out; leave it out")?,
        }
    }
    Ok(layout)
}
