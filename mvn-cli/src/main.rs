//! `mvnorm`: runs, prints and times normalization kernels.

mod bench;
mod call;
mod check;
mod console;
mod declared;
mod device;
mod emit;
mod files;
mod job;
mod names;
mod options;
mod random;
mod roles;
mod run;
mod sets;
mod steps;
mod tensor;
mod written;

use std::process::ExitCode;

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
            console::tell(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
