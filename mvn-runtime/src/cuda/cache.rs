//! Keeps compiled kernels, so that preparing an operation again costs only its planning.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaContext;
use lru::LruCache;
use mvn_codegen::Variant;
use mvn_codegen::ptx::print_module;

use super::context::{current_green, current_id, enter, keeping_green};
use super::module::{Function, Module};
use crate::Error;

/// A prepared operation holds its own kernels, so eviction never breaks one.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// By the context's id. An entry keeps its context alive, so that opening the GPU again finds it.
type Cache = LruCache<(u64, Variant), (Function, Arc<CudaContext>)>;

static COMPILED: AtomicUsize = AtomicUsize::new(0);

/// How many kernels the process has compiled.
pub fn compiled_kernels() -> usize {
    COMPILED.load(Ordering::Relaxed)
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY)));
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A function for each variant. Those that are not cached are compiled side by side.
pub(super) fn functions(context: &Arc<CudaContext>, variants: &[&Variant]) -> Result<Vec<Function>, Error> {
    enter(context)?;
    if current_green(context.cu_device())?.is_none() {
        return in_current(context, variants);
    }
    // All green contexts can run the primary one's kernels, and none may be current on several threads.
    keeping_green(context.cu_device(), || in_current(&CudaContext::new(context.ordinal())?, variants))
}

fn in_current(context: &Arc<CudaContext>, variants: &[&Variant]) -> Result<Vec<Function>, Error> {
    let id = current_id()?;
    let key = |variant: &Variant| (id, variant.clone());
    let compile = |variant: &Variant| {
        let kernel = variant.generate();
        context.bind_to_thread()?;
        let function =
            Module::load(&print_module(variant.sm, [&kernel]))?.function(&variant.entry(kernel.shared_bytes))?;
        COMPILED.fetch_add(1, Ordering::Relaxed);
        // Unloading the evicted module can be slow, so it happens after the lock is released.
        let _evicted = cache().push(key(variant), (function.clone(), context.clone()));
        Ok(function)
    };
    std::thread::scope(|scope| {
        let start = |variant| {
            let cached = cache().get(&key(variant)).map(|(function, _)| function.clone());
            cached.ok_or_else(|| std::thread::Builder::new().spawn_scoped(scope, move || compile(variant)))
        };
        let started: Vec<_> = variants.iter().copied().map(start).collect();
        let finish = |(started, variant)| match started {
            Ok(function) => Ok(function),
            Err(Ok(thread)) => {
                std::thread::ScopedJoinHandle::join(thread).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }
            // Evicting the last kernel of another context makes that one current.
            Err(Err(_no_thread)) => compile(variant).and_then(|function| enter(context).map(|()| function)),
        };
        started.into_iter().zip(variants.iter().copied()).map(finish).collect()
    })
}
