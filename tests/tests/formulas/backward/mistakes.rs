//! Each gradient that cannot be had has a message that names the cause and the fix.

use mvn_runtime::DType::{F32, F64, I8, U8};
use mvn_runtime::{Args, Cpu, Error, Flaw, Formula, Layout, Norm, SpecError, Step};

use crate::mistakes::assert_blames;

fn backward(text: &str) -> Norm {
    Norm::layer().formula(&text.parse().unwrap()).step(Step::Backward)
}

/// Every input is an f32 of two rows.
fn layout(text: &str, gradients: &str) -> Layout {
    let formula: Formula = text.parse().unwrap();
    let layout = formula.inputs().fold(Layout::default(), |layout, name| layout.input(name, F32, &[2, 32]));
    gradients.split(' ').fold(layout, |layout, name| layout.gradient(name, F32))
}

#[test]
fn a_gradient_through_what_has_none() {
    let error_of = |text: &str| match backward(text).outputs(&layout(text, "y x")) {
        Err(Error::Spec(SpecError::Formula(error))) => error,
        other => panic!("`{text}` gave {other:?}"),
    };
    for (marked, what) in [
        ("y = x / «amax(x)»", "`amax`"),
        ("y = x / «amax(x, 16)»", "`amax`"),
        ("y = x * «ceil_pow2(var(x))»", "`ceil_pow2`"),
        ("y = «norm(x) as i8» * 2", "i8"),
        ("«y» = norm(x) as f8e4m3", "quantized"),
    ] {
        assert_blames(marked, what, error_of);
        assert_blames(
            marked,
            "has no gradient, and one is asked for through it; give the gradients of other",
            error_of,
        );
    }
}

#[test]
fn what_has_no_gradient_may_lie_beside_the_way() {
    for text in ["y = norm(x) / amax(w)", "y = norm(x); q = (y / amax(y)) as i8", "y = if amax(x) > 1 { x } else { 0 }"]
    {
        assert_eq!(backward(text).outputs(&layout(text, "y x")).unwrap(), [("dx".to_owned(), F32, vec![2, 32])]);
    }
}

#[test]
fn in_the_layout() {
    let says = |text: &str, layout: Layout, message: &str| {
        assert_eq!(backward(text).outputs(&layout).unwrap_err().to_string(), message);
    };
    let text = "y = norm(x) * w";
    let all = || layout(text, "y x w");
    says(text, all().input("w", U8, &[32]), "w has no gradient, since it is a mask; leave that out");
    says(text, all().scalar("w"), "w has no gradient, since it is a scalar; make it a tensor");
    says(text, all().gradient("x", F64), "dx cannot be f64; use f16, bf16 or f32");
    says(text, all().gradient("y", I8), "dy cannot be i8; use f16, bf16 or f32");
    let unknown = "b is not part of the operation, which has x, w, y; leave it out, or correct its name";
    says(text, all().gradient("b", F32), unknown);
    says(text, all().input("w", F32, &[32]).strides_of("dw", &[2]), "dw is always dense; give it no strides");
    says(text, all().saved().strides_of("saved", &[4, 4, 1]), "saved is always dense; give it no strides");
    let overlap = "dx has strides that make its elements overlap; let each stride step over the axes with smaller ones";
    says(text, all().strides_of("dx", &[0, 1]), overlap);
    says(text, all().strides_of("dy", &[1]), "dy has 2 axes but 1 strides; give one stride for each axis");

    let both = "the backward step needs the gradient of an output and that of an input in the layout";
    says(text, layout(text, "x w"), both);
    says(text, layout(text, "y"), both);
    let taken = "is a name in the text, and also one that the gradient needs; rename it in the text";
    for name in ["dx", "dy", "saved"] {
        let text = &format!("y = norm(x) * {name}");
        says(text, layout(text, "y x").saved(), &format!("{name} {taken}"));
    }
}

#[test]
fn nineteen_names_have_gradients_and_twenty_do_not() {
    let outputs = |inputs: usize| {
        let terms: String = (1..inputs).map(|number| format!(" + x{number}")).collect();
        let text = format!("y = norm(x{terms})");
        backward(&text).outputs(&layout(&text, &format!("y x{}", terms.replace(" +", ""))))
    };
    assert_eq!(outputs(18).unwrap().len(), 18);
    let message = "a gradient needs a formula with at most 19 inputs and outputs; split it";
    assert_eq!(outputs(19).unwrap_err().to_string(), message);
}

#[test]
fn in_the_call() {
    let text = "sum = x + h; y = rms(sum)";
    let prepared = backward(text).prepare(&Cpu, &layout(text, "y x").saved()).unwrap();
    let (formula, ones, mut dx) = (text.parse().unwrap(), [1f32; 64], [7f32; 64]);
    for missing in ["sum", "saved", "dy"] {
        let passed = ["x", "h", "sum", "saved", "dy"].into_iter().filter(|&name| name != missing);
        let args = passed.fold(Args::of(&formula), |args, name| args.input(name, &ones));
        let error = prepared.run(args.output("dx", &mut dx)).unwrap_err();
        assert_eq!(error, Error::Argument { name: missing.to_owned(), flaw: Flaw::Missing });
    }
    let mut dh = [7f32; 64];
    let args = ["sum", "saved", "dy"].into_iter().fold(Args::of(&formula), |args, name| args.input(name, &ones));
    let error = prepared.run(args.output("dx", &mut dx).output("dh", &mut dh)).unwrap_err();
    assert!(error.to_string().starts_with("dh is not part of the operation"), "{error}");
    assert_eq!([dx, dh], [[7.0; 64]; 2]);
}
