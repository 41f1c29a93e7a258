//! A team of threads takes a set, and vectors run along it. With vectors of one element, this serves any strides.

use super::Family;
use crate::Extent;
use crate::parts::{Context, Coordinate, Owner, Spot, Sums, Team, Tile};
use crate::ptx::{F32, Index};

#[derive(Clone, Copy)]
pub(super) struct Rows<'k> {
    cx: &'k Context<'k>,
    team: Team<'k>,
    unit: Coordinate<'k>,
    /// The elements before the first vector, and those in vectors.
    head: Index<'k>,
    body: Index<'k>,
    /// The most elements that lie outside vectors.
    max_edges: u64,
}

impl<'k> Rows<'k> {
    pub fn new(cx: &'k Context<'k>, unit: Coordinate<'k>, team: u64) -> Self {
        let (team, len) = (Team { cx, size: team }, cx.set_len());
        let whole =
            Self { cx, team, unit, head: cx.k.index(0), body: len, max_edges: cx.variant.most_edges(&cx.frame) };
        if whole.max_edges > 0 { whole.peeled() } else { whole }
    }

    /// The start of one `spot` of a bundle. `position` counts only the elements in the first half of every run, and each
    /// bit of `spot` crosses over to the second half of one.
    fn in_bundle(&self, position: Index<'k>, spot: u64) -> Index<'k> {
        let partners = &self.cx.partners;
        let first = partners.iter().fold(position, |position, &distance| position / distance * distance + position);
        first + partners.iter().enumerate().map(|(bit, distance)| (spot >> bit & 1) * distance).sum::<u64>()
    }

    /// Cuts the ends off, so that the anchor's vectors are aligned and shifted reads stay within the set.
    fn peeled(self) -> Self {
        let cx = self.cx;
        let (anchor, width) = (cx.variant.anchor(), u64::from(cx.schedule.width));
        let size = cx.dtype(anchor).bytes() as u64;
        let past_boundary = match cx.schedule.aligned {
            true => cx.offset(anchor, &cx.frame.units, self.unit.index, Extent::ONE) % width,
            false => cx.element(anchor, &[(&cx.frame.units, self.unit.index)]).misalignment(width * size) / size,
        };
        self.with_vectors_from((cx.k.index(width) - past_boundary) % width)
    }

    /// The first vector is this many elements past the margin.
    fn with_vectors_from(self, skipped: Index<'k>) -> Self {
        let (cx, margin) = (self.cx, self.cx.variant.margin(&self.cx.frame));
        let (head, len, width) = (skipped + margin, cx.set_len(), u64::from(cx.schedule.width));
        let body = ((len - (head + margin)) / width * width).if_else((head + margin).less_than(len), 0);
        Self { head, body, ..self }
    }
}

impl<'k> Family<'k> for Rows<'k> {
    fn tile(&self, chunk: Index<'k>) -> Tile<'k> {
        let Self { cx, team, unit, head, body, max_edges } = *self;
        let (width, vectors) = (u64::from(cx.schedule.width), u64::from(cx.schedule.vectors));
        let spot = |track: Coordinate<'k>, width| Spot {
            pixel: Coordinate::at(cx.k.index(0)),
            track,
            width,
            counted: track.live,
        };
        let bundle = cx.bundle() as u64;
        let first = (chunk * (team.size * vectors / bundle) + team.member()) * width;
        let vector = |number: u64| {
            let position = first + number / bundle * team.size * width;
            // Only the last vectors of a peeled set can fall outside its body.
            let surely_inside = cx.set_len().constant().is_some_and(|len| position.max() + max_edges < len / bundle);
            let live = if surely_inside { cx.k.constant(true) } else { position.less_than(body / bundle) };
            spot(Coordinate { index: self.in_bundle(position, number % bundle) + head, live }, width)
        };
        // The ends go with the last chunk, which is the one that needs masks anyway.
        let is_last = chunk.less_than(cx.chunks()) & !chunk.less_than(cx.chunks() - 1);
        let edge = |number: u64| {
            let edge = team.member() + number * team.size;
            let index = edge.if_else(edge.less_than(head), edge + body);
            spot(Coordinate { index, live: is_last & index.less_than(cx.set_len()) }, 1)
        };
        Tile {
            cx,
            unit,
            corner: [cx.k.index(0); 2],
            spots: (0..vectors).map(vector).chain((0..max_edges.div_ceil(team.size)).map(edge)).collect(),
            is_shifted: false,
        }
    }

    fn shifted_tile(&self, chunk: Index<'k>) -> Tile<'k> {
        Tile { is_shifted: true, ..self.with_vectors_from(self.cx.k.index(0)).tile(chunk) }
    }

    fn run(&self) -> usize {
        self.cx.schedule.width as usize
    }

    fn owner(&self) -> Owner<'k> {
        Owner { team: self.team, unit: self.unit, group: Coordinate::at(self.cx.k.index(0)) }
    }

    fn collect(&self, runs: &[Sums<'k>], count: Option<F32<'k>>) -> Sums<'k> {
        self.team.settle(runs[0].reducer, count, |pivot| runs[0].about(pivot))
    }

    fn distribute(&self, own: &[F32<'k>]) -> Vec<Vec<F32<'k>>> {
        own.iter().map(|&value| vec![value]).collect()
    }
}
