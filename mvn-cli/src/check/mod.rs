//! `--check`: the results against the operation's graph in f64, which shares no arithmetic with the devices.
//!
//! Beside each exact value goes the range of the results that the promises allow. The check goes set by set and keeps
//! nothing for an element, so it takes no memory to speak of.

mod accuracy;
mod bounds;
mod distance;
mod errors;
mod evaluator;
mod function;
mod gradients;
mod measure;
mod moments;
mod outputs;
mod range;
mod report;
mod rounding;
mod set;
#[cfg(test)]
mod tests;
mod value;
mod walk;

use anyhow::Result;
use mvn_runtime::{Role, Step};

use self::evaluator::Evaluator;
use self::moments::Moments;
use self::range::Range;
use self::report::Findings;
pub use self::report::Report;
use self::walk::Walk;
use crate::options::Options;
use crate::sets::Sets;
use crate::steps::Steps;
use crate::tensor::Tensors;

pub fn compare<'a>(options: &'a Options, steps: &Steps, tensors: &Tensors) -> Result<Report<'a>> {
    let problem = &steps.forward.problem;
    let findings = match problem.spec.step {
        Step::Merge(count) => compare_merge(count, tensors),
        _ if problem.shape().contains(&0) => compare_empty(steps, tensors),
        _ => {
            let walk = Walk::new(&Sets::new(options, problem.shape())?);
            let forward = Evaluator::forward(&steps.forward, &walk, tensors);
            let backward = steps.backward.iter().map(|job| Evaluator::backward(job, steps, &walk, tensors));
            backward.map(|backward| gradients::compare(&backward)).fold(outputs::compare(&forward), Findings::merge)
        }
    };
    Ok(Report { options, findings })
}

fn compare_merge(count: usize, tensors: &Tensors) -> Findings {
    let [shards, merged] = [Role::Shards, Role::Moments].map(|role| &tensors[&role.into()]);
    let (sets, mut findings) = (merged.form.len() / 3, Findings::default());
    for set in 0..sets {
        let parts = || (0..count).map(|shard| Moments::stored(shards, shard * sets + set)).filter(|it| it.count != 0.0);
        let exact = Moments::of_parts(true, |visit| parts().for_each(visit));
        exact.compare(merged, set, findings.of(Role::Moments.into()));
    }
    findings
}

/// With no elements, the gradients that are sums are sums of nothing.
fn compare_empty(steps: &Steps, tensors: &Tensors) -> Findings {
    let mut findings = Findings::default();
    for sum in steps.backward.iter().flat_map(|job| job.problem.spec.outputs()) {
        let tensor = &tensors[&sum];
        (0..tensor.form.len()).for_each(|index| findings.of(sum).add(tensor, index, Range::point(0.0)));
    }
    findings
}
