//! Runs other programs.

use std::env;
use std::ffi::OsStr;
use std::io::{self, Seek};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn command(program: impl AsRef<OsStr>, folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).args(arguments);
    command
}

/// The cargo that runs this task.
pub fn cargo(folder: &Path, arguments: &[&str]) -> Command {
    command(env::var_os("CARGO").unwrap_or("cargo".into()), folder, arguments)
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs `command` while `meanwhile` does, and shows its output afterwards, so that the two do not mix.
pub fn run_beside<T>(command: &mut Command, meanwhile: impl FnOnce() -> T) -> (Result<()>, T) {
    let mut start = || {
        let log = tempfile::tempfile()?;
        Ok((command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?, log))
    };
    let started: io::Result<_> = start();
    let other = meanwhile();
    let finish = || {
        let (mut child, mut log) = started.with_context(|| format!("could not start {command:?}"))?;
        let status = child.wait()?;
        log.rewind()?;
        io::copy(&mut log, &mut io::stdout())?;
        ensure!(status.success(), "{command:?} ended with {status}");
        Ok(())
    };
    (finish(), other)
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("could not start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

#[test]
#[cfg(unix)]
fn a_failure_beside_other_work_is_not_lost() {
    let beside = |program| run_beside(&mut Command::new(program), || 7);
    assert!(matches!(beside("true"), (Ok(()), 7)));
    assert!(matches!(beside("false"), (Err(_), 7)));
    assert!(matches!(beside("/no/such/program"), (Err(_), 7)));
}
