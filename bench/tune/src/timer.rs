//! Times calls as `compare.py` does: graph replays, over enough distinct buffers to defeat L2.

use std::cell::RefCell;
use std::ffi::CString;
use std::sync::Arc;

use anyhow::Result;
use mvn_codegen::{Problem, Role};
use mvn_runtime::cuda::{Prepared, Raw, Replay};
use mvn_runtime::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result, sys};
use mvn_runtime::half::{bf16, f16};
use mvn_runtime::{Args, DType, Formula};
use rand::{Rng, SeedableRng};

use crate::matmul::Matmul;

const ARENA_BYTES: usize = 6 << 30;
const WORKSPACE_BYTES: usize = 512 << 20;
const COLD_BYTES: usize = 512 << 20;
const HOT_CALLS: usize = 200;
const PATTERN_LEN: usize = 1 << 16;
/// The arena starts with the pattern and the workspace.
const RESERVED_BYTES: usize = 4 * PATTERN_LEN + WORKSPACE_BYTES;
const COPY_THREADS: u32 = 256;
const REPLAYS: usize = 7;

/// What lies between the calls of a replay.
#[derive(Clone, Copy, PartialEq)]
pub enum Spacing {
    /// Nothing, so that each can overlap the one before.
    BackToBack,
    /// A small matrix product, as in a model. Its own time does not count.
    BetweenMatmuls,
}

pub struct Timer {
    stream: Arc<CudaStream>,
    arena: CudaSlice<u8>,
    /// The type of the random values in the arena.
    filled: Option<DType>,
    copy: sys::CUfunction,
    between: Option<RefCell<Matmul>>,
}

/// A name, a type, an address and a size in bytes.
type Tensor = (String, DType, u64, usize);

/// The tensors of each call in a replay.
pub struct Calls {
    tensors: Vec<Vec<Tensor>>,
    /// The bytes that one call must move.
    bytes: usize,
    formula: Option<Formula>,
    /// Microseconds for what lies between two calls.
    spacer: f32,
}

impl Timer {
    pub fn new(context: &Arc<CudaContext>, spacing: Spacing) -> Result<Self> {
        let stream = context.new_stream()?;
        let text = CString::new(include_str!("copy.ptx"))?;
        // SAFETY: the text is PTX that ends in NUL, and has this entry.
        let copy =
            unsafe { result::module::get_function(result::module::load_data(text.as_ptr().cast())?, c"copy".into())? };
        let between = (spacing == Spacing::BetweenMatmuls).then(|| Matmul::new(&stream)).transpose()?.map(RefCell::new);
        Ok(Self { arena: stream.alloc_zeros(ARENA_BYTES)?, stream, filled: None, copy, between })
    }

    fn start(&self) -> u64 {
        self.arena.device_ptr(&self.stream).0
    }

    /// Lays the calls out in the arena, and fills it.
    pub fn lay_out(&mut self, problem: &Problem, hot: bool) -> Result<Calls> {
        let sizes = problem.sizes(problem.batch.unwrap_or(1), 1);
        let (spec, mut used) = (&problem.spec, RESERVED_BYTES);
        let size = |tensor| problem.span(tensor, sizes) as usize * spec.dtype(tensor).bytes();
        let elements = (problem.sets(sizes) * problem.set_len(sizes)) as usize;
        let moved = |tensor| size(tensor).min(elements * spec.dtype(tensor).bytes());
        // The sweep's limits leave out the weights of a norm alone.
        let counts =
            |&tensor: &_| !matches!(spec.role(tensor), Some(Role::Scale | Role::Bias | Role::Dscale | Role::Dbias));
        let bytes = spec.tensors().filter(counts).map(moved).sum();
        let mut place = |tensor| {
            let start = used;
            used += size(tensor).next_multiple_of(512);
            (problem.name(tensor).to_owned(), spec.dtype(tensor), self.start() + start as u64, size(tensor))
        };
        let mut call = || spec.tensors().map(&mut place).collect::<Vec<_>>();
        let tensors = match hot {
            true => vec![call(); HOT_CALLS],
            false => (0..COLD_BYTES.div_ceil(bytes).clamp(4, 64)).map(|_| call()).collect(),
        };
        anyhow::ensure!(used <= ARENA_BYTES, "the case needs {used} bytes");
        let calls = Calls { tensors, bytes, formula: problem.formula.clone(), spacer: 0.0 };
        self.fill(spec.dtype(spec.lead()), used)?;
        let spacer = if self.between.is_some() { self.replay(&calls, |_| Ok(()))? } else { 0.0 };
        Ok(Calls { spacer, ..calls })
    }

