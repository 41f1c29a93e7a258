//! Loops that the compiler vectorizes, with wider vectors than the build's target has where the processor has them.

use std::iter::repeat_n;

use arrayvec::ArrayVec;

pub(super) const MAX_ARGUMENTS: usize = 6;

/// Compiles a function for each instruction set. A call takes the best that the processor has.
///
/// The results are the same with each, since Rust reorders no floating-point operation and fuses only `mul_add`.
macro_rules! for_each_target {
    ($($function:tt)*) => {
        // VBMI2 leaves out the first processors with AVX-512, whose clocks it slows.
        #[rustversion::attr(since(1.89), multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2",
            "x86_64+avx2+fma",
        )))]
        #[rustversion::attr(before(1.89), multiversion::multiversion(targets("x86_64+avx2+fma")))]
        $($function)*
    };
}
pub(super) use for_each_target;

for_each_target! {
    #[inline]
    pub(super) fn with_best_instructions<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
}

/// Compiles `$body`, with all that is inlined into it, once for each instruction set.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::vector::with_best_instructions(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

/// One value of a formula, for some rows. What is broadcast is there only once.
#[derive(Clone, Copy, Default)]
pub(super) struct Sheet<'a> {
    pub values: &'a [f32],
    /// From the start of one row to that of the next. It is 0 if all rows are the same.
    pub pitch: usize,
    /// Whether a row is one value, for all of its elements.
    pub is_splat: bool,
}

impl<'a> Sheet<'a> {
    /// With a value for each element, and no gaps.
    #[inline]
    pub fn dense(values: &'a [f32], row_len: usize) -> Self {
        Self { values, pitch: row_len, is_splat: false }
    }

    /// The values from the start of a row on.
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.pitch..]
    }
}

/// A function's arguments in a strip, and the place for its results.
pub(super) struct Arguments<'a> {
    pub sheets: &'a [Sheet<'a>],
    pub row_len: usize,
    pub results: &'a mut [f32],
}

/// Which arguments are splats, with a bit for each. It may have bits past the last.
type Splats = u32;

/// The first argument streams by, and its elements share the others.
const ALL_BUT_FIRST: Splats = !1;

impl Arguments<'_> {
    #[inline(always)]
    pub fn each<const N: usize>(self, function: impl Fn([f32; N]) -> f32) {
        // As in `1 - v`.
        if const { N == 2 } { self.expecting::<N, 0, 0b01>(function) } else { self.expecting::<N, 0, 0>(function) }
    }

    /// The arguments after the function's own are its *weights*: perhaps a factor, and then perhaps an addend.
    #[inline(always)]
    pub fn each_weighted<const N: usize, const USUAL: Splats>(self, function: impl Fn([f32; N]) -> f32) {
        match self.sheets.len() - N {
            0 => self.expecting::<N, 0, USUAL>(function),
            1 => self.expecting::<N, 1, USUAL>(function),
            _ => self.expecting::<N, 2, USUAL>(function),
        }
    }

    /// A loop keeps its splats in registers, so there is one for each likely choice. Others are spread out first.
    #[inline(always)]
    fn expecting<const N: usize, const WEIGHTS: usize, const USUAL: Splats>(self, function: impl Fn([f32; N]) -> f32) {
        let splats = self.sheets.iter().rfold(0, |bits, sheet| bits << 1 | Splats::from(sheet.is_splat));
        let are = |likely: Splats| splats == likely & ((1 << (N + WEIGHTS)) - 1);
        let mut dense = |on: Arguments| for_each_row::<N, WEIGHTS, 0>(on.sheets, on.row_len, on.results, &function);
        if const { N + WEIGHTS > 3 } && splats == 0 && self.sheets[1..].iter().all(|sheet| sheet.pitch == 0) {
            self.in_pairs::<N, WEIGHTS>(&function);
        } else if splats == 0 {
            dense(self);
        } else if const { N > 1 } && are(ALL_BUT_FIRST) {
            for_each_row::<N, WEIGHTS, ALL_BUT_FIRST>(self.sheets, self.row_len, self.results, &function);
        } else if const { USUAL != 0 } && are(USUAL) {
            for_each_row::<N, WEIGHTS, USUAL>(self.sheets, self.row_len, self.results, &function);
        } else {
            self.spread(&mut dense);
        }
    }

    /// Where all arguments but the first are the same in each row, as in NHWC, two rows share the loads of those.
    #[inline(always)]
    fn in_pairs<const N: usize, const WEIGHTS: usize>(self, function: &impl Fn([f32; N]) -> f32) {
        let Self { sheets, row_len, results } = self;
        let (odd, paired) = results.split_at_mut(results.len() % (2 * row_len));
        for_each_row::<N, WEIGHTS, 0>(sheets, row_len, odd, function);
        let (upper, lower) = paired.split_at_mut(paired.len() / 2);
        for_each_pair::<N, WEIGHTS>(sheets, row_len, odd.len() / row_len, upper, lower, function);
    }

    fn spread(self, then: &mut dyn FnMut(Arguments)) {
        let (mut copies, Self { sheets, row_len, results }) = (<[Vec<f32>; MAX_ARGUMENTS]>::default(), self);
        let mut sheets: ArrayVec<_, MAX_ARGUMENTS> = sheets.iter().copied().collect();
        for (sheet, copy) in sheets.iter_mut().zip(&mut copies).filter(|(sheet, _)| sheet.is_splat) {
            copy.reserve(results.len());
            (0..results.len() / row_len).for_each(|row| copy.extend(repeat_n(sheet.row(row)[0], row_len)));
            *sheet = Sheet::dense(copy, row_len);
        }
        then(Arguments { sheets: &sheets, row_len, results });
    }
}

