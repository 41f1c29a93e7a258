//! Holds the storages of a call's tensors for reading.
//!
//! A writer that is waiting blocks new readers. So a call that locked one storage twice, or two in another order than
//! a second call, could deadlock against `Var::set`.

use arrayvec::ArrayVec;
use candle_core::{Storage, StorageRef, Tensor};

/// For up to `N` tensors.
pub(crate) struct Locks<'a, const N: usize> {
    /// Of each tensor's storage.
    addresses: ArrayVec<usize, N>,
    guards: ArrayVec<StorageRef<'a>, N>,
}

impl<'a, const N: usize> Locks<'a, N> {
    pub fn of(tensors: impl Iterator<Item = &'a Tensor>) -> Self {
        let mut storages: ArrayVec<_, N> = tensors.map(|it| (address(&it.storage_and_layout().0), it)).collect();
        let addresses = storages.iter().map(|&(address, _)| address).collect();
        storages.sort_unstable_by_key(|&(address, _)| address);
        let distinct = storages.chunk_by(|a, b| a.0 == b.0);
        Self { addresses, guards: distinct.map(|same| same[0].1.storage_and_layout().0).collect() }
    }

    /// One for each tensor, in their order.
    pub fn storages(&self) -> impl Iterator<Item = &Storage> {
        let at = |&wanted: &usize| self.guards.iter().map(|guard| &**guard).find(|it| address(it) == wanted);
        self.addresses.iter().filter_map(at)
    }
}

fn address(storage: &Storage) -> usize {
    std::ptr::from_ref(storage).addr()
}
