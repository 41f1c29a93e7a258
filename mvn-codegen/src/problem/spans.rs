//! How much memory each tensor of a call takes, and whether tensors lie apart or alike.

use std::cmp::Reverse;

use super::Problem;
use crate::geometry::volume;
use crate::graph::{Scope, Usage};
use crate::{Flaw, Geometry, MAX_SPAN, Operand, PerOperand, Sizes, SpecError, Step};

impl Problem {
    /// The size and the stride of each dimension along which a tensor has values of its own.
    fn own_dims(&self, operand: Operand, sizes: Sizes) -> impl Iterator<Item = (u64, u64)> {
        let Geometry { outer, kept, reduced, .. } = &self.geometry;
        let own = match self.spec.tensor(operand).scope {
            Scope::Call | Scope::Set => 0,
            Scope::Block(Reverse(len)) => {
                let is_in_a_block = |first: &usize| (1..=len).contains(&volume(&reduced[*first..]).at(sizes.len));
                (0..reduced.len()).find(is_in_a_block).unwrap_or(reduced.len())
            }
            Scope::Element => reduced.len(),
        };
        let inner = kept.iter().chain(&reduced[..own]);
        let inner = inner.map(move |dim| (dim.size.at(sizes.len), dim.strides[operand].at(sizes.len)));
        inner.chain([(sizes.count, outer[operand].at(sizes.len))])
    }

    /// The elements that the buffer of one of the call's tensors must hold, saturating.
    pub fn span(&self, operand: impl Into<Operand>, sizes: Sizes) -> u64 {
        let (operand, spec) = (operand.into(), &self.spec);
        let tensor = spec.tensor(operand);
        let mut span = u64::from(tensor.fields);
        // A sum over no elements is still written.
        for (size, stride) in
            self.own_dims(operand, sizes).filter(|&(_, stride)| stride > 0 || tensor.usage != Usage::Summed)
        {
            let Some(last) = size.checked_sub(1) else { return 0 };
            span = span.saturating_add(last.saturating_mul(stride));
        }
        match spec.step {
            Step::Merge(shards) if !tensor.is_output() => span.saturating_mul(shards as u64),
            _ => span,
        }
    }

    /// The [`span`](Self::span) of each tensor of the call, if none is too large.
    #[inline]
    pub fn spans(&self, sizes: Sizes) -> Result<PerOperand<u64>, SpecError> {
        let (mut spans, merges) = (PerOperand::default(), matches!(self.spec.step, Step::Merge(_)));
        for &(operand, at_one) in &self.spans_at_one {
            spans[operand] = match sizes {
                Sizes { count: count @ 1.., len: 1 } if at_one > 0 && !merges => {
                    at_one.saturating_add((count - 1).saturating_mul(self.geometry.outer[operand].factor))
                }
                _ => self.span(operand, sizes),
            };
            if spans[operand] > MAX_SPAN {
                return Err(self.blame(operand, Flaw::TooLarge));
            }
        }
        // A broadcast input spans less than it holds.
        if self.sets(sizes).saturating_mul(self.set_len(sizes)) > MAX_SPAN {
            return Err(self.blame(self.spec.lead(), Flaw::TooLarge));
        }
        Ok(spans)
    }

    /// Refuses a batch so much larger than the layout's that results would share an address.
    #[inline]
    pub fn check_batch(&self, sizes: Sizes) -> Result<(), SpecError> {
        if sizes.count <= self.checked_count { Ok(()) } else { self.check_outputs_apart(sizes) }
    }

    pub(super) fn check_outputs_apart(&self, sizes: Sizes) -> Result<(), SpecError> {
        let is_written =
            |&output: &Operand| self.spec.tensor(output).usage == Usage::Stored && self.span(output, sizes) > 0;
        for output in self.spec.outputs().filter(is_written) {
            let own_dims = || self.own_dims(output, sizes).filter(|&(size, _)| size > 1).enumerate();
            for (position, (_, stride)) in own_dims() {
                let finer = own_dims().filter(|&(other, (_, its_stride))| (its_stride, other) < (stride, position));
                if finer.map(|(_, (size, its_stride))| (size - 1) * its_stride).sum::<u64>() >= stride {
                    return Err(self.blame(output, Flaw::SelfOverlap));
                }
            }
        }
        Ok(())
    }

    /// Whether `output` can take the place of `input`, element for element.
    pub fn can_replace(&self, output: Operand, input: Operand, sizes: Sizes) -> bool {
        let alike = || self.own_dims(output, sizes).zip(self.own_dims(input, sizes)).all(|(a, b)| a == b || a.0 <= 1);
        self.spec.may_replace(output, input) && alike()
    }

    /// Whether two tensors, at these addresses, are different columns of one packed buffer.
    pub fn lie_side_by_side(&self, tensors: [(Operand, u64); 2], sizes: Sizes) -> bool {
        let is_dense = |operand| self.spec.role(operand).is_some() || self.spec.tensor(operand).usage == Usage::Summed;
        if tensors.iter().any(|&(operand, _)| is_dense(operand)) {
            return false;
        }
        let bytes = |operand| self.spec.dtype(operand).bytes() as u64;
        let dims = |operand| self.own_dims(operand, sizes).map(move |it| (it.0, it.1.saturating_mul(bytes(operand))));
        // Cut memory into rows of some stride's length. Whole rows aside, each tensor must keep to its own columns.
        dims(tensors[0].0).chain(dims(tensors[1].0)).any(|(_, pitch)| {
            let [first, second] = tensors.map(|(operand, _)| {
                let in_row = dims(operand).filter(|&(_, stride)| !stride.is_multiple_of(pitch));
                let steps = in_row.map(|(size, stride)| size.saturating_sub(1).saturating_mul(stride));
                let at_each_position = bytes(operand) * u64::from(self.spec.tensor(operand).fields);
                i128::from(steps.fold(at_each_position, u64::saturating_add))
            });
            let distance = (i128::from(tensors[1].1) - i128::from(tensors[0].1)).checked_rem_euclid(pitch.into());
            distance.is_some_and(|it| first <= it && it + second <= pitch.into())
        })
    }
}
