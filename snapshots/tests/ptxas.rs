//! NVIDIA's assembler accepts every kernel of the matrix, and finds registers for all its values.

use std::collections::HashSet;
use std::process::Command;

use mvn_codegen::ptx::print_module;
use mvn_codegen::{Gpu, Plan, Variant};
use mvn_runtime::DType::{BF16, F16, F32};
use mvn_snapshots::{gallery, matrix};
use mvn_tests::formula::FormulaCase;
use mvn_tests::{Case, Sets};
use rayon::prelude::*;

const TARGETS: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
const TUNED_TARGET: u32 = 90;
const THREAD_REGISTERS: u64 = 255;

/// The registers of each kernel of a module. Warnings, spills among them, are errors.
fn assemble(ptx: &str, sm: u32) -> Result<Vec<u64>, String> {
    let ptxas = std::env::var_os("PTXAS").expect("set PTXAS to the path of ptxas, or run `cargo xtask test`");
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("module.ptx"), folder.path().join("module.cubin"));
    std::fs::write(&input, ptx).unwrap();
    let mut command = Command::new(&ptxas);
    command.args(["--verbose", "--warn-on-spills", "--warn-on-local-memory-usage", &format!("--gpu-name=sm_{sm}")]);
    let said = command.arg(input).arg("-o").arg(output).output().unwrap_or_else(|error| panic!("{ptxas:?}: {error}"));
    let log = String::from_utf8_lossy(&[said.stdout, said.stderr].concat()).into_owned();
    let is_remark = |line: &&str| line.starts_with("ptxas info") || line.starts_with(' ');
    let complaints: Vec<_> = log.lines().filter(|line| !is_remark(line)).collect();
    if !said.status.success() || !complaints.is_empty() {
        return Err(format!("{}\n{}\n", said.status, complaints.join("\n")));
    }
    Ok(log.split(": Used ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect())
}

/// Gives what each success gave.
fn assert_all_pass<T: Sync, R: Send>(items: &[T], check: impl Fn(&T) -> Result<R, String> + Sync + Send) -> Vec<R> {
    let results: Vec<_> = items.par_iter().with_max_len(1).map(check).collect();
    let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().cloned()).collect();
    assert!(failures.is_empty(), "{} of {} modules failed:\n{}", failures.len(), items.len(), failures.concat());
    results.into_iter().flatten().collect()
}

/// `SPILL_ONLY` keeps the cases whose names hold it, and gives them every target.
#[test]
#[ignore = "needs ptxas"]
fn every_variant_assembles_without_spills() {
    // Plans have many kernels in common, and each is assembled once.
    let (mut modules, mut seen) = (Vec::new(), HashSet::new());
    let only = std::env::var("SPILL_ONLY").ok();
    let is_wanted = |name: &str| only.as_ref().is_none_or(|part| name.contains(part));
    for (number, case) in matrix().into_iter().enumerate().filter(|(_, case)| is_wanted(&case.name)) {
        // All of them would take a third of the tests' time.
        let others = TARGETS.into_iter().filter(|&sm| sm != TUNED_TARGET).cycle().skip(2 * number);
        let targets = others.take(if only.is_some() { TARGETS.len() - 1 } else { 2 }).chain([TUNED_TARGET]);
        for (sm, plan) in targets.filter_map(|sm| Some((sm, case.plan(sm)?))) {
            let mut kernels: Vec<_> = plan.variants().iter().map(Variant::generate).collect();
            kernels.retain(|kernel| seen.insert(print_module(sm, [kernel])));
            modules.extend((!kernels.is_empty()).then(|| (case.name.clone(), sm, print_module(sm, &kernels))));
        }
    }
    for sample in gallery().into_iter().filter(|sample| is_wanted(&sample.case.name)) {
        modules.push((sample.case.name.clone(), sample.sm, print_module(sample.sm, &sample.kernels())));
    }
    assert_all_pass(&modules, |(name, sm, ptx)| assemble(ptx, *sm).map_err(|log| format!("{name} on sm_{sm}: {log}")));
}

/// A random formula at a real size, for each kind of schedule in turn. Every third round of them goes backward.
fn random_formula(seed: u64) -> FormulaCase {
    let dtype = [BF16, F16, F32][seed as usize % 3];
    let rows = |shape: &[usize]| Case::layer("rows", dtype, shape);
    let frames = [
        rows(&[100_000, 37]),
        rows(&[4096, 768]),
        rows(&[4096, 5119]),
        rows(&[4096, 16384]),
        rows(&[256, 131_072]),
        rows(&[4, 1 << 22]),
        Case::planar("planar", dtype, &[8, 320, 4096], 32),
        Case::interleaved("small groups", dtype, &[2, 1024, 1280], 32),
        Case::interleaved("large groups", dtype, &[8, 16384, 320], 32),
        Case::new("channel axis", dtype, &[16, 96, 3136], Sets::Axes(vec![1])),
    ];
    let (round, frame) = (seed as usize / frames.len(), &frames[seed as usize % frames.len()]);
    if round % 3 == 2 { FormulaCase::backward_over(frame, seed, false) } else { FormulaCase::over(frame, seed) }
}

/// `SPILL_CASES` sets how many.
#[test]
#[ignore = "needs ptxas"]
fn random_formulas_fit_the_registers_that_the_planner_estimates() {
    let count = std::env::var("SPILL_CASES").map_or(60, |count| count.parse().unwrap());
    let targets = [90, 80, 90, 120, 90, 89, 100];
    let check = |&seed: &u64| {
        let (case, gpu) = (random_formula(seed), Gpu::typical(targets[seed as usize % targets.len()]).unwrap());
        let problem = case.problem().unwrap();
        let variants = Plan::new(&problem, &gpu).map_or(Vec::new(), |plan| plan.variants().to_vec());
        let share_of_estimate = |variant: &Variant| {
            let (kernel, estimate) = (variant.generate(), Plan::registers(&problem, &gpu, variant.schedule));
            let used = assemble(&print_module(gpu.sm, [&kernel]), gpu.sm);
            let used =
                used.map_err(|log| format!("{} on sm_{}, estimated at {estimate}: {log}", case.frame.name, gpu.sm))?;
            Ok(used[0] as f64 / estimate as f64)
        };
        // Where even the smallest schedule is estimated past a thread's registers, the planner takes it and lets it spill.
        let should_fit = |it: &&Variant| {
            !problem.spec.is_backward() || Plan::registers(&problem, &gpu, it.schedule) <= THREAD_REGISTERS
        };
        variants.iter().filter(should_fit).map(share_of_estimate).collect::<Result<Vec<_>, String>>()
    };
    let mut shares = assert_all_pass(&(0..count).collect::<Vec<_>>(), check).concat();
    shares.sort_by(f64::total_cmp);
    // An estimate that is far too high would spill nothing either.
    let median = shares[shares.len() / 2];
    println!("{} kernels use a median of {median:.2} of their estimate", shares.len());
    assert!((0.6..1.1).contains(&median), "{median}");
}

#[test]
#[ignore = "needs ptxas"]
fn a_spill_is_noticed() {
    let case = matrix().into_iter().find(|case| case.name == "wide").unwrap();
    let ptx = case.plan(90).unwrap().ptx(&case.problem());
    let starved = ptx.replace("\n.reqntid", "\n.maxnreg 24\n.reqntid");
    assert!(assemble(&starved, 90).unwrap_err().contains("spilled"));
}
