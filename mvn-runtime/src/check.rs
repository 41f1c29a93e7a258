//! Holds a call's arguments against its problem. Every device does this before it writes anything.

use mvn_codegen::graph::{Scope, Usage};
use mvn_codegen::{ANY, Call, DType, Flaw, MAX_SPAN, Operand, Operands, PerOperand, Problem, Role, Sizes, Step};

use crate::args::Argument;
use crate::{Args, Buffer, Error};

const DEFAULT_EPSILON: f32 = 1e-5;

/// A call whose buffers are all present, of the right types, and long enough.
pub(crate) struct Checked {
    /// The call as kernels see it, once each buffer has been [placed](Self::place).
    pub call: Call,
    /// The elements of each buffer that the call may touch.
    pub spans: PerOperand<u64>,
    /// Under each input that is read in place, the output whose buffer it is in.
    pub holders: PerOperand<Option<Operand>>,
    in_place: Operands,
}

impl Checked {
    /// Gives a buffer's address to its operand, and to the inputs that are read from it.
    #[inline]
    pub fn place(&mut self, operand: Operand, address: u64) {
        // A plan tells by its address whether the call has a workspace.
        self.call.addresses[operand] =
            if operand == Operand::WORKSPACE && self.spans[operand] == 0 { 0 } else { address };
        for input in self.in_place.filter(|&input| self.holders[input] == Some(operand)) {
            self.call.addresses[input] = address;
        }
    }

    /// The outputs that inputs are read from.
    pub fn replacing(&self) -> Operands {
        self.in_place.filter_map(|input| self.holders[input]).collect()
    }

    /// The outputs that a call with no elements fills with zeros, and their bytes: sums over nothing, and its moments.
    #[inline]
    pub fn zeroed(&self, problem: &Problem) -> impl Iterator<Item = (Operand, u64)> {
        let (spec, sizes) = (&problem.spec, self.call.sizes);
        let is_zeroed = move |&output: &Operand| {
            let is_sum = spec.is_backward() || spec.dtype(output) == DType::F64;
            let is_empty = || problem.sets(sizes) == 0 || problem.set_len(sizes) == 0;
            is_sum && self.spans[output] > 0 && is_empty() && !matches!(spec.step, Step::Merge(_))
        };
        spec.outputs().filter(is_zeroed).map(|output| (output, self.spans[output] * spec.dtype(output).bytes() as u64))
    }
}

/// Checks all but addresses and the workspace.
#[inline(always)]
pub(crate) fn check<B: Buffer>(problem: &Problem, args: &Args<B>) -> Result<Checked, Error> {
    let call = Call { addresses: PerOperand::default(), sizes: Sizes { count: 0, len: 0 }, epsilon: 0.0, alpha: 0.0 };
    let mut checked =
        Checked { call, spans: PerOperand::default(), holders: PerOperand::default(), in_place: Operands::default() };
    check_into(problem, args, &mut checked)?;
    Ok(checked)
}

