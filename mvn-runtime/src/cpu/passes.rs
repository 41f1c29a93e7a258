//! A graph on the CPU: for a few sets at a time, a pass for each reduction and then one that writes.

use mvn_codegen::graph::{Fold, Graph, Id, Node, Reduction, Scope, Usage};
use mvn_codegen::{DType, Operand, Operands, Role, SUMS_IN_A_PASS, Spec, Step};

use super::function::largest_bits;
use super::measure::{self, measure};
use super::moments::Moments;
use super::reduce::{self, for_each_tile_of_rows, reduce};
use super::region::{Along, Region, TILE};
use super::scratch::Scratch;
use super::steps::{Sources, Steps};
use super::tables::{Contents, Recipe, Tables};
use super::task::Task;
use super::vector::vectorized;
use super::walk::Placement;

/// The most values that one pass sums.
const SUMS: usize = SUMS_IN_A_PASS;

/// A problem's passes, ready to run.
#[derive(Clone, Debug)]
pub(super) struct Passes {
    /// For each of the graph's reductions.
    reducing: Vec<Pass>,
    /// The outputs with a value for each element or block, and the pass that finds those.
    writing: (Operands, Pass),
    /// Each field of the outputs with a value for each set, and its table.
    per_set: Vec<(Operand, usize, usize)>,
    /// How many tables all of the above have.
    tables: usize,
    stored: Operands,
}

#[derive(Clone, Debug)]
struct Pass {
    /// The tables to fill first.
    recipes: Vec<Recipe>,
    steps: Steps,
}

impl Pass {
    fn to(graph: &Graph, roots: &[Id], contents: &mut Contents) -> Self {
        let read = graph.reach(roots.iter().copied(), |id| graph.scope(id) <= Scope::Set);
        let recipes = contents.plan(graph, read.into_iter().filter(|&id| graph.scope(id) <= Scope::Set));
        Self { recipes, steps: Steps::new(graph, roots, contents) }
    }
}

impl Passes {
    /// For a `spec` whose outputs are all stored, or all summed alike.
    pub fn of(spec: &Spec) -> Self {
        let (graph, mut contents) = (&spec.graph, Contents::default());
        let reducing = spec.phases.reductions.iter().map(|reduction| {
            let pass = Pass::to(graph, &reduction.values, &mut contents);
            contents.expect(&reduction.statistics);
            pass
        });
        let reducing = reducing.collect();

        let by_element = spec.stored_by_element() | spec.summed();
        let Pass { mut recipes, steps } = Pass::to(graph, &roots(spec, by_element), &mut contents);
        let fields = |output| graph.values_of(output).enumerate().map(move |(field, id)| (output, field, id));
        let per_set = || spec.stored_by_set().flat_map(fields);
        recipes.extend(contents.plan(graph, per_set().map(|(.., id)| id)));
        let stored = spec.used_as(Usage::Stored);
        Self {
            reducing,
            writing: (by_element, Pass { recipes, steps: if stored.is_empty() { steps } else { steps.kept_apart() } }),
            per_set: per_set()
                .filter_map(|(output, field, id)| Some((output, field, contents.position(id)?)))
                .collect(),
            tables: contents.len(),
            stored,
        }
    }

    pub fn run(&self, task: &mut Task, whole: &Region) {
        if !self.stored.is_empty() {
            return task.for_each_wave(self.stored, whole, &|task, sets| self.store(task, sets));
        }
        // The elements that share a sum are a set like any other, so no thread needs its own copy of the output.
        let (outputs, pass) = &self.writing;
        if let Some(first) = outputs.first().and_then(|first| task.tensors[first].as_ref()) {
            let sets = whole.grouped_by(&first.placement.strides);
            task.for_each_wave(*outputs, &sets, &|task, sets| write_sums(task, sets, *outputs, pass));
        }
    }

    /// Writes every stored output of whole `sets`.
    fn store(&self, task: &mut Task, sets: &Region) {
        let (mut tables, positions) = (Tables::new(self.tables, sets), sets.only_sets());
        for (reduction, pass) in task.call.spec.phases.reductions.iter().zip(&self.reducing) {
            tables.fill(task, &positions, &pass.recipes);
            learn(task, &mut tables, sets, reduction, &pass.steps);
        }
        let (outputs, pass) = &self.writing;
        tables.fill(task, &positions, &pass.recipes);
        self.per_set
            .iter()
            .for_each(|&(output, field, table)| task.write(output, field, &positions, tables.get(table)));
        if !outputs.is_empty() {
            write(task, sets, &tables, *outputs, &pass.steps);
        }
    }
}

/// The values of these outputs, before the rounding that storing does anyway.
fn roots(spec: &Spec, outputs: Operands) -> Vec<Id> {
    let unrounded = |&(output, id): &(Operand, Id)| match spec.graph[id] {
        Node::Round(dtype, value) if spec.tensor(output).usage == Usage::Stored && dtype == spec.dtype(output) => value,
        _ => id,
    };
    spec.graph.results().iter().filter(|result| outputs.has(result.0)).map(unrounded).collect()
}

