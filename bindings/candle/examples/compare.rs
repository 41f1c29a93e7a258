//! Times three formulas beside the same work in candle-nn: on GPU 0 with the `cuda` feature, and otherwise on the CPU.
//!
//! Run it with `cargo run --release --example compare`. An argument such as `RoPE` keeps the lines that hold it.

use std::hint::black_box;
use std::time::Instant;

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use candle_nn::{GroupNorm, ops, rotary_emb};
use mvn_candle::Formula;

const ROUNDS: usize = 11;
const SECONDS_PER_ROUND: f64 = 0.02;
const EPS: f64 = 1e-5;

/// From the tensors that may be trained, the results.
type Side<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

struct Bench {
    device: Device,
    dtype: DType,
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let (dtype, tokens, side) = if device.is_cuda() { (DType::BF16, 8192, 128) } else { (DType::F32, 256, 32) };
    println!("{} on {:?}\n", dtype.as_str(), device.location());
    println!("| Work | Shape | Passes | candle-nn, µs | mvn, µs | Speed-up |\n|---|---|---|--:|--:|--:|");
    let bench = Bench { device, dtype };
    [1, tokens].into_iter().try_for_each(|tokens| bench.add_and_rms_norm(tokens))?;
    [1, tokens].into_iter().try_for_each(|tokens| bench.qk_norm_and_rope(tokens))?;
    [8, side].into_iter().try_for_each(|side| bench.group_norm_and_silu(side))
}

/// candle-nn's fused RMSNorm has no gradient, so training takes its composed one. The same goes for RoPE.
fn rms_norm(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    (if x.track_op() { ops::rms_norm_slow } else { ops::rms_norm })(x, weight, EPS as f32)
}

impl Bench {
    fn add_and_rms_norm(&self, tokens: usize) -> Result<()> {
        let formula = Formula::new("sum = h + x; y = rms(sum) * weight")?.with_eps(EPS);
        self.compare(
            "Add + RMSNorm",
            &[&[tokens, 4096], &[tokens, 4096], &[4096]],
            &|inputs| {
                let sum = (&inputs[0] + &inputs[1])?;
                Ok(vec![rms_norm(&sum, &inputs[2])?, sum])
            },
            &|inputs| {
                let [sum, y] = formula.evaluate(&[("h", &inputs[0]), ("x", &inputs[1]), ("weight", &inputs[2])])?;
                Ok(vec![y, sum])
            },
        )
    }

    fn qk_norm_and_rope(&self, tokens: usize) -> Result<()> {
        let formula = Formula::new("let n = rms(q) * weight; y = n * cos + rotate(n, 64) * sin")?.with_eps(EPS);
        let angles = self.random(&[tokens, 64])?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let (whole_cos, whole_sin) = (cos.repeat((1, 2))?.contiguous()?, sin.repeat((1, 2))?.contiguous()?);
        self.compare(
            "QK-norm + RoPE",
            &[&[1, 32, tokens, 128], &[128]],
            &|inputs| {
                let rope = if inputs[0].track_op() { rotary_emb::rope_slow } else { rotary_emb::rope };
                Ok(vec![rope(&rms_norm(&inputs[0], &inputs[1])?, &cos, &sin)?])
            },
            &|inputs| {
                let inputs = [("q", &inputs[0]), ("weight", &inputs[1]), ("cos", &whole_cos), ("sin", &whole_sin)];
                formula.evaluate::<1>(&inputs).map(Vec::from)
            },
        )
    }

    fn group_norm_and_silu(&self, side: usize) -> Result<()> {
        let formula = Formula::new("y = silu(norm(x) * weight + bias)")?.with_groups(32, 1).with_eps(EPS);
        self.compare(
            "GroupNorm + SiLU",
            &[&[2, 320, side, side], &[320], &[320]],
            &|inputs| {
                let norm = GroupNorm::new(inputs[1].clone(), inputs[2].clone(), 320, 32, EPS)?;
                Ok(vec![norm.forward(&inputs[0])?.silu()?])
            },
            &|inputs| {
                formula.evaluate::<1>(&[("x", &inputs[0]), ("weight", &inputs[1]), ("bias", &inputs[2])]).map(Vec::from)
            },
        )
    }

    fn random(&self, shape: &[usize]) -> Result<Tensor> {
        Tensor::randn(0f32, 1., shape, &self.device)?.to_dtype(self.dtype)
    }

    fn compare(&self, name: &str, shapes: &[&[usize]], theirs: Side, ours: Side) -> Result<()> {
        let constants = shapes.iter().map(|shape| self.random(shape)).collect::<Result<Vec<_>>>()?;
        let variables = constants.iter().map(|it| Var::from_tensor(it).map(Var::into_inner)).collect::<Result<_>>()?;
        for (passes, inputs) in [("Forward", constants), ("Both", variables)] {
            let case = format!("{name} | {:?} | {passes}", shapes[0]);
            if std::env::args().skip(1).all(|wanted| case.contains(&wanted)) {
                check_agreement(&case, &theirs(&inputs)?, &ours(&inputs)?)?;
                let [theirs, ours] = self.time([theirs, ours], &inputs)?;
                println!("| {case} | {theirs:.1} | {ours:.1} | {:.2} |", theirs / ours);
            }
        }
        Ok(())
    }

    /// The µs of a call on each side: the median of rounds that the sides take in turn.
    fn time(&self, sides: [Side; 2], inputs: &[Tensor]) -> Result<[f64; 2]> {
        let seconds_per_call = |side: Side, calls: u32| -> Result<f64> {
            self.device.synchronize()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| run(side, inputs))?;
            self.device.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / f64::from(calls))
        };
        let mut samples = [[0.0; ROUNDS]; 2];
        for round in 0..ROUNDS {
            for (side, samples) in sides.into_iter().zip(&mut samples) {
                // The first call compiles, and later ones bring this side's code and memory back into the caches.
                run(side, inputs)?;
                let calls = (SECONDS_PER_ROUND / seconds_per_call(side, 1)?).ceil() as u32;
                samples[round] = seconds_per_call(side, calls)? * 1e6;
            }
        }
        Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
    }
}

/// The forward pass and, for variables, the backward pass from the sum of the results.
fn run(side: Side, inputs: &[Tensor]) -> Result<()> {
    let results = black_box(side(inputs)?);
    if inputs[0].track_op() {
        black_box(results[1..].iter().try_fold(results[0].clone(), |sum, result| sum + result)?.backward()?);
    }
    Ok(())
}

/// Both sides must do the same work, to within a few roundings of bf16.
fn check_agreement(case: &str, theirs: &[Tensor], ours: &[Tensor]) -> Result<()> {
    let length = |values: &Tensor| values.to_dtype(DType::F32)?.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    for (theirs, ours) in theirs.iter().zip(ours) {
        let error = length(&(theirs - ours)?)? / length(theirs)?;
        if error.is_nan() || error > 0.02 {
            bail!("{case}: the results differ by a relative {error}")
        }
    }
    Ok(())
}
