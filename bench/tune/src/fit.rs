//! Judges the cost model on recorded times, and fits its constants to them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use mvn_codegen::{Gpu, Load, Machine, Plan};
use rayon::prelude::*;

use crate::record::{self, Record};

/// The factors by which the search changes a constant, from coarse to fine.
const FACTORS: [f64; 4] = [1.4, 1.15, 1.05, 1.015];

/// What an error counts that all strategies of a case share, and that therefore changes no choice.
const COMMON_ERROR_WEIGHT: f64 = 0.12;

/// Estimates this close to the least, as a ratio, might as well have been chosen.
const NEAR_TIE: f64 = 0.015;

#[derive(clap::Args)]
pub struct Options {
    /// Files of `search --record`, all from one model of GPU with an H100's multiprocessors.
    #[arg(required = true)]
    records: Vec<PathBuf>,
}

/// A case's timed strategies, fastest first.
struct Case {
    name: String,
    planned: f64,
    strategies: Vec<Timed>,
}

struct Timed {
    time: f64,
    loads: Vec<Load>,
    /// False for the variations that only `search` tries.
    is_candidate: bool,
}

pub fn fit(options: &Options) -> Result<()> {
    let records = options.records.iter().map(|path| record::load(path)).collect::<Result<Vec<_>>>()?;
    let cases = records.into_par_iter().flatten().map(Case::of).collect::<Result<Vec<_>>>()?;
    let cases: Vec<_> = cases.iter().filter(|case| case.strategies.iter().any(|it| it.is_candidate)).collect();
    ensure!(!cases.is_empty(), "none of the recorded strategies is still a candidate; record them again");

    let mut machine = fitted(&cases);
    println!("Time over the best that the search found, on {} cases:", cases.len());
    report("the planner's choice", &cases, |case| case.planned);
    report("the least estimate", &cases, |case| case.best_of(&Machine::H100, 1));
    report("the best of the planner's and 12 more", &cases, |case| case.best_of(&Machine::H100, 12).min(case.planned));
    report("the least estimate after this fit", &cases, |case| case.best_of(&machine, 1));
    println!("The constants, for mvn-codegen/src/plan/cost/machine.rs:");
    machine.constants().into_iter().for_each(|(name, value)| println!("        {name}: {value:.2e},"));
    Ok(())
}

fn report(chooser: &str, cases: &[&Case], time: impl Fn(&Case) -> f64) {
    let ratios = || cases.iter().map(|case| (time(case) / case.strategies[0].time, case.name.as_str()));
    let (mean, over) = (mean(ratios().map(|it| (1.0, it.0.ln()))).exp(), ratios().filter(|it| it.0 > 1.15).count());
    let (worst, name) = ratios().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    println!("    {chooser:40} mean {mean:.3}, {over} over 1.15, worst {worst:.2} ({name})");
}

/// The estimate has maxima and so no smooth gradient. This changes one constant at a time, for as long as that helps.
fn fitted(cases: &[&Case]) -> Machine {
    // Adding in order keeps the fit the same on any number of threads.
    let loss = |machine: &Machine| cases.par_iter().map(|it| it.loss(machine)).collect::<Vec<_>>().iter().sum::<f64>();
    let (mut best, mut least) = (Machine::H100, loss(&Machine::H100));
    for factor in FACTORS {
        let mut before = f64::INFINITY;
        while least < 0.999 * before {
            before = least;
            for (constant, factor) in itertools::iproduct!(0..best.constants().len(), [factor, factor.recip()]) {
                let mut tried = best;
                *tried.constants()[constant].1 *= factor;
                if let Some(less) = Some(loss(&tried)).filter(|&loss| loss < least) {
                    (best, least) = (tried, less);
                }
            }
        }
    }
    best
}

impl Case {
    fn of(Record { case, planned, timings, .. }: Record) -> Result<Self> {
        let problem = case.problem()?;
        let candidates = Plan::candidates(&problem, &Gpu::H100);
        let timed = |it: &record::Timing| {
            let loads = Plan::loads(&problem, &Gpu::H100, &it.strategy)?;
            Ok(Timed { time: it.time.into(), loads, is_candidate: candidates.contains(&it.strategy) })
        };
        Ok(Self {
            name: case.name,
            planned: planned.into(),
            strategies: timings.iter().map(timed).collect::<Result<_>>()?,
        })
    }

    /// The least time among the `count` timed candidates that have the least estimates.
    fn best_of(&self, machine: &Machine, count: usize) -> f64 {
        let candidates = self.strategies.iter().filter(|it| it.is_candidate);
        let mut ranked: Vec<_> = candidates.map(|it| (machine.time(&it.loads), it.time)).collect();
        // Of equal estimates the slower comes first, since they are listed by their time.
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)));
        ranked.iter().take(count).map(|it| it.1).fold(f64::INFINITY, f64::min)
    }

    /// The estimates' squared error in logarithms, where quick strategies count most, and what choosing by them loses.
    fn loss(&self, machine: &Machine) -> f64 {
        let best = self.strategies[0].time;
        let estimated: Vec<_> = self.strategies.iter().map(|it| (machine.time(&it.loads), it)).collect();
        let errors = || estimated.iter().map(|(estimate, it)| ((best / it.time).powi(2), (estimate / it.time).ln()));
        let common = mean(errors());
        let own = mean(errors().map(|(weight, error)| (weight, (error - common).powi(2))));

        let candidates = || estimated.iter().filter(|it| it.1.is_candidate);
        let least = candidates().map(|it| it.0).fold(f64::INFINITY, f64::min);
        let lost =
            mean(candidates().map(|(estimate, it)| ((least / estimate).powf(NEAR_TIE.recip()), (it.time / best).ln())));
        own + COMMON_ERROR_WEIGHT * common.powi(2) + lost * (0.1 + lost) / 3.0
    }
}

/// Of values that each come after their weight.
fn mean(weighted: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (weights, sum) =
        weighted.fold((0.0, 0.0), |(weights, sum), (weight, value)| (weights + weight, sum + weight * value));
    sum / weights
}
