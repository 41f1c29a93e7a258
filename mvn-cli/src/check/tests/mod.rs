//! The check fails when it should, which no device can be made to show.

mod gradients;

use clap::Parser;
use mvn_codegen::Operand;
use mvn_runtime::{Activation, DType};

use super::bounds::{T_NARROW, T_WIDE};
use super::rounding::{round, ulp};
use super::*;
use crate::declared::{Declared, Shape};
use crate::device::Device;
use crate::random;

#[derive(Parser)]
struct Line {
    #[arg(long, default_value = "3,40")]
    shape: Shape,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    options: Options,
}

/// Right results for random inputs.
struct Solved {
    options: Options,
    steps: Steps,
    tensors: Tensors,
}

impl Solved {
    /// A formula follows the other options, after ` -- `.
    fn new(line: &str) -> Self {
        let (line, formula) =
            line.split_once(" -- ").map_or((line, vec![]), |(line, it)| (line, vec!["--formula", it]));
        let words = ["mvnorm"].into_iter().chain(line.split_whitespace()).chain(formula);
        let Line { shape, declared, options } = Line::parse_from(words);
        let steps = Steps::new(&options, &declared.forms(&shape, &options).unwrap(), true).unwrap();
        let tensors = steps.run(&Device::Sim, |job, operand| random::tensor(1, job, operand)).unwrap();
        let solved = Self { options, steps, tensors };
        solved.report().verdict().expect(line);
        solved
    }

    /// For inputs that were changed.
    fn solve_again(&mut self) {
        let old = &mut self.tensors;
        self.tensors = self.steps.run(&Device::Sim, |_, operand| Ok(old.remove(&operand).unwrap())).unwrap();
        self.report().verdict().unwrap();
    }

    fn report(&self) -> Report<'_> {
        compare(&self.options, &self.steps, &self.tensors).unwrap()
    }

    fn operand(&self, name: &str) -> Option<Operand> {
        self.tensors.keys().copied().rfind(|&operand| self.options.name(operand) == name)
    }

    fn get(&self, name: &str, index: usize) -> f64 {
        self.tensors[&self.operand(name).unwrap()].get(index)
    }

    fn set(&mut self, name: &str, index: usize, value: f64) {
        let operand = self.operand(name).unwrap();
        self.tensors.get_mut(&operand).unwrap().set(index, value);
    }

    /// Whether the check passes with this one element changed.
    fn allows(&mut self, name: &str, index: usize, value: f64) -> bool {
        let right = self.get(name, index);
        self.set(name, index, value);
        let passes = self.report().passes();
        self.set(name, index, right);
        passes
    }
}

#[test]
fn a_slightly_wrong_element_of_any_output_fails() {
    for (line, name, error) in [
        ("", "y", 3e-5),
        ("--dtype f16", "y", 8e-3),
        ("--activation gelu", "y", 2e-4),
        ("--residual", "sum", 4e-6),
        ("--stats", "mean", 2e-5),
        ("--stats", "rstd", 1e-5),
        ("--out-dtype i8", "out_scale", 2e-5),
        ("--step moments", "moments", 1e-2),
        ("--step merge", "moments", 1e-2),
        ("--step apply", "y", 3e-5),
        ("--step apply --stored", "y", 3e-5),
        ("--backward", "dx", 2e-4),
        ("--backward --dtype f16", "dx", 2e-2),
        ("--backward --dtype bf16 --residual", "dx", 0.2),
        ("--backward --activation relu", "dx", 2e-4),
        ("--backward --scale", "dscale", 4e-4),
        ("--backward --dtype bf16 --scale --scale-dtype f32", "dscale", 4e-4),
        ("--backward --scale=3,1 --axes 0", "dscale", 2e-3),
        ("--backward --bias", "dbias", 4e-4),
        ("--backward --bias", "dbias", f64::NAN),
        ("--backward", "dx", f64::INFINITY),
        ("", "y", f64::NAN),
        ("", "y", f64::INFINITY),
        (" -- y = rms(x) * w * silu(g)", "y", 4e-4),
        (" -- s = h + g * x; y = norm(s)", "s", 8e-6),
        (" -- s = h + rms(x); y = rms(s)", "y", 3e-5),
        (" -- y = rms(h + norm(x))", "y", 4e-5),
        (" -- m = mean(x); v = var(x)", "m", 2e-5),
        (" -- m = mean(x); v = var(x)", "v", 6e-5),
        (" -- m = mean_square(x)", "m", 2e-4),
        (" -- a = amax(x)", "a", 1e-6),
        (" -- y = x / amax(x)", "y", 4e-7),
        (" -- y = exp(-abs(x)) + 0 * amax(x)", "y", 2e-6),
        (" -- y = rotate(norm(x), 4)", "y", 3e-5),
        ("--input m:bool --input a:scalar -- y = norm(x * m) * a", "y", 3e-5),
        ("--shape 3,32 -- s = amax(rms(x), 16)", "s", 3e-5),
        (" -- y = if x < 0 { x } else { norm(x) }", "y", 3e-5),
    ] {
        let mut solved = Solved::new(line);
        solved.set(name, 2, solved.get(name, 2) + error);
        let message = solved.report().verdict().expect_err(line).to_string();
        assert!(message.starts_with(&format!("element 2 of {name} is")), "{line}: {message}");
    }
}

