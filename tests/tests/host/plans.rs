//! What holds of every plan, with nothing run.

use std::collections::BTreeSet;

use mvn_codegen::{Call, Embedded, Gpu, Plan, Schedule, Sharing, Sink, Strategy, Tiling, Variant};
use mvn_runtime::DType::{F16, F32};
use mvn_runtime::{ANY, Layout, Norm, Role, Step};
use mvn_tests::{Case, Sets, each, huge, launches, specimen, table};

pub fn gpus() -> impl Iterator<Item = Gpu> {
    [75, 80, 86, 89, 90, 100, 120].into_iter().map(|sm| Gpu::typical(sm).unwrap())
}

/// The code paths that a strategy takes.
pub fn traits(Strategy { schedule, totals }: Strategy) -> BTreeSet<&'static str> {
    let Schedule { tiling, stash, sharing, .. } = schedule;
    let traits = [
        ("rows", matches!(tiling, Tiling::Rows { .. })),
        ("interleaved", matches!(tiling, Tiling::Interleaved { fold: 1, .. })),
        ("folded", matches!(tiling, Tiling::Interleaved { fold: 2.., .. })),
        ("odd", schedule.is_peeled() || (schedule.is_staged() && schedule.width == 1)),
        ("cluster", schedule.cluster() > 1),
        ("stash", stash > 0),
        ("staged", schedule.is_staged()),
        ("cooperative", schedule.is_cooperative()),
        ("split", matches!(sharing, Sharing::Split { .. })),
        ("summed with dx", totals.as_ref().is_some_and(|totals| totals.apart.is_empty())),
        ("summed apart", totals.is_some_and(|totals| !totals.apart.is_empty())),
    ];
    traits.into_iter().filter_map(|(name, holds)| holds.then_some(name)).collect()
}

/// Retuning must not quietly give a specimen another kind of kernel.
#[test]
fn specimens_are_what_their_names_say() {
    each(&specimen::in_every_type(), |case| {
        let has = traits(case.strategy(&Gpu::H100).unwrap().unwrap());
        let named =
            ["rows", "interleaved", "folded", "odd", "cluster", "stash", "staged", "cooperative", "split"].into_iter();
        let missing = named.filter(|name| case.name.contains(name)).find(|name| !has.contains(name));
        missing.map_or(Ok(()), |name| Err(format!("its strategy is not {name}, but {has:?}")))
    });
}

/// Shapes from tiny to huge, in every geometry.
pub fn sweep() -> Vec<Case> {
    let mut cases = Vec::new();
    for (batch, size) in [1, 3, 64, 5000].into_iter().flat_map(|n| (2..22).map(move |power| (n, 3 << power))) {
        cases.extend([
            Case::layer("rows", F16, &[batch, size]),
            Case::layer("odd rows", F32, &[batch, size + 1]),
            Case::planar("planar", F16, &[batch, 32, size], 8),
            Case::interleaved("groups", F16, &[batch, size, 320], 32),
            Case::interleaved("instances", F16, &[batch, size, 64], 64),
            Case::interleaved("colours", F32, &[batch, size, 3], 3),
            Case::new("wide", F16, &[batch, 600, size / 4], Sets::Axes(vec![1])),
            Case::new("batch statistics", F32, &[batch, 16, size], Sets::Axes(vec![0, 2])),
        ]);
    }
    cases.retain(|case| case.elements() < 1 << 36);
    cases.into_iter().map(Case::affine).collect()
}

pub fn both_ways(cases: Vec<Case>) -> Vec<Case> {
    cases.into_iter().flat_map(|case| [case.clone().backward().named("backward"), case]).collect()
}

