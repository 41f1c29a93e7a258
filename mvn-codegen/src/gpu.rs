//! What the planner knows of a GPU.

use crate::SpecError;

/// The largest cluster that every GPU with clusters takes. Larger ones are also harder to place.
pub(crate) const PORTABLE_CLUSTER: u64 = 8;

/// The largest cluster that any GPU takes.
const LARGEST_CLUSTER: u64 = 2 * PORTABLE_CLUSTER;

/// What the driver keeps of each block's shared memory.
pub(crate) const RESERVED_SHARED_BYTES: u64 = 1 << 10;

/// A GPU as plain data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Gpu {
    /// The compute capability, times ten.
    pub sm: u32,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// The most shared memory that a block can have.
    pub shared_bytes: u32,
    /// The most blocks in a cluster that the driver and the caller allow.
    cluster_limit: u64,
    /// Whether they allow a cooperative launch.
    allows_cooperation: bool,
    /// Unless they are those of its architecture's typical GPU.
    ratings: Option<Ratings>,
}

/// How fast a GPU is, as far as its driver tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Ratings {
    /// The peak bandwidth of its memory.
    pub gigabytes_per_second: u32,
    pub l2_megabytes: u32,
    pub megahertz: u32,
}

/// A common GPU of each architecture that PTX is written for, oldest first.
const TYPICAL: [(Gpu, Ratings); 7] = [
    (Gpu::new(75, 40, 64 << 10), Ratings::new(320, 4, 1590)),
    (Gpu::new(80, 108, 163 << 10), Ratings::new(2039, 40, 1410)),
    (Gpu::new(86, 84, 99 << 10), Ratings::new(696, 6, 1740)),
    (Gpu::new(89, 128, 99 << 10), Ratings::new(1008, 72, 2520)),
    (Gpu::H100, Ratings::H100),
    (Gpu::new(100, 148, 227 << 10), Ratings::new(7672, 126, 1965)),
    (Gpu::new(120, 170, 99 << 10), Ratings::new(1792, 96, 2407)),
];

impl Ratings {
    pub const H100: Self = Self::new(3352, 50, 1980);
    pub const H200: Self = Self::new(4814, 60, 1980);

    pub const fn new(gigabytes_per_second: u32, l2_megabytes: u32, megahertz: u32) -> Self {
        Self { gigabytes_per_second, l2_megabytes, megahertz }
    }
}

impl Gpu {
    /// The GPU that the planner is tuned on.
    pub const H100: Self = Self::new(90, 132, 227 << 10);

    /// Any GPU.
    pub const fn new(sm: u32, multiprocessors: u32, shared_bytes: u32) -> Self {
        Self {
            sm,
            multiprocessors,
            shared_bytes,
            cluster_limit: LARGEST_CLUSTER,
            allows_cooperation: true,
            ratings: None,
        }
    }

    /// With what its driver reports of its memory's peak bandwidth, its L2 and its clock. Some drivers report 0.
    #[doc(hidden)]
    pub fn rated(self, gigabytes_per_second: u32, l2_megabytes: u32, megahertz: u32) -> Self {
        let (ratings, unrated) =
            (Ratings::new(gigabytes_per_second, l2_megabytes, megahertz), Self { ratings: None, ..self });
        // Those that change no plan are left out, so that the GPU still equals its model.
        let matter = gigabytes_per_second > 0 && l2_megabytes > 0 && megahertz > 0 && ratings != unrated.ratings();
        Self { ratings: matter.then_some(ratings), ..self }
    }

    /// With no more than the driver says can run: clusters of this many blocks, and cooperative launches or not.
    #[doc(hidden)]
    pub fn limited(self, cluster: u32, cooperative: bool) -> Self {
        // Few limits make few different plans.
        let cluster = 1 << cluster.max(1).ilog2();
        // A limit that changes no plan is left out, so that the GPU still equals its model.
        let cluster_limit = if cluster < self.max_cluster() { cluster } else { self.cluster_limit };
        Self {
            cluster_limit,
            allows_cooperation: self.allows_cooperation && (cooperative || !self.cooperates()),
            ..self
        }
    }

    /// With only what a part of a GPU can be expected to run, while other work has the rest.
    #[doc(hidden)]
    pub fn portable(self) -> Self {
        self.limited(PORTABLE_CLUSTER as u32, false)
    }

    /// A common GPU of the newest known architecture up to `sm`: a T4 for 75, an A100 for 80, an H100 for 90.
    pub fn typical(sm: u32) -> Result<Self, SpecError> {
        let typical = TYPICAL.into_iter().rfind(|(gpu, _)| gpu.sm <= sm);
        typical.map(|(gpu, _)| gpu).ok_or(SpecError::OldGpu { feature: "mvn", needs: 75, sm })
    }

    /// The typical GPU that PTX is written for, and its ratings.
    fn model(&self) -> (Self, Ratings) {
        TYPICAL.into_iter().rfind(|(gpu, _)| gpu.sm <= self.sm).unwrap_or(TYPICAL[0])
    }

    /// The `sm` of the PTX that it gets.
    pub(crate) fn architecture(&self) -> u32 {
        self.model().0.sm
    }

    pub(crate) fn ratings(&self) -> Ratings {
        self.ratings.unwrap_or_else(|| self.model().1)
    }

    /// The blocks with this many `warps` that a multiprocessor has slots for.
    pub(crate) fn most_resident_blocks(&self, warps: u64) -> u64 {
        let (most_warps, most_blocks) = match self.architecture() {
            75 => (32, 16),
            86 => (48, 16),
            89 | 120 => (48, 24),
            _ => (64, 32),
        };
        (most_warps / warps).min(most_blocks)
    }

    /// With numbers that the planner's arithmetic has room for. No real GPU comes near the limits.
    pub(crate) fn plausible(&self) -> Self {
        let multiprocessors = self.multiprocessors.clamp(1, 1 << 16);
        Self { multiprocessors, shared_bytes: self.shared_bytes.min(1 << 24), ..*self }
    }

    /// Whether it is a whole data-centre GPU with clusters, as the one that the planner is tuned on.
    fn is_data_centre(&self) -> bool {
        (90..110).contains(&self.sm) && self.multiprocessors >= 114
    }

    /// Whether clusters of the portable size are sure to fit. CUDA promises that of a whole GPU that is not too small,
    /// and only a context that has its whole GPU may cooperate.
    #[doc(hidden)]
    pub fn fits_portable_clusters(&self) -> bool {
        self.cooperates()
    }

    /// Whether a cooperative launch can run, and is known to pay.
    pub(crate) fn cooperates(&self) -> bool {
        self.allows_cooperation && self.is_data_centre()
    }

    /// The most blocks in a cluster that can run, and is known to pay.
    pub(crate) fn max_cluster(&self) -> u64 {
        self.cluster_limit.min(match self.sm {
            _ if self.is_data_centre() => LARGEST_CLUSTER,
            90.. if self.multiprocessors >= 32 => PORTABLE_CLUSTER,
            _ => 1,
        })
    }
}
