//! Sums a tile's shares of the summed outputs, and leaves them in the workspace as [`Subtotals`] describes.

use super::accumulator::add_with_rest;
use super::{Context, Coordinate, Seat, Spot, Sweep, Team, Tile, Values, total};
use crate::geometry::volume;
use crate::ptx::{F32, Index, Op, Pointer, Pred, ToIndex, WARP};
use crate::schedule::{Access, Slot, Subtotals};
use crate::{Dim, Extent, MAX_SPAN, Sink, Tiling};

/// The tiles in a lap.
const LAP: u64 = 64;

/// A thread's sums for one gradient: for each spot that is kept apart, and each run of its vector.
type Sheet<'k> = Vec<Vec<F32<'k>>>;

pub(crate) struct Ledger<'k> {
    cx: &'k Context<'k>,
    seat: Seat<'k>,
    layout: Option<Subtotals>,
    /// The chunks that the block takes.
    trips: Index<'k>,
    /// The block's place among those that share its sets, and their number.
    piece: (Index<'k>, Index<'k>),
    laps: Option<Laps<'k>>,
}

/// What lasts from lap to lap. A subtotal in the workspace takes each lap's sum, and what rounding drops from it starts
/// the next lap's. That is Kahan's sum with no second register for each column.
struct Laps<'k> {
    /// The tiles of this lap, plus [`LAP`] unless it is the first for its subtotals. With one lap, they are not counted.
    tiles: Index<'k>,
    /// The block's trips that are done.
    trips: Index<'k>,
    sheets: Vec<Sheet<'k>>,
    /// What was dropped from the sums that [`sum_rows`] deals to the thread.
    dealt: Vec<F32<'k>>,
}

impl<'k> Ledger<'k> {
    pub fn new(cx: &'k Context<'k>, seat: Seat<'k>, sweep: &Sweep<'k, '_>) -> Self {
        let (layout, variable) = (Subtotals::of(cx.variant, &cx.frame), || cx.k.constant(0.0).variable());
        let has_laps = |layout: &Subtotals| {
            let spans_trips = layout.over_piece && !sweep.has_one_chunk();
            cx.variant.sink == Sink::Subtotals || spans_trips || (cx.schedule.laps && seat.takes_turns())
        };
        let laps = layout.filter(has_laps).map(|layout| {
            let dealt = match cx.schedule.tiling {
                Tiling::Interleaved { columns, .. } => {
                    u64::from(columns) * layout.planes * layout.kept(cx.schedule).sum::<u64>()
                }
                Tiling::Rows { .. } => 0,
            };
            let dealt = (0..dealt).step_by(cx.k.threads() as usize).map(|_| variable()).collect();
            let has_several = seat.takes_turns() || sweep.most_trips() > if layout.over_piece { LAP } else { 1 };
            let [tiles, trips] =
                [if has_several { 2 * LAP } else { 0 }, sweep.most_trips()].map(|most| cx.k.index(0).counter(most));
            Laps { tiles, trips, sheets: sheets(cx, layout, variable), dealt }
        });
        Self { cx, seat, layout, trips: sweep.trips, piece: (sweep.piece, sweep.pieces), laps }
    }

    /// Sums the values that `work_out` gives for each of the seat's turns at `first`'s spots, and writes their subtotals.
    pub fn record(&self, first: &Tile<'k>, work_out: impl FnOnce(&Tile<'k>) -> Values<'k>) {
        let (cx, k) = (self.cx, self.cx.k);
        let Some(layout) = self.layout else { return drop(work_out(first)) };
        let blank = || {
            if self.seat.takes_turns() && self.laps.is_none() { k.constant(0.0).variable() } else { k.constant(0.0) }
        };
        let before = sheets(cx, layout, blank);