#[test]
fn the_kernels_of_a_plan_have_different_names() {
    let variations = |case: Case| {
        let open = case.clone().declaring(1 + usize::from(case.channel_axis() == 1 && case.shape().len() > 2), ANY);
        [case.clone().per_sample(Role::Scale).named("unlike"), open.named("open"), case]
    };
    each(&both_ways(sweep().into_iter().filter(|case| case.shape()[0] == 3).flat_map(variations).collect()), |case| {
        [Gpu::typical(75).unwrap(), Gpu::H100].iter().try_for_each(|gpu| {
            let (plan, mut seen) = (case.plan(gpu).unwrap().1, BTreeSet::new());
            let twice = plan.variants().iter().map(Variant::name).find(|name| !seen.insert(name.clone()));
            twice.map_or(Ok(()), |name| Err(format!("two are {name} on sm_{}", gpu.sm)))
        })
    });
}

#[test]
fn the_table_has_every_kind_of_strategy_that_the_planner_chooses() {
    for gpu in [Gpu::typical(75).unwrap(), Gpu::H100] {
        let kind = |case: &Case| traits(case.strategy(&gpu).unwrap().unwrap());
        let backward = [table::backward_thresholds(&gpu), table::backward_outputs(), table::backward_broadcasts()];
        let cases = [table::thresholds(&gpu), specimen::in_every_type(), backward.concat()].concat();
        let tested: BTreeSet<_> = cases.iter().map(kind).collect();
        each(&both_ways(sweep()), |case| {
            let kind = kind(case);
            tested.contains(&kind).then_some(()).ok_or(format!("untested: {kind:?}"))
        });
    }
}

#[test]
fn a_workspace_is_at_most_a_hundredth_of_x_and_a_megabyte() {
    let variations = |case: Case| {
        let longest = (1..case.shape().len()).rfind(|&axis| case.reduces(axis)).unwrap();
        [
            Case { batch_invariant: true, ..case.clone() }.named("batch-invariant"),
            Case { step: Step::Moments, ..case.clone() }.named("moments"),
            Case { block: Some(32), ..case.clone() }.named("block 32"),
            case.clone().declaring(if longest == case.channel_axis() { 1 } else { longest }, ANY).named("open"),
            case,
        ]
    };
    each(&sweep().into_iter().flat_map(variations).collect::<Vec<_>>(), |case| {
        let (problem, most) =
            (case.problem().unwrap(), case.elements() * case.dtype(Role::X).bytes() / 100 + 1_000_000);
        gpus().try_for_each(|gpu| {
            let bytes = Plan::new(&problem, &gpu).unwrap().workspace_bytes(case.sizes(&problem));
            (bytes <= most as u64).then_some(()).ok_or(format!("{bytes} bytes on sm_{}, not {most}", gpu.sm))
        })
    });
}

/// What fixes the order in which a set is summed: how a block lies over it, and how many share it.
fn order(plan: &Plan, call: &Call) -> (Tiling, u32, u32, u32) {
    let (first, [_, pieces], _) = launches(plan, call).unwrap()[0];
    let Schedule { mut tiling, width, vectors, .. } = plan.variants()[first].schedule;
    if let Tiling::Rows { teams, .. } = &mut tiling {
        *teams = 1;
    }
    (tiling, width, vectors, pieces)
}

#[test]
fn batch_invariant_sets_are_shared_out_alike_whatever_the_kept_axes() {
    let modulated = |kept, len| Case::layer("modulated", F16, &[2, kept, len]).per_sample(Role::Scale);
    let channels = |kept, len| Case::new("channels", F32, &[4, kept, len / 4], Sets::Axes(vec![0, 2]));
    for (gpu, len) in gpus().flat_map(|gpu| (10..24).map(move |power| (gpu, 3 << power))) {
        let order_of = |case: Case| {
            let case = Case { batch_invariant: true, ..case };
            let (problem, plan) = case.plan(&gpu).unwrap();
            order(&plan, &case.call(&problem, |_| 0))
        };
        for kept in [2, 64, 1000] {
            assert_eq!(order_of(modulated(kept, len)), order_of(modulated(1, len)), "{kept} by {len} on sm_{}", gpu.sm);
            assert_eq!(order_of(channels(kept, len)), order_of(channels(1, len)), "{kept} by {len} on sm_{}", gpu.sm);
        }
    }
}

