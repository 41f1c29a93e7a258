//! The kernel of every formula, forward and backward: for each level a pass and its reductions, then a pass that writes.

use super::Family;
use crate::graph::{Pass, Scope};
use crate::parts::{Chunk, Context, Known, Ledger, Owner, Peers, Seat, SetValues, Sums, Sweep, Tally, Tile, Values};
use crate::ptx::{Op, WARP};
use crate::{Operands, Sink, Tiling};

pub(super) fn formula<'k, F: Family<'k>>(cx: &'k Context<'k>, family_at: impl Fn(Seat<'k>) -> F) {
    let seat = Seat::of(cx);
    let family = &family_at(seat);
    let tile_of = |chunk| family.tile(chunk);
    let tile_of_next_wave = |chunk| Seat::in_next_wave(cx).map(|seat| family_at(seat).tile(chunk));
    let sweep = Sweep::new(cx, &tile_of).before(&tile_of_next_wave);
    let ledger = Ledger::new(cx, seat, &sweep);
    let peers = Peers::greet(family.owner(), &sweep);

    if cx.variant.sink == Sink::Subtotals {
        let mut work = Work::start(family, family.owner(), &sweep, Operands::default());
        let pass = cx.phases.last_pass();
        work.share(&[&cx.phases.load, pass]);
        sweep.each_tile(|first| {
            ledger.record(first, |tile| Values::of(tile, &Chunk::load(tile, &work.known), &work.known).after(pass));
        });
    } else if seat.takes_turns() {
        ledger.record(&sweep.last_tile(), |tile| take_turn(family, &peers, tile));
    } else {
        let early = cx.variant.early_inputs(&cx.frame, sweep.has_one_chunk());
        Work::start(family, family.owner(), &sweep, early).run(&peers, Some(&ledger));
    }
}

/// The whole of the work on one unit, whose weights are read and whose values are worked out once for all its passes.
fn take_turn<'k>(family: &impl Family<'k>, peers: &Peers<'k>, tile: &Tile<'k>) -> Values<'k> {
    let (cx, tile_of) = (tile.cx, |_| tile.clone());
    let (owner, sweep) = (Owner { unit: tile.unit, ..family.owner() }, Sweep::new(cx, &tile_of));
    let mut work = Work::start(family, owner, &sweep, cx.variant.early_inputs(&cx.frame, true));
    work.keeps_values = true;
    work.run(peers, None);
    // The next turn reuses the scratch in which threads meet. Where they meet twice, each barrier guards the other's.
    let (reduces, shares) =
        (cx.phases.depth() > 0, cx.phases.shared().iter().any(|&id| cx.graph.scope(id) == Scope::Set));
    let needs_barrier = match cx.schedule.tiling {
        Tiling::Rows { team, .. } => reduces && team > WARP,
        Tiling::Interleaved { .. } => reduces != shares,
    };
    if needs_barrier {
        cx.k.emit(Op::Barrier);
    }
    // Only a kernel that measures shifted vectors has anything left to work out.
    let chunk = work.last.unwrap_or_else(|| Chunk::load(tile, &work.known));
    Values::of(tile, &chunk, &work.known).after(&cx.phases.passes[cx.phases.summing])
}

/// A block's progress through the passes.
struct Work<'k, 'a, F> {
    cx: &'k Context<'k>,
    family: &'a F,
    owner: Owner<'k>,
    sweep: &'a Sweep<'k, 'a>,
    sets: SetValues<'k>,
    known: Known<'k>,
    /// The block's last chunk, once it is in registers.
    last: Option<Chunk<'k>>,
    /// Whether each pass starts from the values of the one before, and not only from the chunk.
    keeps_values: bool,
}

