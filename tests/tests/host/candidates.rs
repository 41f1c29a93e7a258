//! The strategies that tuning may choose in place of the planner's, and the estimate that ranks them.

use mvn_codegen::{Gpu, Machine, Plan, Sharing, Strategy, Tiling, Trial};
use mvn_runtime::DType::{BF16, F16};
use mvn_runtime::Role;
use mvn_tests::formula::{self, FormulaCase};
use mvn_tests::random::config;
use mvn_tests::{Bend, Case, Sets, Simulated, check_all, launches};

use crate::plans::both_ways;

fn trial(case: &Case) -> Trial {
    Trial::new(&case.problem().unwrap(), &Gpu::H100, case.opened).unwrap()
}

#[test]
fn those_of_each_specimen_keep_the_bound() {
    let cases = [
        Case::layer("rows", F16, &[3, 1, 9000]),
        Case::layer("odd rows", F16, &[3, 1, 9001]),
        Case::layer("short odd rows", F16, &[70, 1, 37]),
        Case::layer("the longest staged rows", F16, &[9, 1, 383]),
        Case::interleaved("groups", F16, &[1, 700, 40], 4),
        Case { opened: true, ..Case::planar("open planes", F16, &[2, 10, 301], 2) },
        Case { opened: true, ..Case::interleaved("open groups", F16, &[2, 300, 40], 4) },
        Case::interleaved("odd channels", F16, &[2, 104, 35], 35),
        Case::layer("transposed", F16, &[1, 70, 200]).strides(Role::X, &[14_000, 1, 70]),
    ];
    let some_of = |case: Case| {
        let count = trial(&case).candidates(true).len();
        assert!(count > 4, "{} has {count} candidates", case.name);
        let tried = if case.elements() < 5000 { count } else { 4 };
        (0..count)
            .step_by(count.div_ceil(tried))
            .map(move |number| Case { bend: Bend::Candidate(number), ..case.clone() })
    };
    let cases: Vec<_> = both_ways(cases.map(Case::affine).into()).into_iter().flat_map(some_of).collect();
    check_all(&Simulated::sm_90(), &cases);
}

#[test]
fn those_of_random_formulas_keep_the_bound() {
    let by_a_candidate = |case: FormulaCase| {
        let frame = Case { bend: Bend::Candidate(case.seed as usize * 7919), ..case.frame };
        FormulaCase { frame: Case { batch_invariant: false, declared: Default::default(), ..frame }, ..case }
    };
    let of = |cases: Vec<FormulaCase>| cases.into_iter().map(by_a_candidate).collect::<Vec<_>>();
    formula::check_all(&Simulated::sm_90(), &of(formula::small_cases(40, config(48).cases)));
    formula::check_all_gradients(&Simulated::sm_90(), &of(formula::small_backward_cases(41, config(32).cases)));
}

#[test]
fn one_is_preferred_only_for_the_batch_and_the_alignment_that_it_was_listed_for() {
    let case = Case::layer("rows", F16, &[3, 90_000]);
    let problem = case.problem().unwrap();
    let mut candidates = trial(&case).candidates(true).into_iter();
    let candidate = candidates.find(|it| it.schedule.is_cooperative()).unwrap();
    let plan = trial(&case).preferring(Plan::new(&problem, &Gpu::H100).unwrap(), &candidate);
    let takes_it = |batch, address| {
        let (first, ..) = launches(&plan, &case.clone().with_batch(batch).call(&problem, |_| address)).unwrap()[0];
        plan.variants()[first].schedule == candidate.schedule
    };
    assert_eq!([(3, 16), (2, 16), (4, 16), (3, 2)].map(|(batch, at)| takes_it(batch, at)), [true, false, false, false]);
}

#[test]
fn the_planner_chooses_what_is_known_to_be_quick() {
    let first = |case: Case| trial(&case).planned().unwrap().schedule;
    let tokens = first(Case::layer("many short rows", BF16, &[65_536, 1024]));
    assert!(tokens.sharing == Sharing::Alone && tokens.stash == 0, "{tokens:?}");
    let row = first(Case::layer("one long row", BF16, &[1, 1 << 24]));
    assert!(row.meets_in_workspace(), "{row:?}");
    let image = first(Case::interleaved("a large image", BF16, &[1, 1 << 20, 128], 32));
    assert!(matches!(image.tiling, Tiling::Interleaved { columns: 8.., .. }), "{image:?} cuts cache lines");
}

