//! Every key of the macro, and the items that it writes.

use std::sync::Arc;

use mvn_runtime::cuda::Raw;
use mvn_runtime::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use mvn_runtime::{Error, Layout, Norm, Simulator, mvn_kernel, sim};

mvn_kernel! {
    struct Open { norm: layer, dtype: f32, arch: sm_90 }
    struct Fused {
        norm: rms, dtype: bf16, len: 8, scale: true, bias: f32, residual: f32, sum: f32, out_dtype: f8e4m3,
        out_scale: given, stats: true, in_place: residual, epsilon_outside: true, scale_offset: 1.0,
        round_before_scale: true, activation: leaky_relu, nan_to_zero: true, batch_invariant: true, block: 64,
        arch: [sm_90],
    }
    struct Strided {
        axes: [1], dtype: f16, shape: [2, 4], scale: [4], bias: [4], residual: true, sum: true, mean: true,
        variance: false, step: normalize, x_strides: [8, 1], y_strides: [8, 1], scale_strides: [2], bias_strides: [2],
        residual_strides: [8, 1], sum_strides: [8, 1], arch: sm_90,
    }
    struct Backward {
        norm: group, groups: 2, channel_axis: -1, dtype: f32, shape: [2, 4], scale: true, bias: true, residual: true,
        step: backward, dy: f16, dsum: true, dx: true, dscale: true, dbias: true,
        dy_strides: [8, 1], dsum_strides: [8, 1], dx_strides: [8, 1], arch: sm_90,
    }
    struct Moments { norm: instance, dtype: f32, shape: [2, 2, 2], step: moments, arch: sm_90 }
    struct Merge { norm: layer, dtype: f32, shape: [2, 2], step: merge(4), arch: sm_90 }
    struct Apply { norm: layer, dtype: f32, len: 2, step: apply, arch: sm_90 }
    struct Stored { norm: layer, dtype: f32, len: 2, step: stored, arch: sm_90 }
}

#[expect(dead_code, reason = "it only has to compile")]
fn methods(context: &Arc<CudaContext>, stream: &Arc<CudaStream>, y: &mut CudaSlice<f32>) -> Result<(), Error> {
    let _: (&[(u32, &str)], Norm, Layout) = (Open::PTX, Open::norm(), Open::layout());
    let (kernel, x, len, epsilon) = (Open::load(context)?, &y.clone(), 2, 0.0);
    let workspace = &mut stream.alloc_zeros::<u8>(kernel.workspace_bytes(1, len)?)?;
    kernel.launch(stream, OpenArgs { x, y: &mut *y, len, epsilon })?;
    kernel.launch_with_workspace(stream, OpenArgs { x, y: &mut *y, len, epsilon }, workspace)?;
    let mut owner: OpenWithWorkspace = kernel.clone().with_workspace(stream, 1, len)?;
    owner.launch(stream, OpenArgs { x, y, len, epsilon })?;
    let args = OpenArgs { x: Raw::new(0, 0), y: Raw::new(0, 0), len, epsilon };
    // SAFETY: it is never run.
    unsafe { kernel.launch_raw(stream.cu_stream(), args, None) }
}

#[test]
fn a_kernel_runs_on_the_host() -> Result<(), Error> {
    let (x, [mut y, mut simulated]) = (&[1.0, 3.0], [[0.0; 2]; 2]);
    Open::run_on_cpu(OpenArgs { x, y: &mut y, len: 2, epsilon: 0.0 })?;
    let _: sim::Report =
        Open::simulate(&Simulator::default(), OpenArgs { x, y: &mut simulated, len: 2, epsilon: 0.0 })?;
    assert_eq!([y, simulated], [[-1.0, 1.0]; 2]);
    Ok(())
}

/// Each kernel's arguments are exactly these.
macro_rules! arguments {
    ($($args:ident { $($tensor:ident),+ $(; $($number:ident),+)? })+) => {
        $(const _: () = { let _ = $args { $($tensor: (),)+ $($($number: 0.0,)+)? }; };)+
    };
}

arguments! {
    FusedArgs { x, residual, scale, bias, out_scale, y, mean, rstd; epsilon, alpha }
    StridedArgs { x, residual, scale, bias, y, sum }
    BackwardArgs { x, residual, scale, bias, given_mean, given_rstd, dy, dsum, dx, dscale, dbias }
    MomentsArgs { x, moments }
    MergeArgs { shards, moments }
    ApplyArgs { x, given_moments, y; epsilon }
    StoredArgs { x, given_mean, given_variance, y; epsilon }
}
