//! From a plan and a call to launches. This is the hot path of every call: it does not allocate.

use super::route::{Launch, Route, Work};
use super::sizing::Shape;
use super::{Calls, Plan};
use crate::schedule::{PARTIAL_BYTES, Slot};
use crate::{LenRange, MAX_PARAMS, Operand, PerOperand, Sizes, SpecError, Step};

/// The values that a call gives its kernels.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Call {
    /// Each tensor's address, and each scalar's bits.
    pub addresses: PerOperand<u64>,
    pub sizes: Sizes,
    pub epsilon: f32,
    pub alpha: f32,
}

impl Plan {
    /// Passes each launch of a call to `launch`, in order: the variant's position, the grid, and the parameters' bits.
    #[inline]
    pub fn dispatch<E: From<SpecError>>(
        &self,
        call: &Call,
        mut launch: impl FnMut(usize, [u32; 2], &mut [u64; MAX_PARAMS]) -> Result<(), E>,
    ) -> Result<(), E> {
        let sizes @ Sizes { count, len } = call.sizes;
        let has_work = |route: &&Route| {
            let merges = || matches!(self.variants[0].spec.step, Step::Merge(_));
            count > 0 && (len > 0 || route.len == LenRange::EMPTY || merges())
        };
        let Some(route) = self.route(call).filter(has_work) else { return Ok(()) };
        // Only tensors of many gigabytes can have too many blocks, and they must be refused before the first launch.
        if route.launches.len() > 1 {
            route.launches.iter().try_for_each(|planned| planned.shape(sizes).grid().map(drop))?;
        }
        let workspace = call.addresses[Operand::WORKSPACE].wrapping_add(PARTIAL_BYTES - 1) & !(PARTIAL_BYTES - 1);
        let partials = workspace.wrapping_add(route.bytes_for_sets(sizes));
        let (mut partial_count, mut subtotals, mut plane) = (0, partials, 0);
        for planned in &route.launches {
            let (shape, columns) = (planned.shape(sizes), planned.columns.at(sizes));
            if let Work::Elements(sizing) = &planned.work {
                if sizing.leaves_partials {
                    subtotals = partials.wrapping_add(sizing.most_partials(sizes) * self.piece_bytes);
                }
                plane = if sizing.subtotals.is_some() { shape.subtotals } else { plane };
            }
            if shape.blocks == 0 {
                continue;
            }
            let mut params = [0; MAX_PARAMS];
            debug_assert!(planned.slots.len() <= MAX_PARAMS);
            for (param, slot) in params.iter_mut().zip(&planned.slots) {
                *param = match *slot {
                    Slot::Tensor(Operand::WORKSPACE) => workspace,
                    Slot::Tensor(operand) | Slot::Scalar(operand) => call.addresses[operand],
                    Slot::Partials => partials,
                    Slot::PartialCount => partial_count,
                    Slot::Subtotals => subtotals,
                    Slot::SubtotalRows => plane / columns,
                    Slot::SubtotalColumns => columns,
                    Slot::Seats => shape.seats,
                    Slot::Count => count,
                    Slot::Symbol(symbol) => self.symbols.get(symbol).copied().unwrap_or(len),
                    Slot::Epsilon => call.epsilon.to_bits().into(),
                    Slot::Alpha => call.alpha.to_bits().into(),
                };
            }
            launch(planned.variant, shape.grid()?, &mut params)?;
            partial_count = shape.pieces;
        }
        Ok(())
    }

    pub(super) fn admits(&self, call: &Call) -> bool {
        self.route(call).is_some()
    }

    /// The first that admits the call.
    #[inline]
    fn route(&self, &Call { ref addresses, sizes, .. }: &Call) -> Option<&Route> {
        let (length, samples) = (self.measures.length(sizes.len), self.measures.samples(sizes));
        self.routes.iter().find(|route| {
            route.calls.lengths.contains(&length)
                && route.calls.samples.contains(&samples)
                && route.len.contains(sizes.len)
                && route.alignments.iter().all(|&(tensor, bytes)| addresses[tensor] & (bytes - 1) == 0)
                && !(self.workspace_is_optional && route.has_workspace && addresses[Operand::WORKSPACE] == 0)
                && (!route.calls.limits_sums || self.keeps_limits(route, sizes))
        })
    }

