//! From a plan and a call to launches. This is the hot path of every call: it does not allocate.

use super::route::{Launch, Pieces, Route, SubtotalSizes};
use super::{Calls, PIECE_RATIO, Plan};
use crate::schedule::{MAX_BLOCKS, MAX_PIECES, PARTIAL_BYTES, Slot};
use crate::{LenRange, MAX_PARAMS, Operand, PerOperand, Sink, Sizes, SpecError, Step};

/// The values that a call gives its kernels.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Call {
    /// Each tensor's address, and each scalar's bits.
    pub addresses: PerOperand<u64>,
    pub sizes: Sizes,
    pub epsilon: f32,
    pub alpha: f32,
}

impl Plan {
    /// Passes each launch of a call to `launch`, in order: the variant's position, the grid, and the parameters' bits.
    #[inline]
    pub fn dispatch<E: From<SpecError>>(
        &self,
        call: &Call,
        mut launch: impl FnMut(usize, [u32; 2], &mut [u64; MAX_PARAMS]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Sizes { count, len } = call.sizes;
        let has_work = |route: &&Route| {
            let merges = || matches!(self.variants[0].spec.step, Step::Merge(_));
            count > 0 && (len > 0 || route.len == LenRange::EMPTY || merges())
        };
        let Some(route) = self.routes.iter().find(|route| self.admits(route, call)).filter(has_work) else {
            return Ok(());
        };
        // Only tensors of many gigabytes can have too many blocks, and they must be refused before the first launch.
        if route.launches.len() > 1 {
            self.shapes(route, call.sizes).try_for_each(|(_, shape)| shape.grid().map(drop))?;
        }
        let workspace = call.addresses[Operand::WORKSPACE].wrapping_add(PARTIAL_BYTES - 1) & !(PARTIAL_BYTES - 1);
        let partials = workspace.wrapping_add(route.bytes_for_sets(call.sizes));
        let (mut partial_count, mut subtotals) = (0, partials);
        for (planned, shape) in self.shapes(route, call.sizes).filter(|(_, shape)| shape.blocks > 0) {
            if planned.leaves_partials {
                subtotals = partials.wrapping_add(planned.grid.sets(count, len) * shape.pieces * self.piece_bytes);
            }
            let mut params = [0; MAX_PARAMS];
            debug_assert!(planned.slots.len() <= MAX_PARAMS);
            for (param, slot) in params.iter_mut().zip(&planned.slots) {
                *param = match *slot {
                    Slot::Tensor(Operand::WORKSPACE) => workspace,
                    Slot::Tensor(operand) | Slot::Scalar(operand) => call.addresses[operand],
                    Slot::Partials => partials,
                    Slot::PartialCount => partial_count,
                    Slot::Subtotals => subtotals,
                    Slot::SubtotalRows => shape.subtotals / shape.columns,
                    Slot::SubtotalColumns => shape.columns,
                    Slot::Seats => shape.seats,
                    Slot::Count => count,
                    Slot::Symbol(symbol) => self.symbols.get(symbol).copied().unwrap_or(len),
                    Slot::Epsilon => call.epsilon.to_bits().into(),
                    Slot::Alpha => call.alpha.to_bits().into(),
                };
            }
            launch(planned.variant, shape.grid()?, &mut params)?;
            partial_count = shape.pieces;
        }
        Ok(())
    }

    #[inline]
    fn admits(&self, route: &Route, Call { addresses, sizes, .. }: &Call) -> bool {
        let most_subtotal_bytes = route.calls.most_subtotal_bytes;
        route.calls.has(self.measures, *sizes)
            && route.len.contains(sizes.len)
            && route.alignments.iter().all(|&(tensor, bytes)| addresses[tensor] & (bytes - 1) == 0)
            && !(self.spares_workspace && route.has_workspace && addresses[Operand::WORKSPACE] == 0)
            && (most_subtotal_bytes == u64::MAX || self.subtotal_bytes(route, *sizes) <= most_subtotal_bytes)
    }

    /// Whether no call of this `len` gets past the route.
    #[inline]
    fn admits_all_of(&self, route: &Route, len: u64) -> bool {
        let is_unlimited = || Calls { lengths: 0..=u64::MAX, ..route.calls.clone() } == Calls::ALL;
        let has_length = || route.len.contains(len) && route.calls.lengths.contains(&self.measures.length.at(len));
        route.alignments.is_empty() && has_length() && is_unlimited() && !(self.spares_workspace && route.has_workspace)
    }

    #[inline]
    fn shapes<'a>(&'a self, route: &'a Route, sizes: Sizes) -> impl Iterator<Item = (&'a Launch, Shape)> {
        route.launches.iter().scan(0, move |subtotals, launch| {
            let Sizes { count, len } = sizes;
            let mut units = launch.grid.units(count, len);
            let (mut pieces, mut seats) = (self.pieces(launch, units, len), 0);
            if let Some(left) = &launch.subtotal_sizes {
                if let Some((turns, _)) = left.turns {
                    let (size, others) = turns.sizes(sizes);
                    seats = turns.seats(size, evenly(size, launch.seat_limit(others, len)));
                    units = others * seats;
                    pieces = self.pieces(launch, units, len);
                }
                *subtotals = units.div_ceil(left.subtotals.teams) * left.subtotals.values(len, pieces);
            }
            let columns = launch.columns.0.at(len) * if launch.columns.1 { count } else { 1 };
            let blocks = match launch.sink {
                Sink::Totals => columns
                    .div_ceil(u64::from(self.variants[launch.variant].schedule.threads()) / launch.grid.units.each),
                _ => launch.grid.blocks(units, len),
            };
            Some((launch, Shape { blocks, pieces, seats, subtotals: *subtotals, columns }))
        })
    }

