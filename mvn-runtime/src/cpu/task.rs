//! A share of a call: what it may read and write, and how it is divided among threads.

use mvn_codegen::{Operand, Operands, PerOperand};

use super::region::{Along, Region, Strides};
use super::tensor::{Tensor, View};
use super::threads::{self, SHARES_PER_THREAD};

/// The most sets whose statistics a task holds. It keeps scratch memory from growing with the call.
const WAVE_SETS: usize = 4096;

/// The elements that are sure to stay in a core's cache from one pass to the next.
const WAVE_ELEMENTS: usize = 1 << 16;

/// What all tasks of a call have in common.
pub(super) struct Call<'a> {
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
    /// Whether a set must be summed in the same order, however many axes it lies along.
    pub ignores_axes: bool,
}

pub(super) struct Task<'a> {
    pub call: &'a Call<'a>,
    /// How many threads it may keep busy, with its own.
    pub threads: usize,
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

    pub fn zero(&mut self, output: Operand) {
        if let Some(tensor) = &mut self.tensors[output] {
            tensor.elements_mut::<u8>().fill(0);
        }
    }

    /// Does a job that writes `outputs` on a *wave* of whole sets at a time.
    ///
    /// Threads take different sets for as long as those lie apart, so that a job's second pass finds them in the cache.
    /// Any threads that are left are for the job to use, within each pass.
    pub fn for_each_wave(&mut self, outputs: Operands, sets: &Region, job: impl Fn(&mut Task, &Region) + Sync) {
        let call = self.call;
        let cut = |sets: &Region| call.sets_apart(sets).or_else(|| call.fewer_sets(sets));
        self.share(outputs, sets, cut, |task, share| task.waves(share, &job));
    }

    fn waves(&mut self, sets: &Region, job: &impl Fn(&mut Task, &Region)) {
        let is_too_large = self.threads == 1 && sets.size(Along::All) > WAVE_ELEMENTS;
        match is_too_large.then(|| self.call.sets_apart(sets)).flatten().or_else(|| self.call.fewer_sets(sets)) {
            Some(halves) => halves.iter().for_each(|half| self.waves(half, job)),
            None => job(self, sets),
        }
    }

    /// Does a job that writes `outputs` on parts of `region` at once, as far as `cut` parts those outputs too.
    pub fn share(
        &mut self,
        outputs: Operands,
        region: &Region,
        cut: impl Fn(&Region) -> Option<[Region; 2]>,
        job: impl Fn(&mut Task, &Region) + Sync,
    ) {
        let threads = region.threads_that_pay(self.threads);
        if threads == 1 {
            return job(self, region);
        }
        let shares = self.shares(outputs, region, threads * SHARES_PER_THREAD, cut);
        let mut tasks = self.split(outputs, &shares);
        threads::share(threads, tasks.iter_mut().zip(&shares), |(task, share)| job(task, share));
    }

    /// About `count` parts of `region`, or fewer: all of one lies before all of the next in each of `outputs`.
    pub fn shares(
        &self,
        outputs: Operands,
        region: &Region,
        count: usize,
        cut: impl Fn(&Region) -> Option<[Region; 2]>,
    ) -> Vec<Region> {
        let tensors = || outputs.filter_map(|output| self.tensors[output].as_ref());
        region.shares(count, |region| cut(region).filter(|halves| tensors().all(|tensor| tensor.separates(halves))))
    }

    /// A task for each share, which may write its own part of `outputs` and read all the other tensors.
    pub fn split(&mut self, outputs: Operands, shares: &[Region]) -> Vec<Task<'_>> {
        let (call, threads) = (self.call, (self.threads / shares.len()).max(1));
        let mut tasks: Vec<_> = shares.iter().map(|_| Task { call, threads, tensors: PerOperand::default() }).collect();
        for (operand, tensor) in self.tensors.iter_mut() {
            let Some(mut rest) = tensor.as_mut().map(|tensor| tensor.lent(outputs.has(operand))) else { continue };
            for (task, share) in tasks.iter_mut().zip(shares).rev() {
                task.tensors[operand] = Some(rest.split_off(share));
            }
        }
        tasks
    }
}

impl Call<'_> {
    /// Cuts a region across its longest steps in memory.
    pub fn halves(&self, region: &Region) -> Option<[Region; 2]> {
        region.halves_in_memory(&self.order, Along::All)
    }

    /// The same, if that leaves its sets whole.
    pub fn sets_apart(&self, sets: &Region) -> Option<[Region; 2]> {
        self.halves(sets).filter(|[first, _]| first.sets() < sets.sets())
    }

    /// Cuts between sets, however they lie, if there are too many for a wave.
    fn fewer_sets(&self, sets: &Region) -> Option<[Region; 2]> {
        (sets.sets() > WAVE_SETS).then(|| sets.halves_in_memory(&self.order, Along::Kept))?
    }
}
