//! Takes each barrier, wait and guard out of a kernel, one at a time. Each loss must give a fault, a wrong result
//! or needless loads from global memory: a survivor is a hole in the simulator or a wasted instruction.

use mvn_codegen::ptx::{Inst, Kernel, Op, Verified};
use mvn_codegen::{Gpu, PerOperand, Plan, Problem, Variant};
use mvn_runtime::{DType, Role, Step};
use mvn_sim::{Launch, Memory};
use mvn_tests::data::Data;
use mvn_tests::{Bend, Buffers, Case, Verdict, each, judge, launches, specimen};

/// Far more than any of these kernels needs, and soon used up by a mutant that loops for ever.
const FUEL: u64 = 1 << 18;

/// The instruction without its synchronization or its guard, if it has either.
fn weakened(inst: &Inst) -> Option<Inst> {
    let op = match inst.op {
        Op::Barrier
        | Op::ClusterArrive
        | Op::ClusterWait
        | Op::MbarrierInit { .. }
        | Op::MbarrierExpect { .. }
        | Op::MbarrierPublish
        | Op::AwaitPriorGrid => Op::Section("removed"),
        Op::BarrierAny { dst, src } => Op::WarpAny { dst, src },
        Op::Load { .. } | Op::Store { .. } | Op::StoreAsync { .. } | Op::Post { .. } if inst.guard.is_some() => {
            inst.op.clone()
        }
        _ => return None,
    };
    Some(Inst { guard: None, op })
}

/// A forward branch round a guarded stretch, or the one that keeps a thread waiting for an mbarrier.
fn weakened_branch(body: &[Inst], position: usize) -> Option<Inst> {
    let Inst { guard: Some(_), op: op @ Op::Branch(target) } = &body[position] else { return None };
    if matches!(body[position - 1].op, Op::MbarrierTryWait { .. }) {
        return Some(Inst { guard: None, op: op.clone() });
    }
    let label = body.iter().position(|inst| inst.op == Op::Label(*target))?;
    let leaves_loop = matches!(body[label - 1], Inst { guard: None, op: Op::Branch(_) });
    (!leaves_loop).then_some(Inst { guard: None, op: Op::Section("removed") })
}

fn mutants(kernel: &Verified) -> impl Iterator<Item = (String, Verified)> {
    kernel.body.iter().enumerate().filter_map(|(position, inst)| {
        let replacement = weakened(inst).or_else(|| weakened_branch(&kernel.body, position))?;
        let mut mutant = Kernel::clone(kernel);
        mutant.body[position] = replacement;
        Some((format!("{}:{position} `{}`", kernel.name, kernel.line(position)), mutant.verify().unwrap()))
    })
}

/// Runs the case with these kernels in place of the plan's, and gives the bytes that they load.
fn run(case: &Case, (problem, plan): &(Problem, Plan), kernels: &[Verified], seed: u64) -> Result<u64, String> {
    let before = Buffers::new(case);
    let (mut memory, mut addresses, mut after) = (Memory::new(), PerOperand::default(), before.clone());
    for (&role, buffer) in &before.0 {
        addresses[role] = memory.allocate(role.name(), buffer.range.len() as u64, buffer.range.start as u64 % 16);
        if !buffer.role.is_output() {
            memory.write(addresses[role], buffer.bytes());
        }
    }
    addresses[Role::Workspace] = memory.allocate("workspace", plan.workspace_bytes(case.sizes(problem)), 0);
    for (variant, grid, params) in launches(plan, &case.call(problem, |role| addresses[role])).unwrap() {
        let (kernel, dependent) = (&kernels[variant], plan.variants()[variant].is_dependent());
        let launch = Launch::new(kernel, grid, &params[..kernel.params.len()]);
        mvn_sim::run(&Launch { dependent, seed, fuel: Some(FUEL), ..launch }, &mut memory)
            .map_err(|f| f.to_string())?;
    }
    after.0.iter_mut().for_each(|(&role, buffer)| memory.read(addresses[role], buffer.bytes_mut()));
    judge(case, &before, &after)?;
    Ok(before.0.keys().map(|&role| memory.traffic(addresses[role]).bytes_loaded()).sum())
}

