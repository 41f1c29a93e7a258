//! Every function and method, by its signature.

use std::sync::Arc;

use mvn_runtime::cuda::{self, DeviceBuffer, Raw, RawBuffer, WithWorkspace};
use mvn_runtime::cudarc::driver::sys::CUstream;
use mvn_runtime::cudarc::driver::{CudaContext, CudaStream};
use mvn_runtime::sim::{self, Report, Traffic};
use mvn_runtime::{Activation, Args, Buffer, Cpu, DType, Device, Gpu, HostBuffer, Input, Layout, Norm, Output, Role};
use mvn_runtime::{Element, Simulator, SpecError, Step, cpu};

type Result<T> = std::result::Result<T, mvn_runtime::Error>;

macro_rules! signatures {
    ($($($function:path),+ => $type:ty;)+) => {$($(let _: $type = $function;)+)+};
}

const _: () = {
    signatures! {
        Norm::axes => fn(&[isize]) -> Norm;
        Norm::layer, Norm::rms, Norm::instance => fn() -> Norm;
        Norm::group => fn(usize) -> Norm;
        Norm::channel_axis => fn(Norm, isize) -> Norm;
        Norm::mean, Norm::variance, Norm::epsilon_outside, Norm::round_before_scale => fn(Norm, bool) -> Norm;
        Norm::nan_to_zero, Norm::batch_invariant => fn(Norm, bool) -> Norm;
        Norm::scale_offset => fn(Norm, f32) -> Norm;
        Norm::activation => fn(Norm, Activation) -> Norm;
        Norm::activation => fn(Norm, Option<Activation>) -> Norm;
        Norm::step => fn(Norm, Step) -> Norm;
        Norm::block => fn(Norm, u32) -> Norm;
        Norm::block => fn(Norm, Option<u32>) -> Norm;
        Norm::ptx => fn(&Norm, &Gpu, &Layout) -> Result<String>;
        Norm::prepare => fn(&Norm, &Cpu, &Layout) -> Result<cpu::Prepared>;
        Norm::prepare => fn(&Norm, &Simulator, &Layout) -> Result<sim::Prepared>;
        Norm::prepare => fn(&Norm, &Arc<CudaContext>, &Layout) -> Result<cuda::Prepared>;

        Layout::new => fn(DType, &[usize]) -> Layout;
        Layout::scale, Layout::bias, Layout::residual, Layout::dy, Layout::dsum => fn(Layout, DType, &[usize]) -> Layout;
        Layout::sum, Layout::y, Layout::dx, Layout::dscale, Layout::dbias => fn(Layout, DType) -> Layout;
        Layout::out_scale, Layout::mean, Layout::rstd => fn(Layout) -> Layout;
        Layout::strides => fn(Layout, Role, &[usize]) -> Layout;

        Activation::default_alpha => fn(Activation) -> Option<f32>;
        Role::is_output, Role::is_elementwise => fn(Role) -> bool;
        Role::in_place_output => fn(Role) -> Option<Role>;
        Gpu::typical => fn(u32) -> std::result::Result<Gpu, SpecError>;

        cpu::Prepared::run => fn(&cpu::Prepared, Args<HostBuffer>) -> Result<()>;

        Simulator::new => fn(Gpu) -> sim::Simulator;
        Simulator::seed => fn(Simulator, u64) -> Simulator;
        sim::Prepared::run => fn(&sim::Prepared, Args<HostBuffer>) -> Result<Report>;
        Report::kernels => fn(&Report) -> &[String];
        Report::traffic => fn(&Report, Role) -> &Traffic;
        Traffic::bytes_loaded, Traffic::bytes_stored => fn(&Traffic) -> u64;

        cuda::open => fn(usize) -> Result<Arc<CudaContext>>;
        cuda::describe => fn(&CudaContext) -> Result<Gpu>;
        cuda::Prepared::workspace_bytes => fn(&cuda::Prepared, Option<usize>, Option<usize>) -> Result<usize>;
        cuda::Prepared::with_workspace => fn(cuda::Prepared, &Arc<CudaStream>) -> Result<WithWorkspace>;
        cuda::Prepared::with_workspace_for =>
            fn(cuda::Prepared, &Arc<CudaStream>, Option<usize>, Option<usize>) -> Result<WithWorkspace>;
        cuda::Prepared::launch => fn(&cuda::Prepared, &CudaStream, Args<DeviceBuffer>) -> Result<()>;
        cuda::Prepared::launch_raw => unsafe fn(&cuda::Prepared, CUstream, Args<RawBuffer>) -> Result<()>;
        WithWorkspace::launch => for<'a> fn(&'a mut WithWorkspace, &CudaStream, Args<DeviceBuffer<'a>>) -> Result<()>;
    }
    let _: cpu::Cpu = Cpu;
};

/// These must ask no more of their type parameters than they did.
#[expect(dead_code, reason = "it only has to compile")]
fn generic<B: Buffer, I: Input<B>, O: Output<B>, D: Device, T: Element>() {
    signatures! {
        Norm::prepare::<D> => fn(&Norm, &D, &Layout) -> Result<D::Prepared>;
        Raw::<T>::new => fn(u64, usize) -> Raw<T>;
        Args::new, Args::default => fn() -> Args<B>;
        Args::x, Args::residual, Args::scale, Args::bias, Args::out_scale, Args::shards => fn(Args<B>, I) -> Args<B>;
        Args::given_moments, Args::given_mean, Args::given_variance, Args::given_rstd => fn(Args<B>, I) -> Args<B>;
        Args::dy, Args::dsum => fn(Args<B>, I) -> Args<B>;
        Args::y, Args::sum, Args::mean, Args::rstd, Args::row_scale, Args::moments => fn(Args<B>, O) -> Args<B>;
        Args::dx, Args::dscale, Args::dbias, Args::workspace => fn(Args<B>, O) -> Args<B>;
        Args::x_in_place, Args::residual_in_place => fn(Args<B>, O) -> Args<B>;
        Args::epsilon, Args::alpha => fn(Args<B>, f32) -> Args<B>;
        Args::batch, Args::len => fn(Args<B>, usize) -> Args<B>;
    }
    let _: [DType; 2] = [I::Element::DTYPE, O::Element::DTYPE];
}

#[expect(dead_code, reason = "it only has to compile")]
fn untyped<B: Buffer, I: Input<B, Element = u8>, O: Output<B, Element = u8>>() {
    signatures! {
        Args::input_bytes => fn(Args<B>, Role, DType, I) -> Args<B>;
        Args::output_bytes => fn(Args<B>, Role, DType, O) -> Args<B>;
    }
}
