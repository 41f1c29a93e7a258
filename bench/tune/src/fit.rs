//! Judges the planner and its cost model on recorded times, and fits the model's constants to them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use itertools::Itertools;
use mvn_codegen::{Hints, Load, Machine, Schedule, Strategy, Trial};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use crate::record::{self, Record};

/// A step changes up to this many constants, each by up to this much in its logarithm.
const MOST_CHANGES: usize = 3;
const LARGEST_CHANGE: f64 = 0.3;

/// A step that adds this much to the loss is taken about once in three at the start, and never at the end.
const FIRST_TEMPERATURE: f64 = 0.04;

/// A step that adds this much to the estimates' loss is not worth planning for, which takes far longer.
const HOPELESS: f64 = 0.8;

/// What it counts to move a constant, so that it stays as it is if the records say little about it.
const INERTIA: f64 = 0.15;

/// What a suite's case counts beside a drawn one, since it comes from a real model: its estimates, and its plan.
const SUITE_WEIGHT: f64 = 2.0;
const PLAN_WEIGHT: f64 = 15.0;

/// What a choice is taken to cost, over the best, if the search passed it over.
const UNTIMED: f64 = 1.2;

/// An error counts as its square up to about this size, and then in proportion.
const SMALL_ERROR: f64 = 0.05;

/// What an error counts that all strategies of a case share, and that therefore changes no choice.
const COMMON_ERROR_WEIGHT: f64 = 0.1;

/// What the loss counts that comes of choosing the least estimate.
const CHOICE_WEIGHT: f64 = 0.7;

/// What the variations count that only `search` tries.
const VARIATION_WEIGHT: f64 = 0.3;

/// Estimates this close to the least, as a ratio, might as well have been chosen.
const NEAR_TIE: f64 = 0.03;

#[derive(clap::Args)]
pub struct Options {
    /// Files of `search --record`, all from one model of GPU.
    #[arg(required = true)]
    records: Vec<PathBuf>,
    /// Only judges, and fits nothing.
    #[arg(long)]
    judge: bool,
    /// How many changes to the constants to try.
    #[arg(long, default_value_t = 8000)]
    steps: u32,
}

struct Case {
    name: String,
    is_drawn: bool,
    trial: Trial,
    /// The time of what the planner chose when it was recorded.
    planned: f64,
    /// Whether that is no longer a candidate. The times of today's candidates are then mostly missing.
    is_outdated: bool,
    /// Fastest first.
    strategies: Vec<Timed>,
}

struct Timed {
    strategy: Strategy,
    time: f64,
    loads: Vec<Load>,
    is_candidate: bool,
    /// What its error counts. Quick strategies count most.
    weight: f64,
}

pub fn fit(options: &Options) -> Result<()> {
    let records: Vec<_> = options.records.iter().map(|path| record::load(path)).flatten_ok().try_collect()?;
    let gpu = records.iter().map(|record| record.gpu).all_equal_value();
    let gpu = gpu.map_err(|_| anyhow::anyhow!("the files must have records, all of one model of GPU"))?;
    let mut cases = records.into_par_iter().map(Case::of).collect::<Result<Vec<_>>>()?;
    let recorded = cases.len();
    cases.retain(|case| !case.is_outdated);
    ensure!(!cases.is_empty(), "none of the recorded choices is still a candidate; record them again");
    println!(
        "{} of {recorded} cases are left out, since their choice is no longer a candidate.",
        recorded - cases.len()
    );

    let present = Machine::of(&gpu);
    println!("Time over the best that the search found, on {} cases:", cases.len());
    report("the planner's choice, as recorded", &mut cases, |case| case.planned);
    report("the quickest candidate", &mut cases, |case| case.best_of(&present, usize::MAX));
    report("the least estimate", &mut cases, |case| case.best_of(&present, 1));
    report("the planner's choice", &mut cases, |case| case.planned_by(&present));
    if options.judge {
        return Ok(());
    }
    let mut machine = annealed(present, options.steps, &mut cases);
    report("the least estimate after this fit", &mut cases, |case| case.best_of(&machine, 1));
    report("the planner's choice after this fit", &mut cases, |case| case.planned_by(&machine));
    println!("The constants, for mvn-codegen/src/plan/cost/tables.rs:");
    machine.constants().into_iter().for_each(|(name, value)| println!("    {name}: {value:.2e},"));
    Ok(())
}

