//! Carries parcels from some nodes of candle's graph to a later one, within one backward pass.
//!
//! candle hands a node only the sum of its gradients, so senders leave their parcels here. Several passes may go over
//! one graph at once, and each must get only its own. Passes on different threads are told apart by the thread. But
//! while a pass on the CPU waits for rayon, its thread may run another. So there, what candle adds up are *tickets*,
//! which number the parcels. On a GPU they are blank, since reading them would wait for the stream.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendDevice;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

/// Each sender has one of its `slots`.
#[derive(Clone)]
pub(crate) struct Relay<T> {
    slots: usize,
    shared: Arc<Mutex<Shared<T>>>,
}

struct Shared<T> {
    last_number: f64,
    waiting: Vec<Parcel<T>>,
}

struct Parcel<T> {
    slot: usize,
    number: f64,
    thread: ThreadId,
    contents: Weak<T>,
}

impl<T: Clone> Relay<T> {
    pub fn new(slots: usize) -> Self {
        Self { slots, shared: Arc::new(Mutex::new(Shared { last_number: 0.0, waiting: Vec::new() })) }
    }

    /// A ticket that numbers nothing.
    pub fn blank(&self, device: &Device) -> Result<(Storage, Shape)> {
        self.ticket(0, 0.0, device)
    }

    /// Gives the parcel's ticket and its owner. It waits only for as long as that lives.
    pub fn send(&self, slot: usize, contents: T, device: &Device) -> Result<((Storage, Shape), Arc<T>)> {
        let (owner, mut shared) = (Arc::new(contents), self.lock());
        shared.last_number += 1.0;
        let (number, thread) = (shared.last_number, thread::current().id());
        shared.waiting.retain(|parcel| parcel.contents.strong_count() > 0);
        shared.waiting.push(Parcel { slot, number, thread, contents: Arc::downgrade(&owner) });
        Ok((self.ticket(slot, number, device)?, owner))
    }

    /// What this pass has sent to each slot, given the sum of its tickets.
    pub fn receive(&self, tickets: &Tensor) -> Result<Vec<Option<T>>> {
        let numbers = tickets.device().is_cpu().then(|| tickets.to_vec1::<f64>()).transpose()?;
        let is_ours = |parcel: &mut Parcel<T>| {
            parcel.thread == thread::current().id()
                && numbers.as_ref().is_none_or(|it| it[parcel.slot] == parcel.number)
        };
        let mut received = vec![None; self.slots];
        for Parcel { slot, contents, .. } in self.lock().waiting.extract_if(.., is_ours) {
            received[slot] = contents.upgrade().map(Arc::unwrap_or_clone);
        }
        if received.iter().all(Option::is_none) {
            bail!("candle dropped a gradient before it reached mvn-candle's backward step")
        }
        Ok(received)
    }

    fn ticket(&self, slot: usize, number: f64, device: &Device) -> Result<(Storage, Shape)> {
        let shape = Shape::from(self.slots);
        let storage = match device {
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, DType::F64)?),
            _ => {
                Storage::Cpu(CpuStorage::F64((0..self.slots).map(|at| if at == slot { number } else { 0.0 }).collect()))
            }
        };
        Ok((storage, shape))
    }

    fn lock(&self) -> MutexGuard<'_, Shared<T>> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::op::BackpropOp;

    use super::*;

    #[test]
    fn a_pass_within_another_gets_only_its_own() -> Result<()> {
        let relay = Relay::new(2);
        let receive =
            |(storage, shape)| relay.receive(&Tensor::from_storage::<Shape>(storage, shape, BackpropOp::none(), false));
        let (outer, _outer_owner) = relay.send(0, "outer", &Device::Cpu)?;
        let (inner, _inner_owner) = relay.send(1, "inner", &Device::Cpu)?;
        assert_eq!(receive(inner)?, [None, Some("inner")]);
        assert_eq!(receive(outer)?, [Some("outer"), None]);
        Ok(())
    }
}
