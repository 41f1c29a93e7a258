//! Turns shapes, strides and the choice of sets into one dimension for each axis.

use std::cmp::Reverse;

use super::sets::Domain;
use super::{Bound, Declared};
use crate::graph::{Scope, Usage};
use crate::{ANY, Dim, Extent, Flaw, Operand, PerOperand};

/// The axes in their logical order. With groups, the channel axis has become a kept one and a reduced one.
pub(super) struct Axes {
    /// Axis 0, unless it is reduced. Its size means nothing.
    pub batch: Option<Dim>,
    pub kept: Vec<Dim>,
    pub reduced: Vec<Dim>,
    /// If blocks or rotations run along the last axis, it is here and not among the `reduced`, cut at each length of block.
    pub last: Vec<Dim>,
}

/// `strides` gives those that the layout has for an operand.
pub(super) fn resolve<'a>(
    Bound { spec, domain, declared, .. }: &Bound,
    strides: impl Fn(Operand) -> Option<&'a [usize]>,
) -> Result<Axes, (Operand, Flaw)> {
    let blank = |(axis, &size): (usize, _)| {
        let has_blocks_or_runs = spec.graph.period() > 1 && axis + 1 == domain.shape.len();
        Dim { size: extent(size), varies: !has_blocks_or_runs && domain.varies(axis, spec, declared), ..Dim::default() }
    };
    let (mut dims, mut per_set): (Vec<_>, Vec<_>) = (domain.shape.iter().enumerate().map(blank).collect(), Vec::new());
    for &Declared { operand, ref shape } in declared {
        let tensor = spec.has(operand).then(|| spec.tensor(operand));
        let own_shape = shape.clone().unwrap_or_else(|| domain.shape_of(spec.tensor(operand).scope));
        let unit = tensor.map_or(1, |tensor| tensor.fields.into());
        let own = own_strides(&own_shape, strides(operand), unit).map_err(|flaw| (operand, flaw))?;
        let first = match shape {
            Some(shape) => domain.first_axis(shape).map_err(|fix| {
                (operand, Flaw::Broadcast { shape: shape.clone(), others: domain.shape.clone(), fix })
            })?,
            None => 0,
        };
        let Some(tensor) = tensor else { continue };
        if shape.is_none() && tensor.scope == Scope::Set {
            per_set.push((operand, own));
            continue;
        }
        // A batch of 1 may grow at launch. The streams and the outputs follow it, and the others stay broadcast.
        let follows_batch = matches!(tensor.usage, Usage::Stream | Usage::Stored) && tensor.scope > Scope::Set;
        for ((dim, size), own) in dims[first..].iter_mut().zip(own_shape).zip(own) {
            dim.strides[operand] = if size == 1 && !follows_batch { Extent::ZERO } else { own };
        }
    }

    let (mut kept, mut reduced) = (Vec::new(), Vec::new());
    for (axis, dim) in dims.into_iter().enumerate() {
        match domain.groups {
            Some((channel_axis, groups)) if axis == channel_axis => {
                let size = extent(domain.shape[axis].checked_div(groups).unwrap_or(0));
                kept.push(Dim {
                    size: extent(groups),
                    strides: PerOperand::from_fn(|it| dim.strides[it].times(size)),
                    ..dim
                });
                reduced.push(Dim { size, ..dim });
            }
            _ if domain.reduced[axis] => reduced.push(dim),
            _ => kept.push(dim),
        }
    }
    for (operand, own) in per_set {
        let is_kept = |&(axis, _): &(usize, Extent)| domain.groups.is_some() || !domain.reduced[axis];
        let own = own.into_iter().enumerate().filter(is_kept);
        kept.iter_mut().zip(own).for_each(|(dim, (_, stride))| dim.strides[operand] = stride);
    }
    let block_of = |operand| match spec.has(operand).then(|| spec.tensor(operand).scope) {
        Some(Scope::Block(Reverse(len))) => len,
        _ => 1,
    };
    let last = if spec.graph.period() > 1 { reduced.pop() } else { None };
    let last = last.map_or_else(Vec::new, |last| cut(last, spec.outputs().map(block_of).collect(), block_of));
    Ok(Axes { batch: domain.has_batch().then(|| kept.remove(0)), kept, reduced, last })
}

/// Cuts an axis at each of the `lens` of block. A tensor has one value for every `block_of(tensor)` elements.
fn cut(axis: Dim, mut lens: Vec<u64>, block_of: impl Fn(Operand) -> u64) -> Vec<Dim> {
    lens.push(1);
    lens.sort_unstable_by_key(|&len| Reverse(len));
    lens.dedup();
    let piece = |(outer, inner): (u64, u64)| Dim {
        size: Extent::fixed(outer / inner),
        strides: PerOperand::from_fn(|operand| axis.strides[operand].times(Extent::fixed(inner / block_of(operand)))),
        ..axis
    };
    [axis.size.factor].into_iter().chain(lens.clone()).zip(lens).map(piece).collect()
}

impl Domain {
    /// The shape of a tensor that has a value for each `scope`.
    pub(super) fn shape_of(&self, scope: Scope) -> Vec<usize> {
        let mut shape = if scope <= Scope::Set { self.per_set() } else { self.shape.clone() };
        if let (Scope::Block(Reverse(len)), Some(last)) = (scope, shape.last_mut()) {
            *last /= len as usize;
        }
        shape
    }
}

fn extent(size: usize) -> Extent {
    if size == ANY { Extent::LEN } else { Extent::fixed(size as u64) }
}

/// Those that are `given`, or else dense ones for `fields` adjacent elements at each position.
fn own_strides(shape: &[usize], given: Option<&[usize]>, fields: u64) -> Result<Vec<Extent>, Flaw> {
    let dense =
        |axis: usize| shape[axis + 1..].iter().fold(Extent::fixed(fields), |stride, &size| stride.times(extent(size)));
    match given {
        Some(given) if given.len() != shape.len() => Err(Flaw::StrideCount { rank: shape.len(), strides: given.len() }),
        Some(given) => Ok(given.iter().map(|&stride| Extent::fixed(stride as u64)).collect()),
        None => Ok((0..shape.len()).map(dense).collect()),
    }
}
