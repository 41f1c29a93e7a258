//! The kernels that the tests beside this crate print, tabulate and assemble.

mod case;
mod features;
mod formulas;
mod gallery;
mod planned;

pub use case::Case;
pub use features::{Feature, features};
pub use formulas::formulas;
pub use gallery::{Sample, gallery, specimens};
pub use planned::{matrix, models, planned};
