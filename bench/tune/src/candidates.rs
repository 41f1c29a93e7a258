//! Strategies to try. They keep the planner's family, which depends on the layout and not on tuning.

use itertools::{Itertools, iproduct};
use mvn_codegen::{Dim, Gpu, Hints, Plan, Problem, Schedule, Split, Strategy, Tiling, Totals, volume};

const CLUSTERS: [u32; 5] = [1, 2, 4, 8, 16];
const MAX_THREADS: u32 = 1024;
/// The most vectors that fit a block's registers.
const BLOCK_VECTORS: u32 = 8192;
/// The shared memory that the driver keeps of each block's.
const RESERVED_BYTES: u32 = 1024;

/// One way to lay threads over memory, for any number of threads along the set.
struct Shape<'a> {
    problem: &'a Problem,
    gpu: &'a Gpu,
    base: &'a Strategy,
    /// The vectors that those threads share.
    len: u32,
    tiling: Box<dyn Fn(u32) -> Option<Tiling>>,
    /// The numbers of them to try where a block takes steps.
    depths: Vec<u32>,
}

pub fn shapes(problem: &Problem, gpu: &Gpu, chosen: &Strategy) -> Vec<Strategy> {
    let schedule = Schedule { cluster: 1, cooperative: false, staged: false, stash: 0, ..chosen.schedule };
    let base = &Strategy { schedule, split: None, totals: chosen.totals.clone() };
    let shapes = match schedule.tiling {
        Tiling::Rows { peeled, .. } => rows(problem, gpu, base, peeled),
        Tiling::Interleaved { columns, fold, .. } => strips(problem, gpu, base, columns, fold),
    };
    let found = shapes.iter().flat_map(|shape| [shape.resident(), shape.stashed(), shape.split(), shape.cooperative()]);
    let fits = |it: &Strategy| it.schedule.threads() * it.schedule.vectors <= BLOCK_VECTORS;
    let found = found.flatten().filter(fits).chain(staged(problem, base));
    found.filter(|it| it.schedule.holds_blocks_and_runs(&problem.spec)).unique().collect()
}

pub fn set_len(problem: &Problem) -> u32 {
    volume(&problem.geometry.reduced).factor as u32
}

fn team_for(threads: u32) -> u32 {
    if threads <= 32 { threads.next_power_of_two() } else { threads.next_multiple_of(32) }
}

fn rows<'a>(problem: &'a Problem, gpu: &'a Gpu, base: &'a Strategy, peeled: bool) -> Vec<Shape<'a>> {
    let len = set_len(problem).div_ceil(base.schedule.width);
    let shape = |teams: Box<dyn Fn(u32) -> u32>, depths| {
        let tiling = move |threads| {
            let (team, teams) = (team_for(threads), teams(team_for(threads)));
            let is_block = team * teams <= MAX_THREADS && (team * teams).is_multiple_of(32);
            (is_block && (team >= 8 || !peeled)).then_some(Tiling::Rows { team, teams, peeled })
        };
        Shape { problem, gpu, base, len, tiling: Box::new(tiling), depths }
    };
    if len <= 256 {
        return [32, 128, 256, 512].map(|block| shape(Box::new(move |team| (block / team).max(1)), vec![])).into();
    }
    // Sets in one block share their weights in L1.
    let sets = problem.sets(problem.sizes(problem.batch.unwrap_or(1), 1));
    let sharing = [4, 16].into_iter().filter(|&teams| len > 1 << 15 && sets >= teams.into());
    let sharing = sharing.map(|teams| shape(Box::new(move |_| teams), vec![512 / teams, 1024 / teams]));
    sharing.chain([shape(Box::new(|_| 1), vec![128, 256, 512, 1024])]).collect()
}

