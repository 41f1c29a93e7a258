//! A chunk of a tensor that lies across the interleaved family's vectors: its adjacent elements are of adjacent pixels.
//!
//! The chunk passes through shared memory, where it lies as the threads hold it. On the other side, neighbouring threads
//! move neighbouring *runs* of pixels, so that global memory is read and written in whole sectors.

use super::packed::Packed;
use super::{Context, Coordinate, Spot, Tile};
use crate::geometry::volume;
use crate::ptx::{Index, Op, Pointer, Pred, WARP};
use crate::schedule::{Access, Transposition};
use crate::{Operand, Tiling};

/// The runs that a thread has in flight.
const BATCH: u64 = 8;

const LINE_BYTES: u64 = 128;

pub(super) struct Transposer<'k, 'a> {
    tile: &'a Tile<'k>,
    tensor: Operand,
    shape: Transposition,
    window: Pointer<'k>,
}

/// Where one run lies.
struct Run<'k> {
    global: Pointer<'k>,
    /// Of its first element.
    shared: Pointer<'k>,
    /// Whether it is part of the tensor, and whether it is part of the chunk at least.
    live: Pred<'k>,
    inside: Pred<'k>,
}

impl<'k, 'a> Transposer<'k, 'a> {
    /// `None` unless `tensor` is transposed.
    pub fn of(tile: &'a Tile<'k>, tensor: Operand) -> Option<Self> {
        let cx = tile.cx;
        let Access::Transposed(run) = cx.variant.access(tensor, &cx.frame)? else { return None };
        Some(Self { tile, tensor, shape: cx.variant.transposition(tensor, run), window: cx.windows[tensor]? })
    }

    pub fn load(&self) -> Vec<Packed<'k>> {
        let (Context { k, .. }, Transposition { run, size, pitch, .. }) = (self.tile.cx, self.shape);
        let dtype = self.tile.cx.dtype(self.tensor);
        // The window may still hold the chunk before.
        k.emit(Op::Barrier);
        self.each_batch(|runs| {
            let read = |it: &Run<'k>| Packed { dtype, len: run as usize, words: it.global.load(run * size, it.live) };
            for (packed, place) in runs.iter().map(read).collect::<Vec<_>>().iter().zip(runs) {
                (0..run)
                    .for_each(|at| (place.shared + at * pitch).store(size, &[packed.loose(at as usize)], place.inside));
            }
        });
        k.emit(Op::Barrier);
        let vector = |(spot, (place, is_held)): (&Spot<'k>, (Pointer<'k>, _))| Packed {
            dtype,
            len: spot.width as usize,
            words: place.load(spot.width * size, is_held),
        };
        self.tile.spots.iter().zip(self.places()).map(vector).collect()
    }

    pub fn store(&self, values: &[Packed<'k>]) {
        let (Context { k, .. }, Transposition { run, size, pitch, .. }) = (self.tile.cx, self.shape);
        k.emit(Op::Barrier);
        for (packed, (place, is_held)) in values.iter().zip(self.places()) {
            place.store(packed.bytes(), &packed.words, is_held);
        }
        k.emit(Op::Barrier);
        self.each_batch(|runs| {
            for place in runs {
                let elements: Vec<_> =
                    (0..run).map(|at| (place.shared + at * pitch).load(size, place.inside)[0]).collect();
                place.global.store(run * size, &Packed::from_loose(values[0].dtype, &elements).words, place.live);
            }
        });
    }

    /// Short runs take a loop, which is too much for a hint.
    pub fn prefetch(&self) {
        if self.runs_per_thread() <= BATCH {
            self.each_batch(|runs| runs.iter().for_each(|run| run.global.prefetch(run.live)));
        }
    }

    /// Where each of the thread's vectors lies in the window, and whether the thread holds any.
    fn places(&self) -> impl Iterator<Item = (Pointer<'k>, Pred<'k>)> {
        let cx = self.tile.cx;
        let Tiling::Interleaved { columns, rows, .. } = cx.schedule.tiling else {
            unreachable!("rows are not transposed")
        };
        let (row, column) = (cx.thread / u64::from(columns), cx.thread % u64::from(columns));
        let place = move |nth| self.place(row + nth * u64::from(rows), column * u64::from(cx.schedule.width));
        (0..u64::from(cx.schedule.vectors)).map(move |nth| (place(nth), row.less_than(u64::from(rows))))
    }

    fn place(&self, pixel: Index<'k>, track: Index<'k>) -> Pointer<'k> {
        let Transposition { run, size, pitch, gap, .. } = self.shape;
        self.window + (pixel * pitch + pixel / run * gap + track * size)
    }

    /// The runs that each thread moves.
    fn runs_per_thread(&self) -> u64 {
        (self.shape.pixels / self.shape.run * self.shape.tracks).div_ceil(self.tile.cx.k.threads().into())
    }

    fn each_batch(&self, visit: impl FnOnce(&[Run<'k>])) {
        let (cx, threads) = (self.tile.cx, u64::from(self.tile.cx.k.threads()));
        let (batches, batch) = (self.runs_per_thread().div_ceil(BATCH), self.runs_per_thread().min(BATCH));
        cx.k.count_to(cx.k.index(batches), |number| {
            let first = number * (batch * threads) + cx.thread;
            visit(&(0..batch).map(|nth| self.run(first + nth * threads)).collect::<Vec<_>>());
        });
    }

    /// A warp takes a line's worth of runs of each of a few tracks, which also keeps its threads on different banks.
    fn run(&self, number: Index<'k>) -> Run<'k> {
        let (Tile { cx, unit, corner, .. }, Transposition { run, size, pixels, tracks, .. }) = (self.tile, self.shape);
        let (runs, in_a_line) = (pixels / run, (LINE_BYTES / (run * size)).min(WARP.into()));
        let together = if runs.is_multiple_of(in_a_line) { in_a_line } else { runs };
        let (inside, number) = (number.less_than(runs * tracks), number.known_at_most(runs * tracks - 1));
        let (pixel, track) =
            ((number / (together * tracks) * together + number % together) * run, number / together % tracks);
        let frame = &cx.frame;
        let [at_pixel, at_track] = [(corner[0] + pixel, &frame.pixels), (corner[1] + track, &frame.tracks)]
            .map(|(index, dims)| Coordinate::below(index, cx.extent(volume(dims))));
        let positions =
            [(&frame.units[..], unit.index), (&frame.tracks, at_track.index), (&frame.pixels, at_pixel.index)];
        Run {
            global: cx.element(self.tensor, &positions),
            shared: self.place(pixel, track),
            live: inside & unit.live & at_pixel.live & at_track.live,
            inside,
        }
    }
}
