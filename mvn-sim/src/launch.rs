//! What a launch asks for, and how its blocks fall into clusters.

use mvn_codegen::ptx::Verified;

use crate::fault::{Fault, FaultKind, Site, Violation};
use crate::origin::Origin;

const MAX_GRID: [u32; 2] = [i32::MAX as u32, 65535];

/// One run of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: &'a Verified,
    /// Blocks along x and y.
    pub grid: [u32; 2],
    /// Each parameter's bits.
    pub params: &'a [u64],
    /// Whether it is a programmatic dependent launch, whose threads must wait before they touch global memory.
    pub dependent: bool,
    /// Decides the order of the blocks and of their warps.
    pub seed: u64,
    /// Runs only these blocks, each with its whole cluster. A cooperative kernel runs whole.
    pub blocks: Option<&'a [[u32; 2]]>,
    /// The warp-instructions that each block may execute. `None` allows 2³¹, enough to stream 2²⁸ elements.
    pub fuel: Option<u64>,
}

impl<'a> Launch<'a> {
    /// An ordinary launch of the whole grid, with seed 0.
    pub fn new(kernel: &'a Verified, grid: [u32; 2], params: &'a [u64]) -> Self {
        Self { kernel, grid, params, dependent: false, seed: 0, blocks: None, fuel: None }
    }

    /// The blocks in a cluster.
    fn cluster(&self) -> u32 {
        if self.kernel.elastic { self.grid[1].clamp(2, self.kernel.cluster) } else { self.kernel.cluster }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let (grid, cluster, wanted) = (self.grid, self.cluster(), self.kernel.params.len());
        if self.params.len() != wanted {
            return Err(format!("it takes {wanted} parameters, not {}", self.params.len()));
        }
        if grid.contains(&0) || grid[0] > MAX_GRID[0] || grid[1] > MAX_GRID[1] {
            return Err(format!("the grid {grid:?} is empty or exceeds {MAX_GRID:?}"));
        }
        if !grid[1].is_multiple_of(cluster) {
            return Err(format!("{} blocks along y do not make clusters of {cluster}", grid[1]));
        }
        match self.blocks.unwrap_or_default().iter().find(|[x, y]| *x >= grid[0] || *y >= grid[1]) {
            Some(block) => Err(format!("block {block:?} is outside the grid {grid:?}")),
            None => Ok(()),
        }
    }

    /// The blocks along x and y that run together: a cluster, or the whole grid of a cooperative kernel.
    pub(crate) fn together(&self) -> [u32; 2] {
        if self.kernel.is_cooperative() { self.grid } else { [1, self.cluster()] }
    }

    /// The first block of each cluster to run.
    pub(crate) fn leaders(&self) -> Vec<[u32; 2]> {
        if self.kernel.is_cooperative() {
            return vec![[0, 0]];
        }
        let cluster = self.cluster();
        let Some(chosen) = self.blocks else {
            let column = |x| (0..self.grid[1]).step_by(cluster as usize).map(move |y| [x, y]);
            return (0..self.grid[0]).flat_map(column).collect();
        };
        let mut leaders: Vec<_> = chosen.iter().map(|&[x, y]| [x, y - y % cluster]).collect();
        leaders.sort_unstable();
        leaders.dedup();
        leaders
    }

    pub(crate) fn fault(&self, kind: FaultKind, detail: String) -> Fault {
        Fault { kind, kernel: self.kernel.name.clone(), detail, site: None, other: None }
    }

    pub(crate) fn spell_out(&self, violation: Violation, leaders: &[[u32; 2]]) -> Fault {
        let site = |Origin { block, thread, position, .. }| {
            let [width, height] = self.together();
            let ([x, y], rank) = (leaders[(block / (width * height)) as usize], block % (width * height));
            let position = position as usize;
            Box::new(Site {
                position,
                line: self.kernel.line(position),
                block: [x + rank / height, y + rank % height],
                thread,
            })
        };
        let Violation { kind, detail, origin, other } = violation;
        Fault { site: Some(site(origin)), other: other.map(site), ..self.fault(kind, detail) }
    }
}
