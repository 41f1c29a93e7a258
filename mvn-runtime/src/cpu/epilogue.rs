//! From the values and their sets' moments to the stored outputs.

use mvn_codegen::{DType, Flags, Role};

use super::activation::{Curve, map};
use super::convert::round_to;
use super::moments::Moments;
use super::reduce::{Reduction, for_each_tile_of_rows, reduce};
use super::region::{Along, Region, TILE};
use super::task::{Task, Values};
use super::tensor::{Reader, Tensor, sized};
use super::vector::vectorized;

/// From this length on, a run of one set is normalized by itself; shorter ones go together in one loop.
pub(super) const VECTOR: usize = 8;

/// From this length on, a run is worth the setup of the compiler's unrolled loop.
const LONG_RUN: usize = 32;

/// Writes every output of whole `sets`.
pub(super) fn finish(task: &mut Task, sets: &Region, moments: &[Moments]) {
    let mut tables = vec![0.0; 3 * moments.len()];
    let (pivots, rest) = tables.split_at_mut(moments.len());
    let (rstds, shifts) = rest.split_at_mut(moments.len());
    normalizers(task.call.spec.flags, task.call.epsilon, moments, [pivots, rstds, shifts]);
    let normalizers = [&*pivots, rstds, shifts].map(|values| Tensor::per_set(sets, values));
    let row_scales = task.call.spec.has(Role::RowScale).then(|| row_scales(task, sets, &normalizers));

    let positions = sets.only_sets();
    task.write(Role::Mean, &positions, pivots);
    task.write(Role::Rstd, &positions, rstds);
    task.write(Role::RowScale, &positions, row_scales.as_deref().unwrap_or_default());
    store(task, sets, &normalizers, row_scales.as_ref().map(|scales| Tensor::per_set(sets, scales)).as_ref());
}

/// Each set's pivot, rstd and shift, with which z = (s − pivot) · rstd + shift.
///
/// The pivot is the mean as an f32, and the shift makes up for its rounding.
type Normalizers<'a> = [Tensor<'a>; 3];

/// Fills the three tables of [`Normalizers`].
fn normalizers(flags: Flags, epsilon: f32, moments: &[Moments], [pivots, rstds, shifts]: [&mut [f32]; 3]) {
    vectorized!(for (((&set, pivot), rstd), shift) in moments.iter().zip(pivots).zip(rstds).zip(shifts) {
        (*pivot, *rstd, *shift) = normalizer(flags, epsilon, set);
    });
}

#[inline(always)]
pub(super) fn normalizer(flags: Flags, epsilon: f32, moments: Moments) -> (f32, f32, f32) {
    const LARGEST: f64 = f32::MAX as f64;
    let (variance, epsilon) = (moments.m2 / moments.count, f64::from(epsilon));
    // One root and one quotient, whichever side ε is on, leave a vector loop nothing to do twice.
    let (inside, outside) = if flags.epsilon_outside { (0.0, epsilon) } else { (epsilon, 0.0) };
    // An overflow must give NaN, and not the plausible 0 that 1/∞ is.
    let deviation = if variance > LARGEST { f64::NAN } else { (variance + inside).sqrt() + outside };
    let rstd = if flags.variance { deviation } else { 1.0 }.recip();
    let pivot = moments.mean() as f32;
    let deviations_overflow = flags.mean && moments.m2 > LARGEST * LARGEST;
    let excess = if deviations_overflow { f64::NAN } else { f64::from(pivot) - moments.pivot - moments.offset };
    (pivot, rstd as f32, (excess * rstd) as f32)
}

fn store(task: &mut Task, region: &Region, normalizers: &Normalizers, row_scales: Option<&Tensor>) {
    if let Some(halves) = task.halves(region) {
        return task.fork(&[Role::Y, Role::Sum], &halves, |task, half| store(task, half, normalizers, row_scales));
    }
    let (mut epilogue, mut divisors) = (Epilogue::default(), Reader::default());
    region.for_each_part(Along::All, TILE, &mut |tile| {
        let y = epilogue.results(task, tile, normalizers);
        if let Some(scales) = row_scales.or(task.input(Role::OutScale)) {
            let scales = divisors.read(scales, tile);
            vectorized!(y.iter_mut().zip(scales).for_each(|(y, scale)| *y /= scale));
        }
        task.write(Role::Y, tile, y);
        epilogue.values.write_sum(task, tile);
    });
}

/// One thread's scratch.
#[derive(Default)]
struct Epilogue {
    values: Values,
    normalizers: [Reader; 3],
    scale: Reader,
    bias: Reader,
    results: Vec<f32>,
}

impl Epilogue {
    /// A tile's results, before they are quantized or rounded.
    fn results(&mut self, task: &Task, tile: &Region, normalizers: &Normalizers) -> &mut [f32] {
        let (spec, values) = (task.call.spec, self.values.read(task, tile));
        let results = sized(&mut self.results, values.len());
        normalize(values, results, tile, normalizers, &mut self.normalizers);
        if spec.flags.round_before_scale {
            round_to(spec.dtypes[Role::X].unwrap_or(DType::F32), results);
        }
        let scale = task.input(Role::Scale).map(|scale| self.scale.read(scale, tile));
        let bias = task.input(Role::Bias).map(|bias| self.bias.read(bias, tile));
        vectorized!(affine(results, scale, f32::from_bits(spec.flags.scale_offset), bias));
        if let Some(activation) = spec.flags.activation {
            (Curve::of(activation).value)(task.call.alpha, results);
        }
        if spec.flags.nan_to_zero {
            map(results, |y| if y.is_nan() { 0.0 } else { y });
        }
        results
    }
}

