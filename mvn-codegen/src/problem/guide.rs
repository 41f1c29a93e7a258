//! Which tensor the work follows, where the large tensors of a call lie differently from each other.

use std::cmp::Reverse;

use crate::geometry::merged;
use crate::graph::{Scope, Usage};
use crate::{Dim, Extent, Operand, Operands, Spec};

/// Of streams and outputs whose adjacent elements run along different dimensions, one in which sets alternate.
///
/// The interleaved family follows that one, and transposes the others. `None` if they all lie alike, or none does.
pub(super) fn interleaved_among_mixed(spec: &Spec, kept: &[Dim], reduced: &[Dim]) -> Option<Operand> {
    let dims: Vec<_> = kept.iter().chain(reduced).collect();
    let innermost = |tensor| dims.iter().position(|dim| dim.size != Extent::ONE && dim.strides[tensor] == Extent::ONE);
    let is_large = |tensor| spec.tensor(tensor).scope == Scope::Element;
    let read: Operands = spec.graph.nodes().filter_map(|(_, node)| node.input()).collect();
    let large = (spec.used_as(Usage::Stream) & read) | spec.stored_by_element().such_that(is_large);
    let tensors = || large.filter_map(|tensor| Some((tensor, innermost(tensor)?)));
    let (_, first) = tensors().next()?;
    if tensors().all(|(_, dim)| dim == first) || spec.graph.period() > 1 {
        return None;
    }
    let has_members_inside = |&(tensor, dim): &(Operand, usize)| kept.iter().any(|it| it.continues(dims[dim], tensor));
    let found = tensors().find(|&(_, dim)| dim < kept.len()).or_else(|| tensors().find(has_members_inside));
    found.map(|(tensor, _)| tensor)
}

/// Sorts `dims` as `guide` walks them, appends the `innermost`, and joins those that all `tensors` walk as one.
pub(super) fn in_memory_order(mut dims: Vec<Dim>, innermost: Vec<Dim>, guide: Operand, tensors: Operands) -> Vec<Dim> {
    dims.sort_by_key(|dim| Reverse(dim.strides[guide].at(2)));
    merged(&[dims, innermost].concat(), tensors)
}
