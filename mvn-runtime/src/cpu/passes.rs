//! A graph on the CPU: for a few sets at a time, a pass for each reduction and then one that writes.

use std::sync::Arc;

use mvn_codegen::graph::{Graph, Id, Node, Reducer, Reduction, Scope, Usage};
use mvn_codegen::{Operand, Operands, Role, SUMS_IN_A_PASS, Spec, Step};

use super::function::largest_bits;
use super::lanes::Plain;
use super::measure::measure;
use super::moments::{Moments, Squares};
use super::program::{Pass, Program, Sources, Values};
use super::reduce::{self, for_each_few_rows, reduce};
use super::region::{Along, Region};
use super::tables::{Contents, Tables};
use super::task::Task;
use super::vector::vectorized;
use super::writing::Writing;

/// A problem's passes, ready to run.
#[derive(Clone, Debug)]
pub(super) struct Passes {
    spec: Arc<Spec>,
    early: Option<Early>,
    /// For each of the graph's reductions.
    reducing: Vec<Pass>,
    /// For the other outputs with a value for each element or block.
    writing: Writing,
    /// Each field of the outputs with a value for each set, and its table.
    per_set: Vec<(Operand, usize, usize)>,
    /// How many tables all of the above have.
    tables: usize,
    stored: Operands,
}

/// Outputs that are written first and then read, and not worked out in each pass. A residual's sum is the usual one.
#[derive(Clone, Debug)]
struct Early {
    writing: Writing,
    /// The inputs that the later passes read, and the passes for a call in which one of those would be overwritten.
    still_read: Operands,
    otherwise: Box<Passes>,
}

impl Passes {
    /// For a `spec` whose outputs are all stored.
    pub fn of(spec: &Arc<Spec>) -> Self {
        Self::beginning_with(spec, &early_outputs(spec))
    }

    fn beginning_with(spec: &Arc<Spec>, written: &[(Operand, Id)]) -> Self {
        let (graph, mut contents) = (&spec.graph, Contents::default());
        let first: Operands = written.iter().map(|&(output, _)| output).collect();
        let early = (!first.is_empty()).then(|| {
            let later = graph.reach(graph.results().iter().map(|it| it.1), |id| written.iter().any(|it| it.1 == id));
            Early {
                writing: Writing::of(spec, first, &mut contents, &[]),
                still_read: later.into_iter().filter_map(|id| graph[id].input()).collect(),
                otherwise: Box::new(Self::beginning_with(spec, &[])),
            }
        });
        let reducing = spec.phases.reductions.iter().map(|reduction| {
            let pass = Pass::to(graph, &reduction.values, &mut contents, written);
            contents.expect(&reduction.statistics);
            pass
        });
        let reducing = reducing.collect();

        let mut writing = Writing::of(spec, spec.stored_by_element() - first, &mut contents, written);
        let fields = |output| graph.values_of(output).enumerate().map(move |(field, id)| (output, field, id));
        let per_set = || spec.stored_by_set().flat_map(fields);
        writing.pass.recipes.extend(contents.plan(graph, per_set().map(|(.., id)| id)));
        let per_set =
            per_set().filter_map(|(output, field, id)| Some((output, field, contents.position(id)?))).collect();
        Self {
            spec: spec.clone(),
            early,
            reducing,
            writing,
            per_set,
            tables: contents.len(),
            stored: spec.used_as(Usage::Stored),
        }
    }

    pub fn run(&self, task: &mut Task, whole: &Region) {
        if let Some(Early { writing, still_read, otherwise }) = &self.early
            && still_read.filter_map(|input| task.call.holders[input]).any(|holder| writing.outputs.has(holder))
        {
            return otherwise.run(task, whole);
        }
        task.for_each_wave(self.stored, whole, |task, sets| self.store(task, sets));
    }

    /// Writes every stored output of whole `sets`.
    fn store(&self, task: &mut Task, sets: &Region) {
        let (mut tables, positions) = (Tables::new(self.tables, sets), sets.only_sets());
        if let Some(Early { writing, .. }) = &self.early {
            tables.fill(task, &positions, &writing.pass.recipes);
            writing.run(task, sets, &tables);
        }
        for (reduction, pass) in self.spec.phases.reductions.iter().zip(&self.reducing) {
            tables.fill(task, &positions, &pass.recipes);
            learn(&self.spec, task, &mut tables, sets, reduction, &pass.program);
        }
        tables.fill(task, &positions, &self.writing.pass.recipes);
        for &(output, field, table) in &self.per_set {
            task.write(output, field, &positions, tables.get(table));
        }
        self.writing.run(task, sets, &tables);
    }
}

/// The outputs of floats that a reduction depends on, and that depend on none, each with its value.
fn early_outputs(spec: &Spec) -> Vec<(Operand, Id)> {
    let graph = &spec.graph;
    let reduced = graph.reach(spec.phases.reductions.iter().flat_map(|it| &it.values).copied(), |_| false);
    let is_early = |&(output, id): &(Operand, Id)| {
        let is_float = spec.stored_by_element().has(output) && spec.dtype(output).saturation().is_none();
        let is_computed = graph.scope(id) == Scope::Element && graph[id].input().is_none();
        let waits = || graph.reach([id], |_| false).into_iter().any(|id| matches!(graph[id], Node::Reduce(..)));
        is_float && is_computed && graph.dtype(id) == spec.dtype(output) && reduced.contains(&id) && !waits()
    };
    graph.results().iter().copied().filter(is_early).collect()
}

/// Fills the tables of a reduction's statistics.
fn learn(spec: &Spec, task: &mut Task, tables: &mut Tables, sets: &Region, reduction: &Reduction, program: &Program) {
    let (graph, values): (&Graph, _) = (&spec.graph, Values { sources: Sources { task, tables }, program });
    match reduction.reducer {
        Reducer::Moments { centered, .. } => {
            let measure = if centered { measure::<Squares<true>, 1> } else { measure::<Squares<false>, 1> };
            let moments = measure(values, sets, task.threads).into_flattened();
            for &id in &reduction.statistics {
                let Node::Reduce(statistic, _) = graph[id] else { unreachable!("a statistic is a reduction's") };
                tables.learn_moments(statistic, &moments);
            }
            if spec.step == Step::Moments {
                store_moments(task, sets, &moments);
            }
        }
        Reducer::Largest => {
            let largest = reduce(&values, sets, task.threads);
            tables.learn(largest.iter().copied().map(f32::from_bits));
        }
        Reducer::Sums(count) => {
            let totals = measure::<Plain, SUMS_IN_A_PASS>(values, sets, task.threads);
            (0..count).for_each(|position| tables.learn(totals.iter().map(|totals| totals[position] as f32)));
        }
    }
}

fn store_moments(task: &mut Task, sets: &Region, moments: &[Moments]) {
    let Some(output) = &mut task.tensors[Role::Moments] else { return };
    let (walk, stored) = (output.placement.walk(&sets.only_sets()), output.elements_mut());
    walk.for_each(|offset, set| stored[offset..][..3].copy_from_slice(&moments[set].stored()));
}

/// The bits of each set's largest magnitude.
impl reduce::Reduction for Values<'_> {
    type Result = u32;
    const BLANK: u32 = 0;

    fn of_pieces(&self, pieces: &Region, largest: &mut [u32]) {
        let len = pieces.size(Along::Reduced);
        for_each_few_rows(*self, pieces, largest, |_, rows, largest| {
            vectorized!(rows.chunks_exact(len).zip(largest).for_each(|(row, largest)| *largest = largest_bits(row)));
        });
    }

    fn merge(first: u32, second: u32) -> u32 {
        first.max(second)
    }
}
