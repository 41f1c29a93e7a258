//! PyTorch lets a storage shrink under its tensors, as FSDP does to free a weight, and DLPack does not tell.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::with_exposed_provenance;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::Memory;
use crate::error;
use crate::name::Access;

/// A function of PyTorch's stable C interface. It takes the address of an `at::Tensor`, which is one pointer.
type Query = unsafe extern "C" fn(*const *const c_void, *mut i64) -> i32;

/// Refuses the memory of a PyTorch tensor that reaches beyond its storage.
pub fn check(&Memory { name, dtype, offset, bytes, ref owner, .. }: &Memory) -> PyResult<()> {
    if name.access == Access::Fresh || bytes == 0 {
        return Ok(());
    }
    let [skipped, held] = match ask_in_c(owner)? {
        Some(answers) => answers,
        None => [owner.call_method0("storage_offset")?.extract()?, owner.call_method0("untyped_storage")?.len()?],
    };
    match skipped * dtype.bytes() + offset + bytes {
        needed if needed > held => Err(error(format!(
            "{name} needs {needed} bytes, but its storage has {held}; pass a tensor that holds its values"
        ))),
        _ => Ok(()),
    }
}

/// The elements before the tensor in its storage, and that storage's bytes. Its methods take several times as long.
fn ask_in_c(tensor: &Bound<PyAny>) -> PyResult<Option<[usize; 2]>> {
    static QUERIES: PyOnceLock<Option<[usize; 2]>> = PyOnceLock::new();
    let python = tensor.py();
    let find = || python.import("mvnorm.torch._storage")?.call_method0("queries")?.extract();
    let Some(queries) = *QUERIES.get_or_try_init(python, find)? else { return Ok(None) };
    let implementation = with_exposed_provenance(tensor.getattr(intern!(python, "_cdata"))?.extract()?);
    let ask = |query: usize| {
        let mut answer = 0;
        // SAFETY: the address is that of such a function. It only reads the tensor, which `tensor` keeps alive.
        let status =
            unsafe { transmute::<*const c_void, Query>(with_exposed_provenance(query))(&implementation, &mut answer) };
        (status == 0).then_some(answer as usize)
    };
    Ok(ask(queries[0]).zip(ask(queries[1])).map(Into::into))
}
