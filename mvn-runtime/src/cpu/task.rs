//! A share of a call: what it may read and write, and how it is divided among threads.

use bytemuck::cast_slice_mut;
use mvn_codegen::{Operand, Operands, PerOperand, Spec};

use super::region::{Along, Region, Strides};
use super::tensor::{Tensor, View};
use crate::buffer::Borrowed;

/// The most sets whose statistics a task holds. It keeps scratch memory from growing with the call.
const WAVE: usize = 4096;

/// What all tasks of a call have in common.
pub(super) struct Call<'a> {
    pub spec: &'a Spec,
    /// The elements in a set.
    pub set_len: usize,
    /// ε, α and the scalars.
    pub numbers: &'a mvn_codegen::Call,
    /// Under each input that is read in place, the output whose tensor it is in.
    pub holders: &'a PerOperand<Option<Operand>>,
    /// Those outputs.
    pub replacing: Operands,
    /// The strides of the tensor whose memory order the work follows.
    pub order: Strides,
}

pub(super) struct Task<'a> {
    pub call: &'a Call<'a>,
    /// A tensor with no elements is not here.
    pub tensors: PerOperand<Option<Tensor<'a>>>,
}

impl Task<'_> {
    #[inline]
    pub fn input(&self, input: Operand) -> View<'_> {
        let holder = &self.tensors[self.call.holders[input].unwrap_or(input)];
        holder.as_ref().expect("an input that is read has elements").view()
    }

    pub fn write(&mut self, output: Operand, field: usize, region: &Region, values: &[f32]) {
        if let Some(tensor) = &mut self.tensors[output] {
            tensor.write(field, region, values);
        }
    }

    /// Lets `write` store a region of an f32 output that no input is read from. False if its elements are not adjacent.
    pub fn lend(&mut self, output: Operand, region: &Region, write: impl FnOnce(&Task, &mut [f32])) -> bool {
        let Some(Tensor { placement, bytes: Borrowed::Unique(bytes), .. }) = &mut self.tensors[output] else {
            return false;
        };
        let Some(offsets) = placement.walk(region).contiguous() else { return false };
        let lent = std::mem::take(bytes);
        write(self, &mut cast_slice_mut(lent)[offsets]);
        if let Some(tensor) = &mut self.tensors[output] {
            tensor.bytes = Borrowed::Unique(lent);
        }
        true
    }

    /// The tensors of a `call` for part of the outputs, which may read what an earlier part wrote.
    pub fn for_part<'b>(&'b mut self, call: &'b Call<'b>) -> Task<'b> {
        let tensors =
            self.tensors.iter_mut().filter(|(operand, _)| call.spec.has(*operand)).map(|(operand, tensor)| {
                (operand, tensor.as_mut().map(|tensor| tensor.lent(call.spec.outputs().has(operand))))
            });
        Task { call, tensors: tensors.collect() }
    }

    pub fn zero(&mut self, output: Operand) {
        if let Some(tensor) = &mut self.tensors[output] {
            tensor.elements_mut::<u8>().fill(0);
        }
    }

    /// Cuts a region that is worth it across its longest steps in memory.
    pub fn halves(&self, region: &Region) -> Option<[Region; 2]> {
        region.is_worth_sharing().then(|| region.halves_in_memory(&self.call.order, Along::All))?
    }

    /// Does a job that writes `outputs` on a few whole sets at a time.
    ///
    /// Sets go to other threads for as long as they lie apart, so that a job's second pass finds them in the cache.
    /// What is left is for the job to share, within each pass.
    pub fn for_each_wave(&mut self, outputs: Operands, sets: &Region, job: &(impl Fn(&mut Task, &Region) + Sync)) {
        let has_whole_sets = |halves: &[Region; 2]| halves[0].sets() < sets.sets();
        let apart = self.halves(sets).filter(|halves| has_whole_sets(halves) && self.separates(outputs, halves));
        let too_many = || (sets.sets() > WAVE).then(|| sets.halves_in_memory(&self.call.order, Along::Kept))?;
        match apart.or_else(too_many) {
            Some(halves) => self.fork(outputs, &halves, |task, half| task.for_each_wave(outputs, half, job)),
            None => job(self, sets),
        }
    }

    /// Whether, in each of `outputs`, all of the first half lies before all of the second.
    fn separates(&self, outputs: Operands, halves: &[Region; 2]) -> bool {
        outputs.filter_map(|output| self.tensors[output].as_ref()).all(|tensor| tensor.separates(halves))
    }

    /// Does a job that writes `outputs` on both halves: at once if the outputs can be parted, and else in turn.
    pub fn fork(&mut self, outputs: Operands, halves: &[Region; 2], job: impl Fn(&mut Task, &Region) + Sync) {
        if !self.separates(outputs, halves) {
            return halves.iter().for_each(|half| job(self, half));
        }
        let mut first = Task { call: self.call, tensors: PerOperand::default() };
        let mut second = Task { call: self.call, tensors: PerOperand::default() };
        let left_out = self.call.spec.outputs() - outputs;
        for (operand, tensor) in self.tensors.iter_mut() {
            if let Some(tensor) = tensor.as_mut().filter(|_| !left_out.has(operand)) {
                [first.tensors[operand], second.tensors[operand]] = tensor.split(&halves[1]).map(Some);
            }
        }
        rayon::join(|| job(&mut first, &halves[0]), || job(&mut second, &halves[1]));
    }
}
