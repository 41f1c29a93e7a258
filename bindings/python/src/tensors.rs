//! The tensors of one call.

use mvn_runtime::Role;
use pyo3::PyResult;

use crate::dlpack::{Device, Form, Memory};
use crate::error;

/// x comes first.
pub struct Tensors<'py> {
    pub forms: Vec<Form>,
    pub memory: Vec<Memory<'py>>,
}

impl<'py> Tensors<'py> {
    pub fn new() -> Self {
        // Enough for a LayerNorm that saves its statistics.
        Self { forms: Vec::with_capacity(6), memory: Vec::with_capacity(6) }
    }

    /// Gives each of the roles an equal part of one array, which saves allocations.
    #[inline]
    pub fn add(&mut self, roles: &[Role], (mut form, whole): (Form, Memory<'py>)) -> PyResult<()> {
        if !form.role.is_elementwise() {
            if !form.is_dense() {
                return Err(error(format!("{} is not contiguous; pass a copy of it", form.role)));
            }
            // Its shape follows from x's, and would bring the batch into the key.
            form.shape.clear();
            form.strides.clear();
        }
        for (position, &role) in roles.iter().enumerate() {
            self.forms.push(Form { role, ..form.clone() });
            self.memory.push(whole.part(role, position, roles.len()));
        }
        Ok(())
    }

    /// The one that they all lie on.
    pub fn device(&self) -> PyResult<Device> {
        let device = self.memory.first().ok_or_else(|| error("x is missing; pass an array"))?.device;
        match self.memory.iter().find(|tensor| tensor.device != device) {
            Some(Memory { role, device: other, .. }) => {
                Err(error(format!("{role} is on {other}, but x is on {device}; move one of them")))
            }
            None => Ok(device),
        }
    }
}
