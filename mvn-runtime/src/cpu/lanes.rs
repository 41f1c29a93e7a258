//! The order in which values are summed: dealt out to a few *lanes*, each a sum in f64, which are then added in pairs.
//!
//! Rows and columns follow the same order, so a set that is one column of many gets the bits that it would get alone.

use std::ops::Range;

use prefetch_index::prefetch_index;

use super::floats::LINE;
use super::vector::{array, for_each_target};

/// Independent sums, which a vector unit can work on at once.
pub(super) const LANES: usize = 8;

/// The values of a lane that are summed among themselves first, so that the lane's own sum is seldom waited for.
pub(super) const DEPTH: usize = 4;

/// The elements that give each lane that many.
pub(super) const BLOCK: usize = DEPTH * LANES;

/// The values that are summed while those that were asked for arrive in the cache.
const AHEAD: usize = 1024;

/// What is summed.
pub(super) trait Terms {
    const VALUES: bool = true;
    const SQUARES: bool = false;
    /// Whether they are deviations from the first value, all in f64. If not, each [`DEPTH`] are summed in f32.
    const HAVE_PIVOT: bool = false;

    #[inline(always)]
    fn pivot(values: &[f32]) -> f32 {
        if Self::HAVE_PIVOT { values[0] } else { 0.0 }
    }
}

/// The values alone.
pub(super) struct Plain;

impl Terms for Plain {}

/// The lanes of the sums, and of the squares, of the first of `rows`.
#[inline(always)]
pub(super) fn of_row<T: Terms>(rows: &[f32], len: usize) -> [[f64; LANES]; 2] {
    let (pivot, (whole, rest)) = (T::pivot(rows), rows[..len].as_chunks::<BLOCK>());
    let (pivots, mut sums, mut squares) = ([pivot; LANES], [0.0; LANES], [0.0; LANES]);
    for block in whole {
        accumulate::<T, DEPTH>(block, &pivots, &mut sums, &mut squares);
    }
    // Terms of 0 change no sum, so a short end needs only as many as fill the lanes once or twice.
    let end = &rows[len - rest.len()..];
    match rest.len().div_ceil(LANES) {
        0 => {}
        1 => accumulate::<T, 1>(&padded::<LANES>(end, rest.len(), pivot), &pivots, &mut sums, &mut squares),
        2 => accumulate::<T, 2>(&padded::<{ 2 * LANES }>(end, rest.len(), pivot), &pivots, &mut sums, &mut squares),
        _ => accumulate::<T, DEPTH>(&padded::<BLOCK>(end, rest.len(), pivot), &pivots, &mut sums, &mut squares),
    }
    [sums, squares]
}

/// The plain sum of the first of `rows`.
#[inline(always)]
pub(super) fn sum_of_row(rows: &[f32], len: usize) -> f64 {
    total(&of_row::<Plain>(rows, len)[0])
}

