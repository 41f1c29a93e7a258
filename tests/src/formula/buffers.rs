//! The memory of a formula's call on the host, poisoned like that of any other.

use mvn_runtime::{Args, HostBuffer, Role};

use super::case::{Contents, FormulaCase};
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
}

impl Memory {
    /// As it is before the call.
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
        Self { regions: inputs.chain(outputs).collect(), samples: None }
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
