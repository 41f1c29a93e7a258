//! The blocks that are worth estimating. A *recipe* says roughly what one looks like, for sets of any family and size.

use Way::*;

/// How a set is shared out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::plan) enum Way {
    /// In the registers of as many blocks as that takes, which make a cluster.
    Held,
    /// The same, but each block takes trips, and keeps up to this many kilobytes on chip.
    Stashed(u64),
    /// Over one launch with this many blocks on each multiprocessor, whose shared memory is all stash.
    Cooperative(u32),
    /// Over launches with this many blocks for each multiprocessor: those that reduce, and the one that writes.
    Split(u32, u32),
}

/// The threads of a block, the full vectors of a thread, and the way.
pub(in crate::plan) type Recipe = (u64, u64, Way);

/// Which recipes to try.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::plan) enum Menu {
    /// Those that have been the quickest on recorded cases.
    Usual,
    /// A few with small kernels, which compile quickly, for calls that are rare.
    Sparse,
    /// With the fewest registers, for a formula that has too few for any other.
    Lean,
    /// All that may be quick, for a search that times them.
    Wide,
}

#[rustfmt::skip]
const OF_KNOWN_LENGTH: &[Recipe] = &[
    (64, 2, Held), (64, 4, Held),
    (128, 1, Held), (128, 2, Held), (128, 3, Held), (128, 4, Held), (128, 6, Held), (128, 8, Held),
    (256, 2, Held), (256, 3, Held), (256, 4, Held),
    (512, 1, Held), (512, 2, Held), (512, 4, Held), (1024, 2, Held),
    (128, 4, Stashed(32)), (256, 4, Stashed(32)), (256, 2, Stashed(64)), (512, 2, Stashed(224)),
];

/// A block holds a power of two here, so that few kernels cover all lengths.
#[rustfmt::skip]
const OF_OPEN_LENGTH: &[Recipe] = &[
    (8, 2, Held), (32, 1, Held), (32, 2, Held), (64, 2, Held), (64, 4, Held),
    (128, 2, Held), (128, 4, Held), (128, 8, Held), (256, 2, Held), (256, 4, Held),
    (128, 4, Stashed(32)), (256, 2, Stashed(56)), (256, 4, Stashed(104)),
];

#[rustfmt::skip]
const SPREAD: &[Recipe] = &[
    (128, 4, Cooperative(2)), (256, 2, Cooperative(2)), (256, 4, Cooperative(2)),
    (256, 4, Cooperative(1)), (256, 8, Cooperative(1)), (384, 4, Cooperative(1)),
    (512, 2, Cooperative(1)), (512, 4, Cooperative(1)),
    (256, 2, Split(4, 4)), (512, 4, Split(2, 2)),
];

/// Beside shifted weights, deeper threads that take trips leave room for too few blocks.
const SHIFTING_MUCH: &[Recipe] = &[(128, 2, Stashed(13)), (256, 2, Stashed(26)), (512, 2, Stashed(104))];

const SPARSE: &[Recipe] =
    &[(128, 2, Held), (256, 2, Held), (512, 2, Held), (256, 2, Stashed(56)), (256, 2, Split(4, 4))];

const LEAN: &[Recipe] = &[(128, 1, Held), (256, 1, Held), (256, 1, Stashed(56)), (256, 1, Split(4, 4))];

impl Menu {
    pub fn recipes(self, has_open_sets: bool, shifts_much: bool) -> Vec<Recipe> {
        match self {
            Self::Usual if shifts_much => {
                let others = Self::Usual.recipes(has_open_sets, false).into_iter();
                others.filter(|it| !matches!(it.2, Stashed(_))).chain(SHIFTING_MUCH.iter().copied()).collect()
            }
            Self::Usual => [if has_open_sets { OF_OPEN_LENGTH } else { OF_KNOWN_LENGTH }, SPREAD].concat(),
            Self::Sparse => SPARSE.to_vec(),
            Self::Lean => LEAN.to_vec(),
            Self::Wide => {
                let ways = [Held, Stashed(32), Stashed(64), Stashed(104), Stashed(224)];
                let ways = ways.into_iter().chain([Cooperative(1), Cooperative(2), Split(2, 2), Split(4, 16)]);
                let blocks = [128, 192, 256, 384, 512].map(|threads| [2, 4, 6, 8].map(|vectors| (threads, vectors)));
                let others = ways.flat_map(|way| blocks.concat().into_iter().map(move |it| (it.0, it.1, way)));
                Self::Usual.recipes(has_open_sets, shifts_much).into_iter().chain(others).collect()
            }
        }
    }

    /// The bytes of a strip, in the interleaved family.
    pub fn strip_bytes(self, way: Way) -> &'static [u64] {
        match (self, way) {
            (Self::Sparse | Self::Lean, _) => &[64],
            (Self::Usual, Held) => &[32, 64, 128, 256],
            (Self::Usual, Stashed(_)) => &[64, 128],
            (Self::Usual, Cooperative(_)) => &[64, 256, 512],
            (Self::Usual, Split(..)) => &[64, 128, 256],
            (Self::Wide, _) => &[32, 64, 128, 256, 512],
        }
    }
}
