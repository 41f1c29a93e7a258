//! The constants of each GPU. `mvn-tune fit` prints such a table from the times in `bench/tune/timings`.

#![allow(clippy::approx_constant, reason = "a fitted value may come close to any other")]

use super::Machine;
use crate::Gpu;
use crate::gpu::Ratings;

/// How much longer a launch takes on a GPU where it cannot overlap the one before.
const WAITING_LAUNCH: f64 = 4.0;

const H100: Machine = Machine {
    call: 8.99e-1,
    launch: 3.27e-1,
    totals: 1.80e0,
    further_row: 1.84e-3,
    bandwidth: 3.10e6,
    l2_bytes: 7.01e6,
    memory_stretch: 3.74e0,
    shared_line: 2.41e1,
    parted_line: 5.88e1,
    partial_read: 3.69e0,
    partial_write: 6.21e1,
    subtotal_byte: 2.01e0,
    exposed_at_first: 6.16e-1,
    exposed: 4.77e-1,
    exposed_looking_ahead: 2.58e-1,
    exposed_in_step: 6.04e-1,
    exposed_alone: 8.46e-2,
    exposed_by_warp: 4.63e-3,
    exposed_by_vector: 8.54e-3,
    exposed_by_teams: 5.72e-2,
    exposed_in_trips: 2.50e-2,
    cache_bandwidth: 9.85e4,
    stretch: 1.86e1,
    block_start: 1.58e-1,
    chunk: 1.73e-1,
    late_input: 3.27e-1,
    staging: 5.43e-1,
    warp_at_barrier: 1.48e-2,
    cluster_meeting: 2.37e-1,
    grid_meeting: 7.68e-1,
    issue_rate: 4.31e3,
    instruction: 3.30e-4,
    fetch: 1.80e-3,
    overlap: 1.23e-1,
    backward_vector: 6.38e-2,
    trip: 3.54e1,
    operation: 3.12e-1,
    costly_operation: 1.35e0,
    deviation: 2.75e0,
    gather: 1.21e1,
    mask: 7.05e0,
    shift: 1.25e1,
    transposed_run: 1.06e1,
    stashing: 1.31e1,
    looking_ahead: 2.39e0,
    strip_value: 8.15e1,
    strip_sum: 1.29e1,
    partial: 4.39e1,
    subtotal: 7.73e0,
};

const H200: Machine = Machine {
    call: 7.29e-1,
    launch: 3.45e-1,
    totals: 1.06e0,
    further_row: 1.86e-3,
    bandwidth: 4.63e6,
    l2_bytes: 1.03e6,
    memory_stretch: 1.13e1,
    shared_line: 4.39e1,
    parted_line: 4.10e1,
    partial_read: 2.21e1,
    partial_write: 9.54e1,
    subtotal_byte: 4.23e0,
    exposed_at_first: 6.27e-1,
    exposed: 4.39e-1,
    exposed_looking_ahead: 2.58e-1,
    exposed_in_step: 7.04e-1,
    exposed_alone: 3.48e-2,
    exposed_by_warp: 1.15e-2,
    exposed_by_vector: 1.22e-2,
    exposed_by_teams: 1.11e-1,
    exposed_in_trips: 3.12e-2,
    cache_bandwidth: 1.27e5,
    stretch: 1.46e1,
    block_start: 1.46e-1,
    chunk: 7.74e-2,
    late_input: 4.09e-1,
    staging: 7.06e-1,
    warp_at_barrier: 1.45e-2,
    cluster_meeting: 2.54e-1,
    grid_meeting: 5.32e-1,
    issue_rate: 5.69e3,
    instruction: 8.57e-4,
    fetch: 8.50e-4,
    overlap: 4.17e-1,
    backward_vector: 2.06e-1,
    trip: 5.85e1,
    operation: 2.92e-1,
    costly_operation: 2.96e0,
    deviation: 4.37e0,
    gather: 4.23e0,
    mask: 5.87e0,
    shift: 1.25e1,
    transposed_run: 2.09e1,
    stashing: 1.97e1,
    looking_ahead: 1.22e0,
    strip_value: 1.19e2,
    strip_sum: 1.33e1,
    partial: 3.31e1,
    subtotal: 1.17e1,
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
