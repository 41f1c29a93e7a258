//! A block's passes over its chunks. All but the first run backwards, since the last chunk is still in registers and
//! the ones before it are the likeliest to be in L2.

mod prefetch;

use std::cell::OnceCell;

use super::packed::Packed;
use super::{Chunk, Context, Known, Tile};
use crate::ptx::{Index, Pointer, Special};

pub(crate) struct Sweep<'k, 'a> {
    cx: &'k Context<'k>,
    tile_of: &'a dyn Fn(Index<'k>) -> Tile<'k>,
    tile_of_next_wave: &'a dyn Fn(Index<'k>) -> Option<Tile<'k>>,
    /// This block's place among those that share its sets, and their number.
    pub piece: Index<'k>,
    pub pieces: Index<'k>,
    pub trips: Index<'k>,
    last_chunk: u64,
    stash: OnceCell<Vec<Pointer<'k>>>,
}

impl<'k, 'a> Sweep<'k, 'a> {
    pub fn new(cx: &'k Context<'k>, tile_of: &'a dyn Fn(Index<'k>) -> Tile<'k>) -> Self {
        let (k, chunks) = (cx.k, cx.chunks());
        let cluster = u64::from(cx.schedule.cluster());
        let (pieces, most) = match cx.variant.launch_chooses_pieces() {
            true => (k.special_index(Special::BlocksY, cx.max_pieces()), cx.max_pieces()),
            false => (cx.cluster(), cluster),
        };
        let mut piece = k.special_index(Special::BlockY, most - 1);
        if cx.variant.launch_chooses_pieces() && cx.variant.gathers() {
            piece = pieces - 1 - piece;
        }
        // A launch never chooses more pieces than chunks. A cluster may have spare blocks, which take a masked trip.
        let (trips, last_chunk) = match chunks.constant() {
            _ if cx.variant.launch_chooses_pieces() => {
                ((chunks - piece).div_ceil(pieces).known_at_most(chunks.max()), chunks.max() - 1)
            }
            _ if cx.schedule.is_elastic() => {
                let most = if chunks.max() <= cluster { 1 } else { chunks.max().div_ceil(2) };
                (
                    if most == 1 { k.index(1) } else { chunks.div_ceil(pieces).known_at_most(most) },
                    chunks.max() + cluster,
                )
            }
            Some(all) if all.is_multiple_of(cluster) => (chunks / cluster, all - 1),
            Some(all) if all > cluster => ((chunks - piece).div_ceil(cluster), all - 1),
            _ => (chunks.div_ceil(cluster), u64::MAX),
        };
        Self { cx, tile_of, tile_of_next_wave: &|_| None, piece, pieces, trips, last_chunk, stash: OnceCell::new() }
    }

    /// For a block that may go on to another wave.
    pub fn before(self, tile_of_next_wave: &'a dyn Fn(Index<'k>) -> Option<Tile<'k>>) -> Self {
        Self { tile_of_next_wave, ..self }
    }

    pub fn most_trips(&self) -> u64 {
        self.trips.max()
    }

    pub fn has_one_chunk(&self) -> bool {
        self.most_trips() <= 1
    }

    fn last_trip(&self) -> Index<'k> {
        if self.has_one_chunk() { self.cx.k.index(0) } else { self.trips - 1 }
    }

    fn tile(&self, trip: Index<'k>) -> Tile<'k> {
        (self.tile_of)((trip * self.pieces + self.piece).known_at_most(self.last_chunk))
    }

    pub fn last_tile(&self) -> Tile<'k> {
        self.tile(self.last_trip())
    }

    /// Where the thread keeps each spot of a trip. Only it reads them back, so no barrier is needed.
    fn stashed(&self, trip: Index<'k>, chunk: &Chunk<'k>) -> Vec<Pointer<'k>> {
        let (cx, threads) = (self.cx, u64::from(self.cx.k.threads()));
        let reserve = |packed: &Packed| cx.k.shared(u64::from(cx.schedule.stash) * threads * packed.bytes());
        let starts = self.stash.get_or_init(|| chunk.all().map(reserve).collect());
        starts
            .iter()
            .zip(chunk.all())
            .map(|(&start, packed)| start + (trip * threads + cx.thread) * packed.bytes())
            .collect()
    }

    /// Visits each of the block's tiles, and gives the last visit's result.
    pub fn each_tile<T>(&self, visit: impl FnOnce(&Tile<'k>) -> T) -> T {
        self.cx.k.count_to(self.trips, |trip| visit(&self.tile(trip)))
    }

    /// The first pass. It gives the last visit's result, and the last chunk.
    pub fn visit<T>(&self, known: &Known<'k>, visit: impl FnOnce(&Tile<'k>, &Chunk<'k>) -> T) -> (T, Chunk<'k>) {
        let (k, stash) = (self.cx.k, u64::from(self.cx.schedule.stash));
        k.count_to(self.trips, |trip| {
            k.section("load");
            let tile = self.tile(trip);
            let chunk = Chunk::load(&tile, known);
            self.look_ahead(trip, &tile);
            if stash > 0 {
                for (place, packed) in self.stashed(trip, &chunk).into_iter().zip(chunk.all()) {
                    place.store(packed.bytes(), &packed.words, trip.less_than(stash));
                }
            }
            (visit(&tile, &chunk), chunk)
        })
    }

    /// A later pass, which starts from the `last` chunk. One loop serves that and the earlier ones, which keeps code small.
    pub fn revisit<T>(&self, last: &Chunk<'k>, known: &Known<'k>, visit: impl FnOnce(&Tile<'k>, &Chunk<'k>) -> T) -> T {
        if self.has_one_chunk() {
            return visit(&self.last_tile(), last);
        }
        let (chunk, trip) = (last.map(Packed::variable), self.last_trip().counter(self.trips.max() - 1));
        self.cx.k.repeat(|exit| {
            let result = visit(&self.tile(trip), &chunk);
            exit.when(trip.is_zero());
            let earlier = trip - 1;
            self.reload(earlier, &chunk, known);
            trip.assign(earlier);
            result
        })
    }

    /// The rest of a later pass, for a caller that has dealt with the `last` chunk itself.
    pub fn revisit_earlier(&self, last: &Chunk<'k>, known: &Known<'k>, visit: impl FnOnce(&Tile<'k>, &Chunk<'k>)) {
        let (chunk, trip) = (last.map(Packed::variable), self.last_trip().counter(self.trips.max() - 1));
        self.cx.k.repeat(|exit| {
            exit.when(trip.is_zero());
            let earlier = trip - 1;
            self.reload(earlier, &chunk, known);
            visit(&self.earlier_tile(earlier), &chunk);
            trip.assign(earlier);
        });
    }

    /// The tile of a trip before the block's last. It is not the set's last chunk, and so mostly needs no mask.
    fn earlier_tile(&self, trip: Index<'k>) -> Tile<'k> {
        (self.tile_of)((trip * self.pieces + self.piece).known_at_most(self.last_chunk.saturating_sub(1)))
    }

    /// Assigns the chunk of an earlier trip to the variables of `chunk`.
    fn reload(&self, trip: Index<'k>, chunk: &Chunk<'k>, known: &Known<'k>) {
        let (k, stashed) = (self.cx.k, trip.less_than(u64::from(self.cx.schedule.stash)));
        let assign = |next: Chunk<'k>| chunk.all().zip(next.all()).for_each(|(variable, value)| variable.assign(value));
        k.section("reload");
        k.when(stashed, || {
            let mut places = self.stashed(trip, chunk).into_iter();
            let mut read = |bytes| places.next().map_or_else(Vec::new, |place| place.load(bytes, k.constant(true)));
            assign(chunk.map(|packed| Packed { words: read(packed.bytes()), ..*packed }));
        });
        k.when(!stashed, || assign(Chunk::load(&self.earlier_tile(trip), known)));
    }
}
