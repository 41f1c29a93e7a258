//! Some of a graph's values for one tile, worked out one operation at a time.

use arrayvec::ArrayVec;
use mvn_codegen::Operand;
use mvn_codegen::graph::{Graph, Id, Scope};

use super::normalize::Runs;
use super::operation::{Core, MAX_ARGUMENTS, Operation};
use super::region::{Along, Region, TILE};
use super::scratch::Scratch;
use super::tables::{Contents, Tables};
use super::task::Task;
use super::tensor::View;

/// The way from the inputs and the tables to a few values, the *roots*.
#[derive(Clone, Debug)]
pub(super) struct Steps {
    /// What is read and not computed. Each has a reader.
    leaves: Vec<Leaf>,
    steps: Vec<Step>,
    roots: Vec<Place>,
    buffers: usize,
    /// The long runs of a rotation make larger tiles, whose memory a thread should not hold for life.
    has_large_tiles: bool,
}

#[derive(Clone, Copy, Debug)]
enum Leaf {
    /// A field of an input.
    Input(Operand, usize),
    Table(usize, Scope),
}

#[derive(Clone, Debug)]
struct Step {
    operation: Operation,
    arguments: ArrayVec<Place, MAX_ARGUMENTS>,
    buffer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Leaf(usize),
    Buffer(usize),
}

/// Where the leaves come from.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub task: &'a Task<'a>,
    pub tables: &'a Tables,
}

impl Steps {
    /// A buffer is used again once its node's last reader has run, which keeps a tile's work in the cache.
    pub fn new(graph: &Graph, roots: &[Id], contents: &Contents) -> Self {
        let pass = graph.pass(roots, &[]);
        let (inputs, nodes): (Vec<_>, Vec<_>) = pass.nodes.iter().partition(|&&id| graph[id].input().is_some());
        let (leaves, operations) = ([inputs, pass.shared].concat(), operations(graph, &nodes, roots));
        let place = |tenants: &[Id], id: &Id| match tenants.iter().position(|tenant| tenant == id) {
            Some(buffer) => Place::Buffer(buffer),
            None => Place::Leaf(leaves.iter().position(|leaf| leaf == id).expect("a value is computed or read")),
        };

        let (mut tenants, mut steps) = (Vec::new(), Vec::new());
        for (position, &(id, operation, ref arguments)) in operations.iter().enumerate() {
            let is_read = |tenant| operations[position..].iter().any(|(.., arguments)| arguments.contains(tenant));
            let buffer = tenants.iter().position(|tenant| !roots.contains(tenant) && !is_read(tenant));
            let buffer = buffer.unwrap_or(tenants.len());
            steps.push(Step { operation, arguments: arguments.iter().map(|id| place(&tenants, id)).collect(), buffer });
            tenants.splice(buffer..tenants.len().min(buffer + 1), [id]);
        }
        let leaf = |&id: &Id| match (contents.position(id), graph[id].input()) {
            (Some(table), _) => Leaf::Table(table, graph.scope(id)),
            (None, Some(input)) => Leaf::Input(input, graph[id].field()),
            (None, None) => unreachable!("{:?} has no table", graph[id]),
        };
        let has_large_tiles = graph.period() > TILE as u64;
        let roots = roots.iter().map(|id| place(&tenants, id)).collect();
        Self { leaves: leaves.iter().map(leaf).collect(), steps, roots, buffers: tenants.len(), has_large_tiles }
    }

    /// With every root in a buffer, so that outputs can be written over the inputs.
    pub fn kept_apart(mut self) -> Self {
        for root in self.roots.iter_mut().filter(|root| matches!(root, Place::Leaf(_))) {
            let arguments = [*root].into_iter().collect();
            self.steps.push(Step { operation: Operation::Copy, arguments, buffer: self.buffers });
            (*root, self.buffers) = (Place::Buffer(self.buffers), self.buffers + 1);
        }
        self
    }

    /// The position of the root that the last step gives, unless it gives several.
    pub fn last_root(&self) -> Option<usize> {
        let last = Place::Buffer(self.steps.last()?.buffer);
        let mut positions = (0..self.roots.len()).filter(|&position| self.roots[position] == last);
        positions.next().filter(|_| positions.next().is_none())
    }

    #[inline]
    pub fn with_scratch(&self, work: impl FnOnce(&mut Scratch)) {
        Scratch::lend(self.leaves.len(), self.buffers, !self.has_large_tiles, work);
    }

