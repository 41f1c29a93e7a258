//! Chooses the kernels for a problem on a GPU, and the launches of each call. Every heuristic is in `rules`.

mod dispatch;
mod embed;
mod listing;
mod route;
mod rules;

pub use dispatch::Call;
pub use embed::Embedded;

use route::Route;

use crate::graph::Node;
use crate::schedule::PARTIAL_BYTES;
use crate::{DType, Extent, Gpu, LenRange, Problem, Schedule, SpecError, Variant};

/// Each piece of a split set is this many times the size of its partials, which keeps the workspace to a hundredth of x.
const PIECE_RATIO: u64 = 100;

/// One way to carry a call out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strategy {
    /// The schedule of the launches that reduce over sets or use the result.
    pub schedule: Schedule,
    /// Set if sets are spread over blocks that meet in the workspace: between launches, or in a cooperative one.
    pub split: Option<Split>,
    /// Set if the call has summed outputs.
    pub totals: Option<Totals>,
}

impl From<Schedule> for Strategy {
    /// One launch.
    fn from(schedule: Schedule) -> Self {
        Self { schedule, split: None, totals: None }
    }
}

/// How outputs are summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Totals {
    /// The schedule of each pass that only sums, as [`Problem::apart`] lists them. There are none if the outputs are
    /// summed along with the rest.
    pub apart: Vec<Schedule>,
    /// The blocks that a launch aims for, where its teams take turns.
    pub blocks: u32,
    /// The schedule of each launch that adds subtotals up, for some outputs that are summed alike. A team is a row of
    /// threads.
    pub adding: Vec<Schedule>,
}

/// How many blocks the launches of a split aim for. A cooperative launch has `apply_blocks` at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Split {
    pub measure_blocks: u32,
    pub apply_blocks: u32,
}

/// The kernels of a problem, and the routes that a call chooses among.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    variants: Vec<Variant>,
    /// A call takes the first that admits it. The last admits any. Empty sets mostly have no route.
    routes: Vec<Route>,
    sm: u32,
    batch_invariant: bool,
    grouped: bool,
    set_bytes: Extent,
    /// The partials of one piece of a set.
    piece_bytes: u64,
    needs_workspace: bool,
}

impl Plan {
    /// The planner's choice.
    pub fn new(problem: &Problem, gpu: &Gpu) -> Result<Self, SpecError> {
        let mut plan = Self::without_routes(problem, gpu)?;
        if let Some(rest) = problem.without_elements().filter(Problem::has_work) {
            plan.add_route(&rest, (0, u64::MAX), &rules::one_thread_for_each_set(&rest, gpu));
            if problem.set_len(problem.sizes(1, 1)) > 0 {
                plan.routes[0].len = LenRange::EMPTY;
            }
        }
        if problem.has_work() {
            for (counts, strategy) in Self::strategies(problem, gpu) {
                plan.add_route(problem, counts, &strategy);
            }
        }
        Ok(plan)
    }

    /// For tuning and tests: tries `strategy` first. It must suit the problem as the planner's own would.
    #[doc(hidden)]
    pub fn with_strategy(problem: &Problem, gpu: &Gpu, strategy: Strategy) -> Result<Self, SpecError> {
        let mut plan = Self::without_routes(problem, gpu)?;
        plan.add_route(problem, (0, u64::MAX), &strategy);
        Ok(plan)
    }

    /// For tuning and tests: what the planner chooses, each with its first and last count.
    #[doc(hidden)]
    pub fn strategies(problem: &Problem, gpu: &Gpu) -> Vec<((u64, u64), Strategy)> {
        let gpu = if problem.portable { gpu.portable() } else { *gpu };
        rules::strategies(problem, &gpu.plausible())
    }

    /// For tuning and tests: the registers that the planner expects a thread to need.
    #[doc(hidden)]
    pub fn registers(problem: &Problem, gpu: &Gpu, schedule: Schedule) -> u64 {
        rules::Request::any(problem, gpu).registers(schedule)
    }

    fn without_routes(problem: &Problem, gpu: &Gpu) -> Result<Self, SpecError> {
        let sm = Gpu::typical(gpu.sm)?.sm;
        let is_fp8 = |(_, node): (_, &Node)| matches!(node, Node::Round(DType::F8E4M3 | DType::F8E5M2, _));
        if gpu.sm < 89 && problem.spec.graph.nodes().any(is_fp8) {
            return Err(SpecError::OldGpu { feature: "an fp8 output", needs: 89, sm: gpu.sm });
        }
        Ok(Self {
            variants: Vec::new(),
            routes: Vec::new(),
            sm,
            batch_invariant: problem.spec.batch_invariant,
            grouped: problem.is_grouped(),
            set_bytes: problem.set_bytes(),
            piece_bytes: problem.piece_bytes(),
            needs_workspace: false,
        })
    }

    /// Every kernel that a call may launch.
    pub fn variants(&self) -> &[Variant] {
        &self.variants
    }

    /// Whether a call of some size needs a workspace.
    pub fn needs_workspace(&self) -> bool {
        self.needs_workspace
    }
}

impl Problem {
    /// The partials that one piece of a set leaves.
    fn piece_bytes(&self) -> u64 {
        self.spec.phases.reductions.len().max(1) as u64 * PARTIAL_BYTES
    }

    /// The least of a set that a piece has.
    fn least_piece_bytes(&self) -> u64 {
        PIECE_RATIO * self.piece_bytes()
    }
}