/// The promise is written out here, apart from the graph.
#[test]
fn no_element_of_y_may_pass_the_promised_bound() {
    let activations = Activation::ALL.iter().map(|name| format!("--scale --bias --activation {name}"));
    let others = [
        "",
        "--scale",
        "--no-mean --scale --scale-offset 1",
        "--no-variance --bias",
        "--epsilon 3 --epsilon-outside --scale --stats",
        "--residual --scale --bias",
        "--round-before-scale --scale --out-dtype f32",
    ];
    for line in activations.chain(others.map(String::from)) {
        for x_type in [DType::F32, DType::F16, DType::BF16] {
            let mut solved = Solved::new(&format!("--shape 1,40 --dtype {x_type} {line}"));
            let options = solved.options.clone();
            let y_type = options.out_dtype.unwrap_or(x_type);
            let t = if y_type == DType::F32 { T_WIDE } else { T_NARROW };
            let all = |name| solved.operand(name).map(|_| (0..40).map(|index| solved.get(name, index)).collect());
            let [x, sum, scale, bias]: [Option<Vec<f64>>; 4] = ["x", "sum", "scale", "bias"].map(all);
            let s = sum.or(x).unwrap();
            let mean = if options.no_mean { 0.0 } else { s.iter().sum::<f64>() / 40.0 };
            let deviation = (s.iter().map(|s| (s - mean).powi(2)).sum::<f64>() / 40.0).sqrt();
            let epsilon = f64::from(options.epsilon);
            let (divisor, unit) = match options {
                Options { no_variance: true, .. } => (1.0, deviation),
                Options { epsilon_outside: true, .. } => (deviation + epsilon, 1.0),
                _ => (deviation.hypot(epsilon.sqrt()), 1.0),
            };
            for (index, s) in s.iter().enumerate() {
                let (z, bias) = ((s - mean) / divisor, bias.as_ref().map_or(0.0, |bias| bias[index]));
                let offset = f64::from(options.scale_offset.unwrap_or(0.0));
                let gain = scale.as_ref().map_or(1.0, |scale| scale[index] + offset);
                let (mut y, mut slack) = (z * gain + bias, t * (gain.abs() * (unit + z.abs()) + bias.abs()));
                if let Some((activation, alpha)) = options.activation {
                    y = (activation.definition().value)(y, alpha.unwrap_or(0.0).into());
                    slack = if activation == Activation::Relu { slack } else { 4.0 * (slack + t * y.abs()) };
                }
                let rounding = if options.round_before_scale { gain.abs() * ulp(x_type, z) } else { 0.0 };
                let bound = ulp(y_type, y) + slack + rounding;
                for side in [-1.0, 1.0] {
                    let mut beyond = (0..).map(|step| round(y_type, y + side * bound * (1.0 + f64::from(step) / 64.0)));
                    let nearest = beyond.find(|wrong| (wrong - y).abs() > bound).unwrap();
                    assert!(!solved.allows("y", index, nearest), "{x_type} {line}: {nearest} for {y} at {index}");
                }
            }
        }
    }
}

#[test]
fn a_quantized_element_two_steps_off_fails() {
    let blocks = "--shape 3,32 -- let n = rms(x); s = amax(n, 16) / 448; y = (n / s) as f8e4m3";
    for line in ["--out-dtype i8 --out-scale", "--out-dtype f8e4m3", "--out-dtype f8e5m2", blocks] {
        let mut solved = Solved::new(line);
        let y = solved.operand("y").unwrap();
        solved.tensors.get_mut(&y).unwrap().bytes_mut()[7] ^= 2;
        assert!(!solved.report().passes(), "{line}");
    }
}

/// x is ±1, so z is too, and may be a little more or less.
#[test]
fn a_step_may_fall_either_way_only_at_its_edge() {
    for (formula, right, wrong) in [
        ("y = ceil_pow2(norm(x))", [1.0, 2.0], [0.5, 4.0]),
        ("y = ceil_pow2(norm(x) * 1.001)", [2.0, 2.0], [1.0, 4.0]),
        ("y = if norm(x) < 1 { 3 } else { 7 }", [3.0, 7.0], [5.0, 7.001]),
        ("y = if norm(x) < 1.001 { 3 } else { 7 }", [3.0, 3.0], [7.0, 3.001]),
        ("y = (norm(x) * 257) as bf16 + 0", [256.0, 258.0], [255.0, 260.0]),
        ("y = (norm(x) * 257.1) as bf16 + 0", [258.0, 258.0], [256.0, 257.1]),
    ] {
        let mut solved = Solved::new(&format!("--shape 2 --epsilon 0 -- {formula}"));
        [1.0, -1.0].into_iter().enumerate().for_each(|(index, x)| solved.set("x", index, x));
        solved.solve_again();
        assert!(right.into_iter().all(|y| solved.allows("y", 0, y)), "{formula}");
        assert!(!wrong.into_iter().any(|y| solved.allows("y", 0, y)), "{formula}");
    }
}

#[test]
fn elements_with_no_limit_are_counted() {
    let mut solved = Solved::new("--shape 3 -- y = 1 / norm(x)");
    (0..3).for_each(|index| solved.set("x", index, index as f64));
    solved.solve_again();
    assert!(solved.report().to_string().ends_with("elements on which the bound sets no limit: 1\n"));
    assert!(solved.allows("y", 1, 5.0) && !solved.allows("y", 2, 5.0));
}

#[test]
fn a_set_that_overflows_may_be_all_nan_but_not_plausible() {
    for line in ["", " -- y = norm(x)"] {
        let mut solved = Solved::new(line);
        solved.set("x", 0, 1e30);
        assert!(!solved.report().passes());
        (1..40).for_each(|index| solved.set("y", index, f64::NAN));
        assert!(!solved.report().passes() && solved.allows("y", 0, f64::NAN));
    }
}

#[test]
fn a_set_within_range_may_not_be_nan() {
    let mut solved = Solved::new("");
    (0..40).for_each(|index| solved.set("y", index, f64::NAN));
    assert!(!solved.report().passes());
}
