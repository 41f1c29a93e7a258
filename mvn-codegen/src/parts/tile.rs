//! One thread's share of a chunk. This is the only place that forms the addresses and masks of elementwise tensors.

use super::packed::Packed;
use super::shift::Shift;
use super::window::Window;
use super::{Context, Coordinate};
use crate::geometry::varies;
use crate::ptx::{F32, Index, Pointer, Pred, Word};
use crate::schedule::{Access, Frame};
use crate::{Dim, Role};

/// One vector: `width` elements along the lanes, all of them in range or none.
#[derive(Clone, Copy)]
pub(crate) struct Spot<'k> {
    pub pixel: Coordinate<'k>,
    pub lane: Coordinate<'k>,
    pub width: u64,
    /// Whether the elements count towards their sets.
    pub counted: Pred<'k>,
}

#[derive(Clone)]
pub(crate) struct Tile<'k> {
    pub cx: &'k Context<'k>,
    pub unit: Coordinate<'k>,
    pub chunk: Index<'k>,
    pub spots: Vec<Spot<'k>>,
}

/// A tensor's values at one spot, still in the form in which they were read.
#[derive(Clone)]
pub(crate) enum Loaded<'k> {
    Each(Packed<'k>),
    /// The first value, and the last one from element `boundary` on.
    Runs {
        first: Packed<'k>,
        last: Option<(Packed<'k>, Index<'k>)>,
        width: u64,
    },
}