        let mut sheets = self.seat.each_turn(first, |tile, takes_another| {
            let (values, mut sheets) = (work_out(tile), before.clone());
            k.section("subtotal");
            for (&id, sheet) in cx.phases.summed.iter().zip(&mut sheets) {
                for (number, spot) in tile.spots.iter().enumerate() {
                    let run = layout.run.min(spot.width) as usize;
                    // A spot whose sums stay apart is not written unless it counts.
                    let count = if layout.over_piece { tile.unit.live & spot.counted } else { tile.unit.live };
                    for (position, sum) in sheet[if layout.over_piece { 0 } else { number }].iter_mut().enumerate() {
                        *sum = values.add_to(*sum, id, number, position * run..(position + 1) * run, count);
                    }
                }
            }
            match &self.laps {
                Some(laps) => self.add_to_lap(layout, laps, first, &sheets, takes_another()),
                None => cells(&before).zip(cells(&sheets)).for_each(|(variable, value)| variable.assign(value)),
            }
            sheets
        });
        if let Some(laps) = &self.laps {
            laps.trips.assign(laps.trips + 1);
        } else if self.write(layout, first, &mut sheets) && self.trips.max() > 1 {
            k.emit(Op::Barrier);
        }
    }

    /// Takes in one tile's `sums`, and writes the subtotals if that ends a lap.
    fn add_to_lap(&self, layout: Subtotals, laps: &Laps<'k>, first: &Tile<'k>, sums: &[Sheet<'k>], turns_on: Pred<'k>) {
        let k = self.cx.k;
        cells(&laps.sheets).zip(cells(sums)).for_each(|(variable, sum)| variable.assign(variable + sum));
        let trips_on = (laps.trips + 1).less_than(self.trips);
        let is_last = !turns_on & !(trips_on & k.constant(layout.over_piece));
        let tiles = laps.tiles + 1;
        let goes_on = !is_last & !(tiles % LAP).is_zero();
        let next = tiles.if_else(goes_on, k.index(0).if_else(is_last, LAP));
        k.when(!goes_on, || {
            let mut rests = laps.sheets.clone();
            if self.write(layout, first, &mut rests) && laps.tiles.max() > 0 {
                k.emit(Op::Barrier);
            }
            let rests = cells(&laps.sheets).zip(cells(&rests)).chain(laps.dealt.iter().map(|&rest| (rest, rest)));
            rests.for_each(|(variable, rest)| variable.assign(is_last.select(k.constant(0.0), rest)));
        });
        laps.tiles.assign(next);
    }

    /// Leaves in `sheets` what the next lap starts from, and says whether threads met in shared memory.
    fn write(&self, layout: Subtotals, first: &Tile<'k>, sheets: &mut [Sheet<'k>]) -> bool {
        let (cx, mut tile) = (self.cx, first.clone());
        cx.k.section("ledger");
        let (team, teams) = match cx.schedule.tiling {
            Tiling::Interleaved { columns, rows, .. } if layout.over_piece => {
                self.write_summing_pixels(layout, first, sheets, columns.into(), rows.into());
                return true;
            }
            Tiling::Interleaved { .. } => (1, 1),
            Tiling::Rows { team, .. } => (u64::from(team), layout.teams),
        };
        if teams > 1 {
            sum_teams(cx, sheets.iter_mut().flatten().flatten().collect(), team, teams);
            tile.unit = Coordinate { index: cx.block, live: cx.thread.less_than(team) };
        }
        if layout.over_piece {
            self.write_summing_tracks(layout, &tile, sheets, Team { cx, size: team });
        } else {
            for (plane, sheet) in (0..).zip(sheets) {
                tile.spots.iter().zip(sheet).for_each(|(spot, sums)| self.write_spot(layout, plane, &tile, spot, sums));
            }
        }
        (teams > 1 || layout.over_piece) && team * teams > WARP.into()
    }

    /// Adds `sums` to the subtotals at `cell`, and leaves in them what rounding dropped.
    fn deposit(&self, cell: Pointer<'k>, sums: &mut [F32<'k>], live: Pred<'k>) {
        let (bytes, mut words) = (sums.len() as u64 * 4, sums.iter().map(|sum| sum.bits()).collect::<Vec<_>>());
        if let Some(laps) = &self.laps {
            let earlier = cell.load(bytes, live & !laps.tiles.less_than(LAP));
            for ((sum, word), earlier) in sums.iter_mut().zip(&mut words).zip(earlier) {
                let (subtotal, rest) = add_with_rest(earlier.as_f32(), *sum);
                (*word, *sum) = (subtotal.bits(), live.select(rest, 0.0));
            }
        }
        cell.store(bytes, &words, live);
    }

    fn write_spot(&self, layout: Subtotals, plane: u64, tile: &Tile<'k>, spot: &Spot<'k>, sums: &mut [F32<'k>]) {
        let cx = self.cx;
        let lanes = (layout.run / spot.width).max(1);
        let live = tile.unit.live & spot.track.live & spot.pixel.live & (cx.thread % lanes).is_zero();
        let pixel = (spot.pixel.index, broadcast(cx, layout, &cx.frame.pixels, spot.pixel.index));
        let cell = |element| self.cell(layout, plane, tile, pixel, Some(spot.track.index + element));
        if !cx.schedule.is_peeled() && Access::of(layout.output, cx.variant, &cx.frame) == Access::Vector {
            return self.deposit(cell(0), sums, live);
        }
        for (element, sum) in (0..).step_by(layout.run as usize).zip(sums) {
            *sum = (0..lanes.ilog2()).fold(*sum, |sum, bit| sum + sum.of_other_lane(1 << bit));
            self.deposit(cell(element), std::slice::from_mut(sum), live);
        }
    }

    fn write_summing_tracks(&self, layout: Subtotals, tile: &Tile<'k>, sheets: &mut [Sheet<'k>], team: Team<'k>) {
        let mut sums: Vec<_> = cells(sheets).collect();
        team.reduce(&mut sums, |a, b| a + b);
        for ((plane, sheet), sum) in (0..).zip(sheets).zip(sums) {
            sheet[0][0] = sum;
            let cell = self.cell(layout, plane, tile, (self.cx.k.index(0), self.piece), None);
            self.deposit(cell, &mut sheet[0], tile.unit.live & team.member().is_zero());
        }
    }

    fn write_summing_pixels(
        &self,
        layout: Subtotals,
        tile: &Tile<'k>,
        sheets: &mut [Sheet<'k>],
        columns: u64,
        rows: u64,
    ) {
        let (cx, spot, zero) = (self.cx, tile.spots[0], self.cx.k.constant(0.0));
        let sums: Vec<_> = sheets.iter_mut().flatten().flatten().map(|sum| std::mem::replace(sum, zero)).collect();
        let (runs, strip) = (spot.width / layout.run, self.seat.strip * (columns * spot.width));
        let pixel = (cx.k.index(0), self.piece);
        for (share, Summed { column, position, live, sum }) in
            sum_rows(cx, &sums, columns, rows).into_iter().enumerate()
        {
            let track = Coordinate::below(
                strip + column * spot.width + position % runs * layout.run,
                cx.extent(volume(&cx.frame.tracks)),
            );
            let live = live & track.live;
            let rest = self.laps.as_ref().map_or(zero, |laps| laps.dealt[share]);
            let mut sum = [sum + rest];
            self.deposit(self.cell(layout, position / runs, tile, pixel, Some(track.index)), &mut sum, live);
            rest.assign(sum[0]);
        }
    }

    /// Where a subtotal goes. With the pixel come its place among the rows that pixels make, and their number.
    /// `track` is `None` if the subtotal covers all the tracks.
    fn cell(
        &self,
        layout: Subtotals,
        plane: impl ToIndex<'k>,
        tile: &Tile<'k>,
        (pixel, (pixel_row, pixel_rows)): (Index<'k>, (Index<'k>, Index<'k>)),
        track: Option<Index<'k>>,
    ) -> Pointer<'k> {
        let (cx, frame, unit) = (self.cx, &self.cx.frame, tile.unit.index);
        let one_run = (cx.k.index(0), cx.k.index(layout.run));
        let (track_row, track_rows) = track.map_or(one_run, |track| broadcast(cx, layout, &frame.tracks, track));
        let track = track.unwrap_or(cx.k.index(0));
        let row = (broadcast(cx, layout, &frame.units, unit).0 * pixel_rows + pixel_row) * (track_rows / layout.run);
        let rows = if layout.planes > 1 { cx.number(Slot::SubtotalRows, MAX_SPAN) } else { cx.k.index(0) };
        let start = (rows * plane + row + track_row / layout.run) * (cx.number(Slot::SubtotalColumns, MAX_SPAN) * 4);
        let column = |(dims, index): (&Vec<Dim>, _)| cx.offset(layout.output, dims, index, Extent::fixed(4));
        let offsets = [(&frame.units, unit), (&frame.pixels, pixel), (&frame.tracks, track)].map(column);
        offsets.into_iter().fold(cx.pointer(Slot::Subtotals) + start, |pointer, offset| pointer + offset)
    }
}

