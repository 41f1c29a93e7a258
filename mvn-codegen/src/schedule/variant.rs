//! Everything that determines one kernel's text, and the kernel's signature.

use std::ops::Range;
use std::sync::Arc;

use super::{Cut, Frame, Path, Schedule, Sharing, Tiling, Turns};
use crate::extent::MAX_SYMBOLS;
use crate::graph::{Id, Node, Pass, Scope};
use crate::ptx::{Kind, Param};
use crate::{Geometry, MAX_OPERANDS, Operand, Operands, Spec, Step};

/// The most parameters that a kernel has: one for each operand, each symbol, and each other kind of slot.
pub const MAX_PARAMS: usize = MAX_OPERANDS + MAX_SYMBOLS + 9;

/// A longer bound on the `len` only keeps indices narrow, and tells no kernels apart.
const NAMED_LEN: u64 = 1 << 20;

/// A piece of a set is summed up in four f32: count, pivot, and the sum and sum of squares about the pivot.
pub(crate) const PARTIAL_BYTES: u64 = 16;

/// What a kernel leaves behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// The outputs that are stored.
    Outputs,
    /// A partial for each block in the workspace.
    Partials,
    /// Only subtotals of the summed outputs, in the workspace.
    Subtotals,
    /// The summed outputs, from those subtotals.
    Totals,
}

/// One kernel. Equal variants have equal text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Variant {
    pub spec: Arc<Spec>,
    pub geometry: Geometry,
    pub schedule: Schedule,
    /// The levels whose reductions it finds from the elements. Earlier launches left partials for those before them.
    pub measured: Range<usize>,
    pub sink: Sink,
    pub sm: u32,
}

/// What a kernel parameter carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Tensor(Operand),
    Scalar(Operand),
    Partials,
    /// How many partials the launch before left for each set.
    PartialCount,
    /// A matrix for each value that is summed, with a column for each element of its output.
    Subtotals,
    SubtotalRows,
    SubtotalColumns,
    /// How many teams share out the positions of the dimension that they take in turns.
    Seats,
    Count,
    Symbol(usize),
    Epsilon,
    Alpha,
}

impl Variant {
    pub(crate) fn frame(&self) -> Frame {
        Frame::new(&self.geometry, self.spec.lead(), &self.schedule)
    }

    /// Whether it merges partials that earlier launches left.
    pub(crate) fn gathers(&self) -> bool {
        self.measured.start > 0
    }

    /// Whether it makes the last pass.
    pub(crate) fn writes_elements(&self) -> bool {
        self.sink == Sink::Outputs && self.spec.has_last_pass()
    }

    /// Whether the launch chooses how many blocks share a set.
    pub(crate) fn launch_chooses_pieces(&self) -> bool {
        self.leaves_partials() || self.sink == Sink::Subtotals || (self.measured.is_empty() && self.writes_elements())
    }

    /// Whether each block leaves its sums in the workspace, for the next launch or for its peers.
    pub(crate) fn leaves_partials(&self) -> bool {
        self.sink == Sink::Partials || self.schedule.is_cooperative()
    }

    /// Whether it makes the last pass, for the outputs or only for subtotals.
    fn makes_last_pass(&self) -> bool {
        self.writes_elements() || self.sink == Sink::Subtotals
    }

    /// The output that has an element for each column of the subtotals, if the kernel leaves any.
    pub(crate) fn finest_summed(&self) -> Option<Operand> {
        let phases = &self.spec.phases;
        let sums =
            self.measured.contains(&phases.summing) || (phases.summing == phases.depth() && self.makes_last_pass());
        sums.then(|| self.geometry.finest(self.spec.summed()))?
    }

    /// All that it works out for each element.
    pub(crate) fn passes(&self) -> impl Iterator<Item = &Pass> + Clone {
        let phases = &self.spec.phases;
        let last = self.makes_last_pass().then(|| phases.last_pass());
        let load = (last.is_some() || !self.measured.is_empty()).then_some(&phases.load);
        phases.passes[self.measured.clone()].iter().chain(last).chain(load)
    }

    /// The tensors that it reads element by element.
    pub(crate) fn inputs(&self) -> Operands {
        self.passes().fold(Operands::default(), |inputs, pass| inputs | pass.inputs)
    }