/// With both weights in registers, few blocks are resident, and those of a large cluster then mostly wait.
#[test]
fn long_odd_rows_with_a_scale_and_a_bias_take_trips_of_two_vectors() {
    for len in [22_531, 45_061, 65_535, 90_121, 131_073] {
        let schedule = trial(&Case::layer("odd", F16, &[256, len]).affine()).planned().unwrap().schedule;
        assert!(schedule.vectors == 2 && schedule.stash > 0, "{len}: {schedule:?}");
    }
}

#[test]
fn a_thread_has_the_three_channels_of_a_planar_pixel_to_itself() {
    let case = Case::new("colours", BF16, &[38, 3, 65_536], Sets::Axes(vec![1]));
    let tiling = trial(&case).planned().unwrap().schedule.tiling;
    assert!(matches!(tiling, Tiling::Rows { team: 1, .. }), "{tiling:?}");
}

/// Peeled planes would leave a subtotal for each pixel, and one block would add them all up.
#[test]
fn the_gradients_of_few_channels_in_many_odd_planes_are_summed_apart() {
    for gpu in [Gpu::H100, Gpu::H100.rated(4814, 60, 1980)] {
        let case = Case { opened: true, ..Case::planar("planes", BF16, &[773, 3, 1089], 3).affine().backward() };
        assert!(!case.strategy(&gpu).unwrap().unwrap().totals.unwrap().apart.is_empty());
    }
}

/// How the threads of the planner's first pass that only sums lie over memory.
fn first_pass(case: Case) -> Tiling {
    trial(&case).planned().unwrap().totals.unwrap().apart[0].tiling
}

#[test]
fn a_pass_that_only_sums_reads_a_transposed_view_in_whole_sectors() {
    let view = Case::layer("view", BF16, &[8, 45_977, 128]).strides(Role::X, &[45_977 * 128, 1, 45_977]);
    assert!(matches!(first_pass(view.affine().backward()), Tiling::Interleaved { .. }));
}

#[test]
fn a_pass_that_only_sums_has_small_teams_for_short_planes_of_an_open_size() {
    let case = Case { opened: true, ..Case::planar("planes", BF16, &[1000, 640, 7, 7], 32) };
    let tiling = first_pass(case.affine().backward().without(Role::Dx));
    assert!(matches!(tiling, Tiling::Rows { team: ..=32, .. }), "{tiling:?}");
}

#[test]
fn going_backward_pixels_that_do_not_fill_whole_vectors_may_be_folded_or_not() {
    let candidates = trial(&Case::interleaved("odd channels", BF16, &[16, 4096, 35], 35).backward()).candidates(false);
    for wanted in [1, 8] {
        let has_it = |it: &Strategy| matches!(it.schedule.tiling, Tiling::Interleaved { fold, .. } if fold == wanted);
        assert!(candidates.iter().any(has_it), "{wanted}");
    }
}

#[test]
fn only_a_whole_and_large_gpu_is_sure_to_fit_portable_clusters() {
    let (part, small) = (Gpu::H100.limited(16, false), Gpu::new(90, 60, 227 << 10));
    assert_eq!([Gpu::H100, part, small].map(|gpu| gpu.fits_portable_clusters()), [true, false, false]);
}

#[test]
fn an_unknown_gpu_with_half_the_bandwidth_takes_twice_as_long_on_a_large_tensor() {
    let trial = trial(&Case::layer("rows", BF16, &[65_536, 1024]));
    let time = |gpu: Gpu| Machine::of(&gpu).time(&trial.loads(&trial.planned().unwrap()));
    let ratio = time(Gpu::H100.rated(3352 / 2, 50, 1980)) / time(Gpu::H100);
    assert!((1.9..2.0).contains(&ratio), "{ratio}");
}

#[test]
fn a_gpu_equals_its_model_if_its_ratings_do_or_are_unknown() {
    assert_eq!([Gpu::H100.rated(3352, 50, 1980), Gpu::H100.rated(0, 50, 0)], [Gpu::H100; 2]);
}
