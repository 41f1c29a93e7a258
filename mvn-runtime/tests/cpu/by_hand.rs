//! Results that are known without running anything.

use mvn_runtime::float8::{F8E4M3, F8E5M2};
use mvn_runtime::half::bf16;
use mvn_runtime::{Activation, Args, Cpu, DType, Element, Layout, Norm, Step};

const F32: DType = DType::F32;

/// One set, with ε = 0.
fn normalize(norm: Norm, x: &[f32]) -> Vec<f32> {
    let mut y = vec![7.0; x.len()];
    norm.prepare(&Cpu, &Layout::new(F32, &[x.len()])).unwrap().run(Args::new().x(x).y(&mut y).epsilon(0.0)).unwrap();
    y
}

fn identity() -> Norm {
    Norm::layer().mean(false).variance(false)
}

#[test]
fn an_outlier_is_placed_exactly_wherever_it_sits_and_whatever_the_mean() {
    const LEN: usize = 100_001;
    let root = ((LEN - 1) as f64).sqrt();
    for (usual, outlier) in [(1_500_000.1f32, 1_500_000.1f32.next_up()), (-1.0, 1e15), (0.0, 1e-12)] {
        for position in [0, 1, 4095, 4096, LEN - 1] {
            let mut x = vec![usual; LEN];
            x[position] = outlier;
            for (element, y) in normalize(Norm::layer(), &x).into_iter().enumerate() {
                let exact = if element == position { root } else { -1.0 / root };
                assert!(
                    (f64::from(y) - exact).abs() < 3e-7 * exact.abs(),
                    "y[{element}] = {y} for {outlier} at {position}"
                );
            }
        }
    }
}

#[test]
fn a_set_that_overflows_is_right_or_all_nan() {
    assert_eq!(normalize(Norm::layer(), &[1e19, -1e19, 1e19, -1e19, 1e19, -1e19]), [1.0, -1.0, 1.0, -1.0, 1.0, -1.0]);
    assert_eq!(normalize(Norm::layer().variance(false), &[1e30, -1e30]), [1e30, -1e30]);
    for norm in [Norm::layer(), Norm::rms(), Norm::layer().variance(false)] {
        for x in [[f32::MAX, -f32::MAX, -f32::MAX], [1.0, f32::INFINITY, 2.0], [1.0, 2.0, f32::NAN]] {
            assert!(normalize(norm.clone(), &x).iter().all(|y| y.is_nan()), "{x:?} in {norm:?}");
        }
    }
}

#[test]
fn nan_to_zero_comes_after_the_activation_and_keeps_infinities() {
    assert_eq!(normalize(Norm::layer().activation(Activation::Sigmoid).nan_to_zero(true), &[4.0, 4.0]), [0.0, 0.0]);
    assert_eq!(normalize(identity().nan_to_zero(true), &[f32::NAN, f32::INFINITY]), [0.0, f32::INFINITY]);
    for &activation in Activation::ALL {
        assert!(normalize(identity().activation(activation), &[f32::NAN])[0].is_nan(), "{activation}");
    }
}

#[test]
fn the_exponential_is_right_over_the_whole_range() {
    let x: Vec<_> = (-12000..12000).map(|step| step as f32 / 100.0).chain([f32::MIN, -1e9, 1e9, f32::MAX]).collect();
    for (&x, y) in x.iter().zip(normalize(identity().activation(Activation::Silu), &x)) {
        let exact = f64::from(x) / (1.0 + f64::from(-x).exp());
        assert!((f64::from(y) - exact).abs() <= 5e-7 * exact.abs() + 1e-35, "silu({x}) = {y}");
    }
}

#[test]
fn bf16_is_rounded_as_half_rounds_it() {
    let around = |high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| f32::from_bits(high << 16 | low));
    let x: Vec<_> = (0..1 << 16).flat_map(around).collect();
    let (layout, mut y) = (Layout::new(F32, &[x.len()]).y(DType::BF16), vec![bf16::ONE; x.len()]);
    identity().prepare(&Cpu, &layout).unwrap().run(Args::new().x(&x).y(&mut y)).unwrap();
    for (x, y) in x.into_iter().zip(y) {
        assert!(y == bf16::from_f32(x) || (x.is_nan() && y.is_nan()), "{x} became {y}");
    }
}

