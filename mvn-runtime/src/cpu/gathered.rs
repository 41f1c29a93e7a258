//! Sums long sets that lie along several axes in the order of sets that lie along one.
//!
//! A region can be cut only into boxes, and those depend on its axes. But where the axis between two reduced ones has
//! one position, the two are merged, and a batch-invariant set must then get the same bits. So here a set's values are
//! gathered into the pieces that one axis would have.

use std::marker::PhantomData;

use super::lanes::{self, BLOCK};
use super::method::Method;
use super::program::Values;
use super::reduce::Reduction;
use super::region::{Along, Region, TILE};
use super::vector::vectorized;

/// Finds the totals of `N` or fewer roots. One thread has the whole of a set, and keeps a total for each piece of it.
pub(super) struct Gathered<'a, M, const N: usize> {
    pub values: Values<'a>,
    pub method: PhantomData<fn(M)>,
}

impl<M: Method, const N: usize> Reduction for Gathered<'_, M, N> {
    type Result = [M::Total; N];
    const BLANK: Self::Result = [M::BLANK; N];

    fn piece(&self) -> usize {
        usize::MAX
    }

    fn of_pieces(&self, sets: &Region, results: &mut [Self::Result]) {
        let Self { values, .. } = *self;
        let piece = (TILE / values.program.period).max(1) * values.program.period;
        values.program.with_scratch(|scratch| {
            sets.for_each_batch(1, |set, number| {
                let mut roots: [_; N] =
                    std::array::from_fn(|_| Pieces::<M> { waiting: Vec::new(), totals: Vec::new() });
                set.for_each_part(Along::All, TILE, &mut |tile| {
                    values.visit(scratch, tile, 1, &mut |root, _, values| roots[root].absorb(values, piece));
                });
                results[number] = roots.map(Pieces::finish);
            });
        });
    }

    fn merge(_: Self::Result, _: Self::Result) -> Self::Result {
        unreachable!("a set is one piece")
    }
}

/// What has been seen of one set.
struct Pieces<M: Method> {
    waiting: Vec<f32>,
    totals: Vec<M::Total>,
}

impl<M: Method> Pieces<M> {
    fn absorb(&mut self, values: &[f32], len: usize) {
        self.waiting.extend(values);
        self.totals.extend(self.waiting.chunks_exact(len).map(of_piece::<M>));
        self.waiting.drain(..self.waiting.len() / len * len);
    }

    fn finish(mut self) -> M::Total {
        self.totals.extend((!self.waiting.is_empty()).then(|| of_piece::<M>(&self.waiting)));
        merged::<M>(&self.totals)
    }
}

/// By the rule that `Measure::of_pieces` applies to many pieces at once.
fn of_piece<M: Method>(values: &[f32]) -> M::Total {
    let quick = (values.len() >= BLOCK).then(|| of_row::<M>(values));
    quick.filter(M::is_sound).unwrap_or_else(|| of_row::<M::Careful>(values))
}

fn of_row<M: Method>(row: &[f32]) -> M::Total {
    let [sums, squares] = vectorized!(lanes::of_row::<M>(row, row.len()));
    M::total(row.len(), M::pivot(row), lanes::total(&sums), lanes::total(&squares))
}

fn merged<M: Method>(totals: &[M::Total]) -> M::Total {
    match totals {
        [] => M::BLANK,
        [only] => *only,
        _ => M::merge(merged::<M>(&totals[..totals.len() / 2]), merged::<M>(&totals[totals.len() / 2..])),
    }
}