/// The tables are filled where they lie, since copying them would cost a small call as much as its checks.
fn check_into<B: Buffer>(problem: &Problem, args: &Args<B>, checked: &mut Checked) -> Result<(), Error> {
    let Checked { call, spans, holders, in_place } = checked;
    let (spec, refuse) = (&problem.spec, |operand, flaw| Err(Error::about(problem, operand, flaw)));
    if args.names.formula != problem.formula {
        return Err(Error::OtherFormula);
    }
    if let Some(name) = &args.names.unknown {
        return Err(Error::Argument { name: name.to_string(), flaw: unknown(problem) });
    }

    let mut lens = PerOperand::<u64>::default();
    for operand in spec.tensors() {
        let (holder, expected) = (args.holder(operand), spec.dtype(operand));
        let (given, buffer) = match &args.arguments[holder] {
            &Argument::Tensor(given, ref buffer) => (given, buffer),
            Argument::Scalar(_) => return refuse(holder, Flaw::WrongKind { expected: "a tensor" }),
            Argument::Absent | Argument::ReplacedBy(_) => return refuse(holder, Flaw::Missing),
        };
        if given != expected {
            return refuse(operand, Flaw::WrongType { given, expected });
        }
        if spec.outputs().has(operand) && !buffer.is_writable() {
            return refuse(operand, Flaw::ReadOnly);
        }
        lens[operand] = (buffer.bytes() >> given.bytes().trailing_zeros()) as u64;
        if holder != operand {
            (holders[operand], *in_place) = (Some(holder), *in_place | operand);
        }
    }
    if let Some(operand) = (args.given - spec.tensors() - spec.scalars() - problem.ignored - Operand::WORKSPACE).first()
    {
        return refuse(operand, unknown(problem));
    }

    let sizes = sizes(problem, args.batch, args.len, Some(&|operand| lens[operand]))?;
    *spans = problem.spans(sizes)?;
    if let Some(operand) = spec.tensors().find(|&operand| lens[operand] < spans[operand]) {
        return refuse(operand, Flaw::TooShort { given: lens[operand], needed: spans[operand] });
    }
    problem.check_batch(sizes)?;
    { *in_place }.try_for_each(|input| check_in_place(problem, input, args.holder(input), sizes))?;

    (call.sizes, (call.epsilon, call.alpha)) = (sizes, scalars(problem, args)?);
    for operand in spec.scalars() {
        call.addresses[operand] = match args.arguments[operand] {
            Argument::Scalar(value) => value.to_bits().into(),
            Argument::Absent => return refuse(operand, Flaw::Missing),
            _ => return refuse(operand, Flaw::WrongKind { expected: "a scalar" }),
        };
    }
    Ok(())
}

fn unknown(problem: &Problem) -> Flaw {
    let operands = problem.spec.tensors() | problem.spec.scalars();
    Flaw::Unknown { known: operands.map(|operand| problem.name(operand).to_owned()).collect() }
}

/// The call's ε and α.
#[inline]
fn scalars<B>(problem: &Problem, args: &Args<B>) -> Result<(f32, f32), Error> {
    let epsilon = args.epsilon.unwrap_or(DEFAULT_EPSILON);
    if !(epsilon.is_finite() && epsilon >= 0.0) {
        return Err(Error::Scalar { name: "epsilon", value: epsilon, allowed: "finite and not negative" });
    }
    let alpha = match (args.alpha, problem.spec.default_alpha()) {
        (Some(_), None) => {
            return Err(Error::NotTaken { name: "alpha", reason: "the operation has no activation that has one" });
        }
        (Some(value), _) if !value.is_finite() => {
            return Err(Error::Scalar { name: "alpha", value, allowed: "finite" });
        }
        (given, default) => given.or(default).unwrap_or_default(),
    };
    Ok((epsilon, alpha))
}

/// The sizes of a call. An open batch is worked out from the buffers' `lens`, where there are buffers.
#[inline]
pub(crate) fn sizes(
    problem: &Problem,
    batch: Option<usize>,
    len: Option<usize>,
    lens: Option<&dyn Fn(Operand) -> u64>,
) -> Result<Sizes, Error> {
    let len = match (len, problem.open_len) {
        (None, true) => return Err(Error::Open { name: "len" }),
        (Some(_), false) => return Err(Error::NotTaken { name: "len", reason: "the layout leaves no such axis open" }),
        _ => len.unwrap_or(1),
    };
    let batch = match (batch, problem.batch) {
        (Some(_), None) => return Err(Error::NotTaken { name: "batch", reason: "axis 0 is reduced" }),
        (Some(2..), Some(1)) if problem.has_unclear_batch() => {
            let reason = "a layout with a batch of 1, unlike one with ANY, does not say which inputs grow with it";
            return Err(Error::NotTaken { name: "batch", reason });
        }
        (None, Some(ANY)) => infer_batch(problem, len, lens.ok_or(Error::Open { name: "batch" })?)?,
        (given, declared) => given.or(declared).unwrap_or(1),
    };
    Ok(problem.sizes(batch, len))
}

