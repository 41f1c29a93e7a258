//! What the macro declares and embeds.

#![forbid(unsafe_code)]

use mvn_runtime::half::bf16;
use mvn_runtime::{ANY, Activation, DType, Error, Gpu, Layout, Norm, Role, Simulator, mvn_kernel};

use crate::families::{Attention, AttentionArgs};
use crate::harness::{EPSILON, assert_same_text, blank, data};

mvn_kernel! {
    #[derive(Debug)]
    pub(crate) struct Hopper { norm: layer, dtype: f32, len: 2, arch: sm_90 }

    #[cfg(any())]
    struct Hopper { norm: rms, dtype: f16, len: 8, arch: sm_75 }

    struct Same { norm: layer, dtype: f32, len: 2, block: 32, arch: [sm_89, sm_80, sm_86] }
    struct Fp8 { norm: rms, dtype: f16, len: 8, out_dtype: f8e4m3 }
    struct Portable { norm: group, groups: 32, dtype: f16, shape: [2, 320, 64, 64], portable: true }
}

fn targets(embedded: &[(u32, &str)]) -> Vec<u32> {
    for (sm, text) in embedded {
        assert!(text.contains(&format!("\n.target sm_{sm}\n")));
    }
    embedded.iter().map(|&(sm, _)| sm).collect()
}

#[test]
fn the_text_is_what_the_run_time_api_prints() {
    let layout = Layout::new(DType::BF16, &[ANY, 4096]).scale(DType::BF16, &[4096]);
    assert_same_text(Attention::PTX, &Norm::rms().block(256), &layout);
}

#[test]
fn a_portable_kernel_embeds_the_portable_plan() {
    let (norm, layout) = (Norm::group(32), Layout::new(DType::F16, &[2, 320, 64, 64]));
    assert_eq!(Portable::norm(), norm.clone().portable(true));
    assert_same_text(Portable::PTX, &Portable::norm(), &layout);
    assert!(Portable::PTX.last().unwrap().1 != norm.ptx(&Gpu::H100, &layout).unwrap());
}

#[test]
fn each_target_whose_code_differs_is_embedded() {
    assert_eq!(targets(Attention::PTX), [75, 80, 90]);
    assert_eq!(targets(Fp8::PTX), [89, 90]);
    assert_eq!(targets(Hopper::PTX), [90]);
    assert_eq!(targets(Same::PTX), [80]);
}

#[test]
fn a_gpu_takes_an_older_target_but_no_newer_one() {
    let mut y = [0.0; 2];
    let mut on = |sm| {
        let simulator = Simulator::new(Gpu::typical(sm).unwrap());
        Hopper::simulate(&simulator, HopperArgs { x: &[2.0, 6.0], y: &mut y, epsilon: 0.0 }).map(drop)
    };
    assert_eq!(on(89), Err(Error::NoTarget { sm: 89 }));
    assert_eq!(on(120), Ok(()));
    assert_eq!(y, [-1.0, 1.0]);
}

#[test]
fn lengths_are_checked_at_run_time() {
    let (x, mut y) = (data::<bf16>(4096), blank::<bf16>(4096));
    let outcome = Attention::run_on_cpu(AttentionArgs { x: &x, scale: &x[..100], y: &mut y, epsilon: EPSILON });
    assert_eq!(outcome, Err(Error::TooShort { role: Role::Scale, given: 100, needed: 4096 }));
}

#[test]
fn a_loaded_kernel_can_be_shared_between_threads() {
    const fn shareable<T: Clone + std::fmt::Debug + Send + Sync>() {}
    shareable::<Attention>();
    shareable::<Hopper>();
}

#[test]
fn another_macro_can_supply_the_values() {
    macro_rules! declare {
        ($visibility:vis $name:ident, $dtype:ty, $len:expr, $axis:literal, $activation:ident) => {
            mvn_kernel! {
                $visibility struct $name {
                    axes: $axis, dtype: $dtype, shape: [_, $len], scale: $dtype[$len], activation: $activation,
                }
            }
        };
    }
    declare!(pub Declared, f32, 16, -1, silu);
    assert_eq!(Declared::norm(), Norm::layer().activation(Activation::Silu));
    assert_eq!(Declared::layout(), Layout::new(DType::F32, &[ANY, 16]).scale(DType::F32, &[16]));
}

#[test]
fn the_names_in_scope_do_not_matter() {
    #[allow(dead_code)]
    mod shadowed {
        struct Result;
        struct Option;
        struct Some;
        struct None;
        struct Args;

        mvn_runtime::mvn_kernel! {
            pub struct X { norm: layer, dtype: f32, len: 2, arch: sm_90 }
        }
    }
    let mut y = [0.0; 2];
    shadowed::X::run_on_cpu(shadowed::XArgs { x: &[2.0, 6.0], y: &mut y, epsilon: 0.0 }).unwrap();
    assert_eq!(y, [-1.0, 1.0]);
}
