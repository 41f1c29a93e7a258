//! What holds of the plans that serve sizes which change, with nothing run.

use std::collections::HashSet;
use std::iter::successors;

use mvn_codegen::{Gpu, LenRange, Plan, Sink, Variant};
use mvn_runtime::DType::BF16;
use mvn_runtime::{ANY, Role};
use mvn_tests::{Case, Sets, each, launches};

use crate::plans::{both_ways, gpus, sweep};

/// Each makes a call from a size that requests choose.
const REQUESTS: [fn(usize) -> Case; 6] = [
    |tokens| Case::layer("heads", BF16, &[2, 8, tokens, 128]).strides(Role::X, &[tokens * 1024, 128, 1024, 1]).affine(),
    |tokens| Case::layer("last token", BF16, &[4, 2048]).strides(Role::X, &[(tokens + 1) * 2048, 1]).affine(),
    |tokens| Case::layer("modulated", BF16, &[2, tokens, 3072]).per_sample(Role::Scale).per_sample(Role::Bias),
    |frames| Case::planar("frames", BF16, &[1, 512, frames], 32).affine(),
    |side| Case::interleaved("pixels", BF16, &[1, side, side + 1, 512], 32).affine(),
    |batch| Case::new("batch statistics", BF16, &[batch, 64, 784], Sets::Axes(vec![0, 2])),
];

#[test]
fn every_size_of_a_request_opens_to_the_same_problem() {
    for request in REQUESTS {
        for step in [|case| case, Case::backward] {
            let open = |size| step(request(size)).problem().unwrap().opened().unwrap().0;
            let problems: HashSet<_> = [2, 3, 20, 77, 1000, 4000].map(open).into();
            assert_eq!(problems.len(), 1, "{}", request(2).name);
        }
    }
}

#[test]
fn round_sizes_of_planes_share_a_problem_of_their_own() {
    let open =
        |shape: &[usize]| Case::planar("planes", BF16, shape, 32).affine().problem().unwrap().opened().unwrap().0;
    assert_eq!(open(&[1, 64, 512]), open(&[1, 64, 4096]));
    assert_eq!(open(&[1, 64, 512]), open(&[1, 64, 64]));
    assert_ne!(open(&[1, 64, 512]), open(&[1, 64, 520]));
    assert_eq!(open(&[1, 64, 8, 64]), open(&[1, 64, 8, 65]));
    assert_ne!(open(&[1, 64, 8, 64]), open(&[1, 64, 7, 7]));
}

#[test]
fn so_do_round_lengths_of_a_transposed_view() {
    let view = |frames| Case::planar("view", BF16, &[1, 512, frames], 32).strides(Role::X, &[512 * frames, 1, 512]);
    let open = |frames| view(frames).affine().problem().unwrap().opened().unwrap().0;
    assert_eq!([open(4096), open(5360)], [open(1024), open(1406)]);
    assert_ne!(open(4096), open(5360));
}

#[test]
fn what_a_model_fixes_stays_in_the_problem() {
    let open = |case: Case| case.problem().unwrap().opened().unwrap().0;
    let [rows, bare] =
        [Case::affine, |case| case].map(|way| move |width| open(way(Case::layer("rows", BF16, &[4, width]))));
    assert_ne!(rows(1001), rows(1003));
    assert_ne!(bare(1024), bare(2048));
    assert_eq!(bare(16_001), bare(48_003), "a recording's length is no width");
    let groups = |channels| open(Case::interleaved("pixels", BF16, &[1, 100, channels], 32));
    assert_ne!(groups(256), groups(512));
}

#[test]
fn an_opened_plan_takes_every_call_within_the_bound_on_the_workspace() {
    let cases: Vec<_> = sweep().into_iter().step_by(7).map(|case| Case { opened: true, ..case }).collect();
    each(&both_ways(cases), |case| {
        let (problem, plan) = case.plan(&Gpu::H100).unwrap();
        let gradients = [Role::Dscale, Role::Dbias].iter().filter_map(|role| case.tensors.get(role));
        let gradients: usize = gradients.map(|tensor| tensor.shape.iter().product::<usize>() * 4).sum();
        let (bytes, x) = (plan.workspace_bytes(case.sizes(&problem)), case.elements() * case.dtype(Role::X).bytes());
        let most = if gradients > 0 { x / 50 + 2 * gradients + 9_650_000 } else { x / 100 + 1_000_000 };
        let is_taken = |address| !launches(&plan, &case.call(&problem, |_| address)).is_ok_and(|it| it.is_empty());
        (bytes <= most as u64 && [0, 4, 256].into_iter().all(is_taken)).then_some(()).ok_or(format!("{bytes} bytes"))
    });
}

