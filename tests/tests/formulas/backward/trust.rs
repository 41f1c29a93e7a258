//! The judge of gradients refuses what is wrong, and the random cases reach what they are meant to.

use std::collections::BTreeSet;

use mvn_codegen::{Sink, Tiling};
use mvn_runtime::{Cpu, DType, Gpu};
use mvn_tests::formula::{self, Device, FormulaCase, Function, Memory, Scope, before_backward, judge_gradients};
use mvn_tests::{Buffer, number, terms};

use super::random::cases_for_sm_90;

/// For each gradient in turn, whether the judge refuses it once it is spoiled.
fn verdicts(case: &FormulaCase, spoil: impl Fn(&mut Buffer)) -> Vec<bool> {
    let [forward, before] = before_backward(&Cpu, case).unwrap().unwrap();
    let mut after = before.clone();
    Cpu.run_formula(case, &mut after).unwrap();
    let is_refused = |position: usize| {
        let mut spoiled: Memory = after.clone();
        spoil(&mut spoiled.regions[position].buffer);
        judge_gradients(case, &forward, &before, &spoiled).is_err()
    };
    (0..after.regions.len()).filter(|&position| after.regions[position].is_output).map(is_refused).collect()
}

/// Scales every element by so many times the bound. Gaps must be left alone, so the tensor is dense.
fn scale(buffer: &mut Buffer, bounds: f64) {
    let (dtype, values) = (buffer.dtype, buffer.values().collect::<Vec<_>>());
    let factor = 1.0 + bounds * terms::tolerance(dtype);
    (0..).zip(values).for_each(|(offset, value)| number::write(dtype, buffer.bytes_mut(), offset, value * factor));
}

#[test]
fn each_gradient_of_a_model_is_refused_a_little_past_the_bound() {
    for mut case in formula::training(2, 4, 128) {
        for dtype in [DType::BF16, DType::F32] {
            case.inputs.iter_mut().flat_map(|input| &mut input.gradient).for_each(|gradient| gradient.dtype = dtype);
            let refused = verdicts(&case, |buffer| scale(buffer, 3.0));
            assert!(!refused.contains(&false), "{} in {dtype}: {refused:?}", case.frame.name);
        }
    }
}

/// Some gradients are 0, or are what is left of terms that cancel.
#[test]
fn most_random_gradients_are_refused_a_little_past_the_bound() {
    let mut cases = formula::backward_cases(0..150, 500);
    cases.retain(|case| case.gradients().all(|(_, tensor)| tensor.strides.is_none()));
    let refused: Vec<_> = cases.iter().flat_map(|case| verdicts(case, |buffer| scale(buffer, 4.0))).collect();
    let count = refused.iter().filter(|&&refused| refused).count();
    println!("{count} of {} were refused", refused.len());
    assert!(count > 50 && 2 * count > refused.len());
}

#[test]
fn a_write_to_a_guard_is_refused() {
    let refused = verdicts(&formula::training(1, 2, 128)[0], |buffer| {
        let past = buffer.range.end;
        buffer.whole_mut()[past] ^= 1;
    });
    assert_eq!(refused, [true; 3]);
}

/// A change to a text may change no gradient, as in a term that is only added. Most must be caught.
#[test]
fn the_gradient_of_something_slightly_else_is_caught() {
    let cases = formula::backward_cases(0..500, 500);
    let faults = [
        ("silu(", "gelu("),
        ("norm(", "rms("),
        ("norm(", "1.02 * norm("),
        ("var(", "mean_square("),
        ("rotate(", "-rotate("),
        ("min(", "max("),
    ];
    for (right, wrong) in faults {
        let is_caught = |case: &FormulaCase| {
            let text = Some(case.formula.to_string()).filter(|text| text.contains(right))?;
            let faulty = FormulaCase { formula: text.replace(right, wrong).parse().unwrap(), ..case.clone() };
            // Only the backward step is to blame.
            let [forward, before] = before_backward(&Cpu, &FormulaCase { saves: false, ..faulty.clone() }).ok()??;
            let mut after = before.clone();
            Cpu.run_formula(&FormulaCase { saves: false, ..faulty }, &mut after).ok()?;
            Some(judge_gradients(case, &forward, &before, &after).is_err())
        };
        let verdicts: Vec<_> = cases.iter().filter_map(is_caught).take(20).collect();
        let caught = verdicts.iter().filter(|&&caught| caught).count();
        println!("`{wrong}` for `{right}`: {caught} of {} caught", verdicts.len());
        assert!(caught >= 5 && 2 * caught > verdicts.len(), "`{wrong}` for `{right}`");
    }
}

