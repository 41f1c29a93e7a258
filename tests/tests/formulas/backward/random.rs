//! Random formulas from fixed seeds. `PROPTEST_CASES` asks for more, and `ONLY` keeps those whose names hold its value.

use std::sync::Mutex;

use mvn_runtime::Cpu;
use mvn_tests::formula::{self, FormulaCase, batch_invariance, check_all_gradients, repeatability};
use mvn_tests::random::config;
use mvn_tests::{Simulated, each};

/// The shortest formulas come first, and so does the simplest failure.
fn cases(series: u64, usual: u32) -> Vec<FormulaCase> {
    let (mut cases, only) = (formula::small_backward_cases(series, config(usual).cases), std::env::var("ONLY"));
    cases.retain(|case| only.iter().all(|part| case.frame.name.contains(part)));
    cases.sort_by_key(|case| case.tree.nodes.len());
    cases
}

pub fn cases_for_sm_90() -> Vec<FormulaCase> {
    cases(23, 216)
}

#[test]
fn the_oracles_gradients_are_its_central_differences() {
    let counts = Mutex::new(Vec::new());
    each(&formula::backward_cases(0..config(400).cases.into(), 150), |case| {
        formula::agrees_with_differences(case).map(|count| counts.lock().unwrap().push(count))
    });
    let (compared, skipped) = counts.into_inner().unwrap().iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    println!("{compared} gradients agreed, and {skipped} had no differences");
    assert!(compared > 9 * skipped);
}

#[test]
fn on_the_cpu() {
    assert!(check_all_gradients(&Cpu, &cases(21, 360)) > 0.5);
}

/// Few of the other cases are opened.
#[test]
fn with_sizes_as_arguments_of_the_launch() {
    let mut cases = formula::backward_cases(0..config(96).cases.into(), 2000);
    cases.iter_mut().for_each(|case| case.frame.opened = true);
    check_all_gradients(&Simulated::sm_90(), &cases);
}

#[test]
fn on_sm_75() {
    check_all_gradients(&Simulated::sm_75(), &cases(22, 72));
}

#[test]
fn on_sm_90() {
    assert!(check_all_gradients(&Simulated::sm_90(), &cases_for_sm_90()) > 0.5);
}

#[test]
fn on_other_architectures() {
    for (series, device) in (31..).zip(Simulated::others()) {
        check_all_gradients(&device, &cases(series, 12));
    }
}

#[test]
fn batch_invariance_on_the_cpu() {
    batch_invariance(&Cpu, cases(24, 48));
}

#[test]
fn batch_invariance_on_sm_90() {
    batch_invariance(&Simulated::sm_90(), cases(25, 24));
}

#[test]
fn two_runs_give_the_same_bits() {
    repeatability(&Cpu, &cases(26, 24));
    repeatability(&Simulated::sm_90(), &cases(27, 24));
}
