mvn_runtime::mvn_kernel! {
    struct Rms { norm: rms, dtype: f32, len: 2, scale: true, arch: sm_90 }
    struct Other { norm: layer, dtype: f32, len: 2, scale: true, arch: sm_90 }
}

fn missing(x: &[f32], y: &mut [f32]) {
    let _ = Rms::run_on_cpu(RmsArgs { x, y, epsilon: 0.0 });
}

fn extra(x: &[f32], y: &mut [f32]) {
    let _ = Rms::run_on_cpu(RmsArgs { x, scale: x, bias: x, y, epsilon: 0.0 });
}

fn wrong_type(x: &[f32], scale: &[f64], y: &mut [f32]) {
    let _ = Rms::run_on_cpu(RmsArgs { x, scale, y, epsilon: 0.0 });
}

fn other_kernel(x: &[f32], y: &mut [f32]) {
    let _ = Rms::run_on_cpu(OtherArgs { x, scale: x, y, epsilon: 0.0 });
}

mvn_runtime::mvn_kernel!(struct Masked { formula: { y = rms(x * keep) }, dtype: f32, len: 2, inputs: { keep: bool } });

fn no_mask(x: &[f32], y: &mut [f32]) {
    let _ = Masked::run_on_cpu(MaskedArgs { x, keep: x, y, epsilon: 0.0 });
}

fn main() {}
