//! Sizes, strides and GPUs at the ends of their ranges. Tests check for overflow, so arithmetic that wraps panics here.

use mvn_codegen::{Call, Gpu, MAX_SPAN, PerOperand, Plan};
use mvn_runtime::DType::{F16, F32};
use mvn_runtime::{ANY, Layout, Norm, Role, Step};
use mvn_tests::{launches, random};
use proptest::bool::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::{collection, option};

/// Next to a power of two, and mostly small enough that a few of them make a tensor.
fn size() -> impl Strategy<Value = usize> {
    let power = prop_oneof![6 => 0..8u32, 6 => 0..24u32, 2 => 24..44u32, 1 => 44..64u32];
    (power, 0..3usize).prop_map(|(power, more)| (1 << power) + more - 1)
}

fn gpu() -> impl Strategy<Value = Gpu> {
    let any = (select(&[75, 90, 120, u32::MAX][..]), select(&[0, 1, u32::MAX][..]), select(&[0, u32::MAX][..]));
    prop_oneof![3 => Just(Gpu::H100), 1 => any.prop_map(|(sm, multiprocessors, shared)| Gpu::new(sm, multiprocessors, shared))]
}

prop_compose! {
    fn operation()(
        pick in 0..6usize, batch_invariant in any::<bool>(), block in option::weighted(0.2, select(&[32, 1024][..])),
        step in select(&[Step::Normalize, Step::Backward, Step::Backward, Step::Moments, Step::Apply, Step::Merge(3)][..]),
    ) -> Norm {
        let sets = [Norm::layer(), Norm::axes(&[1]), Norm::axes(&[0, -1]), Norm::group(1), Norm::instance(), Norm::instance().channel_axis(-1)];
        sets[pick].clone().step(step).batch_invariant(batch_invariant).block(block)
    }
}

proptest! {
    #![proptest_config(random::config(2000))]

    #[test]
    fn sizes_are_refused_or_planned_exactly(
        norm in operation(), gpu in gpu(), shape in collection::vec(size(), 2..=3), open in 0..8usize,
        strides in option::weighted(0.3, [size(), size(), size()]), broadcast in 0..8usize, opens in any::<bool>(),
        spreads_outputs in weighted(0.2), address in select(&[0, 4][..]),
    ) {
        let declared: Vec<_> = (0..shape.len()).map(|axis| if axis == open { ANY } else { shape[axis] }).collect();
        let weights: Vec<_> = (0..shape.len()).map(|axis| if broadcast >> axis & 1 == 1 { 1 } else { declared[axis] }).collect();
        let layout = Layout::new(F16, &declared).scale(F32, &weights).dx(F16).dscale(F32);
        let layout = strides.iter().fold(layout, |layout, strides| layout.strides(Role::X, &strides[..shape.len()]));
        let every_other: Vec<_> = (1..=shape.len()).map(|inner| shape[inner..].iter().fold(2, |a, &b| b.saturating_mul(a))).collect();
        let spread = [Role::Y, Role::Dx].into_iter().filter(|_| spreads_outputs);
        let layout = spread.fold(layout, |layout, role| layout.strides(role, &every_other));
        let Ok(problem) = norm.problem(&layout) else { return Ok(()) };
        let len = if problem.open_len { shape[open] } else { 1 };
        let sizes = problem.sizes(if problem.batch.is_some() { shape[0] } else { 1 }, len);
        let plan = match problem.opened().filter(|_| opens) {
            Some((open, values)) => Plan::new(&open, &gpu).unwrap().given(&values),
            None => Plan::new(&problem, &gpu).unwrap(),
        };
        let Ok(spans) = problem.spans(sizes) else { return Ok(()) };
        if problem.spec.has(Role::X) {
            prop_assert_eq!(u128::from(spans[Role::X]), span(&shape, strides));
            prop_assert!(spans[Role::X] <= MAX_SPAN);
        }
        prop_assert!(plan.workspace_bytes(sizes) < 1 << 48);
        let call = Call { addresses: PerOperand::from_fn(|_| address), sizes, epsilon: 0.0, alpha: 0.0 };
        let Ok(launches) = launches(&plan, &call) else { return Ok(()) };
        prop_assert!(!launches.is_empty() || shape.contains(&0), "no route takes the call");
        for (variant, [blocks, pieces], _) in launches {
            prop_assert!((1..1 << 31).contains(&blocks) && (1..1 << 16).contains(&pieces), "{blocks} by {pieces}");
            plan.variants()[variant].generate();
        }
    }
}

fn span(shape: &[usize], strides: Option<[usize; 3]>) -> u128 {
    let sizes = shape.iter().map(|&size| size as u128);
    match strides {
        _ if shape.contains(&0) => 0,
        Some(strides) => 1 + sizes.zip(strides).map(|(size, stride)| (size - 1) * stride as u128).sum::<u128>(),
        None => sizes.product(),
    }
}
