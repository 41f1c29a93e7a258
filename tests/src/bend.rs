//! Which kernels a case runs on a GPU. Small cases reach the kernels of large ones by bending the planner's choice.

use mvn_codegen::{
    Call, Calls, Gpu, Hints, MAX_PARAMS, Path, Plan, Problem, Role, Schedule, Sharing, Sizes, Strategy, Tiling, Totals,
    Trial,
};
use mvn_runtime::{Error, SpecError, Step};

use crate::Case;

/// The threads that share a set in a block of a bent schedule: the fewest that need a barrier.
const THREADS: u32 = 64;

/// With this count, teams take turns wherever they can.
const TURNING_COUNT: u64 = 1 << 11;

/// How a case's plan comes about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bend {
    /// As a user's would.
    None,
    /// By one of the candidates that a tuner may choose, which this number picks; as planned if none suits the call.
    Candidate(usize),
    /// By the first such candidate that is staged; as planned if there is none.
    Staged,
    /// As the planner would choose for a batch of this size.
    AsForBatch(usize),
    /// As the planner would choose for a GPU of the same kind with two multiprocessors.
    SmallGpu,
    /// As planned for many sets, but with the second fewest seats, so that backward teams take several turns.
    InTurns,
    /// In one launch with small blocks, which take as many trips as they need.
    Looping {
        /// The blocks that share a set, where the GPU has clusters.
        cluster: u32,
        /// The trips that are kept in shared memory.
        stash: u32,
    },
    /// In one launch, with a set in the registers of a cluster of this many small blocks.
    Cluster(u32),
    /// In several launches with small blocks.
    Split,
    /// In one cooperative launch of small blocks, which keep a trip in shared memory, and take two blocks' sets in a wave.
    Cooperative,
}

/// A launch: its variant's position in the plan, its grid and its parameters.
pub type Launch = (usize, [u32; 2], [u64; MAX_PARAMS]);

/// What a call launches.
pub fn launches(plan: &Plan, call: &Call) -> Result<Vec<Launch>, SpecError> {
    let mut launches = Vec::new();
    plan.dispatch::<SpecError>(call, |variant, grid, params| {
        launches.push((variant, grid, *params));
        Ok(())
    })?;
    Ok(launches)
}

impl Case {
    /// The sizes that the call gives its kernels.
    pub fn sizes(&self, problem: &Problem) -> Sizes {
        problem.sizes(if self.reduces(0) { 1 } else { self.shape()[0] }, self.open_sizes().1.unwrap_or(1))
    }

    /// The call as kernels see it, with each buffer at `address`.
    pub fn call(&self, problem: &Problem, address: impl Fn(Role) -> u64) -> Call {
        let alpha = self.alpha.or(problem.spec.default_alpha()).unwrap_or(0.0);
        let addresses = Role::ALL.iter().map(|&role| (role, address(self.holder(role)))).collect();
        Call { addresses, sizes: self.sizes(problem), epsilon: self.epsilon, alpha }
    }

    /// The plan to run on `gpu`.
    pub fn plan(&self, gpu: &Gpu) -> Result<(Problem, Plan), Error> {
        let problem = self.problem()?;
        let whole = self.whole_plan(&problem, gpu)?;
        if self.bend == Bend::None { Ok((problem, whole)) } else { self.lean_plan(gpu) }
    }

    /// The same launches with none of the other kernels, which saves compiling them.
    pub fn lean_plan(&self, gpu: &Gpu) -> Result<(Problem, Plan), Error> {
        let problem = self.problem()?;
        let plan = self.lean_plan_for(&problem, &self.shifted_call(&problem), gpu)?;
        Ok((problem, plan))
    }

    /// The strategy that the call takes; `None` if it has no elements.
    pub fn strategy(&self, gpu: &Gpu) -> Result<Option<Strategy>, Error> {
        let problem = self.problem()?;
        self.strategy_for(&problem, &self.shifted_call(&problem), gpu)
    }

    fn shifted_call(&self, problem: &Problem) -> Call {
        self.call(problem, |role| self.tensors.get(&role).map_or(0, |it| (it.shift * it.dtype.bytes()) as u64))
    }

    /// The planner's own plan for any operation over the case's sets.
    pub(crate) fn whole_plan(&self, problem: &Problem, gpu: &Gpu) -> Result<Plan, SpecError> {
        self.planning(problem, |problem| Plan::new(problem, gpu))
    }

    /// The [lean plan](Self::lean_plan) of any operation over the case's sets.
    pub(crate) fn lean_plan_for(&self, problem: &Problem, call: &Call, gpu: &Gpu) -> Result<Plan, Error> {
        Ok(match self.strategy_for(problem, call, gpu)? {
            Some(strategy) => self.planning(problem, |problem| Plan::with_strategy(problem, gpu, strategy))?,
            None => self.whole_plan(problem, gpu)?,
        })
    }

    fn opening(&self, problem: &Problem) -> Option<(Problem, Vec<u64>)> {
        self.opened.then(|| problem.opened())?
    }

