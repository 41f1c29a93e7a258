//! Everything that determines one kernel's text, and the kernel's signature.

use super::{Cut, Frame, Schedule, Tiling, Turns};
use crate::ptx::{Kind, Param};
use crate::{Geometry, Role, Spec, Step};

/// The most parameters that a kernel has.
pub const MAX_PARAMS: usize = 20;

/// A piece of a set is summed up in four f32: count, pivot, and the sum and sum of squares about the pivot.
pub(crate) const PARTIAL_BYTES: u64 = 16;

/// Where a kernel gets each set's moments or, going backward, the sums over each set that dx needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// From x.
    Measure,
    /// From the partials that the launch before left in the workspace.
    Partials,
    /// From the caller.
    Given,
}

/// What a kernel does with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// Writes y and the other outputs, or dx.
    Normalize,
    /// Leaves a partial for each block in the workspace.
    Partials,
    /// Writes them for the caller.
    Moments,
    /// Only leaves subtotals of the gradients of scale and bias in the workspace.
    Subtotals,
    /// Adds those subtotals up, and writes the gradients.
    Totals,
}

/// One kernel. Equal variants have equal text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Variant {
    pub spec: Spec,
    pub geometry: Geometry,
    pub open_len: bool,
    pub schedule: Schedule,
    pub source: Source,
    pub sink: Sink,
    pub sm: u32,
}

/// What a kernel parameter carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Tensor(Role),
    Partials,
    /// How many partials the launch before left for each set.
    PartialCount,
    /// A matrix with a column for each element of each of dscale and dbias, whose rows add up to them.
    Subtotals,
    SubtotalRows,
    /// The elements of one of those gradients.
    SubtotalColumns,
    /// How many teams share out the positions of the dimension that they take in turns.
    Seats,
    Count,
    Len,
    Epsilon,
    Alpha,
}

impl Slot {
    pub fn param(self) -> Param {
        let (name, kind) = match self {
            Self::Tensor(role) => (role.name(), Kind::B64),
            Self::Partials => ("partials", Kind::B64),
            Self::PartialCount => ("partial_count", Kind::B64),
            Self::Subtotals => ("subtotals", Kind::B64),
            Self::SubtotalRows => ("subtotal_rows", Kind::B64),
            Self::SubtotalColumns => ("subtotal_columns", Kind::B64),
            Self::Seats => ("seats", Kind::B64),
            Self::Count => ("count", Kind::B64),
            Self::Len => ("len", Kind::B64),
            Self::Epsilon => ("epsilon", Kind::F32),
            Self::Alpha => ("alpha", Kind::F32),
        };
        Param { name, kind }
    }
}

impl Variant {
    pub(crate) fn frame(&self) -> Frame {
        Frame::new(&self.geometry, &self.schedule)
    }

    /// Whether the launch chooses how many blocks share a set.
    pub(crate) fn is_split(&self) -> bool {
        match (self.source, self.sink) {
            (Source::Measure, _) => self.leaves_partials(),
            (_, sink) => matches!(sink, Sink::Normalize | Sink::Subtotals),
        }
    }

    pub(crate) fn touches(&self, role: Role) -> bool {
        let (spec, writes) = (&self.spec, self.sink == Sink::Normalize);
        let reads_sets = self.source == Source::Measure || writes || self.sink == Sink::Subtotals;
        let activated = spec.flags.activation.is_some();
        // Going backward, a kernel reads only what its gradients depend on.
        let needs_z = activated || spec.has(Role::Dscale) || (spec.has(Role::Dx) && spec.flags.variance);
        spec.has(role)
            && match role {
                Role::Dscale | Role::Dbias => self.sink == Sink::Totals,
                Role::Moments | Role::Shards => self.sink == Sink::Moments,
                Role::X | Role::Residual if !spec.is_backward() => reads_sets,
                _ if !spec.is_backward() => writes,
                Role::X | Role::Residual | Role::GivenMean => reads_sets && needs_z,
                Role::GivenRstd => reads_sets && (needs_z || writes),
                Role::Scale => reads_sets && (activated || spec.has(Role::Dx)),
                Role::Bias => reads_sets && activated,
                Role::Dy => reads_sets,
                _ => writes,
            }
    }

    /// Whether each block leaves its sums in the workspace, for the next launch or for its peers.
    pub(crate) fn leaves_partials(&self) -> bool {
        self.sink == Sink::Partials || self.schedule.cooperative
    }

    /// The first of dscale and dbias, if the kernel adds to them.
    pub(crate) fn subtotal_role(&self) -> Option<Role> {
        self.spec.summed().next().filter(|_| self.source != Source::Partials)
    }