/// Inlined, it would have the compiler narrow the vectors of the loop before it to match.
#[inline(never)]
pub(super) fn total(&[a, b, c, d, e, f, g, h]: &[f64; LANES]) -> f64 {
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

/// The first `len` of `values`, and then `filler`.
#[inline(always)]
pub(super) fn padded<const N: usize>(values: &[f32], len: usize, filler: f32) -> [f32; N] {
    const MASKS: [[u32; BLOCK]; 2] = [[u32::MAX; BLOCK], [0; BLOCK]];
    // One load that reaches into the next rows, and a mask, cost less than a branch for each lane.
    let mut last;
    let values = match values.first_chunk::<N>() {
        Some(values) => values,
        None => {
            last = [0.0; N];
            last[..values.len()].copy_from_slice(values);
            &last
        }
    };
    let mask = &MASKS.as_flattened()[BLOCK - len..][..N];
    array(
        #[inline(always)]
        |at| f32::from_bits(values[at].to_bits() & mask[at] | filler.to_bits() & !mask[at]),
    )
}

/// The lanes of some adjacent columns: a few rows of sums, which the matrix's rows are dealt out to in turn.
pub(super) struct OfColumns {
    columns: usize,
    pivots: Vec<f32>,
    sums: Vec<f64>,
    squares: Vec<f64>,
    /// The values that do not yet give each lane [`DEPTH`] more.
    waiting: Vec<f32>,
}

impl OfColumns {
    /// Each column has this many `lanes`, a power of two.
    pub fn new(pivots: &[f32], lanes: usize) -> Self {
        let (columns, zeros) = (pivots.len(), || vec![0.0; lanes * pivots.len()]);
        Self { columns, pivots: pivots.repeat(lanes), sums: zeros(), squares: zeros(), waiting: Vec::new() }
    }

    /// Takes the next rows.
    pub fn absorb<T: Terms>(&mut self, mut values: &[f32]) {
        let Self { pivots, sums, squares, waiting, .. } = self;
        let len = DEPTH * pivots.len();
        if !waiting.is_empty() {
            waiting.extend(values.split_off(..values.len().min(len - waiting.len())).unwrap_or_default());
            if waiting.len() == len {
                accumulate_blocks::<T>(waiting, pivots, sums, squares);
                waiting.clear();
            }
        }
        accumulate_blocks::<T>(values, pivots, sums, squares);
        waiting.extend(values.chunks_exact(len).remainder());
    }

    /// Each column's pivot, sum and squares.
    pub fn finish<T: Terms>(&mut self) -> (&[f32], &[f64], &[f64]) {
        // Rows of pivots make the last block whole, and change no sum.
        let pivots = self.pivots[..self.columns].to_vec();
        while !self.waiting.is_empty() {
            self.absorb::<T>(&pivots);
        }
        (&self.pivots, fold(&mut self.sums, self.columns), fold(&mut self.squares, self.columns))
    }
}

for_each_target! {
    /// Adds each whole block of [`DEPTH`] rows to the row of `sums`.
    fn accumulate_blocks<T: Terms>(values: &[f32], pivots: &[f32], sums: &mut [f64], squares: &mut [f64]) {
        let (len, lines) = (sums.len(), sums.len() / LINE);
        let (pivots, squares) = (&pivots[..len], &mut squares[..len]);
        for block in values.chunks_exact(DEPTH * len) {
            let rows: [_; DEPTH] = array(|row| &block[row * len..][..len]);
            let mut add = |lanes: Range<usize>| {
                let (rows, pivots) = (array(|row| &rows[row][lanes.clone()]), &pivots[lanes.clone()]);
                accumulate_rows::<T, DEPTH>(rows, pivots, &mut sums[lanes.clone()], &mut squares[lanes]);
            };
            for line in 0..lines {
                // The processor does not foresee reads that go along several short rows at once.
                let later = block.len().max(AHEAD) + line * DEPTH * LINE;
                (0..DEPTH).for_each(|next| prefetch_index(block, later + next * LINE));
                add(line * LINE..(line + 1) * LINE);
            }
            add(lines * LINE..len);
        }
    }
}

/// Adds up to [`DEPTH`] rows of values to a row of `sums`. The other two are used only if the terms need them.
#[inline(always)]
pub(super) fn accumulate<T: Terms, const ROWS: usize>(
    block: &[f32],
    pivots: &[f32],
    sums: &mut [f64],
    squares: &mut [f64],
) {
    let len = sums.len();
    accumulate_rows::<T, ROWS>(array(|row| &block[row * len..][..len]), pivots, sums, squares);
}

#[inline(always)]
fn accumulate_rows<T: Terms, const ROWS: usize>(
    rows: [&[f32]; ROWS],
    pivots: &[f32],
    sums: &mut [f64],
    squares: &mut [f64],
) {
    let len = sums.len();
    let (pivots, squares) =
        (&pivots[..if T::HAVE_PIVOT { len } else { 0 }], &mut squares[..if T::SQUARES { len } else { 0 }]);
    for lane in 0..len {
        macro_rules! both {
            ($term:expr) => {
                rows.iter()
                    .map($term)
                    .fold((-0.0, -0.0), |(sum, square), term| (sum + term, term.mul_add(term, square)))
            };
        }
        let (sum, square): (f64, f64) = if T::HAVE_PIVOT {
            both!(|row| f64::from(row[lane]) - f64::from(pivots[lane]))
        } else {
            let (sum, square): (f32, f32) = both!(|row| row[lane]);
            (sum.into(), square.into())
        };
        if T::VALUES {
            sums[lane] += sum;
        }
        if T::SQUARES {
            squares[lane] += square;
        }
    }
}

/// Adds rows of this `len` up in pairs, and returns the one that is left.
#[inline(always)]
fn fold(mut rows: &mut [f64], len: usize) -> &[f64] {
    while rows.len() > len {
        let (front, back) = rows.split_at_mut(rows.len() / 2);
        front.iter_mut().zip(back).for_each(|(front, back)| *front += *back);
        rows = front;
    }
    rows
}
