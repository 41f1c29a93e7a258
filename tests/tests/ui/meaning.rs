mvn_runtime::mvn_kernel! {
    struct NoNorm { dtype: f32 }
    struct NoType { norm: rms }
    struct NoGroups { norm: group, dtype: f32, shape: [_, 8, 4] }
    struct NoShape { norm: instance, dtype: f32 }
    struct StrayGroups { norm: layer, dtype: f32, groups: 4 }
    struct StrayChannels { norm: layer, dtype: f32, channel_axis: -1 }
    struct StrayAxes { norm: instance, dtype: f32, axes: [1] }
    struct RmsMean { norm: rms, dtype: f32, mean: true }
    struct LenAndShape { norm: rms, dtype: f32, len: 8, shape: [_, 8] }
    struct Rank { norm: rms, dtype: f32, shape: [] }
    struct Axis { axes: [1, 3], dtype: f32, shape: [_, 8, 4], scale: true }
    struct Repeated { axes: [1, -1], dtype: f32, len: 8 }
    struct ChannelAxis { norm: instance, channel_axis: 0, dtype: f32, shape: [2, 8] }
    struct Groups { norm: group, groups: 3, dtype: f32, shape: [_, 8, 4] }
    struct TooOpen { norm: rms, dtype: f32, shape: [_, _, _] }
    struct TooLarge { norm: rms, dtype: f32, len: 9_999_999_999_999 }
    struct Broadcast { norm: rms, dtype: f32, len: 8, bias: [4] }
    struct Unusual { axes: 1, dtype: f32, shape: [_, 8, 4], scale: true }
    struct StrideCount { norm: rms, dtype: f32, len: 8, x_strides: [1] }
    struct StrayStrides { norm: rms, dtype: f32, len: 8, bias_strides: [1] }
    struct Overlap { norm: rms, dtype: f32, shape: [2, 8], y_strides: [4, 1] }
    struct OpenOverlap { norm: rms, dtype: f32, len: 8, y_strides: [4, 1] }
    struct Block { norm: rms, dtype: f32, block: 100 }
    struct Offset { norm: rms, dtype: f32, scale_offset: 1.0 }
    struct Infinite { norm: rms, dtype: f32, scale: true, scale_offset: 1e99 }
    struct Sum { norm: rms, dtype: f32, sum: true }
    struct OutScale { norm: rms, dtype: f32, out_scale: given }
    struct AppliedRowScale { norm: rms, dtype: f32, out_dtype: i8, step: apply }
    struct NoShards { norm: rms, dtype: f32, step: merge(0) }
    struct InPlaceType { norm: rms, dtype: f32, out_dtype: f16, in_place: x }
    struct InPlaceBroadcast { norm: rms, dtype: f32, len: 8, residual: [8], in_place: residual }
    struct InPlaceAbsent { norm: rms, dtype: f32, in_place: residual }
    struct InPlaceNoSum { norm: rms, dtype: f32, residual: true, sum: false, in_place: residual }
    struct Fp8 { norm: rms, dtype: f16, out_dtype: f8e4m3, arch: [sm_80, sm_90] }
    struct Volta { norm: rms, dtype: f16, arch: sm_70 }
}

fn main() {}
