//! NumPy's format: one array.

use std::fs::File;
use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mvn_runtime::DType;
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};

use super::array::{Array, Element};
use crate::tensor::Tensor;

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy refuses longer headers too.
const LONGEST_HEADER: u32 = 10_000;
/// An array of numbers has two in its header, and one of records has more.
const MOST_BRACKETS: usize = 8;

const CUT_OFF: &str = "the file is cut off inside its header";

pub fn array(mut file: &File) -> Result<Array> {
    screen_header(file)?;
    file.rewind()?;
    let header = NpyHeader::from_reader(file).map_err(|error| {
        // A syntax error goes on to quote the header over several lines.
        anyhow!(
            "its header is damaged: {}",
            error.to_string().split("-->").next().unwrap_or_default().trim_end_matches([' ', ':'])
        )
    })?;
    let described = match header.dtype() {
        npyz::DType::Plain(descr) => element(&descr).map(|element| (element, descr.endianness())),
        _ => None,
    };
    let Some((element, endianness)) = described else {
        bail!("its elements are {}; save it as floats of up to 64 bits, or integers", header.dtype().descr());
    };
    Ok(Array {
        name: None,
        element,
        shape: header.shape().iter().map(|&size| usize::try_from(size)).collect::<Result<_, _>>()?,
        start: file.stream_position()?,
        big_endian: endianness == Endianness::Big,
        fortran_order: header.order() == Order::Fortran,
    })
}

/// The library allocates whatever length a header claims, and takes exponential time to parse nested brackets.
fn screen_header(mut file: &File) -> Result<()> {
    let (mut version, mut len) = ([0; MAGIC.len() + 2], [0; 4]);
    file.read_exact(&mut version)?;
    file.read_exact(&mut len[..if version[MAGIC.len()] == 1 { 2 } else { 4 }]).ok().context(CUT_OFF)?;
    let len = u32::from_le_bytes(len);
    ensure!(len <= LONGEST_HEADER, "its header is damaged: it claims to have {len} bytes");
    let mut text = vec![0; len as usize];
    file.read_exact(&mut text).ok().context(CUT_OFF)?;
    let brackets = text.iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(brackets <= MOST_BRACKETS, "its elements are records; save it as floats of up to 64 bits, or integers");
    Ok(())
}

fn element(descr: &TypeStr) -> Option<Element> {
    Some(match (descr.type_char(), descr.num_bytes()?) {
        (TypeChar::Float, 2) => Element::Float(DType::F16),
        (TypeChar::Float, 4) => Element::Float(DType::F32),
        (TypeChar::Float, 8) => Element::Float(DType::F64),
        (TypeChar::Int, bytes @ 1..=8) => Element::Integer { signed: true, bytes },
        (TypeChar::Uint, bytes @ 1..=8) => Element::Integer { signed: false, bytes },
        (TypeChar::Bool, 1) => Element::Bool,
        _ => return None,
    })
}

/// NumPy's name for a type.
pub fn descr(dtype: DType) -> Result<TypeStr> {
    let descr = match dtype {
        DType::F16 => "<f2",
        DType::F32 => "<f4",
        DType::F64 => "<f8",
        DType::I8 => "|i1",
        _ => bail!("a .npy file cannot hold {dtype}; write a .safetensors file, or make the output f32"),
    };
    Ok(descr.parse()?)
}

pub fn write(mut file: impl Write, tensor: &Tensor) -> Result<()> {
    let shape: Vec<_> = tensor.form.shape().iter().map(|&size| size as u64).collect();
    let dtype = npyz::DType::Plain(descr(tensor.form.dtype())?);
    WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(&mut file).write_header_only()?;
    Ok(file.write_all(tensor.bytes())?)
}
