//! Which elements are normalized together.

use std::sync::Arc;

use mvn_runtime::Norm;

/// The sets of a [`Norm`], in a form that is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sets {
    Rows,
    Axes(Arc<[isize]>),
    /// With no count, each channel is a group.
    Groups {
        count: Option<usize>,
        channel_axis: isize,
    },
}

impl Sets {
    pub fn norm(&self) -> Norm {
        match *self {
            Self::Rows => Norm::layer(),
            Self::Axes(ref axes) => Norm::axes(axes),
            Self::Groups { count, channel_axis } => {
                count.map_or_else(Norm::instance, Norm::group).channel_axis(channel_axis)
            }
        }
    }

    /// How many of the first axes of a shape with this `rank` only step from set to set.
    pub fn leading_axes(&self, rank: usize) -> usize {
        let from_front = |&axis: &isize| usize::try_from(axis).unwrap_or_else(|_| rank.saturating_add_signed(axis));
        let first_reduced = match self {
            Self::Rows => rank,
            Self::Axes(axes) => axes.iter().map(from_front).min().unwrap_or(0),
            Self::Groups { .. } => 1,
        };
        first_reduced.min(rank.saturating_sub(1))
    }

    /// Whether a tensor with one axis lies along the channels, and not along the last axis.
    pub fn has_channels(&self) -> bool {
        matches!(self, Self::Groups { .. })
    }
}
