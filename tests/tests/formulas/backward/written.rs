//! The gradients of written formulas.

use mvn_runtime::Cpu;
use mvn_runtime::DType::{BF16, F16, F32};
use mvn_tests::formula::{
    Device, FormulaCase, Memory, before_backward, check_all_gradients, every_broadcast, over_tokens, training,
};
use mvn_tests::number::write;
use mvn_tests::{Bend, Case, Sets, Simulated, specimen};

use crate::on_every_device;

fn keep_the_bound(device: &dyn Device, cases: &[FormulaCase]) {
    assert!(check_all_gradients(device, cases) > 0.7);
}

fn changed(cases: &[FormulaCase], how: &str, change: impl Fn(&mut FormulaCase)) -> Vec<FormulaCase> {
    let named = |case: &FormulaCase| FormulaCase { frame: case.frame.clone().named(how), ..case.clone() };
    let mut cases: Vec<_> = cases.iter().map(named).collect();
    cases.iter_mut().for_each(change);
    cases
}

/// bf16 would hide small errors.
fn in_f32(case: &mut FormulaCase) {
    case.inputs.iter_mut().flat_map(|input| &mut input.gradient).for_each(|gradient| gradient.dtype = F32);
}

#[test]
fn those_of_models_at_a_small_size() {
    let usual = training(2, 9, 256);
    let cases = [changed(&usual, "in f32", in_f32), changed(&usual, "but not saved", |it| it.saves = false), usual];
    on_every_device(|device| keep_the_bound(device, &cases.concat()));
}

#[test]
fn those_of_models_at_a_middling_size() {
    let cases = changed(&training(2, 67, 640), "in f32", in_f32);
    keep_the_bound(&Cpu, &cases);
    keep_the_bound(&Simulated::sm_90(), &changed(&cases, "on a small GPU", |it| it.frame.bend = Bend::SmallGpu));
}

#[test]
fn sixteen_tensors_with_every_broadcast_have_all_their_gradients() {
    let cases = every_broadcast(2, 5, 3);
    assert!(cases.iter().all(|case| case.gradients().count() == 16));
    on_every_device(|device| keep_the_bound(device, &cases));
}

/// A pass that only sums has rows of its own, which may take in the open sizes that tell sets apart.
#[test]
fn so_they_do_where_sizes_are_arguments_of_the_launch() {
    let opened =
        changed(&[every_broadcast(2, 5, 3), over_tokens(2, 5), over_tokens(3, 301)].concat(), "opened", |it| {
            it.frame.opened = true;
        });
    let invariant = changed(&opened[3..], "batch-invariant", |it| it.frame.batch_invariant = true);
    keep_the_bound(&Simulated::sm_90(), &[opened, invariant].concat());
}

#[test]
fn two_and_three_norms_in_a_row() {
    let all = &[3, 5, 200][..];
    let inputs = [("x h", F16, all), ("a b", F32, &[200])];
    let texts = [
        ("sum = h + rms(x) * (1 + a); y = rms(sum) * (1 + b)", "sum y x h a b"),
        ("y = norm(rms(norm(x) * a + h) * b + x); m = mean(y); v = var(h * a)", "y m v x h a b"),
    ];
    let frames = [Case::layer("rows", F16, all), Case::interleaved("groups", F16, all, 5)];
    let over = |frame| texts.map(|(text, names)| FormulaCase::written(frame, text, &inputs).with_gradients(names));
    on_every_device(|device| keep_the_bound(device, &frames.iter().flat_map(over).collect::<Vec<_>>()));
}

/// No reduction's barrier then lies between one turn and the next.
#[test]
fn steps_with_no_reduction_on_every_specimen() {
    let over = |norm: Case| {
        let frame = Case { bend: norm.bend, ..Case::new(&norm.name, F16, norm.shape(), norm.sets.clone()) };
        let inputs = [("x gate", F16, frame.shape()), ("b", F16, &[frame.shape()[frame.channel_axis()]])];
        FormulaCase::written(&frame, "y = norm(x) * gate + b", &inputs).with_gradients("y gate b")
    };
    let scattered = Case::new("scattered axes", F16, &[4, 4, 15, 24, 2], Sets::Axes(vec![1, 3, 4]));
    let norms = specimen::backward(F16).into_iter().chain([Case { bend: Bend::Cluster(4), ..scattered }]);
    keep_the_bound(&Simulated::sm_90(), &norms.map(over).collect::<Vec<_>>());
}