    /// Gives the arena's first `bytes` random values.
    fn fill(&mut self, dtype: DType, bytes: usize) -> Result<()> {
        // Earlier cases have written over all but the pattern at the start.
        let mut filled = PATTERN_LEN * dtype.bytes();
        if self.filled.replace(dtype) != Some(dtype) {
            self.stream.memcpy_htod(&pattern(dtype), &mut self.arena.slice_mut(..filled))?;
        }
        while filled < bytes {
            let (done, mut rest) = self.arena.split_at_mut(filled);
            let more = filled.min(rest.len());
            self.stream.memcpy_dtod(&done.slice(..more), &mut rest.slice_mut(..more))?;
            filled += more;
        }
        Ok(())
    }

    /// Microseconds a call.
    pub fn operation(&self, prepared: &Prepared, calls: &Calls) -> Result<f32> {
        self.replay(calls, |tensors| {
            let mut args = calls
                .formula
                .as_ref()
                .map_or_else(Args::new, Args::of)
                .workspace(Raw::<u8>::new(self.start() + (RESERVED_BYTES - WORKSPACE_BYTES) as u64, WORKSPACE_BYTES));
            for (name, dtype, address, bytes) in tensors {
                args = args.input_bytes_of(name, *dtype, Raw::new(*address, *bytes));
            }
            // SAFETY: the tensors lie apart in the arena, which only this stream uses.
            Ok(unsafe { prepared.launch_raw(self.stream.cu_stream(), args) }?)
        })
    }

    /// Microseconds for a copy of as many bytes.
    pub fn copy(&self, calls: &Calls) -> Result<f32> {
        // A call's tensors are adjacent in the arena, and have at least this many bytes between them.
        self.replay(calls, |tensors| self.queue_copy(tensors[0].2, (calls.bytes / 2).next_multiple_of(16) as u64))
    }

    /// Copies `bytes` of the arena to just past themselves.
    fn queue_copy(&self, from: u64, bytes: u64) -> Result<()> {
        let grid = ((bytes / 16).div_ceil(COPY_THREADS.into()) as u32, 1, 1);
        let mut params = [from, from + bytes.next_multiple_of(512), bytes];
        let mut params = params.each_mut().map(|param| std::ptr::from_mut(param).cast());
        // SAFETY: both ranges lie in the arena.
        Ok(unsafe {
            result::launch_kernel(self.copy, grid, (COPY_THREADS, 1, 1), 0, self.stream.cu_stream(), &mut params)
        }?)
    }

    fn replay(&self, calls: &Calls, queue: impl Fn(&[Tensor]) -> Result<()>) -> Result<f32> {
        let replay = Replay::capture(&self.stream, calls.tensors.len(), |call| {
            self.between.iter().try_for_each(|matmul| matmul.borrow_mut().queue())?;
            queue(&calls.tensors[call])
        })?;
        Ok(replay.microseconds(REPLAYS)? as f32 - calls.spacer)
    }
}

fn pattern(dtype: DType) -> Vec<u8> {
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    let values = (0..PATTERN_LEN).map(|_| random.random_range(-2.0f32..3.0));
    match dtype {
        DType::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    }
}
