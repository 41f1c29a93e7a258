//! From a call's sizes to the grid of a launch, and to what the launch leaves in the workspace.

use crate::schedule::{Frame, Grid, MAX_BLOCKS, MAX_PIECES, PLACES_FOR_WAVES, Subtotals, Turns, most_plain_terms};
use crate::{Extent, Problem, Sharing, Sink, Sizes, SpecError, Variant};

/// All that is known of a launch before a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizing {
    pub grid: Grid,
    pub pieces: Pieces,
    pub leaves_partials: bool,
    pub subtotals: Option<Subtotals>,
    pub seating: Option<Seating>,
    /// Whether its subtotals stop growing with every size of a call.
    pub has_bounded_subtotals: bool,
}

/// How many blocks share a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pieces {
    Fixed(u32),
    /// A cluster of up to `most` blocks that keep this many chunks `on_chip`, in a launch that aims for `blocks`.
    Elastic {
        most: u64,
        on_chip: u64,
        blocks: u64,
    },
    /// As many as bring the whole launch to about this number of blocks.
    Filling(u32),
    /// As many as fill each wave of a cooperative launch, whose `blocks` keep this many chunks `on_chip`.
    InWaves {
        blocks: u32,
        on_chip: u64,
    },
    /// As many as would bring a launch of only so many `units` to these `blocks`, since batch-invariant sets may not
    /// get fewer pieces as they get more numerous. A piece has at least the `least` of a set's `bytes`.
    Invariant {
        blocks: u32,
        units: Extent,
        bytes: Extent,
        least: u64,
    },
}

/// How the teams of a launch take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seating {
    pub turns: Turns,
    /// What the launch aims for.
    blocks: u32,
    /// With more, a thread's sums would get too many terms to be accurate.
    most_turns: u64,
}

/// The numbers of one launch.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    /// Along x: in all, and launched. The latter are fewer if they stand in for the others, in waves.
    pub blocks: u64,
    pub launched: u64,
    pub pieces: u64,
    pub seats: u64,
    /// The most that a team takes.
    pub turns: u64,
    /// The values in a plane of the subtotals that it leaves.
    pub subtotals: u64,
}

impl Sizing {
    /// For a kernel of a strategy with this `sharing`, whose teams take turns in a launch of `seated` blocks.
    pub fn of(problem: &Problem, variant: &Variant, frame: &Frame, sharing: Sharing, seated: u32) -> Self {
        let (Variant { spec, schedule, sink, .. }, grid) = (variant, frame.grid);
        let applying = |blocks| if spec.has_last_pass() { Pieces::Filling(blocks) } else { Pieces::Fixed(1) };
        let on_chip = u64::from(schedule.stash) + 1;
        let pieces = match sharing {
            _ if *sink == Sink::Subtotals => Pieces::Filling(seated),
            Sharing::Split { measure_blocks: blocks, .. } if *sink == Sink::Partials && spec.batch_invariant => {
                // Groups are part of the operation, so the bits may depend on them.
                let units = if problem.is_grouped() { grid.units.all } else { Extent::ONE };
                Pieces::Invariant { blocks, units, bytes: problem.set_bytes(), least: problem.least_piece_bytes() }
            }
            Sharing::Split { measure_blocks, .. } if *sink == Sink::Partials => Pieces::Filling(measure_blocks),
            Sharing::Split { apply_blocks, .. } => applying(apply_blocks),
            _ if spec.phases.depth() == 0 => applying(1),
            Sharing::Alone | Sharing::Cluster(_) => Pieces::Fixed(schedule.cluster()),
            Sharing::Elastic { most, blocks } => Pieces::Elastic {
                most: most.into(),
                on_chip,
                blocks: if spec.batch_invariant { u64::MAX } else { blocks.into() },
            },
            Sharing::Cooperative { blocks } => Pieces::InWaves { blocks, on_chip },
        };
        let subtotals = Subtotals::of(variant, frame);
        let seating = subtotals.zip(Turns::of(variant, frame)).map(|(subtotals, turns)| {
            let terms = u64::from(schedule.vectors * schedule.width).div_ceil(subtotals.kept(schedule).sum());
            let most_terms = spec.summed().map(|output| most_plain_terms(spec.dtype(output))).min().unwrap_or(0);
            let has_laps = schedule.laps || *sink == Sink::Subtotals;
            Seating { turns, blocks: seated, most_turns: if has_laps { u64::MAX } else { most_terms / terms } }
        });
        let takes_all_units =
            seating.is_some_and(|it| it.turns.outside.is_none() && it.turns.stride.constant().is_some());
        let has_bounded_subtotals = subtotals.is_none_or(|it| it.symbols().is_empty() && takes_all_units);
        Self { grid, pieces, leaves_partials: variant.leaves_partials(), subtotals, seating, has_bounded_subtotals }
    }

    /// With each of its sizes replaced.
    pub fn map(self, size: impl Fn(Extent) -> Extent + Copy) -> Self {
        let pieces = match self.pieces {
            Pieces::Invariant { blocks, units, bytes, least } => {
                Pieces::Invariant { blocks, units: size(units), bytes: size(bytes), least }
            }
            pieces => pieces,
        };
        Self {
            grid: self.grid.map(size),
            pieces,
            subtotals: self.subtotals.map(|subtotals| subtotals.map(size)),
            seating: self.seating.map(|seating| Seating { turns: seating.turns.map(size), ..seating }),
            ..self
        }
    }

