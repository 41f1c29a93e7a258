//! The constants of each GPU. `mvn-tune fit` prints such a table from the times in `bench/tune/timings`.

#![allow(clippy::approx_constant, reason = "a fitted value may come close to any other")]

use super::Machine;
use crate::Gpu;
use crate::gpu::Ratings;

/// How much longer a launch takes on a GPU where it cannot overlap the one before.
const WAITING_LAUNCH: f64 = 4.0;

const H100: Machine = Machine {
    call: 5.31e-1,
    launch: 4.90e-1,
    totals: 1.23e0,
    further_row: 2.04e-3,
    bandwidth: 3.07e6,
    l2_bytes: 1.38e7,
    shared_line: 2.07e1,
    parted_line: 3.08e1,
    partial_write: 7.93e1,
    subtotal_byte: 2.15e0,
    exposed_at_first: 6.42e-1,
    exposed: 5.82e-1,
    exposed_looking_ahead: 3.58e-1,
    exposed_in_step: 6.53e-1,
    exposed_alone: 1.52e-1,
    exposed_by_warp: 5.36e-3,
    exposed_in_trips: 4.35e-2,
    cache_bandwidth: 1.47e5,
    stretch: 6.55e1,
    block_start: 1.56e-1,
    chunk: 1.11e-1,
    late_input: 3.37e-1,
    staging: 7.74e-1,
    warp_at_barrier: 1.61e-2,
    cluster_meeting: 2.47e-1,
    grid_barrier: 1.61e0,
    issue_rate: 5.73e3,
    instruction: 4.36e-4,
    fetch: 1.41e-3,
    backward_vector: 1.20e-1,
    trip: 1.81e1,
    operation: 2.84e-1,
    costly_operation: 1.05e0,
    deviation: 3.44e0,
    gather: 6.93e0,
    mask: 2.30e1,
    shift: 2.31e1,
    transposed_run: 2.13e1,
    stashing: 7.75e0,
    looking_ahead: 3.83e0,
    strip_value: 1.59e2,
    partial: 3.96e1,
    subtotal: 1.44e1,
};

const H200: Machine = Machine {
    call: 4.74e-1,
    launch: 4.33e-1,
    totals: 1.12e0,
    further_row: 1.43e-3,
    bandwidth: 3.83e6,
    l2_bytes: 6.39e6,
    shared_line: 4.99e1,
    parted_line: 4.00e1,
    partial_write: 1.18e2,
    subtotal_byte: 3.63e0,
    exposed_at_first: 5.95e-1,
    exposed: 5.07e-1,
    exposed_looking_ahead: 3.18e-1,
    exposed_in_step: 5.50e-1,
    exposed_alone: 1.82e-1,
    exposed_by_warp: 5.87e-3,
    exposed_in_trips: 9.38e-2,
    cache_bandwidth: 1.51e5,
    stretch: 5.84e1,
    block_start: 1.51e-1,
    chunk: 8.33e-2,
    late_input: 3.46e-1,
    staging: 9.44e-1,
    warp_at_barrier: 1.90e-2,
    cluster_meeting: 3.05e-1,
    grid_barrier: 1.08e0,
    issue_rate: 5.73e3,
    instruction: 8.51e-4,
    fetch: 1.28e-3,
    backward_vector: 1.63e-1,
    trip: 3.28e1,
    operation: 3.35e-1,
    costly_operation: 9.33e-1,
    deviation: 3.96e0,
    gather: 6.93e0,
    mask: 1.02e1,
    shift: 2.08e1,
    transposed_run: 2.13e1,
    stashing: 1.00e1,
    looking_ahead: 9.72e0,
    strip_value: 1.67e2,
    partial: 3.60e1,
    subtotal: 1.11e1,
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
