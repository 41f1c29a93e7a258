//! Random backward cases: a formula that has a gradient, which ones are given and asked for, and where they lie.

use std::fmt::Write;
use std::ops::Range;

use mvn_runtime::DType::{self, F32, I8};
use mvn_runtime::{Role, Step};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::case::{Contents, FormulaCase, strides};
use super::draw::drawn;
use super::grow::pick;
use super::tree::{Function, Id, Node, Scope, Statistic};
use crate::number::FLOATS;
use crate::{Case, Tensor, random, specimen};

/// Of a formula that has gradients.
const MOST_NAMES: usize = 19;

/// A case for each seed, over any shape, sets, open sizes and bend, with about `most` elements at most.
pub fn backward_cases(seeds: Range<u64>, most: usize) -> Vec<FormulaCase> {
    let frames = random::backward_call(most);
    seeds.map(|seed| FormulaCase::backward_over(&drawn(&frames, seed), seed, true)).collect()
}

/// `count` small cases, half over the backward step's specimens and half not. Each `series` has other seeds.
pub fn small_backward_cases(series: u64, count: u32) -> Vec<FormulaCase> {
    let (first, half, specimens) = (series * 1_000_000, u64::from(count / 2), FLOATS.map(specimen::backward));
    let on_specimen = |seed: u64| {
        let count = specimens[0].len();
        FormulaCase::backward_over(&specimens[seed as usize / count % 3][seed as usize % count], seed, seed % 5 < 2)
    };
    (first..first + half)
        .map(on_specimen)
        .chain(backward_cases(first + half..first + 2 * half, random::SMALL))
        .collect()
}

impl FormulaCase {
    /// The backward step of a random formula [over](Self::over) a norm.
    pub fn backward_over(norm: &Case, seed: u64, is_scattered: bool) -> Self {
        let attempt = |attempt: u64| {
            let case = Self::over(norm, seed + attempt * 1_000_000_000);
            let rng = &mut SmallRng::seed_from_u64(case.seed.rotate_left(32));
            let case = if is_scattered { case.scattered() } else { case }.with_random_gradients(rng)?;
            Some(if is_scattered { case.with_scattered_gradients(rng) } else { case })
        };
        (0..).find_map(attempt).expect("the attempts never end").described()
    }

    /// For each node, whether the gradient of an output reaches it.
    pub(super) fn flows(&self) -> Vec<bool> {
        self.reached(|_, node| matches!(node, Node::Output(it, _) if self.outputs[it].gradient.is_some()))
    }

    /// For each node, whether a gradient would reach it through something that has none.
    fn barred(&self) -> Vec<bool> {
        let has_none = |node| match node {
            Node::BlockMax(..) | Node::PerSet(Statistic::Amax, _) => true,
            Node::Call(Function::CeilPow2, _) | Node::Cast(I8, _) => true,
            Node::Output(output, _) => !FLOATS.contains(&self.outputs[output].tensor.dtype),
            _ => false,
        };
        let flows = self.flows();
        self.reached(|id, node| flows[id] && has_none(node))
    }

    fn reached(&self, is_source: impl Fn(Id, Node) -> bool) -> Vec<bool> {
        let mut reached = vec![false; self.tree.nodes.len()];
        for (id, &(node, _)) in self.tree.nodes.iter().enumerate().rev() {
            if reached[id] || is_source(id, node) {
                let receivers =
                    if let Node::Choice(_, [.., yes, no]) = node { vec![yes, no] } else { node.arguments() };
                receivers.into_iter().chain([id]).for_each(|it| reached[it] = true);
            }
        }
        reached
    }