#[test]
fn an_open_len_is_launched_cooperatively_only_on_request() {
    let cases = [
        Case::interleaved("pixels", BF16, &[1, 1 << 16, 256], 32).declaring(1, ANY),
        Case::layer("rows", BF16, &[1, 1 << 23]).declaring(1, ANY),
    ];
    let cooperates = |norm: mvn_runtime::Norm, case: &Case| {
        let plan = Plan::new(&norm.problem(&case.layout()).unwrap(), &Gpu::H100).unwrap();
        plan.variants().iter().any(|variant| variant.schedule.is_cooperative())
    };
    for case in &cases {
        assert!(!cooperates(case.norm(), case), "{}", case.name);
        assert!(cooperates(case.norm().portable(false), case), "{}", case.name);
    }
}

#[test]
fn rows_of_an_open_len_use_a_workspace_only_if_they_have_one() {
    let case = Case::layer("rows", BF16, &[2, 1 << 23]).declaring(1, ANY);
    for gpu in gpus() {
        let (problem, plan) = case.plan(&gpu).unwrap();
        let uses_it = |workspace: u64| {
            let call = case.call(&problem, |role| if role == Role::Workspace { workspace } else { 256 });
            let leaves_partials = |it: &Variant| it.sink == Sink::Partials || it.schedule.is_cooperative();
            launches(&plan, &call).unwrap().iter().map(|launch| leaves_partials(&plan.variants()[launch.0])).next()
        };
        assert_eq!((uses_it(0), uses_it(256), plan.needs_workspace()), (Some(false), Some(true), false));
    }
}

#[test]
fn a_workspace_for_an_open_len_serves_every_smaller_call() {
    let cases = [
        Case::planar("planes", BF16, &[1, 128, 4096], 32).declaring(2, ANY),
        Case::interleaved("pixels", BF16, &[1, 4096, 704], 32).declaring(1, ANY),
        Case::layer("tokens", BF16, &[1, 4096, 1152]).declaring(1, ANY),
    ];
    let lens: Vec<_> = successors(Some(1), |len| Some(len + 1 + len / 8)).take_while(|&len| len < 1 << 21).collect();
    each(&both_ways(cases.map(Case::affine).into()), |case| {
        let problem = case.problem().unwrap();
        gpus().try_for_each(|gpu| {
            let (plan, mut needed) = (Plan::new(&problem, &gpu).unwrap(), vec![0; lens.len()]);
            for batch in [1, 2, 8, 60] {
                let mut most = 0;
                for (&len, needed) in lens.iter().zip(&mut needed) {
                    let sizes = problem.sizes(batch, len);
                    most = most.max(*needed).max(plan.workspace_bytes(sizes) * u64::from(plan.needs_workspace()));
                    let (given, x) = (plan.workspace_bytes_for_any_len(sizes), problem.span(Role::X, sizes) * 2);
                    let for_sums = x / 100 + u64::from(gpu.multiprocessors) * (64 << 10) + 16 * 1152;
                    let bound = x / 100 + 1_000_000 + for_sums * u64::from(problem.spec.is_backward());
                    if !(most..=bound).contains(&given) {
                        return Err(format!("sm_{}, {sizes:?}: {given} bytes are not in {most}..={bound}", gpu.sm));
                    }
                    *needed = most;
                }
            }
            Ok(())
        })
    });
}

#[test]
fn a_kernel_with_a_bound_on_its_len_gets_no_more_sets_than_it_can_count() {
    let shape = [2, (1 << 29) + 1, 2, 2];
    let case =
        Case::new("tiny planes", BF16, &shape, Sets::Axes(vec![2, 3])).strides(Role::X, &[(1 << 32) + 8, 4, 2, 1]);
    let (problem, plan) = Case { opened: true, ..case.clone() }.plan(&Gpu::H100).unwrap();
    let (variant, ..) = launches(&plan, &case.call(&problem, |_| 256)).unwrap_or_else(|error| panic!("{error}"))[0];
    assert_eq!(plan.variants()[variant].schedule.len, LenRange::ALL);
}

#[test]
fn single_elements_divide_by_an_open_size_in_32_bits() {
    let case = Case { opened: true, ..Case::new("7 by 7 planes", BF16, &[64, 512, 49], Sets::Axes(vec![0, 2])) };
    let ptx = mvn_codegen::ptx::print_module(90, [&case.lean_plan(&Gpu::H100).unwrap().1.variants()[0].generate()]);
    assert!(ptx.contains("div.u32") && !ptx.contains("div.u64"));
}
