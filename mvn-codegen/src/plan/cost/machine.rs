//! The constants of the estimate.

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
    /// A call's first trip to memory.
    call,
    /// Each launch, which overlaps the one before.
    launch,
    /// The launch that adds subtotals up.
    totals,
    /// What each row adds to that, if they are very many.
    further_row,

    /// The bytes that memory moves in a microsecond.
    bandwidth,
    /// After this many other bytes have been read, half of a tensor is still in L2.
    l2_bytes,
    /// What a stretch of adjacent bytes costs memory beyond its length, in bytes.
    memory_stretch,
    /// What a cache line costs that two blocks reach at different times, in bytes.
    shared_line,
    /// What it costs if they are in different waves of a cooperative launch.
    parted_line,
    /// What it costs to read a part of a sector, in bytes.
    partial_read,
    /// What it costs to write one.
    partial_write,
    /// What a byte of subtotals costs, in bytes: it is written in pieces, and read again.
    subtotal_byte,
    /// The part of memory's time that is exposed in the first wave.
    exposed_at_first,
    /// That in a later wave.
    exposed,
    /// The same if blocks ask L2 for the sets of later blocks.
    exposed_looking_ahead,
    /// The same in a cooperative launch, whose blocks keep in step.
    exposed_in_step,
    /// What a block adds to those four if it has its multiprocessor to itself. Two blocks add half as much, and so on.
    exposed_alone,
    /// What each warp of a block adds to them, since they all wait for each other.
    exposed_by_warp,
    /// What each full vector of a thread adds, since none is used before all have come.
    exposed_by_vector,
    /// What it adds that a block has several rows, and stays until the slowest is done.
    exposed_by_teams,
    /// What it adds that the blocks of a cluster shift several tensors. A block of many trips hides most of that.
    exposed_by_shifts,
    /// What a block adds to them that takes trips, and does not ask L2 for its next chunk.
    exposed_in_trips,

    /// The bytes that pass between L2 and one multiprocessor in a microsecond.
    cache_bandwidth,
    /// What a stretch of adjacent bytes costs there beyond its length, in bytes.
    stretch,

    /// The least time from one block's start to the next one's on a multiprocessor.
    block_start,
    /// The wait for a chunk.
    chunk,
    /// The wait for an input after a reduction.
    late_input,
    /// The waits for sets that pass through shared memory.
    staging,
    /// What each warp adds to a barrier of its block.
    warp_at_barrier,
    /// An exchange of sums within a cluster.
    cluster_meeting,
    /// One among the blocks of a cooperative launch.
    grid_meeting,

    /// The instructions of a warp that a multiprocessor issues in a microsecond.
    issue_rate,
    /// What each instruction adds to its own thread's time.
    instruction,
    /// What each instruction of a kernel's code adds to its launch, which must fetch it.
    fetch,
    /// By how much a block of many trips or turns overlaps its work with its own reads.
    overlap,
    /// The part by which each vector of a backward thread slows its work, as its registers get scarce.
    backward_vector,

    /// The instructions for a trip. The constants below count instructions too.
    trip,
    /// For one of the formula's operations on an element.
    operation,
    /// For one that is not cheap, such as an exponential.
    costly_operation,
    /// For an element's deviation from the pivot.
    deviation,
    /// For an element that is reached on its own, and not with its vector.
    gather,
    /// For the bounds of a vector, if the length of a set is open.
    mask,
    /// For a vector that must be shifted, or that straddles two values.
    shift,
    /// For a run of a transposed tensor.
    transposed_run,
    /// For a vector that goes through the stash.
    stashing,
    /// For a vector that is asked for on behalf of a later block.
    looking_ahead,
    /// For a value that is reduced over a strip.
    strip_value,
    /// For each of a thread's sums that goes through shared memory for that.
    strip_sum,
    /// For a partial that is merged.
    partial,
    /// For a subtotal that is written.
    subtotal,
}
