//! Each set's mean and variance: where they come from, where they go, and how they normalize a value.

use super::{Coordinate, Sums, Team};
use crate::ptx::{F32, F64, Index, Pointer, Pred};
use crate::schedule::{PARTIAL_BYTES, Slot};
use crate::{Role, Step};

/// The team that looks after one set's statistics, and which set that is.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'k> {
    pub team: Team<'k>,
    pub unit: Coordinate<'k>,
    pub group: Coordinate<'k>,
}

impl<'k> Owner<'k> {
    /// False in the teams that only fill the block up.
    pub fn has_set(self) -> Pred<'k> {
        self.team.number().less_than(self.team.cx.frame.grid.sets_per_block())
    }

    /// Whether the set is one of the call's.
    fn live(self) -> Pred<'k> {
        self.has_set() & self.unit.live & self.group.live
    }

    /// True in the one thread of the block that writes the set's results.
    fn leads(self) -> Pred<'k> {
        self.live() & self.team.member().is_zero()
    }

    fn pointer(self, role: Role) -> Pointer<'k> {
        let cx = self.team.cx;
        cx.element(role, &[(&cx.frame.units, self.unit.index), (&cx.frame.groups, self.group.index)])
    }

    fn load(self, role: Role) -> Option<F32<'k>> {
        self.team.cx.spec.has(role).then(|| self.pointer(role).load(4, self.live())[0].as_f32())
    }

    /// Writes a per-set output, if the call has it. Of the blocks that share the set, only the first does.
    pub fn store(self, role: Role, piece: Index<'k>, value: F32<'k>) {
        if self.team.cx.spec.has(role) {
            self.pointer(role).store(4, &[value.bits()], self.leads() & piece.is_zero());
        }
    }

    pub fn store_moments(self, piece: Index<'k>, sums: Sums<'k>) {
        let count = self.team.cx.set_len().to_f64();
        let offset = sums.sum.widen() / count;
        let m2 = sums.squares.widen() - offset * sums.sum.widen();
        let moments = Moments { count, mean: sums.pivot.widen() + offset, m2 };
        moments.store(self.pointer(Role::Moments), self.leads() & piece.is_zero());
    }

    /// The set's first partial, where each set has `pieces`.
    fn partials(self, pieces: Index<'k>) -> Pointer<'k> {
        let cx = self.team.cx;
        let set = self.unit.index * cx.extent(cx.frame.grid.groups.all) + self.group.index;
        cx.pointer(Slot::Partials) + set * pieces * PARTIAL_BYTES
    }

    pub fn store_partial(self, piece: Index<'k>, pieces: Index<'k>, sums: Sums<'k>) {
        sums.store(self.partials(pieces) + piece * PARTIAL_BYTES, self.leads());
    }

    /// Merges the partials that the launch before left.
    pub fn gather_earlier(self) -> Sums<'k> {
        self.gather_partials(self.team.cx.number(Slot::PartialCount, self.team.cx.max_pieces()))
    }

    pub fn gather_partials(self, pieces: Index<'k>) -> Sums<'k> {
        let cx = self.team.cx;
        let first = self.partials(pieces);
        let load = |piece, live| Sums::load(first + piece * PARTIAL_BYTES, self.live() & live);
        self.team.gather(cx.known_count(), pieces, load)
    }

    /// The statistics that the caller gives.
    pub fn given(self) -> Statistics<'k> {
        let (flags, zero) = (self.team.cx.spec.flags, self.team.cx.k.constant(0.0));
        if flags.step == Step::ApplyStored {
            let [pivot, variance] = [Role::GivenMean, Role::GivenVariance].map(|role| self.load(role).unwrap_or(zero));
            return Statistics { pivot, offset: zero, variance };
        }
        let Moments { count, mean, m2 } = Moments::load(self.pointer(Role::GivenMoments), self.live());
        if !flags.mean {
            return Statistics { pivot: zero, offset: zero, variance: mean.mul_add(mean, m2 / count).narrow() };
        }
        let pivot = mean.narrow();
        Statistics { pivot, offset: (mean - pivot.widen()).narrow(), variance: (m2 / count).narrow() }
    }
}

/// Moments as callers see them.
#[derive(Clone, Copy)]
pub(crate) struct Moments<'k> {
    pub count: F64<'k>,
    pub mean: F64<'k>,
    /// Σ(s − mean)²
    pub m2: F64<'k>,
}

impl<'k> Moments<'k> {
    pub const BYTES: u64 = 24;

    pub fn load(from: Pointer<'k>, live: Pred<'k>) -> Self {
        let [count, mean, m2] = [0, 8, 16].map(|offset| (from + offset).load_f64(live));
        Self { count, mean, m2 }
    }

    pub fn store(self, to: Pointer<'k>, live: Pred<'k>) {
        for (offset, value) in [(0, self.count), (8, self.mean), (16, self.m2)] {
            (to + offset).store_f64(value, live);
        }
    }
}

/// The mean is `pivot + offset`, unrounded: one f32 cannot place a large mean finely enough.
#[derive(Clone, Copy)]
pub(crate) struct Statistics<'k> {
    pivot: F32<'k>,
    offset: F32<'k>,
    variance: F32<'k>,
}

impl<'k> Statistics<'k> {
    /// From a whole set's settled sums.
    pub fn of(sums: Sums<'k>) -> Self {
        let offset = sums.offset();
        let m2 = (-offset).mul_add(sums.sum, sums.squares);
        Self { pivot: sums.pivot, offset, variance: m2 * sums.count.at_least(1.0).recip() }
    }

    /// Also writes the mean and rstd, where they are outputs.
    pub fn normalizer(self, owner: Owner<'k>, piece: Index<'k>) -> Normalizer<'k> {
        let (cx, flags) = (owner.team.cx, owner.team.cx.spec.flags);
        let rstd = if flags.variance {
            // An overflow must give NaN, and not the plausible 0 that 1/∞ is.
            let variance = self.variance + (self.variance + -self.variance);
            let epsilon = cx.float(Slot::Epsilon);
            if flags.epsilon_outside { variance.sqrt() + epsilon } else { (variance + epsilon).sqrt() }.recip()
        } else {
            cx.k.constant(1.0)
        };
        owner.store(Role::Mean, piece, self.pivot + self.offset);
        owner.store(Role::Rstd, piece, rstd);
        Normalizer { pivot: self.pivot, rstd, shift: -self.offset * rstd }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Normalizer<'k> {
    pivot: F32<'k>,
    rstd: F32<'k>,
    shift: F32<'k>,
}

impl<'k> From<[F32<'k>; 3]> for Normalizer<'k> {
    fn from([pivot, rstd, shift]: [F32<'k>; 3]) -> Self {
        Self { pivot, rstd, shift }
    }
}

impl<'k> Normalizer<'k> {
    pub fn fields(self) -> [F32<'k>; 3] {
        [self.pivot, self.rstd, self.shift]
    }

    pub fn apply(self, value: F32<'k>) -> F32<'k> {
        (value - self.pivot).mul_add(self.rstd, self.shift)
    }
}
