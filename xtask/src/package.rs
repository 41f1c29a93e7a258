//! `cargo xtask package`: packages the published crates, and uses them as a newcomer would. All must be committed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::command::{cargo, command, output, run};

const PUBLISHED: [&str; 5] = ["mvn-codegen", "mvn-macros", "mvn-sim", "mvn-runtime", "mvn-cli"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What one use of the macro may add to a debug build.
const MACRO_BUDGET: Duration = Duration::from_millis(300);

/// The README's kernel, some whose plans have many more kernels, and formulas of real models.
const MACRO_USES: [&str; 11] = [
    "norm: rms, dtype: bf16, len: 4096, scale: true",
    "norm: layer, dtype: f16, len: 4096, scale: true, bias: true, step: backward",
    "norm: layer, dtype: f16, len: _, scale: true, bias: true",
    "norm: group, groups: 32, dtype: f16, shape: [_, 64, 64, 320], channel_axis: -1, scale: true, bias: true, activation: silu",
    "norm: group, groups: 32, dtype: f16, shape: [_, 64, 64, 320], channel_axis: -1, scale: true, bias: true, activation: silu, step: backward",
    "norm: group, groups: 32, dtype: f16, shape: [_, 320, _], scale: true, bias: true, activation: silu",
    "formula: { sum = h + x; y = rms(sum) * w }, dtype: bf16, len: 4096, inputs: { w: [4096] }, saved: true, step: backward",
    "formula: { sum = h + gate * x; y = norm(sum) * (1 + scale) + shift }, dtype: bf16, shape: [_, 4096, 3072], \
     inputs: { gate: [_, 1, 3072], scale: [_, 1, 3072], shift: [_, 1, 3072] }",
    "formula: { sum = h + (rms(x) * (1 + a)) as bf16; y = rms(sum) * (1 + b) }, dtype: bf16, len: 3584, \
     inputs: { a: [3584], b: [3584] }",
    "formula: { let n = (rms(x) * w) as bf16; s = max(amax(n, 128), 1e-4) / 448; q = (n / s) as f8e4m3 }, \
     dtype: bf16, len: 7168, inputs: { w: [7168] }",
    "formula: { y = silu(norm(x + conv_bias + time) * scale + bias) }, groups: 32, channel_axis: -1, dtype: bf16, \
     shape: [_, 128, 128, 320], inputs: { conv_bias: [320], time: [_, 1, 1, 320], scale: [320], bias: [320] }",
];

pub fn package(root: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User { folder: folder.path(), target: root.join("target/xtask/user"), example: readme_example(root)? };

    let url = format!("file://{}", root.display());
    let commit = output(&mut command("git", root, &["rev-parse", "HEAD"]))?;
    user.run_example("from-git", &format!("{{ git = {url:?}, rev = {commit:?} }}"))?;
    user.install(&["--git", &url, "--rev", &commit, "mvn-cli"])?;

    fs::create_dir(user.folder.join(".cargo"))?;
    fs::write(user.folder.join(".cargo/config.toml"), unpack(root, user.folder)?)?;
    let program = user.run_example("from-packages", &format!("{VERSION:?}"))?;
    user.install(&["--path", &format!("mvn-cli-{VERSION}")])?;
    // It is a workspace of its own, which needs the runtime's package. A clone spares the checkout's lock file.
    run(&mut command("git", user.folder, &["clone", "--quiet", &url, "clone"]))?;
    run(&mut user.cargo(&user.folder.join("clone/bindings/candle"), &["package", "--no-verify", "--allow-dirty"]))?;
    user.time_macro(&program)
}

/// The README's whole program.
fn readme_example(root: &Path) -> Result<String> {
    let readme = fs::read_to_string(root.join("README.md"))?;
    let mut examples = readme.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next());
    Ok(examples.find(|example| example.contains("fn main")).context("the README has no program")?.to_owned())
}

