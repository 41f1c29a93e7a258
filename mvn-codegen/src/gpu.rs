//! What the planner knows of a GPU.

use crate::SpecError;

/// The largest cluster that every GPU with clusters takes. Larger ones are also harder to place.
pub(crate) const PORTABLE_CLUSTER: u64 = 8;

/// A GPU as plain data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Gpu {
    /// The compute capability, times ten.
    pub sm: u32,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// The most shared memory that a block can have.
    pub shared_bytes: u32,
}

/// A common GPU of each architecture that PTX is written for, oldest first.
const TYPICAL: [Gpu; 7] = [
    Gpu::new(75, 40, 64 << 10),
    Gpu::new(80, 108, 163 << 10),
    Gpu::new(86, 84, 99 << 10),
    Gpu::new(89, 128, 99 << 10),
    Gpu::H100,
    Gpu::new(100, 148, 227 << 10),
    Gpu::new(120, 170, 99 << 10),
];

impl Gpu {
    /// The GPU that the planner is tuned on.
    pub const H100: Self = Self::new(90, 132, 227 << 10);

    /// Any GPU.
    pub const fn new(sm: u32, multiprocessors: u32, shared_bytes: u32) -> Self {
        Self { sm, multiprocessors, shared_bytes }
    }

    /// A common GPU of the newest known architecture up to `sm`: a T4 for 75, an A100 for 80, an H100 for 90.
    pub fn typical(sm: u32) -> Result<Self, SpecError> {
        TYPICAL.into_iter().rfind(|gpu| gpu.sm <= sm).ok_or(SpecError::OldGpu { feature: "mvn", needs: 75, sm })
    }

    /// With numbers that the planner's arithmetic has room for. No real GPU comes near the limits.
    pub(crate) fn plausible(&self) -> Self {
        Self::new(self.sm, self.multiprocessors.clamp(1, 1 << 16), self.shared_bytes.min(1 << 24))
    }

    /// Whether it is a whole data-centre GPU with clusters, as the one that the planner is tuned on.
    pub(crate) fn is_data_centre(&self) -> bool {
        (90..110).contains(&self.sm) && self.multiprocessors >= 114
    }

    /// The most blocks in a cluster.
    pub(crate) fn max_cluster(&self) -> u64 {
        match self.sm {
            _ if self.is_data_centre() => 2 * PORTABLE_CLUSTER,
            90.. if self.multiprocessors >= 32 => PORTABLE_CLUSTER,
            _ => 1,
        }
    }
}
