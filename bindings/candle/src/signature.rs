//! What a call is prepared for: all of it but the batch, the numbers and the addresses.

use arrayvec::ArrayVec;
use candle_core::{Result, Tensor, bail};
use mvn_runtime::{ANY, Activation, DType, Device, Layout, Norm, Role, Step};

use crate::call::{MAX_INPUTS, Output, PerOutput};

pub(crate) const MAX_RANK: usize = 8;

type Dims = ArrayVec<usize, MAX_RANK>;

/// Which elements are normalized together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sets {
    Rows,
    /// With no count, each channel is a group.
    Groups {
        count: Option<usize>,
        channel_axis: isize,
    },
}

/// A [`Norm`] that is cheap to copy and to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub sets: Sets,
    pub mean: bool,
    /// The bits of an f32.
    pub scale_offset: u32,
    pub round_before_scale: bool,
    pub activation: Option<Activation>,
}

impl Form {
    fn norm(&self) -> Norm {
        let norm = match self.sets {
            Sets::Rows => Norm::layer(),
            Sets::Groups { count, channel_axis } => {
                count.map_or_else(Norm::instance, Norm::group).channel_axis(channel_axis)
            }
        };
        norm.mean(self.mean)
            .scale_offset(f32::from_bits(self.scale_offset))
            .round_before_scale(self.round_before_scale)
            .activation(self.activation)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    form: Form,
    /// x comes first.
    inputs: ArrayVec<Operand, MAX_INPUTS>,
    outputs: PerOutput<(Role, DType)>,
}

impl Signature {
    /// The signature of a call whose first input is x, and the call's batch.
    pub fn of(form: Form, inputs: &[(Role, &Tensor)], outputs: &[Output]) -> Result<(Self, usize)> {
        let mut signature = Self { form, inputs: ArrayVec::new(), outputs: ArrayVec::new() };
        for &(role, tensor) in inputs.iter().filter(|(role, _)| role.is_elementwise()) {
            signature.inputs.push(Operand::of(role, tensor)?);
        }
        for output in outputs {
            signature.outputs.push((output.role, dtype_of(output.role, output.dtype)?));
        }
        let batch = signature.open_batch(inputs[0].1.dims())?;
        Ok((signature, batch))
    }

    /// Takes the batch out of the shapes. Where it can, it counts rows, so that a sequence's length goes too.
    fn open_batch(&mut self, x: &[usize]) -> Result<usize> {
        let Some((_, leading)) = x.split_last() else { bail!("x is a scalar, and needs an axis to be normalized") };
        if self.form.sets == Sets::Rows && self.inputs.iter().all(|input| input.is_rows(leading)) {
            self.inputs.iter_mut().for_each(Operand::flatten_rows);
            return Ok(leading.iter().product());
        }
        for input in self.inputs.iter_mut().filter(|input| input.shape.len() == x.len()) {
            if input.shape[0] == x[0] && (x[0] != 1 || !input.is_parameter()) && !leading.is_empty() {
                input.shape[0] = ANY;
            }
        }
        Ok(x[0])
    }

    pub fn prepare<D: Device>(&self, device: &D) -> std::result::Result<D::Prepared, mvn_runtime::Error> {
        let is_backward = self.inputs.iter().any(|input| input.role == Role::Dy);
        self.form
            .norm()
            .step(if is_backward { Step::Backward } else { Step::Normalize })
            .prepare(device, &self.layout())
    }

    fn layout(&self) -> Layout {
        let mut layout = Layout::new(self.inputs[0].dtype, &self.inputs[0].shape);
        for &Operand { role, dtype, ref shape, ref strides } in &self.inputs {
            layout = match role {
                Role::Residual => layout.residual(dtype, shape),
                Role::Scale => layout.scale(dtype, shape),
                Role::Bias => layout.bias(dtype, shape),
                Role::Dy => layout.dy(dtype, shape),
                _ => layout,
            };
            if !strides.is_empty() {
                layout = layout.strides(role, strides);
            }
        }
        self.outputs.iter().fold(layout, |layout, &(role, dtype)| match role {
            Role::Sum => layout.sum(dtype),
            Role::Mean => layout.mean(),
            Role::Rstd => layout.rstd(),
            Role::Dx => layout.dx(dtype),
            Role::Dscale => layout.dscale(dtype),
            Role::Dbias => layout.dbias(dtype),
            _ => layout,
        })
    }
}

/// An input that is broadcast against x.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Operand {
    role: Role,
    dtype: DType,
    shape: Dims,
    /// Empty if it is dense.
    strides: Dims,
}

