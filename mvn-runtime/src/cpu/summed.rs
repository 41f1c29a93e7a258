//! The outputs that are sums over a broadcast, such as the gradient of a scale.
//!
//! They need not be batch-invariant, so they simply follow the order of the axes, which keeps blocks and runs whole.

use mvn_codegen::{Operands, SUMS_IN_A_PASS, Spec};

use super::lanes::{DEPTH, Plain, accumulate, sum_of_row};
use super::program::{Pass, Sources, Values};
use super::reduce::{Reduction, reduce};
use super::region::{Along, GRAIN, Region, TILE};
use super::tables::{Contents, Tables};
use super::task::Task;
use super::vector::vectorized;
use super::walk::{Placement, Walk};

/// The terms that a piece has of each sum at least, so that merging pieces costs little beside adding them up.
const TERMS: usize = 64;

/// The pass for a few outputs that are summed alike.
#[derive(Clone, Debug)]
pub(super) struct Summing {
    outputs: Operands,
    pass: Pass,
}

impl Summing {
    pub fn of(spec: &Spec) -> Self {
        let roots: Vec<_> = spec.graph.results().iter().map(|&(_, value)| value).collect();
        Self { outputs: spec.summed(), pass: Pass::to(&spec.graph, &roots, &mut Contents::default(), &[]) }
    }

    /// The elements that share a sum are a set like any other, so no thread needs its own copy of the whole output.
    pub fn run(&self, task: &mut Task, whole: &Region) {
        let Some(first) = self.outputs.first().and_then(|first| task.tensors[first].as_ref()) else { return };
        let (sets, Pass { recipes, program }) = (whole.grouped_by(&first.placement.strides), &self.pass);
        task.for_each_wave(self.outputs, &sets, |task, sets| {
            let (mut tables, positions) = (Tables::new(recipes.len(), sets), sets.only_sets());
            tables.fill(task, &positions, recipes);
            let values = Values { sources: Sources { task, tables: &tables }, program };
            let totals = reduce(&Sums { values, count: sets.sets() }, sets, task.threads);
            for (position, output) in self.outputs.enumerate() {
                let sums: Vec<_> = totals.iter().map(|totals| totals[position] as f32).collect();
                task.write(output, 0, &positions, &sums);
            }
        });
    }
}

/// `count` sums of each output.
struct Sums<'a> {
    values: Values<'a>,
    count: usize,
}

impl Reduction for Sums<'_> {
    type Result = [f64; SUMS_IN_A_PASS];
    const BLANK: Self::Result = [0.0; SUMS_IN_A_PASS];

    fn piece(&self) -> usize {
        (GRAIN / self.count).max(TERMS)
    }

    fn neighbours(&self) -> usize {
        self.count
    }

    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]) {
        let (placement, mut totals) = (Placement::per_set(pieces), [const { Vec::new() }; SUMS_IN_A_PASS]);
        // A tile is one strip, so it is a small one. It has as many rows of terms as are added at once.
        let size = (TILE / 4).next_multiple_of(DEPTH * placement.walk(pieces).run.len).min(TILE);
        self.values.program.with_scratch(|scratch| {
            pieces.for_each_part(Along::All, size, &mut |tile| {
                self.values.visit(scratch, tile, tile.size(Along::All), &mut |output, _, terms| {
                    totals[output].resize(self.count, 0.0);
                    add(terms, &placement.walk(tile), &mut totals[output]);
                });
            });
        });
        for (output, totals) in totals.iter().enumerate() {
            results.iter_mut().zip(totals).for_each(|(result, &total)| result[output] = total);
        }
    }

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result {
        std::array::from_fn(|output| first[output] + second[output])
    }
}

/// Adds each value to the total that `walk` leads to.
fn add(values: &[f32], walk: &Walk, totals: &mut [f64]) {
    let len = walk.run.len;
    match (walk.round().as_ref().unwrap_or(walk).contiguous(), walk.run.stride) {
        (Some(offsets), _) => vectorized!({
            let (totals, mut blocks) = (&mut totals[offsets], values.chunks_exact(DEPTH * len));
            for block in &mut blocks {
                accumulate::<Plain, DEPTH>(block, &[], totals, &mut []);
            }
            for row in blocks.remainder().chunks_exact(len) {
                accumulate::<Plain, 1>(row, &[], totals, &mut []);
            }
        }),
        (_, 0) => walk.for_each_run(
            #[inline(always)]
            |set, run| {
                totals[set] += sum_of_row(&values[run.start..], len);
            },
        ),
        _ => walk.for_each(|set, element| totals[set] += f64::from(values[element])),
    }
}
