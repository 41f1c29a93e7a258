//! For tests that need a process of their own: to load another driver, to run under a tool, or to watch its memory.

use std::env;
use std::ffi::OsString;
use std::process::Command;

/// Set in a process that runs one test for another.
const CHILD: &str = "MVN_TEST_CHILD";

/// Whether this process was started by [`rerun`].
pub fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// A command that runs the calling test alone, under `tool` and its arguments if there are any.
pub fn rerun(tool: &[&str]) -> Command {
    let program = env::current_exe().expect("the tests have a path");
    let mut words = tool.iter().map(OsString::from).chain([program.into()]);
    let mut command = Command::new(words.next().expect("there is a program"));
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    command.args(words).args(["--exact", &test, "--include-ignored", "--nocapture"]).env(CHILD, "1");
    command
}

/// Runs a command to its end, and gives whether it succeeded and all that it printed.
pub fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap_or_else(|error| panic!("could not start {command:?}: {error}"));
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Runs a command from [`rerun`], whose test must pass, and gives all that it printed.
pub fn passes(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(succeeded && text.contains("ok. 1 passed"), "{command:?} failed:\n{text}");
    text
}

/// The bytes that the process has from `malloc`, the driver's included. Unlike its resident size, this is exact.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn heap_bytes() -> usize {
    // SAFETY: it only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}
