//! The gradients' bound: what it must refuse, and what it must allow.

use super::Solved;
use crate::check::bounds::T_BACKWARD;

const BLOCK: &str = "sum = h + g * x; y = silu(norm(sum) * w + b)";

impl Solved {
    fn all(&self, name: &str) -> Vec<f64> {
        (0..self.tensors[&self.operand(name).unwrap()].form.len()).map(|index| self.get(name, index)).collect()
    }

    fn fill(&mut self, name: &str, value: impl Fn(usize) -> f64) {
        (0..self.all(name).len()).for_each(|index| self.set(name, index, value(index)));
    }

    /// Whether the check passes with these values in place of a tensor's.
    fn allows_all(&mut self, name: &str, values: &[f64]) -> bool {
        let right = self.all(name);
        self.fill(name, |index| values[index]);
        let passes = self.report().passes();
        self.fill(name, |index| right[index]);
        passes
    }

    /// Gives one set a mean of nearly 10 deviations, which rounds to f32 as badly as it can.
    fn with_worst_mean(mut self) -> Self {
        let x = self.all("x");
        let (count, mean) = (x.len() as f64, x.iter().sum::<f64>() / x.len() as f64);
        self.fill("x", |index| 8.0 + 0.41 * (x[index] - mean));
        let missing = (8.0 + 0.49 * T_BACKWARD) * count - self.all("x").iter().sum::<f64>();
        self.set("x", 0, self.get("x", 0) + missing);
        self
    }
}

#[test]
fn a_gradient_that_is_slightly_off_everywhere_fails() {
    let weights = "--backward --input g:3,1 --input w:40 --input b:40";
    for (line, names, error) in [
        ("--backward --scale --bias", "dx dscale dbias", 2e-5),
        ("--backward --scale --bias --activation gelu", "dx dscale dbias", 3e-5),
        ("--backward --scale --bias --dtype bf16 --scale-dtype f32", "dscale dbias", 2e-5),
        ("--backward --dtype f16", "dx", 3e-3),
        (&format!("{weights} -- {BLOCK}"), "dh dx dw db", 4e-5),
        (&format!("{weights} -- {BLOCK}"), "dg", 1e-3),
        ("--backward --input w:40 -- y = rms(h + rotate(norm(x) * w, 4))", "dh dx dw", 1e-4),
        ("--backward -- m = mean(x); v = var(x)", "dx", 2e-5),
    ] {
        let mut solved = Solved::new(line);
        for name in names.split(' ') {
            let wrong: Vec<_> = solved.all(name).iter().map(|right| right * (1.0 + error)).collect();
            assert!(!solved.allows_all(name, &wrong), "{line}: {name}");
        }
    }
}

#[test]
fn a_gradient_that_lacks_one_set_fails() {
    for (line, names) in [
        ("--shape 2000,8 --backward --scale --bias", "dx dscale dbias"),
        ("--shape 30,8 --backward --scale --bias --dtype bf16", "dx dscale dbias"),
        (&format!("--shape 2000,8 --input dy --input g:8 --input w:8 --input b:1 -- {BLOCK}"), "dh dx dg dw db"),
    ] {
        let [mut solved, mut short] = [line; 2].map(Solved::new);
        (8..16).for_each(|index| short.set("dy", index, 0.0));
        short.solve_again();
        names.split(' ').for_each(|name| assert!(!solved.allows_all(name, &short.all(name)), "{line}: {name}"));
    }
}

/// The promise is written out here, apart from the graph. The terms cancel, and the saved mean moves them all one way.
#[test]
fn a_sum_has_the_promised_bound_and_no_more() {
    let mut solved = Solved::new("--shape 16384 --backward --scale=1 --bias=1 --epsilon 0").with_worst_mean();
    solved.fill("dy", |_| 1.0);
    solved.fill("scale", |_| 1.0);
    solved.fill("bias", |_| 0.0);
    solved.solve_again();
    let (z, of_norm) = (solved.all("y"), 1e-5 * 128.0);
    assert!(solved.get("dscale", 0).abs() > 5.0 * of_norm);
    let bound = of_norm + T_BACKWARD * z.iter().map(|z| 1.0 + z.abs()).sum::<f64>();
    assert!(solved.allows("dscale", 0, 0.99 * bound) && !solved.allows("dscale", 0, 1.01 * bound));

    solved.fill("dy", |index| if index % 2 == 0 { 1.0 } else { -1.0 });
    solved.solve_again();
    let bound = of_norm + T_BACKWARD * 16384.0;
    assert!(solved.allows("dbias", 0, 0.99 * bound) && !solved.allows("dbias", 0, 1.01 * bound));
}

/// A steep slope magnifies the rounding of the saved mean, and in gelu's tail the slope's own error is most of it.
#[test]
fn the_errors_of_a_slope_are_allowed_for() {
    for (activation, scale, bias) in [("tanh", 30.0, 0.0), ("gelu", 0.3, -6.0)] {
        let line = format!("--shape 16384 --backward --scale=1 --bias=1 --activation {activation}");
        let mut solved = Solved::new(&line).with_worst_mean();
        let x = solved.all("x");
        solved.fill("dy", |index| (x[index] - 8.0).signum());
        solved.fill("scale", |_| scale);
        solved.fill("bias", |_| bias);
        solved.solve_again();
        assert!(!solved.allows_all("dx", &vec![0.0; x.len()]), "{activation}");
    }
}

#[test]
fn only_a_rounded_normalized_value_coarsens_the_bound() {
    for (formula, is_coarse) in [("y = rms(x) as bf16 * w", true), ("y = (rms(x as bf16) * w) as bf16", false)] {
        let mut solved = Solved::new(&format!("--backward --input w:40 -- {formula}"));
        let right = solved.all("dw");
        let off_by = |error: f64| right.iter().map(|right| right * (1.0 + error)).collect::<Vec<_>>();
        assert_eq!(solved.allows_all("dw", &off_by(1e-3)), is_coarse, "{formula}");
        assert!(!solved.allows_all("dw", &off_by(2e-2)), "{formula}");
    }
}

#[test]
fn either_slope_is_right_on_a_kink_and_no_other() {
    let mut solved = Solved::new("--backward --no-mean --scale=1 --bias=3,40 --activation relu");
    let squares: f64 = (0..40).map(|index| solved.get("x", index).powi(2)).sum();
    solved.set("bias", 0, -solved.get("x", 0) / (squares / 40.0 + 1e-5).sqrt() * solved.get("scale", 0));
    solved.solve_again();
    let dy = solved.get("dy", 0);
    for (dbias, is_right) in [(0.0, true), (dy, true), (dy * 2.5, false), (dy * -1.5, false)] {
        assert_eq!(solved.allows("dbias", 0, dbias), is_right, "{dbias}");
    }
}
