//! Measurements behind the planner and the documented host costs. All but `fit` need a GPU.
#![allow(unsafe_code)]

mod draw;
mod fit;
mod host;
mod label;
mod matmul;
mod neighbours;
mod record;
mod search;
mod shapes;
mod suite;
mod sweep;
mod timer;

use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use mvn_runtime::cudarc::driver::CudaContext;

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
    /// Fits the cost model to the times that `search` has recorded.
    Fit(fit::Options),
    /// Times each case's generation and first call, and a launch beside a bare one. Set CUDA_CACHE_DISABLE=1.
    Host(suite::Selection),
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Search { cases, options } => search::search(&gpu()?, &cases.load()?, &options),
        Command::Sweep(options) => sweep::sweep(&gpu()?, &options),
        Command::Fit(options) => fit::fit(&options),
        Command::Host(cases) => host::report(&gpu()?, &cases.load()?),
    }
}

fn gpu() -> Result<Arc<CudaContext>> {
    let context = mvn_runtime::cuda::open(0)?;
    // SAFETY: each buffer here is used on one stream only.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}
