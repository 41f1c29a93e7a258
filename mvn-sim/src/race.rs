//! The past accesses that a later one could race with.

use crate::fault::{Checked, FaultKind, Violation};
use crate::origin::Origin;

/// Accesses are aligned and at most this wide, so each lies in one granule and its bytes are a 16-bit mask.
pub(crate) const GRANULE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Read,
    Write,
    /// A relaxed write, and a relaxed read. They do not race with each other.
    Post,
    Poll,
    /// A write that lands at some time before this mbarrier of the receiving block completes.
    Send {
        mbarrier: u8,
    },
    /// Makes the bytes an mbarrier, which no plain access may touch from then on.
    Reserve,
}

impl Action {
    pub fn reads(self) -> bool {
        matches!(self, Self::Read | Self::Poll)
    }

    /// Whether the two need no order.
    fn tolerates(self, other: Self) -> bool {
        (self.reads() && other.reads()) || matches!((self, other), (Self::Post, Self::Poll) | (Self::Poll, Self::Post))
    }

    /// Whether all that would race with an `earlier` access races with this one too.
    fn stands_in_for(self, earlier: Self) -> bool {
        self == earlier || !(self.reads() || self == Self::Post)
    }
}

/// One thread's access.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub origin: Origin,
    pub action: Action,
    pub width: u32,
    /// The first block of the running cluster. Those before it have finished.
    pub first_running: u32,
    /// One bit for each mbarrier of the accessed memory that the thread knows to be complete.
    pub completed: u32,
    /// How many times the thread knows the grid's barrier to have opened.
    pub grid_phases: u16,
}

struct Record {
    origin: Origin,
    action: Action,
    /// The bytes for which this access still matters. With none, the record is free.
    bytes: u16,
    /// The first phase of the grid's barrier at which its block arrived after it.
    released_in: u16,
    next: u32,
}

impl Record {
    fn precedes(&self, access: &Access) -> bool {
        match self.action {
            Action::Read | Action::Write | Action::Post | Action::Poll => {
                self.origin.precedes(access.origin) || self.released_in < access.grid_phases
            }
            Action::Send { mbarrier } => access.completed >> mbarrier & 1 == 1,
            Action::Reserve => false,
        }
    }

    fn race_with(&self, access: &Access) -> Violation {
        let now = if access.action.reads() { "read" } else { "write" };
        let before = match self.action {
            Action::Read | Action::Poll => "a read",
            Action::Write | Action::Post => "a write",
            Action::Send { .. } => "an asynchronous store",
            Action::Reserve => "the use of an mbarrier",
        };
        Violation::new(FaultKind::Race, access.origin, format!("nothing orders this {now} after {before}"))
            .against(self.origin)
    }
}

/// For each granule, a linked list of the accesses of this launch that no later one stands in for.
#[derive(Default)]
pub(crate) struct History {
    heads: Vec<u32>,
    records: Vec<Record>,
}

/// Past every record, so it ends a list.
const END: u32 = u32::MAX;

/// Past every phase of the grid's barrier.
const NEVER: u16 = u16::MAX;

impl History {
    /// Checks an access to `bytes` of `granule` against the earlier ones, and remembers it.
    pub fn admit(&mut self, granule: usize, bytes: u16, access: &Access) -> Checked {
        if granule >= self.heads.len() {
            self.heads.resize((granule + 1).next_power_of_two(), END);
        }
        // Whatever would race with this read also races with a read by a finished block, and with one of any two
        // concurrent reads by this block. Leaving it out there keeps the lists short when every thread reads a byte.
        let (mut witnessed, mut read_by_peer) = (0, 0);
        let mut free = None;
        let mut link = self.heads[granule];
        while let Some(record) = self.records.get_mut(link as usize) {
            if record.bytes & bytes != 0 {
                if record.precedes(access) {
                    if access.action.stands_in_for(record.action) {
                        record.bytes &= !bytes;
                    }
                } else if !access.action.tolerates(record.action) {
                    return Err(record.race_with(access));
                } else if access.action == record.action && record.origin.block < access.first_running {
                    witnessed |= record.bytes;
                } else if access.action == record.action && record.origin.block == access.origin.block {
                    witnessed |= record.bytes & read_by_peer;
                    read_by_peer |= record.bytes;
                }
            }
            if record.bytes == 0 {
                free = Some(link as usize);
            }
            link = record.next;
        }
        if bytes & !witnessed != 0 {
            self.remember(granule, bytes & !witnessed, access, free);
        }
        Ok(())
    }

    /// Marks the accesses that this `phase` of the grid's barrier orders.
    pub fn release(&mut self, phase: u16, is_before_arrival: &impl Fn(Origin) -> bool) {
        let is_new = |record: &&mut Record| record.released_in == NEVER && is_before_arrival(record.origin);
        self.records.iter_mut().filter(is_new).for_each(|record| record.released_in = phase);
    }

    fn remember(&mut self, granule: usize, bytes: u16, access: &Access, free: Option<usize>) {
        let record = |next| Record { origin: access.origin, action: access.action, bytes, released_in: NEVER, next };
        match free {
            Some(free) => self.records[free] = record(self.records[free].next),
            None => {
                let next = std::mem::replace(&mut self.heads[granule], self.records.len() as u32);
                self.records.push(record(next));
            }
        }
    }
}
