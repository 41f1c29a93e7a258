#!/usr/bin/env bash
# Builds the native module into python/mvnorm, so that python/ can be imported from or copied to a machine without Rust.
# Unlike a wheel, it has the benchmark's launcher on raw pointers.
set -euo pipefail
cd "$(dirname "$0")"
cargo build --release -p mvn-python --features bench
install "${CARGO_TARGET_DIR:-../../target}/release/libmvnorm_native.so" python/mvnorm/_native.abi3.so
