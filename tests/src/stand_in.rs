//! Builds the stand-in for the driver, whose source is `tests/driver/stand_in.rs`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::process;

/// The runtime asks for the first, and cudarc tries the second before it.
pub const NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

/// A folder under `scratch` with the stand-in under both names. `functions` is `least`, `green` or `memory`.
pub fn build(scratch: &str, functions: &str) -> PathBuf {
    let (folder, build) = (Path::new(scratch).join(functions), tempfile::tempdir_in(scratch).unwrap());
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Dwarnings", "--cfg", functions]);
    rustc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/driver/stand_in.rs"));
    let (built, text) = process::outcome(rustc.arg("-o").arg(build.path().join(NAMES[0])));
    assert!(built, "{text}");
    std::os::unix::fs::symlink(NAMES[0], build.path().join(NAMES[1])).unwrap();
    // Renaming leaves another process that has it loaded undisturbed.
    fs::create_dir_all(&folder).unwrap();
    NAMES.iter().for_each(|name| fs::rename(build.path().join(name), folder.join(name)).unwrap());
    folder
}
