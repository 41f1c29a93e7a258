//! Calls on a GPU, queued on the stream of candle's device.

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Storage, bail};
use mvn_runtime::cuda::{OnDemand, Prepared};
use mvn_runtime::cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use crate::cache::Cache;
use crate::call::{Call, Input, Output, PerInput, PerOutput};
use crate::signature::{Signature, dtype_of};

/// By the context's address, which cannot be reused while an operation holds the context.
static PREPARED: Cache<(usize, Signature), Prepared> = Cache::new();

pub(crate) fn run(call: &Call, device: &CudaDevice) -> Result<PerOutput<Storage>> {
    let stream = device.cuda_stream();
    let key = (stream.context().cu_ctx().addr(), call.signature.clone());
    let prepared = PREPARED.get(&key, || call.signature.prepare(&OnDemand::new(stream.context())))?;
    let mut workspace = match prepared.workspace_bytes(Some(call.batch), None).map_err(Error::wrap)? {
        0 => None,
        // SAFETY: kernels write the workspace before they read it.
        bytes => Some(unsafe { device.alloc::<u8>(bytes) }?),
    };
    let mut results = call.outputs.iter().map(|output| allocate(output, device)).collect::<Result<PerOutput<_>>>()?;
    {
        let inputs = call.inputs.iter().map(bytes).collect::<Result<PerInput<_>>>()?;
        let mut outputs = results.iter_mut().map(bytes_mut).collect::<Result<PerOutput<_>>>()?;
        let mut args = call.numbers();
        for (input, view) in call.inputs.iter().zip(&inputs) {
            args = args.input_bytes(input.role, input.dtype, view);
        }
        for (output, view) in call.outputs.iter().zip(&mut outputs) {
            args = args.output_bytes(output.role, dtype_of(output.role, output.dtype)?, view);
        }
        if let Some(workspace) = &mut workspace {
            args = args.workspace(workspace);
        }
        prepared.launch(&stream, args).map_err(Error::wrap)?;
    }
    Ok(results.into_iter().map(|slice| Storage::Cuda(CudaStorage { slice, device: device.clone() })).collect())
}

fn allocate(output: &Output, device: &CudaDevice) -> Result<Slice> {
    // SAFETY: any bits are a float, and a launch that succeeds fills its outputs.
    unsafe {
        Ok(match output.dtype {
            DType::F16 => Slice::F16(device.alloc(output.len)?),
            DType::BF16 => Slice::BF16(device.alloc(output.len)?),
            _ => Slice::F32(device.alloc(output.len)?),
        })
    }
}

fn bytes<'a>(input: &'a Input) -> Result<CudaView<'a, u8>> {
    fn all<T>(values: &CudaSlice<T>) -> Option<CudaView<'_, u8>> {
        // SAFETY: floats are plain bytes.
        unsafe { values.transmute(values.num_bytes()) }
    }
    let all = match &*input.storage {
        Storage::Cuda(CudaStorage { slice: Slice::F16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::BF16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::F32(values), .. }) => all(values),
        _ => None,
    };
    let Some(all) = all else { bail!("{} is not stored as floats on a GPU", input.role) };
    Ok(all.slice(all.len().min(input.offset * input.dtype.bytes())..))
}

fn bytes_mut(allocated: &mut Slice) -> Result<CudaViewMut<'_, u8>> {
    fn all<T>(values: &mut CudaSlice<T>) -> Option<CudaViewMut<'_, u8>> {
        // SAFETY: any bytes are floats.
        unsafe { values.transmute_mut(values.num_bytes()) }
    }
    let all = match allocated {
        Slice::F16(values) => all(values),
        Slice::BF16(values) => all(values),
        Slice::F32(values) => all(values),
        _ => None,
    };
    all.ok_or_else(|| Error::msg("an output is not stored as floats"))
}
