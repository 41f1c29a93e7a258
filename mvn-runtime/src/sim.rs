//! The simulated GPU: it runs the generated kernels on the CPU, and reports races and bad accesses.

use std::collections::HashMap;

use mvn_codegen::{Call, Gpu, PerOperand, Plan, Problem, Role};
pub use mvn_sim::{Fault, FaultKind, Site, Traffic};
use mvn_sim::{Launch, Memory};

use crate::args::Argument;
use crate::buffer::Borrowed;
use crate::check::{check, check_addresses};
use crate::sealed::Sealed;
use crate::{Args, Device, Error, HostBuffer, Layout, Norm};

/// Runs the kernels that a GPU would get, on host slices. It is a checker, and far slower than [`Cpu`](crate::Cpu).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Simulator {
    gpu: Gpu,
    seed: u64,
}

impl Simulator {
    /// Models this GPU.
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, seed: 0 }
    }

    /// Chooses the order in which warps and blocks run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// For tuning and tests, which try plans that the planner would not choose.
    #[doc(hidden)]
    pub fn with_plan(&self, problem: Problem, plan: Plan) -> Prepared {
        Prepared { problem, plan, seed: self.seed }
    }

    /// Prepares the kernels that a macro's `targets` would load on the modelled GPU.
    #[doc(hidden)]
    pub fn embedded(&self, problem: Problem, targets: &[mvn_codegen::Embedded]) -> Result<Prepared, Error> {
        let chosen = mvn_codegen::Embedded::choose(targets, &problem, &self.gpu);
        Ok(self.with_plan(problem, chosen.ok_or(Error::NoTarget { sm: self.gpu.sm })?.1))
    }
}

impl Default for Simulator {
    /// Models an H100.
    fn default() -> Self {
        Self::new(Gpu::H100)
    }
}

impl Sealed for Simulator {}

impl Device for Simulator {
    type Prepared = Prepared;

    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Prepared, Error> {
        let problem = norm.problem(layout)?;
        let plan = Plan::new(&problem, &self.gpu)?;
        Ok(self.with_plan(problem, plan))
    }
}

/// An operation that is ready to run on the simulator.
#[derive(Clone, Debug)]
pub struct Prepared {
    problem: Problem,
    plan: Plan,
    seed: u64,
}

/// What a simulated call did.
#[derive(Clone, Debug, Default)]
pub struct Report {
    kernels: Vec<String>,
    traffic: HashMap<String, Traffic>,
    none: Traffic,
}

impl Report {
    /// The names of the kernels that ran, in order.
    pub fn kernels(&self) -> &[String] {
        &self.kernels
    }

    /// The global loads and stores on one buffer. One that was used in place is counted under its output.
    pub fn traffic(&self, role: Role) -> &Traffic {
        self.traffic_of(role.name())
    }

    /// The same for an input or an output of a formula.
    pub fn traffic_of(&self, name: &str) -> &Traffic {
        self.traffic.get(name).unwrap_or(&self.none)
    }
}

impl Prepared {
    /// Checks the arguments and simulates the call. After a fault, nothing is written.
    ///
    /// Each buffer lies as far from a 16-byte boundary as it does on the host. The simulator brings its own workspace.
    pub fn run(&self, mut args: Args<HostBuffer<'_>>) -> Result<Report, Error> {
        let (spec, mut checked, mut memory) = (&self.problem.spec, check(&self.problem, &args)?, Memory::new());
        let mut addresses = PerOperand::<u64>::default();
        for operand in spec.tensors() {
            let holder = args.holder(operand);
            let Some(buffer) = args.buffer(holder) else { continue };
            let (name, bytes) = (
                self.problem.name(operand),
                &buffer.as_bytes()[..checked.spans[operand] as usize * spec.dtype(operand).bytes()],
            );
            if addresses[holder] == 0 {
                addresses[holder] = memory.allocate(name, bytes.len() as u64, bytes.as_ptr().addr() as u64 % 16);
            }
            if !spec.outputs().has(operand) {
                // The pages' records of which bytes are written add a quarter.
                if !mvn_sim::has_room(bytes.len() + bytes.len() / 3) {
                    return Err(Error::SimulatorMemory);
                }
                memory.write(addresses[holder], bytes);
            }
        }
        checked.spans[Role::Workspace] = self.plan.workspace_bytes(checked.call.sizes);
        addresses[Role::Workspace] = memory.allocate("workspace", checked.spans[Role::Workspace], 0);
        let allocated: Vec<_> = addresses.iter().filter(|(_, address)| **address != 0).collect();
        allocated.iter().for_each(|&(operand, &address)| checked.place(operand, address));
        check_addresses(&self.problem, &checked)?;

        for (output, bytes) in checked.zeroed(&self.problem) {
            memory.write(addresses[output], &vec![0; bytes as usize]);
        }
        let kernels = self.launch(&checked.call, &mut memory)?;
        for output in spec.outputs() {
            if let Argument::Tensor(dtype, HostBuffer(Borrowed::Unique(bytes))) = &mut args.arguments[output] {
                memory.read(addresses[output], &mut bytes[..checked.spans[output] as usize * dtype.bytes()]);
            }
        }
        let traffic = |(operand, &address)| (self.problem.name(operand).to_owned(), memory.traffic(address));
        Ok(Report { kernels, traffic: allocated.into_iter().map(traffic).collect(), none: Traffic::default() })
    }

    fn launch(&self, call: &Call, memory: &mut Memory) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        self.plan.dispatch(call, |variant, grid, params| {
            let variant = &self.plan.variants()[variant];
            let kernel = variant.generate();
            let (params, dependent) = (&params[..kernel.params.len()], variant.is_dependent());
            names.push(kernel.name.clone());
            let launch = Launch { kernel: &kernel, grid, params, dependent, seed: self.seed, blocks: None, fuel: None };
            mvn_sim::run(&launch, memory).map_err(|fault| match fault.kind {
                FaultKind::HostMemory => Error::SimulatorMemory,
                _ => Error::Fault(Box::new(fault)),
            })
        })?;
        Ok(names)
    }
}