    fn keeps_limits(&self, route: &Route, sizes: Sizes) -> bool {
        route.subtotal_bytes(sizes) <= self.budget.bytes(sizes)
            && route.sizings().all(|sizing| sizing.seating.is_none() || !sizing.needs_laps(&sizing.shape(sizes)))
    }

    /// The bytes of workspace that serve a call of these sizes, at any alignment and with any smaller count.
    #[inline]
    pub fn workspace_bytes(&self, sizes @ Sizes { count, len }: Sizes) -> u64 {
        if !self.has_workspace || count == 0 || len == 0 {
            return 0;
        }
        let (length, samples, mut most) =
            (self.measures.length(len), self.measures.samples(Sizes { count: 1, len }), 0);
        for route in self.routes.iter().filter(|route| route.calls.lengths.contains(&length) && route.len.contains(len))
        {
            let counts = route.has_workspace.then(|| route.calls.counts(samples));
            if let Some(counts) = counts.filter(|counts| counts.contains(&count.min(*counts.end()))) {
                most = self.bytes_of(route, Sizes { count: count.min(*counts.end()), ..sizes }).max(most);
            }
            let takes_all = route.calls.samples == Calls::ALL.samples && !route.calls.limits_sums;
            if takes_all && route.alignments.is_empty() && !(self.workspace_is_optional && route.has_workspace) {
                break;
            }
        }
        // That leaves room to align it.
        if most > 0 { most + PARTIAL_BYTES } else { 0 }
    }

    /// The bytes that also serve any smaller `len`. Such a call may take other kernels, so these are the bounds that
    /// all kernels keep, unless calls can go without.
    pub fn workspace_bytes_for_any_len(&self, sizes: Sizes) -> u64 {
        let is_reached = |route: &&Route| {
            route.len.min <= sizes.len
                && *route.calls.lengths.start() <= self.measures.length(sizes.len)
                && *route.calls.samples.start() <= self.measures.samples(sizes)
        };
        let bound = |route: &Route| {
            let partials = route.sizings().any(|it| it.leaves_partials).then(|| self.budget.partial_bytes(sizes));
            let subtotals = route.sizings().any(|it| it.subtotals.is_some()).then(|| self.budget.bytes(sizes));
            route.bytes_for_sets(sizes) + partials.unwrap_or(0) + subtotals.unwrap_or(0) + PARTIAL_BYTES
        };
        let routes = self.routes.iter().filter(|route| route.has_workspace && self.needs_workspace());
        routes.filter(is_reached).map(bound).fold(self.workspace_bytes(sizes), u64::max)
    }

    /// The most that the route takes in a call of these sizes, or with a smaller count.
    fn bytes_of(&self, route: &Route, sizes: Sizes) -> u64 {
        let partials = route.sizings().map(|sizing| sizing.most_partials(sizes)).max().unwrap_or(0);
        let most_subtotals = if route.calls.limits_sums { self.budget.bytes(sizes) } else { u64::MAX };
        route.bytes_for_sets(sizes) + partials * self.piece_bytes + route.subtotal_bytes(sizes).min(most_subtotals)
    }
}

impl Launch {
    #[inline]
    fn shape(&self, sizes: Sizes) -> Shape {
        match self.work {
            Work::Elements(ref sizing) => sizing.shape(sizes),
            Work::Totals { columns, outputs } => {
                let blocks = self.columns.at(sizes).div_ceil(columns.into());
                Shape { blocks, launched: blocks, pieces: outputs.into(), ..Shape::default() }
            }
        }
    }
}

impl Route {
    #[inline]
    fn bytes_for_sets(&self, Sizes { count, len }: Sizes) -> u64 {
        let sets = self.sizings().next().map_or(0, |first| first.grid.sets(count, len));
        (sets * self.workspace_per_set).next_multiple_of(PARTIAL_BYTES)
    }

    fn subtotal_bytes(&self, sizes: Sizes) -> u64 {
        self.sizings().map(|sizing| sizing.most_subtotal_bytes(sizes)).max().unwrap_or(0)
    }
}
