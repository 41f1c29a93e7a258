//! Runs `mvnorm` as a user would. `MVNORM` names another binary to test, such as one carried to a machine with a GPU.

mod backward;
mod commands;
mod features;
mod files;
mod folder;
mod formula_gradients;
mod formulas;
mod gpu;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod limits;
mod mistakes;
