//! Random cases: a frame, a formula over it, and where its tensors lie. Each depends on its seed alone.

use std::ops::Range;

use mvn_runtime::{ANY, Role};
use proptest::prelude::{ProptestConfig, Strategy};
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::case::{Contents, FormulaCase, Output};
use super::grow::{AlongLastAxis, Grower, pick};
use super::text::output_name;
use super::tree::{Scope, Tree};
use crate::number::FLOATS;
use crate::{Case, Sets, Tensor, random, specimen};

const ALONG_LAST_AXIS: [AlongLastAxis; 22] = [
    (&[1], &[]),
    (&[2], &[]),
    (&[3], &[]),
    (&[4], &[]),
    (&[40], &[]),
    (&[64], &[]),
    (&[1, 64], &[]),
    (&[3, 12], &[]),
    (&[2, 20], &[]),
    (&[1, 8, 32], &[]),
    (&[], &[16]),
    (&[], &[32]),
    (&[], &[64]),
    (&[], &[128]),
    (&[], &[16, 128]),
    (&[], &[64, 32]),
    (&[1], &[16]),
    (&[64], &[128]),
    (&[64], &[32]),
    (&[48], &[16]),
    (&[8, 32], &[16, 128]),
    (&[4, 16, 64], &[128]),
];

/// A case for each seed, over any shape, sets, open sizes and bend, with about `most` elements at most.
pub fn cases(seeds: Range<u64>, most: usize) -> Vec<FormulaCase> {
    let frames = random::forward_call(most);
    seeds.map(|seed| FormulaCase::over(&drawn(&frames, seed), seed).scattered()).collect()
}

pub(super) fn drawn(frames: &impl Strategy<Value = Case>, seed: u64) -> Case {
    let mut runner = TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(seed), ..random::config(1) });
    frames.new_tree(&mut runner).expect("nothing is rejected").current()
}

/// A case for each seed, over each specimen in turn.
pub fn on_specimens(seeds: Range<u64>) -> Vec<FormulaCase> {
    let specimens = FLOATS.map(specimen::all);
    let case = |seed: u64| {
        let count = specimens[0].len();
        let case = FormulaCase::over(&specimens[seed as usize / count % specimens.len()][seed as usize % count], seed);
        // Tensors that lie otherwise may call for another family.
        if seed % 5 < 2 { case.scattered() } else { case }
    };
    seeds.map(case).collect()
}

/// `count` small cases, half over the specimens and half not. Each `series` has other seeds.
pub fn small_cases(series: u64, count: u32) -> Vec<FormulaCase> {
    let (first, half) = (series * 1_000_000, u64::from(count / 2));
    [on_specimens(first..first + half), cases(first + half..first + 2 * half, random::SMALL)].concat()
}

impl FormulaCase {
    /// A random formula with the shape, sets, bend and lead input of a norm. The other tensors are dense and aligned.
    ///
    /// For rotations and blocks, the last axis may be made a little longer.
    pub fn over(norm: &Case, seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (frame, along) = frame(norm, rng);
        let mut grower =
            Grower { rng, frame: &frame, along, tree: Tree::default(), inputs: Vec::new(), side_reductions: 0 };
        grower.grow();
        let Grower { tree, mut inputs, .. } = grower;
        let lead = &norm.tensors[&Role::X];
        inputs[0].tensor.iter_mut().filter(|it| it.shape == lead.shape).for_each(|it| *it = lead.clone());

        let text = tree.text();
        Self { seed, ..Self::of_text(frame.named(format_args!("seed {seed}")), &text, tree, inputs, output_name) }
    }

    /// Gives some tensors gaps, another order or an odd address, runs some outputs in place, and may spoil an element.
    pub fn scattered(mut self) -> Self {
        let rng = &mut SmallRng::seed_from_u64(!self.seed);
        let inputs = self.inputs.iter_mut().skip(1).filter_map(|input| input.tensor.as_mut());
        let outputs = self.outputs.iter_mut().map(|output| &mut output.tensor);
        inputs.chain(outputs).for_each(|tensor| tensor.scatter(&self.frame, rng));
        for number in 0..self.outputs.len() {
            let (output, taken) = (&self.outputs[number], |it| self.outputs.iter().any(|o| o.replaces == Some(it)));
            let like = |it: &&Tensor| (it.dtype, &it.shape) == (output.tensor.dtype, &output.tensor.shape);
            let mut free = (0..self.inputs.len()).filter(|&it| output.scope == Scope::ELEMENT && !taken(it));
            let found = free.find_map(|it| Some((it, self.inputs[it].tensor.as_ref().filter(like)?.clone())));
            if let Some((input, tensor)) = found.filter(|_| rng.random_bool(0.3)) {
                self.outputs[number] = Output { tensor, replaces: Some(input), ..output.clone() };
            }
        }
        let victim = rng.random_range(0..self.inputs.len());
        if rng.random_bool(0.15) && !matches!(self.inputs[victim].contents, Contents::Mask(_)) {
            self.inputs[victim].spoiled = Some(pick(rng, &[f64::NAN, f64::NAN, f64::INFINITY, f64::NEG_INFINITY]));
        }
        self
    }
}

impl Tensor {
    /// Perhaps gives it gaps, another order or an odd address.
    pub(super) fn scatter(&mut self, frame: &Case, rng: &mut SmallRng) {
        // An open batch may grow, so it stays the outermost axis.
        let (takes_strides, may_turn) = (frame.open_sizes().1.is_none(), frame.declared.is_empty());
        match rng.random_range(0..10) {
            _ if !takes_strides || self.shape.is_empty() => {}
            0 => self.pad(pick(rng, &[1, 3, 8, 16])),
            1 => self.rearrange(if may_turn { rng.random_range(0..8) } else { 0 }, pick(rng, &[1, 1, 2])),
            _ => {}
        }
        self.shift = if rng.random_bool(0.1) { rng.random_range(1..16) } else { 0 };
    }
}

/// The bare norm that a formula takes the place of, and what that may do along the last axis.
fn frame(norm: &Case, rng: &mut SmallRng) -> (Case, AlongLastAxis) {
    let (mut shape, last) = (norm.shape().to_vec(), norm.shape().len() - 1);
    let runs_freely = match norm.sets {
        Sets::Groups { count, channel_axis } => channel_axis != last || count == 1,
        Sets::Axes(_) => norm.reduces(last),
    };
    let (distances, blocks) = pick(rng, &ALONG_LAST_AXIS);
    let period = distances.iter().map(|distance| 2 * distance).chain(blocks.iter().copied()).max().unwrap_or(1);
    let longer = shape[last].next_multiple_of(period);
    let stays_small = norm.elements() / shape[last] * longer <= (2 * norm.elements()).max(random::SMALL);
    let is_along = runs_freely && stays_small && rng.random_bool(0.45);
    if is_along {
        shape[last] = longer;
    }
    // A size of 1 would leave it unclear which inputs are broadcast.
    let stays_open = |&(axis, size): &(usize, usize)| size == ANY && shape[axis] > 1 && !(is_along && axis == last);
    let frame = Case {
        epsilon: pick(rng, &[1e-5, 1e-6, 1e-3]),
        batch_invariant: norm.batch_invariant,
        block: norm.block,
        bend: norm.bend,
        opened: norm.opened,
        declared: norm.declared.iter().copied().filter(stays_open).collect(),
        ..Case::new(&norm.name, norm.dtype(Role::X), &shape, norm.sets.clone())
    };
    (frame, if is_along { (distances, blocks) } else { (&[], &[]) })
}
