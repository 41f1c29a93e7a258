//! The check fails when it should, which no device can be made to show.

use clap::Parser;

use super::*;
use crate::device::Device;
use crate::options::{Declared, Shape};
use crate::passes::Passes;
use crate::random;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    options: Options,
}

/// Right results for a random x of shape [3, 40].
fn solved(line: &str) -> (Options, Tensors) {
    let Line { declared, options } = Line::parse_from(["mvnorm"].into_iter().chain(line.split_whitespace()));
    let passes = Passes::new(&options, &declared.forms(&Shape(vec![3, 40]), &options).unwrap(), true).unwrap();
    let tensors = passes.run(&Device::Sim, |role, form| random::tensor(1, role, form)).unwrap();
    compare(&options, &tensors).unwrap().verdict().unwrap();
    (options, tensors)
}

fn change(tensors: &mut Tensors, role: Role, index: usize, to: impl Fn(f64) -> f64) {
    let tensor = tensors.get_mut(&role).unwrap();
    tensor.set(index, to(tensor.get(index)));
}

#[test]
fn a_slightly_wrong_element_of_any_output_fails() {
    for (line, role, error) in [
        ("", Role::Y, 3e-5),
        ("--dtype f16", Role::Y, 8e-3),
        ("--activation gelu", Role::Y, 2e-4),
        ("--residual", Role::Sum, 4e-6),
        ("--stats", Role::Mean, 2e-5),
        ("--stats", Role::Rstd, 1e-5),
        ("--out-dtype i8", Role::RowScale, 2e-5),
        ("--step moments", Role::Moments, 1e-2),
        ("--step merge", Role::Moments, 1e-2),
        ("--step apply", Role::Y, 3e-5),
        ("--step apply --stored", Role::Y, 3e-5),
        ("--backward", Role::Dx, 2e-4),
        ("--backward --dtype f16", Role::Dx, 2e-2),
        ("--backward --dtype bf16 --residual", Role::Dx, 0.2),
        ("--backward --activation relu", Role::Dx, 2e-4),
        ("--backward --scale", Role::Dscale, 4e-4),
        ("--backward --dtype bf16 --scale --scale-dtype f32", Role::Dscale, 4e-4),
        ("--backward --scale=3,1 --axes 0", Role::Dscale, 2e-3),
        ("--backward --bias", Role::Dbias, 4e-4),
        ("--backward --bias", Role::Dbias, f64::NAN),
        ("--backward", Role::Dx, f64::INFINITY),
        ("", Role::Y, f64::NAN),
        ("", Role::Y, f64::INFINITY),
    ] {
        let (options, mut tensors) = solved(line);
        change(&mut tensors, role, 2, |value| value + error);
        let message = compare(&options, &tensors).unwrap().verdict().expect_err(line).to_string();
        assert!(message.starts_with(&format!("element 2 of {} is", crate::tensor::name(role))), "{line}: {message}");
    }
}

#[test]
fn a_quantized_element_two_steps_off_fails() {
    for line in ["--out-dtype i8 --out-scale", "--out-dtype f8e4m3", "--out-dtype f8e5m2"] {
        let (options, mut tensors) = solved(line);
        tensors.get_mut(&Role::Y).unwrap().bytes_mut()[7] ^= 2;
        assert!(!compare(&options, &tensors).unwrap().passes(), "{line}");
    }
}

#[test]
fn a_set_that_overflows_may_be_all_nan_but_not_plausible() {
    let (options, mut tensors) = solved("");
    change(&mut tensors, Role::X, 0, |_| 1e30);
    assert!(!compare(&options, &tensors).unwrap().passes());
    (1..40).for_each(|index| change(&mut tensors, Role::Y, index, |_| f64::NAN));
    assert!(!compare(&options, &tensors).unwrap().passes());
    change(&mut tensors, Role::Y, 0, |_| f64::NAN);
    assert!(compare(&options, &tensors).unwrap().passes());
}

#[test]
fn a_set_within_range_may_not_be_nan() {
    let (options, mut tensors) = solved("");
    (0..40).for_each(|index| change(&mut tensors, Role::Y, index, |_| f64::NAN));
    assert!(!compare(&options, &tensors).unwrap().passes());
}

#[test]
fn a_gradient_that_is_slightly_off_everywhere_fails() {
    for (role, len) in [(Role::Dx, 120), (Role::Dscale, 40), (Role::Dbias, 40)] {
        let (options, mut tensors) = solved("--backward --scale --bias");
        (0..len).for_each(|index| change(&mut tensors, role, index, |value| value * (1.0 + 3e-5)));
        assert!(!compare(&options, &tensors).unwrap().passes(), "{role}");
    }
}

#[test]
fn either_slope_is_right_on_a_kink_and_no_other() {
    let (options, mut tensors) = solved("--backward --no-mean --scale=1 --bias=3,40 --activation relu");
    let [x, scale] = [Role::X, Role::Scale].map(|role| &tensors[&role]);
    let squares: f64 = (0..40).map(|index| x.get(index).powi(2)).sum();
    let u = x.get(0) / (squares / 40.0 + 1e-5).sqrt() * scale.get(0);
    change(&mut tensors, Role::Bias, 0, |_| -u);
    let passes = Passes::new(&options, &tensors.iter().map(|(&role, it)| (role, it.form.clone())).collect(), true);
    let mut tensors = passes.unwrap().run(&Device::Sim, |role, _| Ok(tensors.remove(&role).unwrap())).unwrap();
    let dy = tensors[&Role::Dy].get(0);
    for (dbias, is_right) in [(0.0, true), (dy, true), (dy * 2.5, false), (dy * -1.5, false)] {
        change(&mut tensors, Role::Dbias, 0, |_| dbias);
        assert_eq!(compare(&options, &tensors).unwrap().passes(), is_right, "{dbias}");
    }
}
