//! Element types, and what can be passed as a tensor.

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use mvn_codegen::DType;

use crate::sealed::Sealed;

/// A Rust type that a tensor can hold.
pub trait Element: Pod + Send + Sync + Sealed {
    /// Its name in a layout.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),+) => {$(
        impl Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f16: F16, bf16: BF16, f32: F32, f64: F64, F8E4M3: F8E4M3, F8E5M2: F8E5M2, i8: I8, u8: U8);

/// A kind of memory: [`HostBuffer`], [`DeviceBuffer`](crate::cuda::DeviceBuffer) or [`RawBuffer`](crate::cuda::RawBuffer).
///
/// The call that takes the [`Args`](crate::Args) settles which, so it seldom needs naming.
pub trait Buffer: Sealed {
    #[doc(hidden)]
    fn bytes(&self) -> usize;
    #[doc(hidden)]
    fn is_writable(&self) -> bool;
}

/// What a call can read: a reference to a slice, array or `Vec`, or to a cudarc slice or view; or a raw pointer.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read by this call",
    note = "the CPU and the simulator take `&[T]`, `&[T; N]` or `&Vec<T>`; a launch takes `&CudaSlice<T>` or a view"
)]
pub trait Input<B: Buffer> {
    /// The type of its elements.
    type Element: Element;

    #[doc(hidden)]
    fn into_input(self) -> B;
}

/// What a call can write: like an [`Input`], but by mutable reference.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be written by this call",
    note = "pass it by `&mut`: a slice, array or `Vec` to the CPU and the simulator, a `CudaSlice` or view to a launch"
)]
pub trait Output<B: Buffer> {
    /// The type of its elements.
    type Element: Element;

    #[doc(hidden)]
    fn into_output(self) -> B;
}

/// What a call can read as a mask: an [`Input`] of `u8`, or the same with `bool` in its place.
// With an `Input` for `bool`, callers could no longer leave the type of a buffer's elements to inference.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read as a mask by this call",
    note = "a mask is passed like any other input, and its elements are `bool` or `u8`"
)]
pub trait Mask<B: Buffer> {
    #[doc(hidden)]
    fn into_mask(self) -> B;
}

impl<B: Buffer, T: Input<B, Element = u8>> Mask<B> for T {
    #[inline]
    fn into_mask(self) -> B {
        self.into_input()
    }
}

/// Borrowed host memory.
#[derive(Debug)]
pub struct HostBuffer<'a>(pub(crate) Borrowed<'a>);

#[derive(Debug)]
pub(crate) enum Borrowed<'a> {
    Shared(&'a [u8]),
    Unique(&'a mut [u8]),
}

impl HostBuffer<'_> {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        match &self.0 {
            Borrowed::Shared(bytes) => bytes,
            Borrowed::Unique(bytes) => bytes,
        }
    }
}

impl Sealed for HostBuffer<'_> {}

impl Buffer for HostBuffer<'_> {
    fn bytes(&self) -> usize {
        self.as_bytes().len()
    }

    fn is_writable(&self) -> bool {
        matches!(self.0, Borrowed::Unique(_))
    }
}

macro_rules! host_containers {
    ($($container:ty, $mask:ty $(, const $len:ident)?;)+) => {$(
        impl<'a, T: Element $(, const $len: usize)?> Input<HostBuffer<'a>> for &'a $container {
            type Element = T;

            fn into_input(self) -> HostBuffer<'a> {
                HostBuffer(Borrowed::Shared(bytemuck::cast_slice(&self[..])))
            }
        }

        impl<'a $(, const $len: usize)?> Mask<HostBuffer<'a>> for &'a $mask {
            fn into_mask(self) -> HostBuffer<'a> {
                HostBuffer(Borrowed::Shared(bytemuck::cast_slice(&self[..])))
            }
        }

        impl<'a, T: Element $(, const $len: usize)?> Output<HostBuffer<'a>> for &'a mut $container {
            type Element = T;

            fn into_output(self) -> HostBuffer<'a> {
                HostBuffer(Borrowed::Unique(bytemuck::cast_slice_mut(&mut self[..])))
            }
        }
    )+};
}

host_containers! {
    [T], [bool];
    [T; N], [bool; N], const N;
    Vec<T>, Vec<bool>;
}
