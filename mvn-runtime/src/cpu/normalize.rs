//! z = (v − pivot) · rstd + shift, for runs of elements that share those three.

use super::region::Region;
use super::tensor::Tensor;

/// From this length on, a run of one set is normalized by itself; shorter ones go together in one loop.
pub(super) const VECTOR: usize = 8;

/// From this length on, a run is worth the setup of the compiler's unrolled loop.
const LONG_RUN: usize = 32;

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

/// `tables` are f32: the rstds, and then perhaps the pivots and the shifts. `None` if the tile has no such runs.
pub(super) fn normalize_runs(values: &[f32], tables: &[Tensor], tile: &Region, z: &mut [f32]) -> Option<()> {
    let walk = tables[0].placement.walk(tile);
    if walk.run.stride != 0
        || walk.run.len < VECTOR
        || tables.iter().any(|table| table.placement != tables[0].placement)
    {
        return None;
    }
    let [rstds, pivots, shifts] =
        std::array::from_fn(|which| tables.get(which).map_or(&[][..], Tensor::elements::<f32>));
    let of_set = |set: usize| {
        (pivots.get(set).copied().unwrap_or(0.0), rstds[set], shifts.get(set).copied().unwrap_or(NO_SHIFT))
    };
    if walk.run.len >= LONG_RUN {
        walk.for_each_run(|set, run| {
            let (pivot, rstd, shift) = of_set(set);
            z[run.clone()].iter_mut().zip(&values[run]).for_each(|(z, &value)| *z = formula(value, pivot, rstd, shift));
        });
    } else {
        walk.for_each_run(|set, run| {
            let ((pivot, rstd, shift), z, values) = (of_set(set), &mut z[run.clone()], &values[run]);
            for_each_vector::<VECTOR>(values.len(), |at| {
                z[at..][..VECTOR].copy_from_slice(&normalized::<VECTOR>(&values[at..], pivot, rstd, shift));
            });
        });
    }
    Some(())
}
