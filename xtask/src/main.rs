//! Development tasks.

mod command;
mod package;
mod test;
mod workspace;

use std::path::Path;

use anyhow::{Context, Result, bail};

const USAGE: &str = "usage:
    cargo xtask test [rust] [python] [candle]    the tests that need no GPU: those parts, or else all
    cargo xtask package                          packages the crates, and tries them from outside the checkout";

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask lies in the workspace")?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => test::test(root, &test::PARTS),
        ["test", ref parts @ ..] if parts.iter().all(|part| test::PARTS.contains(part)) => test::test(root, parts),
        ["package"] => package::package(root),
        _ => bail!(USAGE),
    }
}