/// With one row, a weight has the shape of x, and its gradient is no sum.
#[test]
fn batch_invariant_rows_are_shared_out_alike_alone_and_among_others() {
    let lens = (5..22).flat_map(|power| [2 << power, 3 << power, (5 << power) + 1]);
    let rows =
        |len| [Case::layer("rows", F16, &[1, len]), Case::layer("fused", F32, &[1, len]).full(Role::Residual, F32)];
    each(&both_ways(lens.flat_map(rows).map(Case::affine).collect()), |alone| {
        [(Gpu::typical(75).unwrap(), false), (Gpu::H100, false), (Gpu::H100, true)].into_iter().try_for_each(
            |(gpu, opened)| {
                let [one, many] = [1, 300].map(|batch| {
                    let case = Case { batch_invariant: true, opened, ..alone.clone() }.with_batch(batch);
                    let (problem, plan) = case.plan(&gpu).unwrap();
                    order(&plan, &case.call(&problem, |_| 256))
                });
                (one == many).then_some(()).ok_or(format!("{one:?} becomes {many:?} on sm_{}", gpu.sm))
            },
        )
    });
}

#[test]
fn a_weight_that_comes_first_does_not_change_the_order_of_a_single_row() {
    let norm = Norm::layer().formula(&"y = w * rms(x)".parse().unwrap()).batch_invariant(true);
    let [one, many] = [1, 300].map(|batch| {
        let problem =
            norm.problem(&Layout::default().input("w", F32, &[4096]).input("x", F16, &[batch, 4096])).unwrap();
        let call = Call { addresses: Default::default(), sizes: problem.sizes(batch, 1), epsilon: 0.0, alpha: 0.0 };
        order(&Plan::new(&problem, &Gpu::H100).unwrap(), &call)
    });
    assert_eq!(one, many);
}

/// A split's pieces must be longer with more reductions, so it suits fewer lengths than for a plain norm.
#[test]
fn every_open_length_of_a_batch_invariant_formula_has_a_route() {
    let norm =
        Norm::instance().channel_axis(-1).formula(&"y = rms(norm(x) + h)".parse().unwrap()).batch_invariant(true);
    let layout = Layout::default().input("x", F16, &[ANY, ANY, 64]).input("h", F16, &[ANY, ANY, 64]);
    let problem = norm.problem(&layout).unwrap();
    for plan in gpus().map(|gpu| Plan::new(&problem, &gpu).unwrap()) {
        for (len, address) in (0..22).flat_map(|power| [(3 << power, 256), (3 << power, 2)]) {
            let addresses = problem.spec.tensors().map(|tensor| (tensor, address)).collect();
            let call = Call { addresses, sizes: problem.sizes(2, len), epsilon: 0.0, alpha: 0.0 };
            assert!(!launches(&plan, &call).unwrap().is_empty(), "{len} at {address}");
        }
    }
}

#[test]
fn batch_invariant_sets_are_shared_out_alike_at_any_alignment() {
    let invariant = |case: &Case| Case { batch_invariant: true, ..case.clone() };
    let groups = (10..22).map(|power| Case::planar("f32 groups", F32, &[2, 32, 1 << power], 32).affine());
    let cases: Vec<_> =
        sweep().into_iter().filter(|case| case.shape()[0] == 3 && case.name != "wide").chain(groups).collect();
    each(&both_ways(cases.iter().map(invariant).collect()), |case| {
        let (problem, plan) = case.plan(&Gpu::H100).unwrap();
        let [aligned, moved] = [0, 4].map(|address| order(&plan, &case.call(&problem, |_| address)));
        (aligned == moved).then_some(()).ok_or(format!("{aligned:?} becomes {moved:?}"))
    });
}

