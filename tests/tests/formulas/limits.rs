//! A formula at each limit works, and one past it is refused.

use mvn_runtime::{DType, Formula, Gpu, Layout, Norm};
use mvn_tests::formula::{Given, run};

use crate::mistakes::{assert_blames, parse_error, shape_error};
use crate::on_every_device;

/// Its mean is 0 and its variance 1, so a norm with no ε leaves it as it is.
const UNIT: [f32; 8] = [1.0, -1.0, -1.0, 1.0, 1.0, 1.0, -1.0, -1.0];

/// Every input is `UNIT`, and y must be `wanted`.
fn gives(text: &str, wanted: [f32; 8]) {
    let formula: Formula = text.parse().unwrap();
    let inputs: Vec<_> = formula.inputs().map(|name| (name, Given::Tensor(&[1, 8], &UNIT))).collect();
    on_every_device(|device| assert_eq!(run(device, text, &inputs).unwrap()["y"], wanted.map(f64::from), "{text}"));
}

fn times(factor: f32) -> [f32; 8] {
    UNIT.map(|value| factor * value)
}

#[test]
fn inputs_and_outputs() {
    let terms: String = (1..23).map(|number| format!(" + x{number}")).collect();
    gives(&format!("y = norm(x, 0){terms}"), times(23.0));
    let outputs: String = (1..23).map(|number| format!("y{number} = y{} + x; ", number - 1)).collect();
    gives(&format!("let y0 = norm(x, 0); {outputs} y = y22 + x"), times(24.0));
    assert_blames(&format!("«y» = norm(x){terms} + x23"), "at most 24 inputs and outputs", parse_error);
}

#[test]
fn operations() {
    let terms = " + x".repeat(399);
    gives(&format!("y = norm(x, 0){terms}"), times(400.0));
    assert_blames(&format!("let a = norm(x){terms}; y = «-a»"), "at most 400 operations", parse_error);
}

#[test]
fn nesting() {
    let nested = |inside| format!("y = {}{inside}{}", "(x + ".repeat(63), ")".repeat(63));
    gives(&nested("rms(x, 0)"), times(64.0));
    assert_blames(&nested("rms((«x»))"), "nests at most 64 deep", parse_error);
}

#[test]
fn reductions() {
    let in_a_row = |epsilon| format!("{}x{}", "norm(2 * ".repeat(8), format!(", {epsilon})").repeat(8));
    gives(&format!("y = {}", in_a_row(0)), UNIT);
    let side_by_side: Vec<_> = (0..8).map(|power| format!("rms(x * {}, 0)", 1 << power)).collect();
    gives(&format!("y = {}", side_by_side.join(" + ")), times(8.0));
    let error_of = |text: &str| shape_error(text, Norm::layer(), &[1, 8]);
    assert_blames(&format!("y = {} * «amax(x)»", in_a_row(1)), "at most 8 reductions", error_of);
}

#[test]
fn distances() {
    let turned = "rotate(rotate(rotate(norm(x, 0), 1), 2), 4)";
    gives(&format!("y = {turned}"), [1.0, -1.0, 1.0, -1.0, 1.0, 1.0, 1.0, 1.0]);
    let error_of = |text: &str| shape_error(text, Norm::layer(), &[1, 16]);
    assert_blames(&format!("y = «rotate({turned}, 8)»"), "at most 3 different distances", error_of);
}

#[test]
fn length() {
    let padded = |start: &str, len| format!("{start}{}", " ".repeat(len - "y = norm(x, 0)".len()));
    gives(&padded("y = norm(x, 0)", 32_768), UNIT);
    assert_blames(&padded("«y» = norm(x, 0)", 32_769), "at most 32768 bytes", parse_error);
}

#[test]
fn the_rest_of_rusts_syntax_is_taken() {
    gives("y = /* twice */ 2. * norm(x, 0f32,) // and no more\n;;", times(2.0));
    gives("let x = x * 1_0; let x = x + x; y = if (amax(x) > 1e+1) { x } else { -x };", times(20.0));
    gives("y = -rms(größe, 0) as i8 * .5 - -größe", times(0.5));
}

#[test]
fn names_do_not_reach_the_ptx() {
    let ptx = |[x, scale, gain, y]: [&str; 4]| {
        let text = format!("let {x}_n = rms({x}); {y} = {x}_n * {scale} * {gain} // {x}");
        let layout = Layout::default().input(x, DType::F16, &[8, 64]).input(scale, DType::F32, &[64]).scalar(gain);
        Norm::layer().formula(&text.parse().unwrap()).ptx(&Gpu::H100, &layout).unwrap()
    };
    assert_eq!(ptx(["a", "b", "c", "d"]), ptx(["ret", "größe", "workspace", "_"]));
}
