//! A graph on the CPU: for a few sets at a time, a pass for each reduction and then one that writes.

use mvn_codegen::graph::{Fold, Graph, Id, Node, Reduction, Scope, Statistic, Usage};
use mvn_codegen::{DType, Operand, Operands, Problem};

use super::function::largest_bits;
use super::measure::{self, measure};
use super::moments::Moments;
use super::reduce::{self, for_each_tile_of_rows, reduce};
use super::region::{Along, Region, TILE};
use super::steps::{Scratch, Steps};
use super::tables::Tables;
use super::task::Task;

/// The most values that one pass sums.
const SUMS: usize = 3;

/// A problem's passes, ready to run.
#[derive(Clone, Debug)]
pub(super) struct Passes {
    /// For each of the graph's reductions.
    reducing: Vec<Steps>,
    /// The outputs with a value for each element or block, and the steps to those.
    writing: (Operands, Steps),
    /// The same for each group of outputs that are summed alike.
    summing: Vec<(Operands, Steps)>,
    stored: Operands,
}

impl Passes {
    pub fn of(problem: &Problem) -> Self {
        let (spec, graph) = (&problem.spec, &problem.spec.graph);
        let steps = |outputs: Operands| {
            let results = graph.results().iter().filter(|result| outputs.has(result.0));
            // Storing rounds.
            let unrounded = |&(output, id): &(Operand, Id)| match graph[id] {
                Node::Round(dtype, value)
                    if spec.tensor(output).usage == Usage::Stored && dtype == spec.dtype(output) =>
                {
                    value
                }
                _ => id,
            };
            (outputs, Steps::kept_apart(graph, results.map(unrounded).collect()))
        };
        let few = |group: Operands| {
            group.collect::<Vec<_>>().chunks(SUMS).map(|few| few.iter().copied().collect()).collect::<Vec<_>>()
        };
        Self {
            reducing: spec
                .phases
                .reductions
                .iter()
                .map(|reduction| Steps::new(graph, reduction.values.to_vec()))
                .collect(),
            writing: steps(spec.stored_by_element()),
            summing: problem.summed_alike().into_iter().flat_map(few).map(steps).collect(),
            stored: spec.used_as(Usage::Stored),
        }
    }

    pub fn run(&self, task: &mut Task, whole: &Region) {
        if !self.stored.is_empty() {
            task.for_each_wave(self.stored, whole, &|task, sets| self.store(task, sets));
        }
        // The elements that share a sum are a set like any other, so no thread needs its own copy of the output.
        for (outputs, steps) in &self.summing {
            let Some(first) = outputs.first().and_then(|first| task.tensors[first].as_ref()) else { continue };
            let sets = whole.grouped_by(&first.placement.strides);
            task.for_each_wave(*outputs, &sets, &|task, sets| write_sums(task, sets, *outputs, steps));
        }
    }

    /// Writes every stored output of whole `sets`.
    fn store(&self, task: &mut Task, sets: &Region) {
        let (spec, mut tables) = (task.call.spec, Tables::new(task.call.spec, sets));
        for (reduction, steps) in spec.phases.reductions.iter().zip(&self.reducing) {
            tables.fill(task, steps.shared());
            learn(task, &mut tables, sets, reduction, steps);
        }
        let is_per_set = |&&(output, _): &&(Operand, Id)| {
            spec.tensor(output).scope == Scope::Set && spec.dtype(output) != DType::F64
        };
        let per_set = || spec.graph.results().iter().filter(is_per_set);
        let (outputs, steps) = &self.writing;
        tables.fill(task, per_set().map(|result| result.1).chain(steps.shared()));
        per_set().for_each(|&(output, id)| task.write(output, &sets.only_sets(), tables.get(id)));
        if !outputs.is_empty() {
            write(task, sets, &tables, *outputs, steps);
        }
    }
}

