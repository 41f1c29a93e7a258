//! For bindings whose every call brings its own shapes: kernels that serve many sizes, each compiled when first needed.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudarc::driver::CudaContext;
use lru::LruCache;
use mvn_codegen::{Gpu, Plan, Problem};

use super::limits::describe_but_for_clusters;
use super::{Prepared, describe};
use crate::sealed::Sealed;
use crate::{Device, Error, Layout, Norm};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// A GPU whose operations compile in their launches. Those that differ only in the sizes that requests choose share
/// their plan and their kernels.
#[derive(Clone, Copy)]
pub struct OnDemand<'a> {
    /// The GPU.
    pub context: &'a Arc<CudaContext>,
    /// Runs a compilation, for which a caller may want to release a lock.
    pub wait_for: fn(&mut (dyn FnMut() + Send)),
}

impl<'a> OnDemand<'a> {
    /// For a caller that holds no lock.
    pub fn new(context: &'a Arc<CudaContext>) -> Self {
        Self { context, wait_for: |compile| compile() }
    }

    /// Prepares a problem, with a [portable](Norm::portable) plan if it `is_portable`. Also tells whether that makes
    /// any difference.
    pub fn prepare_problem(&self, problem: Problem, is_portable: bool) -> Result<(Prepared, bool), Error> {
        // Asking for the largest cluster costs a compilation, which a plan that is sure to run is spared.
        let hoped_for = describe_but_for_clusters(self.context)?;
        let mut plan = plan_for(&problem, &hoped_for)?;
        let is_sure = !plan.has_clusters() || (plan.is_portable() && hoped_for.fits_portable_clusters());
        let gpu = if is_sure { hoped_for } else { describe(self.context)? };
        if gpu != hoped_for {
            plan = plan_for(&problem, &gpu)?;
        }
        let matters = !plan.is_portable();
        if matters && is_portable {
            plan = plan_for(&problem, &gpu.portable())?;
        }
        Ok((Prepared::uncompiled(self, problem, plan), matters))
    }
}

impl Sealed for OnDemand<'_> {}

impl Device for OnDemand<'_> {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        Ok(self.prepare_problem(norm.problem(layout)?, false)?.0)
    }
}

fn plan_for(problem: &Problem, gpu: &Gpu) -> Result<Plan, Error> {
    type Plans = LruCache<(Problem, Gpu), Arc<Plan>>;
    static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY)));
    let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);

    let Some((open, values)) = problem.opened() else { return Ok(Plan::new(problem, gpu)?) };
    let key = (open, *gpu);
    if let Some(plan) = plans().get(&key) {
        return Ok(plan.given(&values));
    }
    let plan = Arc::new(Plan::new(&key.0, gpu)?);
    plans().put(key, plan.clone());
    Ok(plan.given(&values))
}
