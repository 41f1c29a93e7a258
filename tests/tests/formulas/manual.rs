//! What the manual's page on formulas says is so.

use mvn_runtime::Formula;
use mvn_tests::formula::{ACCURACY, Given, run};

use crate::mistakes::parse_error;
use crate::on_every_device;

const PAGE: &str = include_str!("../../../docs/formulas.md");

/// The cells of each row of the first table under a heading.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    let lines = PAGE.lines().skip_while(|line| *line != heading).skip_while(|line| !line.starts_with('|'));
    let rows = lines.take_while(|line| line.starts_with('|')).skip(2);
    rows.map(|row| row.split('|').skip(1).map(|cell| cell.trim().trim_matches('`')).collect()).collect()
}

#[test]
fn it_states_the_errors_that_the_tests_allow() {
    let rows = table("## Accuracy");
    for (function, ulps, on_top) in ACCURACY {
        let row = rows.iter().find(|row| row[0] == function.name()).expect("each function has a row");
        assert_eq!((row[1].parse(), row[2]), (Ok(ulps), on_top), "{function:?}");
    }
}

#[test]
fn its_mistake_reads_as_shown() {
    let message = parse_error("y = rms(x) * sillu(gate)").to_string();
    assert!(PAGE.contains(&message), "{message}");
}

/// By DirectML's definitions, with its parameters in their order.
fn directml(name: &str, v: f64, a: f64, b: f64) -> f64 {
    match name {
        "CELU" => v.max(0.0) + (a * ((v / a).exp() - 1.0)).min(0.0),
        "ELU" if v < 0.0 => a * (v.exp() - 1.0),
        "LEAKY_RELU" if v < 0.0 => a * v,
        "ELU" | "LEAKY_RELU" | "IDENTITY" => v,
        "HARD_SIGMOID" => (a * v + b).clamp(0.0, 1.0),
        "LINEAR" => a * v + b,
        "PARAMETRIC_SOFTPLUS" => a * (1.0 + (b * v).exp()).ln(),
        "RELU" => v.max(0.0),
        "SCALED_ELU" => b * if v > 0.0 { v } else { a * v.exp() - a },
        "SCALED_TANH" => a * (b * v).tanh(),
        "SHRINK" if v.abs() > b => v - a * v.signum(),
        "THRESHOLDED_RELU" if v > a => v,
        "SHRINK" | "THRESHOLDED_RELU" => 0.0,
        "SIGMOID" => 1.0 / (1.0 + (-v).exp()),
        "SOFTPLUS" => (1.0 + (a * v).exp()).ln() / a,
        "SOFTSIGN" => v / (1.0 + v.abs()),
        "TANH" => v.tanh(),
        _ => panic!("DirectML fuses no {name}"),
    }
}

#[test]
fn its_directml_activations_are_those() {
    let rows = table("## DirectML's activations");
    assert!(rows.len() == 16 && rows.is_sorted_by(|a, b| a[0] < b[0]));
    let (a, b) = (1.25, 0.75);
    // The last scale is 0, so that v is the bias there, and meets each threshold exactly.
    let x: Vec<_> = (0..64).map(|at| ((at * 37 % 64) as f32).powi(2)).collect();
    let scale = [[3.0; 60].as_slice(), &[0.0; 4]].concat();
    let bias = [[-0.5; 60].as_slice(), &[a, b, -b, 0.0]].concat();
    for row in rows {
        let text = format!("v = norm(x) * scale + bias; y = {}", row[1]);
        let formula: Formula = text.parse().unwrap();
        let tensors =
            [("x", &x), ("scale", &scale), ("bias", &bias)].map(|(name, it)| (name, Given::Tensor(&[64], it)));
        let scalar = |name| (name, Given::Scalar(if matches!(name, "alpha" | "steepness" | "shift") { a } else { b }));
        let inputs: Vec<_> = tensors.into_iter().chain(formula.inputs().skip(3).map(scalar)).collect();
        on_every_device(|device| {
            let outputs = run(device, &text, &inputs).unwrap();
            for (&v, &y) in outputs["v"].iter().zip(&outputs["y"]) {
                let wanted = directml(row[0], v, a.into(), b.into());
                assert!((y - wanted).abs() <= 1e-6 * (1.0 + wanted.abs()), "{} of {v} is {y}, not {wanted}", row[0]);
            }
        });
    }
}