/// Packages the crates and unpacks them in `folder`. Gives the configuration that has cargo take them for the registry's.
fn unpack(root: &Path, folder: &Path) -> Result<String> {
    // cargo takes packages for unchanging, so in a folder that it had used before it would build their old contents.
    let target = folder.join("packaged");
    run(cargo(root, &["package", "--target-dir"])
        .arg(&target)
        .args(PUBLISHED.map(|name| format!("--package={name}"))))?;
    let mut patches = "[patch.crates-io]\n".to_owned();
    for name in PUBLISHED {
        let unpacked = format!("{name}-{VERSION}");
        // With -m the files are new, so that no earlier build passes for theirs.
        run(command("tar", folder, &["-xmzf"]).arg(target.join(format!("package/{unpacked}.crate"))))?;
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
            let packed =
                fs::read(folder.join(&unpacked).join(file)).with_context(|| format!("{name} has no {file}"))?;
            ensure!(packed == fs::read(root.join(file))?, "{name} has another {file}");
        }
        if name != "mvn-cli" {
            patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
        }
    }
    Ok(patches)
}

/// Someone in a folder outside the checkout, who has none of its settings or locked versions.
struct User<'a> {
    folder: &'a Path,
    /// Kept from run to run, to spare compiling other people's crates.
    target: PathBuf,
    example: String,
}

impl User<'_> {
    fn cargo(&self, folder: &Path, arguments: &[&str]) -> Command {
        let mut command = cargo(folder, arguments);
        command.env("CARGO_TARGET_DIR", &self.target);
        command
    }

    /// Gives the folder of a new program that takes the runtime from `source`.
    fn run_example(&self, name: &str, source: &str) -> Result<PathBuf> {
        let program = self.folder.join(name);
        fs::create_dir_all(program.join("src"))?;
        let manifest =
            format!("[package]\nname = {name:?}\nedition = \"2024\"\n[dependencies]\nmvn-runtime = {source}\n");
        fs::write(program.join("Cargo.toml"), manifest)?;
        fs::write(program.join("src/main.rs"), &self.example)?;
        run(&mut self.cargo(&program, &["run"]))?;
        Ok(program)
    }

    fn install(&self, source: &[&str]) -> Result<()> {
        run(self.cargo(self.folder, &["install", "--debug", "--force", "--root", "."]).args(source))?;
        run(&mut command(
            self.folder.join("bin/mvnorm"),
            self.folder,
            &["run", "--random", "64,4096", "--dtype", "f16"],
        ))
    }

    /// Compares the quickest builds with and without each use. They alternate, so that other load falls on both.
    fn time_macro(&self, program: &Path) -> Result<()> {
        for keys in MACRO_USES {
            let kernel = format!("mvn_kernel! {{ pub struct Kernel {{ {keys} }} }} drop(Kernel::load(&context));");
            let (mut with, mut without) = (Duration::MAX, Duration::MAX);
            for _ in 0..10 {
                without = without.min(self.time_build(program, "")?);
                with = with.min(self.time_build(program, &kernel)?);
            }
            let added = with.saturating_sub(without);
            println!("{added:.0?} more for `{keys}`");
            ensure!(added < MACRO_BUDGET, "one use of the macro may add {MACRO_BUDGET:?} to a debug build");
        }
        Ok(())
    }

    /// Builds, from nothing but its dependencies, a program that uses the runtime and then has `statements`.
    fn time_build(&self, program: &Path, statements: &str) -> Result<Duration> {
        let open = "let context = cuda::open(0).unwrap();";
        let prepare = "drop(Norm::rms().prepare(&context, &Layout::new(DType::F32, &[1])));";
        let source = format!("use mvn_runtime::*; fn main() {{ {open} {prepare} {statements} }}");
        fs::write(program.join("src/main.rs"), source)?;
        fs::remove_dir_all(self.target.join("debug/incremental"))?;
        let start = Instant::now();
        run(&mut self.cargo(program, &["build", "--quiet"]))?;
        Ok(start.elapsed())
    }
}
