//! Takes out of a problem the sizes that change from one request to the next, so that one plan serves them all.
//!
//! A model fixes the width of a row, its channels and its groups. A request chooses the batch, the tokens, the pixels
//! and the frames, and with them the outer strides.

use super::sets::Domain;
use super::{Declared, Problem};
use crate::extent::MAX_SYMBOLS;
use crate::geometry::is_contiguous;
use crate::graph::Usage;
use crate::schedule::gcd;
use crate::{ANY, Dim, Extent, Geometry, Operand, Spec, Symbols};

/// The most elements in a vector, and so the most of a size's divisors that accesses gain from.
const VECTOR: u64 = 8;

/// The adjacent elements that a few lanes sum for one channel of an image, if its size allows.
const SUMMED_RUN: u64 = 64;

/// A length of time that is a multiple of this is seldom so by chance, and is worth kernels of its own. So is a
/// shorter one that fills whole vectors, which would spend most of its time on peeling.
const ROUND_TIME: u64 = 256;

/// Whether an axis of this `size`, which has no weights to tell by, is likelier a row's width than a length of time.
fn looks_like_a_width(size: usize) -> bool {
    size <= 256 || (size <= 32768 && size.is_multiple_of(64))
}

impl Domain {
    /// Whether requests choose the size of an axis.
    pub(super) fn varies(&self, axis: usize, spec: &Spec, declared: &[Declared]) -> bool {
        if let Some((channel_axis, _)) = self.groups {
            return axis != channel_axis;
        }
        let runs_along = |Declared { operand, shape }: &Declared| {
            let own = shape.iter().flat_map(|shape| shape.iter().rev()).nth(self.shape.len() - 1 - axis);
            own.is_some_and(|&size| size > 1) && spec.has(*operand) && spec.tensor(*operand).usage == Usage::Weight
        };
        let is_alone = self.reduced.iter().filter(|&&is_reduced| is_reduced).count() == 1;
        let is_row = is_alone && (axis > 0 || self.shape.len() == 1);
        // A weight of a batch of 1 can look like a stream, and batch-invariant bits must not depend on that.
        let is_width = is_row && (looks_like_a_width(self.shape[axis]) || spec.batch_invariant);
        // Batch-invariant sets that may alternate go by vectors only at a known length.
        let sets_the_order = spec.batch_invariant && self.keeps_last_axis();
        !self.reduced[axis] || !(is_width || sets_the_order || declared.iter().any(runs_along))
    }
}

impl Problem {
    /// The problem with symbols for the sizes that requests choose and for the strides that follow from those, and
    /// each symbol's value. Problems that differ only in such values open to the same one, which is only for planning.
    ///
    /// `None` if it has a `len` already, or no elements.
    pub fn opened(&self) -> Option<(Self, Vec<u64>)> {
        let one = self.sizes(1, 1);
        if self.open_len || self.sets(one) == 0 || self.set_len(one) == 0 {
            return None;
        }
        let Geometry { outer, kept, reduced, guide } = &self.geometry;
        let exact = [&[Dim { strides: *outer, ..Dim::default() }], &kept[..], reduced].concat();
        let mut opening = Opening { dims: exact.clone(), exact, values: vec![1] };
        let (open, len) = self.open_dims();
        for dim in open {
            let size = opening.exact[dim + 1].size.factor;
            opening.dims[dim + 1].size = match Some(dim) == len {
                true => opening.len(size, self.known_divisor(&opening.exact[dim + 1])),
                false => opening.symbol(size, 1),
            };
        }
        self.spec.tensors().for_each(|tensor| opening.open_strides(tensor));

        let Opening { mut dims, values, exact } = opening;
        let has_stray_lengths = len.is_some_and(|len| self.is_stray(&exact[len + 1]));
        let reduced = dims.split_off(1 + kept.len());
        let mut open = Self {
            geometry: Geometry { outer: dims.remove(0).strides, kept: dims, reduced, guide: *guide },
            batch: self.batch.map(|_| ANY),
            domain: Domain { shape: Vec::new(), reduced: Vec::new(), groups: self.domain.groups },
            declared: Vec::new(),
            has_stray_lengths,
            count_per_batch: Extent::ONE,
            checked_count: u64::MAX,
            ..self.clone()
        };
        open.note_spans_at_one();
        Some((open, values))
    }

