//! Some of a graph's values for one tile, worked out one operation and one strip at a time.

use std::ops::Range;

use arrayvec::ArrayVec;
use mvn_codegen::Operand;
use mvn_codegen::graph::{Graph, Id, Scope};

use super::floats::Floats;
use super::operation::Operation;
use super::region::{Region, TILE};
use super::scratch::Scratch;
use super::tables::{Contents, Recipe, Tables};
use super::task::Task;
use super::tensor::View;
use super::tile::{Loaded, Strip, Tile};
use super::vector::{Arguments, MAX_ARGUMENTS, Sheet};
use super::walk::Walk;

/// One visit of the elements of some sets.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    /// The tables to fill first.
    pub recipes: Vec<Recipe>,
    pub program: Program,
}

impl Pass {
    /// The values of the outputs that are already `written` are read from those.
    pub fn to(graph: &Graph, roots: &[Id], contents: &mut Contents, written: &[(Operand, Id)]) -> Self {
        let shared = reached(graph, roots, written).into_iter().filter(|&id| graph.scope(id) <= Scope::Set);
        Self { recipes: contents.plan(graph, shared), program: Program::new(graph, roots, contents, written) }
    }
}

/// The way from the inputs and the tables to a few values, the *roots*.
#[derive(Clone, Debug)]
pub(super) struct Program {
    /// What is read and not computed. Each has a reader, and says whether it is needed as a dense sheet.
    leaves: Vec<(Leaf, bool)>,
    instructions: Vec<Instruction>,
    roots: Vec<Place>,
    buffers: usize,
    /// The elements that blocks and rotations keep together.
    pub period: usize,
}

#[derive(Clone, Copy, Debug)]
enum Leaf {
    /// A field of an input.
    Input(Operand, usize),
    Table(usize, Scope),
}

#[derive(Clone, Debug)]
struct Instruction {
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

/// Takes a root's position, the numbers of some elements of a tile, and its values for those.
pub(super) type Sink<'a> = dyn FnMut(usize, Range<usize>, &[f32]) + 'a;

/// What a pass works out.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub sources: Sources<'a>,
    pub program: &'a Program,
}

impl Values<'_> {
    /// Gives `sink` the roots in each strip of a tile. Strips end at multiples of `grain`.
    pub fn visit(self, scratch: &mut Scratch, tile: &Region, grain: usize, sink: &mut Sink) {
        self.run(scratch, tile, grain, None, sink);
    }

    /// The same, but the [last root](Program::last_root) goes straight into `destination` if there is one.
    pub fn run(
        self,
        scratch: &mut Scratch,
        tile: &Region,
        grain: usize,
        mut destination: Option<&mut [f32]>,
        sink: &mut Sink,
    ) {
        let (Self { sources, program }, Scratch { readers, buffers, .. }, tile) = (self, scratch, Tile::of(tile));
        let readers = readers.iter_mut().zip(&program.leaves);
        let leaves: Vec<_> =
            readers.map(|(reader, &(leaf, is_dense))| reader.load(sources.view(leaf), &tile, is_dense)).collect();
        let (widened, buffers) = buffers.split_at_mut(leaves.len());
        let direct = destination.as_ref().and(program.last_root());
        let mut run = |strip: &Strip| {
            let numbers = || strip.numbers.clone();
            for (leaf, buffer) in leaves.iter().zip(&mut *widened) {
                if let Loaded::Narrow(tensor, first) = leaf {
                    tensor.gather(
                        &Walk::adjacent(first + numbers().start, numbers().len()),
                        buffer.resized(numbers().len()),
                    );
                }
            }
            let places = Places { leaves: &leaves, widened, strip };
            for (position, instruction) in program.instructions.iter().enumerate() {
                let mut buffer = std::mem::take(&mut buffers[instruction.buffer]);
                let results = match &mut destination {
                    Some(destination) if position + 1 == program.instructions.len() => &mut destination[numbers()],
                    _ => buffer.resized(numbers().len()),
                };
                let mut sheets = [Sheet::default(); MAX_ARGUMENTS];
                sheets
                    .iter_mut()
                    .zip(&instruction.arguments)
                    .for_each(|(sheet, &place)| *sheet = places.sheet(place, buffers));
                instruction.operation.run(Arguments {
                    sheets: &sheets[..instruction.arguments.len()],
                    row_len: strip.row_len,
                    results,
                });
                buffers[instruction.buffer] = buffer;
            }
            for (position, &root) in program.roots.iter().enumerate().filter(|&(position, _)| Some(position) != direct)
            {
                sink(position, numbers(), &places.sheet(root, buffers).values[..numbers().len()]);
            }
        };
        let is_narrow = |leaf: &Loaded| matches!(leaf, Loaded::Narrow(..));
        match program.instructions.len() > usize::from(direct.is_some()) || leaves.iter().any(is_narrow) {
            true => tile.for_each_strip(grain.max(program.period), run),
            // No value waits in a buffer.
            false => run(&tile.as_one_strip()),
        }
    }
}

