//! One buffer, read and written a tile at a time as dense f32.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use mvn_codegen::DType;

use super::convert::{Narrow, Widen};
use super::region::{Along, Region};
use super::walk::{Placement, Walk};
use crate::buffer::Borrowed;

/// A tensor, or the part of one that a task may write. Its bytes are whole elements, and aligned.
pub(super) struct Tensor<'a> {
    pub dtype: DType,
    pub placement: Placement,
    pub bytes: Borrowed<'a>,
}

impl<'a> Tensor<'a> {
    pub fn of_floats(placement: Placement, values: &'a [f32]) -> Self {
        Self { dtype: DType::F32, placement, bytes: Borrowed::Shared(cast_slice(values)) }
    }

    /// The same, to read.
    pub fn shared(&self) -> Tensor<'_> {
        Tensor { bytes: Borrowed::Shared(self.elements()), ..*self }
    }

    pub fn elements<T: Pod>(&self) -> &[T] {
        match &self.bytes {
            Borrowed::Shared(bytes) => cast_slice(bytes),
            Borrowed::Unique(bytes) => cast_slice(bytes),
        }
    }

    /// An input has none.
    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        match &mut self.bytes {
            Borrowed::Shared(_) => &mut [],
            Borrowed::Unique(bytes) => cast_slice_mut(bytes),
        }
    }

    /// Whether [`split`](Self::split) can give each half all that it needs.
    pub fn separates(&self, [first, second]: &[Region; 2]) -> bool {
        matches!(self.bytes, Borrowed::Shared(_)) || self.placement.last(first) < self.placement.first(second)
    }

    /// Parts an output where `second` starts, and shares an input.
    pub fn split(&mut self, second: &Region) -> [Tensor<'_>; 2] {
        let (dtype, placement) = (self.dtype, self.placement);
        match &mut self.bytes {
            Borrowed::Shared(bytes) => {
                [*bytes; 2].map(|bytes| Tensor { dtype, placement, bytes: Borrowed::Shared(bytes) })
            }
            Borrowed::Unique(bytes) => {
                let at = placement.first(second);
                let (front, back) = bytes.split_at_mut(at * dtype.bytes());
                [(placement, front), (Placement { origin: placement.origin + at, ..placement }, back)]
                    .map(|(placement, bytes)| Tensor { dtype, placement, bytes: Borrowed::Unique(bytes) })
            }
        }
    }

    /// Rounds and stores a value for each element of `region`.
    pub fn write(&mut self, region: &Region, values: &[f32]) {
        let walk = self.placement.walk(region);
        match self.dtype {
            DType::F16 => scatter::<f16>(values, &walk, self.elements_mut()),
            DType::BF16 => scatter::<bf16>(values, &walk, self.elements_mut()),
            DType::F8E4M3 => scatter::<F8E4M3>(values, &walk, self.elements_mut()),
            DType::F8E5M2 => scatter::<F8E5M2>(values, &walk, self.elements_mut()),
            DType::I8 => scatter::<i8>(values, &walk, self.elements_mut()),
            DType::F32 => scatter::<f32>(values, &walk, self.elements_mut()),
            dtype => unreachable!("nothing is rounded to {dtype}"),
        }
    }
}

/// Reads tiles of one tensor. It keeps the last, since a broadcast tensor gives the same one over and over.
#[derive(Default)]
pub(super) struct Reader {
    values: Vec<f32>,
    last: Option<Walk>,
    /// Where the tile lies in the tensor, if it can be read as it is.
    offsets: Option<Range<usize>>,
}

impl Reader {
    pub fn load(&mut self, tensor: &Tensor, region: &Region) {
        let walk = tensor.placement.walk(region);
        self.offsets =
            walk.contiguous().filter(|_| tensor.dtype == DType::F32 && matches!(tensor.bytes, Borrowed::Shared(_)));
        if self.offsets.is_some() || self.last.as_ref() == Some(&walk) {
            return;
        }
        self.values.resize(region.size(Along::All), 0.0);
        match tensor.dtype {
            DType::F16 => gather::<f16>(tensor.elements(), &walk, &mut self.values),
            DType::BF16 => gather::<bf16>(tensor.elements(), &walk, &mut self.values),
            DType::F32 => gather::<f32>(tensor.elements(), &walk, &mut self.values),
            DType::U8 => gather::<u8>(tensor.elements(), &walk, &mut self.values),
            dtype => unreachable!("no input is {dtype}"),
        }
        self.last = Some(walk);
    }

    /// A value for each element of the region that was loaded last from `tensor`.
    pub fn tile<'a>(&'a self, tensor: &Tensor<'a>) -> &'a [f32] {
        match (&self.offsets, &tensor.bytes) {
            (Some(offsets), &Borrowed::Shared(bytes)) => &cast_slice(bytes)[offsets.clone()],
            _ => &self.values,
        }
    }
}

/// The first `len` values of a scratch buffer, which grows if it must.
pub(super) fn sized(scratch: &mut Vec<f32>, len: usize) -> &mut [f32] {
    scratch.resize(scratch.len().max(len), 0.0);
    &mut scratch[..len]
}

fn gather<T: Widen>(from: &[T], walk: &Walk, to: &mut [f32]) {
    match walk.run.stride {
        0 => walk.for_each_run(|offset, run| to[run].fill(from[offset].widen())),
        1 => walk.for_each_run(|offset, run| T::widen_all(&from[offset..][..run.len()], &mut to[run])),
        _ => walk.for_each(|offset, number| to[number] = from[offset].widen()),
    }
}

fn scatter<T: Narrow>(from: &[f32], walk: &Walk, to: &mut [T]) {
    match walk.run.stride {
        1 => walk.for_each_run(|offset, run| T::narrow_all(&from[run], &mut to[offset..][..walk.run.len])),
        _ => walk.for_each(|offset, number| to[offset] = T::narrow(from[number])),
    }
}
