//! Chooses the kernels for a problem on a GPU, and the launches of each call.
//!
//! `candidates` lists the schedules that can run, `cost` estimates their times, and `choice` picks a few that serve
//! all calls. `route` turns those into launches, and `dispatch` finds a call's.

mod budget;
mod calls;
mod candidates;
mod choice;
mod cost;
mod demand;
mod dispatch;
mod embed;
mod footprint;
mod listing;
mod route;
mod sizing;
mod task;
mod trial;

pub use calls::Calls;
pub use cost::{Load, Machine};
pub use dispatch::Call;
pub use embed::Embedded;
pub use trial::Trial;

use std::sync::Arc;

use budget::Budget;
use calls::Measures;
use candidates::Request;
use choice::{Choice, choose};
use route::Route;
use task::Tasks;

use crate::gpu::PORTABLE_CLUSTER;
use crate::graph::Node;
use crate::{DType, Gpu, LenRange, Problem, Schedule, SpecError, Variant};

/// One way to carry a call out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Strategy {
    /// The schedule of the launches that reduce over sets or use the result.
    pub schedule: Schedule,
    /// Set if the call has summed outputs.
    pub totals: Option<Totals>,
}

impl From<Schedule> for Strategy {
    /// With no summed outputs.
    fn from(schedule: Schedule) -> Self {
        Self { schedule, totals: None }
    }
}

/// How outputs are summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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

/// The kernels of a problem, and the routes that a call chooses among.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    variants: Arc<Vec<Variant>>,
    /// A call takes the first that admits it. Between them they admit any. Empty sets mostly have no route.
    routes: Vec<Route>,
    measures: Measures,
    /// The values of the symbols, if the plan was [given](Self::given) them.
    symbols: Vec<u64>,
    sm: u32,
    budget: Budget,
    /// The partials of one piece of a set.
    piece_bytes: u64,
    /// Whether any route takes a workspace.
    has_workspace: bool,
    /// Whether a call that gives none takes another route.
    workspace_is_optional: bool,
}

impl Plan {
    /// The planner's choice.
    pub fn new(problem: &Problem, gpu: &Gpu) -> Result<Self, SpecError> {
        let mut plan = Self::without_routes(problem, gpu)?;
        if let Some(rest) = problem.without_elements().filter(Problem::has_work) {
            let tasks = Tasks::of(&rest, gpu);
            plan.add_route(&tasks, Calls::ALL, &Request::of(&tasks.whole).one_thread_for_each_set().into());
            if problem.set_len(problem.sizes(1, 1)) > 0 {
                plan.routes[0].len = LenRange::EMPTY;
            }
        }
        if problem.has_work() {
            let tasks = Tasks::of(problem, gpu);
            let Choice { strategies, workspace_is_optional } = choose(&tasks);
            let first = plan.routes.len();
            for (at, (calls, strategy)) in strategies.iter().enumerate() {
                match strategies[..at].iter().position(|(_, known)| known == strategy) {
                    Some(same) => plan.routes.push(Route { calls: calls.clone(), ..plan.routes[first + same].clone() }),
                    None => plan.add_route(&tasks, calls.clone(), strategy),
                }
            }
            plan.workspace_is_optional =
                workspace_is_optional && plan.routes.last().is_some_and(|last| !last.has_workspace);
        }
        Ok(plan)
    }

    /// For tuning and tests: tries `strategy` first. It must suit the problem as the planner's own would.
    #[doc(hidden)]
    pub fn with_strategy(problem: &Problem, gpu: &Gpu, strategy: Strategy) -> Result<Self, SpecError> {
        Self::with_route(problem, gpu, Calls::ALL, &strategy)
    }

    /// The same for only some `calls`. The others launch nothing.
    #[doc(hidden)]
    pub fn with_route(problem: &Problem, gpu: &Gpu, calls: Calls, strategy: &Strategy) -> Result<Self, SpecError> {
        let mut plan = Self::without_routes(problem, gpu)?;
        plan.add_route(&Tasks::of(problem, gpu), calls, strategy);
        Ok(plan)
    }

    /// For tuning and tests: what the planner chooses, each with the calls that it is for.
    #[doc(hidden)]
    pub fn strategies(problem: &Problem, gpu: &Gpu) -> Vec<(Calls, Strategy)> {
        choose(&Tasks::of(problem, gpu)).strategies
    }

    /// For tuning and tests: the registers that the planner expects a thread to need.
    #[doc(hidden)]
    pub fn registers(problem: &Problem, gpu: &Gpu, schedule: Schedule) -> u64 {
        Tasks::of(problem, gpu).whole.whole_kernel(schedule).registers()
    }

    fn without_routes(problem: &Problem, gpu: &Gpu) -> Result<Self, SpecError> {
        let sm = Gpu::typical(gpu.sm)?.sm;
        let is_fp8 = |(_, node): (_, &Node)| matches!(node, Node::Round(DType::F8E4M3 | DType::F8E5M2, _));
        if gpu.sm < 89 && problem.spec.graph.nodes().any(is_fp8) {
            return Err(SpecError::OldGpu { feature: "an fp8 output", needs: 89, sm: gpu.sm });
        }
        Ok(Self {
            variants: Arc::default(),
            measures: Measures::of(&problem.geometry),
            symbols: Vec::new(),
            routes: Vec::new(),
            sm,
            budget: Budget::of(problem, &gpu.plausible()),
            piece_bytes: problem.piece_bytes(),
            has_workspace: false,
            workspace_is_optional: false,
        })
    }

    /// Every kernel that a call may launch.
    pub fn variants(&self) -> &[Variant] {
        &self.variants
    }

    /// Whether a call of some size needs a workspace.
    #[inline]
    pub fn needs_workspace(&self) -> bool {
        self.has_workspace && !self.workspace_is_optional
    }

    /// The schedules that a call may launch.
    fn schedules(&self) -> impl Iterator<Item = &Schedule> {
        self.routes.iter().flat_map(|route| &route.launches).map(|launch| &self.variants[launch.variant].schedule)
    }

    /// Whether a call may launch clusters.
    pub fn has_clusters(&self) -> bool {
        self.schedules().any(|schedule| schedule.cluster() > 1)
    }

    /// Whether it launches nothing that a portable plan may not.
    pub fn is_portable(&self) -> bool {
        self.schedules().all(|schedule| !schedule.is_cooperative() && u64::from(schedule.cluster()) <= PORTABLE_CLUSTER)
    }

    /// From the plan of a problem that was [opened](Problem::opened), the plan of the problem itself.
    pub fn given(&self, values: &[u64]) -> Self {
        let measures =
            Measures { per_count: self.measures.per_count.given(values), length: self.measures.length.given(values) };
        let length = measures.length.factor;
        let suits = |route: &&Route| {
            route.len.contains(values[0]) && length <= route.len.max && route.calls.lengths.contains(&length)
        };
        let routes: Vec<_> = self.routes.iter().filter(suits).map(|route| route.given(values)).collect();
        Self {
            variants: self.variants.clone(),
            has_workspace: routes.iter().any(|route| route.has_workspace),
            routes,
            measures,
            symbols: values.to_vec(),
            budget: self.budget.map(|size| size.given(values)),
            ..*self
        }
    }
}
