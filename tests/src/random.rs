//! Random shapes, strides, alignments, flags and bends, from a fixed seed.

use mvn_runtime::{ANY, Activation, DType, Role, Step};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use proptest::{bool::weighted, collection, option};

use crate::data::{At, Data};
use crate::gradient::GRADIENTS;
use crate::number::{FLOATS, QUANTIZED};
use crate::{Bend, Case, Sets, Tensor};

/// The most elements of a case that the simulator gets through quickly.
pub const SMALL: usize = 20_000;

/// Enough elements for the planner to choose clusters, stashes and splits.
pub const LARGE: usize = 1 << 22;

/// More elements than any memory holds, for cases that are only planned.
pub const VAST: usize = 1 << 36;

/// How many [`cases`] a GPU runs.
pub const GPU_CASES: u32 = 10_000;

/// The calls that [`cases`] makes of each operation. Compiling takes far longer than running, and they share kernels.
const CALLS: usize = 2;

/// The fixed seed, and `usual` cases unless `PROPTEST_CASES` names another number.
pub fn config(usual: u32) -> ProptestConfig {
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { ProptestConfig::default().cases } else { usual };
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// The first `count` of one endless list of cases, forward and backward, small and large.
pub fn cases(count: u32) -> Vec<Case> {
    let planned = |case: Case| Case { bend: Bend::None, block: None, ..case };
    let operation = prop_oneof![
        64 => forward_call(SMALL),
        32 => backward_call(SMALL),
        3 => forward_call(LARGE).prop_map(planned),
        1 => backward_call(LARGE).prop_map(planned),
    ];
    let calls = operation.prop_flat_map(|case| collection::vec(another_call(case), CALLS));
    let mut runner = TestRunner::new(config(count));
    let drawn = std::iter::repeat_with(|| calls.new_tree(&mut runner).expect("nothing is rejected").current());
    drawn.flatten().zip(0..count).map(|(case, number)| case.named(number)).collect()
}

/// A forward call of any step, with up to `most` elements.
pub fn forward_call(most: usize) -> BoxedStrategy<Case> {
    call(operation(most).boxed(), vec![]).boxed()
}

/// A backward call with up to `most` elements.
pub fn backward_call(most: usize) -> BoxedStrategy<Case> {
    call(backward(most).boxed(), vec![Bend::SmallGpu, Bend::InTurns, Bend::InTurns]).boxed()
}

/// How a tensor lies.
#[derive(Clone, Copy, Debug)]
struct Placement {
    dtype: DType,
    /// A bit for each axis that it is broadcast along, if its role allows that.
    broadcast: usize,
    /// The elements left out after each row.
    gap: usize,
    shift: usize,
}

fn shape(most: usize) -> impl Strategy<Value = Vec<usize>> {
    let short = prop_oneof![3 => 1..6usize, 2 => (1..12usize).prop_map(|n| 8 * n), 2 => 1..70usize, 1 => 1..3000usize];
    let shapes = if most <= SMALL {
        prop_oneof![9 => collection::vec(short.clone(), 1..=5), 1 => collection::vec(short, 6..=8)].boxed()
    } else if most > LARGE {
        let size = prop_oneof![short, (1..16usize, 0..18, 0..2usize).prop_map(|(n, power, odd)| (n << power) + odd)];
        collection::vec(size, 1..=5).boxed()
    } else {
        let long = (1..200usize, 9..14, weighted(0.3)).prop_map(|(n, power, odd)| (n << power) + usize::from(odd));
        let shape = (collection::vec(short, 1..=2), long, 1..=2usize);
        shape
            .prop_map(|(short, long, at)| {
                [&short[..at.min(short.len())], &[long], &short[at.min(short.len())..]].concat()
            })
            .boxed()
    };
    shapes.prop_map(move |mut shape| {
        while shape.iter().map(|&size| size as f64).product::<f64>() > most as f64 {
            let largest = shape.iter_mut().max().unwrap();
            *largest = largest.div_ceil(4);
        }
        shape
    })
}

fn sets(shape: &[usize], grouped: bool, pick: usize) -> Sets {
    let rank = shape.len();
    if !grouped || rank == 1 {
        let mask = 1 + pick % ((1 << rank) - 1);
        return Sets::Axes(
            (0..rank as isize).rev().filter(|axis| mask >> (rank as isize - 1 - axis) & 1 == 1).collect(),
        );
    }
    let channel_axis = rank - 1 - pick % (rank - 1);
    let divisors: Vec<_> =
        (1..=shape[channel_axis]).filter(|&count| shape[channel_axis].is_multiple_of(count)).collect();
    Sets::Groups { count: divisors[pick / rank % divisors.len()], channel_axis }
}

fn placement() -> impl Strategy<Value = Placement> {
    let mostly_zero = |most| prop_oneof![3 => Just(0), 1 => 0..most];
    (select(&FLOATS[..]), 0..256usize, mostly_zero(17usize), mostly_zero(8usize))
        .prop_map(|(dtype, broadcast, gap, shift)| Placement { dtype, broadcast, gap, shift })
}

fn place(case: Case, role: Role, Placement { dtype, broadcast, gap, shift }: Placement) -> Case {
    let broadcasts = |axis: usize| {
        matches!(role, Role::Scale | Role::Bias | Role::Residual | Role::Dy | Role::Dsum) && broadcast >> axis & 1 == 1
    };
    let shape: Vec<_> = (0..).zip(case.shape()).map(|(axis, &size)| if broadcasts(axis) { 1 } else { size }).collect();
    let case = case.tensor(role, dtype, &shape).shift(role, shift);
    if gap > 0 { case.padded(role, gap) } else { case }
}

prop_compose! {
    fn tensors(most: usize)(
        shape in shape(most), grouped in any::<bool>(), pick in 0..1000usize,
        [x, y] in [placement(), placement()],
        optional in [(); 4].map(|()| option::of(placement())),
        in_place in [weighted(0.2), weighted(0.3)], statistics in any::<bool>(),
        order in option::weighted(0.15, (0..8usize, 1..3usize, any::<[bool; 6]>())),
    ) -> Case {
        let mut case = Case::new("random", x.dtype, &shape, sets(&shape, grouped, pick));
        case = place(place(case, Role::X, x), Role::Y, y);
        for (role, placement) in [Role::Scale, Role::Bias, Role::Residual, Role::Sum].into_iter().zip(optional) {
            if let Some(placement) = placement.filter(|_| role != Role::Sum || case.has(Role::Residual)) {
                case = place(case, role, placement);
            }
        }
        if let Some((turn, spacing, chosen)) = order {
            let roles = [Role::X, Role::Y, Role::Scale, Role::Bias, Role::Residual, Role::Sum].into_iter().zip(chosen);
            let rearranged = |case: Case, (role, _)| case.edit(role, |tensor| tensor.rearrange(turn, spacing));
            case = roles.filter(|&(_, chosen)| chosen).fold(case, rearranged);
        }
        for (input, wanted) in [Role::X, Role::Residual].into_iter().zip(in_place) {
            if wanted && case.tensors.get(&input).is_some_and(|tensor| tensor.shape == shape) {
                case = case.overwriting(input);
            }
        }
        if statistics { case.statistics() } else { case }
    }
}

prop_compose! {
    fn operation(most: usize)(
        case in tensors(most),
        [no_mean, no_variance, epsilon_outside, round_before_scale, batch_invariant] in [weighted(0.2); 5],
        [offset, far, nan_to_zero] in [weighted(0.2); 3],
        activation in option::weighted(0.3, select(Activation::ALL)),
        quantized in option::weighted(0.15, select(&QUANTIZED[..])),
        step in prop_oneof![
            30 => Just(Step::Normalize),
            9 => select(&[Step::Moments, Step::Apply, Step::ApplyStored][..]),
            1 => (1..9usize).prop_map(Step::Merge),
        ],
    ) -> Case {
        let scale_offset = if offset && case.has(Role::Scale) { 1.0 } else { 0.0 };
        let (mean, variance) = (!no_mean, !no_variance);
        let mut case = Case { step, mean, variance, epsilon_outside, batch_invariant, ..case };
        case = Case { round_before_scale, scale_offset, activation, nan_to_zero, ..case };
        case.in_place.retain(|_| !matches!(step, Step::Moments | Step::Merge(_)));
        if let Some(dtype) = quantized.filter(|_| !case.in_place.contains(&Role::X)) {
            // The scale is computed where the sets allow that.
            case = case.edit(Role::Y, |y| y.dtype = dtype);
            if case.problem().is_err() {
                case = case.tensor(Role::OutScale, DType::F32, &[]);
            }
        }
        if far { case.x(Data::normal(1000.0, 3.0)) } else { case }
    }
}

prop_compose! {
    fn backward(most: usize)(
        case in operation(most), dy in placement(), broadcasts in weighted(0.2), dx in placement(),
        dsum in option::weighted(0.3, placement()), alike in weighted(0.6), unwanted in [weighted(0.2); 3],
    ) -> Case {
        let mut case = case.without(Role::OutScale).full(Role::Y, dy.dtype);
        if let Some(scale) = case.tensors.get(&Role::Scale).cloned().filter(|_| alike) {
            case = case.edit(Role::Bias, |bias| *bias = Tensor { dtype: bias.dtype, ..scale });
        }
        let dy = Placement { broadcast: if broadcasts { dy.broadcast } else { 0 }, ..dy };
        case = place(place(case.backward(), Role::Dy, dy), Role::Dx, dx);
        for (role, unwanted) in GRADIENTS.into_iter().zip(unwanted) {
            if unwanted && GRADIENTS.iter().any(|&other| other != role && case.has(other)) {
                case = case.without(role);
            }
        }
        dsum.filter(|_| case.has(Role::Dx)).into_iter().fold(case, |case, dsum| place(case, Role::Dsum, dsum))
    }
}

prop_compose! {
    fn call(operation: BoxedStrategy<Case>, more_bends: Vec<Bend>)(
        case in operation,
        bend in select([more_bends, vec![
            Bend::None, Bend::AsForBatch(1 << 20), Bend::Cluster(4), Bend::Split, Bend::Cooperative,
            Bend::Looping { cluster: 1, stash: 0 }, Bend::Looping { cluster: 2, stash: 1 },
        ]].concat()),
        warps in option::weighted(0.3, 1..=32u32),
        open in option::weighted(0.3, 0..5usize),
        opened in weighted(0.4),
    ) -> Case {
        let is_planned = matches!(bend, Bend::None | Bend::AsForBatch(_) | Bend::SmallGpu | Bend::InTurns);
        let case = Case { bend, opened, block: warps.filter(|_| is_planned).map(|warps| 32 * warps), ..case };
        let open = open.map(|axis| case.clone().declaring(axis % case.shape().len(), ANY));
        open.filter(|open| open.problem().is_ok()).unwrap_or(case)
    }
}

prop_compose! {
    /// The same operation with other data, ε and α, and often with a smaller batch or other alignments.
    fn another_call(case: Case)(
        seed in 0..1usize << 30, spoiled in weighted(0.1), epsilon in select(&[1e-5, 1e-6, 1e-3, 1.0][..]),
        alpha in 0.01..2f32, batch in option::weighted(0.3, 2..=case.shape()[0].max(2)),
        shifts in option::weighted(0.15, collection::vec(0..16usize, Role::ALL.len())),
        case in Just(case),
    ) -> Case {
        let takes_alpha = case.problem().is_ok_and(|problem| problem.spec.default_alpha().is_some());
        let mut case = Case { epsilon, alpha: takes_alpha.then_some(alpha), ..case };
        let [x, dy] = [Role::X, Role::Dy].map(|role| case.contents(role)).map(|data| {
            Data::new(move |at| data.at(At { set: at.set + seed, ..at }))
        });
        let is_nan = move |at: At| at.set == seed % 3 && at.member == seed % at.len;
        let spoiled = spoiled && case.step != Step::Backward;
        case = case.x(if spoiled { x.except(is_nan, f64::NAN) } else { x }).holding(Role::Dy, dy);
        let declared = case.shape()[0];
        if let Some(batch) = batch.filter(|&batch| batch < declared && !case.reduces(0)) {
            case = case.declaring(0, declared).with_batch(batch);
        }
        if let Some(shifts) = shifts {
            for &role in Role::ALL {
                let shift = shifts[case.holder(role) as usize];
                case = case.shift(role, shift);
            }
        }
        case
    }
}