/// Fills the tables of a reduction's statistics.
fn learn(task: &mut Task, tables: &mut Tables, sets: &Region, reduction: &Reduction, steps: &Steps) {
    let (graph, values): (&Graph, _) = (&task.call.spec.graph, Values { task, tables, steps });
    match reduction.fold {
        Fold::Moments { centered, .. } => {
            let moments = measure(&MomentsOf { values, centered }, sets).into_flattened();
            for &id in &reduction.statistics {
                let Node::Reduce(statistic, _) = graph[id] else { continue };
                tables.learn_moments(id, statistic, &moments);
                let is_moments =
                    |result: &&(Operand, Id)| result.1 == id && task.call.spec.dtype(result.0) == DType::F64;
                if let Some(output) = graph.results().iter().find(is_moments).and_then(|it| task.tensors[it.0].as_mut())
                {
                    let (walk, stored) = (output.placement.walk(&sets.only_sets()), output.elements_mut());
                    walk.for_each(|offset, set| stored[offset..][..3].copy_from_slice(&moments[set].stored()));
                }
            }
        }
        Fold::Largest => {
            let largest = reduce(&values, sets);
            tables.learn(reduction.statistics[0], largest.into_iter().map(f32::from_bits));
        }
        Fold::Averages(_) => {
            let (totals, count) = (measure(&values, sets), sets.size(Along::Reduced) as f64);
            for (position, &id) in reduction.statistics.iter().enumerate() {
                debug_assert!(matches!(graph[id], Node::Reduce(Statistic::Average, _)));
                tables.learn(id, totals.iter().map(|totals| (totals[position] / count) as f32));
            }
        }
    }
}

fn write(task: &mut Task, region: &Region, tables: &Tables, outputs: Operands, steps: &Steps) {
    if let Some(halves) = task.halves(region) {
        return task.fork(outputs, &halves, |task, half| write(task, half, tables, outputs, steps));
    }
    let mut scratch = Scratch::default();
    region.for_each_part(Along::All, TILE, &mut |tile| {
        steps.run(&mut scratch, task, tables, tile);
        outputs.enumerate().for_each(|(root, output)| task.write(output, tile, steps.kept(&scratch, root)));
    });
}

fn write_sums(task: &mut Task, sets: &Region, outputs: Operands, steps: &Steps) {
    // These sets are not the graph's, so only the call's values have tables.
    let (graph, mut tables) = (&task.call.spec.graph, Tables::new(task.call.spec, sets));
    tables.fill(task, steps.shared().filter(|&id| graph.scope(id) == Scope::Call));
    let totals = measure(&Values { task, tables: &tables, steps }, sets);
    for (position, output) in outputs.enumerate() {
        let sums: Vec<_> = totals.iter().map(|totals| totals[position] as f32).collect();
        task.write(output, &sets.only_sets(), &sums);
    }
}

/// What a pass reduces.
#[derive(Clone, Copy)]
struct Values<'a> {
    task: &'a Task<'a>,
    tables: &'a Tables,
    steps: &'a Steps,
}

impl Values<'_> {
    fn at<'a, const N: usize>(&'a self, scratch: &'a mut Scratch, tile: &Region) -> [Option<&'a [f32]>; N] {
        self.steps.run(scratch, self.task, self.tables, tile);
        std::array::from_fn(|root| self.steps.root(scratch, self.task, self.tables, root))
    }
}

impl measure::Source<SUMS> for Values<'_> {
    type Total = f64;
    type Scratch = Scratch;

    fn read<'a>(&'a self, scratch: &'a mut Scratch, tile: &Region) -> [Option<&'a [f32]>; SUMS] {
        self.at(scratch, tile)
    }
}

struct MomentsOf<'a> {
    values: Values<'a>,
    centered: bool,
}

impl measure::Source<1> for MomentsOf<'_> {
    type Total = Moments;
    type Scratch = Scratch;

    fn is_centered(&self) -> bool {
        self.centered
    }

    fn read<'a>(&'a self, scratch: &'a mut Scratch, tile: &Region) -> [Option<&'a [f32]>; 1] {
        self.values.at(scratch, tile)
    }
}

/// The bits of each set's largest magnitude.
impl reduce::Reduction for Values<'_> {
    type Result = u32;
    const BLANK: u32 = 0;

    fn of_pieces(&self, pieces: &Region, largest: &mut [u32]) {
        let (mut scratch, len) = (Scratch::default(), pieces.size(Along::Reduced));
        for_each_tile_of_rows(pieces, largest, |tile, largest| {
            let [values] = self.at(&mut scratch, tile);
            for (row, largest) in values.unwrap_or_default().chunks_exact(len).zip(largest) {
                *largest = largest_bits(row);
            }
        });
    }

    fn merge(first: u32, second: u32) -> u32 {
        first.max(second)
    }
}
