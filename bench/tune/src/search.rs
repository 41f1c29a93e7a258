//! Times the planner's candidates and others that are like the best, then improves the best few by one hint at a time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use itertools::Itertools;
use mvn_codegen::{Problem, Strategy, Trial};
use mvn_runtime::cuda::{Prepared, Tuning, describe};
use mvn_runtime::cudarc::driver::CudaContext;
use rayon::prelude::*;

use crate::label::label;
use crate::neighbours::{distance, neighbours};
use crate::record::{self, Record, Timing};
use crate::suite::Case;
use crate::timer::{Calls, Spacing, Timer};

#[derive(clap::Args)]
pub struct Options {
    /// The most of the planner's candidates to try, besides its choice. Those with the least estimates come first.
    #[arg(long, default_value_t = 200)]
    candidates: usize,
    /// How many schedules to try that are not among them. Those most like the best come first.
    #[arg(long, default_value_t = 20)]
    others: usize,
    /// Only the schedules whose description contains this.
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
    /// Times calls that follow each other directly, and not with a matrix product between them.
    #[arg(long)]
    back_to_back: bool,
    /// Prints every time that was measured.
    #[arg(long)]
    verbose: bool,
    /// A compressed file that each case and all its times are added to, for `fit`.
    #[arg(long)]
    record: Option<PathBuf>,
}

/// The search for one case.
struct Search<'a> {
    context: &'a Arc<CudaContext>,
    timer: &'a Timer,
    problem: Problem,
    trial: Trial,
    calls: Calls,
    /// Fastest first.
    timings: Vec<Timing>,
}

pub fn prepare(context: &Arc<CudaContext>, problem: &Problem, trial: &Trial, strategy: &Strategy) -> Result<Prepared> {
    let plan = trial.plan(strategy)?;
    // SAFETY: candidates keep the planner's family, and vectors that suit the layout.
    Ok(unsafe { Prepared::with_plan(context, problem.clone(), plan) }?)
}

pub fn search(context: &Arc<CudaContext>, cases: &[Case], options: &Options) -> Result<()> {
    let spacing = if options.back_to_back { Spacing::BackToBack } else { Spacing::BetweenMatmuls };
    let mut timer = Timer::new(context, spacing)?;
    for case in cases {
        let record = Search::new(context, &mut timer, case)?.run(case, options)?;
        report(&record, options.verbose);
        options.record.iter().try_for_each(|path| record::append(path, &record))?;
    }
    Ok(())
}

fn report(Record { case, copy, planned, timings, .. }: &Record, verbose: bool) {
    let line = |Timing { time, strategy }: &Timing| format!("{time:7.2} {:5.2}x {}", time / copy, label(strategy));
    println!("{:16} copy {copy:7.2}  planned {}", case.name, line(planned));
    for (place, timing) in
        timings.iter().enumerate().take(if verbose { usize::MAX } else { usize::from(timings.len() > 1) })
    {
        println!("{:>38} {}", format!("{} of {}", place + 1, timings.len()), line(timing));
    }
}

impl<'a> Search<'a> {
    fn new(context: &'a Arc<CudaContext>, timer: &'a mut Timer, case: &Case) -> Result<Self> {
        let (problem, trial) = (case.problem()?, case.trial(&describe(context)?)?);
        let calls = timer.lay_out(&problem, case.is_hot())?;
        Ok(Self { context, timer, problem, trial, calls, timings: Vec::new() })
    }

    fn run(mut self, case: &Case, options: &Options) -> Result<Record> {
        let (gpu, chosen) = (describe(self.context)?, self.trial.planned()?);
        let is_wanted = |strategy: &Strategy| options.like.iter().all(|part| label(strategy).contains(part));
        let [usual, mut others] =
            [false, true].map(|wide| Vec::from_iter(self.trial.candidates(wide).into_iter().filter(is_wanted)));
        others.retain(|other| !usual.contains(other));

        self.time([chosen.clone()].into_iter().chain(usual.into_iter().take(options.candidates)).collect())?;
        let best: Vec<_> = self.timings.iter().take(2).map(|timing| timing.strategy.schedule).collect();
        others.sort_by_key(|other| best.iter().map(|best| distance(best, &other.schedule)).min());
        self.time(others.into_iter().take(options.others).collect())?;
        for _ in 0..options.rounds {
            let best = self.timings.iter().take(options.keep);
            self.time(best.flat_map(|timing| neighbours(&self.trial, &gpu, &timing.strategy)).collect())?;
        }

        let planned = self.timings.iter().find(|timing| timing.strategy == chosen).cloned();
        let planned = planned.with_context(|| format!("the GPU refuses the planner's choice for {}", case.name))?;
        if options.tuned && !case.batch_invariant && !case.opened {
            let ((norm, layout), started) = (case.operation()?, Instant::now());
            let (tuned, took) = (norm.prepare(&Tuning::new(self.context), &layout)?, started.elapsed());
            let share = self.timer.operation(&tuned, &self.calls)? / planned.time;
            println!("{:16} tuned in {took:.1?} to {share:.3} of the planned time", case.name);
        }
        let copy = self.timer.copy(&self.calls)?;
        Ok(Record { gpu, case: case.clone(), copy, planned, timings: self.timings })
    }

    /// A strategy that the GPU refuses, for its shared memory or its cluster, is passed over.
    fn time(&mut self, strategies: Vec<Strategy>) -> Result<()> {
        let is_fresh = |strategy: &Strategy| self.timings.iter().all(|known| known.strategy != *strategy);
        let fresh: Vec<_> = strategies.into_iter().unique().filter(is_fresh).collect();
        let Self { context, problem, trial, .. } = &*self;
        let compile = |strategy| Some((prepare(context, problem, trial, &strategy).ok()?, strategy));
        let compiled: Vec<_> = fresh.into_par_iter().filter_map(compile).collect();
        for (prepared, strategy) in compiled {
            self.timings
                .extend(self.timer.operation(&prepared, &self.calls).ok().map(|time| Timing { time, strategy }));
        }
        self.timings.sort_by(|a, b| a.time.total_cmp(&b.time));
        Ok(())
    }
}