impl<'k, 'a, F: Family<'k>> Work<'k, 'a, F> {
    fn start(family: &'a F, owner: Owner<'k>, sweep: &'a Sweep<'k, 'a>, early: Operands) -> Self {
        let cx = owner.team.cx;
        cx.k.section("early");
        let known = Known::default().with_inputs(&sweep.last_tile(), early);
        Self {
            cx,
            family,
            owner,
            sweep,
            sets: SetValues::start(owner, sweep.piece),
            known,
            last: None,
            keeps_values: false,
        }
    }

    /// One of the passes also sums for the `ledger`.
    fn run(&mut self, peers: &Peers<'k>, ledger: Option<&Ledger<'k>>) {
        let (cx, measured) = (self.cx, self.cx.variant.measured.clone());
        let ledger_of = |pass| ledger.filter(|_| pass == cx.phases.summing && !cx.phases.summed.is_empty());
        let last_ledger = ledger_of(cx.phases.depth());
        if measured.is_empty() && cx.variant.writes_elements() {
            // The chunk is on its way while the statistics are found.
            self.share(&[&cx.phases.load]);
            self.last = Some(Chunk::load(&self.sweep.last_tile(), &self.known));
        }
        for (number, reduction) in (0..measured.start).flat_map(|level| cx.phases.level(level)) {
            cx.k.section("gather");
            self.sets.learn(reduction, self.owner.gather_earlier(number));
        }

        let mut known_for_last = None;
        for level in measured.clone() {
            let runs = self.tally(level, ledger_of(level));
            if level + 1 == measured.end && cx.variant.measures_shifted() && cx.variant.writes_elements() {
                self.leave_shifted_vectors();
            } else if level + 1 == measured.end && last_ledger.is_none() {
                known_for_last = self.anticipate();
            }
            self.reduce(level, &runs, peers);
        }

        if cx.variant.sink == Sink::Outputs {
            self.sets.store();
        }
        if cx.variant.writes_elements() {
            self.write(known_for_last, last_ledger);
        }
    }

    /// The pass of one level. It gives the thread's sums for each of its reductions, and each run of a vector.
    fn tally(&mut self, level: usize, ledger: Option<&Ledger<'k>>) -> Vec<Vec<Sums<'k>>> {
        let (cx, trips, run) = (self.cx, self.sweep.most_trips(), self.family.run());
        let tallies: Vec<_> =
            cx.phases.level(level).map(|(_, reduction)| Tally::new(cx, reduction, trips, run)).collect();
        let absorb = |values: &Values<'k>| tallies.iter().map(|tally| tally.absorb(values)).collect();
        match cx.variant.measures_shifted() {
            true => self.shifted_pass(&cx.phases.passes[level], ledger, absorb),
            false => self.pass(&cx.phases.passes[level], ledger, "sum", absorb),
        }
    }

    /// A [`pass`](Self::pass) over shifted vectors. They are read for it alone, since the last pass has others.
    fn shifted_pass<T>(
        &mut self,
        pass: &Pass,
        ledger: Option<&Ledger<'k>>,
        finish: impl FnOnce(&Values<'k>) -> T,
    ) -> T {
        self.share(&[&self.cx.phases.load, pass]);
        let tile_of = |chunk| Tile { unit: self.owner.unit, ..self.family.shifted_tile(chunk) };
        let known = self.known.only_shared();
        let visit = |tile: &Tile<'k>, chunk: &Chunk<'k>| {
            self.cx.k.section("sum");
            let values = Values::of(tile, chunk, &known).after(pass);
            let result = finish(&values);
            ledger.into_iter().zip([values]).for_each(|(ledger, values)| ledger.record(tile, |_| values));
            result
        };
        Sweep::new(self.cx, &tile_of).visit(&known, visit).0
    }

    /// Asks for the first chunk to write, which then arrives during the reduction.
    fn leave_shifted_vectors(&mut self) {
        self.last = Some(Chunk::load(&self.sweep.last_tile(), &self.known));
        // An output may replace what other threads have read. A larger team has a barrier in its reduction.
        if self.owner.team.size <= WARP.into() {
            self.cx.k.emit(Op::Barrier);
        }
    }

    fn reduce(&mut self, level: usize, runs: &[Vec<Sums<'k>>], peers: &Peers<'k>) {
        let (cx, sweep) = (self.cx, self.sweep);
        for ((number, reduction), runs) in cx.phases.level(level).zip(runs) {
            cx.k.section("reduce");
            let whole = (sweep.pieces.constant() == Some(1)).then(|| cx.set_len().to_f32());
            let sums = peers.merge(sweep, number, self.family.collect(runs, whole));
            if cx.variant.sink == Sink::Partials {
                sums.store(self.owner.own_partial(number, sweep), self.owner.leads());
            } else {
                self.sets.learn(reduction, sums);
            }
        }
    }

    /// A block with trips has registers for the last pass's inputs only now. They then arrive during the reduction.
    fn anticipate(&self) -> Option<Known<'k>> {
        let cx = self.cx;
        (cx.schedule.hints.early_inputs && cx.variant.writes_elements() && !self.sweep.has_one_chunk()).then(|| {
            cx.k.section("early");
            self.known.clone().with_inputs(&self.sweep.last_tile(), cx.phases.last_pass().inputs)
        })
    }

    fn write(&mut self, known_for_last: Option<Known<'k>>, ledger: Option<&Ledger<'k>>) {
        let pass = self.cx.phases.last_pass();
        let (Some(early), Some(last)) = (known_for_last, self.last.clone()) else {
            return self.pass(pass, ledger, "compute", Values::store);
        };
        self.share(&[pass]);
        let write = |tile: &Tile<'k>, chunk: &Chunk<'k>, known: &Known<'k>| {
            self.cx.k.section("compute");
            Values::of(tile, chunk, known).after(pass).store();
        };
        write(&self.sweep.last_tile(), &last, &early.with_shared_of(&self.known));
        self.sweep.revisit_earlier(&last, &self.known, |tile, chunk| write(tile, chunk, &self.known));
    }

    /// Has `finish` use each tile's values, and gives the last result.
    fn pass<T>(
        &mut self,
        pass: &Pass,
        ledger: Option<&Ledger<'k>>,
        section: &'static str,
        finish: impl FnOnce(&Values<'k>) -> T,
    ) -> T {
        self.share(&[&self.cx.phases.load, pass]);
        let mut kept = None;
        let visit = |tile: &Tile<'k>, chunk: &Chunk<'k>| {
            self.cx.k.section(section);
            let values = Values::of(tile, chunk, &self.known).after(pass);
            let result = finish(&values);
            match ledger {
                Some(ledger) => ledger.record(tile, |_| values),
                None => kept = Some(values).filter(|_| self.keeps_values),
            }
            result
        };
        let result = match &self.last {
            Some(last) => self.sweep.revisit(last, &self.known, visit),
            None => {
                let (result, last) = self.sweep.visit(&self.known, visit);
                self.last = Some(last);
                result
            }
        };
        kept.into_iter().for_each(|values| self.known.keep(values));
        result
    }

    /// Has each set's owner work out what `passes` need of it, and hands that to the threads that have its elements.
    fn share(&mut self, passes: &[&Pass]) {
        let mut ids: Vec<_> = passes.iter().flat_map(|pass| &pass.shared).copied().collect();
        ids.sort_unstable();
        ids.dedup();
        ids.retain(|&id| !self.known.has(id));
        if ids.is_empty() {
            return;
        }
        self.cx.k.section("statistics");
        let (of_sets, of_call): (Vec<_>, Vec<_>) = ids.iter().partition(|&&id| self.cx.graph.scope(id) == Scope::Set);
        of_call.into_iter().for_each(|id| self.known.learn(id, vec![self.sets.get(id)]));
        let own: Vec<_> = of_sets.iter().map(|&id| self.sets.get(id)).collect();
        of_sets.into_iter().zip(self.family.distribute(&own)).for_each(|(id, runs)| self.known.learn(id, runs));
    }
}
