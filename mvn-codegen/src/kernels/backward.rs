//! The backward kernel. It has the forward kernel's shape: a pass that sums, a reduction over each set, a pass that writes.

use super::Family;
use crate::parts::{Chunk, Context, Gradient, Ledger, Peers, Seat, SetAccumulator, Sums, Sweep, Tile};
use crate::ptx::{Op, WARP};
use crate::schedule::most_plain_terms;
use crate::{Role, Sink, Source, Tiling};

pub(super) fn backward<'k>(cx: &'k Context<'k>, family: &impl Family<'k>, seat: Seat<'k>) {
    let (k, owner) = (cx.k, family.owner());
    let tile_of = |chunk| family.tile(chunk);
    let sweep = Sweep::new(cx, &tile_of);
    let ledger = Ledger::new(cx, seat, &sweep);
    let peers = Peers::greet(owner);
    sweep.prefetch();
    cx.await_prior_launch();

    let load = |tile: &Tile<'k>| {
        k.section("load");
        Gradient::of(tile, &Chunk::load(tile))
    };
    let reduces = cx.spec.flags.mean || cx.spec.flags.variance;
    let reduce = |runs: &[Sums<'k>]| {
        k.section("reduce");
        let sums = if reduces { family.collect(runs, None) } else { Sums::empty(k) };
        peers.merge(&sweep, sums)
    };
    let corrections = |sums| {
        k.section("dx");
        family.distribute(Gradient::corrections(cx, sums))
    };

    if cx.variant.sink == Sink::Subtotals {
        return sweep.each_tile(|tile| ledger.record(tile, load));
    }
    if seat.takes_turns() {
        return ledger.record(&sweep.last_tile(), |tile| {
            let gradient = load(tile);
            gradient.store_dx(&corrections(reduce(&gradient.sums(family.run()))));
            // The next turn reuses the scratch in which a team's warps meet.
            if reduces && matches!(cx.schedule.tiling, Tiling::Rows { team, .. } if team > WARP) {
                k.emit(Op::Barrier);
            }
            gradient
        });
    }

    let (sums, last) = if cx.variant.source == Source::Measure {
        let (runs, last) = sum(cx, &sweep, &ledger, family.run());
        (reduce(&runs), last)
    } else {
        let last = Chunk::load(&sweep.last_tile());
        k.section("gather");
        (owner.gather_earlier(), last)
    };
    if cx.variant.sink == Sink::Partials {
        return owner.store_partial(sweep.piece, sweep.pieces, sums);
    }
    let corrections = corrections(sums);
    sweep.revisit(&last, |tile, chunk| Gradient::of(tile, chunk).store_dx(&corrections));
}

/// The first pass, which also leaves each chunk's subtotals.
fn sum<'k>(cx: &Context<'k>, sweep: &Sweep<'k, '_>, ledger: &Ledger<'k>, run: usize) -> (Vec<Sums<'k>>, Chunk<'k>) {
    let accumulator = |_| SetAccumulator::new(cx, sweep.most_steps(), most_plain_terms(cx.spec.dtypes[Role::Dx]));
    let runs: Vec<_> = (0..cx.schedule.width as usize / run).map(accumulator).collect();
    sweep.visit(|tile, chunk| {
        let gradient = Gradient::of(tile, chunk);
        let after: Vec<_> = runs.iter().zip(gradient.sums(run)).map(|(run, sums)| run.add(sums)).collect();
        ledger.record(tile, |_| gradient);
        after
    })
}
