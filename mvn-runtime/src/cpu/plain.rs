//! Dense rows of one type with at most a scale and a bias, which go from x to y with no regions and no tasks.
//!
//! This is the commonest call, and the one whose rows cost least beside finding them. Its bits are the general path's.

use bytemuck::{try_cast_slice, try_cast_slice_mut};
use half::{bf16, f16};
use mvn_codegen::{DType, Flags, Operation, Problem, Role, Step};
use rayon::prelude::*;

use super::convert::{Narrow, Widen};
use super::measure::{BUNDLE, Bundle};
use super::moments::Moments;
use super::normalize::{NO_SHIFT, VECTOR, for_each_vector, normalized};
use super::region::{GRAIN, TILE};
use super::vector::vectorized;
use crate::args::Argument;
use crate::buffer::Borrowed;
use crate::check::{scalars, sizes};
use crate::{Args, Element, HostBuffer};

/// The values of scratch up to which clearing them on the stack costs less than allocating them.
const ON_STACK: usize = 256;

// These change no bit of a result, not even a zero's sign, and cost less than a branch for each vector.
static NO_SCALE: [f32; TILE] = [1.0; TILE];
static NO_BIAS: [f32; TILE] = [NO_SHIFT; TILE];

/// A problem that is of this kind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plain {
    dtype: DType,
    flags: Flags,
    len: usize,
    /// The elements of a batch of rows, which stays in the cache between its two passes.
    batch: usize,
}

impl Plain {
    pub fn of(operation: &Operation, problem: &Problem) -> Option<Self> {
        let (spec, geometry, flags) = (&problem.spec, &problem.geometry, operation.flags);
        let dtype = spec.dtype(spec.lead());
        let ([], [row], false) = (&geometry.kept[..], &geometry.reduced[..], problem.open_len) else { return None };
        let len = Some(row.size.at(1) as usize).filter(|len| (2..=TILE).contains(len))?;
        let is_dense = |tensor| match (spec.role(tensor), row.strides[tensor].at(1)) {
            (Some(Role::X | Role::Y), 1) => problem.batch.is_none() || geometry.outer[tensor].at(1) == len as u64,
            (Some(Role::Scale | Role::Bias), 1) => geometry.outer[tensor].at(1) == 0,
            _ => false,
        };
        let is_fused =
            flags.activation.is_some() || flags.nan_to_zero || (flags.round_before_scale && dtype != DType::F32);
        let is_plain = flags.step == Step::Normalize && flags.variance && !is_fused;
        let are_dense = spec.tensors().all(|tensor| spec.dtype(tensor) == dtype && is_dense(tensor));
        (is_plain && are_dense).then_some(Self { dtype, flags, len, batch: TILE / len * len })
    }

    /// Runs a call that is right and not in place. Any other is left as it was, for the general path to judge.
    pub fn try_run(&self, problem: &Problem, args: &mut Args<HostBuffer<'_>>) -> Option<()> {
        match self.dtype {
            DType::F32 => self.call(problem, args).map(|(call, y)| call.directly(y)),
            DType::F16 => self.call::<f16>(problem, args).map(|(call, y)| call.by_way_of_f32(y)),
            DType::BF16 => self.call::<bf16>(problem, args).map(|(call, y)| call.by_way_of_f32(y)),
            _ => None,
        }
    }

    /// Typed slices need few checks, and the general ones would cost more than a short row.
    #[inline(always)]
    fn call<'a, T: Element>(
        &'a self,
        problem: &Problem,
        args: &'a mut Args<HostBuffer<'_>>,
    ) -> Option<(Call<'a, T>, &'a mut [T])> {
        let input = |role: Role| match args.arguments[role] {
            Argument::Tensor(dtype, HostBuffer(Borrowed::Shared(bytes))) if dtype == T::DTYPE => {
                try_cast_slice(bytes).ok()
            }
            _ => None,
        };
        let row = |role| if problem.spec.has(role) { input(role)?.get(..self.len).map(Some) } else { Some(None) };
        let (x, scale, bias) = (input(Role::X)?, row(Role::Scale)?, row(Role::Bias)?);

        let lens = |operand| if operand == Role::X.into() { x.len() as u64 } else { 0 };
        let rows = sizes(problem, args.batch, args.len, Some(&lens)).ok()?.count;
        let x = x.get(..usize::try_from(rows).ok()?.checked_mul(self.len)?)?;
        let (epsilon, _) =
            scalars(problem, args).ok().filter(|_| args.given == problem.spec.tensors() && args.names.are_roles())?;

        let y = match &mut args.arguments[Role::Y] {
            Argument::Tensor(dtype, HostBuffer(Borrowed::Unique(bytes))) if *dtype == T::DTYPE => {
                try_cast_slice_mut(bytes).ok()
            }
            _ => None,
        };
        Some((Call { plain: self, epsilon, x, scale, bias }, y?.get_mut(..x.len())?))
    }
}

/// The inputs of a call, or of some of its rows.
#[derive(Clone, Copy)]
struct Call<'a, T> {
    plain: &'a Plain,
    epsilon: f32,
    x: &'a [T],
    scale: Option<&'a [T]>,
    bias: Option<&'a [T]>,
}

