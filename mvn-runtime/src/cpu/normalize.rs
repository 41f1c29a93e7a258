//! z = (v − pivot) · rstd + shift, for runs of elements that share those three.

use std::array::from_fn;

use mvn_codegen::DType;

use super::function::for_each_position;
use super::tensor::View;
use super::walk::{Steps, Walk};

/// From this length on, a run of one set is normalized by itself; shorter ones go together in one loop.
pub(super) const VECTOR: usize = 8;

/// From this length on, a run is worth the setup of the compiler's unrolled loop.
pub(super) const LONG_RUN: usize = 32;

/// A set's pivot, rstd and shift.
type Normalizer = (f32, f32, f32);

/// The shift that changes no bit of a result, not even a zero's sign.
pub(super) const NO_SHIFT: f32 = -0.0;

#[inline(always)]
pub(super) fn formula(value: f32, pivot: f32, rstd: f32, shift: f32) -> f32 {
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

/// A tile as runs that each lie in one set.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    /// Through the tables.
    walk: &'a Walk,
    rstds: &'a [f32],
    /// Empty if there are none, like the shifts.
    pivots: &'a [f32],
    shifts: &'a [f32],
}

impl<'a> Runs<'a> {
    /// `tables` are the rstds, and then perhaps the pivots and the shifts, and `walk` goes through the first of them.
    /// `None` if there are no such runs.
    #[inline(always)]
    pub fn of(tables: &[View<'a>], walk: &'a Walk) -> Option<Self> {
        let placement = tables[0].placement;
        let fits = |table: &View| {
            table.dtype == DType::F32 && (std::ptr::eq(table.placement, placement) || table.placement == placement)
        };
        // Where sets alternate, one tile has the same as the next, so their values are spread only once.
        let shortest = if walk.repeats() { LONG_RUN } else { VECTOR };
        (walk.run.stride == 0 && walk.run.len >= shortest && tables.iter().all(fits)).then(|| {
            let entries = |which| tables.get(which).map_or(&[][..], |table: &View<'a>| table.elements());
            Self { walk, rstds: entries(0), pivots: entries(1), shifts: entries(2) }
        })
    }

    /// Puts each value's z, with its weights applied, into `results`.
    pub fn normalize(&self, values: &[f32], weights: &[&[f32]], results: &mut [f32]) {
        match *weights {
            [] => self.sheets(values, [], results),
            [factors] => self.sheets(values, [factors], results),
            [factors, addends, ..] => self.sheets(values, [factors, addends], results),
        }
    }

    fn sheets<const WEIGHTS: usize>(&self, values: &[f32], weights: [&[f32]; WEIGHTS], results: &mut [f32]) {
        self.walk.for_each_sheet(
            #[inline(always)]
            |first, rows, sheet| {
                let weights = from_fn(|which| &weights[which][sheet.start..]);
                self.sheet::<WEIGHTS>(first, rows, &values[sheet.start..], weights, &mut results[sheet]);
            },
        );
    }

    #[inline(always)]
    fn sheet<const WEIGHTS: usize>(
        self,
        first_set: usize,
        rows: Steps,
        values: &[f32],
        weights: [&[f32]; WEIGHTS],
        results: &mut [f32],
    ) {
        let (len, values) = (self.walk.run.len, &values[..results.len()]);
        let weights: [&[f32]; WEIGHTS] = from_fn(|which| &weights[which][..results.len()]);
        // Each kind of run has a loop of its own, in which all that it needs fits the registers.
        macro_rules! for_each_run {
            ($normalize:ident) => {
                for row in 0..rows.len {
                    let (set, run) = (self.of_set(first_set + row * rows.stride), row * len..row * len + len);
                    let weights = from_fn(|which| &weights[which][run.clone()]);
                    $normalize::<WEIGHTS>(set, &values[run.clone()], weights, &mut results[run]);
                }
            };
        }
        match len.div_ceil(VECTOR) {
            _ if len >= LONG_RUN => for_each_run!(long_run),
            1 => for_each_run!(one_vector),
            2 => for_each_run!(two_vectors),
            _ => for_each_run!(short_run),
        }
    }

    #[inline(always)]
    fn of_set(&self, set: usize) -> Normalizer {
        let (pivot, shift) = (self.pivots.get(set).copied(), self.shifts.get(set).copied());
        (pivot.unwrap_or(0.0), self.rstds[set], shift.unwrap_or(NO_SHIFT))
    }
}

#[inline(always)]
fn long_run<const WEIGHTS: usize>(set: Normalizer, values: &[f32], weights: [&[f32]; WEIGHTS], results: &mut [f32]) {
    for_each_position([values], weights, results, |[value]| formula(value, set.0, set.1, set.2));
}

#[inline(always)]
fn short_run<const WEIGHTS: usize>(set: Normalizer, values: &[f32], weights: [&[f32]; WEIGHTS], results: &mut [f32]) {
    for_each_vector::<VECTOR>(
        values.len(),
        #[inline(always)]
        |at| vector(at, set, values, weights, results),
    );
}

#[inline(always)]
fn one_vector<const WEIGHTS: usize>(set: Normalizer, values: &[f32], weights: [&[f32]; WEIGHTS], results: &mut [f32]) {
    vector(0, set, values, weights, results);
}

#[inline(always)]
fn two_vectors<const WEIGHTS: usize>(set: Normalizer, values: &[f32], weights: [&[f32]; WEIGHTS], results: &mut [f32]) {
    vector(0, set, values, weights, results);
    vector(values.len() - VECTOR, set, values, weights, results);
}

#[inline(always)]
fn vector<const WEIGHTS: usize>(
    at: usize,
    (pivot, rstd, shift): Normalizer,
    values: &[f32],
    weights: [&[f32]; WEIGHTS],
    results: &mut [f32],
) {
    let mut z = normalized::<VECTOR>(&values[at..], pivot, rstd, shift);
    if let Some(factors) = weights.first() {
        z.iter_mut().zip(&factors[at..][..VECTOR]).for_each(|(z, factor)| *z *= factor);
    }
    if let Some(addends) = weights.get(1) {
        z.iter_mut().zip(&addends[at..][..VECTOR]).for_each(|(z, addend)| *z += addend);
    }
    results[at..][..VECTOR].copy_from_slice(&z);
}