#[test]
fn the_sum_and_z_are_rounded_to_their_types() {
    let layout = Layout::new(DType::BF16, &[2]).residual(DType::BF16, &[2]).y(F32);
    let (x, residual, mut y) = ([256.0, 256.0].map(bf16::from_f32), [1.0, 3.0].map(bf16::from_f32), [0.0f32; 2]);
    identity().prepare(&Cpu, &layout).unwrap().run(Args::new().x(&x).residual(&residual).y(&mut y)).unwrap();
    assert_eq!(y, [256.0, 260.0]);

    let layout = Layout::new(DType::BF16, &[2]).scale(F32, &[1]).y(F32);
    let norm = Norm::rms().round_before_scale(true).prepare(&Cpu, &layout).unwrap();
    norm.run(Args::new().x(&[1.0, 7.0].map(bf16::from_f32)).scale(&[1024.0f32]).y(&mut y).epsilon(0.0)).unwrap();
    assert_eq!(y, [205.0, 1432.0]);
}

fn quantize<T: Element>(x: &[f32]) -> Vec<T> {
    let (layout, mut y) = (Layout::new(F32, &[x.len()]).y(T::DTYPE).out_scale(), vec![T::zeroed(); x.len()]);
    identity().prepare(&Cpu, &layout).unwrap().run(Args::new().x(x).out_scale(&[2.0f32]).y(&mut y)).unwrap();
    y
}

#[test]
fn quantizing_rounds_to_even_and_saturates() {
    let x = [1.0, 3.0, -5.0, 34.0, 38.0, 1e9, f32::NEG_INFINITY, f32::NAN];
    assert_eq!(quantize::<i8>(&x), [0, 2, -2, 17, 19, 127, -127, 0]);
    let e4m3: Vec<_> = quantize::<F8E4M3>(&x).iter().map(F8E4M3::to_f32).collect();
    let e5m2: Vec<_> = quantize::<F8E5M2>(&x).iter().map(F8E5M2::to_f32).collect();
    assert_eq!(e4m3[..7], [0.5, 1.5, -2.5, 16.0, 20.0, 448.0, -448.0]);
    assert_eq!(e5m2[..7], [0.5, 1.5, -2.5, 16.0, 20.0, 57344.0, -57344.0]);
    assert!(e4m3[7].is_nan() && e5m2[7].is_nan());
}

#[test]
fn the_computed_scale_of_an_empty_set_is_one() {
    let norm = Norm::layer().prepare(&Cpu, &Layout::new(F32, &[3, 0]).y(DType::I8)).unwrap();
    let mut scales = [9.0f32; 4];
    norm.run(Args::new().x(&[0.0f32; 0]).y(&mut [0i8; 0]).row_scale(&mut scales)).unwrap();
    assert_eq!(scales, [1.0, 1.0, 1.0, 9.0]);
}

#[test]
fn a_computed_scale_is_one_for_zeros_and_nan_for_nan() {
    let norm = identity().prepare(&Cpu, &Layout::new(F32, &[3, 2]).y(DType::I8)).unwrap();
    let (mut y, mut scales) = ([9i8; 6], [9.0f32; 3]);
    norm.run(Args::new().x(&[-254.0, 6.0, 0.0, 0.0, f32::NAN, 5.0]).y(&mut y).row_scale(&mut scales)).unwrap();
    assert_eq!((y, &scales[..2]), ([-127, 3, 0, 0, 0, 0], &[2.0, 1.0][..]));
    assert!(scales[2].is_nan());
}

#[test]
fn a_shard_with_no_elements_is_the_identity() {
    let norm = Norm::layer().step(Step::Merge(3)).prepare(&Cpu, &Layout::new(F32, &[2, 4])).unwrap();
    let nothing = [0.0, f64::NAN, f64::INFINITY];
    let shards = [nothing, nothing, [2.0, 1.0, 2.0], nothing, [2.0, 5.0, 8.0], nothing];
    let mut merged = [9.0; 6];
    norm.run(Args::new().shards(shards.as_flattened()).moments(&mut merged)).unwrap();
    assert_eq!(merged, [4.0, 3.0, 26.0, 0.0, 0.0, 0.0]);
}
