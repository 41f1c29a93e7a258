//! `cargo xtask test`: every test that needs no GPU.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::command::{cargo, command, run, run_beside};
use crate::workspace;

pub const PARTS: [&str; 3] = ["rust", "python", "candle"];

/// Runs all of `parts`, even if one fails, and ends with a line for each.
pub fn test(root: &Path, parts: &[&str]) -> Result<()> {
    let wants = |part| parts.contains(&part);
    let in_cargo = || {
        let candle = || run(&mut cargo(&root.join("bindings/candle"), &["test", "--locked"]));
        (wants("rust").then(|| workspace::test(root)), wants("candle").then(candle))
    };
    // Python's tests take long on about one core, which leaves the others to the rest.
    let mut python = command("bash", root, &["bindings/python/test.sh"]);
    let (python, (rust, candle)) = match (wants("python"), wants("rust") || wants("candle")) {
        (true, true) => {
            let (python, others) = run_beside(&mut python, in_cargo);
            (Some(python), others)
        }
        (has_python, _) => (has_python.then(|| run(&mut python)), in_cargo()),
    };

    let outcomes = [rust, python, candle];
    for (part, outcome) in PARTS.iter().zip(&outcomes) {
        match outcome {
            Some(Ok(())) => println!("{part}: passed"),
            Some(Err(error)) => println!("{part}: FAILED: {error:#}"),
            None => {}
        }
    }
    if wants("rust") && !workspace::has_onnx_cases() {
        println!("ONNX's cases were skipped, since MVN_ONNX_VECTORS is not set; see docs/testing.md");
    }
    ensure!(outcomes.iter().flatten().all(Result::is_ok), "some tests failed");
    Ok(())
}
