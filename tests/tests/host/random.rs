//! Random cases from a fixed seed. `PROPTEST_CASES` asks for more of them.

use std::collections::BTreeSet;

use mvn_runtime::{Cpu, Gpu};
use mvn_tests::random::{self, SMALL, backward_call, forward_call};
use mvn_tests::{Bend, Case, Device, Simulated, check};
use proptest::prelude::*;
use proptest::sample::select;

use crate::plans::{both_ways, sweep, traits};

fn holds(device: &dyn Device, case: &Case) -> Result<(), TestCaseError> {
    check(device, case).map(drop).map_err(TestCaseError::fail)
}

proptest! {
    #![proptest_config(random::config(500))]

    #[test]
    fn on_the_cpu(case in forward_call(SMALL)) {
        holds(&Cpu, &case)?;
    }

    #[test]
    fn on_sm_75(case in forward_call(SMALL)) {
        holds(&Simulated::sm_75(), &case)?;
    }

    #[test]
    fn on_sm_90(case in forward_call(SMALL)) {
        holds(&Simulated::sm_90(), &case)?;
    }
}

proptest! {
    #![proptest_config(random::config(150))]

    #[test]
    fn backward_on_the_cpu(case in backward_call(SMALL)) {
        holds(&Cpu, &case)?;
    }

    #[test]
    fn backward_on_sm_75(case in backward_call(SMALL)) {
        holds(&Simulated::sm_75(), &case)?;
    }

    #[test]
    fn backward_on_sm_90(case in backward_call(SMALL)) {
        holds(&Simulated::sm_90(), &case)?;
    }
}

proptest! {
    #![proptest_config(random::config(75))]

    #[test]
    fn on_other_architectures(case in forward_call(SMALL), device in select(Simulated::others())) {
        holds(&device, &case)?;
    }

    #[test]
    fn backward_on_other_architectures(case in backward_call(SMALL), device in select(Simulated::others())) {
        holds(&device, &case)?;
    }
}

#[test]
fn the_gpus_cases_reach_all_that_the_planner_chooses_for_large_tensors() {
    let reached = |cases: Vec<Case>| -> BTreeSet<_> {
        let planned = cases.iter().filter(|case| case.bend == Bend::None);
        planned.filter_map(|case| case.strategy(&Gpu::H100).unwrap()).flat_map(traits).collect()
    };
    let (wanted, random) = (reached(both_ways(sweep())), reached(random::cases(random::GPU_CASES)));
    assert!(wanted.is_subset(&random), "{random:?} is not all of {wanted:?}");
}
