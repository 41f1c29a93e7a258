//! The values of whole sets, and of the call, for the few sets that a task works on.

use std::cell::Cell;

use arrayvec::ArrayVec;
use mvn_codegen::graph::{Graph, Id, Node, Scope, Statistic};

use super::convert::round_to;
use super::function::apply;
use super::moments::Moments;
use super::region::Region;
use super::task::Task;
use super::tensor::View;
use super::vector::{Arguments, Sheet, vectorized};
use super::walk::Placement;

thread_local! {
    /// The memory of the thread's last tables, which the next need neither allocate nor clear.
    static IDLE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// The nodes that get a table, in the order in which every task finds them. A table goes by its position in it.
#[derive(Default)]
pub(super) struct Contents(Vec<Id>);

/// How to work out one table.
#[derive(Clone, Debug)]
pub(super) struct Recipe {
    node: Node,
    /// The positions of their tables.
    arguments: ArrayVec<usize, 4>,
}

impl Contents {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn position(&self, id: Id) -> Option<usize> {
        self.0.iter().position(|&known| known == id)
    }

    /// Adds the tables that a task [learns](Tables::learn) next.
    pub fn expect(&mut self, statistics: &[Id]) {
        self.0.extend(statistics);
    }

    /// Adds the tables that are missing on the way to `wanted`, which a task then [fills](Tables::fill).
    pub fn plan(&mut self, graph: &Graph, wanted: impl IntoIterator<Item = Id>) -> Vec<Recipe> {
        let mut missing = graph.reach(wanted, |id| self.0.contains(&id));
        missing.retain(|id| !self.0.contains(id));
        self.0.extend(&missing);
        let recipe = |id: Id| Recipe {
            node: graph[id].clone(),
            arguments: graph[id].arguments().iter().filter_map(|&argument| self.position(argument)).collect(),
        };
        missing.into_iter().map(recipe).collect()
    }
}

/// The first of some [`Contents`], each with an entry for each set.
pub(super) struct Tables {
    sets: usize,
    placement: Placement,
    /// The tables, one after the other.
    entries: Vec<f32>,
    /// The entries that are known.
    known: usize,
}

impl Tables {
    /// None yet, and room for `count`.
    #[inline]
    pub fn new(count: usize, sets: &Region) -> Self {
        let (placement, sets) = (Placement::per_set(sets), sets.sets());
        let mut entries = IDLE.try_with(Cell::take).unwrap_or_default();
        entries.resize(entries.len().max(count * sets), 0.0);
        Self { sets, placement, entries, known: 0 }
    }

    #[inline]
    pub fn get(&self, table: usize) -> &[f32] {
        &self.entries[table * self.sets..][..self.sets]
    }

    /// The call's values are the same everywhere, so their tiles are too.
    #[inline]
    pub fn view(&self, table: usize, scope: Scope) -> View<'_> {
        View::of_floats(if scope == Scope::Call { &Placement::UNIFORM } else { &self.placement }, self.get(table))
    }

    /// Adds the next table.
    pub fn learn(&mut self, values: impl Iterator<Item = f32>) {
        let (_, table) = self.next();
        vectorized!(table.iter_mut().zip(values).for_each(|(entry, value)| *entry = value));
    }

    pub fn learn_moments(&mut self, statistic: Statistic, moments: &[Moments]) {
        let sets = moments.iter();
        match statistic {
            Statistic::Pivot => self.learn(sets.map(|set| set.rounded_mean())),
            Statistic::Offset => self.learn(sets.map(|set| set.rest_of_mean())),
            _ => self.learn(sets.map(|set| set.variance())),
        }
    }

    /// Adds a table for each recipe. `positions` has one element of each set.
    pub fn fill(&mut self, task: &Task, positions: &Region, recipes: &[Recipe]) {
        let numbers = task.call.numbers;
        for Recipe { node, arguments } in recipes {
            match *node {
                Node::Constant(bits) => self.next().1.fill(f32::from_bits(bits)),
                Node::Epsilon => self.next().1.fill(numbers.epsilon),
                Node::Alpha => self.next().1.fill(numbers.alpha),
                Node::Scalar(input) => self.next().1.fill(f32::from_bits(numbers.addresses[input] as u32)),
                Node::SetLen => self.next().1.fill(task.call.set_len as f32),
                Node::Input(input) | Node::Field(input, _) => {
                    task.input(input).field(node.field()).read(positions, self.next().1);
                }
                Node::Given(statistic, input) => {
                    self.learn_moments(statistic, &given(task.input(input), positions, statistic));
                }
                Node::Apply(function, _) => self.derive(arguments, |on| apply(function, on)),
                Node::Round(dtype, _) => self.derive(arguments, |on| round_to(dtype, on.sheets[0].values, on.results)),
                _ => unreachable!("{node:?} is needed before it is known"),
            }
        }
    }

    /// Adds the table that `write` makes of some earlier ones.
    #[inline(always)]
    fn derive(&mut self, arguments: &[usize], write: impl FnOnce(Arguments)) {
        let (sets, (known, results)) = (self.sets, self.next());
        let sheets: ArrayVec<_, 4> =
            arguments.iter().map(|table| Sheet::dense(&known[table * sets..][..sets], sets)).collect();
        write(Arguments { sheets: &sheets, row_len: sets, results });
    }

    /// The known entries, and the next table, which is to be written.
    #[inline(always)]
    fn next(&mut self) -> (&[f32], &mut [f32]) {
        let (known, rest) = self.entries.split_at_mut(self.known);
        self.known += self.sets;
        (known, &mut rest[..self.sets])
    }
}

impl Drop for Tables {
    fn drop(&mut self) {
        _ = IDLE.try_with(|idle| idle.set(std::mem::take(&mut self.entries)));
    }
}

/// The moments that the caller gives, about 0 if `statistic` is.
fn given(input: View, positions: &Region, statistic: Statistic) -> Vec<Moments> {
    let (mut moments, stored) = (vec![Moments::default(); positions.sets()], input.elements());
    input.placement.walk(positions).for_each(|offset, set| {
        let given = Moments::from_stored(std::array::from_fn(|field| stored[offset + field]));
        moments[set] = if statistic == Statistic::MeanSquare { given.about_zero() } else { given };
    });
    moments
}
