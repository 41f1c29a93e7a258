//! How the runtime treats the driver, with a stand-in for it. Each test runs again in a process that loads the stand-in.

#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code)]

mod calls;
mod contexts;
mod failures;
mod graphs;
mod harness;
mod packed;
mod resources;
