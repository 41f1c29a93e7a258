//! An operation and a layout, checked and brought into canonical form. Every device starts from here.

mod axes;
mod backward;
mod guide;
mod open;
mod options;
mod sets;
mod spans;
mod summed;
mod written;

use std::sync::Arc;

use self::sets::Domain;
pub(crate) use self::summed::Columns;
pub use self::summed::{Apart, SUMS_IN_A_PASS};
use crate::geometry::volume;
use crate::ptx::WARP;
use crate::{
    ANY, Dim, Extent, Flaw, Formula, Geometry, Layout, Operand, Operands, Operation, Sizes, Spec, SpecError, Step,
};

/// What to compute, and where its tensors' elements lie.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// What is computed.
    pub spec: Arc<Spec>,
    /// The text that names the operands, unless they are roles.
    pub formula: Option<Formula>,
    /// Where the elements lie.
    pub geometry: Geometry,
    /// Threads in a block, where the caller overrules the planner.
    pub block: Option<u32>,
    /// Whether the plan must do without cooperative launches and large clusters.
    pub(crate) portable: bool,
    /// An open `len` promises no cooperative launch, unless its caller says that it need not be portable.
    pub(crate) may_cooperate: bool,
    /// Whether sets are chosen by axes, and the last is not among them. They then alternate in a dense tensor.
    pub(crate) keeps_last_axis: bool,
    /// Whether they would be rows in a dense tensor of any sizes.
    pub(crate) has_rows: bool,
    /// The layout's size on axis 0, which may be [`ANY`]; `None` if that axis is reduced.
    pub batch: Option<usize>,
    /// Whether each call chooses a `len`.
    pub open_len: bool,
    /// Whether it was opened over a length of time that is not round. Few calls have the same such length.
    pub(crate) has_stray_lengths: bool,
    /// What a call may give although the step has no use for it.
    pub ignored: Operands,
    domain: Domain,
    declared: Vec<Declared>,
    /// The count of a call whose batch is 1.
    pub(crate) count_per_batch: Extent,
    /// Up to this count, the outputs are known not to overlap themselves.
    checked_count: u64,
    /// Each tensor's span at a count of 1 and a `len` of 1, which spares most calls a walk over the dimensions.
    spans_at_one: Vec<(Operand, u64)>,
}

/// An operation that has met its layout.
struct Bound {
    spec: Spec,
    domain: Domain,
    declared: Vec<Declared>,
    ignored: Operands,
}

/// A tensor with its shape. With none, it has the one that its scope gives it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Declared {
    operand: Operand,
    shape: Option<Vec<usize>>,
}

impl Problem {
    /// Checks all that can be checked without the buffers and the GPU.
    pub fn new(operation: &Operation, layout: &Layout) -> Result<Self, SpecError> {
        let (block, formula) = (operation.block, operation.formula.clone());
        if let Some(block) = block.filter(|block| !block.is_multiple_of(WARP) || !(WARP..=1024).contains(block)) {
            return Err(SpecError::Block { block });
        }
        let bound = match &formula {
            Some(formula) => written::bind(formula, operation, layout)?,
            None => options::bind(operation, layout)?,
        };
        bound.domain.check_open_sizes(layout.entries.values().any(|entry| entry.strides.is_some()))?;
        let strides_of = |operand| layout.strides_for(name(formula.as_ref(), operand));
        let axes::Axes { batch: outer, kept, reduced, last } =
            axes::resolve(&bound, strides_of).map_err(|(operand, flaw)| {
                SpecError::about(name(formula.as_ref(), operand), bound.spec.role(operand), flaw)
            })?;
        let Bound { spec, domain, declared, ignored } = bound;
        let has_strided_outputs = spec.outputs().any(|output| strides_of(output).is_some());

        let open_len = kept.iter().chain(&reduced).any(|dim| dim.size.constant().is_none());
        // A guide would make the order of batch-invariant sums depend on the kept axes.
        let may_interleave = domain.groups.is_some() || !spec.batch_invariant;
        let guide = guide::interleaved_among_mixed(&spec, &kept, &reduced).filter(|_| may_interleave);
        let ordered =
            |dims, innermost| guide::in_memory_order(dims, innermost, guide.unwrap_or(spec.anchor()), spec.tensors());
        let (mut kept, reduced) = (ordered(kept, Vec::new()), ordered(reduced, last));
        let (mut strides, mut count_per_batch) = (outer.map(|dim| dim.strides).unwrap_or_default(), Extent::ONE);
        if let (Some(outer), Some(next)) = (outer, kept.first())
            && spec.tensors().all(|operand| outer.continues(next, operand))
        {
            Dim { size: count_per_batch, strides, .. } = kept.remove(0);
        }
        let batch = outer.map(|_| domain.shape[0]);
        let mut problem = Self {
            spec: Arc::new(spec),
            formula,
            geometry: Geometry { outer: strides, kept, reduced, guide },
            block,
            portable: operation.portable == Some(true),
            may_cooperate: !open_len || operation.portable == Some(false),
            keeps_last_axis: domain.keeps_last_axis(),
            has_rows: domain.has_rows(),
            batch,
            open_len,
            has_stray_lengths: false,
            ignored,
            domain,
            declared,
            count_per_batch,
            checked_count: u64::MAX,
            spans_at_one: Vec::new(),
        };
        problem.note_spans_at_one();

        let declared = problem.sizes(batch.filter(|&batch| batch != ANY).unwrap_or(1), 1);
        problem.spans(declared)?;
        problem.check_outputs_apart(declared)?;
        if has_strided_outputs {
            problem.checked_count = declared.count;
        }
        Ok(problem)
    }

