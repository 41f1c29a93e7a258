//! The CPU device.
//!
//! Results do not depend on the number of threads, and are always batch-invariant. Scratch memory is bounded for each
//! thread, whatever the size of the call.

// A call is a `Region` of an index space, which is cut into tasks and then into tiles. A tile of any tensor is read as
// dense f32, so types, strides and broadcasts end in `tensor`, and the arithmetic is flat loops that vectorize.
mod activation;
mod backward;
mod convert;
mod epilogue;
mod forward;
mod gradient;
mod measure;
mod moments;
mod plain;
mod reduce;
mod region;
mod task;
mod tensor;
#[doc(hidden)]
pub mod threads;
mod vector;
mod walk;

use mvn_codegen::{PerRole, Problem, Role, Step};

use self::plain::Plain;
use self::region::Axes;
use self::task::{Call, Task};
use self::tensor::Tensor;
use self::walk::Placement;
use crate::buffer::Borrowed;
use crate::check::{Checked, check, check_addresses};
use crate::sealed::Sealed;
use crate::{Args, Device, Error, HostBuffer, Layout, Norm};

/// Runs operations on host slices, in rayon's current pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Sealed for Cpu {}

impl Device for Cpu {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        let problem = norm.problem(layout)?;
        Ok(Prepared { axes: Axes::of(&problem), plain: Plain::of(&problem), problem })
    }
}

/// An operation that is ready to run on the CPU.
#[derive(Clone, Debug)]
pub struct Prepared {
    problem: Problem,
    axes: Axes,
    plain: Option<Plain>,
}

impl Prepared {
    /// Checks the arguments and runs the operation. It needs no workspace.
    pub fn run(&self, mut args: Args<HostBuffer<'_>>) -> Result<(), Error> {
        threads::ensure_pool();
        let (problem, spec) = (&self.problem, &self.problem.spec);
        if self.plain.as_ref().and_then(|plain| plain.try_run(problem, &mut args)).is_some() {
            return Ok(());
        }
        let checked = check(problem, &args)?;
        let address =
            |role| args.tensors[role].as_ref().map_or(0, |(_, buffer)| buffer.as_bytes().as_ptr().addr() as u64);
        check_addresses(problem, &checked, &checked.at(PerRole::from_fn(address), &args.in_place).addresses)?;

        let Checked { sizes, spans, epsilon, alpha } = checked;
        let call =
            Call { spec, epsilon, alpha, in_place: args.in_place, order: self.axes.strides(spec.anchor(), sizes) };
        let mut task = Task { call: &call, tensors: PerRole::default() };
        for (role, dtype) in spec.tensors().filter(|&(role, _)| spans[role] > 0) {
            let Some((_, HostBuffer(bytes))) = args.tensors[role].take() else { continue };
            let placement = Placement { strides: self.axes.strides(role, sizes), origin: 0 };
            task.tensors[role] =
                Some(Tensor { dtype, placement, bytes: touched(bytes, role, spans[role] as usize * dtype.bytes()) });
        }

        match spec.flags.step {
            Step::Merge(_) => merge(task),
            _ if spans[Role::X] == 0 => checked.zeroed(problem).for_each(|(role, _)| task.zero(role)),
            Step::Backward => backward::backward(&mut task, &self.axes.whole(sizes)),
            _ => forward::forward(&mut task, &self.axes.whole(sizes)),
        }
        Ok(())
    }
}

fn merge(mut task: Task) {
    if let (Some(mut merged), Some(shards)) = (task.tensors[Role::Moments].take(), task.input(Role::Shards)) {
        moments::merge_shards(shards.elements(), merged.elements_mut());
    }
}

/// The first `len` bytes, which are writable only in an output.
fn touched(bytes: Borrowed<'_>, role: Role, len: usize) -> Borrowed<'_> {
    match bytes {
        Borrowed::Unique(bytes) if role.is_output() => Borrowed::Unique(&mut bytes[..len]),
        Borrowed::Unique(bytes) => Borrowed::Shared(&bytes[..len]),
        Borrowed::Shared(bytes) => Borrowed::Shared(&bytes[..len]),
    }
}
