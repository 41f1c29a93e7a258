//! One table of cases for every device, and the naive f64 oracle that judges them.
//!
//! A [`Case`] describes a call. [`Buffers`] fills its inputs and poisons all else, a [`Device`] runs it, and
//! [`judge`] holds every output to the accuracy bound. [`table`] lists the cases. [`formula`] does all that for
//! operations that a text describes.

mod bend;
mod buffers;
mod case;
pub mod data;
mod device;
pub mod formula;
pub mod gradient;
pub mod huge;
mod judge;
pub mod number;
#[doc(hidden)]
pub mod oracle;
pub mod process;
pub mod properties;
pub mod random;
pub mod specimen;
#[cfg(unix)]
pub mod stand_in;
pub mod table;
pub mod terms;
mod walk;

pub use bend::{Bend, Launch, launches};
pub use buffers::{Buffer, Buffers};
pub use case::{Case, Sets, Tensor};
pub use device::{Device, Simulated, check, check_all, each};
pub use judge::{Verdict, judge, judge_set};
pub use walk::{Walk, Walks};
