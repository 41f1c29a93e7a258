//! Sums a tile's shares of dscale and dbias, and leaves them in the workspace as [`Subtotals`] describes.

use super::{Context, Coordinate, Gradient, Seat, Spot, Tile, total};
use crate::geometry::volume;
use crate::ptx::{F32, Index, Op, Pointer, Pred, ToIndex, WARP};
use crate::schedule::{Access, Slot, Subtotals};
use crate::{Dim, Extent, MAX_SPAN, Tiling};

/// A thread's sums for one gradient: for each spot that is kept apart, and each run of its vector.
type Sheet<'k> = Vec<Vec<F32<'k>>>;

pub(crate) struct Ledger<'k> {
    cx: &'k Context<'k>,
    seat: Seat<'k>,
    layout: Option<Subtotals>,
    /// Whether the block comes back for another chunk.
    steps_on: bool,
}

impl<'k> Ledger<'k> {
    pub fn new(cx: &'k Context<'k>, seat: Seat<'k>, steps_on: bool) -> Self {
        Self { cx, seat, layout: Subtotals::of(cx.variant, &cx.frame), steps_on }
    }

    /// Works out `gradient` for each of the seat's turns at `first`'s spots, and writes their subtotals.
    pub fn record(&self, first: &Tile<'k>, gradient: impl FnOnce(&Tile<'k>) -> Gradient<'k>) {
        let (cx, k) = (self.cx, self.cx.k);
        let Some(layout) = self.layout else { return drop(gradient(first)) };
        let width = u64::from(cx.schedule.width);
        let (run, spots) = (layout.run.min(width), if layout.over_pixels { 1 } else { first.spots.len() });
        let blank = |_| if self.seat.takes_turns() { k.constant(0.0).variable() } else { k.constant(0.0) };
        let sheet = |_| (0..spots).map(|_| (0..width / run).map(blank).collect()).collect();
        let before: Vec<Sheet> = cx.spec.summed().map(sheet).collect();

        let mut sheets = self.seat.each_turn(first, |tile| {
            let (gradient, mut sheets) = (gradient(tile), before.clone());
            k.section("subtotal");
            for (role, sheet) in cx.spec.summed().zip(&mut sheets) {
                for (spot, terms) in gradient.terms.iter().enumerate() {
                    for (element, term) in terms.iter().enumerate() {
                        let sum = &mut sheet[spot % spots][element / run as usize];
                        *sum = term.add_to(role, *sum);
                    }
                }
            }
            let [variables, values] = [&before, &sheets].map(|sheets| sheets.iter().flatten().flatten());
            variables.zip(values).for_each(|(variable, &value)| variable.assign(value));
            sheets
        });

        k.section("ledger");
        match cx.schedule.tiling {
            Tiling::Interleaved { columns, rows, .. } if layout.over_pixels => {
                self.write_summing_pixels(layout, first, &sheets, columns.into(), rows.into());
            }
            Tiling::Rows { team, teams, .. } if layout.teams > 1 => {
                sum_teams(cx, sheets.iter_mut().flatten().flatten().collect(), team.into(), teams.into());
                let unit = Coordinate { index: cx.block, live: cx.thread.less_than(u64::from(team)) };
                self.write_sheets(layout, &Tile { unit, ..first.clone() }, &sheets);
            }
            _ => self.write_sheets(layout, first, &sheets),
        }
    }

    fn write_sheets(&self, layout: Subtotals, tile: &Tile<'k>, sheets: &[Sheet<'k>]) {
        for (plane, sheet) in (0..).zip(sheets) {
            tile.spots.iter().zip(sheet).for_each(|(spot, sums)| self.write_spot(layout, plane, tile, spot, sums));
        }
    }

    fn write_spot(&self, layout: Subtotals, plane: u64, tile: &Tile<'k>, spot: &Spot<'k>, sums: &[F32<'k>]) {
        let cx = self.cx;
        let lanes = (layout.run / spot.width).max(1);
        let live = tile.unit.live & spot.lane.live & spot.pixel.live & (cx.thread % lanes).is_zero();
        let pixel = (spot.pixel.index, broadcast(cx, layout, &cx.frame.pixels, spot.pixel.index));
        let cell = |element| self.cell(layout, plane, tile, pixel, spot.lane.index + element);
        if Access::of(layout.role, cx.variant, &cx.frame) == Access::Vector {
            return cell(0).store(spot.width * 4, &sums.iter().map(|sum| sum.bits()).collect::<Vec<_>>(), live);
        }
        for (element, &sum) in (0..).step_by(layout.run as usize).zip(sums) {
            let sum = (0..lanes.ilog2()).fold(sum, |sum, bit| sum + sum.of_other_lane(1 << bit));
            cell(element).store(4, &[sum.bits()], live);
        }
    }

    fn write_summing_pixels(&self, layout: Subtotals, tile: &Tile<'k>, sheets: &[Sheet<'k>], columns: u64, rows: u64) {
        let (cx, spot) = (self.cx, tile.spots[0]);
        let sums: Vec<_> = sheets.iter().flatten().flatten().copied().collect();
        let (runs, strip) = (spot.width / layout.run, cx.block % cx.strips() * (columns * spot.width));
        let pixel = (cx.k.index(0), (tile.chunk, cx.chunks()));
        for Summed { column, position, live, sum } in sum_rows(cx, &sums, columns, rows) {
            let lane = Coordinate::below(
                strip + column * spot.width + position % runs * layout.run,
                cx.extent(volume(&cx.frame.lanes)),
            );
            let live = live & lane.live & tile.chunk.less_than(cx.chunks());
            self.cell(layout, position / runs, tile, pixel, lane.index).store(4, &[sum.bits()], live);
        }
        if self.steps_on {
            cx.k.emit(Op::Barrier);
        }
    }

    /// Where a subtotal goes. With the pixel come its place among the rows that pixels make, and their number.
    fn cell(
        &self,
        layout: Subtotals,
        plane: impl ToIndex<'k>,
        tile: &Tile<'k>,
        (pixel, (pixel_row, pixel_rows)): (Index<'k>, (Index<'k>, Index<'k>)),
        lane: Index<'k>,
    ) -> Pointer<'k> {
        let (cx, frame, unit) = (self.cx, &self.cx.frame, tile.unit.index);
        let (lane_row, lane_rows) = broadcast(cx, layout, &frame.lanes, lane);
        let row = (broadcast(cx, layout, &frame.units, unit).0 * pixel_rows + pixel_row) * (lane_rows / layout.run);
        let start =
            ((row + lane_row / layout.run) * layout.planes + plane) * (cx.number(Slot::SubtotalColumns, MAX_SPAN) * 4);
        let column = |(dims, index): (&Vec<Dim>, _)| cx.offset(layout.role, dims, index, Extent::fixed(4));
        let offsets = [(&frame.units, unit), (&frame.pixels, pixel), (&frame.lanes, lane)].map(column);
        offsets.into_iter().fold(cx.pointer(Slot::Subtotals) + start, |pointer, offset| pointer + offset)
    }
}

/// Where position `index` of `dims` lies among those that the gradient is broadcast over, and their number.
fn broadcast<'k>(cx: &Context<'k>, layout: Subtotals, dims: &[Dim], index: Index<'k>) -> (Index<'k>, Index<'k>) {
    let coordinates = cx.coordinates(layout.role, dims, index).into_iter();
    let (place, count) = coordinates
        .filter(|(dim, _)| dim.strides[layout.role] == Extent::ZERO)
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