#[test]
fn sums_keep_the_runs_of_a_rotation_whole() {
    let (all, text) = (&[3, 4, 1536][..], "let n = rms(x + rotate(b * x, 1)); y = n * cos + rotate(n, 64) * sin");
    let inputs = [("x", F32, all), ("b", F32, &[1536]), ("cos sin", F32, &[3, 1, 1536])];
    let frames = [Case::layer("rows", F32, all), Case::new("one set", F32, all, Sets::Axes(vec![0, 1, 2]))];
    let cases = frames.map(|frame| FormulaCase::written(&frame, text, &inputs).with_gradients("y x b cos sin"));
    on_every_device(|device| keep_the_bound(device, &cases));
}

/// dx and da of `y = {expression} + mean(other)`, where dy is 1 and x and a hold −1, 0, 0 and 2 and 0, 0, 3 and 2.
fn slopes(device: &dyn Device, expression: &str) -> [Vec<f64>; 2] {
    let (frame, text) = (Case::layer("slopes", F32, &[4]), format!("y = {expression} + 0 * a + mean(other)"));
    let mut case = FormulaCase::written(&frame, "y = x + a + mean(other)", &[("x a other", F32, &[4])]);
    case =
        FormulaCase { formula: text.parse().unwrap(), saves: false, passes_all: true, ..case.with_gradients("y x a") };
    let [_, mut memory]: [Memory; 2] = before_backward(device, &case).unwrap().unwrap();
    for (name, values) in [("x", [-1.0, 0.0, 0.0, 2.0]), ("a", [0.0, 0.0, 3.0, 2.0]), ("dy", [1.0; 4])] {
        let region = memory.regions.iter_mut().find(|region| region.name == name).unwrap();
        (0..).zip(values).for_each(|(offset, value)| write(F32, region.buffer.bytes_mut(), offset, value));
    }
    device.run_formula(&case, &mut memory).unwrap();
    ["dx", "da"].map(|name| memory.buffer(name).values().collect())
}

#[test]
fn kinks_ties_and_casts_have_the_manuals_slopes() {
    let wanted = [
        ("abs(x)", [[-1.0, 0.0, 0.0, 1.0], [0.0; 4]]),
        ("relu(x)", [[0.0, 0.0, 0.0, 1.0], [0.0; 4]]),
        ("leaky_relu(x, a + 1)", [[1.0, 1.0, 4.0, 1.0], [-1.0, 0.0, 0.0, 0.0]]),
        ("elu(x, 0.25 * abs(a))", [[0.0, 0.0, 0.75, 1.0], [0.0; 4]]),
        ("min(x, a)", [[1.0, 0.5, 1.0, 0.5], [0.0, 0.5, 0.0, 0.5]]),
        ("max(x, a)", [[0.0, 0.5, 0.0, 0.5], [1.0, 0.5, 1.0, 0.5]]),
        ("(if x < a { 2 * x } else { 3 * a })", [[2.0, 0.0, 2.0, 0.0], [0.0, 3.0, 0.0, 3.0]]),
        ("(if amax(a) > 0 { x } else { 0 })", [[1.0; 4], [0.0; 4]]),
        ("(if amax(a) > 9 { rms(ln(x * a)) * norm(ln(x)) } else { x })", [[1.0; 4], [0.0; 4]]),
        ("(if amax(a) > 9 { var(ln(x)) + mean(sqrt(x * a)) + rotate(sqrt(x), 1) } else { a })", [[0.0; 4], [1.0; 4]]),
        ("(x * 1e6) as f16 as bf16", [[1e6; 4], [0.0; 4]]),
    ];
    on_every_device(|device| {
        wanted.iter().for_each(|(expression, wanted)| assert_eq!(slopes(device, expression), *wanted, "{expression}"));
    });
    assert_eq!(slopes(&Simulated::sm_90(), "(x * 1000) as f8e4m3"), [[1000.0; 4], [0.0; 4]]);
}

#[test]
fn an_input_that_no_given_output_depends_on_gets_zeros() {
    let (all, text) = (&[3, 40][..], "y = rms(x); other = norm(h) * w + row");
    let inputs = [("x h", BF16, all), ("w", BF16, &[40]), ("row", F32, &[3, 1])];
    let case = FormulaCase::written(&Case::layer("rows", BF16, all), text, &inputs);
    let cases = ["y x h w row", "y h", "y w", "y row"].map(|names| case.clone().with_gradients(names));
    on_every_device(|device| keep_the_bound(device, &cases));
}
