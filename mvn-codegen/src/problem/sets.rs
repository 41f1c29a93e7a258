//! The choice of sets, for a known shape.

use crate::{ANY, Sets, SpecError};

const MAX_RANK: usize = 8;

/// The formula's shape, and how it falls into sets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Domain {
    pub shape: Vec<usize>,
    /// For each axis. With groups, the channel axis counts as reduced.
    pub reduced: Vec<bool>,
    /// The channel axis and the number of groups.
    pub groups: Option<(usize, usize)>,
}

impl Domain {
    pub fn new(sets: &Sets, shape: &[usize]) -> Result<Self, SpecError> {
        let rank = shape.len();
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(SpecError::Rank { rank });
        }
        let from_front = |axis: isize| {
            let position = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
            position.filter(|&position| position < rank).ok_or(SpecError::AxisOutOfRange { axis, rank })
        };
        let mut domain = Self { shape: shape.to_vec(), reduced: vec![false; rank], groups: None };
        match sets {
            Sets::Axes(axes) if axes.is_empty() => return Err(SpecError::NoAxes),
            Sets::Axes(axes) => {
                for &axis in axes {
                    let axis = from_front(axis)?;
                    if std::mem::replace(&mut domain.reduced[axis], true) {
                        return Err(SpecError::AxisRepeated { axis });
                    }
                }
            }
            &Sets::Groups { count, channel_axis } => {
                let axis = if rank == 1 { 0 } else { from_front(channel_axis)? };
                let (channels, groups) = (shape[axis], count.unwrap_or(shape[axis]));
                if axis == 0 {
                    return Err(SpecError::ChannelAxisIsBatch);
                } else if channels == ANY {
                    return Err(domain.too_open("with groups, the channel axis needs a size"));
                } else if count == Some(0) || !channels.is_multiple_of(groups) {
                    return Err(SpecError::Groups { groups, channels });
                }
                domain.reduced[1..].fill(true);
                domain.groups = Some((axis, groups));
            }
        }
        Ok(domain)
    }

    pub fn has_batch(&self) -> bool {
        !self.reduced[0]
    }

    pub fn keeps_last_axis(&self) -> bool {
        self.reduced.last() == Some(&false)
    }

    /// Whether each set is one run of a dense tensor, however many others there are.
    pub fn has_rows(&self) -> bool {
        self.groups.map_or(self.reduced.is_sorted(), |(axis, _)| axis == 1)
    }

    pub fn check_open_sizes(&self, has_strides: bool) -> Result<(), SpecError> {
        match self.shape[usize::from(self.has_batch())..].iter().filter(|&&size| size == ANY).count() {
            2.. => Err(self.too_open(
                "besides the batch, only one axis may have its size chosen by the call; merge the open axes",
            )),
            1 if has_strides => Err(self.too_open("with strides, only the batch may be open")),
            _ => Ok(()),
        }
    }

    fn too_open(&self, rule: &'static str) -> SpecError {
        SpecError::OpenSize { shape: self.shape.clone(), rule }
    }

    /// The axis that the first of a tensor's axes lies along, or what would make the tensor broadcast.
    pub fn first_axis(&self, shape: &[usize]) -> Result<usize, &'static str> {
        let (first, fix) = match self.groups {
            Some((axis, _)) if shape.len() == 1 => {
                (Some(axis), "with groups, a 1-D tensor has one value for each channel")
            }
            _ => (self.shape.len().checked_sub(shape.len()), "counted from the last axis, each size must be x's or 1"),
        };
        let fits = |first: &usize| shape.iter().zip(&self.shape[*first..]).all(|(own, size)| own == size || *own == 1);
        first.filter(fits).ok_or(fix)
    }

    /// The shape of a tensor with one value for each set.
    pub fn per_set(&self) -> Vec<usize> {
        match self.groups {
            Some((_, groups)) => vec![self.shape[0], groups],
            None => {
                self.shape.iter().zip(&self.reduced).map(|(&size, &reduced)| if reduced { 1 } else { size }).collect()
            }
        }
    }

    /// The length of the last axis, or why blocks and rotations cannot run along it.
    pub fn last_axis(&self) -> Result<u64, &'static str> {
        let last = self.shape.len() - 1;
        match self.groups {
            _ if !self.reduced[last] => Err("which is not reduced; add it to the axes"),
            Some((axis, 2..)) if axis == last => Err("which the groups cut up; give the groups an axis of their own"),
            _ if self.shape[last] == ANY => Err("whose size is left open; give it a size"),
            _ => Ok(self.shape[last] as u64),
        }
    }
}
