//! A strategy in a few words.

use mvn_codegen::{Path, Schedule, Sharing, Strategy, Tiling, Totals};

pub fn label(&Strategy { schedule, ref totals }: &Strategy) -> String {
    let Schedule { width, vectors, sharing, stash, hints, .. } = schedule;
    let tiling = |schedule: Schedule| match schedule.tiling {
        Tiling::Rows { team, teams, path: Path::Direct } => format!("rows {teams}x{team}"),
        Tiling::Rows { team, teams, path: Path::Peeled } => format!("peeled {teams}x{team}"),
        Tiling::Rows { team, teams, path: Path::Staged } => format!("staged {teams}x{team}"),
        Tiling::Interleaved { columns, rows, .. } => format!("inter {rows}x{columns}"),
    };
    let sharing = match sharing {
        Sharing::Alone => String::new(),
        Sharing::Cluster(blocks) => format!(" cluster={blocks}"),
        Sharing::Elastic { most, .. } => format!(" elastic={most}"),
        Sharing::Cooperative { blocks } => format!(" cooperative={blocks}"),
        Sharing::Split { measure_blocks, apply_blocks } => format!(" split={measure_blocks}/{apply_blocks}"),
    };
    let seats = |totals: &Totals| {
        let [apart, trigger] =
            [(!totals.apart.is_empty(), " apart"), (totals.adding[0].hints.early_trigger, ",trigger")]
                .map(|(applies, text)| if applies { text } else { "" });
        format!(" seated={}{apart} total={}{trigger}", totals.blocks, &tiling(totals.adding[0])[5..])
    };
    let options = [
        (stash > 0, format!(" stash={stash}")),
        (totals.is_some(), totals.as_ref().map(seats).unwrap_or_default()),
        (hints.early_inputs, " early".to_owned()),
        (hints.early_trigger, " trigger".to_owned()),
        (hints.prefetch, " prefetch".to_owned()),
        (hints.blocks_ahead > 0, format!(" ahead={}", hints.blocks_ahead)),
        (hints.trips_ahead > 0, format!(" trips={}", hints.trips_ahead)),
        (hints.resident_blocks > 0, format!(" resident={}", hints.resident_blocks)),
    ];
    let options: String = options.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
    format!("{} {vectors}v{width}{sharing}{options}", tiling(schedule))
}