/// `invariance_to_channels` shows that their bits are those of rows.
#[test]
fn batch_invariant_sets_that_alternate_go_by_vectors() {
    for opened in [false, true] {
        let frames = Case::new("frames", F32, &[64, 3000, 80], Sets::Axes(vec![1]));
        let pixels = Case::new("pixels", F32, &[64, 50, 60, 80], Sets::Axes(vec![1, 2]));
        for case in both_ways([frames, pixels].map(|case| Case { batch_invariant: true, opened, ..case }).into()) {
            let schedule = case.strategy(&Gpu::H100).unwrap().unwrap().schedule;
            assert!(matches!(schedule.tiling, Tiling::Interleaved { .. }) && schedule.width == 4, "{schedule:?}");
        }
    }
}

/// A macro's kernels are planned for 132 multiprocessors, and a cooperative launch must fit however many there are.
#[test]
fn cooperative_launches_are_resident_at_once() {
    let (case, mut seen) = (Case::interleaved("groups", F16, &[1, 4096, 320], 32).affine(), 0);
    let problem = case.problem().unwrap();
    let targets = Embedded::for_targets(&problem, &[80, 90]).unwrap();
    for (multiprocessors, batch) in [60, 114, 132, 144].into_iter().flat_map(|all| (1..80).map(move |n| (all, n))) {
        let gpu = Gpu::new(90, multiprocessors, Gpu::H100.shared_bytes);
        let call = case.clone().with_batch(batch).call(&problem, |_| 256);
        for plan in [Embedded::choose(&targets, &problem, &gpu).unwrap().1, Plan::new(&problem, &gpu).unwrap()] {
            for (variant, [x, y], _) in launches(&plan, &call).unwrap() {
                let schedule = plan.variants()[variant].schedule;
                let (cooperative, hints) = (schedule.is_cooperative(), schedule.hints);
                assert!(!cooperative || x * y <= hints.resident_blocks * multiprocessors, "{x} by {y} on {gpu:?}");
                seen += usize::from(cooperative && multiprocessors < Gpu::H100.multiprocessors);
            }
        }
    }
    assert!(seen > 0);
}

/// Green contexts of an H100 run clusters of 2, 8 or 14, by how they were cut.
#[test]
fn plans_keep_to_what_the_driver_and_the_caller_allow() {
    let keeps_to = |plan: &Plan, cluster: u32| {
        plan.variants()
            .iter()
            .all(|variant| !variant.schedule.is_cooperative() && variant.schedule.cluster() <= cluster)
    };
    assert_eq!(Gpu::new(80, 108, 163 << 10).limited(1, false), Gpu::new(80, 108, 163 << 10));
    let cases = both_ways(sweep().into_iter().step_by(3).collect());
    assert!(cases.iter().any(|case| !keeps_to(&case.plan(&Gpu::H100).unwrap().1, 16)));
    each(&cases, |case| {
        let portable = case.norm().portable(true).problem(&case.layout()).unwrap();
        let limited = [1, 2, 4, 8, 14].map(|most| (case.problem().unwrap(), Gpu::H100.limited(most, false), most));
        limited.into_iter().chain([(portable, Gpu::H100, 8)]).try_for_each(|(problem, gpu, most)| {
            keeps_to(&Plan::new(&problem, &gpu).unwrap(), most).then_some(()).ok_or(format!("too much for {gpu:?}"))
        })
    });
}