#[inline(always)]
fn formula(value: f32, pivot: f32, rstd: f32, shift: f32) -> f32 {
    (value - pivot) * rstd + shift
}

/// Visits where each vector starts, in a run that has at least one. The last may overlap the one before it.
#[inline(always)]
pub(super) fn for_each_vector<const WIDTH: usize>(len: usize, mut visit: impl FnMut(usize)) {
    let (mut at, last) = (0, len - WIDTH);
    while at < last {
        visit(at);
        at += WIDTH;
    }
    visit(last);
}

/// The z of the first vector of `values`.
#[inline(always)]
pub(super) fn normalized<const WIDTH: usize>(values: &[f32], pivot: f32, rstd: f32, shift: f32) -> [f32; WIDTH] {
    let mut z = [0.0; WIDTH];
    z.iter_mut().zip(&values[..WIDTH]).for_each(|(z, &value)| *z = formula(value, pivot, rstd, shift));
    z
}

fn normalize(values: &[f32], z: &mut [f32], tile: &Region, normalizers: &Normalizers, readers: &mut [Reader; 3]) {
    let walk = normalizers[0].placement.walk(tile);
    let [pivots, rstds, shifts] = normalizers.each_ref().map(Tensor::elements::<f32>);
    if walk.run.stride == 0 && walk.run.len >= LONG_RUN {
        walk.for_each_run(|set, run| {
            let (pivot, rstd, shift) = (pivots[set], rstds[set], shifts[set]);
            z[run.clone()].iter_mut().zip(&values[run]).for_each(|(z, &value)| *z = formula(value, pivot, rstd, shift));
        });
    } else if walk.run.stride == 0 && walk.run.len >= VECTOR {
        walk.for_each_run(|set, run| {
            let (pivot, rstd, shift) = (pivots[set], rstds[set], shifts[set]);
            let (z, values) = (&mut z[run.clone()], &values[run]);
            for_each_vector::<VECTOR>(values.len(), |at| {
                z[at..][..VECTOR].copy_from_slice(&normalized::<VECTOR>(&values[at..], pivot, rstd, shift));
            });
        });
    } else {
        let mut tables = normalizers.iter();
        let [pivots, rstds, shifts] =
            readers.each_mut().map(|reader| tables.next().map_or(&[][..], |table| reader.read(table, tile)));
        let operands = values.iter().zip(pivots).zip(rstds).zip(shifts);
        vectorized!(for (z, (((&value, &pivot), &rstd), &shift)) in z.iter_mut().zip(operands) {
            *z = formula(value, pivot, rstd, shift);
        });
    }
}

#[inline(always)]
pub(super) fn affine(z: &mut [f32], scale: Option<&[f32]>, offset: f32, bias: Option<&[f32]>) {
    match (scale, bias) {
        (Some(scale), Some(bias)) => {
            z.iter_mut().zip(scale).zip(bias).for_each(|((z, scale), bias)| *z = *z * (scale + offset) + bias);
        }
        (Some(scale), None) => z.iter_mut().zip(scale).for_each(|(z, scale)| *z *= scale + offset),
        (None, Some(bias)) => z.iter_mut().zip(bias).for_each(|(z, bias)| *z += bias),
        (None, None) => {}
    }
}

/// A pass of its own, which finds the scales that fit each set's largest result into y's type.
fn row_scales(task: &Task, sets: &Region, normalizers: &Normalizers) -> Vec<f32> {
    let saturation = task.call.spec.dtypes[Role::Y].and_then(DType::saturation).unwrap_or(1.0);
    let scales = reduce(&Largest { task, normalizers }, sets).into_iter().map(|bits| f32::from_bits(bits) / saturation);
    scales.map(|scale| if scale == 0.0 { 1.0 } else { scale }).collect()
}

/// The bits of each set's largest result. Magnitudes order like their bits, with NaN on top.
struct Largest<'a> {
    task: &'a Task<'a>,
    normalizers: &'a Normalizers<'a>,
}

impl Reduction for Largest<'_> {
    type Result = u32;
    const BLANK: u32 = 0;

    fn of_pieces(&self, pieces: &Region, largest: &mut [u32]) {
        let (mut epilogue, len) = (Epilogue::default(), pieces.size(Along::Reduced));
        for_each_tile_of_rows(pieces, largest, |tile, largest| {
            for (row, largest) in epilogue.results(self.task, tile, self.normalizers).chunks_exact(len).zip(largest) {
                *largest = vectorized!(row.iter().map(|y| y.abs().to_bits()).fold(0, u32::max));
            }
        });
    }

    fn merge(first: u32, second: u32) -> u32 {
        first.max(second)
    }
}
