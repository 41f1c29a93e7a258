//! An operation and a layout, checked and brought into canonical form. Every device starts from here.

mod axes;
mod rules;

use crate::geometry::{is_contiguous, merged, volume};
use crate::{
    ANY, Dim, Extent, Geometry, Layout, MAX_SPAN, Operation, PerRole, Role, Sets, Sizes, Spec, SpecError, Step,
};

const STRIDED_OUTPUTS: [Role; 3] = [Role::Y, Role::Sum, Role::Dx];

/// What to compute, and where its tensors' elements lie.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// What is computed.
    pub spec: Spec,
    /// Where the elements lie.
    pub geometry: Geometry,
    /// Threads in a block, where the caller overrules the planner.
    pub block: Option<u32>,
    /// Whether the plan must do without cooperative launches and large clusters.
    pub(crate) portable: bool,
    /// The layout's size on axis 0, which may be [`ANY`]; `None` if that axis is reduced.
    pub batch: Option<usize>,
    /// Whether each call chooses a `len`.
    pub open_len: bool,
    /// Whether the sets are groups of channels.
    pub(crate) grouped: bool,
    /// The steps of the outer dimension in each step of the batch.
    pub(crate) count_per_batch: Extent,
    /// Up to this count, the outputs are known not to overlap themselves.
    checked_count: u64,
    /// Each tensor's span at a count of 1 and a `len` of 1, which spares most calls a walk over the dimensions.
    unit_spans: Vec<(Role, u64)>,
}

impl Problem {
    /// Checks all that can be checked without the buffers and the GPU.
    pub fn new(operation: &Operation, layout: &Layout) -> Result<Self, SpecError> {
        let spec = rules::spec(operation, layout)?;
        let axes::Axes { batch: outer, mut kept, mut reduced } = axes::resolve(operation, layout, &spec)?;
        let open_len = kept.iter().chain(&reduced).any(|dim| dim.size.times_len);
        for dims in [&mut kept, &mut reduced] {
            dims.sort_by_key(|dim| std::cmp::Reverse(dim.strides[spec.anchor()].at(2)));
            *dims = merged(dims, Role::ALL);
        }
        let (mut strides, mut count_per_batch) = (outer.map(|dim| dim.strides).unwrap_or_default(), Extent::ONE);
        if let (Some(outer), Some(next)) = (outer, kept.first())
            && Role::ALL.iter().all(|&role| outer.continues(next, role))
        {
            Dim { size: count_per_batch, strides } = kept.remove(0);
        }
        let geometry = Geometry { outer: strides, kept, reduced };
        let batch = outer.map(|_| layout.shape(Role::X)[0]);
        let (block, grouped) = (operation.block, matches!(operation.sets, Sets::Groups { .. }));
        let mut problem = Self {
            spec,
            geometry,
            block,
            portable: operation.portable,
            batch,
            open_len,
            grouped,
            count_per_batch,
            checked_count: u64::MAX,
            unit_spans: Vec::new(),
        };

        problem.unit_spans =
            spec.tensors().map(|(role, _)| (role, problem.span(role, Sizes { count: 1, len: 1 }))).collect();

        let declared = problem.sizes(batch.filter(|&batch| batch != ANY).unwrap_or(1), 1);
        problem.spans(declared)?;
        problem.check_outputs_apart(declared)?;
        if STRIDED_OUTPUTS.iter().any(|&role| layout.strides[role].is_some()) {
            problem.checked_count = declared.count;
        }
        if spec.has(Role::RowScale) && !is_contiguous(&problem.geometry.reduced, Role::X) {
            return Err(SpecError::Needs {
                feature: "a computed output scale",
                needs: "contiguous sets, or an out_scale",
            });
        }
        Ok(problem)
    }

    /// The sizes of a call. `batch` is 1 if axis 0 is reduced, and `len` is ignored unless it is open.
    #[inline]
    pub fn sizes(&self, batch: usize, len: usize) -> Sizes {
        let len = if self.open_len { len as u64 } else { 1 };
        Sizes { count: self.count_per_batch.at(len).saturating_mul(batch as u64), len }
    }

    /// The number of sets in a call.
    pub fn sets(&self, sizes: Sizes) -> u64 {
        volume(&self.geometry.kept).at(sizes.len).saturating_mul(sizes.count)
    }