fn strips<'a>(problem: &'a Problem, gpu: &'a Gpu, base: &'a Strategy, planned: u32, fold: u32) -> Vec<Shape<'a>> {
    let (width, size) = (base.schedule.width, |dim: &Dim| dim.size.factor as u32);
    let group_len =
        problem.geometry.reduced.last().filter(|dim| dim.strides[problem.spec.lead()].factor == 1).map_or(1, size);
    let all = group_len * problem.geometry.kept.last().map_or(1, size) * fold / width;
    let least = if fold > 1 { planned } else { (1..).find(|n| (n * width).is_multiple_of(group_len)).unwrap_or(1) };
    let shape = |columns: u32| {
        let groups = columns * width / (fold * group_len);
        let tiling = move |rows: u32| {
            let fits = (64.max(groups)..=MAX_THREADS).contains(&(rows * columns));
            fits.then_some(Tiling::Interleaved { columns, rows, fold })
        };
        let (len, depths) =
            (set_len(problem) / (group_len * fold), [256, 512, 1024].map(|block| block / columns).into());
        Shape { problem, gpu, base, len, tiling: Box::new(tiling), depths }
    };
    let is_round = |&columns: &u32| columns == all || (columns / least).is_power_of_two() && columns <= 32;
    (least..=all.min(80)).step_by(least as usize).filter(|&columns| columns >= 2).filter(is_round).map(shape).collect()
}

/// For short rows that are not whole vectors, or only a few.
fn staged(problem: &Problem, base: &Strategy) -> Vec<Strategy> {
    let (len, widest) = (set_len(problem), 16 / problem.spec.element_bytes() as u32);
    let longest = if len.is_multiple_of(widest) { 12 * widest } else { 64 * widest };
    if len > longest || problem.spec.is_backward() || !matches!(base.schedule.tiling, Tiling::Rows { .. }) {
        return Vec::new();
    }
    let width = widest.min(1 << len.trailing_zeros());
    let schedule = |(team, block): (u32, u32)| {
        let (vectors, teams) = (len.div_ceil(team * width), block / team);
        let (tiling, hints) = (
            Tiling::Rows { team, teams, peeled: false },
            Hints { early_inputs: true, blocks_ahead: (3 << 20) / (teams * len * 16 / widest), ..Hints::default() },
        );
        let schedule = Schedule { tiling, width, vectors, staged: true, hints, ..base.schedule };
        ((4..=48).contains(&(vectors * width)) && (teams * width).is_multiple_of(widest))
            .then(|| Strategy { schedule, ..base.clone() })
    };
    iproduct!([1, 2, 4, 8, 16, 32], [64, 128, 256]).filter_map(schedule).collect()
}

