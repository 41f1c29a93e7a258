//! The constants of the estimate. `mvn-tune fit` prints a table like the one here from recorded times.

macro_rules! machine {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// What things take on one model of GPU. Times are in microseconds.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct Machine {
            $($(#[$doc])+ pub(super) $name: f64,)+
        }

        impl Machine {
            /// Each constant with its name, for a fit.
            pub fn constants(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($name), &mut self.$name)),+]
            }
        }
    };
}

machine! {
    /// A call's first launch, with its first trip to memory.
    first_launch,
    /// Each further launch, which overlaps the one before.
    later_launch,
    /// The bytes that memory moves in a microsecond.
    bandwidth,
    /// After this many other bytes have been read, half of a tensor is still in L2.
    l2_bytes,
    /// What a stretch of adjacent bytes costs beyond its length, in cache lines.
    short_stretch,
    /// What a sector costs that two blocks share, in sectors.
    ragged_sector,
    /// What a byte of subtotals costs, in bytes: it is written in pieces, and read again.
    subtotal_byte,
    /// The bytes that one multiprocessor moves in a microsecond.
    multiprocessor_bandwidth,
    /// The instructions of a warp that a multiprocessor issues in a microsecond.
    issue_rate,
    /// What each instruction adds to its own thread's time.
    instruction,
    /// The least time from one block's start to the next one's on a multiprocessor.
    block_start,
    /// The wait for a chunk.
    chunk,
    /// The wait for an input after a reduction.
    late_input,
    /// A barrier of a block.
    barrier,
    /// An exchange of sums within a cluster.
    cluster_meeting,
    /// A barrier of the whole grid.
    grid_barrier,
    /// The part of memory's time that is exposed in the first wave.
    exposed_at_first,
    /// That in a later wave.
    exposed,
    /// The same if blocks ask L2 for the sets of later blocks.
    exposed_looking_ahead,
    /// What a block adds to those two if it has its multiprocessor to itself. Two blocks add half as much, and so on.
    exposed_alone,
}

/// What the driver reports of an H100.
const H100_PEAK_BANDWIDTH: f64 = 3.352e6;
const H100_L2_BYTES: f64 = (50 << 20) as f64;
const H100_MEGAHERTZ: f64 = 1980.0;

impl Machine {
    /// Fitted to `bench/tune/timings/h100.jsonl.gz`.
    pub const H100: Self = Self {
        first_launch: 1.43e0,
        later_launch: 5.35e-1,
        bandwidth: 3.13e6,
        l2_bytes: 7.21e7,
        short_stretch: 1.22e-1,
        ragged_sector: 1.08e0,
        subtotal_byte: 6.00e0,
        multiprocessor_bandwidth: 8.65e4,
        issue_rate: 5.80e3,
        instruction: 5.22e-4,
        block_start: 1.51e-1,
        chunk: 1.33e-1,
        late_input: 1.88e-1,
        barrier: 3.89e-2,
        cluster_meeting: 4.10e-1,
        grid_barrier: 1.35e0,
        exposed_at_first: 7.80e-1,
        exposed: 4.80e-1,
        exposed_looking_ahead: 2.95e-1,
        exposed_alone: 2.91e-1,
    };

    /// For a GPU that has no table: an H100's, scaled by the peak bytes that memory moves in a microsecond, the size of
    /// L2 and the clock. A figure of 0, which some drivers report, scales nothing.
    pub fn scaled(peak_bandwidth: f64, l2_bytes: f64, megahertz: f64) -> Self {
        let ratio = |own: f64, h100: f64| if own > 0.0 { own / h100 } else { 1.0 };
        let (known, speed) = (Self::H100, ratio(megahertz, H100_MEGAHERTZ));
        Self {
            bandwidth: known.bandwidth * ratio(peak_bandwidth, H100_PEAK_BANDWIDTH),
            l2_bytes: known.l2_bytes * ratio(l2_bytes, H100_L2_BYTES),
            multiprocessor_bandwidth: known.multiprocessor_bandwidth * speed,
            issue_rate: known.issue_rate * speed,
            instruction: known.instruction / speed,
            block_start: known.block_start / speed,
            barrier: known.barrier / speed,
            cluster_meeting: known.cluster_meeting / speed,
            ..known
        }
    }
}
