//! Holds a call's arguments against its problem. Every device does this before it writes anything.

use mvn_codegen::{ANY, Call, DType, MAX_SPAN, PerRole, Problem, Role, Sizes, SpecError};

use crate::{Args, Buffer, Error};

const DEFAULT_EPSILON: f32 = 1e-5;

/// A call whose buffers are all present, of the right types, and long enough.
pub(crate) struct Checked {
    pub sizes: Sizes,
    /// The elements of each buffer that the call may touch.
    pub spans: PerRole<u64>,
    pub epsilon: f32,
    pub alpha: f32,
}

impl Checked {
    /// The call as kernels see it. An input that is read `in_place` gets its output's address.
    #[inline]
    pub fn at(&self, mut addresses: PerRole<u64>, in_place: &PerRole<bool>) -> Call {
        for (input, output) in [(Role::X, Role::Y), (Role::Residual, Role::Sum)] {
            if in_place[input] {
                addresses[input] = addresses[output];
            }
        }
        Call { addresses, sizes: self.sizes, epsilon: self.epsilon, alpha: self.alpha }
    }

    /// The outputs that a call on an empty x fills with zeros, and their bytes: sums over nothing, and its moments.
    #[inline]
    pub fn zeroed(&self, problem: &Problem) -> impl Iterator<Item = (Role, u64)> {
        let is_empty = self.spans[Role::X] == 0 && problem.spec.has(Role::X);
        let sums = [Role::Moments, Role::Dscale, Role::Dbias]
            .into_iter()
            .filter(move |&role| is_empty && self.spans[role] > 0);
        sums.filter_map(|role| Some((role, self.spans[role] * problem.spec.dtypes[role]?.bytes() as u64)))
    }
}

/// Checks all but addresses and the workspace.
pub(crate) fn check<B: Buffer>(problem: &Problem, args: &Args<B>) -> Result<Checked, Error> {
    let mut lens = PerRole::<u64>::default();
    for role in problem.roles() {
        let (Some(expected), &Some((given, ref buffer))) =
            (problem.spec.dtypes[role], &args.tensors[args.holder(role)])
        else {
            return Err(Error::Missing { role });
        };
        if given != expected {
            return Err(Error::WrongType { role, given, expected });
        }
        if role.is_output() && !buffer.is_writable() {
            return Err(Error::ReadOnly { role });
        }
        lens[role] = (buffer.bytes() >> given.bytes().trailing_zeros()) as u64;
    }
    if let Some(role) = args.roles().find(|&role| role != Role::Workspace && !problem.spec.has(role)) {
        return Err(Error::Unexpected { role });
    }

    let sizes = sizes(problem, args.batch, args.len, Some(&lens))?;
    let spans = problem.spans(sizes)?;
    if let Some(role) = problem.roles().find(|&role| lens[role] < spans[role]) {
        return Err(Error::TooShort { role, given: lens[role], needed: spans[role] });
    }
    problem.check_batch(sizes)?;
    for input in [Role::X, Role::Residual].into_iter().filter(|&input| args.in_place[input]) {
        check_in_place(problem, input, args.holder(input), sizes)?;
    }

    let (epsilon, alpha) = scalars(problem, args)?;
    Ok(Checked { sizes, spans, epsilon, alpha })
}

/// The call's ε and α.
#[inline]
pub(crate) fn scalars<B>(problem: &Problem, args: &Args<B>) -> Result<(f32, f32), Error> {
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
    lens: Option<&PerRole<u64>>,
) -> Result<Sizes, Error> {
    let len = match (len, problem.open_len) {
        (None, true) => return Err(Error::Open { name: "len" }),
        (Some(_), false) => return Err(Error::NotTaken { name: "len", reason: "the layout leaves no such axis open" }),
        _ => len.unwrap_or(1),
    };
    let batch = match (batch, problem.batch) {
        (Some(_), None) => return Err(Error::NotTaken { name: "batch", reason: "axis 0 is reduced" }),
        (None, Some(ANY)) => infer_batch(problem, len, lens.ok_or(Error::Open { name: "batch" })?)?,
        (given, declared) => given.or(declared).unwrap_or(1),
    };
    Ok(problem.sizes(batch, len))
}

/// x tells the batch, unless it is absent, broadcast or made of empty sets: then the output does.
fn infer_batch(problem: &Problem, len: usize, lens: &PerRole<u64>) -> Result<usize, Error> {
    for role in [Role::X, Role::Y, Role::Dx, Role::Moments].into_iter().filter(|&role| problem.spec.has(role)) {
        let (given, first) = (lens[role], problem.span(role, problem.sizes(1, len)));
        return match problem.span(role, problem.sizes(2, len)) - first {
            _ if given > 0 && first > MAX_SPAN => Err(SpecError::TooLarge { role }.into()),
            0 => continue,
            _ if given == 0 => Ok(0),
            each if each == first && !given.is_multiple_of(each) => Err(Error::Ragged { role, given, each }),
            // A strided tensor may end anywhere in the gap after its last sample.
            each => Ok((given.saturating_sub(first) / each + 1) as usize),
        };
    }
    if lens[Role::X] == 0 { Ok(0) } else { Err(Error::Open { name: "batch" }) }
}

pub(crate) fn check_in_place(problem: &Problem, input: Role, output: Role, sizes: Sizes) -> Result<(), Error> {
    if problem.laid_out_alike(input, output, sizes) { Ok(()) } else { Err(Error::NotInPlace { input, output }) }
}

/// Checks that each buffer is aligned to its elements, and that no output overlaps another buffer except in place.
pub(crate) fn check_addresses(problem: &Problem, call: &Checked, addresses: &PerRole<u64>) -> Result<(), Error> {
    let roles = || problem.roles().chain([Role::Workspace]).filter(|&role| call.spans[role] > 0);
    let dtype = |role| problem.spec.dtypes[role].unwrap_or(DType::U8);
    let end = |role| addresses[role].saturating_add(call.spans[role] * dtype(role).bytes() as u64);
    for role in roles() {
        let (address, dtype) = (addresses[role], dtype(role));
        if address & (dtype.bytes() as u64 - 1) != 0 {
            return Err(Error::Misaligned { role, address, dtype });
        }
        // Inputs come before outputs, so each pair with an output is met here.
        let earlier = roles().take_while(|&other| role.is_output() && other < role);
        for other in earlier.filter(|&other| addresses[other] < end(role) && address < end(other)) {
            if other.in_place_output() != Some(role) || addresses[other] != address {
                return Err(Error::Overlap { output: role, other });
            }
            check_in_place(problem, other, role, call.sizes)?;
        }
    }
    Ok(())
}

/// Adds the workspace to a checked call that needs `needed` bytes of it.
pub(crate) fn check_workspace<B: Buffer>(call: &mut Checked, args: &Args<B>, needed: u64) -> Result<(), Error> {
    let role = Role::Workspace;
    call.spans[role] = needed;
    match &args.tensors[role] {
        _ if needed == 0 => Ok(()),
        None => Err(Error::NoWorkspace { needed }),
        Some((_, buffer)) if !buffer.is_writable() => Err(Error::ReadOnly { role }),
        Some((_, buffer)) if (buffer.bytes() as u64) < needed => {
            Err(Error::TooShort { role, given: buffer.bytes() as u64, needed })
        }
        Some(_) => Ok(()),
    }
}