impl Operand {
    fn of(role: Role, tensor: &Tensor) -> Result<Self> {
        let strides = if tensor.is_contiguous() { &[] } else { tensor.stride() };
        let (Ok(shape), Ok(strides)) = (tensor.dims().try_into(), strides.try_into()) else {
            bail!("{role} has {} axes, and may have at most {MAX_RANK}", tensor.rank())
        };
        Ok(Self { role, dtype: dtype_of(role, tensor.dtype())?, shape, strides })
    }

    /// The other inputs have x's shape.
    fn is_parameter(&self) -> bool {
        matches!(self.role, Role::Scale | Role::Bias)
    }

    /// The size and the stride of each axis that steps from row to row, innermost first. A dense tensor gives none.
    fn row_steps(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).rev().skip(1).filter(|&(size, _)| size > 1)
    }

    /// Whether it is one row of parameters, or evenly spaced rows.
    fn is_rows(&self, leading: &[usize]) -> bool {
        if self.is_parameter() {
            return self.shape.len() <= leading.len() + 1 && self.shape.iter().rev().skip(1).all(|&size| size == 1);
        }
        self.row_steps().zip(self.row_steps().skip(1)).all(|((size, stride), (_, outer))| outer == size * stride)
    }

    fn flatten_rows(&mut self) {
        let row_stride = self.row_steps().next().map_or(0, |(_, stride)| stride);
        let rows = usize::from(!self.is_parameter());
        for (dims, first) in [(&mut self.shape, ANY), (&mut self.strides, row_stride)] {
            if let Some(last) = dims.pop() {
                dims.clear();
                dims.extend(std::iter::repeat_n(first, rows).chain([last]));
            }
        }
    }
}

pub(crate) fn dtype_of(role: Role, dtype: candle_core::DType) -> Result<DType> {
    match dtype {
        candle_core::DType::F16 => Ok(DType::F16),
        candle_core::DType::BF16 => Ok(DType::BF16),
        candle_core::DType::F32 => Ok(DType::F32),
        _ => bail!("{role} is {}, and must be f16, bf16 or f32; convert it, or use candle-nn's layer", dtype.as_str()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signature(sets: Sets, x: &[usize], scale: &[usize]) -> Result<(Signature, usize)> {
        let form = Form { sets, mean: true, scale_offset: 0, round_before_scale: false, activation: None };
        let zeros = |shape| Tensor::zeros(shape, candle_core::DType::F32, &candle_core::Device::Cpu);
        Signature::of(form, &[(Role::X, &zeros(x)?), (Role::Scale, &zeros(scale)?)], &[])
    }

    #[test]
    fn rows_share_a_signature_whatever_their_number() -> Result<()> {
        let (single, _) = signature(Sets::Rows, &[8], &[8])?;
        assert_eq!(signature(Sets::Rows, &[2, 5, 8], &[8])?, (single.clone(), 10));
        assert_eq!(signature(Sets::Rows, &[1, 7, 8], &[1, 1, 8])?, (single, 7));
        Ok(())
    }

    #[test]
    fn samples_share_a_signature_whatever_their_number() -> Result<()> {
        let groups = Sets::Groups { count: Some(2), channel_axis: 1 };
        assert_eq!(signature(groups, &[4, 4, 3], &[4])?, (signature(groups, &[1, 4, 3], &[4])?.0, 4));
        let modulated = |batch| signature(Sets::Rows, &[batch, 5, 8], &[batch, 1, 8]);
        assert_eq!(modulated(3)?, (modulated(2)?.0, 3));
        Ok(())
    }
}
