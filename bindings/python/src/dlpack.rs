//! Reads a tensor through DLPack: out of a capsule, or with its library's table of C functions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{fmt, slice};

use arrayvec::ArrayVec;
use mvn_codegen::Operand;
use mvn_runtime::{DType, Role};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi::{PyObject, PyType_IsSubtype};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::name::{Access, Fit, Name};
use crate::{error, storage};

const MAX_RANK: usize = 8;

pub type Sizes = ArrayVec<usize, MAX_RANK>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "the CPU"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}

/// A tensor, apart from its memory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Form {
    pub operand: Operand,
    pub fit: Fit,
    pub dtype: DType,
    pub shape: Sizes,
    pub strides: Sizes,
}

impl Form {
    /// Row-major.
    pub fn dense(name: Name, dtype: DType, shape: &[usize]) -> PyResult<Self> {
        let shape = Sizes::try_from(shape).map_err(|_| too_many_axes(name, shape.len()))?;
        Ok(Self { operand: name.operand, fit: name.fit, dtype, strides: dense_strides(&shape), shape })
    }

    /// Whether the elements are adjacent and in row-major order.
    pub fn is_dense(&self) -> bool {
        let mut steps = self.shape.iter().zip(&self.strides).rev().filter(|&(&size, _)| size != 1);
        let end = steps.try_fold(1, |dense: usize, (&size, &stride)| (stride == dense).then(|| dense * size));
        end.is_some() || self.shape.contains(&0)
    }

    /// From the first element to the end of the last.
    fn bytes(&self) -> usize {
        let reach = |(size, stride): (&usize, &usize)| Some(size.checked_sub(1)? * stride);
        let last: Option<usize> = self.shape.iter().zip(&self.strides).map(reach).sum();
        last.map_or(0, |last| (last + 1) * self.dtype.bytes())
    }
}

fn too_many_axes(name: Name, rank: usize) -> PyErr {
    error(format!("{name} has {rank} axes; reshape it to at most {MAX_RANK}"))
}

pub fn dense_strides(shape: &[usize]) -> Sizes {
    (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
}

/// A tensor's memory, which stays valid for as long as this does.
#[derive(Clone)]
pub struct Memory<'py> {
    pub name: Name<'py>,
    pub dtype: DType,
    pub device: Device,
    pub address: usize,
    /// The bytes of the array that lie before the address, if this is a part of it.
    pub offset: usize,
    pub bytes: usize,
    pub owner: Bound<'py, PyAny>,
}

impl<'py> Memory<'py> {
    /// One of `count` equal parts.
    pub fn part(&self, name: Name<'py>, position: usize, count: usize) -> Self {
        let bytes = self.bytes / count;
        let offset = position * bytes;
        Self { name, address: self.address + offset, offset, bytes, ..self.clone() }
    }
}

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DLManagedTensorVersioned {
    major: u32,
    minor: u32,
    manager_ctx: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DLTensor,
}

#[repr(C)]
struct DLPackExchangeAPI {
    major: u32,
    minor: u32,
    previous: *const DLPackExchangeAPI,
    managed_tensor_functions: [*const c_void; 3],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut PyObject, *mut DLTensor) -> c_int;

/// Reads PyTorch's tensors without making a capsule, which takes several times as long.
pub struct Exchange {
    class: Py<PyType>,
    describe: Describe,
}

impl Exchange {
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let mut table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.as_ptr() as *const DLPackExchangeAPI;
        // SAFETY: the tables live as long as the process. Each starts with its version and a link to an older one.
        let describe = unsafe {
            while !table.is_null() && (*table).major != 1 {
                table = (*table).previous;
            }
            table.as_ref().and_then(|table| table.describe)
        };
        let describe = describe.ok_or_else(|| error(format!("{class} lacks version 1 of DLPack's exchange API")))?;
        Ok(Self { class: class.clone().unbind(), describe })
    }

    pub fn read<'py>(&self, name: Name<'py>, array: &Bound<'py, PyAny>) -> PyResult<(Form, Memory<'py>)> {
        let (form, memory) = self.describe(name, array)?.read(name, array.clone())?;
        storage::check(&memory)?;
        Ok((form, memory))
    }

    /// Gives an array's address, and adds all else that DLPack says of it to `words`. This is quicker than `read`.
    ///
    /// `None` unless it has memory that is aligned to its elements.
    pub fn glance(&self, array: &Bound<PyAny>, words: &mut Vec<u64>) -> Option<usize> {
        let tensor = self.describe(Role::X.into(), array).ok()?;
        let DLTensor { device_type, device_id, ndim, code, bits, lanes, .. } = tensor;
        words.extend([device_type, device_id, ndim, code.into(), bits.into(), lanes.into()].map(|word| word as u64));
        for values in [tensor.shape, tensor.strides] {
            words.push(values.is_null().into());
            if !values.is_null() {
                // SAFETY: DLPack gives both arrays a value for each axis.
                words.extend_from_slice(unsafe { slice::from_raw_parts(values.cast(), ndim as usize) });
            }
        }
        (!tensor.data.is_null() && tensor.address().is_multiple_of(usize::from(bits) / 8)).then(|| tensor.address())
    }

    pub fn address(&self, array: &Bound<PyAny>) -> PyResult<usize> {
        Ok(self.describe(Role::Y.into(), array)?.address())
    }

    /// The description holds until Python runs again.
    #[inline]
    fn describe(&self, name: Name, array: &Bound<PyAny>) -> PyResult<DLTensor> {
        let class = self.class.bind(array.py());
        // SAFETY: both are live classes. Unlike `isinstance`, this runs no Python, which could be slow or lie.
        if unsafe { PyType_IsSubtype(array.get_type_ptr(), class.as_type_ptr()) } == 0 {
            return Err(PyTypeError::new_err(format!("{name} is a {}; pass a {class}", array.get_type())));
        }
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the array is of the table's class.
        match unsafe { (self.describe)(array.as_ptr(), tensor.as_mut_ptr()) } {
            // SAFETY: success fills the tensor.
            0 => Ok(unsafe { tensor.assume_init() }),
            _ => Err(PyErr::fetch(array.py())),
        }
    }
}

