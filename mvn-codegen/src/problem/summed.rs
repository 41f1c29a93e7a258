//! The outputs that are sums over a broadcast, and which of them can be summed together.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Problem;
use super::guide::{in_memory_order, interleaved_among_mixed};
use crate::geometry::{merged, volume};
use crate::graph::Usage;
use crate::{Dim, Extent, Geometry, Operand, Operands, Sizes, Spec};

/// The most outputs that a pass of their own sums. Each takes a sum for every element that a thread holds.
pub const SUMS_IN_A_PASS: usize = 3;

/// A problem as several, which are carried out in this order.
#[derive(Clone, Debug)]
pub struct Apart {
    /// For the outputs that are stored, and for what the others need of its reductions, if there is either.
    pub stored: Option<Problem>,
    /// Each for a few outputs that are summed alike.
    pub summing: Vec<Problem>,
}

/// The elements of a summed output, which are the columns of its subtotals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Columns {
    /// Those for a count of 1.
    pub own: Extent,
    pub is_per_count: bool,
}

impl Columns {
    #[inline]
    pub fn at(self, Sizes { count, len }: Sizes) -> u64 {
        self.own.at(len).saturating_mul(if self.is_per_count { count } else { 1 })
    }

    /// With its size replaced.
    pub fn map(self, size: impl Fn(Extent) -> Extent) -> Self {
        Self { own: size(self.own), ..self }
    }
}

impl Geometry {
    /// The first of the `summed` outputs from which all the others follow by summing over its outer axes.
    pub(crate) fn finest(&self, summed: Operands) -> Option<Operand> {
        let nests = |fine, coarse| self.strides().all(|it| it[coarse] == Extent::ZERO || it[coarse] == it[fine]);
        { summed }.find(|&fine| { summed }.all(|coarse| nests(fine, coarse)))
    }

    pub(crate) fn columns(&self, output: Operand) -> Columns {
        let dims = [&self.kept, &self.reduced].into_iter().flat_map(|dims| merged(dims, output));
        let own: Vec<Dim> = dims.filter(|dim| dim.strides[output] != Extent::ZERO).collect();
        Columns { is_per_count: self.outer[output] != Extent::ZERO, own: volume(&own) }
    }

    /// With the workspace as a dense tensor that has this many `fields` for each set.
    fn with_workspace(&self, fields: u16) -> Self {
        let (mut geometry, mut stride) = (self.clone(), Extent::fixed(fields.into()));
        for dim in geometry.kept.iter_mut().rev() {
            (dim.strides[Operand::WORKSPACE], stride) = (stride, stride.times(dim.size));
        }
        geometry.outer[Operand::WORKSPACE] = stride;
        geometry
    }
}

impl Problem {
    /// The summed outputs, in groups that are sums over the same dimensions.
    pub(crate) fn summed_alike(&self) -> Vec<Operands> {
        let summed = self.spec.summed();
        let like = |output| summed.such_that(|other| self.geometry.strides().all(|it| it[other] == it[output]));
        summed.map(like).zip(summed).filter(|&(group, output)| group.first() == Some(output)).map(|it| it.0).collect()
    }

    /// The problem with a pass of their own for its summed outputs.
    pub fn apart(&self) -> Apart {
        let few = |group: Operands| -> Vec<Operands> {
            group.collect::<Vec<_>>().chunks(SUMS_IN_A_PASS).map(|few| few.iter().copied().collect()).collect()
        };
        let groups: Vec<_> = self.summed_alike().into_iter().flat_map(few).collect();
        let (stored, summing) = self.spec.apart(&groups);
        let geometry = self.geometry.with_workspace(stored.workspace_fields());
        let part = |spec: Spec| Self { spec: Arc::new(spec), geometry: geometry.clone(), ..self.clone() };
        let has_outputs = !stored.used_as(Usage::Stored).is_empty();
        Apart { stored: has_outputs.then(|| part(stored)), summing: summing.into_iter().map(part).collect() }
    }

    /// The same elements for a pass that only sums, and so has no use for the sets.
    ///
    /// A row is the innermost dimensions, as far as the outputs are broadcast over all of them or over none. The others
    /// that they are broadcast over come first, where teams take them in turns. Thus every term meets a sum in a register.
    pub(crate) fn regrouped(&self) -> Self {
        let (Geometry { outer, kept, reduced, .. }, lead) = (&self.geometry, self.spec.lead());
        let is_summed = |dim: &Dim| self.spec.summed().all(|output| dim.strides[output] == Extent::ZERO);
        let mut kept = [&kept[..], reduced].concat();
        // Blocks and runs keep the last axis last. What the lead input is broadcast over goes outermost.
        if self.spec.graph.period() == 1 {
            kept.sort_by_key(|dim| Reverse(dim.strides[lead].at(2).wrapping_sub(1)));
        }
        let row = kept.chunk_by(|outer, inner| is_summed(outer) == is_summed(inner)).next_back().map_or(0, <[_]>::len);
        let reduced = kept.split_off(kept.len() - row);
        kept.sort_by_key(|dim| !is_summed(dim));
        Self { geometry: Geometry { outer: *outer, kept, reduced, guide: None }, ..self.clone() }
    }

    /// The same for the interleaved family. It keeps its sets, unless its streams lie differently from each other. Then
    /// the elements that share a sum make a set, so that the stream in which those alternate can be the guide.
    pub(crate) fn interleaved_for_summing(&self) -> Self {
        let Geometry { outer, kept, reduced, .. } = &self.geometry;
        let is_summed = |dim: &Dim| self.spec.summed().all(|output| dim.strides[output] == Extent::ZERO);
        let (reduced, kept): (Vec<_>, Vec<_>) = kept.iter().chain(reduced).partition(|dim| is_summed(dim));
        let Some(guide) = interleaved_among_mixed(&self.spec, &kept, &reduced) else { return self.clone() };
        let [kept, reduced] = [kept, reduced].map(|dims| in_memory_order(dims, Vec::new(), guide, self.spec.tensors()));
        Self { geometry: Geometry { outer: *outer, kept, reduced, guide: Some(guide) }, ..self.clone() }
    }

    /// Each gradient that is the same as an earlier one in values, type and strides, with that one.
    pub fn twins(&self) -> Vec<(Operand, Operand)> {
        let results = self.spec.graph.results();
        let are_twins = |&(first, value): &(Operand, _), &(second, other): &(Operand, _)| {
            value == other
                && self.spec.tensor(first) == self.spec.tensor(second)
                && self.output_shape(first) == self.output_shape(second)
                && self.geometry.strides().all(|strides| strides[first] == strides[second])
        };
        let twin = |(position, result)| Some((result, results[..position].iter().find(|it| are_twins(it, result))?));
        let pairs = results.iter().enumerate().filter_map(twin).filter(|_| self.spec.is_backward());
        pairs.map(|(second, first)| (second.0, first.0)).collect()
    }
}
