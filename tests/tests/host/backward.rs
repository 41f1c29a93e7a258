//! What the backward step costs: its parameters, its instructions and its workspace.

use std::collections::BTreeSet;

use mvn_codegen::ptx::{Op, Space, Verified};
use mvn_codegen::{Gpu, Plan, Sink, Tiling};
use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::{ANY, Role};
use mvn_tests::{Case, Sets, Simulated, Verdict, check_all, each, launches, random, specimen};
use proptest::prelude::*;

use crate::plans::{gpus, sweep};

/// Each launch's kernel and parameters.
fn launched(case: &Case, gpu: &Gpu) -> Vec<(Verified, Vec<u64>)> {
    let (problem, plan) = case.plan(gpu).unwrap();
    let launches = launches(&plan, &case.call(&problem, |_| 0)).unwrap().into_iter();
    launches.map(|(variant, _, params)| (plan.variants()[variant].generate(), params.to_vec())).collect()
}

fn kernels(case: &Case) -> Vec<Verified> {
    launched(case, &Gpu::H100).into_iter().map(|(kernel, _)| kernel).collect()
}

fn params(case: &Case) -> BTreeSet<String> {
    kernels(case).iter().flat_map(|kernel| &kernel.params).map(|param| param.name.to_string()).collect()
}

fn require(holds: bool, otherwise: impl std::fmt::Debug) -> Verdict {
    holds.then_some(()).ok_or(format!("{otherwise:?}"))
}

#[test]
fn a_gradient_that_is_not_asked_for_has_no_parameter() {
    each(&specimen::backward(F16), |all| {
        let needs: [(Role, &[&str]); 3] = [
            (Role::Dx, &["dx", "dy", "given_mean", "given_rstd", "scale", "x"]),
            (Role::Dscale, &["dscale", "dy", "given_mean", "given_rstd", "subtotals", "x"]),
            (Role::Dbias, &["dbias", "dy", "subtotals"]),
        ];
        (1..8).try_for_each(|mask| {
            let (asked, others): (Vec<_>, Vec<_>) = (0..3).partition(|bit| mask >> bit & 1 == 1);
            let case = others.iter().fold(all.clone(), |case, &bit| case.without(needs[bit].0));
            let wanted: BTreeSet<_> = asked.iter().flat_map(|&bit| needs[bit].1).map(ToString::to_string).collect();
            let mut buffers = params(&case);
            buffers.retain(|name| name == "subtotals" || Role::ALL.iter().any(|role| role.name() == name));
            require(buffers == wanted, (buffers.clone(), "is not", wanted))
        })
    });
}

#[test]
fn a_gradient_that_is_not_asked_for_has_no_instruction() {
    each(&specimen::backward(F16), |all| {
        // The bias plays no part in dx, so the text must be that of an operation with none.
        let text = |case: &Case| mvn_codegen::ptx::print_module(90, &kernels(case));
        let dx = all.clone().without(Role::Dscale).without(Role::Dbias);
        require(text(&dx) == text(&dx.clone().without(Role::Bias)), "the bias leaves a trace")?;
        // With fewer gradients the planner might choose deeper threads, which have more stores.
        let strategy = all.strategy(&Gpu::H100).unwrap().unwrap();
        let stores = |case: &Case| {
            let plan = Plan::with_strategy(&case.problem().unwrap(), &Gpu::H100, strategy.clone()).unwrap();
            let kernels: Vec<_> = plan.variants().iter().map(|variant| variant.generate()).collect();
            kernels
                .iter()
                .flat_map(|it| &it.body)
                .filter(|it| matches!(it.op, Op::Store { space: Space::Global, .. }))
                .count()
        };
        [Role::Dscale, Role::Dbias]
            .into_iter()
            .try_for_each(|role| require(stores(&all.clone().without(role)) < stores(all), (role, "saves no store")))?;
        let sums = [Role::Dx, Role::Dscale].into_iter().fold(all.clone(), Case::without);
        let products = |kernel: &Verified| (0..kernel.body.len()).any(|at| kernel.line(at).contains("fma.rn.f32"));
        require(!kernels(&sums).iter().any(products), "dbias alone multiplies")
    });
}

