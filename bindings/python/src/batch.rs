//! Takes the batch out of a call's tensors, so that calls which differ only in it share a prepared operation.

use std::iter::repeat_n;

use mvn_runtime::ANY;

use crate::dlpack::{Form, Sizes};
use crate::name::Fit;

/// Moves as many as it can of the first `axes` axes of the `whole` shape onto axis 0, leaves that axis open, and
/// returns its size.
///
/// Forms that do not fit the whole shape stay unfit, and so never meet an operation that was prepared for others.
pub fn open(forms: &mut [Form], whole: &[usize], axes: usize) -> Option<usize> {
    if axes == 0 {
        return None;
    }
    let merges = |&axes: &usize| {
        forms.iter().all(|form| {
            let own_axes = axes.saturating_sub(missing_axes(form, whole));
            match follows(form, whole, axes) {
                true => step(form, own_axes).is_some(),
                false => form.shape.iter().take(own_axes).all(|&size| size == 1),
            }
        })
    };
    let axes = (2..=axes).rev().find(merges).unwrap_or(1);

    for form in forms.iter_mut().filter(|form| follows(form, whole, axes)) {
        if let missing @ 1.. = missing_axes(form, whole) {
            let padded = |sizes: &Sizes| repeat_n(1, missing).chain(sizes.iter().copied()).collect();
            (form.shape, form.strides) = (padded(&form.shape), padded(&form.strides));
        }
        let stride = step(form, axes)?;
        form.shape[..axes].fill(1);
        form.strides[..axes].fill(0);
        (form.shape[0], form.strides[0]) = (ANY, stride);
    }
    Some(whole[..axes].iter().product())
}

/// Those that broadcasting puts in front of its own.
fn missing_axes(form: &Form, whole: &[usize]) -> usize {
    if form.fit == Fit::Output { 0 } else { whole.len().saturating_sub(form.shape.len()) }
}

/// Whether a tensor has values of its own for each sample of a batch that is the first `axes` axes.
fn follows(form: &Form, whole: &[usize], axes: usize) -> bool {
    let (batch, missing) = (&whole[..axes], missing_axes(form, whole));
    let are_ones = |sizes: &[usize]| sizes.iter().all(|&size| size == 1);
    match form.fit {
        Fit::Flat => false,
        Fit::Output => form.shape.starts_with(batch),
        Fit::Input if *form.shape == *whole => true,
        _ if missing >= axes || are_ones(batch) => false,
        // More axes would give it the whole shape, and with that a say in the types of a formula's outputs.
        _ if missing > 0 && *form.shape == whole[missing..] => false,
        _ => are_ones(&batch[..missing]) && form.shape.starts_with(&batch[missing..]),
    }
}

/// The one stride that walks the first `axes` axes in order, if there is one.
fn step(form: &Form, axes: usize) -> Option<usize> {
    let steps = || form.shape.iter().copied().zip(form.strides.iter().copied());
    let mut walked = steps().take(axes).rev().filter(|&(size, _)| size != 1);
    let Some((size, stride)) = walked.next() else {
        // A lone sample gets the stride that it would have among others.
        return Some(steps().filter(|&(size, _)| size > 1).map(|(size, stride)| size * stride).max().unwrap_or(1));
    };
    walked.try_fold(size * stride, |next, (size, stride)| (stride == next).then_some(size * stride))?;
    Some(stride)
}
