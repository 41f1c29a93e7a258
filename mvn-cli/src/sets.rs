//! How the elements fall into sets.

use anyhow::Result;
use mvn_runtime::{DType, Layout, Role};

use crate::options::Options;

pub struct Sets {
    pub shape: Vec<usize>,
    /// For each axis. With groups, all but the batch.
    pub reduced: Vec<bool>,
    /// The channel axis and the number of groups.
    pub groups: Option<(usize, usize)>,
}

impl Sets {
    pub fn new(options: &Options, shape: &[usize]) -> Result<Self> {
        // The runtime refuses bad axes and groups, so that the arithmetic below is sound.
        options.sets().problem(&Layout::new(DType::F32, shape))?;
        let rank = shape.len();
        let from_front = |axis: isize| axis.rem_euclid(rank as isize) as usize;
        let groups = options.groups.map(|groups| (from_front(options.channel_axis.unwrap_or(1)), groups));
        let is_reduced = |axis| match groups {
            Some(_) => axis > 0,
            None => options.axes.iter().any(|&named| from_front(named) == axis),
        };
        Ok(Self { shape: shape.to_vec(), reduced: (0..rank).map(is_reduced).collect(), groups })
    }

    /// The usual shape of `role`.
    pub fn shape_of(&self, role: Role) -> Vec<usize> {
        match (role, self.groups) {
            (Role::Scale | Role::Bias, Some((channel_axis, _))) => vec![self.shape[channel_axis]],
            (Role::Scale | Role::Bias, None) => self.sizes_where(true),
            _ if role.is_elementwise() => self.shape.clone(),
            (Role::OutScale, _) => vec![1],
            (Role::Moments | Role::GivenMoments, _) => [self.shape_of(Role::Mean), vec![3]].concat(),
            (_, Some((_, groups))) => vec![self.shape[0], groups],
            (_, None) => self.sizes_where(false),
        }
    }

    /// x's sizes on the reduced axes, or on the others, and 1 elsewhere.
    fn sizes_where(&self, reduced: bool) -> Vec<usize> {
        self.shape.iter().zip(&self.reduced).map(|(&size, &is)| if is == reduced { size } else { 1 }).collect()
    }
}
