//! Prepares an operation by timing a few kernels for it.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use mvn_codegen::{Call, Operand, Problem, Sizes, Strategy, Trial};

use super::context::current_green;
use super::{Prepared, Replay, cache, describe};
use crate::sealed::Sealed;
use crate::{Device, Error, Layout, Norm};

/// The candidates that are timed beside the planner's choice.
const CANDIDATES: usize = 12;

/// A candidate must be this much quicker than the planner's choice, so that noise seldom changes the result.
const LEAST_GAIN: f64 = 1.02;

/// The calls of a replay touch this many times the size of L2, if the most calls do.
const CACHE_MULTIPLE: u64 = 3;
const MOST_CALLS: u64 = 64;
const REPLAYS: usize = 7;

/// What each buffer is aligned to, as an allocation of its own would be.
const ALIGNMENT: u64 = 256;

/// A GPU on which preparing times a dozen likely kernels beside the planner's own, and keeps the quickest.
///
/// Kernels add a set up in different orders, so two preparations may give results that differ in their last bits. One
/// prepared operation gives the same bits in every launch.
///
/// ```no_run
/// use mvn_runtime::{DType, Layout, Norm, cuda};
///
/// let context = cuda::open(0)?;
/// let layout = Layout::new(DType::F16, &[8, 64, 64, 320]);
/// let norm = Norm::group(32).channel_axis(-1).prepare(&cuda::Tuning::new(&context), &layout)?;
/// # Ok::<(), mvn_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tuning<'a> {
    context: &'a Arc<CudaContext>,
}

impl<'a> Tuning<'a> {
    /// It times on a stream of its own, and does best while nothing else runs on the GPU.
    pub fn new(context: &'a Arc<CudaContext>) -> Self {
        Self { context }
    }

    fn sizes_of(&self, problem: &Problem) -> Result<Sizes, Error> {
        let refuse = |reason| Error::Untunable { reason };
        if problem.spec.batch_invariant {
            return Err(refuse("the quickest kernel depends on the batch, and batch-invariant bits may not"));
        } else if current_green(self.context.cu_device())?.is_some() {
            return Err(refuse("a green context is current"));
        }
        problem.own_sizes().ok_or(refuse("the layout leaves a size open"))
    }

    /// The candidate that beats the planner's own plan by most, if any does.
    fn winner(&self, planned: &Prepared, trial: &Trial, sizes: Sizes) -> Result<Option<Strategy>, Error> {
        let problem = &planned.problem;
        let planned_bytes = planned.workspace_bytes(None, None)? as u64;
        let x_bytes = problem.sets(sizes) * problem.set_len(sizes) * problem.spec.element_bytes();
        // A caller who needed no workspace, or no care about cooperative launches, still needs none.
        let most_bytes = if planned_bytes == 0 { 0 } else { planned_bytes.max(x_bytes / 100 + 1_000_000) };
        let may_cooperate = planned.plan.variants().iter().any(|it| it.schedule.is_cooperative());
        let with_plan = |strategy: Strategy| {
            let plan = trial.plan(&strategy).ok()?;
            let is_allowed = may_cooperate || !strategy.schedule.is_cooperative();
            (is_allowed && plan.workspace_bytes(sizes) <= most_bytes).then_some((strategy, plan))
        };
        let candidates: Vec<_> = trial.candidates(true).into_iter().filter_map(with_plan).take(CANDIDATES).collect();
        if candidates.is_empty() {
            return Ok(None);
        }
        // This compiles them side by side. One that the driver refuses is met again below, and passed over.
        let _ = cache::functions(self.context, &candidates.iter().flat_map(|it| it.1.variants()).collect::<Vec<_>>());

        let bench = Bench::new(self.context, problem, sizes, most_bytes)?;
        let (mut least, mut winner) = (bench.time(planned)? / LEAST_GAIN, None);
        for (strategy, plan) in candidates {
            // SAFETY: the problem is fresh from its constructor, and the strategy was listed for it.
            let prepared = unsafe { Prepared::with_plan(self.context, problem.clone(), plan) };
            if let Some(time) = prepared.and_then(|it| bench.time(&it)).ok().filter(|&time| time < least) {
                (least, winner) = (time, Some(strategy));
            }
        }
        Ok(winner)
    }
}

impl Sealed for Tuning<'_> {}

impl Device for Tuning<'_> {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        let problem = norm.problem(layout)?;
        let (sizes, planned) = (self.sizes_of(&problem)?, self.context.prepare(norm, layout)?);
        let Some(trial) = Trial::new(&problem, &describe(self.context)?, false) else { return Ok(planned) };
        let Some(winner) = self.winner(&planned, &trial, sizes)? else { return Ok(planned) };
        let plan = trial.preferring(planned.plan.clone(), &winner);
        // SAFETY: both are fresh from their constructors, and the winner was listed for the problem.
        unsafe { Prepared::with_plan(self.context, problem, plan) }
    }
}

/// Tensors of zeros for the calls of a replay.
struct Bench {
    stream: Arc<CudaStream>,
    calls: Vec<Call>,
    _memory: CudaSlice<u8>,
}

impl Bench {
    fn new(context: &Arc<CudaContext>, problem: &Problem, sizes: Sizes, workspace_bytes: u64) -> Result<Self, Error> {
        // Capturing a default stream would make other threads' work on the null stream fail.
        let (stream, spec) = (context.new_stream()?, &problem.spec);
        let bytes =
            |tensor| (problem.span(tensor, sizes) * spec.dtype(tensor).bytes() as u64).next_multiple_of(ALIGNMENT);
        let (each, cache) =
            (spec.tensors().map(bytes).sum::<u64>(), context.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?);
        let count = (CACHE_MULTIPLE * cache as u64).div_ceil(each).clamp(1, MOST_CALLS);
        let memory = stream.alloc_zeros((count * each + workspace_bytes) as usize)?;

        let start = memory.device_ptr(&stream).0;
        let call = |number: u64| {
            let mut call = Call { addresses: Default::default(), sizes, epsilon: 1.0, alpha: 1.0 };
            spec.tensors().fold(start + number * each, |address, tensor| {
                call.addresses[tensor] = address;
                address + bytes(tensor)
            });
            spec.scalars().for_each(|scalar| call.addresses[scalar] = 1f32.to_bits().into());
            call.addresses[Operand::WORKSPACE] = start + count * each;
            call
        };
        Ok(Self { calls: (0..count).map(call).collect(), stream, _memory: memory })
    }

    fn time(&self, prepared: &Prepared) -> Result<f64, Error> {
        // SAFETY: each tensor has its whole span in the bench's own memory, and the workspace suffices for every plan.
        let queue = |call: usize| unsafe { prepared.dispatch(self.stream.cu_stream(), &self.calls[call]) };
        Ok(Replay::capture(&self.stream, self.calls.len(), queue)?.microseconds(REPLAYS)?)
    }
}
