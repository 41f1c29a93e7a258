//! The values that were used last, such as prepared operations.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use candle_core::Result;
use lru::LruCache;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub(crate) struct Cache<K, P>(LazyLock<Mutex<LruCache<K, Arc<P>>>>);

impl<K: Clone + Eq + Hash, P> Cache<K, P> {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY))))
    }

    /// Preparing may have to plan, so other threads do not wait for it.
    pub fn get(&self, key: &K, prepare: impl FnOnce() -> Result<P>) -> Result<Arc<P>> {
        if let Some(prepared) = self.lock().get(key) {
            return Ok(prepared.clone());
        }
        let prepared = Arc::new(prepare()?);
        self.lock().put(key.clone(), prepared.clone());
        Ok(prepared)
    }

    fn lock(&self) -> MutexGuard<'_, LruCache<K, Arc<P>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_latest_and_no_more() -> Result<()> {
        let cache = Cache::new();
        for key in 0..=CAPACITY.get() {
            cache.get(&key, || Ok("first"))?;
        }
        assert_eq!(*cache.get(&1, || Ok("again"))?, "first");
        assert_eq!(*cache.get(&0, || Ok("again"))?, "again");
        Ok(())
    }
}