impl<T: Narrow + Widen + Element> Call<'_, T> {
    /// Gives `job` each batch of x and y, with scratch that it keeps from one to the next.
    fn for_each_batch<S>(
        &self,
        y: &mut [T],
        scratch: impl Fn() -> S + Send + Sync,
        job: impl Fn(&mut S, (&[T], &mut [T])) + Send + Sync,
    ) {
        let batch = self.plain.batch;
        let batches = self.x.par_chunks(batch).zip(y.par_chunks_mut(batch));
        batches.with_min_len(GRAIN / 2 / batch + 1).for_each_init(scratch, job);
    }

    fn by_way_of_f32(&self, y: &mut [T]) {
        let len = 2 * (self.plain.len + self.plain.batch.min(y.len()));
        if len <= ON_STACK {
            let scratch = &mut [0.0; ON_STACK];
            self.widen_parameters(scratch);
            return self.normalize_widened(scratch, self.x, y);
        }
        let scratch = || {
            let mut scratch = vec![0.0; len];
            self.widen_parameters(&mut scratch);
            scratch
        };
        self.for_each_batch(y, scratch, |scratch, (x, y)| self.normalize_widened(scratch, x, y));
    }

    /// The scratch holds the scale, the bias, and then a batch of x and of y.
    fn widen_parameters(&self, scratch: &mut [f32]) {
        for (first, parameter) in [(0, self.scale), (self.plain.len, self.bias)] {
            if let Some(row) = parameter {
                T::widen_all(row, &mut scratch[first..][..row.len()]);
            }
        }
    }

    fn normalize_widened(&self, scratch: &mut [f32], x: &[T], y: &mut [T]) {
        let Self { plain: plain @ &Plain { len, .. }, epsilon, .. } = *self;
        let (parameters, batches) = scratch.split_at_mut(2 * len);
        let (scale, bias) = (self.scale.map(|_| &parameters[..len]), self.bias.map(|_| &parameters[len..]));
        let (wide_x, wide_y) = batches[..2 * x.len()].split_at_mut(x.len());
        T::widen_all(x, wide_x);
        Call { plain, epsilon, x: wide_x, scale, bias }.normalize(wide_y);
        T::narrow_all(wide_y, y);
    }
}

impl Call<'_, f32> {
    fn directly(&self, y: &mut [f32]) {
        if y.len() <= self.plain.batch {
            return self.normalize(y);
        }
        self.for_each_batch(y, || (), |(), (x, y)| Call { x, ..*self }.normalize(y));
    }

    fn normalize(&self, y: &mut [f32]) {
        // A single row has no use for a whole bundle, and would notice the clearing of one.
        match (self.plain.flags.mean, y.len() == self.plain.len) {
            (true, true) => vectorized!(self.bundles::<true, 1>(y)),
            (false, true) => vectorized!(self.bundles::<false, 1>(y)),
            (true, false) => vectorized!(self.bundles::<true, BUNDLE>(y)),
            (false, false) => vectorized!(self.bundles::<false, BUNDLE>(y)),
        }
    }

    /// Each step is a loop over a bundle's rows, so that the roots and quotients of several are found at once.
    #[inline(always)]
    fn bundles<const CENTERED: bool, const ROWS: usize>(&self, mut y: &mut [f32]) {
        let (mut x, len) = (self.x, self.plain.len);
        // One root and one quotient, whichever side ε is on, leave a vector loop nothing to do twice.
        let epsilons = if self.plain.flags.epsilon_outside { [0.0, self.epsilon] } else { [self.epsilon, 0.0] };
        let (mut bundle, mut normalizers) = (Bundle::<ROWS>::EMPTY, [[0.0; ROWS]; 3]);
        while !x.is_empty() {
            let (rows, [pivots, rstds, shifts]) = (bundle.sum::<Moments, CENTERED>(x, len), &mut normalizers);
            for row in 0..rows {
                (pivots[row], rstds[row], shifts[row]) = normalizer::<CENTERED>(epsilons, bundle.total(row, len));
            }
            let normalizers = [&pivots[..rows], &rstds[..rows], &shifts[..rows]];
            match len {
                VECTOR.. => self.write::<VECTOR>(x, y, normalizers),
                4.. => self.write::<4>(x, y, normalizers),
                _ => self.write::<2>(x, y, normalizers),
            }
            (x, y) = (&x[rows * len..], &mut y[rows * len..]);
        }
    }

    /// Writes a row, of at least `WIDTH` elements, for each pivot.
    #[inline(always)]
    fn write<const WIDTH: usize>(&self, x: &[f32], y: &mut [f32], [pivots, rstds, shifts]: [&[f32]; 3]) {
        let (len, offset) = (self.plain.len, f32::from_bits(self.plain.flags.scale_offset));
        let offset = if offset == 0.0 { NO_SHIFT } else { offset };
        let (scale, bias) = (&self.scale.unwrap_or(&NO_SCALE)[..len], &self.bias.unwrap_or(&NO_BIAS)[..len]);
        for (row, ((&pivot, &rstd), &shift)) in pivots.iter().zip(rstds).zip(shifts).enumerate() {
            let (x, y) = (&x[row * len..][..len], &mut y[row * len..][..len]);
            for_each_vector::<WIDTH>(
                len,
                #[inline(always)]
                |at| {
                    let mut z = normalized::<WIDTH>(&x[at..], pivot, rstd, shift);
                    let weights = scale[at..][..WIDTH].iter().zip(&bias[at..][..WIDTH]);
                    z.iter_mut().zip(weights).for_each(|(z, (scale, bias))| *z = *z * (scale + offset) + bias);
                    y[at..][..WIDTH].copy_from_slice(&z);
                },
            );
        }
    }
}

/// A set's pivot, rstd and shift, as its graph has them.
#[inline(always)]
fn normalizer<const CENTERED: bool>([inside, outside]: [f32; 2], moments: Moments) -> (f32, f32, f32) {
    let variance = if moments.variance().is_finite() { moments.variance() } else { f32::NAN };
    let rstd = ((variance + inside).sqrt() + outside).recip();
    if CENTERED { (moments.rounded_mean(), rstd, -moments.rest_of_mean() * rstd) } else { (0.0, rstd, NO_SHIFT) }
}
