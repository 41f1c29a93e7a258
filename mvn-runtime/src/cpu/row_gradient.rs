//! The device's one short cut: the backward step of LayerNorm and RMSNorm rows that have at most a scale and a bias.
//!
//! The passes take ten loops for it, and two trips through memory. This takes two loops and one trip, and gives the
//! same bits in dx.

use mvn_codegen::{DType, Flags, Operands, Problem, Role, Step};

use super::floats::Floats;
use super::lanes::{BLOCK, DEPTH, LANES, Plain, accumulate, padded, total};
use super::region::{Along, GRAIN, Region, TILE};
use super::scratch::Scratch;
use super::task::Task;
use super::tensor::View;
use super::threads;
use super::vector::{array, for_each_target, vectorized};
use super::walk::Walk;

/// The rows whose terms are summed in f32, before they go into a share's subtotals.
const LAP: usize = 16;

/// The most shares, each of which has subtotals of dscale and dbias.
const SHARES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct RowGradient(Flags);

impl RowGradient {
    pub fn of(flags: Flags, Problem { spec, geometry, .. }: &Problem) -> Option<Self> {
        let ([], [row]) = (&geometry.kept[..], &geometry.reduced[..]) else { return None };
        let fits = |tensor| match (spec.role(tensor), row.strides[tensor].at(2), geometry.outer[tensor].at(2)) {
            (Some(Role::X | Role::Dy | Role::Dx), 1, _) | (Some(Role::Scale | Role::Dscale | Role::Dbias), 1, 0) => {
                true
            }
            (role, ..) => matches!(role, Some(Role::Bias | Role::GivenMean | Role::GivenRstd)),
        };
        let is_fused = flags.epsilon_outside || flags.round_before_scale || flags.activation.is_some();
        let is_plain = flags.step == Step::Backward && flags.variance && !is_fused;
        (is_plain && spec.has(Role::Dx) && spec.tensors().all(fits)).then_some(Self(flags))
    }

    /// It declines rows that are very short or long. The shares depend on the shape alone, and so do the bits.
    pub fn try_run(self, task: &mut Task, whole: &Region) -> Option<()> {
        let len = Some(whole.size(Along::Reduced)).filter(|len| (BLOCK..=TILE).contains(len))?;
        let mut scale = vec![1.0; len];
        if let Some(given) = &task.tensors[Role::Scale] {
            given.view().gather(&Walk::adjacent(0, len), &mut scale);
            let offset = f32::from_bits(self.0.scale_offset);
            scale.iter_mut().filter(|_| offset != 0.0).for_each(|scale| *scale += offset);
        }

        let (call, dx) = (task.call, Operands::from(Role::Dx));
        let count = (whole.size(Along::All) / GRAIN).min(whole.sets() / LAP).min(SHARES);
        let shares = task.shares(dx, whole, count, |rows| call.sets_apart(rows));
        let (threads, mut subtotals) = (task.threads, vec![vec![0.0; 2 * len]; shares.len()]);
        let mut tasks = task.split(dx, &shares);
        threads::share(threads, tasks.iter_mut().zip(&shares).zip(&mut subtotals), |((task, rows), subtotals)| {
            Scratch::lend(0, 4, true, |scratch| self.share(task, rows, &scale, &mut scratch.buffers, subtotals));
        });

        let (totals, others) = subtotals.split_first_mut()?;
        others.iter().for_each(|other| totals.iter_mut().zip(other).for_each(|(total, other)| *total += other));
        let totals: Vec<_> = totals.iter().map(|&total| total as f32).collect();
        for (output, totals) in [Role::Dscale, Role::Dbias].into_iter().zip(totals.chunks(len)) {
            task.tensors[output].iter_mut().for_each(|tensor| tensor.scatter(0, &Walk::adjacent(0, len), totals));
        }
        Some(())
    }

