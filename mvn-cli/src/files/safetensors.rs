//! The safetensors format: the header's length, the header in JSON, and the arrays.
//!
//! The library parses, validates and prints the header. Its own reader and writer want the whole file in memory, or
//! choose the file's permissions.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{BufReader, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use mvn_runtime::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::array::{Array, Element};
use crate::tensor::Tensor;

/// The bytes before the header.
pub const PREFIX: usize = size_of::<u64>();

const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::I8, DType::I8),
];

pub fn arrays(mut file: &File, file_len: u64) -> Result<Vec<Array>> {
    let mut prefix = [0; PREFIX];
    file.read_exact(&mut prefix)?;
    let header_len = u64::from_le_bytes(prefix);
    let data_start = header_len.saturating_add(PREFIX as u64);
    ensure!(
        data_start <= file_len,
        "the file is cut off: it has {file_len} bytes, and claims a header of {header_len}"
    );
    let metadata: Metadata = serde_json::from_reader(BufReader::new(file.take(header_len)))
        .map_err(|error| anyhow!("its header is damaged: {error}"))?;

    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let array = |(name, info): (String, &TensorInfo)| {
        let element = element(info.dtype).with_context(|| format!("`{name}` is {}; save it as F32", info.dtype))?;
        let start = data_start.saturating_add(info.data_offsets.0 as u64);
        Ok(Array {
            name: Some(name),
            element,
            shape: info.shape.clone(),
            start,
            big_endian: false,
            fortran_order: false,
        })
    };
    tensors.into_iter().map(array).collect()
}

fn element(dtype: Dtype) -> Option<Element> {
    let bytes = dtype.bitsize() / 8;
    match dtype {
        Dtype::BOOL => Some(Element::Bool),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Some(Element::Integer { signed: true, bytes }),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Some(Element::Integer { signed: false, bytes }),
        _ => DTYPES.iter().find(|(theirs, _)| *theirs == dtype).map(|&(_, ours)| Element::Float(ours)),
    }
}

pub fn write(mut file: impl Write, mut tensors: Vec<(&str, &Tensor)>) -> Result<()> {
    // With the widest first, each tensor is aligned for readers that map the file.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.form.dtype().bytes()));
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, Tensor { form, .. }) in &tensors {
        ensure!(*name != "__metadata__", "safetensors reserves the name {name}; rename that output");
        let dtype = DTYPES.iter().find(|(_, ours)| *ours == form.dtype()).map_or(Dtype::U8, |&(theirs, _)| theirs);
        let data_offsets = (end, end + form.bytes());
        infos.push(((*name).to_owned(), TensorInfo { dtype, shape: form.shape().to_vec(), data_offsets }));
        end = data_offsets.1;
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, infos)?)?;
    header.resize(header.len().next_multiple_of(PREFIX), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    Ok(tensors.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))?)
}