/// Calls that one plan serves. A guard may matter only in place, to an empty shard, or at one alignment of the last
/// set, and a barrier only to sets whose mean is far from 0.
fn trials(case: &Case) -> Vec<Case> {
    if case.step == Step::Backward {
        // A barrier that ends a lap matters only if another lap follows.
        let laps = case.name.contains("apart").then_some(140);
        return [case.shape()[0], 1, 5, 13]
            .into_iter()
            .chain(laps)
            .map(|batch| case.clone().with_batch(batch))
            .collect();
    }
    let shards = Data::new(|at| if at.member < 3 { 0.0 } else { at.member as f64 });
    let mut trials = vec![case.clone(), case.clone().x(Data::normal(100.0, 1.0)).holding(Role::Shards, shards)];
    let in_place = case.clone().overwriting(Role::X);
    trials.extend((case.step != Step::Moments && in_place.layout() == case.layout()).then_some(in_place));
    trials.extend((1..=8).map(|batch| case.clone().with_batch(batch)));
    trials
}

fn no_mutant_survives(case: &Case) -> Verdict {
    let (planned, trials) = (case.lean_plan(&Gpu::H100).unwrap(), trials(case));
    let originals: Vec<_> = planned.1.variants().iter().map(Variant::generate).collect();
    let loads = |kernels: &[Verified]| -> Result<u64, String> {
        (0..).zip(&trials).map(|(seed, trial)| run(trial, &planned, kernels, seed)).sum()
    };
    let needed = loads(&originals)?;
    let (mut wrong, mut wasteful, mut survivors) = (0, 0, Vec::new());
    for (position, original) in originals.iter().enumerate() {
        for (line, mutant) in mutants(original) {
            let mut kernels = originals.clone();
            kernels[position] = mutant;
            match loads(&kernels) {
                Err(_) => wrong += 1,
                Ok(loaded) if loaded > needed => wasteful += 1,
                Ok(_) => survivors.push(line),
            }
        }
    }
    println!("{}: {wrong} mutants fault or are wrong, and {wasteful} load more", case.name);
    let all_caught = survivors.is_empty() && wrong > 0;
    all_caught.then_some(()).ok_or(format!("these mutants survive:\n  {}", survivors.join("\n  ")))
}

#[test]
fn on_every_specimen() {
    let cases: Vec<_> = specimen::all(DType::F16).into_iter().map(|specimen| specimen.affine().statistics()).collect();
    each(&cases, no_mutant_survives);
}

#[test]
fn on_other_steps_and_features() {
    let named = |name| specimen::named(name, DType::F32);
    let cases = [
        Case { step: Step::Merge(3), ..named("narrow rows") },
        Case { step: Step::Moments, ..named("split rows") },
        Case { step: Step::Moments, ..named("interleaved cluster") },
        Case { step: Step::Apply, ..named("interleaved groups") },
        Case { step: Step::ApplyStored, ..named("aligned rows") },
        Case { mean: false, ..named("wide rows") }.full(Role::Y, DType::I8),
        Case { block: Some(256), ..Case::layer("teams of several warps", DType::F32, &[3, 1000]) },
        Case { block: Some(384), ..Case::layer("many warps", DType::F32, &[2, 3060]) },
        named("streaming rows").full(Role::Residual, DType::F16).overwriting(Role::Residual).overwriting(Role::X),
    ];
    each(&cases, no_mutant_survives);
}

#[test]
fn going_backward() {
    let names = [
        "short rows in turns",
        "teams of warps in turns",
        "rows in inner turns",
        "planes in turns",
        "cluster rows",
        "stashed rows",
        "interleaved groups in turns",
        "channel axis in turns",
    ];
    let named = |name: &str| specimen::backward(DType::F32).into_iter().find(|case| case.name == name).unwrap();
    // With a weight for each sample, no kernel takes turns.
    let modulated = |case: Case| case.per_sample(Role::Scale).per_sample(Role::Bias).backward();
    let stepping = Case::interleaved("interleaved steps", DType::F32, &[1, 1100, 8], 2);
    let others = [
        modulated(named("split rows")),
        modulated(named("folded")),
        modulated(Case { bend: Bend::Looping { cluster: 1, stash: 1 }, ..stepping }),
        named("wide rows in turns").without(Role::Dx).named("apart"),
        named("interleaved groups in turns").without(Role::Dx).named("apart"),
    ];
    each(&[&names.map(named)[..], &others].concat(), no_mutant_survives);
}
