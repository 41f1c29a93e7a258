//! One thread's share of a chunk. This is the only place that forms the addresses and masks of elementwise tensors.

use super::packed::Packed;
use super::shift::Shift;
use super::transpose::Transposer;
use super::window::Window;
use super::{Context, Coordinate};
use crate::geometry::varies;
use crate::graph::Usage;
use crate::ptx::{F32, Index, Pointer, Pred, Word};
use crate::schedule::{Access, Frame};
use crate::{Dim, Operand};

/// One vector: `width` elements along the tracks, all of them in range or none.
#[derive(Clone, Copy)]
pub(crate) struct Spot<'k> {
    pub pixel: Coordinate<'k>,
    pub track: Coordinate<'k>,
    pub width: u64,
    /// Whether the elements count towards their sets.
    pub counted: Pred<'k>,
}

#[derive(Clone)]
pub(crate) struct Tile<'k> {
    pub cx: &'k Context<'k>,
    pub unit: Coordinate<'k>,
    /// The chunk's first pixel and first track, where sets are interleaved.
    pub corner: [Index<'k>; 2],
    pub spots: Vec<Spot<'k>>,
    /// Whether its vectors take no heed of the anchor's alignment.
    pub is_shifted: bool,
}

/// A tensor's values at one spot, still in the form in which they were read.
#[derive(Clone)]
pub(crate) enum Loaded<'k> {
    Each(Packed<'k>),
    Runs(Runs<'k>),
}

/// The first value, and the last one from element `boundary` on.
#[derive(Clone)]
pub(crate) struct Runs<'k> {
    first: Packed<'k>,
    last: Option<(Packed<'k>, Index<'k>)>,
    width: u64,
}

impl<'k> Loaded<'k> {
    pub fn floats(&self) -> Vec<F32<'k>> {
        match self {
            Self::Each(packed) => packed.floats(),
            Self::Runs(runs) => runs.spread(|packed| packed.floats()[0].bits()).into_iter().map(Word::as_f32).collect(),
        }
    }

    pub fn packed(&self) -> Packed<'k> {
        match self {
            Self::Each(packed) => packed.clone(),
            Self::Runs(runs) => Packed::from_loose(runs.first.dtype, &runs.spread(|packed| packed.words[0])),
        }
    }
}

impl<'k> Runs<'k> {
    /// A word for each element.
    fn spread(&self, word: impl Fn(&Packed<'k>) -> Word<'k>) -> Vec<Word<'k>> {
        let first = word(&self.first);
        let Some((last, boundary)) = &self.last else { return vec![first; self.width as usize] };
        let last = word(last);
        let pick = |element| first.k.index(element).less_than(*boundary).select(first, last);
        [first].into_iter().chain((1..self.width - 1).map(pick)).chain([last]).collect()
    }
}

/// A tensor's values at each spot, which may still be on their way. Fetching all before using any overlaps their latency.
#[derive(Clone)]
pub(crate) struct Fetched<'k> {
    values: Vec<Loaded<'k>>,
    shift: Option<Shift<'k>>,
}

impl<'k> Fetched<'k> {
    pub fn arrived(mut self) -> Vec<Loaded<'k>> {
        if let Some(shift) = self.shift {
            let covers = self.values.iter_mut().filter_map(|loaded| match loaded {
                Loaded::Each(Packed { len: 2.., words, .. }) => Some(words),
                _ => None,
            });
            shift.extract(&mut covers.collect::<Vec<_>>());
        }
        self.values
    }
}

