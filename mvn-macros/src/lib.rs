//! The `mvn_kernel!` macro. Use it through `mvn-runtime`, which re-exports and documents it.
//!
//! ```text
//! tokens → parse → Declaration → validate → Kernel (with its PTX) → expand → tokens
//! ```
//!
//! `options` reads its keys into a layout, as `inputs` and `gradients` do a formula's. From there on, both take one path.

mod blame;
mod expand;
mod fields;
mod formula;
mod gradients;
mod in_place;
mod inputs;
mod keys;
mod options;
mod parse;
mod spell;
mod suggest;
mod tensors;
mod validate;

use proc_macro::TokenStream;

use crate::parse::{Declaration, Declarations};
use crate::validate::Kernel;

/// It runs the same generator as the run-time API, and never probes the build machine.
#[proc_macro]
pub fn mvn_kernel(input: TokenStream) -> TokenStream {
    let Declarations(declarations) = syn::parse_macro_input!(input);
    let define = |declaration: &Declaration| match Kernel::new(declaration) {
        Ok(kernel) => expand::kernel(declaration, &kernel),
        Err(error) => expand::mistake(declaration, &error),
    };
    declarations.iter().map(define).collect::<proc_macro2::TokenStream>().into()
}