/// Where a strip's values are.
struct Places<'a> {
    leaves: &'a [Loaded<'a>],
    widened: &'a [Floats],
    strip: &'a Strip,
}

impl Places<'_> {
    #[inline(always)]
    fn sheet<'a>(&'a self, place: Place, buffers: &'a [Floats]) -> Sheet<'a> {
        match place {
            Place::Buffer(buffer) => Sheet::dense(&buffers[buffer], self.strip.row_len),
            Place::Leaf(leaf) => match self.leaves[leaf] {
                Loaded::Floats(sheet) => self.strip.of(sheet),
                Loaded::Narrow(..) => Sheet::dense(&self.widened[leaf], self.strip.row_len),
            },
        }
    }
}

impl Program {
    /// A buffer is used again once its node's last reader has run, which keeps a strip's work in the cache.
    fn new(graph: &Graph, roots: &[Id], contents: &Contents, written: &[(Operand, Id)]) -> Self {
        let held: Vec<_> = written.iter().map(|&(_, id)| id).collect();
        let (pass, reached) = (graph.pass(roots, &held), reached(graph, roots, written));
        let held = held.into_iter().filter(|id| reached.contains(id)).collect();
        let (inputs, nodes): (Vec<_>, Vec<_>) = pass.nodes.iter().partition(|&&id| graph[id].input().is_some());
        let (leaves, operations) = ([inputs, held, pass.shared].concat(), operations(graph, &nodes, roots));
        let place = |tenants: &[Id], id: &Id| match tenants.iter().position(|tenant| tenant == id) {
            Some(buffer) => Place::Buffer(buffer),
            None => Place::Leaf(leaves.iter().position(|leaf| leaf == id).expect("a value is computed or read")),
        };

        let (mut tenants, mut instructions) = (Vec::new(), Vec::new());
        for (position, &(id, operation, ref arguments)) in operations.iter().enumerate() {
            let is_read = |tenant| operations[position..].iter().any(|(.., arguments)| arguments.contains(tenant));
            let buffer = tenants.iter().position(|tenant| !roots.contains(tenant) && !is_read(tenant));
            let buffer = buffer.unwrap_or(tenants.len());
            instructions.push(Instruction {
                operation,
                arguments: arguments.iter().map(|id| place(&tenants, id)).collect(),
                buffer,
            });
            tenants.splice(buffer..tenants.len().min(buffer + 1), [id]);
        }
        let output = |id| written.iter().find(|output| output.1 == id).map(|output| output.0);
        let leaf = |&id: &Id| match (contents.position(id), graph[id].input().or(output(id))) {
            (Some(table), _) => Leaf::Table(table, graph.scope(id)),
            (None, Some(input)) => Leaf::Input(input, graph[id].field()),
            (None, None) => unreachable!("{:?} has no table", graph[id]),
        };
        let is_dense = |id| {
            let mut readers = operations.iter().filter(|(.., arguments)| arguments.contains(id));
            roots.contains(id) || readers.any(|(_, operation, _)| operation.reads_densely())
        };
        let roots = roots.iter().map(|id| place(&tenants, id)).collect();
        let leaves = leaves.iter().map(|id| (leaf(id), is_dense(id))).collect();
        Self { leaves, instructions, roots, buffers: tenants.len(), period: graph.period() as usize }
    }

    /// The position of the root that the last instruction gives, unless it gives several.
    pub fn last_root(&self) -> Option<usize> {
        let last = Place::Buffer(self.instructions.last()?.buffer);
        let mut positions = (0..self.roots.len()).filter(|&position| self.roots[position] == last);
        positions.next().filter(|_| positions.next().is_none())
    }

    #[inline]
    pub fn with_scratch(&self, work: impl FnOnce(&mut Scratch)) {
        // The long runs of a rotation make larger tiles, whose memory a thread should not hold for life.
        Scratch::lend(self.leaves.len(), self.leaves.len() + self.buffers, self.period <= TILE, work);
    }
}

/// The nodes that a pass to `roots` meets, as far as the tables and the outputs that are `written`.
fn reached(graph: &Graph, roots: &[Id], written: &[(Operand, Id)]) -> Vec<Id> {
    graph
        .reach(roots.iter().copied(), |id| graph.scope(id) <= Scope::Set || written.iter().any(|output| output.1 == id))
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
}
