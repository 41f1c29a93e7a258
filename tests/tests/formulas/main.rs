//! The language, and formulas on the CPU and the simulator.

mod arguments;
mod backward;
mod empty;
mod functions;
mod fuzz;
mod limits;
mod manual;
mod mistakes;
mod random;
mod trust;

use mvn_runtime::Cpu;
use mvn_tests::Simulated;
use mvn_tests::formula::Device;

fn on_every_device(test: impl Fn(&dyn Device)) {
    test(&Cpu);
    test(&Simulated::sm_75());
    test(&Simulated::sm_90());
}