    /// The dimensions to open, by their positions among the kept and then the reduced ones, and the one whose size
    /// becomes the `len`. That is the one that decides how a block lies over memory.
    fn open_dims(&self) -> (Vec<usize>, Option<usize>) {
        let (Geometry { kept, reduced, .. }, lead) = (&self.geometry, self.geometry.guide.unwrap_or(self.spec.lead()));
        let dims: Vec<_> = kept.iter().chain(reduced).collect();
        let (stride, reduced) = (|&dim: &usize| dims[dim].strides[lead].factor, kept.len()..dims.len());
        let of_sets: Vec<_> = reduced.clone().filter(|&dim| dims[dim].varies).collect();
        // What lies within a set's open dimensions in memory is channels.
        let outermost = of_sets.iter().map(stride).max().unwrap_or(0);
        let of_kept: Vec<_> = (0..kept.len()).filter(|dim| dims[*dim].varies && stride(dim) >= outermost).collect();
        let is_interleaved = |dim: &&usize| reduced.clone().any(|other| stride(dim) < stride(&other));
        let len = of_sets.last().or(of_kept.last().filter(is_interleaved));
        (of_kept.iter().chain(&of_sets).copied().collect(), len.copied())
    }

    /// What the plan is told of the size of `dim`, which is the `len`. Each answer makes other kernels, so this is 1
    /// where vectors do not run along it, and where a set can be peeled unless its size is round.
    fn known_divisor(&self, dim: &Dim) -> u64 {
        let (spec, size) = (&self.spec, dim.size.factor);
        let can_peel = !spec.batch_invariant && is_contiguous(&self.geometry.reduced, spec.lead());
        let is_round = self.is_round(size);
        match dim.strides[self.geometry.guide.unwrap_or(spec.lead())] {
            Extent::ONE if is_round && !spec.summed().is_empty() && size.is_multiple_of(SUMMED_RUN) => SUMMED_RUN,
            Extent::ONE if is_round || !can_peel => gcd(size, VECTOR),
            _ => 1,
        }
    }

    fn is_stray(&self, dim: &Dim) -> bool {
        let is_innermost = self.spec.tensors().any(|tensor| dim.strides[tensor] == Extent::ONE);
        is_innermost && self.is_over_time() && !self.is_round(dim.size.factor)
    }

    fn is_round(&self, size: u64) -> bool {
        size.is_multiple_of(if self.is_over_time() && size >= ROUND_TIME { ROUND_TIME } else { VECTOR })
    }

    /// An image has more axes.
    fn is_over_time(&self) -> bool {
        self.domain.shape.len() <= 3
    }
}

/// The dimensions, the outer one first: as they are, and as they become.
struct Opening {
    exact: Vec<Dim>,
    dims: Vec<Dim>,
    values: Vec<u64>,
}

impl Opening {
    fn len(&mut self, value: u64, factor: u64) -> Extent {
        self.values[0] = value / factor;
        Extent { factor, symbols: Symbols::LEN }
    }

    /// `value` as a multiple of `factor`. It stays a constant if the symbols have run out.
    fn symbol(&mut self, value: u64, factor: u64) -> Extent {
        if self.values.len() == MAX_SYMBOLS {
            return Extent::fixed(value);
        }
        self.values.push(value / factor);
        Extent { factor, symbols: Symbols::only(self.values.len() - 1) }
    }

    /// The least stride stays. One that steps over a finer dimension with no gap follows from that, and any other is
    /// a symbol. Tensors that lie alike thus still do.
    fn open_strides(&mut self, tensor: Operand) {
        let mut order: Vec<_> =
            (0..self.dims.len()).filter(|&dim| self.exact[dim].strides[tensor].factor > 0).collect();
        order.sort_by_key(|&dim| (self.exact[dim].strides[tensor].factor, std::cmp::Reverse(dim)));
        for (position, &dim) in order.iter().enumerate().skip(1) {
            let stride = self.exact[dim].strides[tensor];
            let finer = order[..position].iter().rfind(|&&finer| self.exact[dim].continues(&self.exact[finer], tensor));
            let earlier = (0..tensor.number()).map(Operand::at).filter(|&it| self.exact[dim].strides[it] == stride);
            let shared = earlier.map(|other| self.dims[dim].strides[other]).find(|it| self.is_a_stride(it.symbols));
            self.dims[dim].strides[tensor] = match finer {
                Some(&finer) => self.dims[finer].strides[tensor].times(self.dims[finer].size),
                None => shared.unwrap_or_else(|| self.symbol(stride.factor, gcd(stride.factor, VECTOR))),
            };
        }
    }

    /// Whether these are symbols of a stride's own, and of no size.
    fn is_a_stride(&self, symbols: Symbols) -> bool {
        !symbols.is_empty() && !self.dims.iter().any(|dim| dim.size.symbols.meets(symbols))
    }
}
