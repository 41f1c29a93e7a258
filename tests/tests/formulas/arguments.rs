//! Mistakes in a formula's layout or in its call. Each gives a typed error, and nothing is written.

use mvn_runtime::DType::{F16, F32, F64, U8};
use mvn_runtime::half::f16;
use mvn_runtime::{ANY, Args, Cpu, Error, Flaw, Formula, HostBuffer, Layout, Norm, Simulator, SpecError, Step};

fn formula() -> Formula {
    "y = norm(x) * w * gain; centre = mean(x)".parse().unwrap()
}

fn layout() -> Layout {
    Layout::default().input("x", F32, &[2, 4]).input("w", F32, &[4]).scalar("gain")
}

fn known() -> Vec<String> {
    ["x", "w", "gain", "y", "centre"].map(str::to_owned).into()
}

fn refusal(layout: Layout) -> SpecError {
    match Norm::layer().formula(&formula()).prepare(&Cpu, &layout) {
        Err(Error::Spec(error)) => error,
        other => panic!("{layout:?} gave {other:?}"),
    }
}

#[test]
fn in_the_layout() {
    let flawed = |layout, name: &str, flaw| assert_eq!(refusal(layout), SpecError::Tensor { name: name.into(), flaw });
    flawed(Layout::default().input("x", F32, &[2, 4]).scalar("gain"), "w", Flaw::Undeclared);
    flawed(layout().input("bias", F32, &[4]), "bias", Flaw::Unknown { known: known() });
    flawed(layout().input("y", F32, &[2, 4]), "y", Flaw::NotAnInput);
    flawed(layout().scalar("centre"), "centre", Flaw::NotAnInput);
    flawed(layout().strides_of("x", &[1]), "x", Flaw::StrideCount { rank: 2, strides: 1 });
    flawed(layout().strides_of("centre", &[1]), "centre", Flaw::StrideCount { rank: 2, strides: 1 });
    flawed(layout().strides_of("gain", &[1]), "gain", Flaw::StrideCount { rank: 0, strides: 1 });
    flawed(layout().strides_of("y", &[2, 1]), "y", Flaw::SelfOverlap);
    flawed(layout().strides_of("centre", &[0, 1]), "centre", Flaw::SelfOverlap);
    flawed(layout().strides_of("x", &[usize::MAX, 1]), "x", Flaw::TooLarge);
    let says = |layout, message: &str| assert_eq!(refusal(layout).to_string(), message);
    says(layout().input("w", F64, &[4]), "w cannot be f64; use f16, bf16, f32, or u8 for a mask");
    says(
        layout().input("w", F32, &[3]),
        "w of shape [3] does not broadcast against the others, of shape [2, 4]; counted from the last axis, each size \
         must be theirs or 1",
    );
    says(layout().scalar("x").scalar("w"), "a formula needs an input that is a tensor with at least one axis");
}

#[test]
fn options_do_not_go_with_a_formula() {
    for norm in [Norm::rms(), Norm::layer().scale_offset(1.0), Norm::layer().nan_to_zero(true)] {
        let error = norm.formula(&formula()).outputs(&layout()).unwrap_err();
        assert!(matches!(error, Error::Spec(SpecError::Needs { feature: "a formula", .. })), "{error}");
    }
}

#[test]
fn an_output_without_a_cast_is_like_the_first_whole_input_of_floats() {
    let formula = "y = mask * w * norm(x) + h; top = amax(y, 16); q = y as i8".parse().unwrap();
    let layout = Layout::default().input("mask", U8, &[ANY, 32]).input("w", F32, &[32]);
    let outputs =
        Norm::layer().formula(&formula).outputs(&layout.input("x", F16, &[ANY, 32]).input("h", F32, &[ANY, 32]));
    let described: Vec<_> =
        outputs.unwrap().into_iter().map(|(name, dtype, shape)| (name + ": " + dtype.name(), shape)).collect();
    let wanted = [("y: f16", [ANY, 32]), ("top: f32", [ANY, 2]), ("q: i8", [ANY, 32])];
    assert_eq!(described, wanted.map(|(output, shape)| (output.to_owned(), shape.to_vec())));
}

type Call<'a> = Args<HostBuffer<'a>>;