fn report(chooser: &str, cases: &mut [Case], time: impl Fn(&mut Case) -> f64) {
    let ratios: Vec<_> = cases.iter_mut().map(|case| (time(case) / case.strategies[0].time, &case.name)).collect();
    let mean = mean(ratios.iter().map(|it| (1.0, it.0.ln()))).exp();
    let over = ratios.iter().filter(|it| it.0 > 1.15).count();
    for (worst, name) in ratios.iter().max_by(|a, b| a.0.total_cmp(&b.0)).iter() {
        println!("    {chooser:40} mean {mean:.3}, {over} over 1.15, worst {worst:.2} ({name})");
    }
}

/// A choice has no smooth gradient. So this tries seeded changes at random, and takes ever fewer of those that harm.
fn annealed(start: Machine, steps: u32, cases: &mut [Case]) -> Machine {
    // Adding in order keeps the fit the same on any number of threads.
    let sum = |losses: Vec<f64>| losses.iter().sum::<f64>();
    let of_estimates = |machine: &Machine, cases: &[Case]| {
        let loss = |case: &Case| case.loss(machine) * if case.is_drawn { 1.0 } else { SUITE_WEIGHT };
        sum(cases.par_iter().map(loss).collect()) + INERTIA * squared_distance(*machine, start)
    };
    let of_plans = |machine: &Machine, cases: &mut [Case]| {
        let loss = |case: &mut Case| PLAN_WEIGHT * lost(case.planned_by(machine) / case.strategies[0].time);
        sum(cases.par_iter_mut().filter(|case| !case.is_drawn).map(loss).collect())
    };
    let (mut machine, mut estimates, mut rng) = (start, of_estimates(&start, cases), StdRng::seed_from_u64(0));
    let mut loss = estimates + of_plans(&start, cases);
    let mut best = (start, loss);
    for left in (0..steps).rev().progress() {
        let tried = changed(machine, &mut rng);
        let its_estimates = of_estimates(&tried, cases);
        let allowed = -FIRST_TEMPERATURE * f64::from(left) / f64::from(steps) * rng.random::<f64>().ln();
        if its_estimates > estimates + HOPELESS {
            continue;
        }
        let its_loss = its_estimates + of_plans(&tried, cases);
        if its_loss < loss + allowed {
            (machine, estimates, loss) = (tried, its_estimates, its_loss);
            best = if loss < best.1 { (machine, loss) } else { best };
        }
    }
    best.0
}

/// The constants keep three digits, so that the printed table makes the same choices.
fn changed(mut machine: Machine, rng: &mut StdRng) -> Machine {
    let mut constants = machine.constants();
    for _ in 0..rng.random_range(1..=MOST_CHANGES) {
        let which = rng.random_range(0..constants.len());
        let change = rng.random_range(-1.0..1.0) * rng.random_range(0.0..=LARGEST_CHANGE);
        let value = *constants[which].1 * f64::exp(change);
        *constants[which].1 = format!("{value:.2e}").parse().expect("a number can be read back");
    }
    machine
}

/// In the constants' logarithms.
fn squared_distance(mut a: Machine, mut b: Machine) -> f64 {
    a.constants().into_iter().zip(b.constants()).map(|(a, b)| (*a.1 / *b.1).ln().powi(2)).sum()
}

/// What it counts to take this many `times` as long as need be. Large losses count most.
fn lost(times: f64) -> f64 {
    times.ln() * (1.0 + 2.0 * times.ln())
}

