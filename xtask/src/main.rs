//! Development tasks.

mod command;
mod package;
mod test;

use std::path::Path;

use anyhow::{Context, Result, bail};

const USAGE: &str = "usage:
    cargo xtask test       every test that needs no GPU
    cargo xtask package    packages the crates, and tries them from outside the checkout";

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask lies in the workspace")?;
    match std::env::args().skip(1).collect::<Vec<_>>().join(" ").as_str() {
        "test" => test::test(root),
        "package" => package::package(root),
        _ => bail!(USAGE),
    }
}
