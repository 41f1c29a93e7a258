//! Each test runs on the CPU and, with the `cuda` feature, on GPU 0 too.

mod common;
mod formula_usage;
mod formulas;
mod layer_usage;
mod layers;
