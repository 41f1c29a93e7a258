//! An operation with its kernels compiled.

use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, SyncOnDrop, sys};
use mvn_codegen::{Call, Embedded, MAX_OPERANDS, Operand, Plan, Problem, Role};

use super::context::enter;
use super::module::{Function, Module};
use super::{DeviceBuffer, OnDemand, RawBuffer, cache, describe};
use crate::args::Argument;
use crate::check::{Checked, check, check_addresses, check_workspace, sizes};
use crate::sealed::Sealed;
use crate::{Args, Buffer, Device, Error, Layout, Norm};

impl Sealed for Arc<CudaContext> {}

impl Device for Arc<CudaContext> {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        let problem = norm.problem(layout)?;
        let plan = Plan::new(&problem, &describe(self)?)?;
        // SAFETY: both are fresh from their constructors.
        unsafe { Prepared::with_plan(self, problem, plan) }
    }
}

/// An operation that is ready to launch on one GPU, from any thread.
///
/// A launch does not allocate, compile, lock or synchronize, and can be captured in a CUDA graph. Keep the operation
/// for as long as such a graph.
#[derive(Clone, Debug)]
pub struct Prepared {
    context: Arc<CudaContext>,
    pub(super) problem: Problem,
    pub(super) plan: Plan,
    /// For each of the plan's variants. Only an operation of [`OnDemand`] lacks any.
    functions: Vec<OnceLock<Function>>,
    wait_for: fn(&mut (dyn FnMut() + Send)),
}

impl Prepared {
    /// For tuning and tests, which try plans that the planner would not choose.
    ///
    /// # Safety
    ///
    /// `problem` is unchanged since it was checked, and `plan` was made for it from strategies that suit it.
    #[doc(hidden)]
    pub unsafe fn with_plan(context: &Arc<CudaContext>, problem: Problem, plan: Plan) -> Result<Self, Error> {
        let functions = cache::functions(context, &plan.variants().iter().collect::<Vec<_>>())?;
        Ok(Self::compiled(context, problem, plan, functions))
    }

    fn compiled(context: &Arc<CudaContext>, problem: Problem, plan: Plan, functions: Vec<Function>) -> Self {
        let functions = functions.into_iter().map(OnceLock::from).collect();
        Self { functions, ..Self::uncompiled(&OnDemand::new(context), problem, plan) }
    }

    pub(super) fn uncompiled(&OnDemand { context, wait_for }: &OnDemand, problem: Problem, plan: Plan) -> Self {
        let functions = vec![OnceLock::new(); plan.variants().len()];
        Self { context: context.clone(), problem, plan, functions, wait_for }
    }

    /// Compiles, side by side, the kernels that `call` launches.
    #[cold]
    fn compile(&self, call: &Call) -> Result<(), Error> {
        let (mut positions, mut compiled) = (Vec::new(), Ok(Vec::new()));
        self.plan.dispatch::<Error>(call, |variant, _, _| {
            positions.push(variant);
            Ok(())
        })?;
        let variants: Vec<_> = positions.iter().map(|&position| &self.plan.variants()[position]).collect();
        (self.wait_for)(&mut || compiled = cache::functions(&self.context, &variants));
        positions
            .into_iter()
            .zip(compiled?)
            .for_each(|(position, function)| _ = self.functions[position].set(function));
        Ok(())
    }

    /// Keeps the kernels that it has so far loaded for good, as a CUDA graph that may outlive it needs.
    #[doc(hidden)]
    pub fn keep_kernels(&self) {
        self.functions.iter().filter_map(OnceLock::get).for_each(Function::keep);
    }

