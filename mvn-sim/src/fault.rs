//! What went wrong, and where.

use std::fmt::{self, Display, Formatter};

use crate::origin::Origin;

/// The rule that a launch broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// The parameters, the grid or the chosen blocks do not suit the kernel.
    BadLaunch,
    /// An access outside every buffer, or outside the block's shared memory.
    OutOfBounds,
    /// An access whose address is no multiple of its width.
    Misaligned,
    /// A thread read a register that it had not written.
    UnwrittenRegister,
    /// A load of a byte that nothing had written.
    UnwrittenMemory,
    /// Two accesses to a byte, one of them a write, with nothing to order them.
    Race,
    /// Some threads of a block do not reach a barrier that others do.
    MissedBarrier,
    /// Some lanes of a warp do not reach a shuffle or a vote that others do.
    MissedShuffle,
    /// Threads wait for something that cannot happen.
    Deadlock,
    /// A block used up its [fuel](crate::Launch::fuel).
    Runaway,
    /// A dependent launch touched global memory before `griddepcontrol.wait`.
    EarlyAccess,
    /// A misuse of an mbarrier, of the cluster's barrier or of an asynchronous store.
    ClusterProtocol,
    /// The simulator itself ran out of memory, through no fault of the kernel.
    HostMemory,
}

impl Display for FaultKind {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::BadLaunch => "bad launch",
            Self::OutOfBounds => "out of bounds",
            Self::Misaligned => "misaligned",
            Self::UnwrittenRegister => "unwritten register",
            Self::UnwrittenMemory => "unwritten memory",
            Self::Race => "race",
            Self::MissedBarrier => "missed barrier",
            Self::MissedShuffle => "missed shuffle",
            Self::Deadlock => "deadlock",
            Self::Runaway => "runaway loop",
            Self::EarlyAccess => "early access",
            Self::ClusterProtocol => "cluster protocol",
            Self::HostMemory => "out of the host's memory",
        })
    }
}

/// One thread at one instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The instruction's position in the kernel's body.
    pub position: usize,
    /// The instruction as it is printed.
    pub line: String,
    /// `%ctaid.x` and `%ctaid.y`
    pub block: [u32; 2],
    /// `%tid.x`
    pub thread: u32,
}

impl Display for Site {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { line, block: [x, y], thread, .. } = self;
        write!(f, "`{line}` by thread {thread} of block ({x}, {y})")
    }
}

/// Why a launch was stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Fault {
    /// The rule that was broken.
    pub kind: FaultKind,
    /// The kernel's name.
    pub kernel: String,
    /// The particulars, in words.
    pub detail: String,
    /// Where it happened; a bad launch has no such place.
    pub site: Option<Box<Site>>,
    /// The other party, such as the earlier access of a race.
    pub other: Option<Box<Site>>,
}

impl Display for Fault {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {}: {}", self.kernel, self.kind, self.detail)?;
        self.site.iter().try_for_each(|site| write!(f, "\n  in {site}"))?;
        self.other.iter().try_for_each(|site| write!(f, "\n  against {site}"))
    }
}

/// A fault before its places are spelled out, which takes the kernel and the order of the blocks.
pub(crate) struct Violation {
    pub kind: FaultKind,
    pub detail: String,
    pub origin: Origin,
    pub other: Option<Origin>,
}

pub(crate) type Checked<T = ()> = Result<T, Violation>;

impl Violation {
    #[cold]
    pub fn new(kind: FaultKind, origin: Origin, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into(), origin, other: None }
    }

    pub fn against(self, other: Origin) -> Self {
        Self { other: Some(other), ..self }
    }

    /// Says which byte of which memory the access began at.
    pub fn at_byte(self, offset: i64, memory: impl Display) -> Self {
        Self { detail: format!("{}, at byte {offset} of {memory}", self.detail), ..self }
    }
}