/// The lead input tells the batch, unless it is broadcast or made of empty sets: then an output does. A formula's
/// backward step may have neither, so there any other tensor will do.
fn infer_batch(problem: &Problem, len: usize, lens: &dyn Fn(Operand) -> u64) -> Result<usize, Error> {
    let (spec, lead) = (&problem.spec, problem.spec.lead());
    let input = Some(lead).filter(|&lead| spec.tensor(lead).scope == Scope::Element);
    let stored = spec.outputs().filter(|&output| spec.tensor(output).usage == Usage::Stored);
    for operand in input.into_iter().chain(stored).chain(spec.tensors().filter(|_| problem.formula.is_some())) {
        let (given, first) = (lens(operand), problem.span(operand, problem.sizes(1, len)));
        return match problem.span(operand, problem.sizes(2, len)) - first {
            _ if given > 0 && first > MAX_SPAN => Err(problem.blame(operand, Flaw::TooLarge).into()),
            0 => continue,
            _ if given == 0 => Ok(0),
            each if each == first && !given.is_multiple_of(each) => {
                Err(Error::about(problem, operand, Flaw::Ragged { given, each }))
            }
            // A strided tensor may end anywhere in the gap after its last sample.
            each => Ok((given.saturating_sub(first) / each + 1) as usize),
        };
    }
    if lens(lead) == 0 || problem.sets(problem.sizes(1, len)) == 0 { Ok(0) } else { Err(Error::Open { name: "batch" }) }
}

fn check_in_place(problem: &Problem, input: Operand, output: Operand, sizes: Sizes) -> Result<(), Error> {
    if problem.can_replace(output, input, sizes) {
        return Ok(());
    }
    Err(Error::about(problem, output, Flaw::NotInPlace { input: problem.name(input).to_owned() }))
}

/// Checks that each buffer is aligned to its elements, and that no output overlaps another buffer except in place.
pub(crate) fn check_addresses(problem: &Problem, checked: &Checked) -> Result<(), Error> {
    let (spec, Call { addresses, sizes, .. }) = (&problem.spec, &checked.call);
    let present = (spec.tensors() | Operand::WORKSPACE).such_that(|operand| checked.spans[operand] > 0);
    let dtype = |operand| if operand == Operand::WORKSPACE { DType::U8 } else { spec.dtype(operand) };
    let end = |operand| addresses[operand].saturating_add(checked.spans[operand] * dtype(operand).bytes() as u64);
    if let Some(operand) = { present }.find(|&operand| addresses[operand] & (dtype(operand).bytes() as u64 - 1) != 0) {
        return Err(Error::about(
            problem,
            operand,
            Flaw::Misaligned { address: addresses[operand], dtype: dtype(operand) },
        ));
    }
    let mut others = present - spec.outputs() - Operand::WORKSPACE;
    for output in present - others {
        let address = addresses[output];
        for other in others.filter(|&other| addresses[other] < end(output) && address < end(other)) {
            let may_be_in_place = spec.role(other).is_none_or(|role| role.in_place_output() == spec.role(output));
            if addresses[other] == address
                && may_be_in_place
                && output != Operand::WORKSPACE
                && !spec.outputs().has(other)
            {
                check_in_place(problem, other, output, *sizes)?;
            } else if !problem.lie_side_by_side([(output, address), (other, addresses[other])], *sizes) {
                return Err(Error::about(problem, output, Flaw::Overlap { other: problem.name(other).to_owned() }));
            }
        }
        others = others | output;
    }
    Ok(())
}

/// Adds the workspace to a checked call that would use `needed` bytes of it. Unless it `is_required`, a call may go without.
pub(crate) fn check_workspace<B: Buffer>(
    call: &mut Checked,
    args: &Args<B>,
    needed: u64,
    is_required: bool,
) -> Result<(), Error> {
    let role = Role::Workspace;
    let flaw = match args.buffer(role) {
        _ if needed == 0 => return Ok(()),
        None => Error::NoWorkspace { needed },
        Some(buffer) if !buffer.is_writable() => Error::ReadOnly { role },
        Some(buffer) if (buffer.bytes() as u64) < needed => {
            Error::TooShort { role, given: buffer.bytes() as u64, needed }
        }
        Some(_) => {
            call.spans[role] = needed;
            return Ok(());
        }
    };
    if is_required { Err(flaw) } else { Ok(()) }
}
