//! Kernels that are generated at compile time, for GPUs that are not known yet.

use std::borrow::Cow;
use std::panic::resume_unwind;
use std::thread;

use super::Plan;
use crate::ptx::Verified;
use crate::{Entry, Gpu, Problem, SpecError, Variant};

/// The module for one target, planned for [`Gpu::typical`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Embedded {
    /// The oldest GPU that can run it.
    pub sm: u32,
    /// The text.
    pub ptx: Cow<'static, str>,
    /// The shared memory of each kernel, which the text does not state.
    pub shared_bytes: Cow<'static, [u32]>,
}

impl Embedded {
    /// Where instructions change: paired conversions come with sm_80, fp8 with sm_89, clusters with sm_90.
    pub fn default_targets(problem: &Problem) -> Vec<u32> {
        if Plan::without_routes(problem, &Gpu::new(75, 1, 0)).is_ok() { vec![75, 80, 90] } else { vec![89, 90] }
    }

    /// A module for each target whose code differs from the one before, oldest first.
    pub fn for_targets(problem: &Problem, targets: &[u32]) -> Result<Vec<Self>, SpecError> {
        let mut gpus = targets.iter().map(|&sm| Gpu::typical(sm)).collect::<Result<Vec<_>, _>>()?;
        gpus.sort_by_key(|gpu| gpu.sm);
        // Side by side, since a debug build runs the macro unoptimized.
        let generated: Result<Vec<_>, _> = thread::scope(|scope| {
            let threads: Vec<_> = gpus.iter().map(|gpu| scope.spawn(|| Self::generate(problem, gpu))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        });
        let mut modules = generated?;
        modules.dedup_by(|(_, kernels), (_, before)| kernels == before);
        Ok(modules.into_iter().map(|(module, _)| module).collect())
    }

    fn generate(problem: &Problem, gpu: &Gpu) -> Result<(Self, Vec<Verified>), SpecError> {
        let plan = Plan::new(problem, gpu)?;
        let kernels: Vec<_> = plan.variants.iter().map(Variant::generate).collect();
        let shared_bytes = kernels.iter().map(|kernel| kernel.shared_bytes).collect();
        Ok((Self { sm: gpu.sm, ptx: plan.module(problem, &kernels).into(), shared_bytes }, kernels))
    }

    /// The newest of `targets` that `gpu` can run, with the plan that it was generated from.
    pub fn choose<'a>(targets: &'a [Self], problem: &Problem, gpu: &Gpu) -> Option<(&'a Self, Plan)> {
        targets.iter().rev().filter(|target| target.sm <= gpu.sm).find_map(|target| {
            let typical = Gpu::typical(target.sm).ok()?;
            let mut plan = Plan::new(problem, &typical).ok()?;
            plan.resize_cooperative(&typical, gpu);
            let fits = |entry: Entry| {
                let can_cooperate = gpu.cooperates() && gpu.shared_bytes >= typical.shared_bytes;
                entry.shared_bytes <= gpu.shared_bytes
                    && u64::from(entry.cluster) <= gpu.max_cluster()
                    && (can_cooperate || !entry.cooperative)
            };
            let runs = target.entries(&plan).all(fits);
            runs.then_some((target, plan))
        })
    }

    /// The entry of each of the plan's variants.
    pub fn entries(&self, plan: &Plan) -> impl Iterator<Item = Entry> {
        plan.variants.iter().zip(self.shared_bytes.iter()).map(|(variant, &shared_bytes)| variant.entry(shared_bytes))
    }
}