/// The simulator does not model these limits.
#[test]
fn launches_fit_their_gpu() {
    let wide_sum = |case: &Case| case.clone().full(Role::Residual, F32).named("f32 residual");
    let cases: Vec<_> = sweep().iter().step_by(3).flat_map(|case| [case.clone(), wide_sum(case)]).collect();
    let backward = cases.iter().step_by(5).map(|case| case.clone().backward().named("backward"));
    let in_block =
        |block| [24, 512, 768, 1024].map(|len| Case { block: Some(block), ..Case::layer("teams", F16, &[4096, len]) });
    let backward = backward.chain([512, 992, 1024].into_iter().flat_map(in_block).map(|case| case.affine().backward()));
    each(&cases.iter().cloned().chain(backward).collect::<Vec<_>>(), |case| {
        gpus().try_for_each(|gpu| {
            let (problem, plan) = case.plan(&gpu).unwrap();
            launches(&plan, &case.call(&problem, |_| 256)).unwrap().into_iter().try_for_each(|(variant, grid, _)| {
                let kernel = plan.variants()[variant].generate();
                // The driver keeps 1 KB of each resident block's shared memory.
                let resident =
                    if kernel.is_cooperative() { (grid[0] * grid[1]).div_ceil(gpu.multiprocessors) } else { 1 };
                let has_room = resident * (kernel.shared_bytes + 1024) <= gpu.shared_bytes + 1024
                    && resident <= kernel.resident_blocks.max(1);
                let fits = has_room && kernel.isa().sm <= gpu.sm && grid[1] <= 65535;
                fits.then_some(()).ok_or(format!("{} on grid {grid:?} does not fit {gpu:?}", kernel.name))
            })
        })
    });
}

/// Programs that passed none to the first release still need none.
#[test]
fn sets_that_a_cluster_can_keep_need_no_workspace() {
    let cases = [
        Case::layer("rows", F16, &[2, 1 << 21]),
        Case::planar("planar", F32, &[1, 64, 1 << 16], 8),
        Case::interleaved("groups", F16, &[1, 8192, 320], 32),
        Case::layer("scaled rows", F16, &[2, 1 << 25]).full(Role::Y, mvn_runtime::DType::I8),
    ];
    let invariant = |len| Case { batch_invariant: true, ..Case::layer("batch-invariant", F16, &[2, len]) };
    let invariants = [16_383, 50_257, (1 << 21) + 1, 1 << 21].map(invariant);
    let in_small_blocks = Case { block: Some(32), ..invariant(10_235).strides(Role::Y, &[20_470, 2]) };
    let cases: Vec<_> = cases.into_iter().chain(invariants).chain([in_small_blocks]).map(Case::affine).collect();
    each(&cases, |case| {
        let (problem, plan) = case.plan(&Gpu::H100).unwrap();
        let spreads = |workspace, address| {
            let call = case.call(&problem, |role| if role == Role::Workspace { workspace } else { address });
            let first = &plan.variants()[launches(&plan, &call).unwrap()[0].0];
            first.sink == Sink::Partials || first.schedule.is_cooperative()
        };
        let seen = (plan.needs_workspace(), spreads(0, 256), spreads(0, 4));
        (seen == (false, false, false)).then_some(()).ok_or(format!("{seen:?}"))
    });
    let huge = Case::layer("a huge row", F16, &[1, 1 << 25]).plan(&Gpu::H100).unwrap().1;
    assert!(huge.needs_workspace());
}

/// Neither did these, whose blocks keep little of a set on chip.
#[test]
fn many_sets_and_a_fixed_block_need_no_workspace() {
    let channels = Case::new("channels", F16, &[256, 2016, 1024], Sets::Axes(vec![0, 2])).backward();
    let groups = Case { block: Some(1024), ..Case::interleaved("groups", F16, &[2, 1024, 64], 32).affine() };
    let open = Case { block: Some(32), ..Case::interleaved("open", F16, &[1, 196, 1536], 32).declaring(1, ANY) };
    for gpu in gpus() {
        for case in [&channels, &groups, &open] {
            assert!(!case.plan(&gpu).unwrap().1.needs_workspace(), "{} on sm_{}", case.name, gpu.sm);
        }
    }
}

#[test]
fn ptx_does_not_grow_with_the_row() {
    for gpu in gpus() {
        let size = |case: Case| case.norm().ptx(&gpu, &case.layout()).unwrap().len();
        let (long, huge) =
            (size(Case::layer("long row", mvn_runtime::DType::BF16, &[1, 1 << 22])), size(huge::huge_row()));
        assert!(huge < long + long / 4 && huge < 300_000, "{long} bytes grow to {huge} on sm_{}", gpu.sm);
    }
}
