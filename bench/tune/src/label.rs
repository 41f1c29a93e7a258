//! A strategy in a few words.

use mvn_codegen::{Schedule, Split, Strategy, Tiling, Totals};

pub fn label(&Strategy { schedule, split, ref totals }: &Strategy) -> String {
    let Schedule { width, vectors, cluster, cooperative, staged, stash, hints, .. } = schedule;
    let tiling = |schedule: Schedule| match schedule.tiling {
        Tiling::Rows { team, teams, peeled } => format!("{} {teams}x{team}", if peeled { "peeled" } else { "rows" }),
        Tiling::Interleaved { columns, rows, .. } => format!("inter {rows}x{columns}"),
    };
    let grids = |split: Split| format!(" split={}/{}", split.measure_blocks, split.apply_blocks);
    let seats = |totals: &Totals| {
        let [apart, trigger] =
            [(!totals.apart.is_empty(), " apart"), (totals.adding[0].hints.early_trigger, ",trigger")]
                .map(|(applies, text)| if applies { text } else { "" });
        format!(" seated={}{apart} total={}{trigger}", totals.blocks, &tiling(totals.adding[0])[5..])
    };
    let options = [
        (cluster > 1, format!(" cluster={cluster}")),
        (cooperative, " cooperative".to_owned()),
        (staged, " staged".to_owned()),
        (stash > 0, format!(" stash={stash}")),
        (split.is_some(), split.map(grids).unwrap_or_default()),
        (totals.is_some(), totals.as_ref().map(seats).unwrap_or_default()),
        (hints.early_inputs, " early".to_owned()),
        (hints.early_trigger, " trigger".to_owned()),
        (hints.prefetch, " prefetch".to_owned()),
        (hints.blocks_ahead > 0, format!(" ahead={}", hints.blocks_ahead)),
        (hints.steps_ahead > 0, format!(" steps={}", hints.steps_ahead)),
        (hints.resident_blocks > 0, format!(" resident={}", hints.resident_blocks)),
    ];
    let options: String = options.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
    format!("{} {vectors}v{width}{options}", tiling(schedule))
}