impl<'k> Tile<'k> {
    fn pointer(&self, tensor: Operand, spot: &Spot<'k>, element: u64) -> Pointer<'k> {
        let Frame { units, tracks, pixels, .. } = &self.cx.frame;
        self.cx.element(
            tensor,
            &[(units, self.unit.index), (tracks, spot.track.index + element), (pixels, spot.pixel.index)],
        )
    }

    /// Weights need no guard along what they are broadcast over. Masked streams must read as 0.
    fn guard(&self, tensor: Operand, spot: &Spot<'k>) -> Pred<'k> {
        let frame = &self.cx.frame;
        let matters = |dims: &[Dim]| self.cx.spec.tensor(tensor).usage != Usage::Weight || varies(dims, tensor);
        let coordinates = [(self.unit, &frame.units), (spot.track, &frame.tracks), (spot.pixel, &frame.pixels)];
        let guards = coordinates.into_iter().filter(|(_, dims)| matters(dims));
        guards.fold(self.cx.k.constant(true), |all, (coordinate, _)| all & coordinate.live)
    }

    /// Whether `tensor` has a vector of its own for each spot of each chunk.
    pub fn is_dense(&self, tensor: Operand) -> bool {
        let access = self.cx.variant.access(tensor, &self.cx.frame);
        matches!(access, Some(Access::Vector | Access::Shifted))
            && !self.cx.variant.is_invariant(tensor, &self.cx.frame)
    }

    fn access(&self, tensor: Operand) -> impl Fn(&Spot) -> Access {
        let access = self.cx.variant.access(tensor, &self.cx.frame).unwrap_or(Access::Gather);
        let access = if self.is_shifted && access == Access::Vector { Access::Shifted } else { access };
        move |spot| if spot.width == 1 && access != Access::Staged { Access::Gather } else { access }
    }

    pub fn fetch(&self, tensor: Operand, field: u64) -> Fetched<'k> {
        if let Some(transposer) = Transposer::of(self, tensor) {
            return Fetched { values: transposer.load().into_iter().map(Loaded::Each).collect(), shift: None };
        }
        let staged = Window::of(self.cx, tensor, self.unit).map(|window| window.fill());
        let (dtype, access) = (self.cx.dtype(tensor), self.access(tensor));
        let size = dtype.bytes() as u64;
        let first = &self.spots[0];
        let shift =
            (access(first) == Access::Shifted).then(|| Shift::of(self.pointer(tensor, first, 0), first.width, size));
        let mut seen: Vec<(_, Vec<Word>)> = Vec::new();
        // A broadcast tensor is at one address for many spots.
        let mut read = |pointer: Pointer<'k>, bytes, live: Pred<'k>| {
            let key = (pointer.address(), bytes, live.source());
            let position = seen.iter().position(|(other, _)| *other == key).unwrap_or_else(|| {
                seen.push((key, pointer.load(bytes, live)));
                seen.len() - 1
            });
            seen[position].1.clone()
        };
        let load = |spot: &Spot<'k>| {
            let (live, width) = (self.guard(tensor, spot), spot.width);
            let whole = |words| Loaded::Each(Packed { dtype, len: width as usize, words });
            // A tensor with several fields has no adjacent elements, so only these reads meet one.
            let at = |element| self.pointer(tensor, spot, element) + field * size;
            let mut one = |element| Packed { dtype, len: 1, words: read(at(element), size, live) };
            if let Some(shift) = shift.filter(|_| width > 1) {
                return whole(shift.load_cover(self.pointer(tensor, spot, 0), live));
            }
            match access(spot) {
                Access::Splat => Loaded::Runs(Runs { first: one(0), last: None, width }),
                Access::Straddle(run) => {
                    let run = self.cx.extent(run);
                    let boundary = run - spot.track.index % run;
                    Loaded::Runs(Runs { first: one(0), last: Some((one(width - 1), boundary)), width })
                }
                Access::Gather => {
                    let elements: Vec<_> = (0..width).map(|element| one(element).words[0]).collect();
                    Loaded::Each(Packed::from_loose(dtype, &elements))
                }
                Access::Vector | Access::Staged | Access::Shifted | Access::Transposed(_) => {
                    let pointer =
                        staged.map_or_else(|| self.pointer(tensor, spot, 0), |set| set + spot.track.index * size);
                    whole(read(pointer, width * size, live))
                }
            }
        };
        Fetched { values: self.spots.iter().map(load).collect(), shift }
    }

    pub fn store(&self, tensor: Operand, values: &[Packed<'k>]) {
        if let Some(transposer) = Transposer::of(self, tensor) {
            return transposer.store(values);
        }
        let (size, access) = (self.cx.dtype(tensor).bytes() as u64, self.access(tensor));
        if let Some(window) = Window::of(self.cx, tensor, self.unit) {
            return window.drain(|set| {
                for (spot, packed) in self.spots.iter().zip(values) {
                    (set + spot.track.index * size).store(packed.bytes(), &packed.words, spot.track.live);
                }
            });
        }
        for (spot, packed) in self.spots.iter().zip(values) {
            let at = |element| self.pointer(tensor, spot, element);
            let live = self.guard(tensor, spot);
            match access(spot) {
                Access::Vector => at(0).store(packed.bytes(), &packed.words, live),
                _ => {
                    (0..spot.width).for_each(|element| at(element).store(size, &[packed.loose(element as usize)], live))
                }
            }
        }
    }

    /// Stores one value for each block of `len` elements, from the spot that has the block's first.
    pub fn store_blocks(&self, tensor: Operand, len: u64, values: &[Packed<'k>]) {
        for (spot, packed) in self.spots.iter().zip(values) {
            let live = self.guard(tensor, spot) & (spot.track.index % len).is_zero();
            self.pointer(tensor, spot, 0).store(packed.dtype.bytes() as u64, &[packed.loose(0)], live);
        }
    }

    pub fn prefetch(&self, tensor: Operand) {
        if let Some(window) = Window::of(self.cx, tensor, self.unit) {
            return window.prefetch();
        }
        if let Some(transposer) = Transposer::of(self, tensor) {
            return transposer.prefetch();
        }
        // The ends of a peeled set mostly share their lines with its vectors.
        let vectors = &self.spots[..self.cx.schedule.vectors as usize];
        vectors.iter().for_each(|spot| self.pointer(tensor, spot, 0).prefetch(self.guard(tensor, spot)));
    }
}