impl<'k> Loaded<'k> {
    pub fn floats(&self) -> Vec<F32<'k>> {
        match self {
            Self::Each(packed) => packed.floats(),
            Self::Runs { first, last: None, width } => first.floats().repeat(*width as usize),
            Self::Runs { first, last: Some((last, boundary)), width } => {
                let (first, last) = (first.floats()[0], last.floats()[0]);
                let pick = |element| first.k.index(element).less_than(*boundary).select(first, last);
                [first].into_iter().chain((1..width - 1).map(pick)).chain([last]).collect()
            }
        }
    }

    pub fn into_packed(self) -> Packed<'k> {
        match self {
            Self::Each(packed) => packed,
            Self::Runs { ref first, .. } => Packed::round(first.dtype, &self.floats()),
        }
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
    fn pointer(&self, role: Role, spot: &Spot<'k>, element: u64) -> Pointer<'k> {
        let Frame { units, lanes, pixels, .. } = &self.cx.frame;
        self.cx
            .element(role, &[(units, self.unit.index), (lanes, spot.lane.index + element), (pixels, spot.pixel.index)])
    }

    /// Weights and statistics need no guard along what they are broadcast over. Masked x and dy must read as 0.
    fn guard(&self, role: Role, spot: &Spot<'k>) -> Pred<'k> {
        let frame = &self.cx.frame;
        let matters = |dims: &[Dim]| {
            !matches!(role, Role::Scale | Role::Bias | Role::GivenMean | Role::GivenRstd) || varies(dims, role)
        };
        let coordinates = [(self.unit, &frame.units), (spot.lane, &frame.lanes), (spot.pixel, &frame.pixels)];
        let guards = coordinates.into_iter().filter(|(_, dims)| matters(dims));
        guards.fold(self.cx.k.constant(true), |all, (coordinate, _)| all & coordinate.live)
    }

    /// Whether `role` has the same values here in every chunk.
    pub fn is_invariant(&self, role: Role) -> bool {
        let frame = &self.cx.frame;
        !varies(if frame.pixels.is_empty() { &frame.lanes } else { &frame.pixels }, role)
    }

    /// Whether `role` has a vector of its own for each spot of each chunk.
    pub fn is_dense(&self, role: Role) -> bool {
        let access = self.cx.variant.access(role, &self.cx.frame);
        matches!(access, Some(Access::Vector | Access::Shifted)) && !self.is_invariant(role)
    }

    fn access(&self, role: Role) -> impl Fn(&Spot) -> Access {
        let access = self.cx.variant.access(role, &self.cx.frame).unwrap_or(Access::Gather);
        move |spot| if spot.width == 1 && access != Access::Staged { Access::Gather } else { access }
    }

    /// `None` unless the kernel reads `role`.
    pub fn fetch(&self, role: Role) -> Option<Fetched<'k>> {
        self.cx.variant.touches(role).then(|| self.fetch_used(role))
    }

    fn fetch_used(&self, role: Role) -> Fetched<'k> {
        let staged = Window::of(self.cx, role, self.unit).map(|window| window.fill());
        let (dtype, access) = (self.cx.dtype(role), self.access(role));
        let size = dtype.bytes() as u64;
        let first = &self.spots[0];
        let shift =
            (access(first) == Access::Shifted).then(|| Shift::of(self.pointer(role, first, 0), first.width, size));
        let mut seen: Vec<(_, Vec<Word>)> = Vec::new();
        // A broadcast tensor is at one address for many spots.
        let mut read = |pointer: Pointer<'k>, bytes, live: Pred<'k>| {
            let key = (pointer.address(), bytes, live.operand());
            let position = seen.iter().position(|(other, _)| *other == key).unwrap_or_else(|| {
                seen.push((key, pointer.load(bytes, live)));
                seen.len() - 1
            });
            seen[position].1.clone()
        };
        let load = |spot: &Spot<'k>| {
            let (live, width) = (self.guard(role, spot), spot.width);
            let whole = |words| Loaded::Each(Packed { dtype, len: width as usize, words });
            let mut one =
                |element| Packed { dtype, len: 1, words: read(self.pointer(role, spot, element), size, live) };
            if let Some(shift) = shift.filter(|_| width > 1) {
                return whole(shift.load_cover(self.pointer(role, spot, 0), live));
            }
            match access(spot) {
                Access::Splat => Loaded::Runs { first: one(0), last: None, width },
                Access::Straddle(run) => {
                    let boundary = self.cx.k.index(run) - spot.lane.index % run;
                    Loaded::Runs { first: one(0), last: Some((one(width - 1), boundary)), width }
                }
                Access::Gather => {
                    let elements: Vec<_> = (0..width).map(|element| one(element).words[0]).collect();
                    Loaded::Each(Packed::from_loose(dtype, &elements))
                }
                Access::Vector | Access::Staged | Access::Shifted => {
                    let pointer =
                        staged.map_or_else(|| self.pointer(role, spot, 0), |set| set + spot.lane.index * size);
                    whole(read(pointer, width * size, live))
                }
            }
        };
        Fetched { values: self.spots.iter().map(load).collect(), shift }
    }

    /// Each is `None` unless the kernel reads it.
    pub fn load<const N: usize>(&self, roles: [Role; N]) -> [Option<Vec<Loaded<'k>>>; N] {
        roles.map(|role| self.fetch(role)).map(|fetched| fetched.map(Fetched::arrived))
    }

    /// The values at one spot of a tensor that may be `absent`, and then stands for that constant.
    pub fn floats_or(&self, loaded: &Option<Vec<Loaded<'k>>>, spot: usize, absent: f32) -> Vec<F32<'k>> {
        let constant = || vec![self.cx.k.constant(absent); self.spots[spot].width as usize];
        loaded.as_ref().map_or_else(constant, |loaded| loaded[spot].floats())
    }

    pub fn store(&self, role: Role, values: &[Packed<'k>]) {
        let (size, access) = (self.cx.dtype(role).bytes() as u64, self.access(role));
        if let Some(window) = Window::of(self.cx, role, self.unit) {
            return window.drain(|set| {
                for (spot, packed) in self.spots.iter().zip(values) {
                    (set + spot.lane.index * size).store(packed.bytes(), &packed.words, spot.lane.live);
                }
            });
        }
        for (spot, packed) in self.spots.iter().zip(values) {
            let at = |element| self.pointer(role, spot, element);
            let live = self.guard(role, spot);
            match access(spot) {
                Access::Vector => at(0).store(packed.bytes(), &packed.words, live),
                _ => {
                    (0..spot.width).for_each(|element| at(element).store(size, &[packed.loose(element as usize)], live))
                }
            }
        }
    }

    pub fn prefetch(&self, role: Role) {
        if let Some(window) = Window::of(self.cx, role, self.unit) {
            return window.prefetch();
        }
        // The ends of a peeled set mostly share their lines with its vectors.
        let vectors = &self.spots[..self.cx.schedule.vectors as usize];
        vectors.iter().for_each(|spot| self.pointer(role, spot, 0).prefetch(self.guard(role, spot)));
    }
}
