//! Runs a text that a test has written, on values that it has chosen.

use std::collections::BTreeMap;

use mvn_runtime::{DType, Error, Formula};

use super::buffers::Memory;
use super::case::{Contents, FormulaCase, Input, Output};
use super::device::Device;
use super::tree::{Scope, Tree};
use crate::{Case, Tensor, number};

/// An input of f32.
#[derive(Clone, Copy, Debug)]
pub enum Given<'a> {
    /// A dense tensor of this shape.
    Tensor(&'a [usize], &'a [f32]),
    /// A number that goes by value.
    Scalar(f32),
}

/// The outputs by name. The sets are the rows of the first input, which has the formula's whole shape.
pub fn run(device: &dyn Device, text: &str, given: &[(&str, Given)]) -> Result<BTreeMap<String, Vec<f64>>, Error> {
    let input = |&(name, given): &(&str, Given)| {
        let (tensor, value) = match given {
            Given::Tensor(shape, _) => (Some(Tensor::dense(DType::F32, shape)), 0.0),
            Given::Scalar(value) => (None, value.into()),
        };
        Input::new(name.to_owned(), tensor, Contents::Normal(value, 0.0))
    };
    let (formula, inputs): (Formula, Vec<_>) = (text.parse()?, given.iter().map(input).collect());
    let shape = inputs[0].tensor.clone().expect("the first input is a tensor").shape;
    let frame = Case::layer(text, DType::F32, &shape);
    let mut case = FormulaCase {
        frame,
        tree: Tree::default(),
        formula,
        inputs,
        outputs: Vec::new(),
        seed: 0,
        saves: false,
        passes_all: false,
    };
    for (name, dtype, own) in case.norm().outputs(&case.layout())? {
        let scope = Scope::Run(shape[shape.len() - 1] / own[own.len() - 1]);
        case.outputs.push(Output::new(name, Tensor::dense(dtype, &own), scope));
    }

    let mut memory = Memory::new(&case);
    for region in &mut memory.regions {
        if let Some((_, Given::Tensor(_, values))) = given.iter().find(|(name, _)| *name == region.name) {
            let bytes = region.buffer.bytes_mut();
            (0..).zip(*values).for_each(|(offset, &value)| number::write(DType::F32, bytes, offset, value.into()));
        }
    }
    device.run_formula(&case, &mut memory)?;
    let outputs = memory.regions.into_iter().filter(|region| region.is_output);
    Ok(outputs.map(|region| (region.name, region.buffer.values().collect())).collect())
}
