//! An input file. Its header is held against its length before anything is allocated.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mvn_codegen::Operand;
use mvn_runtime::{DType, Role};

use super::array::{Array, Element};
use super::{npy, safetensors};
use crate::options::Options;
use crate::tensor::{Form, Forms, Tensor};

pub struct Source {
    path: PathBuf,
    file: File,
    /// Each array with its operand's name, and the form that it takes in memory.
    arrays: BTreeMap<Operand, (Array, String, Form)>,
}

impl Source {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        Self::parse(path, options).with_context(|| cannot_read(path))
    }

    fn parse(path: &Path, options: &Options) -> Result<Self> {
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let (file, len) = (File::open(path)?, metadata.len());
        let listed = list(&file, len)?;
        let operands = options.identify(&listed.iter().map(|array| array.name.as_deref()).collect::<Vec<_>>())?;
        let mut arrays = BTreeMap::new();
        for (array, operand) in listed.into_iter().zip(operands) {
            let name = options.name(operand).to_owned();
            let form = Form::new(dtype_in_memory(options.role(operand), array.element), &array.shape)?;
            let end = array.start.saturating_add((form.len() * array.element.bytes()) as u64);
            ensure!(
                end <= len,
                "the file is cut off: it has {len} bytes, and {name} of shape {:?} needs {end}",
                array.shape
            );
            arrays.insert(operand, (array, name, form));
        }
        Ok(Self { path: path.to_owned(), file, arrays })
    }

    pub fn forms(&self) -> Forms {
        self.arrays.iter().map(|(&operand, (.., form))| (operand, form.clone())).collect()
    }

    /// Reads one of the [`forms`](Self::forms). A change of type is told in `notes`.
    pub fn read(&self, operand: Operand, notes: &mut Vec<String>) -> Result<Tensor> {
        let ((array, name, form), mut file) = (&self.arrays[&operand], &self.file);
        let mut tensor = Tensor::zeros(form)?;
        let read = file.seek(SeekFrom::Start(array.start)).and_then(|_| array.read(file, &mut tensor));
        let overflows = read.with_context(|| cannot_read(&self.path))?;
        if array.element != Element::Float(form.dtype()) && form.dtype() != DType::U8 {
            notes.push(format!("note: {name} is {}, and was converted to {}", array.element, form.dtype()));
        }
        if overflows > 0 {
            notes.push(format!("note: {overflows} of its values are too large for {}, and are infinite", form.dtype()));
        }
        Ok(tensor)
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// The format is told by the first bytes, not by the file's name.
fn list(mut file: &File, len: u64) -> Result<Vec<Array>> {
    let mut start = [0; safetensors::PREFIX + 1];
    ensure!(len >= start.len() as u64, "the file is cut off: it has only {len} bytes");
    file.read_exact(&mut start)?;
    file.rewind()?;
    match start {
        _ if start.starts_with(npy::MAGIC) => Ok(vec![npy::array(file)?]),
        [b'P', b'K', 3, 4, ..] => bail!("it is a zip archive, as .npz and .pt files are; save .npy or .safetensors"),
        [.., b'{'] => safetensors::arrays(file, len),
        _ => bail!("it is neither a .npy nor a .safetensors file"),
    }
}

/// Only a formula takes masks.
fn dtype_in_memory(role: Option<Role>, element: Element) -> DType {
    match (role, element) {
        (Some(Role::GivenMoments | Role::Shards), _) => DType::F64,
        (_, Element::Float(dtype @ (DType::F16 | DType::BF16))) if role.is_none_or(Role::is_elementwise) => dtype,
        (None, Element::Bool | Element::Integer { signed: false, bytes: 1 }) => DType::U8,
        _ => DType::F32,
    }
}
