//! Builds the stand-in, and reads its counters.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use mvn_runtime::cudarc::driver::sys;
use mvn_tests::process;

/// The runtime asks for the first, and cudarc tries the second before it.
const NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

/// A folder with the stand-in under both names.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    let (source, build) =
        (Path::new(file!()).with_file_name("stand_in.rs"), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Dwarnings"]).arg(source);
    let (built, text) = process::outcome(rustc.arg("-o").arg(build.path().join(NAMES[0])));
    assert!(built, "{text}");
    std::os::unix::fs::symlink(NAMES[0], build.path().join(NAMES[1])).unwrap();
    // Renaming leaves another process that has it loaded undisturbed.
    fs::create_dir_all(&folder).unwrap();
    NAMES.iter().for_each(|name| fs::rename(build.path().join(name), folder.join(name)).unwrap());
    folder
});

/// Runs `test` in a process whose driver is the stand-in, with these variables set.
pub fn with_stand_in(settings: &[(&str, u32)], test: impl FnOnce()) {
    if process::is_child() {
        return test();
    }
    let settings = settings.iter().map(|(name, value)| (name, value.to_string()));
    process::passes(process::rerun(&[]).env("LD_LIBRARY_PATH", &*FOLDER).envs(settings));
}

/// Runs `test` in a process that finds an empty file for the driver, even on a machine that has one.
pub fn without_a_driver(test: impl FnOnce()) {
    if process::is_child() {
        return test();
    }
    let folder = tempfile::tempdir().unwrap();
    NAMES.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
    process::passes(process::rerun(&[]).env("LD_LIBRARY_PATH", folder.path()));
}

/// What the stand-in has been asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub loads: usize,
    pub unloads: usize,
    pub launches: usize,
}

impl Counts {
    pub fn now() -> Self {
        // SAFETY: the library is the stand-in, whose symbol has this type, and it is never unloaded.
        let counts = unsafe { *sys::culib().get::<&[AtomicUsize; 3]>("COUNTS").unwrap() };
        let [loads, unloads, launches] = counts.each_ref().map(|count| count.load(Relaxed));
        Self { loads, unloads, launches }
    }
}
