//! Some of a graph's values for one tile, worked out one node at a time.

use arrayvec::ArrayVec;
use mvn_codegen::DType;
use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Graph, Id, Node, Scope};

use super::convert::round_to;
use super::function::{apply, block_max, rotate};
use super::normalize::normalize_runs;
use super::region::{Along, Region};
use super::tables::Tables;
use super::task::Task;
use super::tensor::{Reader, Tensor, sized};

/// The way from the inputs and the tables to a few values, the *roots*.
#[derive(Clone, Debug)]
pub(super) struct Steps {
    roots: Vec<Id>,
    /// The nodes that are read and not computed. Each has a reader.
    leaves: Vec<Id>,
    shared: Vec<Id>,
    /// The nodes that are put into a buffer, in order, each with its buffer.
    computed: Vec<(Id, usize)>,
    /// For each node that is involved.
    places: Vec<Place>,
    buffers: usize,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Reader(usize),
    Buffer(usize),
}

/// One thread's memory for one [`Steps`].
#[derive(Default)]
pub(super) struct Scratch {
    readers: Vec<Reader>,
    buffers: Vec<Vec<f32>>,
    /// The elements of the tile that they hold.
    len: usize,
}

impl Steps {
    /// A buffer is used again once its node's last reader has run, which keeps a tile's work in the cache.
    pub fn new(graph: &Graph, roots: Vec<Id>) -> Self {
        let pass = graph.pass(&roots, &[]);
        let (inputs, nodes): (Vec<_>, Vec<_>) = pass.nodes.iter().partition(|&&id| matches!(graph[id], Node::Input(_)));
        let leaves = [inputs, pass.shared].concat();
        let mut places = vec![Place::Reader(0); graph.nodes().len()];
        leaves.iter().enumerate().for_each(|(reader, id)| places[id.number()] = Place::Reader(reader));

        let (mut tenants, mut computed) = (Vec::<Id>::new(), Vec::new());
        for (position, &id) in nodes.iter().enumerate() {
            let is_read =
                |tenant: &Id| nodes[position..].iter().any(|&later| graph[later].arguments().contains(tenant));
            let buffer = tenants.iter().position(|tenant| !roots.contains(tenant) && !is_read(tenant));
            let buffer = buffer.unwrap_or(tenants.len());
            tenants.splice(buffer..tenants.len().min(buffer + 1), [id]);
            places[id.number()] = Place::Buffer(buffer);
            computed.push((id, buffer));
        }
        let shared = leaves.iter().copied().filter(|&id| graph.scope(id) <= Scope::Set).collect();
        Self { roots, leaves, shared, computed, places, buffers: tenants.len() }
    }

    /// With every root in a buffer, so that outputs can be written over the inputs.
    pub fn kept_apart(graph: &Graph, roots: Vec<Id>) -> Self {
        let mut steps = Self::new(graph, roots);
        for &leaf in steps.leaves.iter().filter(|leaf| steps.roots.contains(leaf)) {
            steps.computed.push((leaf, steps.buffers));
            steps.buffers += 1;
        }
        steps
    }

    /// The values of whole sets, and of the call, that it reads.
    pub fn shared(&self) -> impl Iterator<Item = Id> {
        self.shared.iter().copied()
    }

