//! The few strategies that between them serve sets of any length. A call tries them in order, as rungs of a ladder.

use super::shaping::COOPERATIVE_BYTES;
use super::{Request, interleaved, totals};
use crate::geometry::volume;
use crate::gpu::PORTABLE_CLUSTER;
use crate::plan::{Calls, Strategy};
use crate::{LenRange, MAX_SPAN, Schedule, Sharing};

/// Up to this much for each multiprocessor, a call is all latency.
const SMALL_BYTES: u64 = 20 << 10;

/// More sets than this fill the GPU with clusters alone.
const FEW_SETS: u64 = 64;

/// How a kernel takes sets whose length it does not know.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rung {
    /// In the registers of one block.
    Resident(Depth),
    /// In the registers of a cluster, whose size the launch chooses.
    Cluster(Depth),
    /// In the trips of such a cluster, with a stash.
    WithTrips,
    Cooperative,
    Split,
}

/// Whether an interleaved thread holds few vectors, for a short latency, or many, for few trips through shared memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    Thin,
    Deep,
}

/// Some calls, and their strategy.
type Way = (Calls, Strategy);

impl Request<'_> {
    pub(super) fn ladder(self) -> Vec<Way> {
        let max = LenRange::NARROW / self.set_len().factor;
        let mut requests = Vec::new();
        let len = Some(LenRange { min: self.widest(), max, ..LenRange::ALL }).filter(|len| len.min <= max);
        for request in len.into_iter().flat_map(|len| self.aligned_classes(len)) {
            // Batch-invariant calls take the same shape at any alignment.
            let twin = self.problem.spec.batch_invariant.then_some(Self { aligned: false, ..request });
            requests.extend([request].into_iter().chain(twin).map(|request| (request, false)));
        }
        requests.push((Self { aligned: false, ..self }, !requests.is_empty()));
        let rungs = |(request, is_rare): (Self, _)| match request.interleave() {
            Some(sets) => request.interleaved_rungs(is_rare, interleaved::has_many_runs(request, sets)),
            None => request.row_rungs(is_rare),
        };
        requests.into_iter().flat_map(rungs).collect()
    }

    /// The last of them takes all the request's calls. Those that `are_rare` get few kernels.
    fn row_rungs(self, are_rare: bool) -> Vec<Way> {
        let vectors: &[u64] = if are_rare { &[128] } else { &[32, 128, 256, 512] };
        let lens = vectors.iter().map(|vectors| (vectors * self.widest() / self.set_len().factor).min(self.len.max));
        let resident = |max| Self { len: LenRange { max, ..self.len }, ..self }.on_chip(Rung::Resident(Depth::Thin));
        let mut rungs: Vec<_> = lens.filter(|&max| max >= self.len.min.max(self.len.multiple)).map(resident).collect();
        if !self.measures() {
            return [rungs, self.last(Rung::Split)].concat();
        }
        if !are_rare {
            rungs.extend((self.gpu.max_cluster() > 1).then(|| self.on_chip(Rung::Cluster(Depth::Thin))));
            rungs.push(self.on_chip(Rung::WithTrips));
            rungs.push(self.spread_cooperatively().unwrap_or_else(|| self.spread_over_launches()));
        }
        // Rows promise to need no workspace.
        [rungs, self.last(Rung::WithTrips)].concat()
    }

    fn interleaved_rungs(self, are_rare: bool, has_many_runs: bool) -> Vec<Way> {
        let mut rungs = Vec::from_iter((!are_rare).then(|| self.on_chip(Rung::Resident(Depth::Thin))));
        if !self.measures() {
            return [rungs, self.last(Rung::Split)].concat();
        }
        if !are_rare {
            let clustered = |depth| (self.gpu.max_cluster() > 1).then(|| self.on_chip(Rung::Cluster(depth)));
            let (thin, deep) = (clustered(Depth::Thin), clustered(Depth::Deep));
            let within = |volumes, (calls, strategy): Way| (Calls { volumes, ..calls }, strategy);
            let [small, least, most] =
                [SMALL_BYTES, COOPERATIVE_BYTES.start, COOPERATIVE_BYTES.end].map(|it| self.volume_of(it));
            // Large clusters leave multiprocessors idle, and each run of a thread costs each block a trip.
            let few = if has_many_runs { PORTABLE_CLUSTER / 2 } else { PORTABLE_CLUSTER };
            let in_few = |(calls, strategy): Way| {
                let longest = calls.lengths.end() * few / self.gpu.max_cluster().max(few);
                (Calls { lengths: 0..=longest, ..calls }, strategy)
            };
            rungs.extend(thin.map(|way| within(0..=small, way)));
            rungs.push(self.on_chip(Rung::Resident(Depth::Deep)));
            rungs.extend(deep.clone().map(in_few));
            rungs.extend(self.spread_cooperatively().map(|way| within(least..=most, way)));
            rungs.extend(deep.filter(|_| !has_many_runs && self.demand.is_light));
        }
        // The partials of short sets would be too many beside their elements.
        let (with_trips, unsplit) =
            (self.last(Rung::WithTrips), (self.problem.least_piece_bytes() - 1) / self.problem.set_bytes().factor);
        let longest =
            with_trips.iter().map(|way| self.longest_on_chip(&way.1.schedule)).min().unwrap_or(0).max(unsplit);
        for (ways, lengths) in [(with_trips, 0..=longest), (self.last(Rung::Split), longest + 1..=u64::MAX)] {
            rungs.extend(
                ways.into_iter().map(|(calls, strategy)| (Calls { lengths: lengths.clone(), ..calls }, strategy)),
            );
        }
        rungs
    }

    /// Summed outputs go along with the rest in the calls whose subtotals are few enough.
    fn rung(self, rung: Rung) -> Way {
        let limits_subtotals = !self.problem.spec.batch_invariant;
        let strategy = Self { rung: Some(rung), limits_subtotals, ..self }.strategy();
        let is_limited = limits_subtotals && strategy.totals.as_ref().is_some_and(|totals| totals.apart.is_empty());
        let most_subtotal_bytes = if is_limited { totals::free_bytes(self.gpu) } else { u64::MAX };
        (Calls { most_subtotal_bytes, ..self.calls() }, strategy)
    }

    /// A rung, and the same for the calls whose subtotals are too many for it.
    fn last(self, rung: Rung) -> Vec<Way> {
        let first = self.rung(rung);
        let is_limited = first.0.most_subtotal_bytes < u64::MAX;
        let rest = is_limited.then(|| (self.calls(), Self { rung: Some(rung), ..self }.strategy()));
        [first].into_iter().chain(rest).collect()
    }

    /// A rung for only the calls whose sets it reads once.
    fn on_chip(self, rung: Rung) -> Way {
        let (calls, strategy) = self.rung(rung);
        (Calls { lengths: 0..=self.longest_on_chip(&strategy.schedule), ..calls }, strategy)
    }

    /// The longest `len` whose sets fit the registers and the stashes of a cluster.
    pub(super) fn longest_on_chip(self, schedule: &Schedule) -> u64 {
        let length = self.frame(schedule).grid.length;
        length.each * u64::from(schedule.cluster() * (schedule.stash + 1)) / length.all.factor
    }

    fn spread_cooperatively(self) -> Option<Way> {
        let is_free = self.problem.block.is_none() && !self.problem.spec.batch_invariant;
        let (calls, strategy) = (is_free && self.can_cooperate()).then(|| self.rung(Rung::Cooperative))?;
        let Sharing::Cooperative { blocks: resident } = strategy.schedule.sharing else { return None };
        let grid = self.frame(&strategy.schedule).grid;
        // With fewer pieces in a set, too many multiprocessors can be left over.
        let most = u64::from(resident) / 4 / grid.blocks(grid.units(1, 1), 1);
        (most > 0).then_some((Calls { samples: 0..=most, ..calls }, strategy))
    }

    fn spread_over_launches(self) -> Way {
        let (calls, strategy) = self.rung(Rung::Split);
        let has_clusters = self.gpu.max_cluster() > 1;
        let sets = if has_clusters { FEW_SETS } else { 4 * u64::from(self.gpu.multiprocessors) };
        let most = sets / volume(&self.problem.geometry.kept).factor;
        (if self.problem.spec.batch_invariant { calls } else { Calls { samples: 0..=most, ..calls } }, strategy)
    }

    /// The volume of the calls that hold so many `bytes` for each multiprocessor. Batch-invariant ones may not go by it.
    fn volume_of(self, bytes: u64) -> u64 {
        let elements = volume(&self.problem.geometry.kept).times(self.set_len()).factor;
        let volume = bytes * u64::from(self.gpu.multiprocessors) / self.vector_bytes(elements);
        if self.problem.spec.batch_invariant { u64::MAX } else { volume.min(MAX_SPAN) }
    }
}