    /// The tensors that it reaches element by element.
    pub(crate) fn tiled(&self) -> Operands {
        let outputs = if self.sink == Sink::Outputs { self.spec.stored_by_element() } else { Operands::default() };
        let anchor = (self.schedule.is_peeled() && self.passes().next().is_some()).then(|| self.anchor());
        self.inputs() | outputs | anchor.into_iter().collect::<Operands>()
    }

    /// The outputs with one value for each set that it stores.
    fn set_results(&self) -> impl Iterator<Item = (Operand, Id)> {
        let is_stored =
            |&(output, _): &(Operand, Id)| self.sink == Sink::Outputs && self.spec.tensor(output).scope == Scope::Set;
        self.spec.graph.results().iter().copied().filter(is_stored)
    }

    /// The values of whole sets, and of the call, that it works with.
    pub(crate) fn shared(&self) -> Vec<Id> {
        let (graph, read) = (&self.spec.graph, self.passes().flat_map(|pass| pass.shared.clone()));
        graph.reach(read.chain(self.set_results().map(|(_, id)| id)), |id| matches!(graph[id], Node::Reduce(..)))
    }

    /// The signature. It makes both the parameter list and each launch's arguments.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        let (spec, frame) = (&self.spec, self.frame());
        let (totals, merges) = (self.sink == Sink::Totals, matches!(spec.step, Step::Merge(_)));
        let mut tensors = self.tiled() | self.set_results().map(|(output, _)| output).collect::<Operands>();
        let mut numbers = Vec::new();
        for id in self.shared() {
            match spec.graph[id] {
                Node::Input(input) | Node::Field(input, _) | Node::Given(_, input) => tensors = tensors | input,
                Node::Scalar(input) => numbers.push(Slot::Scalar(input)),
                Node::Epsilon => numbers.push(Slot::Epsilon),
                Node::Alpha => numbers.push(Slot::Alpha),
                _ => {}
            }
        }
        let tensors = match self.sink {
            Sink::Totals => spec.summed(),
            _ if merges => spec.tensors(),
            _ => tensors,
        };

