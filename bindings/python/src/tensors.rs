//! The tensors and scalars of one call.

use mvn_codegen::{Operand, Operands, Spec};
use mvn_runtime::Role;
use pyo3::PyResult;

use crate::dlpack::{Device, Form, Memory, Sizes};
use crate::error;
use crate::name::Fit;

/// Inputs come first. Where options spell the operation, x leads them.
pub struct Tensors<'a> {
    /// Those of inputs that the step does not read may have no memory.
    pub forms: Vec<Form>,
    pub memory: Vec<Memory<'a>>,
    pub scalars: Vec<(Operand, f32)>,
}

impl<'a> Tensors<'a> {
    pub fn new() -> Self {
        // Enough for a LayerNorm that saves its statistics.
        Self { forms: Vec::with_capacity(6), memory: Vec::with_capacity(6), scalars: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, (mut form, memory): (Form, Memory<'a>)) -> PyResult<()> {
        if form.fit == Fit::Flat {
            if !form.is_dense() {
                return Err(error(format!("{} is not contiguous; pass a copy of it", memory.name)));
            }
            // Its shape follows from x's, and would bring the batch into the key.
            form.shape.clear();
            form.strides.clear();
        }
        self.forms.push(form);
        self.memory.push(memory);
        Ok(())
    }

    /// Gives each of the roles an equal part of one array, which saves allocations.
    pub fn add_parts(&mut self, roles: &[Role], (form, whole): (Form, Memory<'a>)) -> PyResult<()> {
        roles.iter().enumerate().try_for_each(|(position, &role)| {
            self.add((Form { operand: role.into(), ..form.clone() }, whole.part(role.into(), position, roles.len())))
        })
    }

    /// The one that they all lie on.
    pub fn device(&self) -> PyResult<Device> {
        let Memory { name: first, device, .. } =
            self.memory.first().ok_or_else(|| error("x is missing; pass an array"))?;
        match self.memory.iter().find(|tensor| tensor.device != *device) {
            Some(Memory { name, device: other, .. }) => {
                Err(error(format!("{name} is on {other}, but {first} is on {device}; move one of them")))
            }
            None => Ok(*device),
        }
    }

    /// The shape that a formula's inputs broadcast to, if they do. With groups, 1-D ones have no say.
    pub fn common_shape(&self, has_groups: bool) -> Sizes {
        let mut common = Sizes::new();
        for form in self.forms.iter().filter(|form| form.fit == Fit::Input && !(has_groups && form.shape.len() == 1)) {
            while common.len() < form.shape.len() {
                common.insert(0, 1);
            }
            let pairs = common.iter_mut().rev().zip(form.shape.iter().rev());
            pairs.filter(|(size, _)| **size == 1).for_each(|(size, own)| *size = *own);
        }
        common
    }

    /// Drops those that only describe the operation.
    pub fn keep_used(&mut self, spec: &Spec) {
        let used: Operands = spec.tensors() | spec.scalars();
        self.forms.retain(|form| used.has(form.operand));
        self.memory.retain(|tensor| used.has(tensor.name.operand));
        self.scalars.retain(|&(operand, _)| used.has(operand));
    }
}