/// A sheet of `blank`s for each gradient.
fn sheets<'k>(cx: &Context<'k>, layout: Subtotals, blank: impl Fn() -> F32<'k>) -> Vec<Sheet<'k>> {
    (0..layout.planes)
        .map(|_| layout.kept(cx.schedule).map(|runs| (0..runs).map(|_| blank()).collect()).collect())
        .collect()
}

fn cells<'k>(sheets: &[Sheet<'k>]) -> impl Iterator<Item = F32<'k>> {
    sheets.iter().flatten().flatten().copied()
}

/// Where position `index` of `dims` lies among those that the gradient is broadcast over, and their number.
fn broadcast<'k>(cx: &Context<'k>, layout: Subtotals, dims: &[Dim], index: Index<'k>) -> (Index<'k>, Index<'k>) {
    let coordinates = cx.coordinates(layout.output, dims, index).into_iter();
    let (place, count) = coordinates
        .filter(|(dim, _)| dim.strides[layout.output] == Extent::ZERO)
        .fold((cx.k.index(0), Extent::ONE), |(place, count), (dim, at)| {
            (at * cx.extent(count) + place, count.times(dim.size))
        });
    (place, cx.extent(count))
}

/// Leaves the block's first team with the sums of all teams' `values`, member by member.
fn sum_teams<'k>(cx: &Context<'k>, mut values: Vec<&mut F32<'k>>, team: u64, teams: u64) {
    let (k, span) = (cx.k, team.max(WARP.into()));
    for bit in team.ilog2()..WARP.ilog2() {
        values.iter_mut().for_each(|value| **value = **value + value.of_other_lane(1 << bit));
    }
    let others = team * teams / span - 1;
    if others == 0 {
        return;
    }
    let (row, member) = (cx.thread / span, cx.thread % team);
    let width = 1 << values.len().trailing_zeros().min(2);
    let (bytes, sends) = (width as u64 * 4, !row.is_zero() & (cx.thread % span).less_than(team));
    let leave = |vector: &[&mut F32<'k>]| {
        let column = k.shared(others * team * bytes) + member * bytes;
        let words: Vec<_> = vector.iter().map(|value| value.bits()).collect();
        (column + (row - 1) * (team * bytes)).store(bytes, &words, sends);
        column
    };
    let columns: Vec<_> = values.chunks(width).map(leave).collect();
    k.emit(Op::Barrier);
    for (vector, column) in values.chunks_mut(width).zip(columns) {
        for row in 0..others {
            let words = (column + row * team * bytes).load(bytes, k.constant(true));
            vector.iter_mut().zip(words).for_each(|(value, word)| **value = **value + word.as_f32());
        }
    }
}

