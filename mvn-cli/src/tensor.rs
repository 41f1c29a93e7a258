//! Dense, row-major tensors in host memory, whose type is known at run time.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytemuck::{bytes_of, pod_read_unaligned};
use mvn_codegen::Operand;
use mvn_runtime::DType;
use mvn_runtime::float8::{F8E4M3, F8E5M2};
use mvn_runtime::half::{bf16, f16};

pub type Forms = BTreeMap<Operand, Form>;
pub type Tensors = BTreeMap<Operand, Tensor>;

/// A type and a shape, whose strides in bytes all fit an `isize`.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    dtype: DType,
    shape: Vec<usize>,
    is_number: bool,
}

impl Form {
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let widest = shape.iter().try_fold(size_of::<f64>(), |bytes, &size| bytes.checked_mul(size.max(1)));
        ensure!(widest.is_some_and(|bytes| isize::try_from(bytes).is_ok()), "shape {shape:?} is too large to address");
        Ok(Self { dtype, shape: shape.to_vec(), is_number: false })
    }

    /// Of an input that is passed by value even where that leaves it without a gradient.
    pub fn number(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new(), is_number: true }
    }

    pub fn is_number(&self) -> bool {
        self.is_number
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.bytes()
    }
}

/// The distance between neighbours along each axis of a dense tensor.
pub fn dense_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

pub struct Tensor {
    pub form: Form,
    /// Words of 16 bytes, so that the simulator sees the alignment of a GPU's allocation.
    words: Vec<u128>,
}

impl Tensor {
    pub fn zeros(form: &Form) -> Result<Self> {
        let words = bytemuck::allocation::try_zeroed_vec(form.bytes().div_ceil(size_of::<u128>())).ok();
        let words = words.with_context(|| {
            format!("there is not enough memory for {} of shape {:?} ({} bytes)", form.dtype, form.shape, form.bytes())
        })?;
        Ok(Self { form: form.clone(), words })
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.form.bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.form.bytes();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    pub fn get(&self, index: usize) -> f64 {
        let size = self.form.dtype.bytes();
        decode(self.form.dtype, &bytemuck::cast_slice(&self.words)[index * size..][..size])
    }

    pub fn set(&mut self, index: usize, value: f64) {
        let size = self.form.dtype.bytes();
        encode(self.form.dtype, value, &mut bytemuck::cast_slice_mut(&mut self.words)[index * size..][..size]);
    }
}

/// The value of one element's bytes.
pub fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F16 => pod_read_unaligned::<f16>(bytes).to_f64(),
        DType::BF16 => pod_read_unaligned::<bf16>(bytes).to_f64(),
        DType::F32 => pod_read_unaligned::<f32>(bytes).into(),
        DType::F64 => pod_read_unaligned(bytes),
        DType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
        DType::F8E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
        DType::I8 => bytes[0].cast_signed().into(),
        _ => bytes[0].into(),
    }
}

/// Rounds `value` into one element's bytes. All types but f64 go by way of f32, and the quantized ones saturate.
pub fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    let value = dtype.saturation().map_or(value, |largest| value.clamp((-largest).into(), largest.into()));
    match dtype {
        DType::F16 => bytes.copy_from_slice(bytes_of(&f16::from_f32(value as f32))),
        DType::BF16 => bytes.copy_from_slice(bytes_of(&bf16::from_f32(value as f32))),
        DType::F32 => bytes.copy_from_slice(bytes_of(&(value as f32))),
        DType::F64 => bytes.copy_from_slice(bytes_of(&value)),
        DType::F8E4M3 => bytes[0] = F8E4M3::from_f32(value as f32).to_bits(),
        DType::F8E5M2 => bytes[0] = F8E5M2::from_f32(value as f32).to_bits(),
        DType::I8 => bytes[0] = (value.round_ties_even() as i8).cast_unsigned(),
        _ => bytes[0] = value as u8,
    }
}