    pub fn run(&self, scratch: &mut Scratch, task: &Task, tables: &Tables, tile: &Region) {
        let (graph, sources) = (&task.call.spec.graph, Sources { task, tables });
        scratch.readers.resize_with(self.leaves.len(), Reader::default);
        scratch.buffers.resize_with(self.buffers, Vec::new);
        scratch.len = tile.size(Along::All);
        self.load(scratch, sources, &self.roots, tile);
        for &(id, buffer) in &self.computed {
            let mut results = std::mem::take(&mut scratch.buffers[buffer]);
            let into = sized(&mut results, scratch.len);
            if self.try_by_runs(scratch, sources, &graph[id], tile, into).is_none() {
                let is_copy = matches!(self.places[id.number()], Place::Reader(_));
                let arguments = if is_copy { std::slice::from_ref(&id) } else { graph[id].arguments() };
                self.load(scratch, sources, arguments, tile);
                let from: ArrayVec<_, 4> = arguments.iter().map(|&id| self.value(scratch, sources, id)).collect();
                match graph[id] {
                    Node::Apply(function, _) if !is_copy => apply(function, &from, into),
                    Node::Round(dtype, _) => round_to(dtype, from[0], into),
                    Node::Rotate(distance, _) => rotate(distance as usize, from[0], into),
                    Node::BlockMax(len, _) => block_max(len as usize, from[0], into),
                    _ => into.copy_from_slice(from[0]),
                }
            }
            scratch.buffers[buffer] = results;
        }
    }

    /// The values of the root at this `position`, if there is one.
    pub fn root<'a>(
        &self,
        scratch: &'a Scratch,
        task: &'a Task,
        tables: &'a Tables,
        position: usize,
    ) -> Option<&'a [f32]> {
        self.roots.get(position).map(|&id| self.value(scratch, Sources { task, tables }, id))
    }

    /// The same, if the steps were [`kept_apart`](Self::kept_apart).
    pub fn kept<'a>(&self, scratch: &'a Scratch, position: usize) -> &'a [f32] {
        let buffer = self.computed.iter().rfind(|(id, _)| *id == self.roots[position]);
        buffer.map_or(&[], |&(_, buffer)| &scratch.buffers[buffer][..scratch.len])
    }

    fn load(&self, scratch: &mut Scratch, sources: Sources, ids: &[Id], tile: &Region) {
        for &id in ids {
            if let Place::Reader(reader) = self.places[id.number()] {
                scratch.readers[reader].load(&sources.tensor(id), tile);
            }
        }
    }

    fn value<'a>(&self, scratch: &'a Scratch, sources: Sources<'a>, id: Id) -> &'a [f32] {
        match self.places[id.number()] {
            Place::Reader(reader) => scratch.readers[reader].tile(&sources.tensor(id)),
            Place::Buffer(buffer) => &scratch.buffers[buffer][..scratch.len],
        }
    }

    /// A norm, or a product with a set's value, need not spread that value over the tile first.
    fn try_by_runs(
        &self,
        scratch: &mut Scratch,
        sources: Sources,
        node: &Node,
        tile: &Region,
        into: &mut [f32],
    ) -> Option<()> {
        let Node::Apply(Function::Normalize | Function::Mul, arguments) = node else { return None };
        let (graph, (&value, per_set)) = (&sources.task.call.spec.graph, arguments.split_first()?);
        let table =
            |&id: &Id| (graph.scope(id) <= Scope::Set).then(|| sources.table(id)).filter(|it| it.dtype == DType::F32);
        let tables: ArrayVec<_, 3> = per_set.iter().map(table).collect::<Option<_>>()?;
        self.load(scratch, sources, &[value], tile);
        normalize_runs(self.value(scratch, sources, value), &tables, tile, into)
    }
}

/// Where the leaves come from.
#[derive(Clone, Copy)]
struct Sources<'a> {
    task: &'a Task<'a>,
    tables: &'a Tables,
}

impl<'a> Sources<'a> {
    fn tensor(self, id: Id) -> Tensor<'a> {
        self.as_if_in(self.task.call.spec.graph.scope(id), id)
    }

    /// Even a value of the call has an entry for each set.
    fn table(self, id: Id) -> Tensor<'a> {
        self.as_if_in(Scope::Set, id)
    }

    fn as_if_in(self, scope: Scope, id: Id) -> Tensor<'a> {
        self.tables.tensor(id, scope).unwrap_or_else(|| match self.task.call.spec.graph[id] {
            Node::Input(input) => self.task.input(input).shared(),
            ref node => unreachable!("{node:?} has no table"),
        })
    }
}
