//! Times launches by replaying a graph of them, so that the host's costs play no part.

use std::sync::Arc;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, DriverError};

use super::driver::driver;

/// Some calls, captured.
pub struct Replay {
    stream: Arc<CudaStream>,
    graph: CudaGraph,
    calls: usize,
}

impl Replay {
    /// Captures the work that `queue` puts on `stream` for each number below `calls`.
    pub fn capture<E: From<DriverError>>(
        stream: &Arc<CudaStream>,
        calls: usize,
        mut queue: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<Self, E> {
        // The driver may load code on first use, which is best done outside a capture.
        queue(0)?;
        stream.synchronize()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let queued = (0..calls).try_for_each(queue);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph?.ok_or(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED))?;
        Ok(Self { stream: stream.clone(), graph, calls })
    }

    /// The microseconds of a call, as the median of this many `replays`.
    pub fn microseconds(&self, replays: usize) -> Result<f64, DriverError> {
        let replay = |_| {
            self.graph.launch()?;
            self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
        };
        // The first one is not timed. It keeps the GPU busy while the others are queued.
        let ends = (0..=replays).map(replay).collect::<Result<Vec<_>, _>>()?;
        self.stream.synchronize()?;
        let mut times = ends.windows(2).map(|ends| milliseconds(&ends[0], &ends[1])).collect::<Result<Vec<_>, _>>()?;
        Ok(f64::from(*times.select_nth_unstable_by(replays / 2, f32::total_cmp).1) * 1e3 / self.calls as f64)
    }
}

fn milliseconds(start: &CudaEvent, end: &CudaEvent) -> Result<f32, DriverError> {
    let elapsed_time = driver().ok().and_then(|driver| driver.elapsed_time);
    let elapsed_time = elapsed_time.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
    let mut milliseconds = 0.0;
    // SAFETY: both events are alive.
    unsafe { elapsed_time(&mut milliseconds, start.cu_event(), end.cu_event()) }.result()?;
    Ok(milliseconds)
}
