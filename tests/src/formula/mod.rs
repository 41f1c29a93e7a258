//! Random formulas, and an oracle for them that shares nothing with the parser, the graph or the devices.
//!
//! A [`Tree`] is a formula as the tests see it. A [`FormulaCase`] gives it sets, tensors and a bend, a [`Device`] runs
//! its text, and [`judge`] holds every output between the [`Bounds`] that the manual allows. A case with gradients
//! is a backward call, which [`judge_gradients`] holds to a pass back over the tree.

mod accuracy;
mod backward;
mod bounds;
mod buffers;
mod case;
mod device;
mod differences;
mod draw;
mod exact;
mod functions;
mod gradients;
mod grow;
mod judge;
mod oracle;
mod read;
mod reverse;
mod slopes;
mod text;
mod training;
mod tree;
mod written;

pub use accuracy::ACCURACY;
pub use backward::{before_backward, check_all_gradients, check_gradients, judge_gradients, repeatability};
pub use bounds::Bounds;
pub use buffers::{Memory, Region};
pub use case::{Contents, FormulaCase, Input, Output};
pub use device::{Device, batch_invariance, check, check_all};
pub use differences::agrees_with_differences;
pub use draw::{cases, on_specimens, small_cases};
pub use functions::{functions_keep_their_bounds, nothing_is_folded};
pub use gradients::{backward_cases, small_backward_cases};
pub use judge::{Tightness, judge};
pub use read::Inputs;
pub use training::{every_broadcast, over_tokens, training};
pub use tree::{Comparison, Function, Node, Operator, Scope, Statistic, Tree};
pub use written::{Given, run};