/// `change` gets a right call, and what it makes of that must fail alike on the CPU and the simulator.
fn failure(layout: &Layout, change: impl for<'a> Fn(Call<'a>) -> Call<'a>) -> Error {
    let (norm, mut y, mut centre) = (Norm::layer().formula(&formula()), [7f32; 8], [7f32; 2]);
    let [on_cpu, simulated] = [true, false].map(|on_cpu| {
        let args = Args::of(&formula()).input("x", &[1f32; 8]).input("w", &[1f32; 4]).scalar("gain", 2.0);
        let args = change(args.output("y", &mut y).output("centre", &mut centre));
        match on_cpu {
            true => norm.prepare(&Cpu, layout).unwrap().run(args).unwrap_err(),
            false => norm.prepare(&Simulator::default(), layout).unwrap().run(args).unwrap_err(),
        }
    });
    assert_eq!((&on_cpu, y, centre), (&simulated, [7.0; 8], [7.0; 2]));
    on_cpu
}

fn argument(name: &str, flaw: Flaw) -> Error {
    Error::Argument { name: name.to_owned(), flaw }
}

#[test]
fn in_the_call() {
    let (fixed, open) = (&layout(), &layout().input("x", F32, &[ANY, 4]));
    assert_eq!(failure(fixed, |_| Args::of(&formula())), argument("x", Flaw::Missing));
    assert_eq!(failure(fixed, |args| args.scalar("w", 1.0)), argument("w", Flaw::WrongKind { expected: "a tensor" }));
    assert_eq!(
        failure(fixed, |args| args.input("gain", &[1f32])),
        argument("gain", Flaw::WrongKind { expected: "a scalar" })
    );
    assert_eq!(
        failure(fixed, |args| args.input("w", &[f16::ONE; 4])),
        argument("w", Flaw::WrongType { given: F16, expected: F32 })
    );
    assert_eq!(
        failure(fixed, |args| args.input("w", &[1f32; 3])),
        argument("w", Flaw::TooShort { given: 3, needed: 4 })
    );
    assert_eq!(failure(open, |args| args.input("x", &[1f32; 7])), argument("x", Flaw::Ragged { given: 7, each: 4 }));
    assert_eq!(failure(fixed, |args| args.input("y", &[1f32; 8])), argument("y", Flaw::ReadOnly));
    assert_eq!(failure(fixed, |args| args.in_place("w", "y")), argument("y", Flaw::NotInPlace { input: "w".into() }));
    assert!(matches!(failure(fixed, |args| args.alpha(0.1)), Error::NotTaken { name: "alpha", .. }));
    for error in [failure(fixed, |args| args.bias(&[1f32; 4])), failure(fixed, |args| args.in_place("x", "bias"))] {
        assert_eq!(error, argument("bias", Flaw::Unknown { known: known() }));
    }
}

#[test]
fn only_an_input_is_replaced_and_only_by_an_output() {
    assert!(matches!(failure(&layout(), |args| args.in_place("y", "x")), Error::Argument { .. }));
    assert!(matches!(failure(&layout(), |args| args.in_place("centre", "y")), Error::Argument { .. }));
    assert!(matches!(failure(&layout(), |args| args.in_place("w", "x")), Error::Argument { .. }));
    assert!(matches!(failure(&layout(), |args| args.in_place("x", "x")), Error::Argument { .. }));
    assert!(matches!(failure(&layout(), |args| args.in_place("gain", "y")), Error::Argument { .. }));
}

#[test]
fn a_call_needs_its_scalars_and_its_own_formula() {
    let (prepared, x, mut y) = (Norm::layer().prepare(&Cpu, &Layout::new(F32, &[2])).unwrap(), [1f32; 2], [0f32; 2]);
    let scaled: Formula = "y = norm(x) * gain".parse().unwrap();
    assert_eq!(prepared.run(Args::of(&scaled).x(&x).y(&mut y)), Err(Error::OtherFormula));
    let prepared = Norm::layer().formula(&scaled).prepare(&Cpu, &Layout::new(F32, &[2]).scalar("gain")).unwrap();
    assert_eq!(prepared.run(Args::of(&scaled).x(&x).y(&mut y)), Err(argument("gain", Flaw::Missing)));
    assert_eq!(failure(&layout(), |_| Args::new()), Error::OtherFormula);
    assert_eq!(failure(&layout(), |_| Args::of(&scaled)), Error::OtherFormula);
}

