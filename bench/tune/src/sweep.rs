//! Times the planner's choice on thousands of shapes, and lists the cliffs: those that are far slower than a copy.

use std::fmt::Write as _;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use mvn_runtime::cuda::describe;
use mvn_runtime::cudarc::driver::CudaContext;
use rayon::prelude::*;
use serde_json::json;

use crate::label::label;
use crate::search::prepare;
use crate::suite::Case;
use crate::timer::{Spacing, Timer};
use crate::{draw, shapes};

/// Smaller tensors are timed, but launch latency is too large a part of their time to judge it.
const JUDGED_BYTES: u64 = 32 << 20;

/// The most time that a case may take, in copies.
const SHORT_SET_LIMIT: f32 = 1.25;
const LIMIT: f32 = 1.75;
const SHORT_SET_BYTES: u64 = 128 << 10;

/// The limit of the cases that are drawn at random, of which those are judged whose copy takes this many microseconds.
const DRAWN_LIMIT: f32 = 3.0;
const JUDGED_COPY: f32 = 8.0;

/// Cases that are compiled side by side, and then timed with the host quiet.
const BATCH: usize = 128;

#[derive(clap::Args)]
pub struct Options {
    /// Only the cases whose names contain one of these.
    only: Vec<String>,
    /// Leaves out the tensors of less than 32 MB.
    #[arg(long)]
    judged_only: bool,
    /// How many cases to draw at random: backward, views, odd images, video, batch-invariant mode and formulas.
    #[arg(long, default_value_t = 1000)]
    drawn: u64,
    /// Where to write every case with its times, as lines of JSON.
    #[arg(long)]
    log: Option<PathBuf>,
    /// Where to write the cliffs, worst first, as a suite for `search`.
    #[arg(long)]
    cliffs: Option<PathBuf>,
}

struct Timed {
    case: Case,
    copies: f32,
    /// `None` if the case is not judged.
    limit: Option<f32>,
}

fn limit(case: &Case, copy: f32) -> Option<f32> {
    if case.formula.is_some() {
        return (copy >= JUDGED_COPY).then_some(DRAWN_LIMIT);
    }
    let is_short = case.contiguous_set_bytes().is_some_and(|bytes| bytes <= SHORT_SET_BYTES);
    (case.bytes() >= JUDGED_BYTES).then_some(if is_short { SHORT_SET_LIMIT } else { LIMIT })
}

pub fn sweep(context: &Arc<CudaContext>, options: &Options) -> Result<()> {
    let mut cases: Vec<_> = shapes::all().into_iter().chain((0..options.drawn).map(draw::case)).collect();
    cases.retain(|case| options.only.is_empty() || options.only.iter().any(|part| case.name.contains(part)));
    cases.retain(|case| !options.judged_only || case.bytes() >= JUDGED_BYTES);
    let (gpu, mut timer) = (describe(context)?, Timer::new(context, Spacing::BackToBack)?);
    let progress = ProgressBar::new(cases.len() as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?);
    let (mut timed, mut log) = (Vec::new(), String::new());
    for batch in cases.chunks(BATCH) {
        let compile = |case: &Case| {
            let (problem, trial) = (case.problem()?, case.trial(&gpu)?);
            let strategy = trial.planned()?;
            Ok((prepare(context, &problem, &trial, &strategy)?, problem, strategy))
        };
        let compiled = batch.par_iter().map(compile).collect::<Result<Vec<_>>>()?;
        for (case, (prepared, problem, strategy)) in batch.iter().zip(compiled) {
            let calls = timer.lay_out(&problem, false)?;
            let (time, copy) = (timer.operation(&prepared, &calls)?, timer.copy(&calls)?);
            writeln!(log, "{}", json!({ "case": case, "copy": copy, "time": time, "strategy": label(&strategy) }))?;
            timed.push(Timed { case: case.clone(), copies: time / copy, limit: limit(case, copy) });
            progress.inc(1);
        }
        options.log.iter().try_for_each(|path| std::fs::write(path, &log))?;
    }
    progress.finish_and_clear();
    report(timed, options)
}

fn report(mut timed: Vec<Timed>, options: &Options) -> Result<()> {
    timed.sort_by(|a, b| b.copies.total_cmp(&a.copies));
    println!("{} cases", timed.len());
    let (mut cliffs, mut groups) = (Vec::new(), timed.iter().map(|it| &it.case.group).collect::<Vec<_>>());
    groups.sort_unstable();
    groups.dedup();
    for (group, limit) in
        groups.into_iter().flat_map(|group| [SHORT_SET_LIMIT, LIMIT, DRAWN_LIMIT].map(|limit| (group, limit)))
    {
        let judged: Vec<_> = timed.iter().filter(|it| it.case.group == *group && it.limit == Some(limit)).collect();
        let Some(worst) = judged.first() else { continue };
        let (count, median) = (judged.len(), judged[judged.len() / 2].copies);
        let over = judged.iter().take_while(|it| it.copies > limit).count();
        println!(
            "{group:12} limit {limit}: {count} cases, {over} over; median {median:.2}, worst {:.2} ({})",
            worst.copies, worst.case.name
        );
        cliffs.extend(judged[..over].iter().map(|it| &it.case));
    }
    if let Some(path) = &options.cliffs {
        std::fs::write(path, serde_json::to_string_pretty(&cliffs)?)?;
    }
    ensure!(cliffs.is_empty(), "{} cases are over their limit", cliffs.len());
    Ok(())
}
