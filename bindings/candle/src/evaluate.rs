//! A formula's two steps on candle's tensors.

use arrayvec::ArrayVec;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use mvn_runtime::__private::MAX_OPERANDS;

use crate::call::{Call, Input};
use crate::dtype::{from_candle, is_float};
use crate::form::{Batch, Form};
use crate::graph::{self, Computed, constant};
use crate::locks::Locks;
use crate::portable::is_portable;
use crate::sets::Sets;
use crate::signature::Signature;

/// All of a call but its tensors.
#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub text: mvn_runtime::Formula,
    pub sets: Sets,
    pub epsilon: f64,
    pub scalars: Vec<(String, f64)>,
}

impl Operation {
    /// The outputs, in the order of the text. `inputs` has a tensor for each of the text's inputs that is no scalar.
    pub fn evaluate(&self, inputs: &[Option<&Tensor>]) -> Result<Vec<Tensor>> {
        let named = || self.text.inputs().zip(inputs).filter_map(|(name, input)| Some((name, (*input)?)));
        let mut forms = Vec::with_capacity(inputs.len());
        for (name, input) in self.text.inputs().zip(inputs) {
            forms.push(input.map(|tensor| Form::of(name, tensor)).transpose()?);
        }
        let batch = Batch::take(&mut forms, &self.sets);
        let parents: Vec<_> = inputs.iter().flatten().copied().filter(|input| needs_gradient(input)).collect();
        let (text, sets, is_saved) = (self.text.clone(), self.sets.clone(), !parents.is_empty());
        let signature =
            Signature { text, sets, inputs: forms, is_saved, gradients: Vec::new(), is_portable: is_portable() };

        let mut results = self.run(&signature, &batch, named())?;
        if parents.is_empty() {
            return Ok(results.into_iter().map(constant).collect());
        }
        let saved = results.drain(self.text.outputs().count()..).next().map(constant);
        let inputs = inputs.iter().map(|input| input.cloned()).collect();
        let forward = Forward { operation: self.clone(), signature, batch, inputs, saved };
        let results = graph::record(results, &parents, move |outputs, gradients| forward.backward(outputs, gradients))?;
        let reads = self.reads();
        let is_tracked = |output| named().any(|(name, input)| needs_gradient(input) && reads(output, name));
        let outputs = self.text.outputs().zip(results);
        Ok(outputs.map(|(name, result)| if is_tracked(name) { result } else { result.detach() }).collect())
    }

    /// Tells whether an output is computed from an input.
    fn reads(&self) -> impl Fn(&str, &str) -> bool {
        let (sources, operand) = (self.text.sources(), |name: &str| self.text.operand(name));
        move |output, input| {
            operand(output).zip(operand(input)).is_some_and(|(output, input)| sources[output].has(input))
        }
    }

    fn run<'a>(
        &self,
        signature: &Signature,
        batch: &Batch,
        tensors: impl Iterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Vec<Computed>> {
        let tensors: ArrayVec<_, MAX_OPERANDS> = tensors.collect();
        let locks = Locks::<MAX_OPERANDS>::of(tensors.iter().map(|&(_, tensor)| tensor));
        let (mut device, mut inputs) = (None, Vec::with_capacity(signature.inputs.len()));
        for ((name, tensor), storage) in tensors.into_iter().zip(locks.storages()) {
            let first = *device.get_or_insert(tensor.device());
            if !tensor.device().same_device(first) {
                let (lhs, rhs) = (first.location(), tensor.device().location());
                return Err(Error::DeviceMismatchBinaryOp { lhs, rhs, op: "mvn" }.bt());
            }
            inputs.push(Input::of(name, tensor, storage)?);
        }
        let call = Call { signature, batch, epsilon: self.epsilon, scalars: &self.scalars, inputs: &inputs };
        match device {
            None | Some(Device::Cpu) => crate::cpu::run(&call),
            #[cfg(feature = "cuda")]
            Some(Device::Cuda(device)) => crate::cuda::run(&call, device),
            Some(other) => {
                bail!("mvn-candle runs on the CPU and, with its `cuda` feature, on CUDA; not on {:?}", other.location())
            }
        }
    }
}

/// A mask that a comparison made is tracked too.
fn needs_gradient(input: &Tensor) -> bool {
    input.track_op() && input.dtype() != DType::U8
}

/// What the backward step needs of a forward call, besides its outputs.
struct Forward {
    operation: Operation,
    signature: Signature,
    batch: Batch,
    inputs: Vec<Option<Tensor>>,
    /// The statistics of the sets.
    saved: Option<Tensor>,
}

impl Forward {
    /// From the gradients of some `outputs`, that of each tracked input.
    ///
    /// A `Var` that those outputs do not read gets none. Any other such input gets zeros, since candle would panic.
    fn backward(&self, outputs: &[Tensor], given: Vec<Option<Tensor>>) -> Result<Vec<Option<Computed>>> {
        let text = &self.operation.text;
        // The runtime reads no fp8. In f32, such a gradient gets as far as the rule that says why there is none.
        // candle casts fp8 only on the CPU.
        let readable = |given: Tensor| {
            if has_float_type(&given) {
                return given.contiguous();
            }
            given.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_device(given.device())
        };
        let given = given.into_iter().map(|given| given.map(readable).transpose()).collect::<Result<Vec<_>>>()?;

        let seeded = || text.outputs().zip(&given).filter_map(|(name, given)| given.as_ref().map(|_| name));
        let reads = self.operation.reads();
        let is_reached = |input| seeded().any(|output| reads(output, input));
        let tracked = || self.inputs.iter().map(|input| input.as_ref().filter(|input| needs_gradient(input)));
        let wanted: Vec<_> = (text.inputs().zip(tracked()))
            .map(|(name, input)| input.filter(|input| !input.is_variable() || is_reached(name)))
            .collect();
        let gradients =
            wanted.iter().copied().chain(given.iter().map(Option::as_ref)).map(|tensor| from_candle(tensor?.dtype()));
        let signature =
            Signature { gradients: gradients.collect(), is_portable: is_portable(), ..self.signature.clone() };

        // The step reads what is cheapest among the forward step's tensors, and ignores the rest.
        let gradient_names: Vec<_> = text.outputs().map(|name| format!("d{name}")).collect();
        let tensors = (text.inputs().zip(self.inputs.iter().map(Option::as_ref)))
            .chain(text.outputs().zip(outputs.iter().map(|output| Some(output).filter(|it| has_float_type(it)))))
            .chain(gradient_names.iter().map(String::as_str).zip(given.iter().map(Option::as_ref)))
            .chain([("saved", self.saved.as_ref())]);
        let tensors = tensors.filter_map(|(name, tensor)| Some((name, tensor?)));
        let mut computed = self.operation.run(&signature, &self.batch, tensors)?.into_iter();
        let of_tracked = tracked().zip(&wanted).filter(|(input, _)| input.is_some());
        Ok(of_tracked.map(|(_, wanted)| wanted.and_then(|_| computed.next())).collect())
    }
}

fn has_float_type(tensor: &Tensor) -> bool {
    from_candle(tensor.dtype()).is_some_and(is_float)
}
