mvn_runtime::mvn_kernel! {
    struct Replaced { formula: { y = norm(x) }, dtype: f32, activation: silu }
    struct Moments { formula: { y = norm(x) }, dtype: f32, step: moments }
    struct Rms { formula: { y = rms(x) }, norm: rms, dtype: f32 }
    struct FlatInput { formula: { y = norm(x) * scale }, dtype: f32, scale: [8] }
    struct FlatOutput { formula: { sum = x + h; y = norm(sum) }, dtype: f32, sum: f16 }
    struct NoFormula { norm: rms, dtype: f32, inputs: { scale: [8] } }

    struct NoType { formula: { y = norm(x) * w }, inputs: { x: f32 } }
    struct IdleType { formula: { y = norm(x) }, dtype: f16, inputs: { x: f32 } }
    struct IdleShape { formula: { y = norm(x) }, len: 8, inputs: { x: f32[_, 16] } }
    struct NoBraces { formula: { y = norm(x) }, dtype: f32, inputs: [x] }
    struct Typo { formula: { y = norm(x) * weight }, dtype: f32, inputs: { wieght: f16 } }
    struct Twice { formula: { y = norm(x) }, inputs: { x: f16, x: f32 } }
    struct Output { formula: { y = norm(x) }, dtype: f32, inputs: { y: f16 } }
    struct Type { formula: { y = norm(x) }, inputs: { x: i8[4, 8] } }
    struct Flag { formula: { y = norm(x) }, dtype: f32, inputs: { x: true } }
    struct Scalars { formula: { y = norm(x) }, inputs: { x: scalar } }
    struct After { formula: { y = norm(x) * w }, dtype: f32, len: 8, inputs: { w: [4] } }
    struct Before { formula: { y = w * norm(x) }, dtype: f32, len: 8, inputs: { w: [4] } }
    struct Channels { formula: { y = norm(x) * w }, groups: 2, dtype: f32, shape: [_, 4, 8], inputs: { w: [8] } }
    struct Groups { formula: { y = norm(x) }, groups: 3, dtype: f32, shape: [_, 4, 8] }

    struct StrayStrides { formula: { y = norm(query) }, dtype: f32, len: 8, qeury_strides: [16, 1] }
    struct StrideCount { formula: { y = norm(q) }, dtype: f32, len: 8, q_strides: [1] }
    struct Overlap { formula: { z = norm(q) }, dtype: f32, len: 8, z_strides: [4, 1] }
    struct Which { formula: { sum = h + x; y = norm(sum) }, dtype: f32, in_place: h }
    struct NoInput { formula: { y = norm(x) }, dtype: f32, in_place: { y: x } }
    struct NoOutput { formula: { y = norm(x) }, dtype: f32, in_place: { x: z } }
    struct Both { formula: { y = norm(x + h) }, dtype: f32, in_place: { x: y, h: y } }
    struct Narrower { formula: { y = norm(x) as f16 }, dtype: f32, in_place: x }
    struct Fp8 { formula: { y = norm(x) as f8e4m3 }, dtype: f32, arch: sm_80 }
}

fn main() {}
