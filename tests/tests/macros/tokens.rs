//! A formula's tokens: names that might collide, and parts that another macro passes.

#![deny(warnings)]

use mvn_runtime::mvn_kernel;

#[test]
fn names_may_be_those_of_keys_fields_types_and_keywords() {
    mvn_kernel! {
        struct Odd {
            formula: { r#type = rms(x, epsilon) * X + len + self_ + odd_args + _1 + größe + args; shape = amax(r#in) },
            dtype: f32, len: 2, arch: sm_90, in_place: { x: r#type }, in_strides: [4, 2],
            inputs: { epsilon: scalar, len: scalar, r#in: f32, größe: [1], args: scalar },
        }
    }
    let (mut x, mut shape, ones) = ([2.0, -2.0], [0.0], &[1.0; 2]);
    Odd::run_on_cpu(OddArgs {
        x: &mut x,
        epsilon: 12.0,
        X: &[2.0, 4.0],
        len: 100.0,
        self_: ones,
        odd_args: ones,
        _1: ones,
        größe: &[10.0],
        args: 1000.0,
        r#in: &[1.0, 9.0, -3.0],
        shape: &mut shape,
    })
    .unwrap();
    assert_eq!((x, shape), ([1114.0, 1111.0], [3.0]));
}

#[test]
fn marks_join_as_they_do_in_rust() {
    mvn_kernel! {
        struct Tight { formula: { y=-norm(x)/-2.*if x<=-1_0f32 {1e-1} else {-x} }, dtype: f32, len: 2, arch: sm_90 }
    }
    let mut y = [0.0; 2];
    Tight::run_on_cpu(TightArgs { x: &[-10.0, 4.0], y: &mut y, epsilon: 0.0 }).unwrap();
    assert_eq!(y, [-0.05, -2.0]);
}

#[test]
fn each_part_from_another_macro_binds_as_one() {
    macro_rules! declare {
        ($first:stmt, $output:ident, $function:path, $factor:expr, $test:expr, $number:literal, $type:ty, $input:ident: $shape:tt) => {
            mvn_kernel! {
                struct Parts {
                    formula: { $first; $output = ($function(n) * $factor + if $test { $number } else { 0 }) as $type },
                    dtype: $type, len: 2, inputs: { $input: $shape }, arch: sm_90,
                }
            }
        };
    }
    declare!(let n = norm(x), y, relu, 1 + w, x > 2, -3, f32, w: [2]);
    let mut y = [0.0; 2];
    Parts::run_on_cpu(PartsArgs { x: &[1.0, 3.0], w: &[5.0, 7.0], y: &mut y, epsilon: 0.0 }).unwrap();
    assert_eq!(y, [0.0, 5.0]);
}

#[test]
fn another_macro_can_pass_the_whole_formula() {
    macro_rules! declare {
        ($name:ident, block $formula:block) => {
            mvn_kernel!(struct $name { formula: $formula, dtype: f32, len: 2, arch: sm_90 });
        };
        ($name:ident, expression $statement:expr) => {
            declare!($name, block { $statement });
        };
        ($name:ident, $($token:tt)+) => {
            declare!($name, block { $($token)+ });
        };
    }
    declare!(FromBlock, block { y = rms(x) * (1 + w) });
    declare!(FromExpression, expression y = rms(x) * (1 + w));
    declare!(FromTokens, y = rms(x) * (1 + w));
    for formula in [FromBlock::formula(), FromExpression::formula(), FromTokens::formula()] {
        assert_eq!(formula.to_string(), "y = rms(x) * (1 + w)");
    }
}
