//! The kernels. One serves every formula, and every memory geometry through a [`Family`].

mod formula;
mod interleaved;
mod merge;
mod rows;
mod total;

use crate::parts::{Context, Owner, Sums, Tile, in_waves};
use crate::ptx::{Builder, F32, Index, Verified};
use crate::{Sink, Step, Tiling, Variant};

/// How a block's threads lie over its sets.
trait Family<'k> {
    /// The thread's share of a chunk.
    fn tile(&self, chunk: Index<'k>) -> Tile<'k>;

    /// The same for the reductions of a kernel that [measures shifted vectors](Variant::measures_shifted).
    fn shifted_tile(&self, chunk: Index<'k>) -> Tile<'k> {
        self.tile(chunk)
    }

    /// How many adjacent elements of a vector are sure to be of one set.
    fn run(&self) -> usize;

    fn owner(&self) -> Owner<'k>;

    /// From the sums of the thread's runs to the block's sums for the owner's set, which has `count` elements here.
    fn collect(&self, runs: &[Sums<'k>], count: Option<F32<'k>>) -> Sums<'k>;

    /// From each value for the owner's set to those for the sets of the thread's runs.
    fn distribute(&self, own: &[F32<'k>]) -> Vec<Vec<F32<'k>>>;
}

impl Variant {
    /// Generates and verifies the kernel.
    pub fn generate(&self) -> Verified {
        assert!(self.schedule.holds_blocks_and_runs(&self.spec), "the schedule cuts a block or a run");
        let params = self.slots().into_iter().map(|slot| self.param(slot)).collect();
        let k = Builder::new(
            self.sm,
            self.schedule.threads(),
            (self.schedule.cluster(), self.schedule.is_elastic()),
            params,
        );
        k.section("entry");
        match self.schedule.is_cooperative() {
            true => in_waves(&k, self, body),
            false => body(&Context::new(&k, self, None)),
        }
        let kernel = k.finish(self.name(), self.schedule.hints.resident_blocks);
        kernel.verify().unwrap_or_else(|fault| panic!("the generator made a malformed kernel: {fault}"))
    }
}

fn body<'k>(cx: &'k Context<'k>) {
    match (cx.spec.step, cx.schedule.tiling) {
        (Step::Merge(shards), _) => merge::merge(cx, shards as u64),
        (_, Tiling::Rows { team, teams, .. }) if cx.variant.sink == Sink::Totals => {
            total::total(cx, team.into(), teams.into())
        }
        (_, Tiling::Rows { team, .. }) => formula::formula(cx, |seat| rows::Rows::new(cx, seat.unit, team.into())),
        (_, Tiling::Interleaved { columns, rows, fold }) => formula::formula(cx, |seat| {
            interleaved::Interleaved::new(cx, seat, columns.into(), rows.into(), fold.into())
        }),
    }
}
