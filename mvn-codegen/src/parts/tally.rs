//! One thread's sums for one reduction, over all its chunks.

use super::function::larger_magnitude;
use super::{Context, SetAccumulator, Spot, Sums, Values, total, tree};
use crate::graph::{Id, Reducer, Reduction};
use crate::ptx::{Builder, F32, Pred};
use crate::schedule::most_plain_terms;

pub(crate) struct Tally<'k> {
    reduction: &'k Reduction,
    /// The adjacent elements of a vector that are sure to be of one set.
    run: usize,
    /// For each run of a vector.
    state: State<'k>,
}

enum State<'k> {
    AboutPivots(Vec<Running<'k>>),
    Plain(Vec<SetAccumulator<'k>>),
}

impl<'k> Tally<'k> {
    /// For a thread with this many `trips` at most.
    pub fn new(cx: &Context<'k>, reduction: &'k Reduction, trips: u64, run: usize) -> Self {
        let (reducer, runs) = (reduction.reducer, 0..cx.schedule.width as usize / run);
        let state = if matches!(reducer, Reducer::Moments { .. }) {
            let empty = Running::empty(cx.k, reducer);
            State::AboutPivots(runs.map(|_| if trips > 1 { empty.variable() } else { empty }).collect())
        } else {
            let plain = cx.spec.outputs().map(|output| most_plain_terms(cx.dtype(output))).min().unwrap_or(1);
            State::Plain(runs.map(|_| SetAccumulator::new(cx.k, reducer, trips, plain)).collect())
        };
        Self { reduction, run, state }
    }

    /// Takes in a tile, and gives the sums so far for each run of a vector.
    pub fn absorb(&self, values: &Values<'k>) -> Vec<Sums<'k>> {
        match &self.state {
            State::AboutPivots(running) => self.absorb_moments(values, running),
            State::Plain(runs) => {
                runs.iter().enumerate().map(|(position, run)| run.add(self.of_run(values, position))).collect()
            }
        }
    }

    /// One tile's sums for the run at this `position` of each vector.
    fn of_run(&self, values: &Values<'k>, position: usize) -> Sums<'k> {
        let (Reduction { reducer, values: ids, .. }, k) = (self.reduction, values.tile.cx.k);
        let of_value = |&id: &Id| {
            values.tile.spots.iter().enumerate().fold(k.constant(0.0), |so_far, (number, spot)| {
                let elements = position * self.run..(spot.width as usize).min((position + 1) * self.run);
                if *reducer != Reducer::Largest {
                    return values.add_to(so_far, id, number, elements, spot.counted);
                }
                let magnitudes: Vec<_> = values.floats(id, number)[elements].iter().map(|value| value.abs()).collect();
                larger_magnitude(so_far, spot.counted.select(tree(&magnitudes, &larger_magnitude), 0.0))
            })
        };
        Sums::of_totals(k, *reducer, &ids.iter().map(of_value).collect::<Vec<_>>())
    }

    fn absorb_moments(&self, values: &Values<'k>, running: &[Running<'k>]) -> Vec<Sums<'k>> {
        let (k, spots, run) = (values.tile.cx.k, &values.tile.spots, self.run);
        let floats: Vec<_> = (0..spots.len()).map(|spot| values.masked(self.reduction.values[0], spot)).collect();
        let counted = |spot: &Spot<'k>| spot.counted.select(k.constant(spot.width.min(run as u64) as f32), 0.0);
        let count = spots.iter().map(counted).fold(k.constant(0.0), |a, b| a + b) + running[0].sums.count;
        let absorb = |(position, before): (usize, &Running<'k>)| {
            let runs = floats.iter().zip(spots).map(|(values, spot)| Run {
                values: values.chunks(run).nth(position).unwrap_or_default(),
                counted: spot.counted,
            });
            before.sharing_count(running[0]).absorb(&runs.collect::<Vec<_>>(), count)
        };
        let after: Vec<_> = running.iter().enumerate().map(absorb).collect();
        running.iter().zip(&after).for_each(|(variable, &value)| variable.assign(value));
        after.iter().map(|running| running.sums).collect()
    }
}

/// Elements of one set from one vector. Their number is a power of two, and they are 0 unless they are counted.
struct Run<'k, 'a> {
    values: &'a [F32<'k>],
    counted: Pred<'k>,
}

/// One thread's moments for one set, about a pivot of its own.
#[derive(Clone, Copy)]
struct Running<'k> {
    sums: Sums<'k>,
    /// What rounding has dropped from the squares (Kahan), so that the error does not grow with the set.
    lost: F32<'k>,
}

impl<'k> Running<'k> {
    fn empty(k: &'k Builder, reducer: Reducer) -> Self {
        Self { sums: Sums::empty(k, reducer), lost: k.constant(0.0) }
    }

    fn variable(self) -> Self {
        Self { sums: self.sums.variable(), lost: self.lost.variable() }
    }

    fn assign(self, value: Self) {
        self.sums.assign(value.sums);
        self.lost.assign(value.lost);
    }

    /// A thread's sets all have as many elements, so one count serves them.
    fn sharing_count(self, other: Self) -> Self {
        Self { sums: Sums { count: other.sums.count, ..self.sums }, ..self }
    }

    /// Takes in a chunk, after which there are `count` elements.
    fn absorb(self, chunk: &[Run<'k, '_>], count: F32<'k>) -> Self {
        let (old, zero) = (self.sums.trimmed(), count.k.constant(0.0));
        let pivot = if old.reducer.moves_pivots() { next_pivot(old, chunk, count) } else { zero };
        let moved = Sums { squares: zero, ..old }.about(pivot);
        let (mut sums, mut squares) = (vec![moved.sum], vec![moved.squares]);
        for run in chunk {
            let centre = run.counted.select(pivot, 0.0);
            let deviations: Vec<_> = run.values.iter().map(|&value| value - centre).collect();
            sums.push(total(&deviations));
            // Short runs share a chain, since a fused step is half the work of a product and a sum.
            let start = if deviations.len() < 4 { squares.pop().unwrap_or(zero) } else { zero };
            squares.push(deviations.iter().fold(start, |squares, &deviation| deviation.mul_add(deviation, squares)));
        }
        let gain = total(&squares) - self.lost;
        let sums = Sums { count, pivot, sum: total(&sums), squares: old.squares + gain, ..old }.trimmed();
        Self { sums, lost: if old.reducer.has_squares() { sums.squares - old.squares - gain } else { zero } }
    }
}

/// The mean of all that the thread has seen. It is found from differences, so that equal elements give it exactly.
fn next_pivot<'k>(old: Sums<'k>, chunk: &[Run<'k, '_>], count: F32<'k>) -> F32<'k> {
    let totals: Vec<_> = chunk.iter().map(|run| total(run.values)).collect();
    let mean = |position: usize| totals[position] * (1.0 / chunk[position].values.len() as f32);
    // A thread without its first vector has none, but it may have an element at the end of a peeled set.
    let first = match chunk.iter().position(|run| run.values.len() != chunk[0].values.len()) {
        Some(edge) => chunk[0].counted.select(mean(0), mean(edge)),
        None => mean(0),
    };
    let start = if old.count.constant().is_some() { first } else { old.count.less_than(1.0).select(first, old.pivot) };
    let excess = |(run, &total): (&Run<'k, '_>, &F32<'k>)| {
        run.counted.select(start, 0.0).mul_add(-(run.values.len() as f32), total)
    };
    let excess: Vec<_> = chunk.iter().zip(&totals).map(excess).collect();
    (old.sum + total(&excess)).mul_add(count.at_least(1.0).recip(), start)
}
