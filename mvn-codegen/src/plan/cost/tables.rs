//! The constants of each GPU. `mvn-tune fit` prints such a table from the times in `bench/tune/timings`.

#![allow(clippy::approx_constant, reason = "a fitted value may come close to any other")]

use super::Machine;
use crate::Gpu;
use crate::gpu::Ratings;

/// How much longer a launch takes on a GPU where it cannot overlap the one before.
const WAITING_LAUNCH: f64 = 4.0;

const H100: Machine = Machine {
    call: 8.42e-1,
    launch: 3.52e-1,
    totals: 1.96e0,
    further_row: 1.75e-3,
    bandwidth: 3.11e6,
    l2_bytes: 5.21e6,
    memory_stretch: 4.10e0,
    shared_line: 2.15e1,
    parted_line: 4.52e1,
    partial_read: 2.24e0,
    partial_write: 6.11e1,
    subtotal_byte: 1.98e0,
    exposed_at_first: 5.97e-1,
    exposed: 4.56e-1,
    exposed_looking_ahead: 2.44e-1,
    exposed_in_step: 5.93e-1,
    exposed_alone: 8.28e-2,
    exposed_by_warp: 5.12e-3,
    exposed_by_vector: 9.14e-3,
    exposed_by_teams: 6.25e-2,
    exposed_by_shifts: 2.20e-1,
    exposed_in_trips: 2.24e-2,
    cache_bandwidth: 1.01e5,
    stretch: 1.78e1,
    block_start: 1.56e-1,
    chunk: 1.62e-1,
    late_input: 3.20e-1,
    staging: 5.27e-1,
    warp_at_barrier: 1.55e-2,
    cluster_meeting: 2.45e-1,
    grid_meeting: 7.96e-1,
    issue_rate: 4.28e3,
    instruction: 3.00e-4,
    fetch: 1.94e-3,
    overlap: 1.41e-1,
    backward_vector: 8.04e-2,
    trip: 3.50e1,
    operation: 2.91e-1,
    costly_operation: 1.42e0,
    deviation: 2.90e0,
    gather: 1.77e1,
    mask: 6.23e0,
    shift: 1.24e1,
    transposed_run: 9.99e0,
    stashing: 1.28e1,
    looking_ahead: 1.51e0,
    strip_value: 8.56e1,
    strip_sum: 8.83e0,
    partial: 3.66e1,
    subtotal: 7.97e0,
};

const H200: Machine = Machine {
    call: 7.20e-1,
    launch: 2.93e-1,
    totals: 1.11e0,
    further_row: 1.88e-3,
    bandwidth: 4.54e6,
    l2_bytes: 7.84e5,
    memory_stretch: 1.01e1,
    shared_line: 4.18e1,
    parted_line: 5.01e1,
    partial_read: 2.07e1,
    partial_write: 1.01e2,
    subtotal_byte: 4.19e0,
    exposed_at_first: 6.33e-1,
    exposed: 4.15e-1,
    exposed_looking_ahead: 2.35e-1,
    exposed_in_step: 6.78e-1,
    exposed_alone: 4.47e-2,
    exposed_by_warp: 1.02e-2,
    exposed_by_vector: 9.97e-3,
    exposed_by_teams: 1.16e-1,
    exposed_by_shifts: 2.20e-1,
    exposed_in_trips: 2.78e-2,
    cache_bandwidth: 1.24e5,
    stretch: 1.24e1,
    block_start: 1.45e-1,
    chunk: 9.96e-2,
    late_input: 4.30e-1,
    staging: 6.31e-1,
    warp_at_barrier: 1.83e-2,
    cluster_meeting: 2.75e-1,
    grid_meeting: 5.07e-1,
    issue_rate: 5.63e3,
    instruction: 8.33e-4,
    fetch: 1.04e-3,
    overlap: 4.41e-1,
    backward_vector: 2.08e-1,
    trip: 5.50e1,
    operation: 2.78e-1,
    costly_operation: 3.01e0,
    deviation: 4.26e0,
    gather: 4.07e0,
    mask: 4.69e0,
    shift: 1.34e1,
    transposed_run: 2.10e1,
    stashing: 1.89e1,
    looking_ahead: 1.57e0,
    strip_value: 1.22e2,
    strip_sum: 9.85e0,
    partial: 3.23e1,
    subtotal: 9.22e0,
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
