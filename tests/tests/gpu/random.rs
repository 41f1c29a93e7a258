//! Random cases from a fixed seed. `PROPTEST_CASES` sets how many.

use std::collections::HashSet;

use mvn_tests::{check, each, random};

use crate::card::{Card, shared};

#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_cases() {
    let (_turn, card) = (shared(), Card::new());
    let cases = random::cases(random::config(random::GPU_CASES).cases);
    each(&cases, |case| check(&card, case).map(drop).map_err(|wrong| format!("{wrong}, for {case:?}")));
    let plans = cases.iter().filter_map(|case| case.lean_plan(&card.gpu).ok());
    let kernels: HashSet<_> = plans.flat_map(|(_, plan)| plan.variants().to_vec()).collect();
    println!("{} random cases ran {} distinct kernels", cases.len(), kernels.len());
}
