//! Holds each function to its stated error over the whole range of f32, on any device.

use mvn_runtime::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I8};

use super::accuracy::{COARSE_GATE, ELU, HUGE_DIVISOR, SHARED_DIVISOR_ULPS};
use super::device::Device;
use super::tree::Function;
use super::written::{Given, run};
use crate::data::noise;
use crate::number::{round, ulp};
use crate::oracle::Exact;

/// The elements in a set.
const ROW: usize = 256;

/// Values that a body treats apart, or at which it changes its method or leaves the range of f32.
const EDGES: [f32; 21] = [
    0.0,
    f32::MIN_POSITIVE,
    1.0 / (1u128 << 64) as f32,
    0.125,
    0.5,
    1.0,
    2.0,
    87.33654,
    88.37626,
    88.72284,
    103.97208,
    127.5,
    128.0,
    448.0,
    57344.0,
    65520.0,
    (1u128 << 64) as f32,
    (1u128 << 126) as f32,
    (1u128 << 127) as f32,
    f32::MAX,
    f32::INFINITY,
];

/// The edges and their neighbours, with both signs. NaN is a neighbour of infinity.
fn special_values() -> Vec<f32> {
    let near = |edge: f32| (-2..=2).map(move |step| f32::from_bits(edge.to_bits().saturating_add_signed(step)));
    EDGES.into_iter().flat_map(near).flat_map(|value| [value, -value]).collect()
}

/// The special values, and then in turn: any bits, a usual value, and one across the range of `exp`.
fn values(count: usize) -> Vec<f32> {
    let drawn = (0..count).map(|at| match at % 3 {
        0 => f32::from_bits((at as u32).wrapping_mul(0x9e37_79b9)),
        1 => 1.5 * noise([at]) as f32,
        _ => 40.0 * noise([at]) as f32,
    });
    special_values().into_iter().chain(drawn).take(count).collect()
}

/// The value of `expression`, whose x is `x`.
fn evaluate(device: &dyn Device, expression: &str, x: &[f32], more: &[(&str, Given)]) -> Vec<f64> {
    let shape = [x.len() / ROW, ROW];
    let inputs = [&[("x", Given::Tensor(&shape, x))], more].concat();
    let outputs = run(device, &format!("y = {expression}; reduced = amax(x)"), &inputs);
    outputs.unwrap_or_else(|error| panic!("{expression}: {error}")).remove("y").expect("it is an output")
}

/// `wanted` gives each position's arguments, its exact value, and the error that is allowed.
fn hold(expression: &str, dtype: DType, results: &[f64], wanted: impl Fn(usize) -> ([f32; 2], f64, f64)) {
    let mut most_used = 0.0f64;
    for (at, &got) in results.iter().enumerate() {
        let (arguments, exact, error) = wanted(at);
        let is_right = Exact::within(exact, error - ulp(dtype, exact)).admits(dtype, got);
        assert!(is_right, "{expression} of {arguments:?} is {got:e}, not {exact:e} ± {error:.1e}");
        if got.is_finite() {
            most_used = most_used.max((got - exact).abs() / error);
        }
    }
    println!("{expression} used {:.0}% of its bound", 100.0 * most_used);
}

/// Tries `count` values, a multiple of 256, on each function, operator and cast.
pub fn functions_keep_their_bounds(device: &dyn Device, count: usize) {
    let x = values(count);
    for function in Function::ALL {
        let call = format!("{}(x)", function.name());
        let wanted = |at: usize| {
            let exact = function.exact(x[at].into());
            ([x[at], 0.0], exact, function.error(x[at].into(), exact))
        };
        hold(&call, F32, &evaluate(device, &call, &x, &[]), wanted);
        if matches!(function, Function::Silu | Function::GeluTanh) {
            let call = format!("{call} as f16");
            hold(&call, F16, &evaluate(device, &call, &x, &[]), |at| {
                let (arguments, exact, error) = wanted(at);
                let error = error + COARSE_GATE * f64::from(x[at].abs());
                (arguments, exact, error + ulp(F16, exact.abs() + error) / 2.0)
            });
        }
    }
    let has_fp8 = device.gpu().is_none_or(|gpu| gpu.sm >= 89);
    for dtype in [F16, BF16, I8, F8E4M3, F8E5M2].into_iter().take(if has_fp8 { 5 } else { 3 }) {
        // The second is read back, and not only stored.
        for cast in [format!("x as {dtype}"), format!("(x as {dtype}) as f32")] {
            hold(&cast, F32, &evaluate(device, &cast, &x, &[]), |at| ([x[at], 0.0], round(dtype, x[at].into()), 0.0));
        }
    }
    operators_keep_their_bounds(device, &x);
}

