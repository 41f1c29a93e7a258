//! Calls on host memory.

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};
use candle_core::{CpuStorage, Error, Result, Storage, bail};
use mvn_runtime::__private::Argument;
use mvn_runtime::{Cpu, DType, Input as _, Output as _, cpu};

use crate::cache::Cache;
use crate::call::{Call, Input};
use crate::graph::Computed;
use crate::signature::{Output, Prepared, Signature};

static PREPARED: Cache<Signature, Prepared<cpu::Prepared>> = Cache::new();

pub(crate) fn run(call: &Call) -> Result<Vec<Computed>> {
    let prepared = PREPARED.get(call.signature, || call.signature.prepare(&Cpu))?;
    let mut results: Vec<_> = prepared.outputs.iter().map(|output| allocate(output, call)).collect();
    let mut args = call.numbers();
    for input in call.inputs {
        args.put(call.signature.operand(input.name)?, Argument::Tensor(input.dtype, bytes(input)?.into_input()));
    }
    for (output, (storage, _)) in prepared.outputs.iter().zip(&mut results) {
        args.put(output.operand, Argument::Tensor(output.dtype, bytes_mut(storage).into_output()));
    }
    prepared.operation.run(args).map_err(Error::wrap)?;
    Ok(results)
}

fn allocate(output: &Output, call: &Call) -> Computed {
    let shape = call.batch.restore(&output.shape);
    let storage = match output.dtype {
        DType::F8E4M3 => CpuStorage::F8E4M3(zeroed_vec(shape.elem_count())),
        DType::F16 => CpuStorage::F16(zeroed_vec(shape.elem_count())),
        DType::BF16 => CpuStorage::BF16(zeroed_vec(shape.elem_count())),
        _ => CpuStorage::F32(zeroed_vec(shape.elem_count())),
    };
    (Storage::Cpu(storage), shape)
}

fn bytes<'a>(input: &'a Input) -> Result<&'a [u8]> {
    let all: &[u8] = match input.storage {
        Storage::Cpu(CpuStorage::U8(values)) => values,
        Storage::Cpu(CpuStorage::F16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::F32(values)) => cast_slice(values),
        _ => bail!("{} is not stored as floats or a mask on the CPU", input.name),
    };
    Ok(&all[all.len().min(input.offset)..])
}

fn bytes_mut(allocated: &mut Storage) -> &mut [u8] {
    match allocated {
        Storage::Cpu(CpuStorage::F8E4M3(values)) => cast_slice_mut(values),
        Storage::Cpu(CpuStorage::F16(values)) => cast_slice_mut(values),
        Storage::Cpu(CpuStorage::BF16(values)) => cast_slice_mut(values),
        Storage::Cpu(CpuStorage::F32(values)) => cast_slice_mut(values),
        _ => &mut [],
    }
}
