//! The GPU as a device of the case table.

use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use mvn_runtime::cuda::{self, DeviceBuffer, Prepared, Raw};
use mvn_runtime::cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaViewMut, DevicePtr};
use mvn_runtime::{Args, DType, Element, Error, Gpu, Role};
use mvn_tests::{Buffer, Buffers, Case, Device};

/// Allocating or synchronizing would break another thread's graph capture.
static TURNS: RwLock<()> = RwLock::new(());

/// Held by a test that can run beside others.
pub fn shared() -> RwLockReadGuard<'static, ()> {
    TURNS.read().unwrap_or_else(PoisonError::into_inner)
}

/// Held by a test that needs the GPU to itself.
pub fn alone() -> RwLockWriteGuard<'static, ()> {
    TURNS.write().unwrap_or_else(PoisonError::into_inner)
}

/// The first GPU. Without one, a test fails here.
pub fn context() -> Arc<CudaContext> {
    static CONTEXT: LazyLock<Result<Arc<CudaContext>, Error>> = LazyLock::new(|| cuda::open(0));
    CONTEXT.clone().unwrap_or_else(|error| panic!("this test needs a GPU: {error}"))
}

/// The GPU, running the kernels that are planned for `gpu`.
#[derive(Clone, Copy)]
pub struct Card {
    pub gpu: Gpu,
    /// Whether to compile all of a plan's kernels, as a user's program does, and not just those that the call launches.
    pub whole_plans: bool,
}

impl Card {
    pub fn new() -> Self {
        Self { gpu: cuda::describe(&context()).expect("the driver describes its GPU"), whole_plans: false }
    }

    /// With the instructions and the shared memory of `sm`, unless the GPU has less.
    pub fn as_old_as(sm: u32) -> Self {
        let (card, old) = (Self::new(), Gpu::typical(sm).expect("it is supported"));
        let shared_bytes = old.shared_bytes.min(card.gpu.shared_bytes);
        Self { gpu: Gpu::new(sm.min(card.gpu.sm), card.gpu.multiprocessors, shared_bytes), ..card }
    }

    pub fn prepare(&self, case: &Case) -> Result<Prepared, Error> {
        let (problem, plan) = if self.whole_plans { case.plan(&self.gpu)? } else { case.lean_plan(&self.gpu)? };
        // SAFETY: the plan is this problem's, and the simulator has the same plans to check.
        unsafe { Prepared::with_plan(&context(), problem, plan) }
    }
}

impl Device for Card {
    fn gpu(&self) -> Option<Gpu> {
        Some(self.gpu)
    }

    fn run(&self, case: &Case, buffers: &mut Buffers) -> Result<(), Error> {
        let prepared = self.prepare(case)?;
        let mut call = Call::upload(&context().new_stream()?, &prepared, case, buffers)?;
        call.launch()?;
        *buffers = call.download()?;
        Ok(())
    }
}

/// The bytes of workspace that lie outside what a launch is given, on each side. The odd number misaligns it.
pub const WORKSPACE_GUARD: usize = 67;

/// A case's buffers on the GPU, guards and all.
pub struct Call<'a> {
    pub stream: Arc<CudaStream>,
    pub prepared: &'a Prepared,
    pub case: &'a Case,
    pub host: Buffers,
    /// In the order of `host`.
    pub slices: Vec<CudaSlice<u8>>,
    pub workspace: CudaSlice<u8>,
}

impl<'a> Call<'a> {
    pub fn upload(
        stream: &Arc<CudaStream>,
        prepared: &'a Prepared,
        case: &'a Case,
        host: &Buffers,
    ) -> Result<Self, Error> {
        let slices = host.0.values().map(|buffer| stream.clone_htod(buffer.whole())).collect::<Result<_, _>>()?;
        let workspace = workspace(stream, prepared, case)?;
        stream.synchronize()?;
        Ok(Self { stream: stream.clone(), prepared, case, host: host.clone(), slices, workspace })
    }

    /// Overwrites the buffers where they lie.
    pub fn refill(&mut self, host: &Buffers) -> Result<(), Error> {
        for (buffer, slice) in host.0.values().zip(&mut self.slices) {
            self.stream.memcpy_htod(buffer.whole(), slice)?;
        }
        Ok(self.stream.synchronize()?)
    }

