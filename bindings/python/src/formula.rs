//! A parsed formula, and what it makes of its inputs.

use std::cmp::Reverse;

use mvn_codegen::graph::Scope;
use mvn_runtime::{Layout, Step};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::error;
use crate::name::{Access, Fit, Name};
use crate::options::Options;

/// An output's name, its type, and the elements that share one of its values: `None` stands for a whole set.
type Output = (String, &'static str, Option<u64>);

#[pyclass(frozen, module = "mvnorm._native")]
pub struct Formula(pub mvn_runtime::Formula);

#[pymethods]
impl Formula {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        text.parse().map(Self).map_err(error)
    }

    /// The names of the inputs and those of the outputs, in the order of the text.
    fn names(&self) -> (Vec<&str>, Vec<&str>) {
        (self.0.inputs().collect(), self.0.outputs().collect())
    }

    /// The formula's shape and its outputs, from the name, type and shape of each input that is not a scalar.
    #[pyo3(signature = (options, tensors, /))]
    fn describe(
        &self,
        options: &Bound<PyTuple>,
        tensors: Vec<(PyBackedStr, PyBackedStr, Vec<usize>)>,
    ) -> PyResult<(Vec<usize>, Vec<Output>)> {
        let mut layout = self.0.inputs().fold(Layout::default(), Layout::scalar);
        for (name, dtype, shape) in &tensors {
            layout = layout.input(name, dtype.parse().map_err(error)?, shape);
        }
        let problem = Options::read(options, Step::Normalize)?.with_formula(&self.0).norm.problem(&layout);
        let problem = problem.map_err(error)?;
        let describe = |output| {
            let tensor = problem.spec.tensor(output);
            let block = match tensor.scope {
                Scope::Call | Scope::Set => None,
                Scope::Block(Reverse(len)) => Some(len),
                Scope::Element => Some(1),
            };
            (problem.name(output).to_owned(), tensor.dtype.name(), block)
        };
        Ok((problem.shape().to_vec(), problem.spec.outputs().map(describe).collect()))
    }
}

impl Formula {
    /// `text` is one of its [`names`](Self::names).
    pub fn name<'a>(&self, text: &'a str, access: Access) -> Name<'a> {
        let operand = self.0.operand(text).expect("the name is the formula's own");
        Name { text, operand, fit: if access == Access::Read { Fit::Input } else { Fit::Output }, access }
    }
}