    #[inline]
    fn pieces(&self, launch: &Launch, units: u64, len: u64) -> u64 {
        match launch.pieces {
            Pieces::Fixed(pieces) => pieces.into(),
            Pieces::Elastic(wanted) => {
                let (schedule, chunks) = (&self.variants[launch.variant].schedule, launch.grid.chunks(len));
                let blocks = if self.batch_invariant { 1 } else { launch.grid.blocks(units, len).max(1) };
                let pieces = (u64::from(wanted) / blocks).max(chunks.div_ceil(u64::from(schedule.stash) + 1));
                evenly(chunks, pieces.min(schedule.cluster().into())).max(2)
            }
            Pieces::Filling(wanted) => {
                let (units, limit) = match self.has_invariant_pieces(launch) {
                    true => (
                        if self.grouped { launch.grid.units(1, len) } else { 1 },
                        (self.set_bytes.at(len) / (PIECE_RATIO * self.piece_bytes)).min(MAX_PIECES),
                    ),
                    false => (units, MAX_PIECES),
                };
                evenly(launch.grid.chunks(len), (u64::from(wanted) / launch.grid.blocks(units, len).max(1)).min(limit))
            }
        }
    }

    /// The bytes of workspace that serve a call of these sizes, at any alignment and with any smaller count.
    #[inline]
    pub fn workspace_bytes(&self, sizes: Sizes) -> u64 {
        if !self.has_workspace || sizes.count == 0 || sizes.len == 0 {
            return 0;
        }
        let tried =
            self.routes.iter().position(|route| self.admits_all_of(route, sizes.len)).map_or(usize::MAX, |at| at + 1);
        let of_route = |route: &Route| {
            let counts = route.calls.counts(self.measures, sizes.len);
            let sizes = Sizes { count: sizes.count.min(*counts.end()), ..sizes };
            counts.contains(&sizes.count).then(|| {
                let partials = route.launches.iter().map(|launch| self.most_partials(launch, sizes)).max().unwrap_or(0);
                let subtotals = self.subtotal_bytes(route, sizes).min(route.calls.most_subtotal_bytes);
                route.bytes_for_sets(sizes) + partials * self.piece_bytes + subtotals
            })
        };
        let reachable =
            self.routes.iter().take(tried).filter(|route| route.has_workspace && route.len.contains(sizes.len));
        match reachable.filter_map(of_route).max() {
            // That leaves room to align it.
            Some(bytes @ 1..) => bytes + PARTIAL_BYTES,
            _ => 0,
        }
    }