#[test]
fn the_simulators_cases_have_every_function_and_kind_of_gradient() {
    let cases = cases_for_sm_90();
    let texts: String = cases.iter().map(|case| case.formula.to_string()).collect();
    let functions = Function::ALL.map(|function| format!(" {}(", function.name()));
    let others = ["min(", "max(", "leaky_relu(", " elu(", "mean(", "var(", "mean_square(", "rotate(", "if ", "f8e"];
    for word in functions.iter().map(String::as_str).chain(others) {
        assert!(texts.contains(word), "no case has `{word}`");
    }
    let some = |what: &str, test: &dyn Fn(&FormulaCase) -> bool| assert!(cases.iter().any(test), "no case has {what}");
    let sums = |case: &FormulaCase| -> BTreeSet<_> {
        let asked = case.inputs.iter().flat_map(|input| &input.gradient).map(|gradient| gradient.shape.clone());
        asked.filter(|shape| shape != case.frame.shape()).collect()
    };
    some("three different broadcasts", &|case| sums(case).len() >= 3);
    some("a sum of everything", &|case| sums(case).iter().any(|shape| shape.iter().all(|&size| size == 1)));
    some("sums and an open batch", &|case| case.frame.open_sizes().0.is_some() && !sums(case).is_empty());
    some("sums and an open len", &|case| case.frame.open_sizes().1.is_some() && !sums(case).is_empty());
    some("sums alone", &|case| case.inputs[0].gradient.is_none() && !sums(case).is_empty());
    some("sets across the batch", &|case| case.frame.reduces(0));
    some("a mask", &|case| case.tensors().any(|(_, tensor)| tensor.dtype == DType::U8));
    some("an output with no gradient", &|case| case.outputs.iter().any(|output| output.gradient.is_none()));
    some("a gradient per set", &|case| case.outputs.iter().any(|it| it.scope == Scope::Set && it.gradient.is_some()));
    some("a broadcast dy", &|case| case.gradients().flat_map(|(_, it)| &it.strides).any(|it| it.contains(&0)));
    some("an odd address", &|case| case.gradients().any(|(_, gradient)| gradient.shift % 2 == 1));
    some("an output that is read", &|case| {
        case.norm().inputs(&case.layout()).unwrap().iter().any(|(name, ..)| name.starts_with("out"))
    });
}

#[test]
fn the_simulators_cases_share_sets_in_every_way_with_and_without_saved_values() {
    let mut reached = BTreeSet::new();
    for case in cases_for_sm_90() {
        for variant in case.plan(&Gpu::H100, None).unwrap().1.variants() {
            let schedule = variant.schedule;
            let ways = [
                ("rows", matches!(schedule.tiling, Tiling::Rows { .. }) && !schedule.is_peeled()),
                ("interleaved", matches!(schedule.tiling, Tiling::Interleaved { .. })),
                ("stash", schedule.stash > 0),
                ("cluster", schedule.cluster() > 1),
                ("cooperative", schedule.is_cooperative()),
                ("split", variant.sink == Sink::Partials),
                ("totals", variant.sink == Sink::Totals),
                ("turns", variant.generate().params.iter().any(|param| param.name == "seats")),
            ];
            reached.extend(ways.into_iter().filter(|way| way.1).map(|way| (way.0, case.saves)));
        }
    }
    assert_eq!(reached.len(), 2 * 8, "{reached:?}");
}
