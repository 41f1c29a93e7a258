//! The formulas that models train with, going backward.

use mvn_runtime::DType::{BF16, F32, U8};

use super::case::FormulaCase;
use super::read::Inputs;
use crate::{Case, Sets};

/// Each has the gradients that its model needs, for `samples` of `tokens` or pixels with `width` channels.
/// The width is a multiple of 128.
pub fn training(samples: usize, tokens: usize, width: usize) -> Vec<FormulaCase> {
    let (all, heads) = (&[samples, tokens, width][..], &[samples * tokens, width / 128, 128][..]);
    let (channel, sample) = (&[width][..], &[samples, 1, width][..]);
    let rows = |name, shape| Case::layer(name, BF16, shape);
    let case = |frame: Case, text, inputs: &[Inputs], gradients| {
        FormulaCase::written(&frame, text, inputs).with_gradients(gradients)
    };
    let unet = "y = silu(norm(x + bias + time) * w + b)";
    let resnet = "y = relu(norm(x) * w + b + skip); m = mean(x); v = var(x)";
    let (planar, batch) = (&[samples, width, tokens][..], |name, shape, axes| Case::new(name, BF16, shape, axes));
    vec![
        case(
            rows("add and RMSNorm", all),
            "sum = x + h; y = w * rms(sum) as bf16",
            &[("x h", BF16, all), ("w", BF16, channel)],
            "sum y x h w",
        ),
        case(
            rows("RoPE", heads),
            "let n = (w * rms(x) as bf16) as bf16; y = n * cos + rotate(n, 64) * sin",
            &[("x", BF16, heads), ("w", BF16, &[128]), ("cos sin", BF16, &[heads[0], 1, 128])],
            "y x w",
        ),
        case(
            rows("a gate after", heads),
            "y = (w * rms(x) as bf16) as bf16 * silu(gate)",
            &[("x gate", BF16, heads), ("w", BF16, &[128])],
            "y x gate w",
        ),
        case(
            rows("adaLN", all),
            "sum = h + gate * x; y = norm(sum) * (1 + scale) + shift",
            &[("x h", BF16, all), ("gate scale shift", BF16, sample)],
            "sum y x h gate scale shift",
        ),
        case(
            rows("BERT", all),
            "y = norm((x + bias) * keep / 0.9 + h) * w + b",
            &[("x h", BF16, all), ("keep", U8, all), ("bias w b", BF16, channel)],
            "y x h bias w b",
        ),
        case(
            Case::interleaved("U-Net", BF16, all, 32),
            unet,
            &[("x", BF16, all), ("time", BF16, sample), ("bias w b", BF16, channel)],
            "y x bias time w b",
        ),
        case(
            Case::planar("planar U-Net", BF16, planar, 32),
            unet,
            &[("x", BF16, planar), ("time", BF16, &[samples, width, 1]), ("bias w b", BF16, channel)],
            "y x bias time w b",
        ),
        case(
            batch("ResNet", all, Sets::Axes(vec![0, 1])),
            resnet,
            &[("x skip", BF16, all), ("w b", F32, channel)],
            "y x skip w b",
        ),
        case(
            batch("planar ResNet", planar, Sets::Axes(vec![0, 2])),
            resnet,
            &[("x skip", BF16, planar), ("w b", F32, &[width, 1])],
            "y x skip w b",
        ),
    ]
}

/// Every broadcast of `[samples, tokens, heads, 128]` before a norm and after it, in 16 tensors with all their gradients.
pub fn every_broadcast(samples: usize, tokens: usize, heads: usize) -> Vec<FormulaCase> {
    let all = &[samples, tokens, heads, 128][..];
    let text = "sum = (x * channel + sample) * head + row * one + h; \
                y = (norm(sum) * channel2 + sample2) * head2 * silu(gate) + row2 * one2 + token";
    let inputs: [Inputs; 7] = [
        ("x h gate", F32, all),
        ("channel channel2", F32, &[128]),
        ("sample sample2", F32, &[samples, 1, 1, 128]),
        ("head head2", F32, &[heads, 1]),
        ("row row2", F32, &[samples, tokens, heads, 1]),
        ("one one2", F32, &[1]),
        ("token", F32, &[tokens, 1, 128]),
    ];
    let names: Vec<_> = inputs.iter().map(|(names, ..)| *names).chain(["sum y"]).collect();
    let frames = [
        Case::layer("rows", F32, all),
        Case::new("tokens", F32, all, Sets::Axes(vec![2, 3])),
        Case::new("channels", F32, all, Sets::Axes(vec![0, 1, 2])),
        Case::interleaved("groups", F32, all, 8),
    ];
    frames.iter().map(|frame| FormulaCase::written(frame, text, &inputs).with_gradients(&names.join(" "))).collect()
}

/// Gradients that are sums over the tokens and the channels together, beside those of each sample.
pub fn over_tokens(samples: usize, tokens: usize) -> Vec<FormulaCase> {
    let (last, first) = ([samples, tokens, 16], [samples, 16, tokens]);
    let frames = [
        (Case::layer("channels last", F32, &last), [samples, 1, 16]),
        (Case::new("channels first", F32, &first, Sets::Axes(vec![1])), [samples, 16, 1]),
    ];
    let case = |(frame, channel): &(Case, [usize; 3])| {
        let inputs: [Inputs; 4] =
            [("x", F32, frame.shape()), ("scale", F32, channel), ("gain", F32, &[samples, 1, 1]), ("shift", F32, &[1])];
        FormulaCase::written(frame, "y = norm(x) * scale * gain + shift", &inputs)
            .with_gradients("y x scale gain shift")
    };
    frames.iter().map(case).collect()
}
