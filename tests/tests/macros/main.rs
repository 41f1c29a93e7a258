//! `mvn_kernel!`: its kernels on every device, the items that it declares, and its errors.

#[macro_use]
mod harness;

mod backward;
mod cost;
mod families;
mod features;
mod formula_gradients;
mod formulas;
mod gpu;
mod items;
mod steps;
mod tokens;

#[test]
fn each_mistake_gives_one_error_on_its_token() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
