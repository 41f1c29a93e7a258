//! What the threads of a block share.

use mvn_codegen::ptx::{Kernel, WARP};

use crate::addresses::SHARED_BASE;
use crate::cells::{Cells, check_bounds};
use crate::fault::Checked;
use crate::mbarrier::Mbarrier;
use crate::origin::Origin;
use crate::race::Access;

/// The warps that have reached the barrier so far.
pub(crate) struct Gathering {
    pub first: Origin,
    pub warps: u32,
    pub any: bool,
}

pub(crate) struct Block {
    /// `%ctaid`
    pub index: [u32; 2],
    /// How many barriers it has passed.
    pub epoch: u32,
    pub gathering: Option<Gathering>,
    /// The `or` of the last barrier's predicates.
    pub any: bool,
    pub running_warps: u32,
    pub fuel: u64,
    pub mbarriers: Vec<Mbarrier>,
    /// For each thread, one bit for each of the `mbarriers` that it knows to be complete.
    pub completed: Vec<u32>,
    /// For each thread, how many times it knows the grid's barrier to have opened.
    pub grid_phases: Vec<u16>,
    shared: Cells,
}

impl Block {
    pub fn new(kernel: &Kernel, index: [u32; 2], fuel: u64) -> Self {
        Self {
            index,
            epoch: 0,
            gathering: None,
            any: false,
            running_warps: kernel.threads / WARP,
            fuel,
            mbarriers: Vec::new(),
            completed: vec![0; kernel.threads as usize],
            grid_phases: vec![0; kernel.threads as usize],
            shared: Cells::unwritten(kernel.shared_bytes as usize),
        }
    }

    /// Checks an access to shared memory, and gives the bytes for it to read or write.
    pub fn access(&mut self, address: u32, access: &Access) -> Checked<&mut [u8]> {
        let offset = i64::from(address) - i64::from(SHARED_BASE);
        check_bounds(offset, self.shared.bytes.len() as u64, access)
            .and_then(|()| self.shared.access(offset as usize, access))
            .map_err(|violation| violation.at_byte(offset, "shared memory"))
    }

    /// The mbarriers that some thread knows to be complete.
    pub fn completed_for_any(&self) -> u32 {
        self.completed.iter().fold(0, |any, known| any | known)
    }

    /// Opens the barrier: what any thread did or knew is now ordered for all of them.
    pub fn pass_barrier(&mut self) {
        self.any = self.gathering.take().is_some_and(|gathering| gathering.any);
        self.epoch += 1;
        let completed = self.completed_for_any();
        self.completed.fill(completed);
        let phases = self.grid_phases.iter().copied().fold(0, u16::max);
        self.grid_phases.fill(phases);
    }
}
