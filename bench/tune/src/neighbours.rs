//! Small changes to a strategy.

use mvn_codegen::{Gpu, Hints, Problem, Schedule, Split, Strategy, Tiling, Totals};

use crate::candidates::set_len;

/// The strategies that differ in one hint, or in the grid of one launch.
pub fn neighbours(problem: &Problem, gpu: &Gpu, strategy: &Strategy) -> Vec<Strategy> {
    let hinted = |schedule: Schedule| {
        other_hints(problem, schedule).into_iter().map(move |hints| Schedule { hints, ..schedule })
    };
    let waves = |waves: &'static [u32]| waves.iter().map(|waves| waves * gpu.multiprocessors);
    let grids = strategy.split.into_iter().filter(|_| !strategy.schedule.cooperative).flat_map(|split| {
        waves(&[1, 2, 3, 4, 8, 16, 1000])
            .flat_map(move |n| [Split { measure_blocks: n, ..split }, Split { apply_blocks: n, ..split }])
    });
    let totals = strategy.totals.iter().flat_map(|totals| {
        let adding = [(8, 16), (8, 32), (8, 64), (16, 16), (32, 4), (32, 16)].map(|(team, teams)| Tiling::Rows {
            team,
            teams,
            peeled: false,
        });
        let (schedule, hints) = (totals.adding[0], totals.adding[0].hints);
        let triggered = Schedule { hints: Hints { early_trigger: !hints.early_trigger, ..hints }, ..schedule };
        let schedules = adding.map(|tiling| Schedule { tiling, ..schedule }).into_iter().chain([triggered]);
        let seats = waves(&[1, 2, 3, 4, 6, 8]).map(move |blocks| Totals { blocks, ..totals.clone() });
        seats.chain(
            schedules.map(move |schedule| Totals { adding: vec![schedule; totals.adding.len()], ..totals.clone() }),
        )
    });
    hinted(strategy.schedule)
        .map(|schedule| Strategy { schedule, ..strategy.clone() })
        .chain(grids.map(|split| Strategy { split: Some(split), ..strategy.clone() }))
        .chain(totals.map(|totals| Strategy { totals: Some(totals), ..strategy.clone() }))
        .collect()
}

fn other_hints(problem: &Problem, schedule: Schedule) -> Vec<Hints> {
    let hints = schedule.hints;
    let mut found = vec![
        Hints { early_inputs: !hints.early_inputs, ..hints },
        Hints { early_trigger: !hints.early_trigger, ..hints },
        Hints { prefetch: !hints.prefetch, ..hints },
    ];
    if schedule.stash > 0 {
        found.extend([0, 1, 2, 3].map(|steps_ahead| Hints { steps_ahead, ..hints }));
    }
    if let (Tiling::Rows { teams, .. }, false) = (schedule.tiling, schedule.cooperative) {
        let block_bytes = set_len(problem) * teams * problem.spec.element_bytes() as u32;
        found.extend([0, 1, 2, 3, 4].map(|megabytes| Hints { blocks_ahead: (megabytes << 20) / block_bytes, ..hints }));
    }
    if !schedule.cooperative {
        let threads = [0, 512, 768, 1024, 1536];
        found.extend(threads.map(|threads| Hints { resident_blocks: (threads / schedule.threads()).min(32), ..hints }));
    }
    found
}
