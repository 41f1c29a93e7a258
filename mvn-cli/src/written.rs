//! The step and the layout of an operation that a formula spells.

use mvn_runtime::{DType, Layout, Norm, Step};

use crate::call::Call;
use crate::options::Options;
use crate::tensor::Forms;

/// With the gradient of an output among the `inputs`, every float tensor that the formula reads gets one of its own type.
pub fn call(options: &Options, inputs: &Forms, call: Call) -> (Norm, Layout) {
    let (seeds, mut layout) = (options.seeds(inputs), Layout::default());
    for (&operand, form) in inputs {
        let name = options.name(operand);
        let has_gradient = !seeds.is_empty() && form.dtype() != DType::U8 && !form.is_number();
        layout = match form.shape() {
            _ if seeds.has(operand) => layout.gradient(&name[1..], form.dtype()),
            shape if has_gradient => layout.input(name, form.dtype(), shape).gradient(name, form.dtype()),
            [] => layout.scalar(name),
            shape => layout.input(name, form.dtype(), shape),
        };
    }
    let step = if call == Call::Backward { Step::Backward } else { Step::Normalize };
    (options.norm().step(step), if call == Call::Forward { layout } else { layout.saved() })
}
