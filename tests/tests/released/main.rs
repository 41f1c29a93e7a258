//! A program written against the first release, which names all that `mvn-runtime` promised there, with its types.
//!
//! If it stops compiling, so do users' programs: mend the library, and never these files. Unlike a comparison of
//! rustdoc's output, it follows re-exports into the inner crates, and covers what the macro writes.

#![allow(unsafe_code, deprecated, clippy::type_complexity)]

mod data;
mod functions;
mod macros;
mod traits;
