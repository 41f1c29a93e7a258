//! What a call is prepared for: all of it but the batch, the numbers and the addresses.

use candle_core::{Error, Result, bail};
use mvn_runtime::__private::Operand;
use mvn_runtime::{DType, Device, Formula, Layout, Norm, Step};

use crate::dtype::is_shared;
use crate::form::Form;
use crate::sets::Sets;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub text: Formula,
    pub sets: Sets,
    /// For each of the text's inputs. A scalar has none.
    pub inputs: Vec<Option<Form>>,
    /// Whether the forward step leaves its statistics for a backward step.
    pub is_saved: bool,
    /// Going backward, for each input and then each output: the type of its gradient, if the call has that.
    pub gradients: Vec<Option<DType>>,
    pub is_portable: bool,
}

/// An operation that is ready to run on a device, with what it writes.
pub(crate) struct Prepared<P> {
    pub operation: P,
    pub outputs: Vec<Output>,
}

/// A dense tensor for a call to allocate and fill.
pub(crate) struct Output {
    pub operand: Operand,
    pub dtype: DType,
    /// With the batch taken out.
    pub shape: Vec<usize>,
}

impl Signature {
    pub fn prepare<D: Device>(&self, device: &D) -> Result<Prepared<D::Prepared>> {
        let (norm, layout) = (self.norm(), self.layout());
        let mut outputs = Vec::new();
        for (name, dtype, shape) in norm.outputs(&layout).map_err(Error::wrap)? {
            if !is_shared(dtype) {
                bail!("{name} would be {dtype}, which candle's tensors cannot hold; cast it to f8e4m3 or a wider float")
            }
            outputs.push(Output { operand: self.operand(&name)?, dtype, shape });
        }
        Ok(Prepared { operation: norm.prepare(device, &layout).map_err(Error::wrap)?, outputs })
    }

    /// The number that the runtime knows a name by.
    pub fn operand(&self, name: &str) -> Result<Operand> {
        self.text.operand(name).ok_or_else(|| Error::msg(format!("the formula has no {name}")))
    }

    fn norm(&self) -> Norm {
        let step = if self.gradients.is_empty() { Step::Normalize } else { Step::Backward };
        self.sets.norm().formula(&self.text).step(step).portable(self.is_portable)
    }

    fn layout(&self) -> Layout {
        let mut layout = if self.is_saved { Layout::default().saved() } else { Layout::default() };
        for (name, form) in self.text.inputs().zip(&self.inputs) {
            layout = match form {
                Some(Form { dtype, shape, strides }) if strides.is_empty() => layout.input(name, *dtype, shape),
                Some(Form { dtype, shape, strides }) => layout.input(name, *dtype, shape).strides_of(name, strides),
                None => layout.scalar(name),
            };
        }
        let gradients = self.text.inputs().chain(self.text.outputs()).zip(&self.gradients);
        gradients.fold(layout, |layout, (name, gradient)| match *gradient {
            Some(dtype) => layout.gradient(name, dtype),
            None => layout,
        })
    }
}

#[test]
fn a_portable_call_has_no_cooperative_kernel() {
    let meets_grid = |is_portable| {
        let x = Form { dtype: DType::F16, shape: [1, 1 << 23].into_iter().collect(), strides: Default::default() };
        let (text, inputs) = ("y = norm(x)".parse().unwrap(), vec![Some(x)]);
        let call = Signature { text, sets: Sets::Rows, inputs, is_saved: false, gradients: Vec::new(), is_portable };
        call.norm().ptx(&mvn_runtime::Gpu::H100, &call.layout()).unwrap().contains("%envreg")
    };
    assert_eq!([false, true].map(meets_grid), [true, false]);
}
