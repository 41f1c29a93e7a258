//! One array as a file holds it, and its conversion to a tensor.

use std::fmt;
use std::io::{self, Read};

use mvn_runtime::DType;

use crate::tensor::{Tensor, decode, dense_strides};

/// The bytes that are converted at a time: a multiple of every element's size.
const CHUNK: usize = 1 << 16;

/// The type of a file's elements.
#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Float(DType),
    Integer { signed: bool, bytes: usize },
    Bool,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::Integer { bytes, .. } => bytes,
            Self::Bool => 1,
        }
    }

    fn value(self, little_endian: &[u8]) -> f64 {
        match self {
            Self::Float(dtype) => decode(dtype, little_endian),
            Self::Integer { signed, bytes } => {
                let is_negative = signed && little_endian[bytes - 1] >= 0x80;
                let mut wide = [if is_negative { 0xff } else { 0 }; 8];
                wide[..bytes].copy_from_slice(little_endian);
                if signed { i64::from_le_bytes(wide) as f64 } else { u64::from_le_bytes(wide) as f64 }
            }
            Self::Bool => (little_endian[0] != 0).into(),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::Integer { signed, bytes } => write!(f, "{}{}", if signed { 'i' } else { 'u' }, 8 * bytes),
            Self::Bool => f.write_str("bool"),
        }
    }
}

/// What a header claims.
pub struct Array {
    pub name: Option<String>,
    pub element: Element,
    pub shape: Vec<usize>,
    /// The offset of its first byte in the file.
    pub start: u64,
    pub big_endian: bool,
    pub fortran_order: bool,
}

impl Array {
    /// Fills `tensor` from `data`, and counts the finite values that became infinite.
    pub fn read(&self, mut data: impl Read, tensor: &mut Tensor) -> io::Result<usize> {
        if self.element == Element::Float(tensor.form.dtype()) && !self.big_endian && !self.fortran_order {
            return data.read_exact(tensor.bytes_mut()).map(|()| 0);
        }
        let (size, mut places) = (self.element.bytes(), self.places());
        let (mut buffer, mut left, mut overflows) = (vec![0; CHUNK], tensor.form.len() * size, 0);
        while left > 0 {
            let chunk = &mut buffer[..left.min(CHUNK)];
            data.read_exact(chunk)?;
            left -= chunk.len();
            for (bytes, place) in chunk.chunks_exact_mut(size).zip(&mut places) {
                if self.big_endian {
                    bytes.reverse();
                }
                let value = self.element.value(bytes);
                tensor.set(place, value);
                overflows += usize::from(value.is_finite() && tensor.get(place).is_infinite());
            }
        }
        Ok(overflows)
    }

    /// The row-major index of each element, in the order of the file.
    fn places(&self) -> impl Iterator<Item = usize> {
        let mut axes: Vec<_> = self.shape.iter().copied().zip(dense_strides(&self.shape)).collect();
        if !self.fortran_order {
            axes.reverse();
        }
        let mut counters = vec![0; axes.len()];
        std::iter::successors(Some(0), move |&(mut place)| {
            for (counter, &(size, stride)) in counters.iter_mut().zip(&axes) {
                *counter += 1;
                if *counter < size {
                    return Some(place + stride);
                }
                (*counter, place) = (0, place - (size - 1) * stride);
            }
            None
        })
    }
}
