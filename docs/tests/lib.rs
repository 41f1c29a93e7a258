//! Each page here has its Rust blocks compiled and run as doctests.

#![doc(test(attr(forbid(unsafe_code), deny(warnings))))]

#[doc = include_str!("../../README.md")]
#[cfg(doctest)]
mod readme {}

#[doc = include_str!("../formulas.md")]
#[cfg(doctest)]
mod formulas {}

#[doc = include_str!("../macro.md")]
#[cfg(doctest)]
mod kernel_macro {}

#[doc = include_str!("../runtime.md")]
#[cfg(doctest)]
mod runtime {}

#[doc = include_str!("../simulator.md")]
#[cfg(doctest)]
mod simulator {}
