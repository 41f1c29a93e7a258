//! Both sides of the planner's thresholds, found by asking it. No size here says where one is.

use std::collections::HashSet;

use mvn_codegen::{Gpu, Plan, Schedule, Strategy, Tiling};
use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::{ANY, Role};
use rayon::prelude::*;

use crate::{Bend, Case, Sets};

/// How far to look for one step's thresholds.
#[derive(Clone, Copy)]
struct Search {
    /// Makes a case of that step.
    step: fn(Case) -> Case,
    /// Each with the most elements in a case.
    bends: &'static [(Bend, usize)],
    /// Up to this many elements, every change of schedule counts. Above it, only a change of [`method`] does.
    cheap: usize,
}

const MANY: Bend = Bend::AsForBatch(1 << 20);

/// Cases that grow with a number. The planner is asked as for one sample, and as for very many.
const SERIES: [fn(usize) -> Case; 12] = [
    |n| Case::layer("aligned rows", F16, &[1, 8 * n]),
    |n| Case::layer("aligned rows", F32, &[1, 4 * n]),
    |n| Case::layer("odd rows", BF16, &[2, 2 * n - 1]),
    |n| Case::layer("moved rows", F32, &[1, 4 * n]).shift(Role::X, 1),
    |n| Case::layer("open rows", F16, &[1, 8 * n]).declaring(1, ANY),
    |n| Case::layer("open odd rows", F32, &[1, 2 * n - 1]).declaring(1, ANY),
    |n| Case::layer("quantized rows", BF16, &[1, 8 * n]).full(Role::Y, mvn_runtime::DType::I8),
    |n| Case::planar("planes", F16, &[1, 4, 2 * n], 1),
    |n| Case::new("segments", F32, &[n, 2, 12], Sets::Axes(vec![0, 2])),
    |n| Case::interleaved("pixels", F16, &[1, n, 80], 8),
    |n| Case::interleaved("folded pixels", F32, &[1, 4 * n, 3], 3),
    |n| Case::interleaved("channels", BF16, &[1, 12, 4 * n], 2),
];

/// The cases for the planner's choices on `gpu`.
pub fn thresholds(gpu: &Gpu) -> Vec<Case> {
    search(Search { step: Case::affine, bends: &[(Bend::None, 1 << 20), (MANY, 1 << 20)], cheap: 1 << 13 }, gpu)
}

/// The same for the backward step. A small GPU's thresholds stand in for those of large sets.
pub fn backward_thresholds(gpu: &Gpu) -> Vec<Case> {
    let step = |case: Case| case.affine().backward();
    let bends = &[(Bend::None, 1 << 13), (MANY, 1 << 15), (Bend::SmallGpu, 1 << 15)];
    // The planner keeps these for sets far too large to search through.
    let (stashed, clustered) = (Bend::Looping { cluster: 2, stash: 1 }, Bend::Cluster(4));
    let shared = [
        (stashed, Case::planar("stashed planes", F16, &[2, 4, 2048], 2)),
        (stashed, Case::layer("stashed rows", F16, &[3, 12_000])),
        (stashed, Case::layer("stashed odd rows", F16, &[3, 12_001])),
        (stashed, Case::layer("a stashed odd row", F16, &[1, 12_001])),
        (stashed, Case::interleaved("stashed folded pixels", F32, &[2, 1400, 3], 3)),
        (clustered, Case::interleaved("clustered folded pixels", F32, &[2, 1400, 3], 3)),
        (Bend::Split, Case::interleaved("split folded pixels", F32, &[2, 1400, 3], 3)),
        (clustered, Case::layer("a clustered odd row", F32, &[1, 6145])),
    ];
    let shared = shared.into_iter().map(|(bend, case)| Case { bend, ..step(case) });
    search(Search { step, bends, cheap: 0 }, gpu).into_iter().chain(shared).chain(summed_apart()).collect()
}

