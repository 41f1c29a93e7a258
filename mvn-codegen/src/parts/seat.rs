//! Which unit a team works on: one, or several in turn.

use super::{Chunk, Context, Coordinate, Tile};
use crate::MAX_SPAN;
use crate::ptx::{Index, Pred, WARP};
use crate::schedule::{MAX_SEATS, Slot, Turns};

#[derive(Clone, Copy)]
pub(crate) struct Seat<'k> {
    /// The unit of the first turn.
    pub unit: Coordinate<'k>,
    /// The block's place among those that share a unit.
    pub strip: Index<'k>,
    turns: Option<RoundRobin<'k>>,
}

/// Seat `own` of `seats` takes the positions `own`, `own + seats`, … below `size`, which lie `stride` units apart.
#[derive(Clone, Copy)]
struct RoundRobin<'k> {
    own: Index<'k>,
    seats: Index<'k>,
    size: Index<'k>,
    stride: Index<'k>,
}

impl<'k> Seat<'k> {
    pub fn of(cx: &Context<'k>) -> Self {
        let (teams, team, strip) = (cx.frame.grid.units.each, team_in_grid(cx, cx.block), cx.block % cx.strips());
        let Some(turns) = Turns::of(cx.variant, &cx.frame) else {
            let blocks_are_full = cx.schedule.len.divides(teams, cx.frame.grid.units.all);
            let unit = if blocks_are_full { Coordinate::at(team) } else { Coordinate::below(team, cx.units()) };
            return Self { unit, strip, turns: None };
        };
        let (count, seats) = (cx.number(Slot::Count, MAX_SPAN), cx.number(Slot::Seats, MAX_SEATS));
        let stride = cx.extent(turns.stride);
        let (outside, size) = match turns.outside {
            None => (cx.k.index(1), count * cx.extent(turns.size)),
            Some(outside) => (count * cx.extent(outside), cx.extent(turns.size)),
        };
        let (own, rest) = (team / (outside * stride), team % (outside * stride));
        let outer = if turns.outside.is_some() { rest / stride * size } else { cx.k.index(0) };
        let live = if teams > 1 { own.less_than(seats) } else { cx.k.constant(true) };
        let unit = Coordinate { index: (outer + own) * stride + rest % stride, live };
        Self { unit, strip, turns: Some(RoundRobin { own, seats, size, stride }) }
    }

    /// The one that the team will have in the next wave of a cooperative launch.
    pub fn in_next_wave(cx: &Context<'k>) -> Option<Self> {
        let block = cx.wave?.next;
        let unit = Coordinate::below(team_in_grid(cx, block), cx.units());
        Some(Self { unit, strip: block % cx.strips(), turns: None })
    }

    pub fn takes_turns(self) -> bool {
        self.turns.is_some()
    }

    /// Visits `first`'s spots in each of the seat's units. A block's teams take as many turns, some of them idle.
    /// `visit` may ask whether another turn follows.
    pub fn each_turn<T>(self, first: &Tile<'k>, visit: impl FnOnce(&Tile<'k>, &dyn Fn() -> Pred<'k>) -> T) -> T {
        let k = first.cx.k;
        let Some(RoundRobin { own, seats, size, stride }) = self.turns else {
            return visit(first, &|| k.constant(false));
        };
        let tile = |passed: Index<'k>| {
            let unit = Coordinate {
                index: self.unit.index + passed * stride,
                live: self.unit.live & (own + passed).less_than(size),
            };
            Tile { unit, ..first.clone() }
        };
        let passed = k.index(0).counter(size.max());
        k.repeat(|exit| {
            let next = passed + seats;
            let goes_on = || next.less_than(size);
            // Registers hold one turn, so L2 is asked for the next.
            Chunk::prefetch(&tile(next));
            let result = visit(&tile(passed), &goes_on);
            exit.unless(goes_on());
            passed.assign(next);
            result
        })
    }
}

fn team_in_grid<'k>(cx: &Context<'k>, block: Index<'k>) -> Index<'k> {
    block / cx.strips() * cx.frame.grid.units.each + team_in_block(cx)
}

/// Staged sets are dealt to the warps in turn. With an odd length, those of a warp then start on different banks.
fn team_in_block<'k>(cx: &Context<'k>) -> Index<'k> {
    let (threads, lanes) = (u64::from(cx.k.threads()), u64::from(WARP));
    let team = threads / cx.frame.grid.units.each;
    if cx.schedule.is_staged() {
        cx.thread % lanes / team * (threads / lanes) + cx.thread / lanes
    } else {
        cx.thread / team
    }
}
