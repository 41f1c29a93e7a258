//! The calls of the runtime that one operation may take.

use crate::options::Options;
use crate::tensor::Forms;

/// Which of an operation's calls a job is.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Forward,
    /// The same, and it also writes the statistics that the backward call reads.
    Saving,
    Backward,
}

impl Call {
    /// The last one that is needed for these inputs.
    pub fn last(options: &Options, inputs: &Forms) -> Self {
        if options.seeds(inputs).is_empty() { Self::Forward } else { Self::Backward }
    }
}
