//! The pass that stores outputs with a value for each element or block.

use mvn_codegen::graph::{Id, Node};
use mvn_codegen::{DType, Operand, Operands, Spec};

use super::floats::Floats;
use super::program::{Pass, Sources, Values};
use super::region::{Along, Region, TILE};
use super::scratch::Scratch;
use super::tables::{Contents, Tables};
use super::task::Task;
use super::tensor::Tensor;
use super::walk::Walk;

#[derive(Clone, Debug)]
pub(super) struct Writing {
    pub outputs: Operands,
    pub pass: Pass,
}

impl Writing {
    pub fn of(spec: &Spec, outputs: Operands, contents: &mut Contents, written: &[(Operand, Id)]) -> Self {
        // Storing rounds anyway.
        let unrounded = |&(output, id): &(Operand, Id)| match spec.graph[id] {
            Node::Round(dtype, value) if dtype == spec.dtype(output) => value,
            _ => id,
        };
        let roots: Vec<_> = spec.graph.results().iter().filter(|result| outputs.has(result.0)).map(unrounded).collect();
        Self { outputs, pass: Pass::to(&spec.graph, &roots, contents, written) }
    }

    pub fn run(&self, task: &mut Task, sets: &Region, tables: &Tables) {
        if self.outputs.is_empty() {
            return;
        }
        let call = task.call;
        let write = |task: &mut Task, share: &Region| {
            self.pass.program.with_scratch(|scratch| {
                share.for_each_part(Along::All, TILE, &mut |tile| self.write(task, tables, scratch, tile));
            });
        };
        task.share(self.outputs, sets, |region| call.halves(region), write);
    }

    fn write(&self, task: &mut Task, tables: &Tables, scratch: &mut Scratch, tile: &Region) {
        let (program, size) = (&self.pass.program, tile.size(Along::All));
        let mut buffers = std::mem::take(&mut scratch.outputs);
        buffers.resize_with(buffers.len().max(self.outputs.count()), Floats::default);
        let mut targets: Vec<_> =
            self.outputs.zip(&mut buffers).map(|(output, buffer)| Target::of(task, output, tile, buffer)).collect();

        // The last instruction writes straight into a target of f32, which the other roots have no need of meanwhile.
        let last = program.last_root().filter(|&root| targets[root].floats(size).is_some());
        let mut direct = last.map(|root| std::mem::replace(&mut targets[root], Target::Buffer(&mut [])));
        let destination = direct.as_mut().and_then(|target| target.floats(size));
        let values = Values { sources: Sources { task, tables }, program };
        values
            .run(scratch, tile, 1, destination, &mut |root, numbers, values| targets[root].put(numbers.start, values));
        if let Some((root, target)) = last.zip(direct) {
            targets[root] = target;
        }

        for (output, target) in self.outputs.zip(targets) {
            match target {
                Target::Adjacent(tensor, _) => task.tensors[output] = Some(tensor),
                Target::Buffer(values) => task.write(output, 0, tile, values),
            }
        }
        scratch.outputs = buffers;
    }
}

/// Where the strips of an output's tile go.
enum Target<'a, 'b> {
    /// Into the tensor, which is taken from its task meanwhile, from this offset on.
    Adjacent(Tensor<'a>, usize),
    /// Into a buffer first, since the elements lie apart or an input is read from there.
    Buffer(&'b mut [f32]),
}

impl<'a, 'b> Target<'a, 'b> {
    fn of(task: &mut Task<'a>, output: Operand, tile: &Region, buffer: &'b mut Floats) -> Self {
        let is_adjacent = |tensor: &mut Tensor| tensor.placement.stride(tile.ranges()) == Some(1);
        match task.tensors[output].take_if(|tensor| !task.call.replacing.has(output) && is_adjacent(tensor)) {
            Some(tensor) => {
                let first = tensor.placement.first(tile);
                Self::Adjacent(tensor, first)
            }
            None => Self::Buffer(buffer.resized(tile.size(Along::All))),
        }
    }

    /// The tile's memory, if it is of f32.
    fn floats(&mut self, size: usize) -> Option<&mut [f32]> {
        match self {
            Self::Adjacent(tensor, first) => {
                (tensor.dtype == DType::F32).then(|| &mut tensor.elements_mut()[*first..][..size])
            }
            Self::Buffer(values) => Some(values),
        }
    }

    fn put(&mut self, number: usize, values: &[f32]) {
        match self {
            Self::Adjacent(tensor, first) => tensor.scatter(0, &Walk::adjacent(*first + number, values.len()), values),
            Self::Buffer(buffer) => buffer[number..][..values.len()].copy_from_slice(values),
        }
    }
}