    /// A bound on the partials that a launch leaves, which never falls as the count grows.
    fn most_partials(&self, launch: &Launch, Sizes { count, len }: Sizes) -> u64 {
        let (units, sets) = (launch.grid.units(count, len), launch.grid.sets(count, len));
        match launch.pieces {
            _ if !launch.leaves_partials => 0,
            Pieces::Filling(wanted) if !self.batch_invariant => {
                let blocks = u64::from(wanted).min(launch.grid.blocks(units, len) * launch.grid.chunks(len));
                (blocks * launch.grid.sets_per_block()).max(sets)
            }
            _ => sets * self.pieces(launch, units, len),
        }
    }

    fn subtotal_bytes(&self, route: &Route, sizes: Sizes) -> u64 {
        route.launches.iter().map(|launch| self.most_subtotal_bytes(launch, sizes)).max().unwrap_or(0)
    }

    /// A bound on the size of a launch's subtotals, which never falls as the count grows.
    fn most_subtotal_bytes(&self, launch: &Launch, sizes: Sizes) -> u64 {
        let Some(SubtotalSizes { subtotals, turns }) = launch.subtotal_sizes else { return 0 };
        let (grid, len) = (&launch.grid, sizes.len);
        let all = grid.units(sizes.count, len);
        let units = launch
            .seat_limit(1, len)
            .max(turns.map_or(all, |(turns, _)| turns.sizes(sizes).1.saturating_mul(turns.period)));
        let (lots, pieces) = match launch.pieces {
            // Seats and pieces together only fill the launch up.
            Pieces::Filling(wanted) if subtotals.over_piece && !self.has_invariant_pieces(launch) => {
                let filled = u64::from(wanted) / grid.blocks(1, len) * grid.units.each;
                let most = all.div_ceil(subtotals.teams).saturating_mul(grid.chunks(len));
                (most.min(filled.max(units).div_ceil(subtotals.teams)), 1)
            }
            // One unit gets the most pieces.
            _ => (all.min(units).div_ceil(subtotals.teams), self.pieces(launch, 1, len)),
        };
        lots.saturating_mul(subtotals.values(len, pieces)).saturating_mul(subtotals.planes * 4)
    }

    /// Batch-invariant sets do not get fewer pieces as they get more numerous.
    #[inline]
    fn has_invariant_pieces(&self, launch: &Launch) -> bool {
        self.batch_invariant && launch.sink == Sink::Partials
    }
}

/// The numbers of one launch.
#[derive(Clone, Copy)]
struct Shape {
    blocks: u64,
    pieces: u64,
    seats: u64,
    /// The values in a plane of the subtotals that were last left, and in one of its rows.
    subtotals: u64,
    columns: u64,
}

impl Shape {
    #[inline]
    fn grid(self) -> Result<[u32; 2], SpecError> {
        match self.blocks {
            ..=MAX_BLOCKS => Ok([self.blocks as u32, self.pieces as u32]),
            blocks => Err(SpecError::TooManyBlocks { blocks }),
        }
    }
}

/// The fewest workers, but at least one, that get through `items` in as few rounds as `most` of them would.
#[inline]
fn evenly(items: u64, most: u64) -> u64 {
    items.div_ceil(items.div_ceil(most.max(1)).max(1)).max(1)
}

impl Launch {
    /// The seats that bring the launch to the blocks it aims for, if each seat is for `others` units.
    fn seat_limit(&self, others: u64, len: u64) -> u64 {
        let wanted = self.subtotal_sizes.and_then(|left| left.turns).map_or(0, |(_, blocks)| blocks);
        self.grid.seats(wanted, others, len)
    }
}

impl Route {
    #[inline]
    fn bytes_for_sets(&self, Sizes { count, len }: Sizes) -> u64 {
        (self.launches[0].grid.sets(count, len) * self.workspace_per_set).next_multiple_of(PARTIAL_BYTES)
    }
}
