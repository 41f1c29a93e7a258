//! Cases that are drawn from a seed: a formula of some model, over sets of some layout and size, in either direction.

use mvn_runtime::{DType, Formula};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::shapes::{HIDDEN_SIZES, lengths};
use crate::suite::{Case, Input};

/// Of a drawn case's name, before its seed.
pub const PREFIX: &str = "drawn-";

/// The powers of two between which the size of x lies.
const LOG_BYTES: std::ops::Range<f64> = 19.0..27.5;

/// One seed in this many gives the few rows of a decoding model.
const DECODE_PERIOD: u64 = 12;

const CHANNELS: [usize; 12] = [3, 35, 64, 96, 128, 192, 256, 320, 512, 640, 1280, 2048];
const SIDES: [usize; 16] = [7, 8, 14, 16, 28, 32, 56, 64, 65, 96, 112, 128, 223, 256, 384, 512];

/// In these, `w`, `b` and `bias` have a value for each channel, and `scale`, `shift` and `time` for each sample too.
const PLAIN: [&str; 3] = ["y = norm(x) * w + b", "y = rms(x) * w", "y = norm(x)"];
const OVER_ANY_SETS: [&str; 6] = [
    "y = silu(norm(x) * w + b)",
    "y = silu(norm(x + (bias + time)) * w + b)",
    "sum = x + h; y = rms(sum) * w",
    "sum = h + (x + bias); y = silu(norm(sum) * w + b)",
    "y = relu(norm(x) * w + b + h)",
    "y = (norm(x) * w + b) * (1 + scale) + shift",
];
const OVER_ROWS: [&str; 5] = [
    "sum = h + rms(x) * (1 + w); y = rms(sum) * (1 + b)",
    "sum = h + time * x; y = norm(sum) * (1 + scale) + shift",
    "y = rms(x) * w * silu(h)",
    "y = rms(x * silu(h)) * w",
    "let n = norm(x) * w + b; s = amax(n) / 127; y = (n / s) as i8",
];

/// A case without its formula, and the axis that its channels lie along.
type Frame = (Case, usize);

pub fn case(seed: u64) -> Case {
    let rng = &mut StdRng::seed_from_u64(seed);
    let dtype = one_of(rng, &[DType::BF16, DType::BF16, DType::F16, DType::F32]);
    let elements = rng.random_range(LOG_BYTES).exp2() as usize / dtype.bytes();
    let (mut case, channel_axis) = match rng.random_bool(0.4) {
        _ if seed.is_multiple_of(DECODE_PERIOD) => decode(rng),
        true => rows(rng, elements),
        false => images(rng, elements),
    };
    let text = match rng.random_range(0..4) {
        0 | 1 => one_of(rng, &PLAIN),
        2 if case.layout.is_none() => one_of(rng, &OVER_ROWS),
        _ => one_of(rng, &OVER_ANY_SETS),
    };
    let formula: Formula = text.parse().expect("the texts above are formulas");
    for name in formula.inputs() {
        let own = |(axis, &size)| match name {
            "w" | "b" | "bias" if axis != channel_axis => 1,
            "scale" | "shift" | "time" if axis != channel_axis && axis != 0 => 1,
            _ => size,
        };
        let shape = Some(case.shape.iter().enumerate().map(own).collect());
        case.inputs.insert(name.to_owned(), Input { shape, ..Input::default() });
    }
    if channel_axis == 2 && case.shape[1] > 1 && !case.is_hot() && rng.random_bool(0.12) {
        let (pixels, channels) = (case.shape[1], case.shape[2]);
        case.inputs.entry("x".to_owned()).or_default().strides = Some(vec![pixels * channels, 1, pixels]);
        case.group = "views".to_owned();
    }
    if !text.contains("amax") && !case.is_hot() && rng.random_bool(0.35) {
        case.gradients = formula.inputs().chain(formula.outputs()).map(str::to_owned).collect();
    }
    let (name, batch_invariant) = (format!("{PREFIX}{seed}"), rng.random_bool(0.05));
    Case {
        name,
        dtype: dtype.to_string(),
        formula: Some(text.to_owned()),
        batch_invariant,
        opened: rng.random(),
        ..case
    }
}

fn one_of<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there is a choice")
}

fn rows(rng: &mut StdRng, elements: usize) -> Frame {
    let usual = [&HIDDEN_SIZES[..], &[64, 128, 256, 512, 1024, 2048, 4096, 8192]].concat();
    let lengths = if rng.random_bool(0.5) { usual } else { lengths() };
    let (len, samples) = (one_of(rng, &lengths), one_of(rng, &[1, 2, 8]));
    let shape = vec![samples, elements.div_ceil(samples * len), len];
    (Case { group: "rows".to_owned(), shape, ..Case::default() }, 2)
}

fn decode(rng: &mut StdRng) -> Frame {
    let widths: Vec<_> = HIDDEN_SIZES.into_iter().chain([2048, 4096, 8192]).filter(|&width| width > 512).collect();
    let shape = vec![1, 1 << rng.random_range(0..9), one_of(rng, &widths)];
    (Case { group: "decode".to_owned(), shape, ..Case::default() }, 2)
}

/// The pixels are one axis. Some images have several frames, as a video does.
fn images(rng: &mut StdRng, elements: usize) -> Frame {
    let channels = one_of(rng, &CHANNELS);
    let sides: Vec<_> = SIDES.into_iter().filter(|&side| side <= 8 || side * side * channels <= elements).collect();
    let area = one_of(rng, &sides).pow(2);
    let pixels = area * one_of(rng, &[1, 1, 1, 1, 4, 17]).min(elements.div_ceil(area * channels));
    let (samples, is_planar) = (elements.div_ceil(pixels * channels), rng.random_bool(0.4));
    let (shape, channel_axis, pixel_axis) =
        if is_planar { (vec![samples, channels, pixels], 1, 2) } else { (vec![samples, pixels, channels], 2, 1) };
    let (group, groups, axes) = match rng.random_range(0..10) {
        0 | 1 => ("batch", None, Some(vec![0, pixel_axis])),
        2 => ("axes", None, Some(vec![1])),
        3 => ("instances", Some(channels), None),
        _ => (
            if is_planar { "nchw" } else { "nhwc" },
            Some(if channels.is_multiple_of(32) { 32 } else { channels }),
            None,
        ),
    };
    let layout = Some(if is_planar { "nchw" } else { "nhwc" }.to_owned());
    (Case { group: group.to_owned(), shape, layout, groups, axes, ..Case::default() }, channel_axis)
}

#[test]
fn drawn_cases_have_candidates_that_fit_the_gpu() -> anyhow::Result<()> {
    use mvn_codegen::Gpu;

    for case in (0..100).map(case) {
        let trial = case.trial(&Gpu::H100)?;
        for strategy in trial.candidates(true).into_iter().step_by(41) {
            let plan = trial.plan(&strategy)?;
            let shared = plan.variants().iter().map(|variant| variant.generate().shared_bytes).max();
            assert!(shared <= Some(Gpu::H100.shared_bytes), "{}", case.name);
        }
    }
    Ok(())
}

#[test]
fn eager_pytorch_is_timed_on_every_formula() {
    for text in [&PLAIN[..], &OVER_ANY_SETS, &OVER_ROWS].concat() {
        assert!(include_str!("../../eager.py").contains(&format!("{text:?}:")), "{text}");
    }
}