    /// Views of the tensors without their guards, and of the workspace.
    pub fn views(&mut self) -> (Views<'_>, CudaViewMut<'_, u8>) {
        let buffers = self.host.0.iter().zip(&mut self.slices);
        let views = buffers.map(|((holder, buffer), slice)| (*holder, buffer, slice.slice_mut(buffer.range.clone())));
        let workspace = self.workspace.slice_mut(WORKSPACE_GUARD..self.workspace.len() - WORKSPACE_GUARD);
        (Views { case: self.case, views: views.collect() }, workspace)
    }

    pub fn launch(&mut self) -> Result<(), Error> {
        let (prepared, stream) = (self.prepared, self.stream.clone());
        let (mut views, mut workspace) = self.views();
        prepared.launch(&stream, views.args().workspace(&mut workspace))
    }

    pub fn slice(&mut self, role: Role) -> &mut CudaSlice<u8> {
        let position = self.host.0.keys().position(|&holder| holder == role).expect("the call has this buffer");
        &mut self.slices[position]
    }

    /// Where a tensor starts, past its guard.
    pub fn address(&mut self, role: Role) -> u64 {
        let (stream, start) = (self.stream.clone(), self.host.0[&role].range.start as u64);
        self.slice(role).device_ptr(&stream).0 + start
    }

    pub fn raw<T: Element>(&mut self, role: Role) -> Raw<T> {
        Raw::new(self.address(role), self.host.0[&role].range.len() / size_of::<T>())
    }

    pub fn raw_workspace(&self) -> Raw<u8> {
        let start = self.workspace.device_ptr(&self.stream).0 + WORKSPACE_GUARD as u64;
        Raw::new(start, self.workspace.len() - 2 * WORKSPACE_GUARD)
    }

    /// Waits for the stream, and gives the buffers as they are then.
    pub fn download(&self) -> Result<Buffers, Error> {
        let mut host = self.host.clone();
        for (buffer, slice) in host.0.values_mut().zip(&self.slices) {
            self.stream.memcpy_dtoh(slice, buffer.whole_mut())?;
        }
        assert_guards_hold(&self.stream, &self.workspace, self.case)?;
        Ok(host)
    }
}

/// Waits for the stream, and looks at the guards of a [`workspace`].
pub fn assert_guards_hold(stream: &Arc<CudaStream>, workspace: &CudaSlice<u8>, case: &Case) -> Result<(), Error> {
    let workspace = stream.clone_dtoh(workspace)?;
    stream.synchronize()?;
    let mut guards = workspace[..WORKSPACE_GUARD].iter().chain(workspace.iter().rev().take(WORKSPACE_GUARD));
    assert!(guards.all(|&byte| byte == 0xff), "{}: a kernel wrote outside its workspace", case.name);
    Ok(())
}

/// What a call's arguments borrow.
pub struct Views<'a> {
    case: &'a Case,
    views: Vec<(Role, &'a Buffer, CudaViewMut<'a, u8>)>,
}

impl Views<'_> {
    /// The arguments, less the workspace.
    pub fn args(&mut self) -> Args<DeviceBuffer<'_>> {
        self.views.iter_mut().fold(self.case.args(), |args, (holder, buffer, view)| match holder.is_output() {
            true => args.output_bytes(buffer.role, buffer.dtype, view),
            false => args.input_bytes(buffer.role, buffer.dtype, &*view),
        })
    }
}

/// Adds a whole slice to `args`, as the input or the output that `role` is.
pub fn with_slice<'a>(
    args: Args<DeviceBuffer<'a>>,
    role: Role,
    dtype: DType,
    slice: &'a mut CudaSlice<u8>,
) -> Args<DeviceBuffer<'a>> {
    if role.is_output() { args.output_bytes(role, dtype, slice) } else { args.input_bytes(role, dtype, &*slice) }
}

/// A workspace between guards, all of it NaN.
pub fn workspace(stream: &Arc<CudaStream>, prepared: &Prepared, case: &Case) -> Result<CudaSlice<u8>, Error> {
    let (batch, len) = case.open_sizes();
    let poison = vec![0xff; prepared.workspace_bytes(batch, len)? + 2 * WORKSPACE_GUARD];
    let workspace = stream.clone_htod(&poison)?;
    stream.synchronize()?;
    Ok(workspace)
}