    /// Loads the newest of a macro's `targets` that the GPU can run.
    ///
    /// # Safety
    ///
    /// Each target is what `Embedded::for_targets` gives for `problem`.
    #[doc(hidden)]
    pub unsafe fn embedded(context: &Arc<CudaContext>, problem: Problem, targets: &[Embedded]) -> Result<Self, Error> {
        let gpu = describe(context)?;
        let (target, plan) = Embedded::choose(targets, &problem, &gpu).ok_or(Error::NoTarget { sm: gpu.sm })?;
        let module = Module::load(&target.ptx)?;
        let functions = target.entries(&plan).map(|entry| module.function(&entry)).collect::<Result<_, _>>()?;
        Ok(Self::compiled(context, problem, plan, functions))
    }

    /// The bytes of workspace that a call needs: mostly 0, and going forward at most 1% of x plus 1 MB.
    ///
    /// `batch` and `len` are as in [`Args`]. The answer also serves every smaller batch and len.
    pub fn workspace_bytes(&self, batch: Option<usize>, len: Option<usize>) -> Result<usize, Error> {
        let sizes = sizes(&self.problem, batch, len, None)?;
        self.problem.spans(sizes)?;
        let bytes = if self.problem.open_len { Plan::workspace_bytes_for_any_len } else { Plan::workspace_bytes };
        Ok(bytes(&self.plan, sizes) as usize)
    }

    /// Allocates a workspace for the layout's sizes, and keeps it with the operation.
    pub fn with_workspace(self, stream: &Arc<CudaStream>) -> Result<WithWorkspace, Error> {
        self.with_workspace_for(stream, None, None)
    }

    /// Like [`with_workspace`](Self::with_workspace), for another batch or an open `len`.
    pub fn with_workspace_for(
        self,
        stream: &Arc<CudaStream>,
        batch: Option<usize>,
        len: Option<usize>,
    ) -> Result<WithWorkspace, Error> {
        self.check_context("the stream", stream.context())?;
        let workspace = match self.workspace_bytes(batch, len)? {
            0 => None,
            // SAFETY: kernels write the workspace before they read it, and nothing else can reach this one.
            bytes => Some(unsafe { stream.alloc(bytes) }?),
        };
        Ok(WithWorkspace { prepared: self, workspace })
    }

    /// Checks the arguments and queues the operation on `stream`.
    #[inline]
    pub fn launch(&self, stream: &CudaStream, mut args: Args<DeviceBuffer<'_>>) -> Result<(), Error> {
        self.launch_borrowed(stream, &mut args)
    }

    fn launch_borrowed(&self, stream: &CudaStream, args: &mut Args<DeviceBuffer<'_>>) -> Result<(), Error> {
        self.check_context("the stream", stream.context())?;
        let mut checked = self.check(args)?;
        // cudarc's default streams are those of the context that they name, whichever is current.
        self.context.bind_to_thread()?;
        if !stream.context().is_managing_stream_synchronization() {
            // cudarc's guards do nothing then, so they are not kept.
            for operand in args.given {
                if let Argument::Tensor(_, buffer) = &mut args.arguments[operand] {
                    checked.place(operand, self.borrow(operand, buffer, stream)?.0);
                }
            }
            // SAFETY: the buffers are live allocations of this context, whose owner orders their uses.
            return unsafe { self.queue(stream.cu_stream(), &checked) };
        }
        let mut guards = ArrayVec::<SyncOnDrop, MAX_OPERANDS>::new();
        for (operand, argument) in args.arguments.iter_mut() {
            if let Argument::Tensor(_, buffer) = argument {
                let (address, guard) = self.borrow(operand, buffer, stream)?;
                checked.place(operand, address);
                guards.push(guard);
            }
        }
        // SAFETY: the buffers are live allocations of this context, and cudarc orders their other uses by the guards.
        unsafe { self.queue(stream.cu_stream(), &checked) }
    }