/// The long sets are shared by several blocks, of which only one may touch the running value.
#[test]
fn a_value_per_set_may_be_updated_in_place_unless_elements_read_it() {
    let update = "new = 0.5 * old + 0.5 * mean(x)";
    for len in [4, 40_000] {
        let (layout, x) =
            (Layout::default().input("x", F32, &[2, len]).input("old", F32, &[2, 1]), vec![3f32; 2 * len]);
        for (y, is_allowed) in [("x", true), ("x - old", false)] {
            let formula = format!("{update}; y = {y}").parse().unwrap();
            let (norm, mut running, mut y) = (Norm::layer().formula(&formula), [1f32, 7.0], x.clone());
            let outcomes = [true, false].map(|on_cpu| {
                let args = Args::of(&formula).x(&x).y(&mut y).output("new", &mut running).in_place("old", "new");
                match on_cpu {
                    true => norm.prepare(&Cpu, &layout)?.run(args),
                    false => norm.prepare(&Simulator::default(), &layout)?.run(args).map(drop),
                }
            });
            let refused = Err(argument("new", Flaw::NotInPlace { input: "old".into() }));
            let (outcome, wanted) = if is_allowed { (Ok(()), [2.5, 4.0]) } else { (refused, [1.0, 7.0]) };
            assert_eq!((outcomes, running), ([outcome.clone(), outcome], wanted));
        }
    }
}

#[test]
fn a_batch_of_one_grows_only_if_that_is_clear_of_every_input() {
    let formula: Formula = "y = rms(x) * gate".parse().unwrap();
    let run = |x: &[usize], gate: &[usize]| {
        let (layout, mut y) = (Layout::default().input("x", F32, x).input("gate", F32, gate), [0f32; 8]);
        let args = Args::of(&formula).x(&[2f32; 8]).input("gate", &[1f32, 1.0, 5.0, 5.0]).y(&mut y);
        Norm::layer().formula(&formula).prepare(&Cpu, &layout)?.run(args.batch(2).epsilon(0.0)).map(|()| y)
    };
    assert!(matches!(run(&[1, 2, 2], &[1, 1, 2]), Err(Error::NotTaken { name: "batch", .. })));
    assert_eq!(run(&[ANY, 2, 2], &[ANY, 1, 2]), Ok([1.0, 1.0, 1.0, 1.0, 5.0, 5.0, 5.0, 5.0]));
    assert_eq!(run(&[ANY, 2, 2], &[1, 1, 2]), Ok([1.0; 8]));
    assert_eq!(run(&[1, 2, 2], &[2]), Ok([1.0; 8]));
}

#[test]
fn any_tensor_that_grows_can_tell_an_open_batch() {
    let gradient_of_w = |text: &str, layout: Layout, inputs: &[(&str, &[f32])]| {
        let (formula, mut dw): (Formula, _) = (text.parse().unwrap(), [0f32]);
        let layout = layout.input("w", F32, &[1]).gradient("y", F32).gradient("w", F32);
        let args = inputs.iter().fold(Args::of(&formula), |args, &(name, values)| args.input(name, values));
        let prepared = Norm::layer().formula(&formula).step(Step::Backward).prepare(&Cpu, &layout)?;
        prepared.run(args.output("dw", &mut dw)).map(|()| dw)
    };
    let rows = || Layout::default().input("x", F32, &[ANY, 2]);
    let x: &[f32] = &[1.0, 3.0, 5.0, 7.0];
    assert_eq!(gradient_of_w("y = mean(x) + w", rows(), &[("dy", &[1.0, 2.0])]), Ok([3.0]));
    let one_row = rows().strides_of("x", &[0, 1]).input("h", F32, &[ANY, 2]);
    assert_eq!(
        gradient_of_w("y = mean(x + h) * w", one_row, &[("x", &x[..2]), ("h", x), ("dy", &[1.0; 2])]),
        Ok([12.0])
    );
    let repeated = rows().strides_of("dy", &[0, 1]);
    assert_eq!(gradient_of_w("y = mean(x) + w", repeated, &[("dy", &[1.0])]), Err(Error::Open { name: "batch" }));
}
