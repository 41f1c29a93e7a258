mvn_runtime::mvn_kernel! {
    struct Largest { formula: { y = x / amax(x) }, dtype: f32, step: backward }
    struct Quantized { formula: { y = rms(x) as f8e4m3 }, dtype: f32, step: backward }
    struct NoInput { formula: { y = rms(x) }, dtype: f32, dx: false, step: backward }
    struct NoOutput { formula: { y = rms(x) }, dtype: f32, dy: false, step: backward }
    struct Mask { formula: { y = rms(x * keep) }, dtype: f32, inputs: { keep: bool }, dkeep: true, step: backward }
    struct Scalar { formula: { y = rms(x) * p }, dtype: f32, inputs: { p: scalar }, dp: f32 }
    struct Type { formula: { y = rms(x) }, dtype: f32, dx: i8, step: backward }
    struct Shaped { formula: { y = rms(x) }, dtype: f32, len: 8, dy: [8], step: backward }
    struct Typo { formula: { y = rms(x) * weight }, dtype: f32, dwieght: f32, step: backward }
    struct Option { formula: { y = rms(x) * w }, dtype: f32, dscale: f32, step: backward }
    struct Taken { formula: { y = rms(x + dx) }, dtype: f32, step: backward }
    struct TakenSaved { formula: { saved = rms(x) }, dtype: f32, saved: true }
    struct SavedType { formula: { y = rms(x) }, dtype: f32, saved: f32 }
    struct NoFormula { norm: rms, dtype: f32, saved: true }
    struct Dense { formula: { y = rms(x) * w }, dtype: f32, len: 8, inputs: { w: [8] }, dw_strides: [2], step: backward }
    struct StrideCount { formula: { y = rms(x) }, dtype: f32, len: 8, dy_strides: [1], step: backward }
    struct Overlap { formula: { y = rms(x) }, dtype: f32, len: 8, dx_strides: [4, 1], step: backward }
    struct LeftOut { formula: { y = rms(x + h) }, dtype: f32, len: 8, dh: false, dh_strides: [8, 1], step: backward }
}

fn main() {}
