//! `mvnorm`: runs, prints and times normalization kernels.

mod bench;
mod check;
mod declared;
mod device;
mod emit;
mod files;
mod job;
mod names;
mod options;
mod passes;
mod random;
mod roles;
mod run;
mod sets;
mod tensor;
mod written;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// LayerNorm, RMSNorm, GroupNorm, InstanceNorm and formulas around them, on NVIDIA GPUs and the CPU.
#[derive(Parser)]
#[command(name = "mvnorm", version)]
enum Command {
    /// Normalize a .npy or .safetensors file, or random data
    Run(run::Run),
    /// Print the PTX of every kernel that a GPU would get; needs no GPU
    Emit(emit::Emit),
    /// Time the operation on a GPU, beside a copy of the same bytes
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(command) => command.execute(),
        Command::Emit(command) => command.execute(),
        Command::Bench(command) => command.execute(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tell(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Writes a line to stderr. If that fails, there is nobody left to tell.
fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes to stdout, whose reader may well stop early, as `head` does.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match write!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}
