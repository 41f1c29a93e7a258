//! No text makes the parser or the planner panic, or overflows a small stack.

use mvn_runtime::{DType, Formula, Gpu, Layout, Norm, SpecError};
use mvn_tests::formula;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const STACK_BYTES: usize = 256 << 10;

const PIECES: &str = "let if else as = ; , ( ) ( ) { } + - * / < <= == != ! & . : # // /* */ ** x y in0 out0 _ é γ 0 1 3 16 \
                      128 .5 1. 1e 1e-6 1e+ 1e99 0x1 1_0 2f32 8388608 norm rms mean var amax rotate elu max exp f16 f32 \
                      i8 f8e4m3 norm( amax( rotate( , \n \r \t \0 \u{feff} \u{2028} ٣ 𝑥";

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(test).unwrap().join().unwrap();
}

/// A mistake must lie within the text. A text without one is held against a layout.
fn try_text(text: &str) -> Option<(Norm, Layout)> {
    match text.parse::<Formula>() {
        Ok(formula) => {
            let describe = |layout: Layout, name| layout.input(name, DType::F16, &[3, 3840]);
            let (norm, layout) = (Norm::layer().formula(&formula), formula.inputs().fold(Layout::default(), describe));
            norm.outputs(&layout).is_ok().then_some((norm, layout))
        }
        Err(SpecError::Formula(error)) => {
            assert!(text.get(error.range()).is_some() && error.to_string().len() < 600, "{error}, in {text:?}");
            None
        }
        Err(other) => panic!("{other}, in {text:?}"),
    }
}

#[test]
fn any_pieces_in_any_order() {
    on_a_small_stack(|| {
        let (rng, pieces) = (&mut SmallRng::seed_from_u64(1), PIECES.split(' ').collect::<Vec<_>>());
        for round in 0..30_000 {
            let drawn: Vec<_> = (0..rng.random_range(0..12)).map(|_| *pieces.choose(rng).unwrap()).collect();
            try_text(&(["", "y = ", "y = norm(x) * "][round % 3].to_owned() + &drawn.join(["", " "][round % 2])));
        }
    });
}

#[test]
fn formulas_with_a_few_edits() {
    let texts: Vec<_> = formula::on_specimens(0..200).iter().map(|case| case.formula.to_string()).collect();
    on_a_small_stack(move || {
        let (rng, pieces) = (&mut SmallRng::seed_from_u64(2), PIECES.split(' ').collect::<Vec<_>>());
        let mut accepted = 0;
        for text in texts.iter().cycle().take(8000) {
            let own: Vec<_> = text.split_inclusive([' ', '(']).collect();
            let mut edited = own.clone();
            for _ in 0..rng.random_range(1..3) {
                let (at, source) = (rng.random_range(0..edited.len()), *[&own, &pieces].choose(rng).unwrap());
                let replacement = source.choose(rng).copied().filter(|_| rng.random_bool(0.8));
                edited.splice(at..at + rng.random_range(0..2), replacement);
            }
            if let Some((norm, layout)) = try_text(&edited.concat()) {
                accepted += 1;
                if accepted % 50 == 0 {
                    norm.ptx(&Gpu::H100, &layout).unwrap();
                }
            }
        }
        assert!(accepted > 500, "only {accepted} edited texts got past the parser");
    });
}

#[test]
fn nesting_and_chains_of_any_length() {
    on_a_small_stack(|| {
        let wrappers = [
            ("(", ")"),
            ("-", ""),
            ("abs(", ")"),
            ("max(x, 1 + 2 * ", ")"),
            ("if ", " < 0 { x } else { 1 }"),
            ("if (", " < 0) { x } else { 1 }"),
            ("if x < 0 { ", " } else { 1 }"),
            ("if x < 0 { 1 } else ", ""),
            ("", " as f16 as bf16"),
            ("x + ", ""),
            ("norm(", ")"),
        ];
        for (open, close) in wrappers {
            let accepted = [2, 60, 64, 65, 200, 1000, 30_000, 1_000_000].map(|depth| {
                let inside = "if x < 1 { norm(x) } else { x }";
                try_text(&format!("y = {}{inside}", open.repeat(depth)));
                try_text(&format!("y = {}{inside}{}", open.repeat(depth), close.repeat(depth))).is_some()
            });
            assert!(accepted[0] && !accepted[5..].contains(&true), "`{open}x{close}`: {accepted:?}");
        }
    });
}
