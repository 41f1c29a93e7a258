//! NVIDIA's assembler accepts every kernel of the matrix, and finds registers for all its values.

use std::collections::HashSet;
use std::process::Command;

use mvn_codegen::Variant;
use mvn_codegen::ptx::print_module;
use mvn_snapshots::{gallery, matrix};
use rayon::prelude::*;

const TARGETS: [u32; 6] = [75, 80, 89, 90, 100, 120];

/// What ptxas says of a module. Warnings, spills among them, are errors.
fn assemble(ptx: &str, sm: u32) -> Result<(), String> {
    let ptxas = std::env::var_os("PTXAS").expect("set PTXAS to the path of ptxas, or run `cargo xtask test`");
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("module.ptx"), folder.path().join("module.cubin"));
    std::fs::write(&input, ptx).unwrap();
    let mut command = Command::new(&ptxas);
    command.args(["--warn-on-spills", "--warn-on-local-memory-usage", &format!("--gpu-name=sm_{sm}")]);
    let said = command.arg(input).arg("-o").arg(output).output().unwrap_or_else(|error| panic!("{ptxas:?}: {error}"));
    let log = String::from_utf8_lossy(&[said.stdout, said.stderr].concat()).into_owned();
    if said.status.success() && log.is_empty() { Ok(()) } else { Err(format!("{}\n{log}", said.status)) }
}

#[test]
#[ignore = "needs ptxas"]
fn every_variant_assembles_without_spills() {
    // Plans have many kernels in common, and each is assembled once.
    let (mut modules, mut seen) = (Vec::new(), HashSet::new());
    for case in matrix() {
        for (sm, plan) in TARGETS.into_iter().filter_map(|sm| Some((sm, case.plan(sm)?))) {
            let mut kernels: Vec<_> = plan.variants().iter().map(Variant::generate).collect();
            kernels.retain(|kernel| seen.insert(print_module(sm, [kernel])));
            modules.extend((!kernels.is_empty()).then(|| (case.name.clone(), sm, print_module(sm, &kernels))));
        }
    }
    for sample in gallery() {
        modules.push((sample.case.name.clone(), sample.sm, print_module(sample.sm, &sample.kernels())));
    }
    let failure = |(name, sm, ptx): &(String, u32, String)| {
        assemble(ptx, *sm).err().map(|log| format!("{name} on sm_{sm}: {log}"))
    };
    let failures: Vec<_> = modules.par_iter().with_max_len(1).filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} modules failed:\n{}", failures.len(), modules.len(), failures.concat());
}

#[test]
#[ignore = "needs ptxas"]
fn a_spill_is_noticed() {
    let case = matrix().into_iter().find(|case| case.name == "wide").unwrap();
    let ptx = case.plan(90).unwrap().ptx(&case.problem());
    let starved = ptx.replace("\n.reqntid", "\n.maxnreg 24\n.reqntid");
    assert!(assemble(&starved, 90).unwrap_err().contains("spilled"));
}
