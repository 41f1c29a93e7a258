//! Seeded random inputs.

use anyhow::Result;
use mvn_codegen::Operand;
use mvn_codegen::graph::Usage;
use mvn_runtime::{DType, Role};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::job::Job;
use crate::tensor::{Tensor, encode};

/// Elements from one generator. It is fixed, so that the data does not depend on the number of threads.
const CHUNK: usize = 3 << 14;

pub fn tensor(seed: u64, job: &Job, operand: Operand) -> Result<Tensor> {
    let (spec, form) = (&job.problem.spec, &job.forms[&operand]);
    // A formula's input is like x if it has the whole shape, and otherwise like a scale.
    let role = spec.role(operand).unwrap_or(match operand {
        _ if job.seeds.has(operand) => Role::Dy,
        _ if spec.used_as(Usage::Stream).has(operand) => Role::X,
        _ => Role::Scale,
    });
    let (mut tensor, size) = (Tensor::zeros(form)?, form.dtype().bytes());
    tensor.bytes_mut().par_chunks_mut(CHUNK * size).enumerate().for_each(|(chunk, bytes)| {
        let mut generator = StdRng::from_seed(bytemuck::cast([seed, operand.number() as u64, chunk as u64, 0]));
        for (index, element) in bytes.chunks_exact_mut(size).enumerate() {
            let noise: f64 = generator.sample(StandardNormal);
            let value = if form.dtype() == DType::U8 { (noise > -1.0).into() } else { value(role, index, noise) };
            encode(form.dtype(), value, element);
        }
    });
    Ok(tensor)
}

/// Means are not zero, because zero-mean data hides most faults.
fn value(role: Role, index: usize, noise: f64) -> f64 {
    let (mean, variance) = (3.0 + 0.2 * noise, 4.0 + noise.abs());
    match role {
        Role::Scale => 1.0 + 0.2 * noise,
        Role::Bias => 0.5 + 0.2 * noise,
        Role::OutScale => 0.05,
        Role::GivenMean => mean,
        Role::GivenVariance => variance,
        Role::GivenRstd => variance.sqrt().recip(),
        Role::Dy | Role::Dsum => 0.5 + noise,
        Role::GivenMoments | Role::Shards => [100.0 + (10.0 * noise).round(), mean, 100.0 * variance][index % 3],
        _ => 3.0 + 2.0 * noise,
    }
}