/// The capsule is not consumed, so it keeps the memory alive and frees it.
pub fn read_capsule<'py>(name: Name<'py>, capsule: Bound<'py, PyAny>) -> PyResult<(Form, Memory<'py>)> {
    const READ_ONLY: u64 = 1;
    const COPIED: u64 = 2;
    let (tensor, flags) = contents(capsule.cast()?)?;
    if name.access == Access::Given && flags & (READ_ONLY | COPIED) != 0 {
        return Err(error(format!("{name} is read-only; pass an array that can be written, or leave it out")));
    }
    tensor.read(name, capsule.clone())
}

/// The tensor and its flags.
fn contents<'a>(capsule: &'a Bound<'_, PyCapsule>) -> PyResult<(&'a DLTensor, u64)> {
    if capsule.is_valid_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name owns a `DLManagedTensor`, which starts with the tensor.
        return Ok((unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref() }, 0));
    }
    let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
    // SAFETY: a capsule of this name owns a struct that starts with its version, and version 1 is declared above.
    unsafe {
        match managed.cast::<u32>().read() {
            1 => {
                let DLManagedTensorVersioned { tensor, flags, .. } = managed.cast().as_ref();
                Ok((tensor, *flags))
            }
            major => Err(error(format!("the array speaks DLPack {major}; only version 1 is known"))),
        }
    }
}

impl DLTensor {
    fn read<'py>(&self, name: Name<'py>, owner: Bound<'py, PyAny>) -> PyResult<(Form, Memory<'py>)> {
        let (dtype, device) = (self.dtype(name)?, self.device(name)?);
        let shape = self.sizes(name, self.shape)?;
        // Libraries give an empty tensor any strides.
        let is_dense = self.strides.is_null() || shape.contains(&0);
        let strides = if is_dense { dense_strides(&shape) } else { self.sizes(name, self.strides)? };
        let form = Form { operand: name.operand, fit: name.fit, dtype, shape, strides };
        let (address, bytes) = (self.address(), form.bytes());
        if self.data.is_null() && bytes > 0 {
            return Err(error(format!("{name} has no memory; pass a tensor that holds its values")));
        }
        Ok((form, Memory { name, dtype, device, address, offset: 0, bytes, owner }))
    }

    fn address(&self) -> usize {
        self.data.expose_provenance() + self.byte_offset as usize
    }

    fn dtype(&self, name: Name) -> PyResult<DType> {
        Ok(match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => DType::I8,
            // The second is bool.
            (1 | 6, 8, 1) => DType::U8,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (2, 64, 1) => DType::F64,
            (4, 16, 1) => DType::BF16,
            (10, 8, 1) => DType::F8E4M3,
            (12, 8, 1) => DType::F8E5M2,
            _ => return Err(error(format!("{name} has a type that mvn does not take; use f16, bf16 or f32"))),
        })
    }

    fn device(&self, name: Name) -> PyResult<Device> {
        const CPU: i32 = 1;
        const CUDA: i32 = 2;
        const PINNED: i32 = 3;
        const MANAGED: i32 = 13;
        match self.device_type {
            CPU | PINNED => Ok(Device::Cpu),
            CUDA | MANAGED => Ok(Device::Cuda(self.device_id as usize)),
            other => Err(error(format!("{name} is on a device of DLPack type {other}; use the CPU or an NVIDIA GPU"))),
        }
    }

    /// `values` is the tensor's shape or its strides.
    #[inline]
    fn sizes(&self, name: Name, values: *const i64) -> PyResult<Sizes> {
        let (rank, mut sizes) = (self.ndim as usize, Sizes::new());
        if rank > MAX_RANK {
            return Err(too_many_axes(name, rank));
        }
        for axis in 0..rank {
            // SAFETY: DLPack gives both arrays a value for each axis.
            let size = usize::try_from(unsafe { values.add(axis).read() });
            sizes.push(size.map_err(|_| error(format!("{name} has a negative stride; pass a copy of it")))?);
        }
        Ok(sizes)
    }
}
