//! The CPU device.
//!
//! Results do not depend on the number of threads, and are always batch-invariant. Scratch memory is bounded for each
//! thread, whatever the size of the call.

// A call is a `Region` of an index space, which is cut into tasks and then into tiles. A tile of any tensor is read as
// dense f32, so types, strides and broadcasts end in `tensor`, and the arithmetic is flat loops that vectorize.
mod activation;
mod convert;
mod function;
mod measure;
mod moments;
mod normalize;
mod operation;
mod passes;
mod plain;
mod reduce;
mod region;
mod scratch;
mod steps;
mod tables;
mod task;
mod tensor;
#[doc(hidden)]
pub mod threads;
mod vector;
mod walk;

use mvn_codegen::{Operand, PerOperand, Problem, Role, Step};

use self::passes::Passes;
use self::plain::Plain;
use self::region::Axes;
use self::task::{Call, Task};
use self::tensor::Tensor;
use self::walk::Placement;
use crate::args::Argument;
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
        let without_elements = problem.without_elements().map(|rest| Box::new(Job::of(rest)));
        Ok(Prepared { plain: Plain::of(&norm.operation, &problem), job: Job::of(problem), without_elements })
    }
}

/// An operation that is ready to run on the CPU.
#[derive(Clone, Debug)]
pub struct Prepared {
    job: Job,
    /// What is left to do if the sets are empty.
    without_elements: Option<Box<Job>>,
    plain: Option<Plain>,
}

#[derive(Clone, Debug)]
struct Job {
    problem: Problem,
    axes: Axes,
    /// The tensor whose memory order the work follows.
    anchor: Operand,
    passes: Passes,
}

impl Prepared {
    /// Checks the arguments and runs the operation. It needs no workspace.
    #[inline]
    pub fn run(&self, mut args: Args<HostBuffer<'_>>) -> Result<(), Error> {
        self.run_borrowed(&mut args)
    }

    fn run_borrowed(&self, args: &mut Args<HostBuffer<'_>>) -> Result<(), Error> {
        threads::ensure_pool();
        if self.plain.as_ref().and_then(|plain| plain.try_run(&self.job.problem, args)).is_some() {
            return Ok(());
        }
        self.run_checked(args)
    }

    // Its frame is large, and a plain call should not pay for that.
    #[inline(never)]
    fn run_checked(&self, args: &mut Args<HostBuffer<'_>>) -> Result<(), Error> {
        let problem = &self.job.problem;
        let mut checked = check(problem, args)?;
        for (operand, buffer) in args.given.filter_map(|operand| Some((operand, args.buffer(operand)?))) {
            checked.place(operand, buffer.as_bytes().as_ptr().addr() as u64);
        }
        check_addresses(problem, &checked)?;

        let (Checked { call: numbers, spans, holders, .. }, sizes) = (&checked, checked.call.sizes);
        let (has_sets, are_empty) = (problem.sets(sizes) > 0, problem.set_len(sizes) == 0);
        let job = self.without_elements.as_deref().filter(|_| are_empty).unwrap_or(&self.job);
        let (spec, axes) = (&*job.problem.spec, &job.axes);
        let call =
            Call { spec, numbers, holders, replacing: checked.replacing(), order: axes.strides(job.anchor, sizes) };
        let mut task = Task { call: &call, tensors: PerOperand::default() };
        for operand in spec.tensors().filter(|&operand| spans[operand] > 0) {
            let Argument::Tensor(dtype, HostBuffer(bytes)) = std::mem::take(&mut args.arguments[operand]) else {
                continue;
            };
            let placement = Placement { strides: axes.strides(operand, sizes), origin: 0 };
            let bytes = touched(bytes, spec.outputs().has(operand), spans[operand] as usize * dtype.bytes());
            task.tensors[operand] = Some(Tensor { dtype, placement, bytes });
        }

        if !has_sets || are_empty {
            checked.zeroed(problem).for_each(|(output, _)| task.zero(output));
        }
        match spec.step {
            _ if !has_sets => {}
            Step::Merge(_) => merge(&mut task),
            _ if are_empty && job.problem.set_len(sizes) == 0 => {}
            _ => job.passes.run(&mut task, &axes.whole(sizes)),
        }
        Ok(())
    }
}

impl Job {
    fn of(problem: Problem) -> Self {
        Self { axes: Axes::of(&problem), anchor: problem.spec.anchor(), passes: Passes::of(&problem), problem }
    }
}

fn merge(task: &mut Task) {
    if let Some(mut merged) = task.tensors[Role::Moments].take() {
        moments::merge_shards(task.input(Role::Shards.into()).elements(), merged.elements_mut());
    }
}

/// The first `len` bytes, which are writable only in an output.
fn touched(bytes: Borrowed<'_>, is_output: bool, len: usize) -> Borrowed<'_> {
    match bytes {
        Borrowed::Unique(bytes) if is_output => Borrowed::Unique(&mut bytes[..len]),
        Borrowed::Unique(bytes) => Borrowed::Shared(&bytes[..len]),
        Borrowed::Shared(bytes) => Borrowed::Shared(&bytes[..len]),
    }
}
