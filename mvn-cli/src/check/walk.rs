//! Finds the elements of each set, and their places in the tensors. An element's *position* is its row-major index in
//! the operation's whole shape.

use mvn_codegen::graph::Graph;

use crate::sets::Sets;
use crate::tensor::dense_strides;

/// Counts through some axes, the last one fastest, and adds up a stride for each.
#[derive(Clone, Default)]
pub struct Counter {
    /// Each axis's size and stride.
    axes: Vec<(usize, usize)>,
}

impl Counter {
    fn new(axes: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
                _ => merged.push((size, stride)),
            }
        }
        Self { axes: merged }
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|(size, _)| size).product()
    }

    pub fn at(&self, mut count: usize) -> usize {
        let ([(_, outermost), inner @ ..], mut total) = (&self.axes[..], 0) else { return 0 };
        for (size, stride) in inner.iter().rev() {
            (total, count) = (total + count % size * stride, count / size);
        }
        total + count * outermost
    }
}

/// An axis of the whole shape. The channels make two: the groups, and the channels of one.
struct Axis {
    size: usize,
    stride: usize,
    is_reduced: bool,
}

pub struct Walk {
    axes: Vec<Axis>,
    shape: Vec<usize>,
    channel_axis: Option<usize>,
    /// From a set's number to its first position.
    pub sets: Counter,
    /// From a position to its set's number.
    pub set_of: Counter,
    /// From an element's number in its set to its distance from the first.
    pub elements: Counter,
}

impl Walk {
    pub fn new(sets: &Sets) -> Self {
        let mut axes = Vec::new();
        for (axis, (&size, stride)) in sets.shape.iter().zip(dense_strides(&sets.shape)).enumerate() {
            match sets.groups {
                Some((channel_axis, groups)) if axis == channel_axis => axes.extend([
                    Axis { size: groups, stride: stride * (size / groups), is_reduced: false },
                    Axis { size: size / groups, stride, is_reduced: true },
                ]),
                _ => axes.push(Axis { size, stride, is_reduced: sets.reduced[axis] }),
            }
        }
        let kept_sizes: Vec<_> = axes.iter().map(|axis| if axis.is_reduced { 1 } else { axis.size }).collect();
        let set_strides = axes.iter().zip(dense_strides(&kept_sizes));
        Self {
            set_of: Counter::new(
                set_strides.map(|(axis, stride)| (axis.size, if axis.is_reduced { 0 } else { stride })),
            ),
            sets: along(&axes, |axis| !axis.is_reduced),
            elements: along(&axes, |axis| axis.is_reduced),
            shape: sets.shape.clone(),
            channel_axis: sets.groups.map(|(axis, _)| axis),
            axes,
        }
    }

    /// From a position to the index in a tensor of `shape` that is broadcast.
    pub fn broadcast(&self, shape: &[usize]) -> Counter {
        let first = self.channel_axis.filter(|_| shape.len() == 1).unwrap_or(self.shape.len() - shape.len());
        let mut strides = vec![0; self.shape.len()];
        for (axis, stride) in dense_strides(shape).into_iter().enumerate().filter(|&(axis, _)| shape[axis] > 1) {
            strides[first + axis] = stride;
        }
        Counter::new(self.shape.iter().copied().zip(strides))
    }

    /// The positions along the axes that are reduced or not, and along which a tensor's `index` varies or not.
    pub fn part(&self, index: &Counter, is_reduced: bool, varies: bool) -> Counter {
        along(&self.axes, |axis| axis.is_reduced == is_reduced && (index.at(axis.stride) > 0) == varies)
    }
}

fn along(axes: &[Axis], is_taken: impl Fn(&Axis) -> bool) -> Counter {
    Counter::new(axes.iter().filter(|axis| is_taken(axis)).map(|axis| (axis.size, axis.stride)))
}

/// The few elements that blocks and rotations tie together: a longest block, and its partners. Each has a *place*.
pub struct Bundle {
    /// Each place's distance from the first.
    pub offsets: Vec<usize>,
    pub block: usize,
    /// The distances of the rotations that leave a block.
    far: Vec<usize>,
}

impl Bundle {
    pub fn new(graph: &Graph) -> Self {
        let block = graph.blocks().last().copied().unwrap_or(1);
        let far: Vec<_> = graph.partners(block).into_iter().map(|distance| distance as usize).collect();
        let mut offsets: Vec<_> = (0..block as usize).collect();
        for distance in &far {
            offsets.extend(offsets.clone().iter().map(|offset| offset + distance));
        }
        Self { offsets, block: block as usize, far }
    }

    /// The first position of the bundle that has this one.
    pub fn start(&self, position: usize) -> usize {
        self.far.iter().fold(position & !(self.block - 1), |start, distance| start - start / distance % 2 * distance)
    }

    /// The bit in which the places of a rotation's partners differ.
    pub fn bit(&self, distance: usize) -> usize {
        self.far.iter().position(|&far| far == distance).map_or(distance, |which| self.block << which)
    }
}