        let (turns, sums) = (Turns::of(self, &frame), self.finest_summed().is_some());
        let Cut { all: units, each: teams } = frame.grid.units;
        let counts_units = !self.schedule.len.divides(teams, units)
            || self.schedule.is_staged()
            || self.schedule.hints.blocks_ahead > 0
            || self.schedule.is_cooperative()
            || merges;
        let others = [
            (Slot::Partials, self.gathers() || self.leaves_partials()),
            (Slot::PartialCount, self.gathers()),
            (Slot::Subtotals, totals || sums),
            (Slot::SubtotalRows, totals || (sums && spec.phases.summed.len() > 1)),
            (Slot::SubtotalColumns, totals || sums),
            (Slot::Seats, turns.is_some()),
            (Slot::Count, turns.is_some() || (counts_units && !totals)),
        ];
        let others = others.into_iter().filter_map(|(slot, present)| present.then_some(slot));
        let symbols = self.geometry.symbols(tensors | spec.summed()).iter().map(Slot::Symbol);
        tensors.map(Slot::Tensor).chain(others).chain(symbols).chain(numbers).collect()
    }

    /// A formula's names never reach the text, so its operands go by their numbers.
    pub(crate) fn param(&self, slot: Slot) -> Param {
        let numbered = |operand: Operand| {
            let kind = if self.spec.outputs().has(operand) { "output" } else { "input" };
            self.spec
                .role(operand)
                .map_or_else(|| format!("{kind}{}", operand.number()).into(), |role| role.name().into())
        };
        let (name, kind) = match slot {
            Slot::Tensor(operand) => (numbered(operand), Kind::B64),
            Slot::Scalar(operand) => (numbered(operand), Kind::F32),
            Slot::Partials => ("partials".into(), Kind::B64),
            Slot::PartialCount => ("partial_count".into(), Kind::B64),
            Slot::Subtotals => ("subtotals".into(), Kind::B64),
            Slot::SubtotalRows => ("subtotal_rows".into(), Kind::B64),
            Slot::SubtotalColumns => ("subtotal_columns".into(), Kind::B64),
            Slot::Seats => ("seats".into(), Kind::B64),
            Slot::Count => ("count".into(), Kind::B64),
            Slot::Symbol(0) => ("len".into(), Kind::B64),
            Slot::Symbol(symbol) => (format!("symbol{symbol}").into(), Kind::B64),
            Slot::Epsilon => ("epsilon".into(), Kind::F32),
            Slot::Alpha => ("alpha".into(), Kind::F32),
        };
        Param { name, kind }
    }

    /// Whether the kernel waits for the launch before it, and so may be started early.
    pub fn is_dependent(&self) -> bool {
        self.sm >= 90
    }

    /// What a launch must know of the kernel, whose generation finds `shared_bytes`.
    pub fn entry(&self, shared_bytes: u32) -> Entry {
        let schedule = &self.schedule;
        Entry {
            name: self.name(),
            threads: schedule.threads(),
            cluster: schedule.cluster(),
            elastic: schedule.is_elastic(),
            cooperative: schedule.is_cooperative(),
            shared_bytes,
            dependent: self.is_dependent(),
        }
    }

    /// The entry's symbol, which tells the kernels of one plan apart.
    pub fn name(&self) -> String {
        let Schedule { tiling, width, vectors, sharing, laps, stash, aligned, len, hints } = self.schedule;
        let (spec, measures) = (&self.spec, !self.measured.is_empty());
        let job = match self.sink {
            _ if matches!(spec.step, Step::Merge(_)) => return "mvn_merge".to_owned(),
            Sink::Outputs if !self.writes_elements() => if measures { "moments" } else { "gather" }.to_owned(),
            Sink::Outputs if !measures => "apply".to_owned(),
            Sink::Outputs => if spec.is_backward() { "backward" } else { "normalize" }.to_owned(),
            Sink::Partials if self.gathers() => format!("measure{}", self.measured.end),
            Sink::Partials => "measure".to_owned(),
            Sink::Subtotals => "subtotal".to_owned(),
            Sink::Totals => {
                let planes: String =
                    spec.graph.results().iter().map(|it| format!("_{}", spec.graph[it.1].field())).collect();
                format!("total{planes}")
            }
        };
        let summed: String =
            spec.summed().map(|output| format!("_{}", self.param(Slot::Tensor(output)).name)).collect();
        let held = spec.phases.held.first().map_or(spec.dtype(spec.lead()), |&id| spec.graph.dtype(id));
        let tiling = match tiling {
            Tiling::Rows { team, teams, path: Path::Peeled } => format!("peeled_{teams}x{team}"),
            Tiling::Rows { team, teams, .. } => format!("rows_{teams}x{team}"),
            Tiling::Interleaved { columns, rows, .. } => format!("interleaved_{rows}x{columns}"),
        };
        let sharing = match sharing {
            Sharing::Alone | Sharing::Split { .. } => String::new(),
            Sharing::Cluster(blocks) => format!("_cluster{blocks}"),
            Sharing::Elastic { most, .. } => format!("_elastic{most}"),
            Sharing::Cooperative { .. } => "_cooperative".to_owned(),
        };
        let suffixes = [
            (self.schedule.is_staged(), "_staged".to_owned()),
            (laps, "_laps".to_owned()),
            (stash > 0, format!("_stash{stash}")),
            (hints.early_inputs, "_early".to_owned()),
            (hints.early_trigger, "_overlapped".to_owned()),
            (hints.prefetch && !hints.early_trigger, "_prefetch".to_owned()),
            (hints.blocks_ahead > 0, "_ahead".to_owned()),
            (len.max < NAMED_LEN, format!("_upto{}", len.max)),
            (len.min > 0 && !aligned, format!("_from{}", len.min)),
            (len.multiple > 1, format!("_by{}", len.multiple)),
            (!aligned, "_unaligned".to_owned()),
        ];
        let suffix: String = suffixes.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
        format!("mvn_{job}{summed}_{held}_{tiling}_{vectors}v{width}{sharing}{suffix}")
    }
}

/// What a launch must know of a compiled kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Entry {
    pub name: String,
    pub threads: u32,
    pub cluster: u32,
    pub elastic: bool,
    pub cooperative: bool,
    pub shared_bytes: u32,
    pub dependent: bool,
}
