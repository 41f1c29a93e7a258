//! A cooperative launch has only as many blocks as are resident at once. They stand in for the blocks of a larger
//! grid, one *wave* after another, so that each wave's sets can stay on chip from pass to pass.

use super::Context;
use crate::Variant;
use crate::ptx::{Builder, Index, Special};
use crate::schedule::{MAX_BLOCKS, PLACES_FOR_WAVES};

#[derive(Clone, Copy)]
pub(crate) struct Wave<'k> {
    /// Along x: the block that this one stands in for, and that of the next wave.
    pub block: Index<'k>,
    pub next: Index<'k>,
    /// Where the block leaves its partials. Waves take turns at several, since a slow block may still be reading.
    pub place: Index<'k>,
}

/// Has the block `work` in each wave that has something for it.
pub(crate) fn in_waves(k: &Builder, variant: &Variant, work: impl for<'k> FnOnce(&'k Context<'k>)) {
    let [own, size] = [Special::BlockX, Special::BlocksX].map(|it| k.special_index(it, MOST_RESIDENT));
    let [first, bank] = [MAX_BLOCKS - 1, (PLACES_FOR_WAVES - 1) * MOST_RESIDENT].map(|most| k.index(0).counter(most));
    let others_go_on = k.repeat(|exit| {
        let block = (first + own).known_at_most(MAX_BLOCKS - 1);
        let wave = Wave { block, next: block + size, place: bank + own };
        let cx = Context::new(k, variant, Some(wave));
        work(&cx);
        k.section("wave");
        let (later, blocks) = (first + size, cx.blocks());
        let others_go_on = later.less_than(blocks);
        exit.unless(wave.next.less_than(blocks));
        first.assign(later);
        bank.assign((bank + size).if_else(bank.less_than(size * (PLACES_FOR_WAVES - 1)), 0));
        others_go_on
    });
    // Each wave has one barrier, which counts every block.
    k.arrive(others_go_on);
}

/// More than any GPU holds.
const MOST_RESIDENT: u64 = 1 << 16;