/// Each family in each way of sharing, with gradients whose shapes do not nest.
fn summed_apart() -> impl Iterator<Item = Case> {
    let looping = |cluster| Bend::Looping { cluster, stash: 1 };
    let bends = [Bend::Cluster(2), looping(1), looping(2), Bend::Cooperative, Bend::Split];
    let cases = [
        Case::layer("rows", F16, &[3, 1, 2600]),
        Case::layer("odd rows", F16, &[3, 1, 2601]),
        Case::interleaved("pixels", F16, &[3, 150, 24], 6),
        Case::interleaved("folded pixels", F16, &[3, 1400, 3], 3),
    ];
    let unlike = |case: Case| case.affine().tensor(Role::Bias, F16, &[3, 1, 1]).backward().named("summed apart");
    cases.map(unlike).into_iter().flat_map(move |case| bends.map(|bend| Case { bend, ..case.clone() }))
}

fn search(search: Search, gpu: &Gpu) -> Vec<Case> {
    let series: Vec<_> = SERIES.into_iter().filter(|series| (search.step)(series(1)).problem().is_ok()).collect();
    let mut cases: Vec<_> = series.par_iter().flat_map_iter(|&series| by_size(search, series, gpu)).collect();
    cases.extend(series.iter().flat_map(|&series| by_batch(search, series, gpu)));
    // The planner keeps these for tensors far too large to search through.
    let cooperative = |series: &fn(usize) -> Case| Case { bend: Bend::Cooperative, ..(search.step)(series(900)) };
    cases.extend(series.iter().map(cooperative).map(|case| case.named("cooperative")));
    cases
}

/// A strategy less the counts of threads and vectors, which change at hundreds of lengths.
fn method(mut strategy: Strategy) -> Strategy {
    let blur = |schedule: &mut Schedule| {
        (schedule.vectors, schedule.stash) = (0, schedule.stash.min(1));
        match &mut schedule.tiling {
            Tiling::Rows { team, teams, .. } => (*team, *teams) = (team.div_ceil(256), 0),
            Tiling::Interleaved { columns, rows, .. } => (*columns, *rows) = (0, 0),
        }
    };
    blur(&mut strategy.schedule);
    if let Some(totals) = &mut strategy.totals {
        totals.blocks = 0;
        totals.apart.iter_mut().for_each(blur);
    }
    strategy
}

/// The last size before each strategy first appears, and the first size with it.
fn by_size(Search { step, bends, cheap }: Search, series: fn(usize) -> Case, gpu: &Gpu) -> Vec<Case> {
    let (mut cases, mut seen) = (Vec::new(), HashSet::new());
    for &(bend, most) in bends {
        let case = |n| Case { bend, ..step(series(n)) }.named(format_args!("{bend:?}"));
        let choice = |n, exact: bool| {
            let strategy = case(n).strategy(gpu).expect("the case is valid").expect("the case has elements");
            format!("{:?}", if exact { strategy } else { method(strategy) })
        };
        let mut below = 0;
        for above in
            std::iter::successors(Some(1), |n| Some(n + 1 + n / 16)).take_while(|&n| case(n).elements() <= most)
        {
            let exact = case(above).elements() <= cheap;
            let chosen = choice(above, exact);
            if seen.insert(chosen.clone()) {
                let first = (below + 1..above).collect::<Vec<_>>().partition_point(|&n| choice(n, exact) != chosen);
                cases.extend([below + first, below + first + 1].into_iter().filter(|&n| n > 0).map(case));
            }
            seen.insert(choice(above, false));
            below = above;
        }
    }
    cases.dedup_by(|a, b| a.shape() == b.shape() && a.name == b.name);
    cases
}

/// The last batch that takes each of a plan's routes, and the next one.
fn by_batch(Search { step, bends, .. }: Search, series: fn(usize) -> Case, gpu: &Gpu) -> Vec<Case> {
    let (mut cases, most) = (Vec::new(), bends.iter().map(|&(_, most)| most).max().unwrap_or(0));
    for n in [5, 130, 3000] {
        let sample = step(series(n));
        let problem = sample.problem().expect("the case is valid");
        let per_batch = sample.sizes(&problem).count / sample.shape()[0] as u64;
        let ends = Plan::strategies(&problem, gpu)
            .into_iter()
            .map(|(calls, _)| *calls.samples.end())
            .filter(|&last| last < u64::MAX);
        let batches = ends.flat_map(|last| [0, 1].map(|past| (last / per_batch.max(1) + past) as usize));
        let fitting = batches.map(|batch| sample.clone().with_batch(batch)).filter(|case| case.elements() <= most / 4);
        cases.extend(fitting.map(|case| case.named("batch")));
    }
    cases
}
