//! The tests of the Rust workspace, with those that need ptxas or ONNX's cases.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::command::{cargo, run};

/// The wheel that has ptxas. This version knows sm_70 to sm_120.
const WHEEL: &str = "nvidia-cuda-nvcc-cu12==12.9.86";

/// ONNX's cases are not part of the repository.
pub fn has_onnx_cases() -> bool {
    env::var_os("MVN_ONNX_VECTORS").is_some()
}

pub fn test(root: &Path) -> Result<()> {
    let scratch = root.join("target/xtask");
    fs::create_dir_all(&scratch)?;
    let ptxas = ptxas(&scratch)?;

    // insta appends the path of each snapshot that a test compares.
    let references = scratch.join("snapshot-references");
    fs::write(&references, "")?;
    run(cargo_test(root).arg("--no-fail-fast").env("INSTA_SNAPSHOT_REFERENCES_FILE", &references))?;
    let unreferenced = unreferenced_snapshots(root, &fs::read_to_string(references)?)?;
    ensure!(unreferenced.is_empty(), "no test refers to these snapshots; delete them: {unreferenced:#?}");

    if has_onnx_cases() {
        run(cargo_test(root).args(["--test", "host", "--", "--ignored", "onnx"]))?;
    }
    run(cargo_test(root).args(["--test", "ptxas", "--", "--ignored"]).env("PTXAS", ptxas))
}

fn cargo_test(root: &Path) -> Command {
    cargo(root, &["test", "--workspace", "--locked"])
}

/// The one that `PTXAS` names, or else the wheel's, which is fetched once.
fn ptxas(scratch: &Path) -> Result<PathBuf> {
    if let Some(path) = env::var_os("PTXAS") {
        return fs::canonicalize(&path).with_context(|| format!("PTXAS is {path:?}"));
    }
    let folder = scratch.join(WHEEL.replace("==", "-"));
    let ptxas = folder.join("nvidia/cuda_nvcc/bin/ptxas").with_extension(env::consts::EXE_EXTENSION);
    if !ptxas.exists() {
        let mut pip = Command::new(if cfg!(windows) { "python" } else { "python3" });
        pip.args(["-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--only-binary=:all:", WHEEL]);
        run(pip.arg("--target").arg(&folder))
            .context("could not fetch ptxas; install pip, or set PTXAS to its path")?;
    }
    Ok(ptxas)
}

/// The snapshots under `root` that no line of `references` names.
fn unreferenced_snapshots(root: &Path, references: &str) -> Result<Vec<PathBuf>> {
    let referenced: HashSet<_> = references.lines().filter_map(|line| fs::canonicalize(line).ok()).collect();
    let (mut folders, mut unreferenced) = (vec![root.canonicalize()?], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if entry.file_type()?.is_dir() && name != "target" && !name.starts_with('.') {
                folders.push(path);
            } else if name.ends_with(".snap") && !referenced.contains(&path) {
                unreferenced.push(path);
            }
        }
    }
    Ok(unreferenced)
}

#[test]
fn only_a_snapshot_that_nothing_names_is_reported() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path().canonicalize()?;
    for file in ["kernels/used.snap", "kernels/stale.snap", "kernels/notes.md", "target/built.snap"] {
        fs::create_dir_all(root.join(file).with_file_name(""))?;
        fs::write(root.join(file), "")?;
    }
    let references = root.join("target/../kernels/used.snap").display().to_string();
    assert_eq!(unreferenced_snapshots(&root, &references)?, [root.join("kernels/stale.snap")]);
    Ok(())
}