    /// The last step writes to `destination`, if there is one, and not to its buffer.
    pub fn run(&self, scratch: &mut Scratch, sources: Sources, tile: &Region, mut destination: Option<&mut [f32]>) {
        self.load(scratch, sources, &self.roots, tile);
        for (position, step) in self.steps.iter().enumerate() {
            let mut buffer = std::mem::take(&mut scratch.buffers[step.buffer]);
            let destination = destination.take_if(|_| position + 1 == self.steps.len());
            let results = destination.unwrap_or_else(|| buffer.resized(tile.size(Along::All)));
            if self.try_by_runs(scratch, sources, step, tile, results).is_none() {
                self.load(scratch, sources, &step.arguments, tile);
                self.with_values(scratch, sources, &step.arguments, |values| step.operation.run(values, results));
            }
            scratch.buffers[step.buffer] = buffer;
        }
    }

    /// The values of the root at this `position`, if there is one.
    pub fn root<'a>(&self, scratch: &'a Scratch, sources: Sources<'a>, position: usize) -> Option<&'a [f32]> {
        self.roots.get(position).map(|&root| self.value(scratch, sources, root))
    }

    /// The same, if the steps were [`kept_apart`](Self::kept_apart).
    pub fn kept<'a>(&self, scratch: &'a Scratch, position: usize) -> &'a [f32] {
        match self.roots[position] {
            Place::Buffer(buffer) => &scratch.buffers[buffer],
            Place::Leaf(_) => unreachable!("the roots are kept apart"),
        }
    }

    #[inline(always)]
    fn load(&self, scratch: &mut Scratch, sources: Sources, places: &[Place], tile: &Region) {
        for &place in places {
            if let Place::Leaf(leaf) = place {
                scratch.readers[leaf].load(sources.view(self.leaves[leaf]), tile);
            }
        }
    }

    #[inline(always)]
    fn value<'a>(&self, scratch: &'a Scratch, sources: Sources<'a>, place: Place) -> &'a [f32] {
        match place {
            Place::Leaf(leaf) => scratch.readers[leaf].tile(sources.view(self.leaves[leaf])),
            Place::Buffer(buffer) => &scratch.buffers[buffer],
        }
    }

    #[inline(always)]
    fn with_values(&self, scratch: &Scratch, sources: Sources, places: &[Place], visit: impl FnOnce(&[&[f32]])) {
        let mut values = [&[][..]; MAX_ARGUMENTS];
        values.iter_mut().zip(places).for_each(|(values, &place)| *values = self.value(scratch, sources, place));
        visit(&values[..places.len()]);
    }

    /// A norm need not spread its sets' values over the tile first.
    fn try_by_runs(
        &self,
        scratch: &mut Scratch,
        sources: Sources,
        step: &Step,
        tile: &Region,
        results: &mut [f32],
    ) -> Option<()> {
        let Operation::Weighted(Core::Normalize(count)) = step.operation else { return None };
        let (value, (per_set, weights)) = (step.arguments[0], step.arguments[1..].split_at(count));
        let mut tables = ArrayVec::<_, 3>::new();
        for &place in per_set {
            let Place::Leaf(leaf) = place else { return None };
            tables.push(sources.view_by_set(self.leaves[leaf]));
        }
        let walk = tables[0].placement.walk(tile);
        let runs = Runs::of(&tables, &walk)?;
        self.load(scratch, sources, &[value], tile);
        self.load(scratch, sources, weights, tile);
        let values = self.value(scratch, sources, value);
        self.with_values(scratch, sources, weights, |weights| runs.normalize(values, weights, results));
        Some(())
    }
}

/// The operations that give `nodes`, in order, each with its node and its arguments. A fused node has none.
fn operations(graph: &Graph, nodes: &[Id], roots: &[Id]) -> Vec<(Id, Operation, ArrayVec<Id, MAX_ARGUMENTS>)> {
    let reads = || nodes.iter().flat_map(|&id| graph[id].arguments()).chain(roots);
    let is_spare = |id| nodes.contains(&id) && reads().filter(|&&read| read == id).count() == 1;
    let (mut wanted, mut operations) = (roots.to_vec(), Vec::new());
    for &id in nodes.iter().rev() {
        if wanted.contains(&id) {
            let (operation, arguments) = Operation::of(graph, id, is_spare);
            wanted.extend(&arguments);
            operations.push((id, operation, arguments));
        }
    }
    operations.reverse();
    operations
}

impl<'a> Sources<'a> {
    #[inline]
    fn view(self, leaf: Leaf) -> View<'a> {
        match leaf {
            Leaf::Input(input, field) => self.task.input(input).field(field),
            Leaf::Table(table, scope) => self.tables.view(table, scope),
        }
    }

    /// Even a value of the call has an entry for each set.
    #[inline]
    fn view_by_set(self, leaf: Leaf) -> View<'a> {
        self.view(if let Leaf::Table(table, _) = leaf { Leaf::Table(table, Scope::Set) } else { leaf })
    }
}
