//! For bindings whose every call brings its own shapes: kernels that serve many sizes, each compiled when first needed.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudarc::driver::CudaContext;
use lru::LruCache;
use mvn_codegen::{Gpu, Plan, Problem};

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

    /// Whether [`Norm::portable`] makes any difference.
    pub fn depends_on_portability(&self, norm: &Norm, layout: &Layout) -> Result<bool, Error> {
        let gpu = describe(self.context)?;
        Ok(!plan(&norm.clone().portable(false).problem(layout)?, &gpu)?.is_portable())
    }
}

impl Sealed for OnDemand<'_> {}

impl Device for OnDemand<'_> {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        let problem = norm.problem(layout)?;
        let plan = plan(&problem, &describe(self.context)?)?;
        Ok(Prepared::uncompiled(self, problem, plan))
    }
}

fn plan(problem: &Problem, gpu: &Gpu) -> Result<Plan, Error> {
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
