//! Calls on a GPU, queued on the stream of candle's device.

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{CudaDevice, CudaStorage, Error, Result, Storage, bail};
use mvn_runtime::__private::{Argument, Operand};
use mvn_runtime::cuda::{self, OnDemand};
use mvn_runtime::cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use mvn_runtime::{DType, Input as _, Output as _};

use crate::cache::Cache;
use crate::call::{Call, Input};
use crate::graph::Computed;
use crate::signature::{Output, Prepared, Signature};

/// By the context's address, which cannot be reused while an operation holds the context.
static PREPARED: Cache<(usize, Signature), Prepared<cuda::Prepared>> = Cache::new();

pub(crate) fn run(call: &Call, device: &CudaDevice) -> Result<Vec<Computed>> {
    let stream = device.cuda_stream();
    let key = (stream.context().cu_ctx().addr(), call.signature.clone());
    let prepared = PREPARED.get(&key, || call.signature.prepare(&OnDemand::new(stream.context())))?;
    let mut workspace = match prepared.operation.workspace_bytes(call.batch.size(), None).map_err(Error::wrap)? {
        0 => None,
        // SAFETY: kernels write the workspace before they read it.
        bytes => Some(unsafe { device.alloc::<u8>(bytes) }?),
    };
    let mut results =
        prepared.outputs.iter().map(|output| allocate(output, call, device)).collect::<Result<Vec<_>>>()?;
    {
        let inputs = call.inputs.iter().map(bytes).collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(|(storage, _)| bytes_mut(storage)).collect::<Result<Vec<_>>>()?;
        let mut args = call.numbers();
        for (input, view) in call.inputs.iter().zip(&inputs) {
            args.put(call.signature.operand(input.name)?, Argument::Tensor(input.dtype, view.into_input()));
        }
        for (output, view) in prepared.outputs.iter().zip(&mut outputs) {
            args.put(output.operand, Argument::Tensor(output.dtype, view.into_output()));
        }
        if let Some(workspace) = &mut workspace {
            args.put(Operand::WORKSPACE, Argument::output(workspace));
        }
        prepared.operation.launch(&stream, args).map_err(Error::wrap)?;
    }
    Ok(results)
}

fn allocate(output: &Output, call: &Call, device: &CudaDevice) -> Result<Computed> {
    let shape = call.batch.restore(&output.shape);
    // SAFETY: any bits are a float, and a launch that succeeds fills its outputs.
    let slice = unsafe {
        match output.dtype {
            DType::F8E4M3 => Slice::F8E4M3(device.alloc(shape.elem_count())?),
            DType::F16 => Slice::F16(device.alloc(shape.elem_count())?),
            DType::BF16 => Slice::BF16(device.alloc(shape.elem_count())?),
            _ => Slice::F32(device.alloc(shape.elem_count())?),
        }
    };
    Ok((Storage::Cuda(CudaStorage { slice, device: device.clone() }), shape))
}

fn bytes<'a>(input: &'a Input) -> Result<CudaView<'a, u8>> {
    fn all<T>(values: &CudaSlice<T>) -> Option<CudaView<'_, u8>> {
        // SAFETY: floats are plain bytes.
        unsafe { values.transmute(values.num_bytes()) }
    }
    let all = match input.storage {
        Storage::Cuda(CudaStorage { slice: Slice::U8(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::F16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::BF16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::F32(values), .. }) => all(values),
        _ => None,
    };
    let Some(all) = all else { bail!("{} is not stored as floats or a mask on a GPU", input.name) };
    Ok(all.slice(all.len().min(input.offset)..))
}

fn bytes_mut(allocated: &mut Storage) -> Result<CudaViewMut<'_, u8>> {
    fn all<T>(values: &mut CudaSlice<T>) -> Option<CudaViewMut<'_, u8>> {
        // SAFETY: any bytes are floats.
        unsafe { values.transmute_mut(values.num_bytes()) }
    }
    let all = match allocated {
        Storage::Cuda(CudaStorage { slice: Slice::F8E4M3(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::F16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::BF16(values), .. }) => all(values),
        Storage::Cuda(CudaStorage { slice: Slice::F32(values), .. }) => all(values),
        _ => None,
    };
    all.ok_or_else(|| Error::msg("an output is not stored as floats"))
}
