//! Times candle-nn's layers and these side by side on the CPU, through `Module::forward`.
//!
//! `cargo run --release --example compare` prints the process's CPU time for a call, which other programs do not add
//! to: the median of many rounds, taken in turn. `RAYON_NUM_THREADS` sets the threads of both. An argument such as
//! `"RmsNorm | f32"` keeps the lines that hold it.

use std::hint::black_box;

use candle_core::{DType, Device, Module, Result, Tensor};
use cpu_time::ProcessTime;

const ROUNDS: usize = 41;
const ELEMENTS_PER_ROUND: usize = 1 << 19;
const EPS: f64 = 1e-5;

#[rustfmt::skip]
const ROWS: &[[usize; 2]] = &[
    [1, 8], [1, 64], [1, 768], [1, 4096], [1, 8192], [16, 768], [512, 768], [2048, 4096],
    [8192, 64], [65536, 12], [65536, 8], [65536, 3],
];
const IMAGES: &[[usize; 4]] = &[[1, 320, 8, 8], [2, 320, 64, 64]];

fn main() -> Result<()> {
    println!("| Layer | Type | Shape | candle-nn, µs | mvn, µs | Speed-up |\n|---|---|---|--:|--:|--:|");
    let noise = Tensor::randn(0f32, 1., 1 << 13, &Device::Cpu)?.repeat(1 << 10)?;
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let random = |shape: &[usize]| noise.narrow(0, 0, shape.iter().product())?.reshape(shape)?.to_dtype(dtype);
        for shape in ROWS {
            let (x, weight, bias) = (random(shape)?, random(&shape[1..])?, random(&shape[1..])?);
            let layer = candle_nn::LayerNorm::new(weight.clone(), bias, EPS);
            compare("LayerNorm", &x, [&layer, &mvn_candle::LayerNorm::from(layer.clone())])?;
            let rms = candle_nn::RmsNorm::new(weight, EPS);
            compare("RmsNorm", &x, [&rms, &mvn_candle::RmsNorm::from(rms.clone())])?;
        }
        for shape @ &[_, channels, ..] in IMAGES {
            let (x, weight, bias) = (random(shape)?, random(&[channels])?, random(&[channels])?);
            let theirs = candle_nn::GroupNorm::new(weight.clone(), bias.clone(), channels, 32, EPS)?;
            compare("GroupNorm", &x, [&theirs, &mvn_candle::GroupNorm::new(weight, bias, channels, 32, EPS)?])?;
        }
    }
    Ok(())
}

fn compare(name: &str, x: &Tensor, layers: [&dyn Module; 2]) -> Result<()> {
    let case = format!("{name} | {} | {:?}", x.dtype().as_str(), x.dims());
    if !std::env::args().skip(1).all(|wanted| case.contains(&wanted)) {
        return Ok(());
    }
    let (calls, mut samples) = (ELEMENTS_PER_ROUND.div_ceil(x.elem_count()), [[0.0; ROUNDS]; 2]);
    for round in 0..ROUNDS {
        for (layer, samples) in layers.iter().zip(&mut samples) {
            let start = ProcessTime::now();
            for _ in 0..calls {
                black_box(layer.forward(x)?);
            }
            samples[round] = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
        }
    }
    let [theirs, ours] = samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    println!("| {case} | {theirs:.2} | {ours:.2} | {:.2} |", theirs / ours);
    Ok(())
}