/// Retuning must not quietly leave these with one turn each, or with no idle turn.
#[test]
fn specimens_in_turns_have_fewer_seats_than_sets() {
    let mut cases = specimen::backward(F32);
    cases.retain(|case| case.name.contains("turns"));
    each(&cases, |case| {
        let seats = launched(case, &Gpu::H100).into_iter().find_map(|(kernel, params)| {
            Some(params[kernel.params.iter().position(|param| param.name == "seats")?] as usize)
        });
        let shape = case.shape();
        let sets = match case.channel_axis() == 2 && !case.reduces(1) {
            true if case.name.contains("inner") => shape[1],
            true => shape[0] * shape[1],
            false => shape[0],
        };
        require(seats.is_some_and(|seats| seats < sets && !sets.is_multiple_of(seats)), (seats, "seats for", sets))
    });
}

/// A set that is split between launches leaves partials, so sets are no longer split once there are plenty.
#[test]
fn the_workspace_of_split_sets_stops_growing() {
    let cases = [
        Case::layer("huge", F16, &[1, 1 << 22]),
        Case::interleaved("images", F16, &[1, 64, 64, 320], 32),
        Case::interleaved("small images", F16, &[1, 16, 16, 320], 32),
    ];
    each(&cases.map(|case| case.affine().backward()), |case| {
        let problem = case.problem().unwrap();
        gpus().try_for_each(|gpu| {
            let plan = Plan::new(&problem, &gpu).unwrap();
            let [many, more] = [1 << 17, 1 << 18].map(|batch| plan.workspace_bytes(problem.sizes(batch, 1)));
            require(more == many, (gpu.sm, many, "bytes grow to", more))
        })
    });
}

#[test]
fn the_workspace_does_not_grow_with_the_rows() {
    let series: [fn(usize) -> Case; 10] = [
        |n| Case::layer("short rows", F16, &[n, 96]).affine(),
        |n| Case::layer("rows", BF16, &[n, 4096]).affine(),
        |n| Case::layer("odd rows", F32, &[n, 1001]).affine(),
        |n| Case::layer("long rows", BF16, &[n, 16384]).affine(),
        |n| Case::layer("open rows", F16, &[n, 768]).affine().declaring(1, ANY),
        |n| Case::layer("adaLN", BF16, &[2, n, 1152]).per_sample(Role::Scale).per_sample(Role::Bias),
        |n| Case::layer("rows after the first", BF16, &[2, n, 768]).affine().strides(Role::X, &[768 * (n + 1), 768, 1]),
        |n| Case::planar("planar", F16, &[n, 64, 16, 16], 32).affine(),
        |n| Case::interleaved("interleaved", F16, &[n, 8, 8, 320], 32).affine(),
        |n| specimen::channel_axis("channel axis", F16, &[n, 96, 196]),
    ];
    let cases = series.map(|series| series(1 << 17));
    each(&cases, |case| {
        let series = series[cases.iter().position(|other| other.name == case.name).unwrap()];
        gpus().try_for_each(|gpu| {
            let [many, more] = [1 << 17, 1 << 22].map(|rows| {
                let case = series(rows).backward();
                let problem = case.problem().unwrap();
                Plan::new(&problem, &gpu).unwrap().workspace_bytes(case.sizes(&problem))
            });
            // Rows that are not the batch are part of the problem, so the two plans may differ.
            let (has_one_plan, free) = (case.shape()[0] > 2, u64::from(gpu.multiprocessors) * (65 << 10));
            require(
                if has_one_plan { more == many && many <= 32 << 20 } else { many.max(more) <= free },
                (gpu.sm, many, "bytes grow to", more),
            )
        })
    });
}

