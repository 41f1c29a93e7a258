//! Each function on its own.

use mvn_runtime::Cpu;
use mvn_tests::Simulated;
use mvn_tests::formula::{functions_keep_their_bounds, nothing_is_folded};

#[test]
fn on_the_cpu() {
    functions_keep_their_bounds(&Cpu, 1 << 17);
}

#[test]
fn on_sm_75() {
    functions_keep_their_bounds(&Simulated::sm_75(), 1 << 13);
}

#[test]
fn on_sm_90() {
    functions_keep_their_bounds(&Simulated::sm_90(), 1 << 16);
}

#[test]
fn no_nan_is_folded_away() {
    crate::on_every_device(nothing_is_folded);
}
