//! Gradients that are derived from formulas.

mod cost;
mod empty;
mod mistakes;
mod random;
mod trust;
mod written;
