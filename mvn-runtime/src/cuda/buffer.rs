//! Device memory as arguments: cudarc's slices and views, and raw pointers.

use std::marker::PhantomData;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, SyncOnDrop};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};

use crate::sealed::Sealed;
use crate::{Buffer, Element, Input, Mask, Output};

/// A borrowed cudarc slice or view.
pub struct DeviceBuffer<'a> {
    memory: Borrowed<'a>,
    bytes: usize,
}

enum Borrowed<'a> {
    Shared(&'a dyn Readable),
    Unique(&'a mut dyn Writable),
}

/// `DevicePtr` without its element type. Anyone may implement that trait, so only cudarc's own types get this one.
trait Readable {
    fn context(&self) -> &CudaContext;
    fn read_on<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

trait Writable: Readable {
    fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

impl DeviceBuffer<'_> {
    pub(super) fn context(&self) -> &CudaContext {
        match &self.memory {
            Borrowed::Shared(memory) => memory.context(),
            Borrowed::Unique(memory) => memory.context(),
        }
    }

    /// The address, and a guard to hold until the launch is queued, which orders other streams after it.
    pub(super) fn use_on<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        match &mut self.memory {
            Borrowed::Shared(memory) => memory.read_on(stream),
            Borrowed::Unique(memory) => memory.write_on(stream),
        }
    }
}

impl Sealed for DeviceBuffer<'_> {}

impl Buffer for DeviceBuffer<'_> {
    #[inline]
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn is_writable(&self) -> bool {
        matches!(self.memory, Borrowed::Unique(_))
    }
}

macro_rules! inputs {
    ($($memory:ty),+) => {$(
        impl<T> Readable for $memory {
            fn context(&self) -> &CudaContext {
                DeviceSlice::stream(self).context()
            }

            fn read_on<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr(stream)
            }
        }

        impl<'a, T: Element> Input<DeviceBuffer<'a>> for &'a $memory {
            type Element = T;

            #[inline]
            fn into_input(self) -> DeviceBuffer<'a> {
                DeviceBuffer { bytes: self.num_bytes(), memory: Borrowed::Shared(self) }
            }
        }
    )+};
}

macro_rules! outputs {
    ($($memory:ty),+) => {$(
        impl<T> Writable for $memory {
            fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr_mut(stream)
            }
        }

        impl<'a, T: Element> Output<DeviceBuffer<'a>> for &'a mut $memory {
            type Element = T;

            #[inline]
            fn into_output(self) -> DeviceBuffer<'a> {
                DeviceBuffer { bytes: self.num_bytes(), memory: Borrowed::Unique(self) }
            }
        }
    )+};
}

macro_rules! masks {
    ($($memory:ty),+) => {$(
        impl<'a> Mask<DeviceBuffer<'a>> for &'a $memory {
            #[inline]
            fn into_mask(self) -> DeviceBuffer<'a> {
                DeviceBuffer { bytes: self.num_bytes(), memory: Borrowed::Shared(self) }
            }
        }
    )+};
}

inputs!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
outputs!(CudaSlice<T>, CudaViewMut<'_, T>);
masks!(CudaSlice<bool>, CudaView<'_, bool>, CudaViewMut<'_, bool>);

/// A device pointer and a length, for [`Prepared::launch_raw`](super::Prepared::launch_raw).
#[derive(Clone, Copy, Debug)]
pub struct Raw<T> {
    buffer: RawBuffer,
    element: PhantomData<T>,
}

impl<T: Element> Raw<T> {
    /// `len` elements at `address`. Nothing is checked until a launch.
    #[inline]
    pub fn new(address: u64, len: usize) -> Self {
        Self { buffer: RawBuffer { address, bytes: len.saturating_mul(size_of::<T>()) }, element: PhantomData }
    }
}

/// Device memory that the caller vouches for.
#[derive(Clone, Copy, Debug)]
pub struct RawBuffer {
    pub(super) address: u64,
    bytes: usize,
}

impl Sealed for RawBuffer {}

impl Buffer for RawBuffer {
    #[inline]
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn is_writable(&self) -> bool {
        true
    }
}

impl<T: Element> Input<RawBuffer> for Raw<T> {
    type Element = T;

    #[inline]
    fn into_input(self) -> RawBuffer {
        self.buffer
    }
}

impl<T: Element> Output<RawBuffer> for Raw<T> {
    type Element = T;

    #[inline]
    fn into_output(self) -> RawBuffer {
        self.buffer
    }
}