    #[inline]
    pub fn shape(&self, sizes @ Sizes { count, len }: Sizes) -> Shape {
        let (mut units, mut seats, mut turns) = (self.grid.units(count, len), 0, 1);
        if let Some(seating) = self.seating {
            let (size, others) = seating.turns.sizes(sizes);
            seats = seating.turns.seats(size, evenly(size, self.grid.seats(seating.blocks, others, len)));
            (units, turns) = (others * seats, size.div_ceil(seats.max(1)));
        }
        let (blocks, launched) = self.blocks(units, len);
        let pieces = self.pieces(launched, len);
        let subtotals = self.subtotals.map_or(0, |it| units.div_ceil(it.teams).saturating_mul(it.values(len, pieces)));
        Shape { blocks, launched, pieces, seats, turns, subtotals }
    }

    /// Those along x for this many `units`: in all, and launched.
    #[inline]
    fn blocks(&self, units: u64, len: u64) -> (u64, u64) {
        let all = self.grid.blocks(units, len);
        match self.waves(all, len) {
            1 => (all, all),
            waves => (all, all.div_ceil(waves)),
        }
    }

    /// In which the blocks of a cooperative launch stand in for `all` those along x; 1 for another launch.
    #[inline]
    fn waves(&self, all: u64, len: u64) -> u64 {
        let Pieces::InWaves { blocks, on_chip } = self.pieces else { return 1 };
        let at_once = |trips: u64| (u64::from(blocks) / self.grid.chunks(len).div_ceil(trips).max(1)).max(1);
        // To read up to a third again, mostly from L2, takes less time than a second wave.
        if all <= at_once(on_chip * 3 / 2) { 1 } else { all.div_ceil(at_once(on_chip)) }
    }

    /// If this many blocks are `launched` along x.
    #[inline]
    fn pieces(&self, launched: u64, len: u64) -> u64 {
        let filling = |wanted: u64, launched: u64| wanted / launched.max(1);
        let at_most = |pieces: u64| evenly(self.grid.chunks(len), pieces.min(MAX_PIECES));
        match self.pieces {
            Pieces::Fixed(pieces) => pieces.into(),
            Pieces::Elastic { most, on_chip, blocks } => {
                at_most(filling(blocks, launched).max(self.grid.chunks(len).div_ceil(on_chip)).min(most)).max(2)
            }
            Pieces::Filling(blocks) | Pieces::InWaves { blocks, .. } => at_most(filling(blocks.into(), launched)),
            Pieces::Invariant { blocks, units, bytes, least } => {
                at_most(filling(blocks.into(), self.grid.blocks(units.at(len), len)).min(bytes.at(len) / least))
            }
        }
    }

    /// Whether the threads of a launch of this `shape` need laps, which its kernel lacks.
    #[inline]
    pub fn needs_laps(&self, shape: &Shape) -> bool {
        self.seating.is_some_and(|seating| shape.turns > seating.most_turns)
    }

    /// A bound on the partials that it leaves, which never falls as the count grows.
    pub fn most_partials(&self, Sizes { count, len }: Sizes) -> u64 {
        let (units, sets) = (self.grid.units(count, len), self.grid.sets(count, len));
        match self.pieces {
            _ if !self.leaves_partials => 0,
            Pieces::Filling(wanted) => {
                let blocks = u64::from(wanted).min(self.grid.blocks(units, len) * self.grid.chunks(len));
                (blocks * self.grid.sets_per_block()).max(sets)
            }
            Pieces::InWaves { blocks: wanted, .. } => {
                let all = self.grid.blocks(units, len);
                let blocks = u64::from(wanted).min(all.saturating_mul(self.grid.chunks(len)));
                blocks * self.grid.sets_per_block() * self.waves(all, len).min(PLACES_FOR_WAVES)
            }
            _ => sets * self.pieces(self.grid.blocks(units, len), len),
        }
    }

    /// A bound on the size of its subtotals, which never falls as the count grows.
    pub fn most_subtotal_bytes(&self, sizes: Sizes) -> u64 {
        let (Some(subtotals), grid, len) = (self.subtotals, &self.grid, sizes.len) else { return 0 };
        let all = grid.units(sizes.count, len);
        let seated = |Seating { turns, blocks, .. }| {
            grid.seats(blocks, 1, len).max(turns.sizes(sizes).1.saturating_mul(turns.period))
        };
        let units = self.seating.map_or(all, seated);
        let (lots, pieces) = match self.pieces {
            // Seats and pieces together only fill the launch up.
            Pieces::Filling(wanted) | Pieces::InWaves { blocks: wanted, .. } if subtotals.over_piece => {
                let wanted = u64::from(wanted).saturating_mul(self.waves(grid.blocks(all, len), len));
                let filled = wanted / grid.blocks(1, len) * grid.units.each;
                let most = all.div_ceil(subtotals.teams).saturating_mul(grid.chunks(len));
                (most.min(filled.max(units).div_ceil(subtotals.teams)), 1)
            }
            // One unit gets the most pieces.
            _ => (all.min(units).div_ceil(subtotals.teams), self.pieces(self.blocks(1, len).1, len)),
        };
        lots.saturating_mul(subtotals.values(len, pieces)).saturating_mul(subtotals.planes * 4)
    }
}

impl Shape {
    #[inline]
    pub fn grid(self) -> Result<[u32; 2], SpecError> {
        match self.blocks {
            ..=MAX_BLOCKS => Ok([self.launched as u32, self.pieces as u32]),
            blocks => Err(SpecError::TooManyBlocks { blocks }),
        }
    }
}

/// The fewest workers, but at least one, that get through `items` in as few rounds as `most` of them would.
#[inline]
fn evenly(items: u64, most: u64) -> u64 {
    items.div_ceil(items.div_ceil(most.max(1)).max(1)).max(1)
}