    fn planning(
        &self,
        problem: &Problem,
        plan: impl FnOnce(&Problem) -> Result<Plan, SpecError>,
    ) -> Result<Plan, SpecError> {
        match self.opening(problem) {
            Some((open, values)) => Ok(plan(&open)?.given(&values)),
            None => plan(problem),
        }
    }

    fn strategy_for(&self, problem: &Problem, call: &Call, gpu: &Gpu) -> Result<Option<Strategy>, Error> {
        if self.elements() == 0 {
            return Ok(None);
        }
        let sizes = match self.bend {
            Bend::AsForBatch(batch) => problem.sizes(batch, call.sizes.len as usize),
            Bend::InTurns if problem.batch.is_some() => {
                Sizes { count: call.sizes.count.max(TURNING_COUNT), ..call.sizes }
            }
            _ => call.sizes,
        };
        let planned_for = if self.bend == Bend::SmallGpu { Gpu::new(gpu.sm, 2, gpu.shared_bytes) } else { *gpu };
        let open = self.opening(problem).map(|(open, _)| open);
        for (calls, planned) in Plan::strategies(open.as_ref().unwrap_or(problem), &planned_for) {
            let route = self.planning(problem, |problem| Plan::with_route(problem, gpu, calls, &planned))?;
            // Only a route that admits a call can find that it has too many blocks.
            let admits = !launches(&route, &Call { sizes, ..*call }).is_ok_and(|launches| launches.is_empty());
            let grids = |strategy: &Strategy| -> Result<Vec<_>, SpecError> {
                let plan = self.planning(problem, |problem| Plan::with_strategy(problem, gpu, strategy.clone()))?;
                Ok(launches(&plan, call)?.into_iter().map(|(_, [blocks, _], _)| blocks).collect())
            };
            if !admits {
                continue;
            }
            let folded =
                self.folded(&planned, problem, gpu).filter(|it| grids(it).is_ok_and(|grids| !grids.is_empty()));
            let mut strategy =
                self.bend(folded.unwrap_or_else(|| planned.clone()), problem, problem.set_len(call.sizes), gpu);
            // A candidate may need an alignment that the planner's choice does without.
            if matches!(self.bend, Bend::Candidate(_) | Bend::Staged) && grids(&strategy)?.is_empty() {
                strategy = planned;
            }
            if !grids(&strategy)?.is_empty() {
                let aiming =
                    |blocks| Strategy { totals: strategy.totals.clone().map(|it| Totals { blocks, ..it }), ..strategy };
                let mut roomier = (2..64).filter(|_| self.bend == Bend::InTurns).map(aiming);
                let mut strategy = roomier.find(|more| grids(more).ok() != grids(&aiming(1)).ok()).unwrap_or(strategy);
                if self.bend == Bend::InTurns && strategy.totals.is_some() {
                    // Fewer seats make for more turns, which may need laps.
                    let calls = Calls { limits_sums: true, ..Calls::ALL };
                    let limited = self.planning(problem, |problem| Plan::with_route(problem, gpu, calls, &strategy))?;
                    strategy.schedule.laps |= launches(&limited, call)?.is_empty();
                }
                return Ok(Some(strategy));
            }
        }
        panic!("{}: no strategy admits the call", self.name)
    }

    /// With folded pixels, for a bend that shares sets. Going backward, the planner folds only very large tensors.
    fn folded(&self, planned: &Strategy, problem: &Problem, gpu: &Gpu) -> Option<Strategy> {
        let shares = matches!(self.bend, Bend::Looping { .. } | Bend::Cluster(_) | Bend::Split | Bend::Cooperative);
        let (own, is_backward) = (planned.schedule, self.step == Step::Backward);
        if !(shares && is_backward && own.aligned && matches!(own.tiling, Tiling::Interleaved { fold: 1, .. })) {
            return None;
        }
        let suits = |it: &Schedule| {
            matches!(it.tiling, Tiling::Interleaved { fold: 2.., .. }) && it.len.multiple == own.len.multiple
        };
        let candidates = Trial::new(problem, gpu, self.opened)?.candidates(false);
        let Schedule { tiling, width, .. } = candidates.into_iter().map(|it| it.schedule).find(suits)?;
        Some(Strategy { schedule: Schedule { tiling, width, ..own }, ..planned.clone() })
    }