/// The manual's bound: 2% of x, twice the gradients as f32, 64 KiB for each multiprocessor, and a megabyte.
/// It must still hold the subtotals.
fn has_a_small_workspace(case: &Case, gpu: &Gpu) -> Verdict {
    let problem = case.problem().map_err(|error| error.to_string())?;
    let gradients = [Role::Dscale, Role::Dbias].iter().filter_map(|role| case.tensors.get(role));
    let gradients: usize = gradients.map(|tensor| tensor.shape.iter().product::<usize>() * 4).sum();
    let fixed = gpu.multiprocessors as usize * (64 << 10) + 1_000_000;
    let most = case.elements() * case.dtype(Role::X).bytes() / 50 + 2 * gradients + fixed;
    let plan = Plan::new(&problem, gpu).unwrap();
    let bytes = plan.workspace_bytes(case.sizes(&problem));
    for address in [0, 4] {
        // A call with too many blocks is refused.
        let Ok(launches) = launches(&plan, &case.call(&problem, |_| address)) else { continue };
        require(!launches.is_empty(), ("no route at address", address))?;
        for (_, [_, planes], params) in launches.iter().filter(|launch| plan.variants()[launch.0].sink == Sink::Totals)
        {
            // These follow the gradients among the parameters.
            let [start, rows, columns] = [0, 1, 2].map(|at| params[*planes as usize + at]);
            let end = start + rows * columns * u64::from(*planes) * 4;
            require(end <= address + bytes, ("subtotals end at", end, "of", bytes))?;
        }
    }
    require(bytes <= most as u64, (gpu.sm, bytes, "bytes, not", most))
}

proptest! {
    #![proptest_config(random::config(3000))]

    #[test]
    fn any_workspace_is_small(
        case in random::backward_call(random::VAST), gpu in proptest::sample::select(gpus().collect::<Vec<_>>()),
    ) {
        has_a_small_workspace(&case, &gpu).map_err(TestCaseError::fail)?;
    }
}

/// The bound grows with the batch here, since the scale does, but the bias's subtotals do not.
#[test]
fn a_small_batch_of_long_weights_has_a_small_workspace() {
    let weighted = |dtype, shape: &[usize], scale: &[usize], bias: &[usize]| {
        let case = Case::new("weighted", dtype, shape, Sets::Groups { count: 1, channel_axis: shape.len() - 1 });
        case.tensor(Role::Scale, F16, scale).tensor(Role::Bias, F16, bias).full(Role::Y, F16).backward()
    };
    let cases = [
        weighted(F16, &[2, 8, 64, 24576], &[2, 1, 64, 24576], &[1, 1, 64, 24576]).padded(Role::X, 1),
        weighted(F32, &[8, 12288, 34], &[8, 1, 1], &[1, 12288, 34]),
    ];
    each(&cases, |case| gpus().try_for_each(|gpu| has_a_small_workspace(case, &gpu)));
}

#[test]
fn odd_images_leave_few_subtotals() {
    let cases =
        [Case::planar("frames", F32, &[4, 3, 1079, 1919], 3), Case::planar("maps", F16, &[1, 128, 1025, 1025], 32)];
    each(&cases.map(|case| case.affine().backward()), |case| {
        gpus().try_for_each(|gpu| {
            let (problem, plan) = case.plan(&gpu).unwrap();
            let bytes = plan.workspace_bytes(case.sizes(&problem));
            require(bytes < 1 << 20, (gpu.sm, bytes))
        })
    });
}

/// The simulator faults past the workspace of the call's own size, so it is enough that this never falls.
#[test]
fn a_workspace_serves_every_smaller_batch() {
    let mut cases: Vec<_> = sweep().into_iter().filter(|case| case.shape()[0] == 3 && !case.reduces(0)).collect();
    cases.extend(cases.clone().into_iter().step_by(5).map(|case| case.per_sample(Role::Scale).named("per sample")));
    each(&cases.into_iter().map(Case::backward).collect::<Vec<_>>(), |case| {
        let problem = case.problem().unwrap();
        [Gpu::typical(75).unwrap(), Gpu::H100].iter().try_for_each(|gpu| {
            let plan = Plan::new(&problem, gpu).unwrap();
            let batches =
                std::iter::successors(Some(0), |batch| Some(batch + 1 + batch / 40)).take_while(|&n| n < 1 << 18);
            let bytes: Vec<_> = batches.map(|batch| (batch, plan.workspace_bytes(problem.sizes(batch, 1)))).collect();
            let falls = bytes.windows(2).find(|pair| pair[1].1 < pair[0].1);
            require(falls.is_none(), (gpu.sm, falls))
        })
    });
}

#[test]
fn very_many_columns_are_added_up_by_wide_blocks() {
    let case = Case::layer("a long row", F16, &[1, 1 << 18]).affine().backward();
    let adding = case.strategy(&Gpu::H100).unwrap().unwrap().totals.unwrap().adding[0];
    assert!(matches!(adding.tiling, Tiling::Rows { team: 256, teams: 1, .. }));
    check_all(&Simulated::sm_90(), &[case]);
}