    #[inline]
    fn borrow<'a>(
        &self,
        operand: Operand,
        buffer: &'a mut DeviceBuffer<'_>,
        stream: &'a CudaStream,
    ) -> Result<(u64, SyncOnDrop<'a>), Error> {
        if buffer.context().cu_ctx() != self.context.cu_ctx() {
            self.check_context(self.problem.spec.role(operand).map_or("a buffer", Role::name), buffer.context())?;
        }
        Ok(buffer.use_on(stream))
    }

    /// Like [`launch`](Self::launch), on memory and a stream that cudarc does not manage. y may be x, and sum residual.
    ///
    /// If the operation's context is a primary one and one of its green contexts is current, that stays current, and a
    /// null or other default stream is that one's.
    ///
    /// # Safety
    ///
    /// `stream` belongs to the operation's context, or to one of its green contexts. Each [`Raw`](super::Raw) is memory
    /// that this context can reach, of the stated length, which stays allocated until the work is done. Until then
    /// nothing on another stream writes any of it, or reads an output or the workspace.
    #[inline]
    pub unsafe fn launch_raw(&self, stream: sys::CUstream, args: Args<RawBuffer>) -> Result<(), Error> {
        let mut checked = self.check(&args)?;
        for (operand, buffer) in args.given.filter_map(|operand| Some((operand, args.buffer(operand)?))) {
            checked.place(operand, buffer.address);
        }
        enter(&self.context)?;
        // SAFETY: the caller's promise.
        unsafe { self.queue(stream, &checked) }
    }

    fn check<B: Buffer>(&self, args: &Args<B>) -> Result<Checked, Error> {
        let mut checked = check(&self.problem, args)?;
        let needed = self.plan.workspace_bytes(checked.call.sizes);
        check_workspace(&mut checked, args, needed, self.plan.needs_workspace())?;
        Ok(checked)
    }

    #[inline]
    fn check_context(&self, what: &'static str, context: &CudaContext) -> Result<(), Error> {
        if context.cu_ctx() == self.context.cu_ctx() {
            return Ok(());
        }
        Err(Error::OtherContext { what, given: context.ordinal(), expected: self.context.ordinal() })
    }

    /// # Safety
    ///
    /// As for [`launch_raw`](Self::launch_raw), with the lengths that were `checked`, and with the context entered.
    unsafe fn queue(&self, stream: sys::CUstream, checked: &Checked) -> Result<(), Error> {
        let call = &checked.call;
        check_addresses(&self.problem, checked)?;
        for (output, bytes) in checked.zeroed(&self.problem) {
            // SAFETY: the bytes lie within the checked buffer.
            unsafe { sys::cuMemsetD8Async(call.addresses[output], 0, bytes as usize, stream) }.result()?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(stream, call) }
    }

    /// # Safety
    ///
    /// As for [`queue`](Self::queue), with a `call` whose tensors and workspace are large enough and lie apart.
    #[inline]
    pub(super) unsafe fn dispatch(&self, stream: sys::CUstream, call: &Call) -> Result<(), Error> {
        self.plan.dispatch(call, |variant, grid, params| {
            let function = loop {
                match self.functions[variant].get() {
                    Some(function) => break function,
                    None => self.compile(call)?,
                }
            };
            // SAFETY: the context is bound, and the plan's launches stay within the checked spans.
            unsafe { function.launch(stream, grid, params) }
        })
    }
}

/// An operation that owns its workspace. A launch takes `&mut self`, so two threads cannot share the workspace, and
/// cudarc orders its uses on different streams as it does for any slice.
#[derive(Debug)]
pub struct WithWorkspace {
    prepared: Prepared,
    workspace: Option<CudaSlice<u8>>,
}

impl WithWorkspace {
    /// Like [`Prepared::launch`], with no need for a workspace among the arguments.
    pub fn launch<'a>(&'a mut self, stream: &CudaStream, args: Args<DeviceBuffer<'a>>) -> Result<(), Error> {
        match &mut self.workspace {
            Some(workspace) if args.buffer(Role::Workspace).is_none() => {
                self.prepared.launch(stream, args.workspace(workspace))
            }
            _ => self.prepared.launch(stream, args),
        }
    }
}