/// Each row has the special values, and one second operand. The first rows have the special ones of those.
fn operators_keep_their_bounds(device: &dyn Device, drawn: &[f32]) {
    let special = special_values();
    let rows = (drawn.len() / ROW).max(special.len());
    let of_row = |row: usize| special.get(row).copied().unwrap_or(drawn[drawn.len() - row.max(1)]);
    let x: Vec<_> = (0..rows * ROW).map(|at| *special.get(at % ROW).unwrap_or(&drawn[at % drawn.len()])).collect();
    let per_row: Vec<_> = (0..rows).map(of_row).collect();
    let per_element: Vec<_> = (0..x.len()).map(|at| per_row[at / ROW]).collect();
    let shapes = [[rows, 1], [rows, ROW]];
    let (shared, own) = (Given::Tensor(&shapes[0], &per_row), Given::Tensor(&shapes[1], &per_element));

    let in_ulps = |ulps: f64, exact: f64| (exact, ulps * ulp(F32, exact));
    let by_shared =
        |a: f64, b: f64| in_ulps(if b.abs() > HUGE_DIVISOR.0 { HUGE_DIVISOR.1 } else { SHARED_DIVISOR_ULPS }, a / b);
    let unless_nan = |a: f64, b: f64, value: f64| in_ulps(0.0, if a.is_nan() || b.is_nan() { f64::NAN } else { value });
    let elu = |v: f64, alpha: f64| match in_ulps(ELU.0, alpha * v.exp_m1()) {
        (exact, error) if v < 0.0 => (exact, error + if v <= -0.125 { ELU.1 * alpha.abs() } else { 0.0 }),
        _ => (v, 0.0),
    };
    let check = |expression: &str, other: Given, exact: &dyn Fn(f64, f64) -> (f64, f64)| {
        hold(expression, F32, &evaluate(device, expression, &x, &[("b", other)]), |at| {
            let (exact, error) = exact(x[at].into(), per_element[at].into());
            ([x[at], per_element[at]], exact, error)
        });
    };
    check("x / b", own, &|a, b| in_ulps(0.5, a / b));
    check("(x / b)", shared, &by_shared);
    check("min(x, b)", shared, &|a, b| unless_nan(a, b, a.min(b)));
    check("max(x, b)", shared, &|a, b| unless_nan(a, b, a.max(b)));
    check("leaky_relu(x, b)", shared, &|v, alpha| if v < 0.0 { in_ulps(0.5, v * alpha) } else { (v, 0.0) });
    check("elu(x, b)", shared, &elu);
    for divisor in [448.0, 0.1, 1e-40, 3e38, 0.0f32] {
        let quotient = format!("x / {divisor:e}");
        hold(&quotient, F32, &evaluate(device, &quotient, drawn, &[]), |at| {
            let (exact, error) = by_shared(drawn[at].into(), divisor.into());
            ([drawn[at], divisor], exact, error)
        });
    }
}

/// No identity that holds only for finite numbers is applied, to a value of an element, of a set or of the call.
pub fn nothing_is_folded(device: &dyn Device) {
    type Plain = fn(f32) -> f32;
    #[allow(clippy::eq_op, reason = "these are what a compiler is tempted to fold")]
    let expressions: [(&str, Plain); 14] = [
        ("v * 0", |v| v * 0.0),
        ("0 * v + 1", |v| 0.0 * v + 1.0),
        ("1 - v * -0", |v| 1.0 - v * -0.0),
        ("0 / v", |v| 0.0 / v),
        ("v - v", |v| v - v),
        ("v / v * 0", |v| v / v * 0.0),
        ("v * (1 - 1)", |v| v * 0.0),
        ("v * (0 as f16)", |v| v * 0.0),
        ("1 / (v * 0 + 0)", |v| 1.0 / (v * 0.0 + 0.0)),
        ("v + 0 * (1 / 0)", |_| f32::NAN),
        ("leaky_relu(v, 0)", |v| if v < 0.0 { v * 0.0 } else { v }),
        ("if v == v { 1 } else { 2 }", |v| if v == v { 1.0 } else { 2.0 }),
        ("if v != 0 { 1 } else { v }", |v| if v != 0.0 { 1.0 } else { v }),
        (
            "if v >= 0 { 1 } else if v <= 0 { 2 } else { 3 }",
            |v| if v.is_nan() { 3.0 } else { 2.0 - f32::from(v >= 0.0) },
        ),
    ];
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1.5, -2.0, f32::MAX];
    let statements = expressions.iter().enumerate().map(|(number, (text, _))| format!("y{number} = {text};"));
    let text = statements.collect::<String>() + "reduced = amax(x)";
    let check = |v: Given, values: &[f32]| {
        let outputs = run(device, &text, &[("x", Given::Tensor(&[8, 2], &[0.0; 16])), ("v", v)]).unwrap();
        for (number, (expression, plain)) in expressions.iter().enumerate() {
            for (&got, &v) in outputs[&format!("y{number}")].iter().zip(values) {
                let wanted = f64::from(plain(v));
                assert!(got == wanted || (got.is_nan() && wanted.is_nan()), "{expression} is {got} for {v}");
            }
        }
    };
    check(Given::Tensor(&[8, 2], &values.repeat(2)), &values);
    check(Given::Tensor(&[8, 1], &values), &values);
    values.into_iter().for_each(|value| check(Given::Scalar(value), &[value]));
}
