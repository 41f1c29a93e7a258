//! The memory of a formula's call on the host, poisoned like that of any other.

use mvn_runtime::{Args, HostBuffer, Role};

use super::case::{Contents, FormulaCase, Output, SAVED};
use crate::data::noise;
use crate::{Buffer, Tensor, number};

/// The buffer of an input or an output.
#[derive(Clone, Debug)]
pub struct Region {
    /// The name that it is passed under: the output's, if it is used in place.
    pub name: String,
    /// Whether it is passed as an output.
    pub is_output: bool,
    /// The tensor between its guards.
    pub buffer: Buffer,
}

/// All the buffers of a call.
#[derive(Clone, Debug)]
pub struct Memory {
    /// The inputs that are only read, and then the outputs.
    pub regions: Vec<Region>,
    /// The call's batch, if it takes only the first few samples.
    pub samples: Option<usize>,
    /// Tells calls that are otherwise equal apart. The simulator orders its warps by it.
    pub run: u64,
}

impl Memory {
    /// As it is before the forward call.
    pub fn new(case: &FormulaCase) -> Self {
        let is_replaced = |input| case.outputs.iter().any(|output| output.replaces == Some(input));
        let inputs = (0..case.inputs.len()).filter(|&input| !is_replaced(input)).filter_map(|input| {
            Some(Region { name: case.inputs[input].name.clone(), is_output: false, buffer: case.filled(input)? })
        });
        let outputs = case.outputs.iter().map(|output| {
            let blank = || poisoned(Role::Y, &output.tensor, &case.output_offsets(output));
            let buffer = output.replaces.and_then(|input| case.filled(input)).unwrap_or_else(blank);
            Region { name: output.name.clone(), is_output: true, buffer }
        });
        let saved = case.saved().map(|Tensor { dtype, shape, .. }| {
            let buffer = Buffer::poisoned(Role::Y, dtype, 0, shape.iter().product());
            Region { name: SAVED.to_owned(), is_output: true, buffer }
        });
        Self { regions: inputs.chain(outputs).chain(saved).collect(), samples: None, run: 0 }
    }

    /// The memory of the backward call that follows: the buffers that are `passed` on, and then the gradients.
    pub(super) fn for_backward(&self, case: &FormulaCase, passed: impl Fn(&str) -> bool) -> Self {
        let kept =
            self.regions.iter().filter(|it| passed(&it.name)).map(|it| Region { is_output: false, ..it.clone() });
        let given = case.outputs.iter().filter_map(Output::as_gradient).zip(0..).map(|(gradient, number)| Region {
            buffer: case.given(&gradient, number),
            name: gradient.name,
            is_output: false,
        });
        let asked = case.inputs.iter().filter_map(|input| {
            let buffer = input.gradient.as_ref().map(|it| poisoned(Role::Dx, it, &case.input_offsets(it)))?;
            Some(Region { name: format!("d{}", input.name), is_output: true, buffer })
        });
        Self { regions: kept.chain(given).chain(asked).collect(), ..*self }
    }

    /// The buffer that is passed under this name.
    pub fn buffer(&self, name: &str) -> &Buffer {
        &self.regions.iter().find(|region| region.name == name).expect("the call has this buffer").buffer
    }

    /// The arguments of a call on the host.
    pub fn args(&mut self, case: &FormulaCase) -> Args<HostBuffer<'_>> {
        let start = case.args(self.samples);
        self.regions.iter_mut().fold(start, |args, Region { name, is_output, buffer }| match is_output {
            true => args.output_bytes_of(name, buffer.dtype, buffer.bytes_mut()),
            false => args.input_bytes_of(name, buffer.dtype, buffer.bytes()),
        })
    }
}

fn poisoned(like: Role, tensor: &Tensor, offsets: &[usize]) -> Buffer {
    Buffer::poisoned(like, tensor.dtype, tensor.shift, offsets.iter().max().map_or(0, |last| last + 1))
}

impl FormulaCase {
    /// The value of an input that is no tensor.
    pub(super) fn scalar(&self, input: usize) -> f32 {
        self.value(input, 0, 0) as f32
    }

    /// An input's value at each element of the formula's shape.
    pub(super) fn input_values(&self, input: usize, before: &Memory) -> Vec<f64> {
        let Some(tensor) = &self.inputs[input].tensor else {
            return vec![self.scalar(input).into(); self.frame.elements()];
        };
        let output = self.outputs.iter().find(|output| output.replaces == Some(input));
        let buffer = before.buffer(output.map_or(&self.inputs[input].name, |output| &output.name));
        self.input_offsets(tensor).into_iter().map(|offset| buffer.value(offset)).collect()
    }

    fn filled(&self, input: usize) -> Option<Buffer> {
        let tensor = self.inputs[input].tensor.as_ref()?;
        let offsets = self.input_offsets(tensor);
        let mut buffer = poisoned(Role::X, tensor, &offsets);
        for (set, members) in self.sets().into_iter().enumerate() {
            for at in members {
                number::write(tensor.dtype, buffer.bytes_mut(), offsets[at], self.value(input, set, at));
            }
        }
        if let Some(value) = self.inputs[input].spoiled {
            number::write(tensor.dtype, buffer.bytes_mut(), offsets[self.seed as usize % offsets.len()], value);
        }
        Some(buffer)
    }

    /// It has a mean, and leans towards the first input, so that neither of a norm's corrections comes out near 0.
    fn given(&self, gradient: &Output, number: usize) -> Buffer {
        let (offsets, seed) = (self.output_offsets(gradient), self.seed as usize);
        let mut buffer = poisoned(Role::Dy, &gradient.tensor, &offsets);
        for (at, offset) in offsets.into_iter().enumerate() {
            let value = 0.5 + 0.5 * noise([seed, 0, 0, at]) + noise([seed, number, 3, at]);
            number::write(buffer.dtype, buffer.bytes_mut(), offset, value);
        }
        buffer
    }

    fn value(&self, input: usize, set: usize, at: usize) -> f64 {
        let noise = |purpose, place| noise([self.seed as usize, input, purpose, place]);
        match self.inputs[input].contents {
            Contents::Sets => 3.0 * noise(1, set) + (0.5 * noise(2, set)).exp() * noise(0, at),
            Contents::Normal(mean, deviation) => mean + deviation * noise(0, at),
            Contents::Near(value) => value * (0.5 * noise(0, at)).exp(),
            Contents::Mask(value) if noise(0, at) > -0.7 => value,
            Contents::Mask(_) => 0.0,
        }
    }
}
