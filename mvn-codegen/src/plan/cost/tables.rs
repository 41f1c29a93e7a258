//! The constants of each GPU. `mvn-tune fit` prints such a table from the times in `bench/tune/timings`.

#![allow(clippy::approx_constant, reason = "a fitted value may come close to any other")]

use super::Machine;
use crate::Gpu;
use crate::gpu::Ratings;

/// How much longer a launch takes on a GPU where it cannot overlap the one before.
const WAITING_LAUNCH: f64 = 4.0;

const H100: Machine = Machine {
    call: 5.12e-1,
    launch: 5.34e-1,
    totals: 1.93e0,
    further_row: 3.59e-3,
    bandwidth: 3.03e6,
    l2_bytes: 1.12e7,
    memory_stretch: 4.86e0,
    shared_line: 2.01e1,
    parted_line: 2.90e1,
    partial_read: 2.00e1,
    partial_write: 7.54e1,
    subtotal_byte: 2.55e0,
    exposed_at_first: 5.20e-1,
    exposed: 3.58e-1,
    exposed_looking_ahead: 8.96e-2,
    exposed_in_step: 7.09e-1,
    exposed_alone: 7.40e-2,
    exposed_by_warp: 1.07e-2,
    exposed_by_vector: 7.25e-3,
    exposed_by_teams: 8.31e-2,
    exposed_in_trips: 2.75e-2,
    cache_bandwidth: 9.58e4,
    stretch: 2.57e1,
    block_start: 1.56e-1,
    chunk: 1.98e-1,
    late_input: 2.98e-1,
    staging: 7.51e-1,
    warp_at_barrier: 1.24e-2,
    cluster_meeting: 2.30e-1,
    grid_meeting: 1.00e0,
    issue_rate: 4.91e3,
    instruction: 4.48e-4,
    fetch: 1.11e-3,
    overlap: 3.17e-1,
    backward_vector: 9.41e-2,
    trip: 5.77e1,
    operation: 2.38e-1,
    costly_operation: 1.13e0,
    deviation: 4.75e0,
    gather: 6.17e0,
    mask: 2.21e1,
    shift: 2.30e1,
    transposed_run: 3.13e1,
    stashing: 7.51e0,
    looking_ahead: 3.07e0,
    strip_value: 4.98e1,
    strip_sum: 1.34e1,
    partial: 4.95e1,
    subtotal: 1.08e1,
};

const H200: Machine = Machine {
    call: 5.02e-1,
    launch: 4.00e-1,
    totals: 1.14e0,
    further_row: 2.04e-3,
    bandwidth: 4.45e6,
    l2_bytes: 2.25e6,
    memory_stretch: 1.02e1,
    shared_line: 4.91e1,
    parted_line: 3.67e1,
    partial_read: 2.00e1,
    partial_write: 8.05e1,
    subtotal_byte: 4.68e0,
    exposed_at_first: 6.75e-1,
    exposed: 4.18e-1,
    exposed_looking_ahead: 2.41e-1,
    exposed_in_step: 7.33e-1,
    exposed_alone: 5.60e-2,
    exposed_by_warp: 1.43e-2,
    exposed_by_vector: 1.11e-2,
    exposed_by_teams: 8.94e-2,
    exposed_in_trips: 3.85e-2,
    cache_bandwidth: 1.41e5,
    stretch: 2.05e1,
    block_start: 1.45e-1,
    chunk: 9.26e-2,
    late_input: 2.80e-1,
    staging: 7.09e-1,
    warp_at_barrier: 1.37e-2,
    cluster_meeting: 2.63e-1,
    grid_meeting: 6.00e-1,
    issue_rate: 5.70e3,
    instruction: 8.68e-4,
    fetch: 1.11e-3,
    overlap: 4.53e-1,
    backward_vector: 1.98e-1,
    trip: 5.89e1,
    operation: 4.26e-1,
    costly_operation: 1.31e0,
    deviation: 4.02e0,
    gather: 7.49e0,
    mask: 8.07e0,
    shift: 1.19e1,
    transposed_run: 2.21e1,
    stashing: 1.76e1,
    looking_ahead: 1.28e0,
    strip_value: 8.11e1,
    strip_sum: 1.46e1,
    partial: 3.22e1,
    subtotal: 1.32e1,
};

impl Machine {
    /// The table of this GPU, or else an H100's, scaled by their ratings.
    pub fn of(gpu: &Gpu) -> Self {
        if gpu.architecture() == 90 && gpu.ratings() == Ratings::H200 {
            return H200;
        }
        let (known, rated, own) = (H100, Ratings::H100, gpu.ratings());
        let ratio = |own: u32, known: u32| f64::from(own) / f64::from(known);
        let speed = ratio(own.megahertz, rated.megahertz);
        Self {
            bandwidth: known.bandwidth * ratio(own.gigabytes_per_second, rated.gigabytes_per_second),
            l2_bytes: known.l2_bytes * ratio(own.l2_megabytes, rated.l2_megabytes),
            launch: known.launch * if gpu.sm < 90 { WAITING_LAUNCH } else { 1.0 },
            cache_bandwidth: known.cache_bandwidth * speed,
            block_start: known.block_start / speed,
            warp_at_barrier: known.warp_at_barrier / speed,
            cluster_meeting: known.cluster_meeting / speed,
            issue_rate: known.issue_rate * speed,
            instruction: known.instruction / speed,
            ..known
        }
    }
}