    /// The signature. It makes both the parameter list and each launch's arguments.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        let tensors = Role::ALL.iter().map(|&role| (Slot::Tensor(role), self.touches(role)));
        let frame = self.frame();
        let (totals, turns) = (self.sink == Sink::Totals, Turns::of(self, &frame));
        let gathers = self.source == Source::Partials && !totals;
        let Cut { all: units, each: teams } = frame.grid.units;
        let counts_units = !self.schedule.len.divides(teams, units)
            || self.schedule.staged
            || self.schedule.hints.blocks_ahead > 0
            || matches!(self.spec.flags.step, Step::Merge(_));
        let others = [
            (Slot::Partials, gathers || self.leaves_partials()),
            (Slot::PartialCount, gathers),
            (Slot::Subtotals, totals || self.subtotal_role().is_some()),
            (Slot::SubtotalRows, totals),
            (Slot::SubtotalColumns, totals || self.subtotal_role().is_some()),
            (Slot::Seats, turns.is_some()),
            (Slot::Count, turns.is_some() || (counts_units && !totals)),
            (Slot::Len, self.open_len && !totals),
            (Slot::Epsilon, self.sink == Sink::Normalize && self.spec.takes_epsilon()),
            (Slot::Alpha, (self.touches(Role::Y) || self.touches(Role::Dy)) && self.spec.default_alpha().is_some()),
        ];
        tensors.chain(others).filter_map(|(slot, present)| present.then_some(slot)).collect()
    }

    /// Whether the kernel waits for the launch before it, and so may be started early.
    pub fn is_dependent(&self) -> bool {
        self.sm >= 90
    }

    /// What a launch must know of the kernel, whose generation finds `shared_bytes`.
    pub fn entry(&self, shared_bytes: u32) -> Entry {
        let (threads, Schedule { cluster, cooperative, .. }) = (self.schedule.threads(), self.schedule);
        Entry { name: self.name(), threads, cluster, cooperative, shared_bytes, dependent: self.is_dependent() }
    }

    /// The entry's symbol, which tells the kernels of one plan apart.
    pub fn name(&self) -> String {
        let Schedule { tiling, width, vectors, cluster, cooperative, staged, laps, stash, aligned, len, hints } =
            self.schedule;
        let stage = match (self.source, self.sink) {
            _ if matches!(self.spec.flags.step, Step::Merge(_)) => return "mvn_merge".to_owned(),
            (Source::Measure, Sink::Normalize) if self.spec.is_backward() => "backward",
            (Source::Measure, Sink::Normalize) => "normalize",
            (Source::Measure, Sink::Partials) => "measure",
            (Source::Measure, Sink::Moments) => "moments",
            (_, Sink::Normalize) => "apply",
            (_, Sink::Partials | Sink::Moments) => "gather",
            (_, Sink::Subtotals) => "subtotal",
            (_, Sink::Totals) => "total",
        };
        let summed: String = self.spec.summed().map(|role| format!("_{role}")).collect();
        let tiling = match tiling {
            Tiling::Rows { team, teams, peeled } => {
                format!("{}_{teams}x{team}", if peeled { "peeled" } else { "rows" })
            }
            Tiling::Interleaved { columns, rows, .. } => format!("interleaved_{rows}x{columns}"),
        };
        let suffixes = [
            (cluster > 1, format!("_cluster{cluster}")),
            (cooperative, "_cooperative".to_owned()),
            (staged, "_staged".to_owned()),
            (laps, "_laps".to_owned()),
            (stash > 0, format!("_stash{stash}")),
            (hints.early_affine, "_early".to_owned()),
            (hints.early_trigger, "_overlapped".to_owned()),
            (hints.prefetch && !hints.early_trigger, "_prefetch".to_owned()),
            (hints.blocks_ahead > 0, "_ahead".to_owned()),
            (len.max < crate::MAX_SPAN, format!("_upto{}", len.max)),
            (len.multiple > 1, format!("_by{}", len.multiple)),
            (!aligned, "_unaligned".to_owned()),
        ];
        let suffix: String = suffixes.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
        format!("mvn_{stage}{summed}_{}_{tiling}_{vectors}v{width}{suffix}", self.spec.value_dtype)
    }
}

/// What a launch must know of a compiled kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Entry {
    pub name: String,
    pub threads: u32,
    pub cluster: u32,
    pub cooperative: bool,
    pub shared_bytes: u32,
    pub dependent: bool,
}
