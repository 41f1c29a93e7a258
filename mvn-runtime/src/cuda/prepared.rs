//! An operation with its kernels compiled.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, SyncOnDrop, sys};
use mvn_codegen::{Embedded, PerRole, Plan, Problem, Role};

use super::context::enter;
use super::module::{Function, Module};
use super::{DeviceBuffer, RawBuffer, cache, describe};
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
    problem: Problem,
    plan: Plan,
    functions: Vec<Function>,
}

impl Prepared {
    /// For tuning and tests, which try plans that the planner would not choose.
    ///
    /// # Safety
    ///
    /// `problem` is unchanged since it was checked, and `plan` was made for it from strategies that suit it.
    #[doc(hidden)]
    pub unsafe fn with_plan(context: &Arc<CudaContext>, problem: Problem, plan: Plan) -> Result<Self, Error> {
        let functions = cache::functions(context, plan.variants())?;
        Ok(Self { context: context.clone(), problem, plan, functions })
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
        Ok(Self { context: context.clone(), problem, plan, functions })
    }

    /// The bytes of workspace that a call needs: mostly 0, and going forward at most 1% of x plus 1 MB.
    ///
    /// `batch` and `len` are as in [`Args`]. The answer also serves every smaller batch.
    pub fn workspace_bytes(&self, batch: Option<usize>, len: Option<usize>) -> Result<usize, Error> {
        let sizes = sizes(&self.problem, batch, len, None)?;
        self.problem.spans(sizes)?;
        Ok(self.plan.workspace_bytes(sizes) as usize)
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
        let call = self.check(args)?;
        // cudarc's default streams are those of the context that they name, whichever is current.
        self.context.bind_to_thread()?;
        let (in_place, mut addresses) = (args.in_place, PerRole::default());
        if !stream.context().is_managing_stream_synchronization() {
            // cudarc's guards do nothing then, so they are not kept.
            for role in args.roles() {
                if let Some((_, buffer)) = &mut args.tensors[role] {
                    addresses[role] = self.borrow(role, buffer, stream)?.0;
                }
            }
            // SAFETY: the buffers are live allocations of this context, whose owner orders their uses.
            return unsafe { self.queue(stream.cu_stream(), &call, addresses, &in_place) };
        }
        let mut guards = PerRole::<Option<SyncOnDrop>>::default();
        for (role, tensor) in args.tensors.iter_mut() {
            if let Some((_, buffer)) = tensor {
                let (address, guard) = self.borrow(role, buffer, stream)?;
                (addresses[role], guards[role]) = (address, Some(guard));
            }
        }
        // SAFETY: the buffers are live allocations of this context, and cudarc orders their other uses by the guards.
        unsafe { self.queue(stream.cu_stream(), &call, addresses, &in_place) }
    }

    #[inline]
    fn borrow<'a>(
        &self,
        role: Role,
        buffer: &'a mut DeviceBuffer<'_>,
        stream: &'a CudaStream,
    ) -> Result<(u64, SyncOnDrop<'a>), Error> {
        self.check_context(role.name(), buffer.context())?;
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
        let call = self.check(&args)?;
        let mut addresses = PerRole::default();
        args.roles().for_each(|role| addresses[role] = args.tensors[role].map_or(0, |(_, buffer)| buffer.address));
        enter(&self.context)?;
        // SAFETY: the caller's promise.
        unsafe { self.queue(stream, &call, addresses, &args.in_place) }
    }

    fn check<B: Buffer>(&self, args: &Args<B>) -> Result<Checked, Error> {
        let mut call = check(&self.problem, args)?;
        let needed = self.plan.workspace_bytes(call.sizes);
        check_workspace(&mut call, args, needed)?;
        Ok(call)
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
    /// As for [`launch_raw`](Self::launch_raw), with the lengths that `call` was checked against, and with the
    /// context entered.
    unsafe fn queue(
        &self,
        stream: sys::CUstream,
        checked: &Checked,
        addresses: PerRole<u64>,
        in_place: &PerRole<bool>,
    ) -> Result<(), Error> {
        let call = checked.at(addresses, in_place);
        check_addresses(&self.problem, checked, &call.addresses)?;
        for (role, bytes) in checked.zeroed(&self.problem) {
            // SAFETY: the bytes lie within the checked buffer.
            unsafe { sys::cuMemsetD8Async(call.addresses[role], 0, bytes as usize, stream) }.result()?;
        }
        self.plan.dispatch(&call, |variant, grid, params| {
            // SAFETY: the context is bound, and the plan's launches stay within the checked spans.
            unsafe { self.functions[variant].launch(stream, grid, params) }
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
            Some(workspace) if args.tensors[Role::Workspace].is_none() => {
                self.prepared.launch(stream, args.workspace(workspace))
            }
            _ => self.prepared.launch(stream, args),
        }
    }
}
