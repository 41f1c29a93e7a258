//! Everything that needs a GPU, in one binary that carries its own data. Run it with `--ignored`.

#![allow(unsafe_code)]

mod card;
mod errors;
mod formulas;
mod green;
mod huge;
mod leaks;
mod modules;
mod random;
mod sanitizers;
mod streams;
mod table;
mod tuning;
