//! Runs cases, and reports all that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mvn_runtime::{Cpu, DType, Error, Gpu, Role, Simulator, SpecError, sim};
use rayon::prelude::*;

use crate::{Buffers, Case, Verdict, judge};

/// More failures than this would only hide the first ones.
const MOST_SHOWN: usize = 20;

/// Something that can carry a case out.
pub trait Device: Sync {
    /// The GPU that kernels are planned for, if any are.
    fn gpu(&self) -> Option<Gpu>;

    /// Prepares the operation and makes the call.
    fn run(&self, case: &Case, buffers: &mut Buffers) -> Result<(), Error>;

    /// The buffers after the call, once they have been judged.
    fn outputs(&self, case: &Case) -> Result<Buffers, String> {
        let before = Buffers::new(case);
        let mut after = before.clone();
        self.run(case, &mut after).map_err(|error| error.to_string())?;
        judge(case, &before, &after)?;
        Ok(after)
    }
}

impl Device for Cpu {
    fn gpu(&self) -> Option<Gpu> {
        None
    }

    fn run(&self, case: &Case, buffers: &mut Buffers) -> Result<(), Error> {
        case.norm().prepare(self, &case.layout())?.run(buffers.args(case))
    }
}

/// The simulator, modelling this GPU.
#[derive(Clone, Copy, Debug)]
pub struct Simulated(pub Gpu);

impl Simulated {
    /// The oldest GPU that is supported.
    pub fn sm_75() -> Self {
        Self(Gpu::typical(75).expect("it is supported"))
    }

    /// An H100.
    pub fn sm_90() -> Self {
        Self(Gpu::H100)
    }

    /// A GPU of each other architecture that mvn plans for. They differ in shared memory, clusters and hints.
    pub fn others() -> Vec<Self> {
        [80, 86, 89, 100, 120].map(|sm| Self(Gpu::typical(sm).expect("it is supported"))).to_vec()
    }

    /// Makes the call, with an order of warps that differs from case to case.
    pub fn report(&self, case: &Case, buffers: &mut Buffers) -> Result<sim::Report, Error> {
        let (problem, plan) = case.plan(&self.0)?;
        let seed = case.name.bytes().map(u64::from).sum();
        Simulator::new(self.0).seed(seed).with_plan(problem, plan).run(buffers.args(case))
    }
}

impl Device for Simulated {
    fn gpu(&self) -> Option<Gpu> {
        Some(self.0)
    }

    fn run(&self, case: &Case, buffers: &mut Buffers) -> Result<(), Error> {
        self.report(case, buffers).map(drop)
    }
}

/// Runs and judges a case, and gives its outputs. A GPU with no fp8 must refuse that instead, and there are none.
pub fn check(device: &dyn Device, case: &Case) -> Result<Option<Buffers>, String> {
    let fp8 = case.call_tensors().get(&Role::Y).is_some_and(|y| matches!(y.dtype, DType::F8E4M3 | DType::F8E5M2));
    if !(fp8 && device.gpu().is_some_and(|gpu| gpu.sm < 89)) {
        return device.outputs(case).map(Some);
    }
    match device.run(case, &mut Buffers::new(case)) {
        Err(Error::Spec(SpecError::OldGpu { needs: 89, .. })) => Ok(None),
        other => Err(format!("fp8 was not refused: {other:?}")),
    }
}

/// [Checks](check) every case.
pub fn check_all(device: &dyn Device, cases: &[Case]) {
    each(cases, |case| check(device, case).map(drop));
}

/// Tries every case, side by side, and then panics with a line for each that failed.
pub fn each<C: AsRef<Case> + Sync>(cases: &[C], test: impl Fn(&C) -> Verdict + Sync) {
    assert!(!cases.is_empty(), "there are no cases");
    let failure = |case: &C| {
        let verdict = catch_unwind(AssertUnwindSafe(|| test(case))).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(format!("panicked: {}", message.unwrap_or_default()))
        });
        let case = case.as_ref();
        verdict.err().map(|why| format!("{} ({} {:?}): {why}", case.name, case.dtype(Role::X), case.shape()))
    };
    let failures: Vec<_> = cases.par_iter().filter_map(failure).collect();
    let shown: Vec<_> = failures.iter().step_by(failures.len().div_ceil(MOST_SHOWN).max(1)).cloned().collect();
    assert!(
        failures.is_empty(),
        "{} of {} cases failed, among them:\n{}",
        failures.len(),
        cases.len(),
        shown.join("\n")
    );
    println!("{} cases passed", cases.len());
}