/// Fills the tables of a reduction's statistics.
fn learn(task: &mut Task, tables: &mut Tables, sets: &Region, reduction: &Reduction, steps: &Steps) {
    let (graph, values): (&Graph, _) = (&task.call.spec.graph, Values { sources: Sources { task, tables }, steps });
    match reduction.fold {
        Fold::Moments { centered, .. } => {
            let moments = measure(&MomentsOf { values, centered }, sets).into_flattened();
            for &id in &reduction.statistics {
                let Node::Reduce(statistic, _) = graph[id] else { unreachable!("a statistic is a reduction's") };
                tables.learn_moments(statistic, &moments);
            }
            if task.call.spec.step == Step::Moments {
                store_moments(task, sets, &moments);
            }
        }
        Fold::Largest => {
            let largest = reduce(&values, sets);
            tables.learn(largest.iter().copied().map(f32::from_bits));
        }
        Fold::Sums(count) => {
            let totals = measure(&values, sets);
            (0..count).for_each(|position| tables.learn(totals.iter().map(|totals| totals[position] as f32)));
        }
    }
}

fn store_moments(task: &mut Task, sets: &Region, moments: &[Moments]) {
    let Some(output) = &mut task.tensors[Role::Moments] else { return };
    let (walk, stored) = (output.placement.walk(&sets.only_sets()), output.elements_mut());
    walk.for_each(|offset, set| stored[offset..][..3].copy_from_slice(&moments[set].stored()));
}

fn write(task: &mut Task, region: &Region, tables: &Tables, outputs: Operands, steps: &Steps) {
    if let Some(halves) = task.halves(region) {
        return task.fork(outputs, &halves, |task, half| write(task, half, tables, outputs, steps));
    }
    // The last step can write straight into its output, unless an input is read from there.
    let is_direct = |&output: &Operand| task.call.spec.dtype(output) == DType::F32 && !task.call.replacing.has(output);
    let direct = steps.last_root().and_then(|root| { outputs }.nth(root)).filter(is_direct);
    let mut write_tile = |scratch: &mut Scratch, tile: &Region| {
        let mut run =
            |task: &Task, floats: Option<&mut [f32]>| steps.run(scratch, Sources { task, tables }, tile, floats);
        let written = direct.filter(|&output| task.lend(output, tile, |task, floats| run(task, Some(floats))));
        if written.is_none() {
            run(task, None);
        }
        for (root, output) in outputs.enumerate().filter(|&(_, output)| Some(output) != written) {
            task.write(output, 0, tile, steps.kept(scratch, root));
        }
    };
    steps.with_scratch(|scratch| region.for_each_part(Along::All, TILE, &mut |tile| write_tile(scratch, tile)));
}

fn write_sums(task: &mut Task, sets: &Region, outputs: Operands, Pass { recipes, steps }: &Pass) {
    let (mut tables, positions) = (Tables::new(recipes.len(), sets), sets.only_sets());
    tables.fill(task, &positions, recipes);
    let values = Values { sources: Sources { task, tables: &tables }, steps };
    let totals =
        if task.call.spec.graph.period() == 1 { measure(&values, sets).to_vec() } else { values.sum_in_order(sets) };
    for (position, output) in outputs.enumerate() {
        let sums: Vec<_> = totals.iter().map(|totals| totals[position] as f32).collect();
        task.write(output, 0, &positions, &sums);
    }
}

/// What a pass reduces.
#[derive(Clone, Copy)]
struct Values<'a> {
    sources: Sources<'a>,
    steps: &'a Steps,
}

impl Values<'_> {
    fn at<'a, const N: usize>(&'a self, scratch: &'a mut Scratch, tile: &Region) -> [Option<&'a [f32]>; N] {
        self.steps.run(scratch, self.sources, tile, None);
        std::array::from_fn(|root| self.steps.root(scratch, self.sources, root))
    }

    /// Each set's sums, from tiles that keep the order of the axes. Blocks and runs then stay whole across sets.
    fn sum_in_order(&self, sets: &Region) -> Vec<[f64; SUMS]> {
        let (mut totals, placement) = (vec![[0.0; SUMS]; sets.sets()], Placement::per_set(sets));
        self.steps.with_scratch(|scratch| {
            sets.for_each_part(Along::All, TILE, &mut |tile| {
                for (position, values) in self.at::<SUMS>(scratch, tile).into_iter().flatten().enumerate() {
                    placement.walk(tile).for_each(|set, element| totals[set][position] += f64::from(values[element]));
                }
            });
        });
        totals
    }
}

impl measure::Source<SUMS> for Values<'_> {
    type Total = f64;

    fn with_scratch(&self, work: impl FnOnce(&mut Scratch)) {
        self.steps.with_scratch(work);
    }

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

    fn with_scratch(&self, work: impl FnOnce(&mut Scratch)) {
        self.values.steps.with_scratch(work);
    }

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
        let len = pieces.size(Along::Reduced);
        self.steps.with_scratch(|scratch| {
            for_each_tile_of_rows(pieces, largest, |tile, largest| {
                let [values] = self.at(scratch, tile);
                let rows = values.unwrap_or_default().chunks_exact(len);
                vectorized!(for (row, largest) in rows.zip(largest) {
                    *largest = largest_bits(row);
                });
            })
        });
    }

    fn merge(first: u32, second: u32) -> u32 {
        first.max(second)
    }
}