/// The sum of one of the values of one column of threads.
pub(crate) struct Summed<'k> {
    pub column: Index<'k>,
    pub position: Index<'k>,
    pub live: Pred<'k>,
    pub sum: F32<'k>,
}

/// Sums each of `values` down each column, where the block's threads make `rows` of `columns`. The sums are dealt out
/// over the threads.
pub(crate) fn sum_rows<'k>(cx: &Context<'k>, values: &[F32<'k>], columns: u64, rows: u64) -> Vec<Summed<'k>> {
    let (k, threads) = (cx.k, u64::from(cx.k.threads()));
    let table = k.shared(threads * values.len() as u64 * 4);
    for (position, value) in (0..).zip(values) {
        (table + (cx.thread + position * threads) * 4).store(4, &[value.bits()], k.constant(true));
    }
    k.emit(Op::Barrier);
    let sums = columns * values.len() as u64;
    let sum = |first| {
        let dealt = cx.thread + first;
        let (column, position, live) = (dealt % columns, dealt / columns, dealt.less_than(sums));
        let top = table + (position * threads + column) * 4;
        let cells: Vec<_> = (0..rows).map(|row| (top + row * columns * 4).load(4, live)[0].as_f32()).collect();
        Summed { column, position, live, sum: total(&cells) }
    };
    (0..sums).step_by(threads as usize).map(sum).collect()
}