impl Case {
    fn of(Record { gpu, case, planned, timings, .. }: Record) -> Result<Self> {
        let (trial, best) = (case.trial(&gpu)?, timings.first().map_or(0.0, |best| best.time));
        let candidates = trial.candidates(false);
        let timed = |it: &record::Timing| {
            let is_candidate = candidates.contains(&it.strategy);
            let weight = f64::from(best / it.time).powi(3) * if is_candidate { 1.0 } else { VARIATION_WEIGHT };
            Timed {
                strategy: it.strategy.clone(),
                time: it.time.into(),
                loads: trial.loads(&it.strategy),
                is_candidate,
                weight,
            }
        };
        // The estimate knows nothing of spills, which a variation's registers can cause.
        let hints = |&Strategy { schedule, .. }: &Strategy| {
            (Schedule { hints: Hints::default(), ..schedule }, schedule.hints.resident_blocks)
        };
        let may_spill =
            |it: &Strategy| candidates.iter().map(hints).any(|own| own.0 == hints(it).0 && own.1 < hints(it).1);
        let kept = timings.iter().enumerate().filter(|(place, it)| *place == 0 || !may_spill(&it.strategy));
        let (strategies, is_drawn): (Vec<_>, _) = (kept.map(|it| timed(it.1)).collect(), case.is_drawn());
        let is_outdated =
            !strategies.iter().any(|it| it.is_candidate && it.strategy.schedule == planned.strategy.schedule);
        Ok(Self { name: case.name, is_drawn, trial, planned: planned.time.into(), is_outdated, strategies })
    }

    /// The time of what the planner would choose with these constants.
    fn planned_by(&mut self, machine: &Machine) -> f64 {
        self.trial.estimate_by(*machine);
        // The sizes that a strategy was chosen for decide how it adds its subtotals up, which hardly matters.
        let main =
            |it: &Strategy| (Schedule { laps: false, ..it.schedule }, it.totals.as_ref().map(|it| it.apart.len()));
        let chosen = self.trial.planned().ok();
        let timed = self
            .strategies
            .iter()
            .filter(|it| it.is_candidate)
            .find(|it| Some(main(&it.strategy)) == chosen.as_ref().map(main));
        timed.map_or(UNTIMED * self.strategies[0].time, |it| it.time)
    }

    /// The least time among the `count` timed candidates that have the least estimates.
    fn best_of(&self, machine: &Machine, count: usize) -> f64 {
        let candidates = self.strategies.iter().filter(|it| it.is_candidate);
        let mut ranked: Vec<_> = candidates.map(|it| (machine.time(&it.loads), it.time)).collect();
        // Of equal estimates the slower comes first, since they are listed by their time.
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)));
        ranked.iter().take(count).map(|it| it.1).fold(f64::INFINITY, f64::min)
    }

    /// The estimates' errors in logarithms, and what choosing by them loses.
    fn loss(&self, machine: &Machine) -> f64 {
        let estimated: Vec<_> = self.strategies.iter().map(|it| (machine.time(&it.loads), it)).collect();
        let errors: Vec<_> = estimated.iter().map(|(estimate, it)| (it.weight, (estimate / it.time).ln())).collect();
        let (common, size) = (mean(errors.iter().copied()), |error: f64| error.hypot(SMALL_ERROR) - SMALL_ERROR);
        let own = mean(errors.iter().map(|&(weight, error)| (weight, size(error - common))));

        let candidates = || estimated.iter().filter(|it| it.1.is_candidate);
        let [least, best] = [true, false].map(|by_estimate| {
            candidates().map(|it| if by_estimate { it.0 } else { it.1.time }).fold(f64::INFINITY, f64::min)
        });
        let chosen =
            candidates().map(|(estimate, it)| ((least / estimate).powf(NEAR_TIE.recip()), lost(it.time / best)));
        own + COMMON_ERROR_WEIGHT * size(common) + CHOICE_WEIGHT * mean(chosen)
    }
}

/// Of values that each come after their weight.
fn mean(weighted: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (weights, sum) =
        weighted.fold((0.0, 0.0), |(weights, sum), (weight, value)| (weights + weight, sum + weight * value));
    sum / weights
}
