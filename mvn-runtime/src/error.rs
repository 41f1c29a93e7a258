//! What can go wrong in a call.

use cudarc::driver::DriverError;
use mvn_codegen::{DType, Flaw, Operand, Problem, Role, SpecError};

/// A mistake or a failure. A call that was refused has written nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Error {
    /// The operation, its layout or its sizes cannot be carried out.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// The call has no buffer for `role`.
    #[error("the call has no {role}; the operation needs one")]
    Missing { role: Role },
    /// The call has no workspace, and its kernels use `needed` bytes of one.
    #[error("the call needs a workspace of {needed} bytes; pass one, or use `with_workspace`")]
    NoWorkspace { needed: u64 },
    /// The call has a buffer for a `role` that the layout or the step lacks.
    #[error("the call has a {role}, but the operation has none; leave it out, or add it to the layout")]
    Unexpected { role: Role },
    /// The buffer for `role` has the type `given`, and the layout has `expected`.
    #[error("{role} is {given}, but the layout says {expected}; change one of them")]
    WrongType { role: Role, given: DType, expected: DType },
    /// The buffer for `role` has `given` elements, fewer than are `needed`.
    #[error("{role} {}", Flaw::TooShort { given: *given, needed: *needed })]
    TooShort { role: Role, given: u64, needed: u64 },
    /// The batch is open, and the `given` elements of `role` are no whole number of samples of `each`.
    #[error("{role} {}", Flaw::Ragged { given: *given, each: *each })]
    Ragged { role: Role, given: u64, each: u64 },
    /// The buffer for `role` lies at an `address` that does not suit its `dtype`.
    #[error("{role} {}", Flaw::Misaligned { address: *address, dtype: *dtype })]
    Misaligned { role: Role, address: u64, dtype: DType },
    /// An `output` overlaps some `other` buffer, and not in place.
    #[error("{output} overlaps {other}; only y on x and sum on residual may share a buffer, and then exactly")]
    Overlap { output: Role, other: Role },
    /// An `output` shares the buffer of an `input` whose type, shape or strides differ.
    #[error("{output} {}", Flaw::NotInPlace { input: input.to_string() })]
    NotInPlace { input: Role, output: Role },
    /// The output `role` was passed as an input.
    #[error("{role} {}", Flaw::ReadOnly)]
    ReadOnly { role: Role },
    /// The `value` of the number `name` is not among those `allowed`.
    #[error("{name} is {value}; use a number that is {allowed}")]
    Scalar { name: &'static str, value: f32, allowed: &'static str },
    /// The call gives `name`, which for this `reason` the operation does not take.
    #[error("the call gives {name}, but {reason}; leave it out")]
    NotTaken { name: &'static str, reason: &'static str },
    /// The call does not give the size `name`, which the layout leaves open.
    #[error("the layout leaves {name} open; give it in the call")]
    Open { name: &'static str },
    /// The stream or buffer `what` is of another context: on GPU `given`, where the operation's is `expected`.
    #[error("{what} belongs to another CUDA context (on GPU {given}) than the operation (on GPU {expected}); use one")]
    OtherContext { what: &'static str, given: usize, expected: usize },
    /// The stream has only a part of the GPU, as a green context's has, and the operation was prepared for more.
    #[error("the stream's part of the GPU is too small for the operation; prepare it while that context is current")]
    Partition,
    /// [`Tuning`](crate::cuda::Tuning) cannot time the operation, for this `reason`.
    #[error("the operation cannot be tuned, since {reason}; prepare it with the context itself")]
    Untunable { reason: &'static str },
    /// There is no NVIDIA driver that works, for this `reason`.
    #[error("the NVIDIA driver could not be loaded ({reason}); install it, or use the CPU")]
    NoDriver { reason: String },
    /// The driver is too old. Its CUDA `version` is 1000 × major + 10 × minor.
    #[error("the NVIDIA driver is for CUDA {}.{}; install one for 12.1 or later", version / 1000, version % 1000 / 10)]
    OldDriver { version: i32 },
    /// There is no GPU `ordinal` among the `count` that the driver sees.
    #[error("there is no GPU {ordinal}: the driver sees {count}; choose another, or use the CPU")]
    NoGpu { ordinal: usize, count: usize },
    /// None of the targets that a macro embedded runs on the GPU's `sm`.
    #[error("no embedded kernel runs on this GPU, which is sm_{sm}; add an older target to the macro's `arch`")]
    NoTarget { sm: u32 },
    /// The driver's compiler failed with `status`. The `log` is its own, or else says what to do.
    #[error("the driver could not compile a kernel ({status:?}): {log}")]
    Jit { status: cudarc::driver::sys::CUresult, log: String },
    /// Any other failure of the driver, which may stem from earlier work in the context.
    #[error("the CUDA driver failed: {0}")]
    Driver(#[from] DriverError),
    /// The host has too little memory for the simulator's copy of the tensors and its record of accesses.
    #[error("there is not enough memory for the simulator, which needs several times the tensors' size; use the CPU")]
    SimulatorMemory,
    /// The simulator found a race or a bad access in a kernel.
    #[error("the simulator found a fault: {0}")]
    Fault(Box<mvn_sim::Fault>),
    /// The input or output of this `name` has a `flaw` in the call.
    #[error("{name} {flaw}")]
    Argument { name: String, flaw: Flaw },
    /// The arguments were not made for the operation's formula.
    #[error(
        "the arguments are for another operation; start them with `Args::of` its formula, or `Args::new` if it has none"
    )]
    OtherFormula,
}

impl Error {
    /// The tensors of an operation that options spell have variants of their own, which name their roles.
    #[cold]
    pub(crate) fn about(problem: &Problem, operand: Operand, flaw: Flaw) -> Self {
        let other = match &flaw {
            Flaw::Overlap { other } | Flaw::NotInPlace { input: other } => other.parse().ok(),
            _ => None,
        };
        match (problem.spec.role(operand), flaw, other) {
            (Some(role), Flaw::Missing, _) => Self::Missing { role },
            (Some(role), Flaw::Unknown { .. }, _) => Self::Unexpected { role },
            (Some(role), Flaw::WrongType { given, expected }, _) => Self::WrongType { role, given, expected },
            (Some(role), Flaw::TooShort { given, needed }, _) => Self::TooShort { role, given, needed },
            (Some(role), Flaw::Ragged { given, each }, _) => Self::Ragged { role, given, each },
            (Some(role), Flaw::Misaligned { address, dtype }, _) => Self::Misaligned { role, address, dtype },
            (Some(role), Flaw::ReadOnly, _) => Self::ReadOnly { role },
            (Some(output), Flaw::Overlap { .. }, Some(other)) => Self::Overlap { output, other },
            (Some(output), Flaw::NotInPlace { .. }, Some(input)) => Self::NotInPlace { input, output },
            (_, flaw, _) => Self::Argument { name: problem.name(operand).to_owned(), flaw },
        }
    }
}