    /// The number of elements in a set.
    pub fn set_len(&self, sizes: Sizes) -> u64 {
        volume(&self.geometry.reduced).at(sizes.len)
    }

    /// The bytes of x in a set.
    pub(crate) fn set_bytes(&self) -> Extent {
        volume(&self.geometry.reduced).times(Extent::fixed(self.spec.dtypes[Role::X].map_or(0, |x| x.bytes() as u64)))
    }

    /// Whether any call has something to launch.
    pub(crate) fn has_work(&self) -> bool {
        let one = Sizes { count: 1, len: 1 };
        // With a batch of 0, the other sizes may be such that every call with elements is refused.
        let has_elements = self.set_len(one) > 0 && self.spans(one).is_ok();
        self.sets(one) > 0 && (has_elements || matches!(self.spec.flags.step, Step::Merge(_)))
    }

    /// The size and the stride of each dimension that `role` walks.
    fn steps(&self, role: Role, sizes: Sizes) -> impl Iterator<Item = (u64, u64)> {
        let Geometry { outer, kept, reduced } = &self.geometry;
        let inner = kept.iter().chain(if role.is_elementwise() { &reduced[..] } else { &[] });
        let inner = inner.map(move |dim| (dim.size.at(sizes.len), dim.strides[role].at(sizes.len)));
        inner.chain([(sizes.count, outer[role].at(sizes.len))])
    }

    /// The elements that the buffer of `role` must hold, saturating.
    pub fn span(&self, role: Role, sizes: Sizes) -> u64 {
        let mut span: u64 = axes::values_per_position(role);
        // A sum over no elements is still written.
        for (size, stride) in self.steps(role, sizes).filter(|&(_, stride)| stride > 0 || role.summed_for().is_none()) {
            let Some(last) = size.checked_sub(1) else { return 0 };
            span = span.saturating_add(last.saturating_mul(stride));
        }
        match (role, self.spec.flags.step) {
            (Role::Shards, Step::Merge(shards)) => span.saturating_mul(shards as u64),
            _ => span,
        }
    }

    /// The roles of the call's tensors, inputs first.
    #[inline]
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        self.unit_spans.iter().map(|&(role, _)| role)
    }

    /// The [`span`](Self::span) of each tensor of the call, if none is too large.
    #[inline]
    pub fn spans(&self, sizes: Sizes) -> Result<PerRole<u64>, SpecError> {
        let mut spans = PerRole::default();
        for &(role, unit) in &self.unit_spans {
            spans[role] = match sizes {
                Sizes { count: count @ 1.., len: 1 } if unit > 0 && role != Role::Shards => {
                    unit.saturating_add((count - 1).saturating_mul(self.geometry.outer[role].factor))
                }
                _ => self.span(role, sizes),
            };
            if spans[role] > MAX_SPAN {
                return Err(SpecError::TooLarge { role });
            }
        }
        // A broadcast x spans less than it holds.
        if self.sets(sizes).saturating_mul(self.set_len(sizes)) > MAX_SPAN {
            return Err(SpecError::TooLarge { role: Role::X });
        }
        Ok(spans)
    }

    /// Refuses a batch so much larger than the layout's that results would share an address.
    #[inline]
    pub fn check_batch(&self, sizes: Sizes) -> Result<(), SpecError> {
        if sizes.count <= self.checked_count { Ok(()) } else { self.check_outputs_apart(sizes) }
    }

    fn check_outputs_apart(&self, sizes: Sizes) -> Result<(), SpecError> {
        for role in STRIDED_OUTPUTS.into_iter().filter(|&role| self.spec.has(role) && self.span(role, sizes) > 0) {
            let steps = || self.steps(role, sizes).filter(|&(size, _)| size > 1).enumerate();
            for (position, (_, stride)) in steps() {
                let finer = steps().filter(|&(other, (_, step))| (step, other) < (stride, position));
                if finer.map(|(_, (size, step))| (size - 1) * step).sum::<u64>() >= stride {
                    return Err(SpecError::SelfOverlap { role });
                }
            }
        }
        Ok(())
    }

    /// Whether the two tensors have the same type and put each element at the same offset.
    pub fn laid_out_alike(&self, first: Role, second: Role, sizes: Sizes) -> bool {
        let mut pairs = self.steps(first, sizes).zip(self.steps(second, sizes));
        self.spec.dtypes[first] == self.spec.dtypes[second] && pairs.all(|(a, b)| a == b || a.0 <= 1)
    }
}