    fn share(self, task: &mut Task, rows: &Region, scale: &[f32], buffers: &mut [Floats], subtotals: &mut [f64]) {
        let ([wide_x, wide_dy, wide_dx, lap, ..], Some(mut dx)) = (buffers, task.tensors[Role::Dx].take()) else {
            unreachable!("there are buffers, and rows have a dx");
        };
        let rows_of = |role: Role| Rows::of(task.input(role.into()), rows);
        let [x, dy, rstds] = [Role::X, Role::Dy, Role::GivenRstd].map(rows_of);
        let (len, means) = (scale.len(), self.0.mean.then(|| rows_of(Role::GivenMean)));
        let (lap, first) = (lap.resized(2 * len), dx.placement.first(rows));
        lap.fill(0.0);
        for row in 0..rows.sets() {
            let inputs = [x.floats(row, len, wide_x), dy.floats(row, len, wide_dy), scale];
            let statistics = [means.map_or(0.0, |means| means.one(row)), rstds.one(row)];
            let (first, is_direct) = (first + row * dx.placement.strides[0], dx.dtype == DType::F32);
            let results = if is_direct { &mut dx.elements_mut()[first..][..len] } else { wide_dx.resized(len) };
            let (dscale, dbias) = lap.split_at_mut(len);
            gradients(inputs, statistics, self.0.mean, results, dscale, dbias);
            if !is_direct {
                dx.scatter(0, &Walk::adjacent(first, len), wide_dx);
            }
            if (row + 1) % LAP == 0 || row + 1 == rows.sets() {
                let sums = subtotals.iter_mut().zip(&mut *lap);
                vectorized!(sums.for_each(|(subtotal, sum)| *subtotal += f64::from(std::mem::take(sum))));
            }
        }
    }
}

/// A share's rows in an input.
#[derive(Clone, Copy)]
struct Rows<'a> {
    tensor: View<'a>,
    first: usize,
}

impl<'a> Rows<'a> {
    fn of(tensor: View<'a>, rows: &Region) -> Self {
        Self { tensor, first: tensor.placement.first(rows) }
    }

    #[inline]
    fn offset(self, row: usize) -> usize {
        self.first + row * self.tensor.placement.strides[0]
    }

    #[inline]
    fn one(self, row: usize) -> f32 {
        self.tensor.elements()[self.offset(row)]
    }

    #[inline]
    fn floats(self, row: usize, len: usize, buffer: &'a mut Floats) -> &'a [f32] {
        if self.tensor.dtype == DType::F32 {
            return &self.tensor.elements()[self.offset(row)..][..len];
        }
        self.tensor.gather(&Walk::adjacent(self.offset(row), len), buffer.resized(len));
        buffer
    }
}

for_each_target! {
    /// Writes a row of dx = rstd · (g − mean(g) − z · mean(g · z)), where g = dy · scale, and adds to the other two.
    fn gradients(
        inputs: [&[f32]; 3],
        statistics: [f32; 2],
        is_centered: bool,
        dx: &mut [f32],
        dscale: &mut [f32],
        dbias: &mut [f32],
    ) {
        let ([x, dy, scale], [mean, rstd], len) = (inputs, statistics, dx.len());
        let mut sums = [[0.0; LANES]; 2];
        for ((x, dy), scale) in x.as_chunks().0.iter().zip(dy.as_chunks().0).zip(scale.as_chunks().0) {
            add_block([x, dy, scale], statistics, &mut sums);
        }
        if let rest @ 1.. = len % BLOCK {
            let (x, dy, scale) = (&x[len - rest..], &dy[len - rest..], &scale[len - rest..]);
            let (x, dy, scale) = (padded(x, rest, mean), padded(dy, rest, 0.0), padded(scale, rest, 0.0));
            add_block([&x, &dy, &scale], statistics, &mut sums);
        }
        let center = if is_centered { total(&sums[0]) as f32 * (len as f32).recip() } else { 0.0 };
        let along_z = total(&sums[1]) as f32 * (len as f32).recip();

        let outputs = dx.iter_mut().zip(dscale).zip(dbias);
        for (((dx, dscale), dbias), ((x, dy), scale)) in outputs.zip(x.iter().zip(dy).zip(scale)) {
            let z = (x - mean) * rstd;
            *dx = z.mul_add(-along_z, dy * scale - center) * rstd;
            (*dscale, *dbias) = (dy.mul_add(z, *dscale), *dbias + dy);
        }
    }
}

/// Adds to the lanes of Σg and of Σg · z.
#[inline(always)]
fn add_block([x, dy, scale]: [&[f32; BLOCK]; 3], [mean, rstd]: [f32; 2], [plain, along_z]: &mut [[f64; LANES]; 2]) {
    let g: [f32; BLOCK] = array(|at| dy[at] * scale[at]);
    accumulate::<Plain, DEPTH>(&g, &[], plain, &mut []);
    accumulate::<Plain, DEPTH>(&array::<_, BLOCK>(|at| (x[at] - mean) * rstd * g[at]), &[], along_z, &mut []);
}
