//! One buffer, read and written as f32.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use mvn_codegen::DType;

use super::convert::{Narrow, Widen};
use super::region::Region;
use super::walk::{Placement, Walk};
use crate::buffer::Borrowed;

/// The longest run of one value that is spread with no loop.
const SHORT_RUN: usize = 16;

/// A tensor, or the part of one that a task may write. Its bytes are whole elements, and aligned.
pub(super) struct Tensor<'a> {
    pub dtype: DType,
    pub placement: Placement,
    pub bytes: Borrowed<'a>,
}

impl<'a> Tensor<'a> {
    #[inline]
    pub fn view(&self) -> View<'_> {
        let bytes = match &self.bytes {
            Borrowed::Shared(bytes) => *bytes,
            Borrowed::Unique(bytes) => bytes,
        };
        View { dtype: self.dtype, placement: &self.placement, bytes }
    }

    pub fn lent(&mut self, is_output: bool) -> Tensor<'_> {
        let bytes = match &mut self.bytes {
            Borrowed::Unique(bytes) => {
                if is_output {
                    Borrowed::Unique(bytes)
                } else {
                    Borrowed::Shared(bytes)
                }
            }
            Borrowed::Shared(bytes) => Borrowed::Shared(bytes),
        };
        Tensor { dtype: self.dtype, placement: self.placement, bytes }
    }

    /// An input has none.
    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        match &mut self.bytes {
            Borrowed::Shared(_) => &mut [],
            Borrowed::Unique(bytes) => cast_slice_mut(bytes),
        }
    }

    /// Whether [`split_off`](Self::split_off) can give each half all that it needs.
    pub fn separates(&self, [first, second]: &[Region; 2]) -> bool {
        matches!(self.bytes, Borrowed::Shared(_)) || self.placement.last(first) < self.placement.first(second)
    }

    /// Gives away an output from the start of `region` on, and shares an input.
    pub fn split_off(&mut self, region: &Region) -> Self {
        let (dtype, placement) = (self.dtype, self.placement);
        match &mut self.bytes {
            Borrowed::Shared(bytes) => Self { dtype, placement, bytes: Borrowed::Shared(bytes) },
            Borrowed::Unique(bytes) => {
                let at = placement.first(region);
                let back = bytes.split_off_mut(at * dtype.bytes()..).expect("a region lies within its tensor");
                Self {
                    dtype,
                    placement: Placement { origin: placement.origin + at, ..placement },
                    bytes: Borrowed::Unique(back),
                }
            }
        }
    }

    /// Rounds and stores one field's value for each element of `region`.
    pub fn write(&mut self, field: usize, region: &Region, values: &[f32]) {
        self.scatter(field, &self.placement.walk(region), values);
    }

    pub fn scatter(&mut self, field: usize, walk: &Walk, values: &[f32]) {
        match self.dtype {
            DType::F16 => scatter::<f16>(values, walk, self.elements_mut()),
            DType::BF16 => scatter::<bf16>(values, walk, self.elements_mut()),
            DType::F8E4M3 => scatter::<F8E4M3>(values, walk, self.elements_mut()),
            DType::F8E5M2 => scatter::<F8E5M2>(values, walk, self.elements_mut()),
            DType::I8 => scatter::<i8>(values, walk, self.elements_mut()),
            DType::F32 => scatter::<f32>(values, walk, &mut self.elements_mut()[field..]),
            dtype => unreachable!("nothing is rounded to {dtype}"),
        }
    }
}

/// A tensor or a table, to read.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub dtype: DType,
    pub placement: &'a Placement,
    bytes: &'a [u8],
}

impl<'a> View<'a> {
    #[inline]
    pub fn of_floats(placement: &'a Placement, values: &'a [f32]) -> Self {
        Self { dtype: DType::F32, placement, bytes: cast_slice(values) }
    }

    /// One of the values at each position.
    #[inline]
    pub fn field(self, field: usize) -> Self {
        Self { bytes: &self.bytes[field * self.dtype.bytes()..], ..self }
    }

    pub fn elements<T: Pod>(self) -> &'a [T] {
        cast_slice(self.bytes)
    }

    /// Gives `values` one for each element of `region`.
    pub fn read(self, region: &Region, values: &mut [f32]) {
        self.gather(&self.placement.walk(region), values);
    }

    pub fn gather(self, walk: &Walk, values: &mut [f32]) {
        match self.dtype {
            DType::F16 => gather::<f16>(self.elements(), walk, values),
            DType::BF16 => gather::<bf16>(self.elements(), walk, values),
            DType::F32 => gather::<f32>(self.elements(), walk, values),
            DType::U8 => gather::<u8>(self.elements(), walk, values),
            dtype => unreachable!("no input is {dtype}"),
        }
    }
}

fn gather<T: Widen>(from: &[T], walk: &Walk, to: &mut [f32]) {
    if let Some(offsets) = walk.contiguous() {
        return T::widen_all(&from[offsets], to);
    }
    if let Some(round) = walk.round() {
        let mut done = round.len();
        gather(from, &round, &mut to[..done]);
        while done < to.len() {
            let more = done.min(to.len() - done);
            to.copy_within(..more, done);
            done += more;
        }
        return;
    }
    match walk.run.stride {
        // Whole vectors are quicker than a loop's setup. The next runs write over what is too much.
        0 if walk.run.len <= SHORT_RUN => walk.for_each_run(
            #[inline(always)]
            |offset, run| match to[run.start..].first_chunk_mut() {
                Some(vectors) => *vectors = [from[offset].widen(); SHORT_RUN],
                None => to[run].fill(from[offset].widen()),
            },
        ),
        0 => walk.for_each_run(
            #[inline(always)]
            |offset, run| to[run].fill(from[offset].widen()),
        ),
        1 => walk.for_each_run(|offset, run| T::widen_all(&from[offset..][..run.len()], &mut to[run])),
        _ => walk.for_each(|offset, number| to[number] = from[offset].widen()),
    }
}

fn scatter<T: Narrow>(from: &[f32], walk: &Walk, to: &mut [T]) {
    if let Some(offsets) = walk.contiguous() {
        return T::narrow_all(from, &mut to[offsets]);
    }
    match walk.run.stride {
        1 => walk.for_each_run(|offset, run| T::narrow_all(&from[run], &mut to[offset..][..walk.run.len])),
        _ => walk.for_each(|offset, number| to[offset] = T::narrow(from[number])),
    }
}
