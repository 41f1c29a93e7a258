//! Each mistake in a text has a message that names the fix, and a place.

use mvn_runtime::{ANY, DType, Error, Formula, FormulaError, Layout, Norm, SpecError};

pub fn parse_error(text: &str) -> FormulaError {
    match text.parse::<Formula>() {
        Err(SpecError::Formula(error)) => error,
        other => panic!("`{text}` gave {other:?}"),
    }
}

/// The mistake in a text that parses, and whose only input is x.
pub fn shape_error(text: &str, norm: Norm, shape: &[usize]) -> FormulaError {
    match norm.formula(&text.parse().unwrap()).outputs(&Layout::default().input("x", DType::F32, shape)) {
        Err(Error::Spec(SpecError::Formula(error))) => error,
        other => panic!("`{text}` gave {other:?}"),
    }
}

/// The part that is at fault stands between « and ».
#[track_caller]
pub fn assert_blames(marked: &str, words: &str, error_of: impl FnOnce(&str) -> FormulaError) {
    let text = marked.replace(['«', '»'], "");
    let error = error_of(&text);
    let range = error.range();
    assert_eq!(format!("{}«{}»{}", &text[..range.start], &text[range.clone()], &text[range.end..]), marked, "{error}");
    assert!(error.message().contains(words), "`{marked}` gave: {error}");
}

#[test]
fn of_spelling() {
    for (marked, words) in [
        ("y = norm(x) «^» 2", "there are no powers"),
        ("y = norm(x) «**» 2", "there are no powers"),
        ("y = norm(x)«.»abs()", "there are no methods"),
        ("y = if x > 0 «&»& x < 1 { norm(x) } else { x }", "nest one `if` in another"),
        ("y = norm(x«[»0])", "there is no indexing"),
        ("let n«:» f32 = norm(x); y = n", "round it with `as`"),
        ("y = norm(x) «#» a note", "a comment starts with `//`"),
        ("y = norm(x) «×» w", "write the operators as `+ - * /`"),
        ("y = norm(x) «@» w", "remove it"),
        ("y = norm(x) «/*» a note", "close it with `*/`"),
        ("y = «2x» * norm(x)", "a product like `2 * x`"),
        ("y = «1.2.3» * norm(x)", "this is no number"),
        ("y = «1e39» * norm(x)", "too large for f32"),
    ] {
        assert_blames(marked, words, parse_error);
    }
}

#[test]
fn of_syntax() {
    for (marked, words) in [
        ("«2» = norm(x)", "expected a statement such as `y = norm(x)`"),
        ("norm«(»x)", "each statement names its value"),
        ("y = norm(x) «z» = x", "`;` to end the statement"),
        ("y = norm(x) *«»", "expected a number, a name, a call"),
        ("y = «+»norm(x)", "expected a number, a name, a call"),
        ("y = (norm(x)«;»", "expected an operator or `)`"),
        ("y = norm(x «x»)", "`,` or `)`"),
        ("y = norm(x) as «f64»", "f16, bf16, f32, f8e4m3, f8e5m2 or i8"),
        ("y = norm(x) «>» 0", "a comparison belongs in an `if`"),
        ("y = if m «{» norm(x) } else { x }", "as in `if mask != 0`"),
        ("y = if m > 0 «norm»(x)", "expected `{`"),
        ("y = if m > 0 { norm(x)«;» } else { x }", "expected an operator or `}`"),
        ("y = if m > 0 { norm(x) }«»", "every element needs a value"),
    ] {
        assert_blames(marked, words, parse_error);
    }
}

#[test]
fn of_calls() {
    for (marked, words) in [
        ("y = «sigmod»(norm(x))", "did you mean `sigmoid`?"),
        ("y = «cos»(norm(x))", "use one of norm, rms, mean"),
        ("y = «norm()»", "write `norm(v)` or `norm(v, ε)`"),
        ("y = «rotate(norm(x))»", "write `rotate(v, d)`"),
        ("y = «silu(norm(x), 1)»", "write `silu(v)`"),
        ("y = «elu(norm(x))»", "write `elu(v, α)`"),
        ("y = «max(norm(x))»", "write `max(a, b)`"),
        ("y = rms(x, «-1e-5»)", "ε is negative"),
        ("y = amax(x, «48»)", "16, 32, 64 or 128"),
        ("y = amax(x, «n»)", "16, 32, 64 or 128"),
        ("y = rotate(norm(x), «0»)", "a whole number from 1"),
        ("y = rotate(norm(x), «1.5»)", "a whole number from 1"),
        ("y = rotate(norm(x), «-4»)", "a whole number from 1"),
    ] {
        assert_blames(marked, words, parse_error);
    }
}

#[test]
fn of_meaning() {
    for (marked, words) in [
        ("«x» = norm(x)", "it can still run in place"),
        ("y = norm(x); «y» = rms(x)", "this name has a value already"),
        ("«»", "needs an output"),
        ("«let n = norm(x);»", "needs an output"),
        ("«y = x + 1»", "needs a reduction"),
        ("«y = mean(1)»", "needs an input"),
    ] {
        assert_blames(marked, words, parse_error);
    }
}

#[test]
fn that_only_the_shapes_show() {
    for (marked, norm, shape, words) in [
        ("y = «rotate(norm(x), 3)»", Norm::layer(), [2, 2, 16], "runs of 6 do not divide the last axis, which has 16"),
        ("y = «amax(x, 32)»", Norm::layer(), [2, 2, 48], "blocks of 32 do not divide the last axis, which has 48"),
        ("y = «amax(x, 16)»", Norm::axes(&[1]), [2, 2, 16], "add it to the axes"),
        ("y = «amax(x, 16)»", Norm::group(2).channel_axis(-1), [2, 2, 32], "which the groups cut up"),
        ("y = «amax(x, 16)»", Norm::layer(), [2, 2, ANY], "give it a size"),
        ("y = «rotate(rotate(norm(x), 2), 3)»", Norm::layer(), [2, 2, 12], "cuts across another block or run"),
        ("y = «amax(rotate(x, 24), 16)»", Norm::layer(), [2, 2, 48], "cuts across another block or run"),
    ] {
        assert_blames(marked, words, |text| shape_error(text, norm, &shape));
    }
}

#[test]
fn a_message_has_its_line_and_column_and_a_short_quote() {
    let says = |text: &str, start: &str| {
        let message = parse_error(text).to_string();
        assert!(message.starts_with(start), "{message}");
    };
    says("let γ = 2;\r\n\ty = γ * nrom(x)", "line 2, column 10 of the formula, at `nrom`: there is no such function");
    says("y = norm(x) +\n", "line 2, column 1 of the formula, at its end: expected");
    let long = format!("y = abs(x,\n{}x)", "x, ".repeat(100));
    says(&long, "line 1, column 5 of the formula, at `abs(x, x, x, x, x, x, x, x, x, x, x, x, …`: the number");
}