    /// Keeps the planner's vectors, which suit the strides, and changes how the blocks share a set.
    fn bend(&self, planned: Strategy, problem: &Problem, set_len: u64, gpu: &Gpu) -> Strategy {
        // The planner's last launch has a thousand threads for a few columns, which is slow to simulate.
        let adding = |&schedule: &Schedule| Schedule {
            tiling: Tiling::Rows { team: 32, teams: 2, path: Path::Direct },
            vectors: 2,
            ..schedule
        };
        let totals = planned
            .totals
            .clone()
            .map(|totals| Totals { adding: totals.adding.iter().map(adding).collect(), ..totals });
        let trial = || Trial::new(problem, gpu, self.opened).filter(|_| planned.schedule.aligned);
        let candidates = || trial().map_or_else(Vec::new, |trial| trial.candidates(true));
        // A small case has no blocks as far ahead as the planner looks.
        let looking_near = |hints: Hints| Hints { blocks_ahead: hints.blocks_ahead.min(1), ..hints };
        let (cluster, stash) = match self.bend {
            _ if matches!(self.step, Step::Merge(_)) => return planned,
            Bend::None => return planned,
            Bend::Candidate(number) => {
                let mut all = candidates();
                return if all.is_empty() { planned } else { all.swap_remove(number % all.len()) };
            }
            Bend::Staged => {
                let is_wanted =
                    |it: &Strategy| it.schedule.is_staged() && (gpu.sm < 90 || it.schedule.hints.blocks_ahead > 0);
                let Some(Strategy { schedule, .. }) = candidates().into_iter().find(is_wanted) else { return planned };
                return Schedule { hints: looking_near(schedule.hints), ..schedule }.into();
            }
            Bend::AsForBatch(_) | Bend::SmallGpu | Bend::InTurns => {
                let hints = looking_near(planned.schedule.hints);
                return Strategy { schedule: Schedule { hints, ..planned.schedule }, totals };
            }
            Bend::Looping { cluster, stash } => (cluster, stash),
            Bend::Cluster(blocks) => (blocks, 0),
            Bend::Split => (1, 0),
            Bend::Cooperative => (1, 1),
        };
        let mut schedule = planned.schedule;
        let (elements_per_turn, sets_per_block) = self.shrink(&mut schedule.tiling, schedule.width);
        // Given moments leave a cluster or a stash nothing to do.
        let (spec, measures) = (&problem.spec, problem.spec.phases.depth() > 0);
        let revisits = measures && (spec.is_backward() || !spec.stored_by_element().is_empty());
        // Shifted vectors are kept nowhere, and no other block of the launch shares them.
        let is_shifted = spec.batch_invariant && schedule.is_peeled();
        schedule.hints.trips_ahead = stash;
        schedule.stash = if revisits && !is_shifted { stash } else { 0 };
        schedule.vectors = match self.bend {
            Bend::Cluster(blocks) => set_len.div_ceil(u64::from(blocks * elements_per_turn)).min(8) as u32,
            _ => 2,
        };
        // A thread holds both partners of each rotation.
        schedule.vectors = schedule.vectors.next_multiple_of(1 << spec.graph.partners(schedule.width.into()).len());
        // So few pieces that some take several trips.
        let blocks = (self.elements() as u64 / set_len).div_ceil(sets_per_block.into()) as u32;
        schedule.sharing = match (self.bend, schedule.sharing) {
            (Bend::Cooperative, _) if revisits && !is_shifted => {
                let chunks = set_len.div_ceil(u64::from(elements_per_turn * schedule.vectors)) as u32;
                Sharing::Cooperative { blocks: 2 * chunks.div_ceil(2) }
            }
            (bend, _) if !measures || matches!(bend, Bend::Split | Bend::Cooperative) => {
                Sharing::Split { measure_blocks: 3 * blocks, apply_blocks: 2 * blocks }
            }
            _ if gpu.sm < 90 || cluster == 1 || is_shifted => Sharing::Alone,
            (_, Sharing::Elastic { blocks, .. }) => Sharing::Elastic { most: cluster, blocks },
            _ => Sharing::Cluster(cluster),
        };
        let small = |mut apart: Schedule| {
            self.shrink(&mut apart.tiling, apart.width);
            Schedule { vectors: 2u32.max(spec.graph.bundle(apart.width.into()) as u32), ..apart }
        };
        Strategy {
            schedule,
            totals: totals.map(|totals| Totals {
                apart: totals.apart.into_iter().map(small).collect(),
                blocks: 3,
                ..totals
            }),
        }
    }

    /// Makes the blocks small. Gives the elements of a set in one vector of each thread, and the sets in a block.
    fn shrink(&self, tiling: &mut Tiling, width: u32) -> (u32, u32) {
        match tiling {
            Tiling::Rows { team, teams, path } => {
                *path = if *path == Path::Staged { Path::Direct } else { *path };
                // A cooperative block has several sets, to share their weights.
                *teams = if self.bend == Bend::Cooperative && self.step != Step::Backward { 2 } else { 1 };
                *team = THREADS / *teams;
                (*team * width, *teams)
            }
            Tiling::Interleaved { columns, rows, fold } => {
                // A block needs a thread for each of its groups, and the planner's rows see to that.
                *rows = (2 * THREADS / *columns).max(width.min(*rows));
                (*rows * *fold * self.group_len(), (*columns * width / (*fold * self.group_len())).max(1))
            }
        }
    }

    fn group_len(&self) -> u32 {
        match self.sets {
            crate::Sets::Groups { count, channel_axis } => (self.shape()[channel_axis] / count) as u32,
            crate::Sets::Axes(_) => 1,
        }
    }
}
