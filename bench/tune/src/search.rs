//! Times many shapes of schedule, then improves the best few by one hint at a time.

use std::fmt::Write as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use mvn_codegen::{Gpu, Machine, Plan, Problem, Strategy};
use mvn_runtime::cuda::{OnDemand, Prepared, Tuning, describe};
use mvn_runtime::cudarc::driver::CudaContext;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rayon::prelude::*;

use crate::label::label;
use crate::neighbours::{distance, neighbours};
use crate::record::{self, Record, Timing};
use crate::suite::Case;
use crate::timer::{Calls, Spacing, Timer};

#[derive(clap::Args)]
pub struct Options {
    /// The most shapes to try for a case; with 0, only the planner's.
    #[arg(long, default_value_t = 200)]
    shapes: usize,
    /// Only the shapes whose description contains this.
    #[arg(long)]
    like: Option<String>,
    /// How many of the best so far to vary in a round.
    #[arg(long, default_value_t = 3)]
    keep: usize,
    /// Rounds of varying hints.
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Also times what `cuda::Tuning` prepares.
    #[arg(long)]
    tuned: bool,
    /// Also times the kernels that Python gets, which take tokens and pixels as arguments.
    #[arg(long)]
    opened: bool,
    /// Times calls that follow each other directly, and not with a matrix product between them.
    #[arg(long)]
    back_to_back: bool,
    /// Where to write every time that was measured, as a table.
    #[arg(long)]
    log: Option<PathBuf>,
    /// A compressed file that each case and all its times are added to, for `fit`.
    #[arg(long)]
    record: Option<PathBuf>,
}

struct Search<'a> {
    context: &'a Arc<CudaContext>,
    gpu: Gpu,
    problem: Problem,
    calls: Calls,
    /// Fastest first.
    results: Vec<(f32, Strategy)>,
}

/// The planner's choice for the problem's own batch.
pub fn planned(problem: &Problem, gpu: &Gpu) -> Result<Strategy> {
    let sizes = problem.sizes(problem.batch.unwrap_or(1), 1);
    let chosen = Plan::strategies(problem, gpu).into_iter().find(|(calls, _)| calls.samples.contains(&sizes.count));
    Ok(chosen.context("the case has no work")?.1)
}

pub fn prepare(context: &Arc<CudaContext>, problem: &Problem, gpu: &Gpu, strategy: &Strategy) -> Result<Prepared> {
    let plan = Plan::with_strategy(problem, gpu, strategy.clone())?;
    // SAFETY: candidates keep the planner's family, and vectors that suit the layout.
    Ok(unsafe { Prepared::with_plan(context, problem.clone(), plan) }?)
}

pub fn search(context: &Arc<CudaContext>, cases: &[Case], options: &Options) -> Result<()> {
    let spacing = if options.back_to_back { Spacing::BackToBack } else { Spacing::BetweenMatmuls };
    let (gpu, mut timer, mut log) = (describe(context)?, Timer::new(context, spacing)?, String::new());
    for case in cases {
        let (started, problem) = (Instant::now(), case.problem()?);
        let chosen = planned(&problem, &gpu)?;
        let calls = timer.lay_out(&problem, case.is_hot())?;
        let mut search = Search { context, gpu, problem, calls, results: Vec::new() };

        let mut shapes = Plan::ranked(&search.problem, &gpu, &Machine::H100);
        shapes.retain(|shape| options.like.iter().all(|part| label(shape).contains(part)));
        // A quarter have the least estimates, a quarter are a sample of the others, and half are most like the best so far.
        let likely = shapes.len().min(options.shapes / 4);
        shapes[likely..].shuffle(&mut StdRng::seed_from_u64(0));
        let mut rest = shapes.split_off(shapes.len().min(options.shapes / 2));
        search.time(&timer, [vec![chosen.clone()], shapes].concat());
        let best: Vec<_> = search.results.iter().take(2).map(|(_, strategy)| strategy.schedule).collect();
        rest.sort_by_key(|shape| best.iter().map(|best| distance(best, &shape.schedule)).min());
        search.time(&timer, rest.into_iter().take(options.shapes / 2).collect());
        let planned = search.results.iter().find(|result| result.1 == chosen).map_or(f32::NAN, |result| result.0);
        for _ in 0..options.rounds {
            let best = search.results.iter().take(options.keep);
            search.time(&timer, best.flat_map(|(_, strategy)| neighbours(&search.problem, &gpu, strategy)).collect());
        }

        let (copy, name, tried) = (timer.copy(&search.calls)?, &case.name, search.results.len());
        print!("{name:16} copy {copy:7.2}  planned {planned:7.2} {:5.2}x {}", planned / copy, label(&chosen));
        match &search.results[..] {
            [(best, strategy), _, ..] => {
                println!("\n{:16} best of {tried} in {:.1?}: {best:.2} {}", "", started.elapsed(), label(strategy));
            }
            _ => println!(),
        }
        if options.tuned && !case.batch_invariant {
            let ((norm, layout), started) = (case.operation()?, Instant::now());
            let (tuned, took) = (norm.prepare(&Tuning::new(context), &layout)?, started.elapsed());
            let time = timer.operation(&tuned, &search.calls)?;
            println!("{:16} tuned in {took:.1?}: {time:.2}, {:.3} of the planned time", "", time / planned);
        }
        if options.opened {
            let (norm, layout) = case.operation()?;
            let opened = norm.prepare(&OnDemand::new(context), &layout)?;
            let time = timer.operation(&opened, &search.calls)?;
            println!("{:16} opened {time:.2}, {:.3} of the planned time", "", time / planned);
        }
        for (time, strategy) in &search.results {
            writeln!(log, "{name}\t{copy:.3}\t{time:.3}\t{}", label(strategy))?;
        }
        options.log.iter().try_for_each(|path| std::fs::write(path, &log))?;
        if let Some(path) = &options.record {
            let timings = search.results.into_iter().map(|(time, strategy)| Timing { time, strategy }).collect();
            record::append(path, &Record { case: case.clone(), copy, planned, timings })?;
        }
    }
    Ok(())
}

impl Search<'_> {
    /// A candidate that the GPU refuses, for its shared memory or its cluster, is passed over.
    fn time(&mut self, timer: &Timer, candidates: Vec<Strategy>) {
        let mut fresh: Vec<Strategy> = Vec::new();
        for candidate in candidates {
            if !fresh.contains(&candidate) && self.results.iter().all(|(_, known)| *known != candidate) {
                fresh.push(candidate);
            }
        }
        let compile = |strategy| Some((prepare(self.context, &self.problem, &self.gpu, &strategy).ok()?, strategy));
        for (prepared, strategy) in fresh.into_par_iter().filter_map(compile).collect::<Vec<_>>() {
            self.results.extend(timer.operation(&prepared, &self.calls).ok().map(|time| (time, strategy)));
        }
        self.results.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
}