for_each_target! {
    /// A function of its own, since the compiler knows only of a parameter that `results` overlap nothing.
    fn for_each_row<const N: usize, const WEIGHTS: usize, const SPLATS: Splats>(
        sheets: &[Sheet],
        row_len: usize,
        mut results: &mut [f32],
        function: &impl Fn([f32; N]) -> f32,
    ) {
        let is_splat = |which: usize| SPLATS >> which & 1 == 1;
        // An argument that is absent or a splat has one that streams in its place, whose loads the compiler drops.
        let stand_in = sheets[SPLATS.trailing_ones() as usize];
        let given: [_; MAX_ARGUMENTS] = array(|which| if which < N + WEIGHTS { sheets[which] } else { stand_in });
        let mut row = 0;
        while let Some(results) = results.split_off_mut(..row_len) {
            let first = |which| if is_splat(which) { given[which].row(row)[0] } else { 0.0 };
            let firsts: [_; MAX_ARGUMENTS] = array(first);
            let streams = array(|which| &(if is_splat(which) { stand_in } else { given[which] }).row(row)[..row_len]);
            for_each_position(
                streams,
                results.iter_mut(),
                #[inline(always)]
                |result, values| {
                    let argument = |which| if is_splat(which) { firsts[which] } else { values[which] };
                    *result = weighted::<N, WEIGHTS>(function, argument);
                },
            );
            row += 1;
        }
    }
}

for_each_target! {
    /// Takes a row from each half of those from the `first` on. Memory gives two long runs faster than many short ones.
    fn for_each_pair<const N: usize, const WEIGHTS: usize>(
        sheets: &[Sheet],
        row_len: usize,
        first: usize,
        upper: &mut [f32],
        lower: &mut [f32],
        function: &impl Fn([f32; N]) -> f32,
    ) {
        let half = upper.len() / row_len;
        let mut streams = array(|which| &sheets[which.min(N + WEIGHTS - 1)].values[..row_len]);
        let pairs = upper.chunks_exact_mut(row_len).zip(lower.chunks_exact_mut(row_len));
        for (row, (upper, lower)) in (first..).zip(pairs) {
            streams[0] = &sheets[0].row(row)[..row_len];
            for_each_position(
                streams,
                upper.iter_mut().zip(lower).zip(&sheets[0].row(row + half)[..row_len]),
                #[inline(always)]
                |((upper, lower), &below), values| {
                    *upper = weighted::<N, WEIGHTS>(function, |which| values[which]);
                    *lower = weighted::<N, WEIGHTS>(function, |which| if which == 0 { below } else { values[which] });
                },
            );
        }
    }
}

#[inline(always)]
fn weighted<const N: usize, const WEIGHTS: usize>(
    function: impl Fn([f32; N]) -> f32,
    argument: impl Fn(usize) -> f32,
) -> f32 {
    let value = function(array(&argument));
    match WEIGHTS {
        0 => value,
        1 => value * argument(N),
        _ => value.mul_add(argument(N), argument(N + 1)),
    }
}

/// With indices in place of `zip`, a check of their bounds can remain, and leaves the end of each row to a scalar loop.
#[inline(always)]
fn for_each_position<T>(
    [a, b, c, d, e, f]: [&[f32]; MAX_ARGUMENTS],
    places: impl Iterator<Item = T>,
    visit: impl Fn(T, [f32; MAX_ARGUMENTS]),
) {
    for ((((((place, &a), &b), &c), &d), &e), &f) in places.zip(a).zip(b).zip(c).zip(d).zip(e).zip(f) {
        visit(place, [a, b, c, d, e, f]);
    }
}

/// Unlike the standard library's, this is sure to be inlined and unrolled.
#[inline(always)]
pub(super) fn array<T: Copy + Default, const N: usize>(entry: impl Fn(usize) -> T) -> [T; N] {
    let mut entries = [T::default(); N];
    for (which, slot) in entries.iter_mut().enumerate() {
        *slot = entry(which);
    }
    entries
}
