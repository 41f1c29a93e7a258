//! The state of an mbarrier, which counts the bytes that the blocks of a cluster send to one of them.

use std::fmt::{self, Display, Formatter};

use crate::addresses::SHARED_BASE;
use crate::fault::{Checked, FaultKind, Violation};
use crate::origin::Origin;
use crate::warp::Mask;

/// An mbarrier in its first phase.
pub(crate) struct Mbarrier {
    pub address: u32,
    pub init: Origin,
    /// Whether the thread that made it has since passed `fence.mbarrier_init`.
    pub published: bool,
    /// The phase of the cluster's barrier, from 1, that carries it to the other blocks.
    pub released_in: Option<u32>,
    pub expected: Option<u32>,
    pub received: u32,
    pub last_sender: Option<Origin>,
    /// For each warp, the lanes that have tried to wait.
    pub tried: [Mask; 32],
}

impl Mbarrier {
    pub fn new(address: u32, init: Origin) -> Self {
        let (published, released_in, expected, received, last_sender, tried) = Default::default();
        Self { address, init, published, released_in, expected, received, last_sender, tried }
    }

    pub fn is_complete(&self) -> bool {
        self.expected == Some(self.received)
    }

    pub fn check_count(&self, origin: Origin) -> Checked {
        if self.expected.is_some_and(|expected| self.received > expected) {
            return Err(misuse(origin, self.to_string()));
        }
        Ok(())
    }
}

impl Display for Mbarrier {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "the mbarrier at byte {} received {} bytes", self.address - SHARED_BASE, self.received)?;
        match self.expected {
            Some(expected) => write!(f, " and expects {expected}"),
            None => write!(f, " but no arrival"),
        }
    }
}

pub(crate) fn misuse(origin: Origin, detail: impl Into<String>) -> Violation {
    Violation::new(FaultKind::ClusterProtocol, origin, detail)
}
