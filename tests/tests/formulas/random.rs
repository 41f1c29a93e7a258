//! Random formulas from fixed seeds. `PROPTEST_CASES` asks for more of them.

use mvn_runtime::{Cpu, DType};
use mvn_tests::formula::{FormulaCase, batch_invariance, check_all, small_cases};
use mvn_tests::random::config;
use mvn_tests::{Simulated, specimen};

fn cases(series: u64, usual: u32) -> Vec<FormulaCase> {
    small_cases(series, config(usual).cases)
}

/// Only one specimen is staged, which would leave too much to chance.
pub fn cases_for_sm_90() -> Vec<FormulaCase> {
    let staged = specimen::named("odd staged rows", DType::F32);
    cases(3, 480).into_iter().chain((0..24).map(|seed| FormulaCase::over(&staged, seed))).collect()
}

#[test]
fn on_the_cpu() {
    assert!(check_all(&Cpu, &cases(1, 576)) > 0.95);
}

#[test]
fn on_sm_75() {
    check_all(&Simulated::sm_75(), &cases(2, 144));
}

#[test]
fn on_sm_90() {
    assert!(check_all(&Simulated::sm_90(), &cases_for_sm_90()) > 0.95);
}

#[test]
fn on_other_architectures() {
    for (series, device) in (6..).zip(Simulated::others()) {
        check_all(&device, &cases(series, 24));
    }
}

#[test]
fn batch_invariance_on_the_cpu() {
    batch_invariance(&Cpu, cases(4, 96));
}

#[test]
fn batch_invariance_on_sm_90() {
    batch_invariance(&Simulated::sm_90(), cases(5, 72));
}
