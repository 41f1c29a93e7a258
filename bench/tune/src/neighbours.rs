//! Small changes to a strategy.

use mvn_codegen::{Gpu, Hints, Path, Schedule, Sharing, Strategy, Tiling, Totals, Trial};

/// The strategies that differ in one hint, or in the grid of one launch.
pub fn neighbours(trial: &Trial, gpu: &Gpu, strategy: &Strategy) -> Vec<Strategy> {
    let hinted =
        |schedule: Schedule| other_hints(trial, schedule).into_iter().map(move |hints| Schedule { hints, ..schedule });
    let waves = |waves: &'static [u32]| waves.iter().map(|waves| waves * gpu.multiprocessors);
    let grids = waves(&[1, 2, 4, 8, 16]).flat_map(|blocks| match strategy.schedule.sharing {
        Sharing::Split { measure_blocks, apply_blocks } => vec![
            Sharing::Split { measure_blocks: blocks, apply_blocks },
            Sharing::Split { measure_blocks, apply_blocks: blocks },
        ],
        _ => Vec::new(),
    });
    let totals = strategy.totals.iter().flat_map(|totals| {
        let adding = [(8, 32), (16, 16), (32, 8)].map(|(team, teams)| Tiling::Rows { team, teams, path: Path::Direct });
        let (schedule, hints) = (totals.adding[0], totals.adding[0].hints);
        let triggered = Schedule { hints: Hints { early_trigger: !hints.early_trigger, ..hints }, ..schedule };
        let schedules = adding.map(|tiling| Schedule { tiling, ..schedule }).into_iter().chain([triggered]);
        let seats = waves(&[1, 2, 3, 4, 6]).map(move |blocks| Totals { blocks, ..totals.clone() });
        seats.chain(
            schedules.map(move |schedule| Totals { adding: vec![schedule; totals.adding.len()], ..totals.clone() }),
        )
    });
    hinted(strategy.schedule)
        .chain(grids.map(|sharing| Schedule { sharing, ..strategy.schedule }))
        .map(|schedule| Strategy { schedule, ..strategy.clone() })
        .chain(totals.map(|totals| Strategy { totals: Some(totals), ..strategy.clone() }))
        .collect()
}

/// How unlike two schedules are: 4 for a doubling of one of their sizes, and more for another way of sharing.
pub fn distance(a: &Schedule, b: &Schedule) -> u32 {
    let sizes = |it: &Schedule| {
        let breadth = if let Tiling::Interleaved { columns, .. } = it.tiling { columns } else { 1 };
        [it.threads(), it.vectors, it.cluster(), it.stash + 1, breadth, 1 + it.hints.blocks_ahead.min(1)]
    };
    let doublings: f32 = sizes(a).into_iter().zip(sizes(b)).map(|(a, b)| (a as f32 / b as f32).log2().abs()).sum();
    let way = |it: &Schedule| (it.meets_in_workspace(), it.is_cooperative(), it.is_staged());
    (4.0 * doublings) as u32 + if way(a) == way(b) { 0 } else { 16 }
}

fn other_hints(trial: &Trial, schedule: Schedule) -> Vec<Hints> {
    let hints = schedule.hints;
    let mut found = vec![
        Hints { early_inputs: !hints.early_inputs, ..hints },
        Hints { early_trigger: !hints.early_trigger, ..hints },
        Hints { prefetch: !hints.prefetch, ..hints },
        Hints { prefetch: false, early_trigger: false, blocks_ahead: 0, ..hints },
    ];
    if schedule.stash > 0 {
        found.extend([0, 1, 2].map(|trips_ahead| Hints { trips_ahead, ..hints }));
    }
    if !schedule.meets_in_workspace() {
        let ahead = [0, 1, 3, 6].map(|megabytes| trial.blocks_ahead(&schedule, megabytes << 20));
        found.extend(ahead.map(|blocks_ahead| Hints { blocks_ahead, ..hints }));
    }
    if !schedule.is_cooperative() {
        let threads = [0, 768, 1024, 1536];
        found.extend(threads.map(|threads| Hints { resident_blocks: (threads / schedule.threads()).min(32), ..hints }));
    }
    found
}
