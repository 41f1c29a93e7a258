//! The traits of every type, the automatic ones included.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use mvn_runtime::cuda::{self, DeviceBuffer, Raw, RawBuffer, WithWorkspace};
use mvn_runtime::cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DriverError};
use mvn_runtime::sim::{self, Fault, FaultKind, Report, Site, Traffic};
use mvn_runtime::{Activation, Args, Buffer, Cpu, DType, Element, Error, Gpu, HostBuffer, Input, Layout, Norm, Output};
use mvn_runtime::{Role, Simulator, SpecError, Step, cpu};

macro_rules! implements {
    ($($($type:ty),+ => $bounds:tt;)+) => {$($(implements!(@one $type, $bounds);)+)+};
    (@one $type:ty, [$($bounds:tt)+]) => {
        const _: fn() = {
            fn check<T: $($bounds)+>() {}
            check::<$type>
        };
    };
}

trait Plain: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static {}
impl<T: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static> Plain for T {}

implements! {
    Activation, DType, Role => [Plain + Copy + Ord + Hash + Display + FromStr<Err = SpecError>];
    Step, Gpu, FaultKind => [Plain + Copy + Eq + Hash];
    Norm, Layout => [Plain + Eq + Hash];
    Cpu, Simulator, Raw<f32>, RawBuffer => [Plain + Copy];
    Cpu, Simulator, Step, Report, Traffic => [Default];
    cpu::Prepared, sim::Prepared, cuda::Prepared, Report => [Plain];
    Fault, Site, Traffic => [Plain + Eq];
    Site, FaultKind => [Display];
    Error, SpecError, Fault => [Plain + PartialEq + std::error::Error];
    Error => [From<SpecError> + From<DriverError>];
    WithWorkspace, HostBuffer<'static>, Args<HostBuffer<'static>>, Args<RawBuffer> => [Debug + Send + Sync + Unpin];
    HostBuffer<'static>, DeviceBuffer<'static>, RawBuffer => [Buffer];
}

#[expect(dead_code, reason = "it only has to compile")]
fn buffers<'a, T: Element, const N: usize>(_: &'a T) {
    fn element<T: bytemuck::Pod + Send + Sync>() {}
    fn input<B: Buffer, T, I: Input<B, Element = T>>() {}
    fn output<B: Buffer, T, O: Output<B, Element = T>>() {}
    element::<T>();
    input::<HostBuffer<'a>, T, &'a [T]>();
    input::<HostBuffer<'a>, T, &'a [T; N]>();
    input::<HostBuffer<'a>, T, &'a Vec<T>>();
    output::<HostBuffer<'a>, T, &'a mut [T]>();
    output::<HostBuffer<'a>, T, &'a mut [T; N]>();
    output::<HostBuffer<'a>, T, &'a mut Vec<T>>();
    input::<DeviceBuffer<'a>, T, &'a CudaSlice<T>>();
    input::<DeviceBuffer<'a>, T, &'a CudaView<'a, T>>();
    input::<DeviceBuffer<'a>, T, &'a CudaViewMut<'a, T>>();
    output::<DeviceBuffer<'a>, T, &'a mut CudaSlice<T>>();
    output::<DeviceBuffer<'a>, T, &'a mut CudaViewMut<'a, T>>();
    input::<RawBuffer, T, Raw<T>>();
    output::<RawBuffer, T, Raw<T>>();
}