impl Shape<'_> {
    /// Keeps about as many vectors seated on a multiprocessor as the planner does.
    fn with(&self, schedule: Schedule) -> Strategy {
        let (held, waves) = (|it: Schedule| it.threads() * it.vectors, self.gpu.multiprocessors);
        let reseat = |totals: Totals| {
            let blocks = totals.blocks * held(self.base.schedule) / held(schedule);
            Totals { blocks: (blocks / waves).max(1) * waves, ..totals }
        };
        Strategy { schedule, totals: self.base.totals.clone().map(reseat), split: None }
    }

    fn resident(&self) -> Vec<Strategy> {
        let clusters = CLUSTERS.into_iter().filter(|&cluster| cluster == 1 || self.len / cluster >= self.least_share());
        let schedule = |(cluster, vectors): (u32, u32)| {
            let tiling = (self.tiling)(self.len.div_ceil(cluster * vectors))?;
            let schedule = Schedule { tiling, vectors, cluster, ..self.base.schedule };
            let hints = Hints { early_inputs: vectors <= 4, ..schedule.hints };
            Some(self.with(Schedule { hints, ..schedule }))
        };
        iproduct!(clusters, [1, 2, 3, 4, 5, 6, 8]).filter_map(schedule).collect()
    }

    fn least_share(&self) -> u32 {
        if matches!(self.base.schedule.tiling, Tiling::Rows { .. }) { 100 } else { 1 }
    }

    /// The blocks that need several steps, each with how many.
    fn stepping(&self) -> impl Iterator<Item = (Schedule, u32)> {
        iproduct!(&self.depths, [2, 4, 8]).filter_map(|(&depth, vectors)| {
            let schedule = Schedule { tiling: (self.tiling)(depth)?, vectors, ..self.base.schedule };
            Some((schedule, self.len.div_ceil(depth * vectors))).filter(|&(_, steps)| steps > 1)
        })
    }

    /// The steps that can wait in shared memory, with this many `blocks` on a multiprocessor.
    fn room(&self, strategy: &Strategy, blocks: u32) -> u32 {
        if !strategy.schedule.holds_blocks_and_runs(&self.problem.spec) {
            return 0;
        }
        let bytes = |stash| {
            let strategy = Strategy { schedule: Schedule { stash, ..strategy.schedule }, ..strategy.clone() };
            Plan::with_strategy(self.problem, self.gpu, strategy)
                .map_or(0, |plan| plan.variants()[0].generate().shared_bytes)
        };
        let (share, scratch) = ((self.gpu.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES, bytes(0));
        share.saturating_sub(scratch) / (bytes(1) - scratch).max(1)
    }

    fn stashed(&self) -> Vec<Strategy> {
        let schedule = |(cluster, vectors, steps): (u32, u32, u32)| {
            let tiling = (self.tiling)(self.len.div_ceil(cluster * vectors * steps))?;
            let hints = Hints { steps_ahead: 2, ..self.base.schedule.hints };
            let schedule = Schedule { tiling, vectors, cluster, stash: steps - 1, hints, ..self.base.schedule };
            let is_busy = self.len * 4 >= self.depth(tiling) * cluster * vectors * steps * 3;
            let is_round = [128, 192, 256, 384, 512]
                .iter()
                .any(|&round: &u32| (round * 3 / 4..=round).contains(&schedule.threads()));
            (is_busy && is_round).then(|| self.with(schedule))
        };
        let found = iproduct!(1..=16, [2, 4, 8], [2, 3, 4, 6, 8]).filter_map(schedule);
        found.filter(|strategy| strategy.schedule.stash <= self.room(strategy, 1)).collect()
    }

    /// The threads that share a set's vectors.
    fn depth(&self, tiling: Tiling) -> u32 {
        match tiling {
            Tiling::Rows { team, .. } => team,
            Tiling::Interleaved { rows, .. } => rows,
        }
    }

    fn spread(&self, schedule: Schedule, waves: u32) -> Strategy {
        let blocks = self.gpu.multiprocessors * waves;
        Strategy { split: Some(Split { measure_blocks: blocks, apply_blocks: blocks }), ..self.with(schedule) }
    }

    fn split(&self) -> Vec<Strategy> {
        let long = self.stepping().filter(|&(_, steps)| steps > 16).collect_vec();
        iproduct!(long, [1, 2, 4]).map(|((schedule, _), waves)| self.spread(schedule, waves)).collect()
    }

    /// Those with too many blocks are refused at their launch.
    fn cooperative(&self) -> Vec<Strategy> {
        let long = self.stepping().filter(|&(_, steps)| steps > 4).map(|(schedule, _)| schedule).collect_vec();
        let fills_registers = |&(schedule, blocks): &(Schedule, u32)| {
            let threads = schedule.threads() * blocks;
            (256..=MAX_THREADS).contains(&threads) && threads * schedule.vectors <= BLOCK_VECTORS / 2
        };
        let strategy = |(schedule, blocks): (Schedule, u32)| {
            let hints = Hints { resident_blocks: blocks, steps_ahead: 1, blocks_ahead: 0, ..schedule.hints };
            let mut strategy = self.spread(Schedule { cooperative: true, hints, ..schedule }, blocks);
            strategy.schedule.stash = self.room(&strategy, blocks);
            strategy
        };
        iproduct!(long, [1, 2]).filter(fills_registers).map(strategy).collect()
    }
}