    /// An operand's name in the text, or else its role's.
    pub fn name(&self, operand: Operand) -> &str {
        name(self.formula.as_ref(), operand)
    }

    /// The error for a flaw in the layout of an operand.
    pub fn blame(&self, operand: Operand, flaw: Flaw) -> SpecError {
        SpecError::about(self.name(operand), self.spec.role(operand), flaw)
    }

    /// The formula's shape, as the layout has it.
    pub fn shape(&self) -> &[usize] {
        &self.domain.shape
    }

    /// The shape of one of the call's tensors, as the layout's sizes give it. Fields make a last axis.
    pub fn output_shape(&self, output: Operand) -> Vec<usize> {
        let (tensor, declared) = (self.spec.tensor(output), self.declared.iter().find(|it| it.operand == output));
        let mut shape = declared.and_then(|it| it.shape.clone()).unwrap_or_else(|| self.domain.shape_of(tensor.scope));
        shape.extend((tensor.fields > 1 || output == Operand::SAVED).then_some(usize::from(tensor.fields)));
        shape
    }

    /// Whether a formula has an input of size 1 on the batch's axis, which might be for all samples or for each.
    pub fn has_unclear_batch(&self) -> bool {
        let whole = &self.domain.shape;
        let is_unclear = |shape: &Vec<usize>| shape.len() == whole.len() && shape != whole;
        self.formula.is_some() && self.declared.iter().filter_map(|it| it.shape.as_ref()).any(is_unclear)
    }

    /// Whether the sets are groups of channels.
    pub fn is_grouped(&self) -> bool {
        self.domain.groups.is_some()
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

    /// The bytes of a set in the lead input.
    pub(crate) fn set_bytes(&self) -> Extent {
        volume(&self.geometry.reduced).times(Extent::fixed(self.spec.element_bytes()))
    }

    /// What is left to do in a call whose sets have no elements, if there can be such a call and anything is left.
    pub fn without_elements(&self) -> Option<Self> {
        let spec = (volume(&self.geometry.reduced).at(0) == 0).then(|| self.spec.without_elements())??;
        let geometry = Geometry { reduced: Vec::new(), ..self.geometry.clone() };
        let mut rest = Self { spec: Arc::new(spec), geometry, ..self.clone() };
        rest.note_spans_at_one();
        Some(rest)
    }

    fn note_spans_at_one(&mut self) {
        let at_one = |operand| (operand, self.span(operand, Sizes { count: 1, len: 1 }));
        self.spans_at_one = self.spec.tensors().map(at_one).collect();
    }

    /// Whether any call has something to launch.
    pub(crate) fn has_work(&self) -> bool {
        let one = Sizes { count: 1, len: 1 };
        // With a batch of 0, the other sizes may be such that every call with elements is refused.
        let has_elements = self.set_len(one) > 0 && self.spans(one).is_ok();
        self.sets(one) > 0 && (has_elements || matches!(self.spec.step, Step::Merge(_)))
    }
}

fn name(formula: Option<&Formula>, operand: Operand) -> &str {
    formula.and_then(|formula| formula.name(operand)).or(operand.role().map(|role| role.name())).unwrap_or_default()
}
