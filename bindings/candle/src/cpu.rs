//! Calls on host memory.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};
use candle_core::{CpuStorage, DType, Error, Result, Storage, bail};
use mvn_runtime::{Cpu, cpu::Prepared};

use crate::cache::Cache;
use crate::call::{Call, Input, Output, PerOutput};
use crate::signature::{Signature, dtype_of};

static PREPARED: Cache<Signature, Prepared> = Cache::new();

pub(crate) fn prepared(signature: &Signature) -> Result<Arc<Prepared>> {
    PREPARED.get(signature, || signature.prepare(&Cpu))
}

pub(crate) fn run(call: &Call) -> Result<PerOutput<Storage>> {
    let prepared = prepared(call.signature)?;
    let mut results: PerOutput<_> = call.outputs.iter().map(allocate).collect();
    let mut args = call.numbers();
    for input in call.inputs {
        args = args.input_bytes(input.role, input.dtype, bytes(input)?);
    }
    for (output, result) in call.outputs.iter().zip(&mut results) {
        args = args.output_bytes(output.role, dtype_of(output.role, output.dtype)?, bytes_mut(result));
    }
    prepared.run(args).map_err(Error::wrap)?;
    Ok(results)
}

fn allocate(output: &Output) -> Storage {
    Storage::Cpu(match output.dtype {
        DType::F16 => CpuStorage::F16(zeroed_vec(output.len)),
        DType::BF16 => CpuStorage::BF16(zeroed_vec(output.len)),
        _ => CpuStorage::F32(zeroed_vec(output.len)),
    })
}

fn bytes<'a>(input: &'a Input) -> Result<&'a [u8]> {
    let all: &[u8] = match &*input.storage {
        Storage::Cpu(CpuStorage::F16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::F32(values)) => cast_slice(values),
        _ => bail!("{} is not stored as floats on the CPU", input.role),
    };
    Ok(&all[all.len().min(input.offset * input.dtype.bytes())..])
}

fn bytes_mut(allocated: &mut Storage) -> &mut [u8] {
    match allocated {
        Storage::Cpu(CpuStorage::F16(values)) => cast_slice_mut(values),
        Storage::Cpu(CpuStorage::BF16(values)) => cast_slice_mut(values),
        Storage::Cpu(CpuStorage::F32(values)) => cast_slice_mut(values),
        _ => &mut [],
    }
}
