//! The CPU device.
//!
//! Results depend neither on the number of threads nor on the size of the batch. Scratch memory is bounded for each
//! thread, whatever the size of the call. Only a gradient that is summed before a norm takes a few f32 for each set,
//! the gradients of a row's scale and bias take up to 64 rows of subtotals, and a set that is `gathered` takes a few
//! f64 for each tile.

// A call is a `Region` of an index space, which is cut into tasks and then into tiles. A tile of any tensor is read as
// rows of f32, so types and strides end in `tile` and `tensor`, and the arithmetic is flat loops that vectorize.
mod activation;
mod convert;
mod floats;
mod function;
mod gathered;
mod lanes;
mod measure;
mod method;
mod moments;
mod operation;
mod passes;
mod program;
mod reduce;
mod region;
mod row_gradient;
mod scratch;
mod summed;
mod tables;
mod task;
mod tensor;
#[doc(hidden)]
pub mod threads;
mod tile;
mod vector;
mod walk;
mod writing;

use mvn_codegen::{Apart, DType, Operand, PerOperand, Problem, Role, Step};

use self::passes::Passes;
use self::region::Axes;
use self::row_gradient::RowGradient;
use self::summed::Summing;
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
        Ok(Prepared {
            short_cut: RowGradient::of(norm.operation.flags, &problem),
            job: Job::of(problem),
            without_elements,
        })
    }
}

/// An operation that is ready to run on the CPU.
#[derive(Clone, Debug)]
pub struct Prepared {
    job: Job,
    /// What is left to do if the sets are empty.
    without_elements: Option<Box<Job>>,
    short_cut: Option<RowGradient>,
}

#[derive(Clone, Debug)]
struct Job {
    problem: Problem,
    axes: Axes,
    /// The tensor whose memory order the work follows.
    anchor: Operand,
    /// For the outputs that are stored, if there are any.
    passes: Option<Passes>,
    summing: Vec<Summing>,
    /// The f32 that the former leave the latter for each set.
    workspace_fields: usize,
}

impl Prepared {
    /// Checks the arguments and runs the operation. It needs no workspace.
    #[inline]
    pub fn run(&self, mut args: Args<HostBuffer<'_>>) -> Result<(), Error> {
        self.run_borrowed(&mut args)
    }

    fn run_borrowed(&self, args: &mut Args<HostBuffer<'_>>) -> Result<(), Error> {
        threads::ensure_pool();
        let problem = &self.job.problem;
        let mut checked = check(problem, args)?;
        for (operand, buffer) in args.given.filter_map(|operand| Some((operand, args.buffer(operand)?))) {
            checked.place(operand, buffer.as_bytes().as_ptr().addr() as u64);
        }
        check_addresses(problem, &checked)?;

        let (Checked { call: numbers, spans, holders, .. }, sizes) = (&checked, checked.call.sizes);
        let (sets, set_len) = (problem.sets(sizes) as usize, problem.set_len(sizes) as usize);
        let job = self.without_elements.as_deref().filter(|_| set_len == 0).unwrap_or(&self.job);
        let (spec, axes) = (&*job.problem.spec, &job.axes);
        let order = axes.strides(job.anchor, sizes);
        let ignores_axes = spec.batch_invariant && !problem.is_grouped();
        let call = Call { set_len, numbers, holders, replacing: checked.replacing(), order, ignores_axes };
        let mut workspace = vec![0f32; if set_len > 0 { sets * job.workspace_fields } else { 0 }];
        let mut task = Task { call: &call, threads: rayon::current_num_threads(), tensors: PerOperand::default() };
        let mut place = |operand, dtype, bytes| {
            let placement = Placement { strides: axes.strides(operand, sizes), origin: 0 };
            task.tensors[operand] = Some(Tensor { dtype, placement, bytes });
        };
        for operand in spec.tensors().filter(|&operand| spans[operand] > 0) {
            if let Argument::Tensor(dtype, HostBuffer(bytes)) = std::mem::take(&mut args.arguments[operand]) {
                place(
                    operand,
                    dtype,
                    touched(bytes, spec.outputs().has(operand), spans[operand] as usize * dtype.bytes()),
                );
            }
        }
        if !workspace.is_empty() {
            place(Operand::WORKSPACE, DType::F32, Borrowed::Unique(bytemuck::cast_slice_mut(&mut workspace)));
        }

        if sets == 0 || set_len == 0 {
            checked.zeroed(problem).for_each(|(output, _)| task.zero(output));
        }
        match spec.step {
            _ if sets == 0 => {}
            Step::Merge(_) => merge(&mut task),
            _ if set_len == 0 && job.problem.set_len(sizes) == 0 => {}
            _ => {
                let whole = axes.whole(sizes);
                if self.short_cut.and_then(|short_cut| short_cut.try_run(&mut task, &whole)).is_none() {
                    job.passes.iter().for_each(|passes| passes.run(&mut task, &whole));
                    job.summing.iter().for_each(|summing| summing.run(&mut task, &whole));
                }
            }
        }
        Ok(())
    }
}

impl Job {
    fn of(problem: Problem) -> Self {
        let Apart { stored, summing } = match problem.spec.summed().is_empty() {
            true => Apart { stored: Some(problem.clone()), summing: Vec::new() },
            false => problem.apart(),
        };
        let first = stored.as_ref().unwrap_or_else(|| &summing[0]);
        Self {
            axes: Axes::of(&problem.spec, &first.geometry),
            anchor: problem.spec.anchor(),
            workspace_fields: first.spec.workspace_fields().into(),
            passes: stored.as_ref().map(|stored| Passes::of(&stored.spec)),
            summing: summing.iter().map(|part| Summing::of(&part.spec)).collect(),
            problem,
        }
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
