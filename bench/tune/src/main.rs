//! Measurements behind the planner's rules and the documented host costs. All of them need a GPU.
#![allow(unsafe_code)]

mod candidates;
mod host;
mod label;
mod neighbours;
mod search;
mod shapes;
mod suite;
mod sweep;
mod timer;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Times the planner's choice for each case, and searches for a faster one.
    Search {
        #[command(flatten)]
        cases: suite::Selection,
        #[command(flatten)]
        options: search::Options,
    },
    /// Times the planner's choice on thousands of shapes, and fails if a large tensor is far slower than a copy.
    Sweep(sweep::Options),
    /// Times each case's generation and first call, and a launch beside a bare one. Set CUDA_CACHE_DISABLE=1.
    Host(suite::Selection),
}

fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    let context = mvn_runtime::cuda::open(0)?;
    // SAFETY: each buffer here is used on one stream only.
    unsafe { context.disable_event_tracking() };
    match command {
        Command::Search { cases, options } => search::search(&context, &cases.load()?, &options),
        Command::Sweep(options) => sweep::sweep(&context, &options),
        Command::Host(cases) => host::report(&context, &cases.load()?),
    }
}
