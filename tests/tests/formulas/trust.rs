//! The judge of formulas refuses what is wrong, and the random cases reach what they are meant to.

use std::collections::BTreeSet;

use mvn_codegen::{Sink, Tiling};
use mvn_runtime::{Cpu, DType, Gpu};
use mvn_tests::formula::{self, Device, FormulaCase, Function, Memory, Node, Scope, judge};
use mvn_tests::number;

/// The memory before and after the call.
fn run(case: &FormulaCase) -> (Memory, Memory) {
    let (before, mut after) = (Memory::new(case), Memory::new(case));
    Cpu.run_formula(case, &mut after).unwrap();
    (before, after)
}

/// A change to a text may change nothing, as in a branch that is never taken. Most must be caught.
#[test]
fn a_device_that_computes_something_slightly_else_is_caught() {
    let cases = formula::cases(0..600, 500);
    let faults = [
        ("gelu(", "gelu_tanh("),
        ("norm(", "rms("),
        ("norm(", "1.002 * norm("),
        ("var(", "mean_square("),
        ("rotate(", "-rotate("),
        (", 0.01)", ", 0.02)"),
        ("ceil_pow2(", "abs("),
        (" / 448", " / 447"),
        (" as f16 ", " "),
    ];
    for (right, wrong) in faults {
        let is_caught = |case: &FormulaCase| {
            let text = case.formula.to_string();
            let faulty = FormulaCase { formula: text.replace(right, wrong).parse().unwrap(), ..case.clone() };
            text.contains(right).then(|| formula::check(&Cpu, &faulty).is_err())
        };
        let verdicts: Vec<_> = cases.iter().filter_map(is_caught).take(30).collect();
        let caught = verdicts.iter().filter(|&&caught| caught).count();
        println!("`{wrong}` for `{right}`: {caught} of {} caught", verdicts.len());
        assert!(caught >= 5 && 2 * caught > verdicts.len(), "`{wrong}` for `{right}`");
    }
}

#[test]
fn one_element_that_is_a_little_off_is_refused() {
    let mut verdicts = Vec::new();
    for case in formula::cases(0..150, 500) {
        let (before, mut after) = run(&case);
        let buffer = &mut after.regions.last_mut().unwrap().buffer;
        let (dtype, value) = (buffer.dtype, buffer.value(0));
        if number::FLOATS.contains(&dtype) && value.is_finite() {
            let error = (2.0 * number::ulp(dtype, value)).max(1e-4 * (1.0 + value.abs()));
            number::write(dtype, buffer.bytes_mut(), 0, value + error);
            verdicts.push(judge(&case, &before, &after).is_err());
        }
    }
    let caught = verdicts.iter().filter(|&&caught| caught).count();
    assert!(caught > 50 && caught * 10 >= verdicts.len() * 9, "{caught} of {}", verdicts.len());
}

#[test]
fn a_write_to_a_guard_or_an_input_is_refused() {
    let case = &formula::on_specimens(2..3)[0];
    let (before, after) = run(case);
    for (region, byte) in [(0, 5), (after.regions.len() - 1, -1)] {
        let mut spoiled = after.clone();
        let buffer = &mut spoiled.regions[region].buffer;
        let position = buffer.range.start.saturating_add_signed(byte);
        buffer.whole_mut()[position] ^= 1;
        let complaint = judge(case, &before, &spoiled).unwrap_err();
        assert!(complaint.starts_with(&format!("byte {byte} of {}", after.regions[region].name)), "{complaint}");
    }
}

#[test]
fn the_simulators_cases_have_every_function_and_kind_of_tensor() {
    let cases = crate::random::cases_for_sm_90();
    let texts: String = cases.iter().map(|case| case.formula.to_string()).collect();
    let functions = Function::ALL.map(|function| format!(" {}(", function.name()));
    let others = "min( max( leaky_relu( mean( var( mean_square( amax( <= >= == != < > f8e4m3 f8e5m2 i8".split(' ');
    for word in functions.iter().map(String::as_str).chain(others).chain([" elu("]) {
        assert!(texts.contains(word), "no case has `{word}`");
    }
    let some = |what: &str, test: &dyn Fn(&FormulaCase) -> bool| assert!(cases.iter().any(test), "no case has {what}");
    for distance in [1, 3, 40, 64] {
        let rotates = |node: &Node| matches!(*node, Node::Rotate(own, _) if own == distance);
        some("this distance", &|case| case.tree.nodes.iter().any(|(node, _)| rotates(node)));
    }
    some("a scalar", &|case| case.inputs.iter().any(|input| input.tensor.is_none()));
    some("a mask", &|case| case.tensors().any(|(_, tensor)| tensor.dtype == DType::U8));
    some("an output in place", &|case| case.outputs.iter().any(|output| output.replaces.is_some()));
    some("an open batch", &|case| case.frame.open_sizes().0.is_some());
    some("an open len", &|case| case.frame.open_sizes().1.is_some());
    some("only outputs per set", &|case| case.outputs.iter().all(|output| output.scope == Scope::Set));
    for scope in [Scope::Set, Scope::Run(128), Scope::ELEMENT] {
        some("such strides", &|case| case.outputs.iter().any(|it| it.scope == scope && it.tensor.strides.is_some()));
    }
}

#[test]
fn the_simulators_cases_share_sets_in_every_way_with_several_reductions() {
    let mut reached = BTreeSet::new();
    for case in crate::random::cases_for_sm_90() {
        let (problem, plan) = case.plan(&Gpu::H100, None).unwrap();
        let (phases, is_along) = (&problem.spec.phases, problem.spec.graph.period() > 1);
        let kinds = [
            ("three in a row", phases.depth() >= 3),
            ("side by side", phases.reductions.len() > phases.depth()),
            ("along the last axis", is_along),
        ];
        for variant in plan.variants() {
            let schedule = variant.schedule;
            let ways = [
                ("rows", matches!(schedule.tiling, Tiling::Rows { .. }) && !schedule.is_peeled()),
                ("peeled", schedule.is_peeled()),
                ("interleaved", matches!(schedule.tiling, Tiling::Interleaved { .. })),
                ("staged", schedule.is_staged()),
                ("stash", schedule.stash > 0),
                ("cluster", schedule.cluster() > 1),
                ("cooperative", schedule.is_cooperative()),
                ("split", variant.sink == Sink::Partials),
            ];
            for (way, _) in ways.into_iter().filter(|way| way.1) {
                reached.extend(kinds.iter().filter(|kind| kind.1).map(|kind| (way, kind.0)));
            }
        }
    }
    let only_rows = ["rows", "stash", "cluster", "cooperative", "split"];
    let every_way = only_rows.into_iter().chain(["peeled", "interleaved", "staged"]);
    let wanted = every_way.flat_map(|way| [(way, "three in a row"), (way, "side by side")]);
    let wanted = wanted.chain(only_rows.map(|way| (way, "along the last axis")));
    assert_eq!(wanted.filter(|it| !reached.contains(it)).collect::<Vec<_>>(), []);
}
