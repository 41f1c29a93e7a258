//! Cases at real sizes, whose kernels the planner chooses.

use std::collections::HashSet;

use mvn_runtime::DType::{BF16, F8E4M3, F16, F32};
use mvn_runtime::{ANY, Activation, Norm, Role, Step};

use crate::{Case, features, formulas};

/// The norms of well-known models, the backward step of some, and formulas.
pub fn models() -> Vec<Case> {
    let trained = ["GPT-2", "Llama 8B prefill", "DiT adaLN", "UNet NCHW", "ResNet 7x7", "UNet NHWC", "ConvNeXt"];
    let backward = |case: Case| if case.name.starts_with("Llama") { case.backward().dscale() } else { case.training() };
    let trained = forward_models().into_iter().filter(|case| trained.contains(&case.name.as_str()));
    let trained = trained.map(|case| backward(case).named("backward"));
    forward_models().into_iter().chain(trained).chain(formulas()).collect()
}

fn forward_models() -> Vec<Case> {
    let silu = |norm: Norm| norm.activation(Activation::Silu);
    let llama = |name, tokens| Case::rows(name, BF16, &[tokens, 4096]).rms().scale();
    let dit = Case::new("DiT adaLN", Norm::layer().scale_offset(1.0), BF16, &[2, 4096, 3072], &[2, 1, 3072]);
    vec![
        Case::rows("GPT-2", F16, &[16384, 768]).affine(),
        Case::rows("BERT large", F32, &[8192, 1024]).affine(),
        Case::rows("Swin", F16, &[200_704, 96]).affine(),
        llama("Llama 8B prefill", 8192),
        llama("Llama 8B decode", 1),
        llama("Llama 8B add", 8192).residual().layout(|layout| layout.sum(BF16)),
        llama("Llama 8B to fp8", 8192).layout(|layout| layout.y(F8E4M3).out_scale()),
        Case::rows("Llama 70B", BF16, &[16384, 8192]).rms().scale(),
        Case::rows("Qwen query heads", BF16, &[4096, 32, 128])
            .rms()
            .scale()
            .layout(|layout| layout.strides(Role::X, &[6144, 128, 1])),
        dit.affine(),
        Case::nchw("UNet NCHW", 32, F16, &[2, 320, 64, 64]).affine().norm(silu),
        Case::nchw("ResNet 7x7", 32, BF16, &[128, 2048, 7, 7]).affine(),
        Case::nhwc("UNet NHWC", 32, F16, &[2, 64, 64, 320]).affine().norm(silu),
        Case::nhwc("VAE NHWC", 32, BF16, &[1, 1024, 1024, 128]).affine().norm(silu),
        Case::nhwc("RGB frames", 3, F16, &[4, 1080, 1920, 3]).affine(),
        Case::new("ConvNeXt", Norm::axes(&[1]), F16, &[64, 96, 56, 56], &[96, 1, 1]).affine(),
        Case::new("ONNX MVN", Norm::axes(&[0, 2, 3]).epsilon_outside(true), F32, &[32, 64, 56, 56], &[]),
        Case::new("speech CMVN", Norm::axes(&[1]), F32, &[64, 3000, 80], &[]),
    ]
}

/// A case for each kind of schedule, in the types in turn.
fn geometries() -> Vec<Case> {
    vec![
        Case::rows("narrow", F32, &[ANY, 12]),
        Case::rows("odd", F16, &[ANY, 1001]),
        Case::rows("wide", BF16, &[ANY, 16384]),
        Case::rows("long", F32, &[ANY, 32768]),
        Case::rows("huge", F16, &[ANY, 1 << 23]),
        Case::nchw("planar", 32, BF16, &[ANY, 64, 28, 28]),
        Case::nhwc("interleaved", 32, F32, &[ANY, 16, 16, 640]),
        Case::nhwc("awkward", 10, F16, &[ANY, 7, 11, 30]),
        Case::new("strided", Norm::axes(&[1, 3]), BF16, &[ANY, 5, 6, 7], &[7]),
    ]
}

/// The models, each geometry, each step, and the extremes of the block size.
pub fn planned() -> Vec<Case> {
    let rows = |name, dtype, len| Case::rows(name, dtype, &[ANY, len]);
    let others = [
        rows("open len", BF16, ANY),
        Case::nhwc("open pixels", 32, F16, &[ANY, ANY, 320]).norm(|norm| norm.portable(false)),
        Case::rows("transposed", BF16, &[ANY, 3000, 512])
            .layout(|layout| layout.strides(Role::X, &[1_536_000, 1, 3000])),
        rows("batch-invariant", F16, 5119).norm(|norm| norm.batch_invariant(true)),
        rows("long and odd", F16, 45_061),
        rows("block 32", F16, 2048).norm(|norm| norm.block(32)),
        rows("block 1024", F32, 16384).norm(|norm| norm.block(1024)),
        rows("moments", BF16, 1 << 20).norm(|norm| norm.step(Step::Moments)),
        rows("moments, open len", F32, ANY).norm(|norm| norm.step(Step::Moments)),
        rows("merge", F32, 64).norm(|norm| norm.step(Step::Merge(8))),
        rows("apply", F16, 1 << 20).norm(|norm| norm.step(Step::Apply)),
        rows("stored", F32, 768).norm(|norm| norm.step(Step::ApplyStored)),
    ];
    models().into_iter().chain(geometries().into_iter().chain(others).map(Case::affine)).collect()
}

/// Each geometry's backward step, plain and with what takes the most registers.
fn backward() -> Vec<Case> {
    let open = [Case::rows("open len", BF16, &[ANY, ANY]), Case::nhwc("open pixels", 32, F16, &[ANY, ANY, 320])];
    let usual = [Case::rows("usual", BF16, &[ANY, 4096]), Case::nhwc("groups", 32, F16, &[ANY, 32, 32, 320])];
    let odd = Case::nchw("odd planes", 2, F16, &[ANY, 4, 1025, 1025]);
    let variations = |case: Case| {
        let (all, dtype, shape) = (case.clone().training(), case.dtype, case.shape.clone());
        [
            all.clone().named("backward"),
            case.scale().backward().rms().named("dx alone"),
            all.clone().norm(|norm| norm.activation(Activation::Gelu).epsilon_outside(true)).named("backward gelu"),
            all.residual().layout(|layout| layout.dsum(dtype, &shape)).named("backward add"),
        ]
    };
    // An open len has many kernels, so it gets only the variations that take the most registers.
    let open = open.into_iter().flat_map(|case| variations(case).into_iter().skip(2));
    geometries().into_iter().chain(usual).chain([odd]).flat_map(variations).chain(open).collect()
}

/// All that is [`planned`], each geometry with each feature on top of a scale and a bias, and the backward steps.
pub fn matrix() -> Vec<Case> {
    let mut cases = [planned(), backward()].concat();
    for geometry in geometries().into_iter().map(Case::affine) {
        for feature in features() {
            let without = Case { name: format!("{}, before {}", geometry.name, feature.name), ..geometry.clone() };
            cases.extend([(feature.off)(without), feature.apply(geometry.clone())]);
        }
    }
    // Mixed types, with a residual on top.
    let long = Case::rows("long rows", BF16, &[64, 1 << 20]);
    let widened = |case: Case| {
        let weights = case.weights.clone();
        case.affine().residual().layout(|layout| layout.sum(F32).scale(F32, &weights)).named("f32 sum and scale")
    };
    cases.extend(geometries().into_iter().chain([long]).map(widened));
    let mut seen = HashSet::new();
    cases.retain(|case| case.is_valid() && seen.insert(case.problem()));
    cases
}
