//! An input file. Its header is held against its length before anything is allocated.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mvn_runtime::{DType, Role};

use super::array::{Array, Element};
use super::{npy, safetensors};
use crate::tensor::{Form, Forms, Tensor, name};

pub struct Source {
    path: PathBuf,
    file: File,
    /// Each array with the form that it takes in memory.
    arrays: BTreeMap<Role, (Array, Form)>,
}

impl Source {
    /// The file may hold any of `roles`. The first is required, and is what a lone array gives.
    pub fn open(path: &Path, roles: &[Role]) -> Result<Self> {
        Self::parse(path, roles).with_context(|| cannot_read(path))
    }

    fn parse(path: &Path, roles: &[Role]) -> Result<Self> {
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let (file, len) = (File::open(path)?, metadata.len());
        let listed = list(&file, len)?;
        let is_alone = listed.len() == 1;
        let mut arrays = BTreeMap::new();
        for array in listed {
            let role = if is_alone { roles[0] } else { role_named(&array.name, roles)? };
            let form = Form::new(dtype_in_memory(role, array.element), &array.shape)?;
            let end = array.start.saturating_add((form.len() * array.element.bytes()) as u64);
            ensure!(
                end <= len,
                "the file is cut off: it has {len} bytes, and {} of shape {:?} needs {end}",
                name(role),
                array.shape
            );
            arrays.insert(role, (array, form));
        }
        ensure!(arrays.contains_key(&roles[0]), "it has no tensor named `{}`", name(roles[0]));
        Ok(Self { path: path.to_owned(), file, arrays })
    }

    pub fn forms(&self) -> Forms {
        self.arrays.iter().map(|(&role, (_, form))| (role, form.clone())).collect()
    }

    /// Reads one of the [`forms`](Self::forms). A change of type is told in `notes`.
    pub fn read(&self, role: Role, notes: &mut Vec<String>) -> Result<Tensor> {
        let ((array, form), mut file) = (&self.arrays[&role], &self.file);
        let mut tensor = Tensor::zeros(form)?;
        let read = file.seek(SeekFrom::Start(array.start)).and_then(|_| array.read(file, &mut tensor));
        let overflows = read.with_context(|| cannot_read(&self.path))?;
        if array.element != Element::Float(form.dtype()) {
            notes.push(format!("note: {} is {}, and was converted to {}", name(role), array.element, form.dtype()));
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

fn role_named(given: &str, roles: &[Role]) -> Result<Role> {
    roles.iter().copied().find(|&role| name(role) == given).with_context(|| {
        let known = roles.iter().map(|&role| name(role)).collect::<Vec<_>>().join(", ");
        let fix = match given {
            "input" | "X" => "rename it to `x`",
            "weight" | "gamma" | "w" => "rename it to `scale`",
            "beta" | "b" => "rename it to `bias`",
            "grad" | "grad_output" | "grad_y" => "rename it to `dy`",
            "moments" | "mean" | "variance" if roles[0] == Role::X => "add --step apply to use it",
            _ => "rename or remove it",
        };
        format!("the tensor `{}` is none of {known}; {fix}", given.escape_debug())
    })
}

fn dtype_in_memory(role: Role, element: Element) -> DType {
    match (role, element) {
        (Role::GivenMoments | Role::Shards, _) => DType::F64,
        (_, Element::Float(dtype @ (DType::F16 | DType::BF16))) if role.is_elementwise() => dtype,
        _ => DType::F32,
    }
}
