//! What a kernel needs to know of a tensor, and how the batch is taken out of that.

use arrayvec::ArrayVec;
use candle_core::{Result, Shape, Tensor, bail};
use mvn_runtime::{ANY, DType};

use crate::dtype::{from_candle, is_float};
use crate::sets::Sets;

pub(crate) const MAX_RANK: usize = 8;

type Dims = ArrayVec<usize, MAX_RANK>;

/// An input's type, shape and strides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub dtype: DType,
    pub shape: Dims,
    /// Empty if it is dense.
    pub strides: Dims,
}

impl Form {
    pub fn of(name: &str, tensor: &Tensor) -> Result<Self> {
        let Some(dtype) = from_candle(tensor.dtype()).filter(|&dtype| is_float(dtype) || dtype == DType::U8) else {
            bail!("{name} is {}, and must be f16, bf16, f32, or u8 for a mask; convert it", tensor.dtype().as_str())
        };
        let strides = if tensor.is_contiguous() { &[] } else { tensor.stride() };
        let (Ok(shape), Ok(strides)) = (tensor.dims().try_into(), strides.try_into()) else {
            bail!("{name} has {} axes, and may have at most {MAX_RANK}", tensor.rank())
        };
        Ok(Self { dtype, shape, strides })
    }

    /// Whether it has values of its own for each sample, if the batch is the first `axes` axes of the `whole` shape.
    fn follows(&self, whole: &[usize], axes: usize) -> bool {
        let has_batch = || self.shape.len() == whole.len() && self.shape[..axes] == whole[..axes];
        *self.shape == *whole || (!self.is_shared(whole, axes) && has_batch())
    }

    /// Whether all samples of such a batch read the same values.
    fn is_shared(&self, whole: &[usize], axes: usize) -> bool {
        self.shape.iter().rev().skip(whole.len() - axes).all(|&size| size == 1)
    }

    /// The size and the stride of each of the first `axes` axes that takes a step, innermost first. None if it is dense.
    fn steps(&self, axes: usize) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).take(axes).rev().filter(|&(size, _)| size != 1)
    }

    fn is_evenly_spaced(&self, axes: usize) -> bool {
        self.steps(axes).zip(self.steps(axes).skip(1)).all(|((size, stride), (_, outer))| outer == size * stride)
    }

    /// Makes its first `axes` axes one of any size. The rank stays, so that the sets' axes keep their numbers.
    fn open(&mut self, axes: usize) {
        if let Some(&innermost) = self.strides.get(axes - 1) {
            let step = self.steps(axes).next().map_or(innermost, |(_, stride)| stride);
            self.strides[..axes].fill(0);
            self.strides[0] = step;
        }
        self.shape[..axes].fill(1);
        self.shape[0] = ANY;
    }
}

/// The sizes of a call's first axes, which one prepared operation takes in any number.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Batch(Dims);

impl Batch {
    /// Takes as many axes out of the `forms` as it can, so that a sequence's length goes with the number of sequences.
    ///
    /// Shapes that do not broadcast together are left as they are, for the runtime to refuse in the caller's terms.
    pub fn take(forms: &mut [Option<Form>], sets: &Sets) -> Self {
        let Some(mut whole) = common_shape(forms, sets) else { return Self::default() };
        let merges = |&axes: &usize| {
            forms.iter().flatten().all(|form| match form.follows(&whole, axes) {
                true => form.is_evenly_spaced(axes),
                false => form.is_shared(&whole, axes),
            })
        };
        let Some(axes) = (1..=sets.leading_axes(whole.len())).rev().find(merges) else { return Self::default() };
        forms.iter_mut().flatten().filter(|form| form.follows(&whole, axes)).for_each(|form| form.open(axes));
        whole.truncate(axes);
        Self(whole)
    }

    pub fn size(&self) -> Option<usize> {
        (!self.0.is_empty()).then(|| self.0.iter().product())
    }

    /// The shape that a result has in this call.
    pub fn restore(&self, opened: &[usize]) -> Shape {
        let mut shape = opened.to_vec();
        if shape.first() == Some(&ANY) {
            shape[..self.0.len()].copy_from_slice(&self.0);
        }
        shape.into()
    }
}

fn common_shape(forms: &[Option<Form>], sets: &Sets) -> Option<Dims> {
    let shapes = || forms.iter().flatten().map(|form| &form.shape);
    let mut whole: Dims = std::iter::repeat_n(1, shapes().map(Dims::len).max()?).collect();
    for shape in shapes().filter(|shape| shape.len() != 1 || !sets.has_channels()) {
        for (common, &own) in whole.iter_mut().rev().zip(shape.iter().rev()).filter(|&(_, &own)| own != 1) {
            *common = [1, own].contains(common).then_some(own)?;
        }
    }
    Some(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The shapes that are left, and the size of the batch.
    fn opened(sets: Sets, shapes: &[&[usize]]) -> (Vec<Vec<usize>>, Option<usize>) {
        let form = |shape: &[usize]| Form { dtype: DType::F32, shape: shape.try_into().unwrap(), strides: Dims::new() };
        let mut forms: Vec<_> = shapes.iter().map(|shape| Some(form(shape))).collect();
        let batch = Batch::take(&mut forms, &sets);
        (forms.iter().flatten().map(|form| form.shape.to_vec()).collect(), batch.size())
    }

    #[test]
    fn rows_open_alike_whatever_their_number() {
        for [batch, tokens] in [[1, 1], [1, 7], [2, 5], [2, 0]] {
            let expected = (vec![vec![ANY, 1, 8], vec![8]], Some(batch * tokens));
            assert_eq!(opened(Sets::Rows, &[&[batch, tokens, 8], &[8]]), expected);
        }
    }

    #[test]
    fn the_batch_ends_where_an_input_starts_to_be_broadcast() {
        let modulated = opened(Sets::Rows, &[&[3, 5, 8], &[3, 1, 8]]);
        assert_eq!(modulated, (vec![vec![ANY, 5, 8], vec![ANY, 1, 8]], Some(3)));
        let rotated = opened(Sets::Rows, &[&[1, 5, 4, 8], &[1, 5, 1, 8]]);
        assert_eq!(rotated, (vec![vec![ANY, 1, 4, 8], vec![ANY, 1, 1, 8]], Some(5)));
    }

    #[test]
    fn the_batch_ends_where_the_sets_start() {
        let groups = Sets::Groups { count: Some(2), channel_axis: 1 };
        assert_eq!(opened(groups, &[&[4, 4, 3], &[4]]), (vec![vec![ANY, 4, 3], vec![4]], Some(4)));
        assert_eq!(opened(Sets::Axes([3, -2].into()), &[&[2, 3, 4, 5]]), (vec![vec![ANY, 1, 4, 5]], Some(6)));
        assert_eq!(opened(Sets::Axes([0].into()), &[&[2, 3]]), (vec![vec![2, 3]], None));
    }
}
