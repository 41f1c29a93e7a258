//! The operations that were prepared last. Those of a GPU share their plans and kernels, so a new one is cheap.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use mvn_codegen::Problem;
use mvn_runtime::{Cpu, Formula, Norm, cpu, cuda};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::context::Target;
use crate::dlpack::Form;
use crate::{error, layout, replay};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(PartialEq, Eq, Hash)]
pub struct Key {
    pub norm: Norm,
    /// The id of the CUDA context; `None` on the CPU.
    pub context: Option<u64>,
    /// The inputs of a formula that are not among them are scalars.
    pub forms: Vec<Form>,
}

pub struct Entry {
    pub prepared: Prepared,
    pub problem: Problem,
    /// As in its key.
    context: Option<u64>,
    /// Whether it is portable, if that makes a difference. Other operations spare each call the question.
    portable: Option<bool>,
}

impl Entry {
    /// Whether it was prepared for the target's context, and is as portable as calls must now be.
    pub fn suits(&self, python: Python<'_>, target: Option<&Target>) -> PyResult<bool> {
        Ok(self.context == target.map(|target| target.id)
            && (self.portable.is_none() || self.portable == Some(is_portable(python)?)))
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "an entry is on the heap already, and a call has no time for another pointer"
)]
pub enum Prepared {
    Cpu(cpu::Prepared),
    Cuda(cuda::Prepared),
}

/// The lock is never held while Python runs or is waited for.
fn cache() -> MutexGuard<'static, LruCache<Key, Arc<Entry>>> {
    static CACHE: LazyLock<Mutex<LruCache<Key, Arc<Entry>>>> = LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY)));
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The number of prepared operations that are kept.
#[pyfunction]
pub fn cached_operations() -> usize {
    cache().len()
}

/// Forgets them all.
#[pyfunction]
pub fn clear_cache() {
    replay::forget_all();
    cache().clear();
}

/// How many kernels the process has compiled.
#[pyfunction]
pub fn compiled_kernels() -> usize {
    cuda::compiled_kernels()
}

/// The operation that is kept, or a new one. There is a `target` unless the call is on the CPU.
pub fn entry(
    python: Python<'_>,
    key: Key,
    formula: Option<&Formula>,
    stated: &[Form],
    target: Option<&Target>,
) -> PyResult<Arc<Entry>> {
    let kept = cache().get(&key).cloned();
    match kept {
        Some(entry) if entry.suits(python, target)? => Ok(entry),
        _ => prepare(python, key, formula, stated, target),
    }
}

fn is_portable(python: Python<'_>) -> PyResult<bool> {
    static QUESTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    QUESTION.import(python, "mvnorm._portable", "is_portable")?.call0()?.extract()
}

/// `stated` has the shapes that the caller knows, so a mistake is told in those.
fn prepare(
    python: Python<'_>,
    key: Key,
    formula: Option<&Formula>,
    stated: &[Form],
    target: Option<&Target>,
) -> PyResult<Arc<Entry>> {
    layout::check(&key.norm, formula, stated)?;
    let problem_of = |forms| {
        let layout = layout::of_forms(formula, forms)?;
        PyResult::Ok((key.norm.problem(&layout).map_err(error)?, layout))
    };
    let (problem, layout) = problem_of(&key.forms).or_else(|cause| problem_of(stated).and(Err(cause)))?;
    let (prepared, portable) = match target {
        None => (Prepared::Cpu(key.norm.prepare(&Cpu, &layout).map_err(error)?), None),
        Some(target) => on_gpu(python, problem.clone(), target)?,
    };
    let entry = Arc::new(Entry { prepared, problem, context: key.context, portable });
    let _evicted = cache().push(key, entry.clone());
    Ok(entry)
}

/// An operation that compiles in its launches, and whether it is portable, if that makes a difference.
fn on_gpu(python: Python<'_>, problem: Problem, target: &Target) -> PyResult<(Prepared, Option<bool>)> {
    let (wanted, context) = (is_portable(python)?, target.context().map_err(error)?);
    let wait_for = |compile: &mut (dyn FnMut() + Send)| Python::attach(|python| python.detach(compile));
    let device = cuda::OnDemand { context: &context, wait_for };
    // The first look at a GPU loads a kernel, which can wait for other streams.
    let prepared = python.detach(|| device.prepare_problem(problem, wanted));
    target.restore();
    let (prepared, matters) = prepared.map_err(error)?;
    Ok((Prepared::Cuda(prepared), matters.then_some(wanted)))
}
