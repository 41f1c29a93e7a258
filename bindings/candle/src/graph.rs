//! Puts results that are already computed into candle's graph.
//!
//! A custom op has at most three inputs and one output, and a formula has any number of both. So the call comes first,
//! and each result then passes through a *node*: an op that only hands its storage over and knows its gradient.
//! *Links*, which are nodes that hold no data, join several results to several inputs:
//!
//! ```text
//! sum ─┐         ┌─ h
//!      ├─ link ──┼─ x
//! y ───┘         └─ link ─── gate, scale, shift
//! ```
//!
//! candle comes to a link only after all that lead to it, so the first one runs the backward step once for all results.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail};

use crate::relay::Relay;

/// The contents of a dense tensor.
pub(crate) type Computed = (Storage, Shape);

/// From a node and its gradient, those of its parents.
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync>;

/// One for each parent. Only a `Var` may go without.
type Gradients = Vec<Option<Tensor>>;

/// A tensor that has no gradient.
pub(crate) fn constant((storage, shape): Computed) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// Makes tensors of `results`. From those, and the gradients that some of them get, `backward` gives each parent's.
pub(crate) fn record(
    results: Vec<Computed>,
    parents: &[&Tensor],
    backward: impl Fn(&[Tensor], Vec<Option<Tensor>>) -> Result<Vec<Option<Computed>>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    // Detached, since a result that its own node held would never be freed.
    let detached = Arc::new(OnceLock::<Vec<Tensor>>::new());
    let held = detached.clone();
    let step = move |own: &Tensor, gradients| {
        // As a constant, a gradient would make a second derivative silently wrong.
        let refuse = |_: &Tensor, _: &Tensor| bail!("mvn-candle's operations have no second derivative");
        let refusing = |gradient: Option<_>| gradient.map(|it| node(it, &[own], Box::new(refuse))).transpose();
        backward(held.wait(), gradients)?.into_iter().map(refusing).collect()
    };
    let tensors = match <[Computed; 1]>::try_from(results) {
        Ok([only]) => {
            vec![node(only, parents, Box::new(move |own, gradient| step(own, vec![Some(gradient.clone())])))?]
        }
        Err(several) => joined(several, parents, step)?,
    };
    detached.get_or_init(|| tensors.iter().map(Tensor::detach).collect());
    Ok(tensors)
}

/// Several results, whose gradients meet in one link.
fn joined(
    results: Vec<Computed>,
    parents: &[&Tensor],
    step: impl Fn(&Tensor, Vec<Option<Tensor>>) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let relay = Relay::new(results.len());
    let link = link(&relay, parents, step)?;
    let result_node = |(slot, result)| {
        let (relay, parent) = (relay.clone(), link.clone());
        let pass_on =
            move |_: &Tensor, gradient: &Tensor| Ok(vec![Some(send(&relay, &parent, slot, gradient.clone())?)]);
        node(result, &[&link], Box::new(pass_on))
    };
    results.into_iter().enumerate().map(result_node).collect()
}

/// A node whose `backward` takes what was sent to it, in place of a gradient.
fn link<T: Clone + Send + Sync + 'static>(
    relay: &Relay<T>,
    parents: &[&Tensor],
    backward: impl Fn(&Tensor, Vec<Option<T>>) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (blank, relay) = (relay.blank(parents[0].device())?, relay.clone());
    node(blank, parents, Box::new(move |own, tickets| backward(own, relay.receive(tickets)?)))
}

/// Gives what candle should take as the link's gradient. That owns the parcel, which thus ends with a pass that fails.
fn send<T: Clone + Send + Sync + 'static>(relay: &Relay<T>, link: &Tensor, slot: usize, parcel: T) -> Result<Tensor> {
    let (ticket, owner) = relay.send(slot, parcel, link.device())?;
    let hold = move |_: &Tensor, _: &Tensor| {
        let _ = &owner;
        Ok(Vec::new())
    };
    node(ticket, &[link], Box::new(hold))
}

/// There is at least one parent, and all are tracked.
fn node((storage, shape): Computed, parents: &[&Tensor], backward: Backward) -> Result<Tensor> {
    if let [first, second, rest @ ..] = parents
        && rest.len() > 1
    {
        let relay = Relay::<Gradients>::new(1);
        let third = link(&relay, rest, |_, sent| Ok(sent.into_iter().flatten().flatten().collect()))?;
        let held = third.clone();
        let pass_on = move |own: &Tensor, gradient: &Tensor| {
            let mut gradients = backward(own, gradient)?;
            let rest = gradients.split_off(2);
            gradients.push(Some(send(&relay, &held, 0, rest)?));
            Ok(gradients)
        };
        return node((storage, shape), &[first, second, &third], Box::new(pass_on));
    }
    let [first, second, third] = std::array::from_fn(|at| *parents.get(at).unwrap_or(&parents[0]));
    first.apply_op3(second, third, Node { storage: Mutex::new(Some(storage)), shape, backward })
}

struct Node {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Backward,
}

impl Node {
    fn take(&self) -> Option<Storage> {
        self.storage.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "mvn"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some(Storage::Cpu(storage)) = self.take() else { bail!("the result is not on the CPU") };
        Ok((storage, self.shape.clone()))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Some(Storage::Cuda(storage)) = self.take() else { bail!("the result is not on a GPU") };
        Ok((storage, self.shape.clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        own: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let mut gradients = (self.backward)(own, gradient)?.into_iter();
        let mut next = || gradients.next().flatten();
        Ok((next(), next(), next()))
    }
}
