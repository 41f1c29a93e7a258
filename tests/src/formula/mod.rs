//! Random formulas, and an oracle for them that shares nothing with the parser, the graph or the devices.
//!
//! A [`Tree`] is a formula as the tests see it. A [`FormulaCase`] gives it sets, tensors and a route, a [`Device`] runs
//! its text, and [`judge`] holds every output between the [`Bounds`] that the manual allows.

mod accuracy;
mod bounds;
mod buffers;
mod case;
mod device;
mod draw;
mod functions;
mod grow;
mod judge;
mod oracle;
mod text;
mod tree;
mod written;

pub use accuracy::ACCURACY;
pub use bounds::Bounds;
pub use buffers::{Memory, Region};
pub use case::{Contents, FormulaCase, Input, Output};
pub use device::{Device, batch_invariance, check, check_all};
pub use draw::{cases, on_families, small_cases};
pub use functions::{functions_keep_their_bounds, nothing_is_folded};
pub use judge::{Tightness, judge};
pub use tree::{Comparison, Function, Node, Operator, Scope, Statistic, Tree};
pub use written::{Given, run};