    /// `None` if there is no gradient to ask for, and mostly if the first input or the last output has none.
    fn with_random_gradients(mut self, rng: &mut SmallRng) -> Option<Self> {
        let (usual, all_f32) = (self.frame.dtype(Role::X), rng.random_bool(0.3));
        let like = |tensor: &Tensor, rng: &mut SmallRng, is_f32: bool| {
            let any = pick(rng, &FLOATS);
            let dtype: DType = if is_f32 { F32 } else { pick(rng, &[tensor.dtype, tensor.dtype, usual, any]) };
            FLOATS.contains(&tensor.dtype).then(|| Tensor::dense(dtype, &tensor.shape))
        };
        let [given, asked] = [(); 2].map(|()| pick(rng, &[1.0, 1.0, 0.7, 0.4]));
        for output in &mut self.outputs {
            let is_per_block = matches!(output.scope, Scope::Run(2..));
            output.replaces = None;
            output.gradient = like(&output.tensor, rng, false).filter(|_| !is_per_block && rng.random_bool(given));
        }
        let (barred, mut is_whole) = (self.barred(), false);
        for (id, &(node, _)) in self.tree.nodes.iter().enumerate() {
            let Node::Input(number) = node else { continue };
            let input = &mut self.inputs[number];
            let gradient = input.tensor.as_ref().and_then(|tensor| like(tensor, rng, all_f32));
            input.gradient = gradient.filter(|_| !barred[id] && rng.random_bool(asked));
            // Anywhere but in a stream, a NaN would leave little to judge.
            input.spoiled = input.spoiled.filter(|_| number == 0);
            // So would a mean that is far from 0, since the step may have it as an f32.
            if matches!(input.contents, Contents::Normal(100.0.., _)) && rng.random_bool(0.8) {
                input.contents = Contents::Normal(24.0, 3.0);
            }
            is_whole |= number == 0 && !barred[id] && self.outputs.last()?.gradient.is_some();
        }
        (self.frame.step, self.saves, self.passes_all) = (Step::Backward, rng.random_bool(0.6), rng.random_bool(0.3));
        let is_valid = self.inputs.len() + self.outputs.len() <= MOST_NAMES
            && self.inputs.iter().any(|input| input.gradient.is_some())
            && self.outputs.iter().any(|output| output.gradient.is_some());
        (is_valid && (is_whole || rng.random_bool(0.2))).then_some(self)
    }

    /// Most gradients lie as their tensors do. Some lie otherwise, and some of the outputs' are broadcast.
    fn with_scattered_gradients(mut self, rng: &mut SmallRng) -> Self {
        let frame = &self.frame;
        let inputs = self.inputs.iter_mut().filter_map(|it| Some((it.gradient.as_mut()?, it.tensor.as_ref()?, false)));
        let outputs = self.outputs.iter_mut().filter_map(|it| Some((it.gradient.as_mut()?, &it.tensor, true)));
        for (gradient, tensor, is_given) in inputs.chain(outputs) {
            gradient.strides = tensor.strides.clone().filter(|_| rng.random_bool(0.7));
            gradient.scatter(frame, rng);
            if is_given && frame.open_sizes().1.is_none() && rng.random_bool(0.2) {
                let kept = strides(gradient).into_iter().map(|stride| pick(rng, &[0, stride]));
                gradient.strides = Some(kept.collect());
            } else if !is_given && gradient.shape != frame.shape() {
                gradient.strides = None;
            }
        }
        self
    }

    /// Adds all that a failure may depend on to the name.
    pub(super) fn described(mut self) -> Self {
        let (tensors, frame) = (self.stated_tensors(), &mut self.frame);
        let flags = [(self.saves, ", saved"), (frame.batch_invariant, ", batch-invariant")];
        write!(frame.name, ", {:?}, {:?}, open {:?}", frame.sets, frame.bend, frame.open_sizes()).unwrap();
        frame.name.extend(flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1));
        frame.name.extend(frame.block.map(|block| format!(", block {block}")));
        for (name, Tensor { dtype, shape, strides, shift }) in tensors {
            write!(frame.name, ", {name} {dtype}{shape:?}").unwrap();
            frame.name.extend(strides.map(|strides| format!(" by {strides:?}")));
            frame.name.extend((shift > 0).then(|| format!(" + {shift}")));
        }
        self
    }
}
