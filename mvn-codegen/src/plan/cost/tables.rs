//! The constants of each GPU. `mvn-tune fit` prints such a table from the times in `bench/tune/timings`.

#![allow(clippy::approx_constant, reason = "a fitted value may come close to any other")]

use super::Machine;
use crate::Gpu;
use crate::gpu::Ratings;

/// How much longer a launch takes on a GPU where it cannot overlap the one before.
const WAITING_LAUNCH: f64 = 4.0;

const H100: Machine = Machine {
    call: 6.57e-1,
    launch: 3.94e-1,
    totals: 1.81e0,
    further_row: 2.83e-3,
    bandwidth: 3.04e6,
    l2_bytes: 1.02e7,
    shared_line: 2.44e1,
    parted_line: 2.22e1,
    partial_write: 8.16e1,
    subtotal_byte: 2.45e0,
    exposed_at_first: 6.39e-1,
    exposed: 5.08e-1,
    exposed_looking_ahead: 2.98e-1,
    exposed_in_step: 6.36e-1,
    exposed_alone: 1.20e-1,
    exposed_by_warp: 4.02e-3,
    exposed_by_vector: 8.96e-3,
    exposed_by_teams: 8.42e-2,
    exposed_in_trips: 4.55e-2,
    cache_bandwidth: 1.54e5,
    stretch: 5.11e1,
    block_start: 1.62e-1,
    chunk: 1.77e-1,
    late_input: 3.50e-1,
    staging: 7.42e-1,
    warp_at_barrier: 1.76e-2,
    cluster_meeting: 2.21e-1,
    grid_barrier: 1.68e0,
    issue_rate: 5.48e3,
    instruction: 3.13e-4,
    fetch: 1.66e-3,
    backward_vector: 6.54e-2,
    trip: 3.08e1,
    operation: 2.11e-1,
    costly_operation: 9.22e-1,
    deviation: 3.34e0,
    gather: 7.49e0,
    mask: 1.77e1,
    shift: 2.03e1,
    transposed_run: 2.30e1,
    stashing: 4.71e0,
    looking_ahead: 4.00e0,
    strip_value: 1.83e2,
    partial: 3.54e1,
    subtotal: 1.33e1,
};

const H200: Machine = Machine {
    call: 5.34e-1,
    launch: 4.35e-1,
    totals: 1.14e0,
    further_row: 2.37e-3,
    bandwidth: 4.47e6,
    l2_bytes: 5.75e6,
    shared_line: 3.29e1,
    parted_line: 3.40e1,
    partial_write: 9.59e1,
    subtotal_byte: 3.60e0,
    exposed_at_first: 5.92e-1,
    exposed: 5.02e-1,
    exposed_looking_ahead: 3.57e-1,
    exposed_in_step: 7.79e-1,
    exposed_alone: 1.13e-1,
    exposed_by_warp: 9.28e-3,
    exposed_by_vector: 1.15e-2,
    exposed_by_teams: 1.05e-1,
    exposed_in_trips: 4.33e-2,
    cache_bandwidth: 1.35e5,
    stretch: 4.91e1,
    block_start: 1.51e-1,
    chunk: 7.75e-2,
    late_input: 3.44e-1,
    staging: 6.67e-1,
    warp_at_barrier: 1.38e-2,
    cluster_meeting: 2.66e-1,
    grid_barrier: 1.14e0,
    issue_rate: 5.79e3,
    instruction: 7.42e-4,
    fetch: 1.37e-3,
    backward_vector: 1.67e-1,
    trip: 5.27e1,
    operation: 2.93e-1,
    costly_operation: 9.21e-1,
    deviation: 3.96e0,
    gather: 7.59e0,
    mask: 1.14e1,
    shift: 1.43e1,
    transposed_run: 2.19e1,
    stashing: 1.14e1,
    looking_ahead: 1.77e0,
    strip_value: 1.81e2,
    partial: 2.98e1,
    subtotal: 1.49e1,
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
