//! Grows a random tree: along one chain of reductions, with side branches, and well conditioned for the most part.

use mvn_runtime::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I8, U8};
use mvn_runtime::Role;
use rand::Rng;
use rand::rngs::SmallRng;

use super::case::{Contents, Input, scope_of};
use super::text::input_name;
use super::tree::Operator::{Add, Divide, Elu, LeakyRelu, Max, Min, Multiply, Subtract};
use super::tree::{Comparison, Function, Id, Node, Operator, Scope, Statistic, Tree};
use crate::number::{FLOATS, largest};
use crate::{Case, Sets, Tensor};

/// These leave room for the outputs among a formula's names, and for the longest chain among its reductions.
const MOST_INPUTS: usize = 15;
const MOST_OUTPUTS: usize = 6;
const MOST_SIDE_REDUCTIONS: usize = 2;

/// The distances of rotations and the lengths of blocks that one formula may use.
pub(super) type AlongLastAxis = (&'static [usize], &'static [usize]);

pub(super) struct Grower<'a> {
    pub rng: &'a mut SmallRng,
    pub frame: &'a Case,
    pub along: AlongLastAxis,
    pub tree: Tree,
    pub inputs: Vec<Input>,
    pub side_reductions: usize,
}

pub(super) fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

impl Grower<'_> {
    pub fn grow(&mut self) {
        let (distances, blocks) = self.along;
        let depth = if !blocks.is_empty() && self.chance(0.3) { 0 } else { self.pick(&[1, 1, 1, 1, 2, 2, 3]) };
        let turns: Vec<_> =
            distances.iter().map(|&distance| (self.rng.random_range(0..=depth + 1), distance)).collect();
        let mut value = self.first_stream();
        for level in 0..=depth {
            for _ in 0..self.pick(&[0, 1, 1, 2, 3]) {
                value = self.step(value);
            }
            for &(_, distance) in turns.iter().filter(|&&(at, _)| at.min(depth) == level) {
                value = self.rope(value, distance);
            }
            if level == depth {
                break;
            }
            if self.chance(0.25) {
                value = self.side_output(value);
            }
            if level + 1 == depth && blocks.is_empty() && self.chance(0.1) {
                return self.only_statistics(value);
            }
            value = self.reduce(value);
        }
        for &len in blocks {
            value = self.quantize(value, Node::BlockMax(len, value));
        }
        if blocks.is_empty() && depth < 3 && self.chance(0.1) {
            value = self.quantize(value, Node::PerSet(Statistic::Amax, value));
        }
        value = self.perhaps_cast(value);
        self.output(value);
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(self.rng, choices)
    }

    fn binary(&mut self, operator: Operator, a: Id, b: Id) -> Id {
        self.tree.add(Node::Binary(operator, a, b))
    }

    fn with_number(&mut self, operator: Operator, value: Id, number: f32) -> Id {
        let number = self.tree.add(Node::Number(number));
        self.binary(operator, value, number)
    }

    fn outputs(&self) -> usize {
        self.tree.nodes.iter().filter(|(node, _)| matches!(node, Node::Output(..))).count()
    }

    fn output(&mut self, value: Id) -> Id {
        self.tree.add(Node::Output(self.outputs(), value))
    }

    /// Stores a value if there is room, and gives it as it is or as it was stored.
    fn side_output(&mut self, value: Id) -> Id {
        if self.outputs() + 1 >= MOST_OUTPUTS {
            return value;
        }
        let cast = self.perhaps_cast(value);
        let stored = self.output(cast);
        self.pick(&[stored, stored, value])
    }

    fn perhaps_cast(&mut self, value: Id) -> Id {
        let dtype = self.pick(&[F32, F32, F32, F16, BF16]);
        if self.chance(0.45) { self.tree.add(Node::Cast(dtype, value)) } else { value }
    }

    /// An input of this shape, or a scalar.
    fn input(&mut self, shape: Option<Vec<usize>>, contents: Contents) -> Id {
        let (frame, usual) = (self.frame, self.frame.dtype(Role::X));
        let dtype = match contents {
            Contents::Mask(_) => U8,
            _ if self.inputs.is_empty() || self.chance(0.7) => usual,
            _ => self.pick(&FLOATS),
        };
        let scope = shape.as_ref().map_or(Scope::Set, |shape| scope_of(frame, shape));
        let (number, tensor) = (self.inputs.len(), shape.map(|shape| Tensor::dense(dtype, &shape)));
        self.inputs.push(Input::new(input_name(number), tensor, contents));
        self.tree.add_with_scope(Node::Input(number), scope)
    }

    /// The formula's shape, with 1 on each axis that is not among the bits of `axes`.
    fn along_axes(&self, axes: usize) -> Vec<usize> {
        self.frame
            .shape()
            .iter()
            .enumerate()
            .map(|(axis, &size)| if axes >> axis & 1 == 1 { size } else { 1 })
            .collect()
    }

    /// Something with the formula's whole shape. Now and then no single input has that.
    fn first_stream(&mut self) -> Id {
        if self.chance(0.04) {
            let axes = self.rng.random_range(0..256usize);
            let [a, b] = [axes, !axes].map(|axes| self.input(Some(self.along_axes(axes)), Contents::Normal(1.0, 1.0)));
            return self.binary(Add, a, b);
        }
        let far = Contents::Normal(if self.frame.dtype(Role::X) == F32 { 1e5 } else { 300.0 }, 3.0);
        let contents = self.pick(&[Contents::Sets, Contents::Sets, Contents::Sets, Contents::Normal(0.0, 1.0), far]);
        self.input(Some(self.frame.shape().to_vec()), contents)
    }

    fn some_shape(&mut self) -> Vec<usize> {
        let (frame, channels) = (self.frame, 1 << self.frame.channel_axis());
        let kept = (0..frame.shape().len()).filter(|&axis| !frame.reduces(axis)).map(|axis| 1 << axis).sum();
        let any = self.rng.random_range(0..256);
        let axes = self.pick(&[!0, !0, channels, channels, channels | 1, kept, any]);
        let shape = self.along_axes(axes);
        if axes == channels {
            return vec![shape[frame.channel_axis()]];
        }
        // With groups, a 1-D input runs along the channels.
        let least_rank = if matches!(frame.sets, Sets::Groups { .. }) { 2 } else { 0 };
        let spare = shape.iter().take_while(|&&size| size == 1).count().min(shape.len() - least_rank);
        shape[self.rng.random_range(0..=spare)..].to_vec()
    }

    /// A second operand: a new input, a number, an earlier value or a statistic of one.
    fn operand(&mut self, contents: Contents) -> Id {
        let earlier = self.rng.random_range(0..self.tree.nodes.len());
        match self.rng.random_range(0..12) {
            0..6 if self.inputs.len() < MOST_INPUTS => {
                let shape = self.some_shape();
                self.input(Some(shape), contents)
            }
            6 if self.inputs.len() < MOST_INPUTS => self.input(None, contents),
            7 | 8 => {
                let number = self.pick(&[1.0, 2.0, 0.5, -0.75, 3.0, 0.1, -1.0, 0.0]);
                self.tree.add(Node::Number(number))
            }
            9 if self.side_reductions < MOST_SIDE_REDUCTIONS => {
                self.side_reductions += 1;
                let statistic = self.statistic(earlier);
                self.side_output(statistic)
            }
            _ => earlier,
        }
    }

    fn statistic(&mut self, value: Id) -> Id {
        let statistic = self.pick(&[Statistic::Mean, Statistic::Var, Statistic::MeanSquare, Statistic::Amax]);
        self.tree.add(Node::PerSet(statistic, value))
    }

    /// Mostly well above 0. The rest of the time it is left alone, and may bring NaN.
    fn positive(&mut self, value: Id) -> Id {
        let size = match self.rng.random_range(0..20) {
            0 => return value,
            1..6 => self.binary(Multiply, value, value),
            _ => self.tree.add(Node::Call(Function::Abs, value)),
        };
        self.with_number(Add, size, 0.5)
    }

    fn function(&mut self, value: Id) -> Id {
        let function = self.pick(&Function::ALL);
        let argument = match function {
            Function::Sqrt | Function::Rsqrt | Function::Ln | Function::CeilPow2 => self.positive(value),
            Function::Exp => self.with_number(Min, value, 3.0),
            _ => value,
        };
        self.tree.add(Node::Call(function, argument))
    }

    /// One more operation on `value`, element by element.
    fn step(&mut self, value: Id) -> Id {
        let (factor, term) = (Contents::Normal(1.0, 0.5), Contents::Normal(0.2, 1.0));
        match self.rng.random_range(0..24) {
            kind @ 0..11 => {
                let operator =
                    if kind < 5 { Multiply } else { self.pick(&[Add, Add, Add, Subtract, Subtract, Min, Max]) };
                let mut other = self.operand(if operator == Multiply { factor } else { term });
                if self.chance(0.25) {
                    other = self.step(other);
                }
                let [a, b] = self.pick(&[[value, other], [value, other], [other, value]]);
                self.binary(operator, a, b)
            }
            11 | 12 => {
                let other = self.operand(factor);
                let [dividend, divisor] = self.pick(&[[value, other], [value, other], [other, value]]);
                let divisor = self.positive(divisor);
                self.binary(Divide, dividend, divisor)
            }
            13 => {
                let (operator, alpha) = (self.pick(&[LeakyRelu, Elu]), self.operand(Contents::Near(0.3)));
                self.binary(operator, value, alpha)
            }
            14 => self.tree.add(Node::Negate(value)),
            15 => {
                let dtype = self.pick(&[F16, F16, BF16, BF16, F32, F32, I8, F8E4M3, F8E5M2]);
                self.tree.add(Node::Cast(dtype, value))
            }
            16 => {
                use Comparison::*;
                let comparison = self.pick(&[Less, AtMost, Greater, AtLeast, Equal, Unequal]);
                let (threshold, yes, no) = (self.operand(term), self.function(value), self.operand(term));
                self.tree.add(Node::Choice(comparison, [value, threshold, yes, no]))
            }
            17 if self.inputs.len() < MOST_INPUTS => self.masked(value),
            _ => self.function(value),
        }
    }

    fn masked(&mut self, value: Id) -> Id {
        use Comparison::*;
        let (shape, on) = (self.some_shape(), self.pick(&[1.0, 1.0, 200.0]));
        let mask = self.input(Some(shape), Contents::Mask(on));
        if on == 1.0 && self.chance(0.6) {
            return self.binary(Multiply, mask, value);
        }
        let (comparison, limit) = self.pick(&[(Unequal, 0.0), (Equal, on), (Greater, 0.0), (AtLeast, on)]);
        let (limit, other) = (self.tree.add(Node::Number(limit as f32)), self.operand(Contents::Normal(0.0, 1.0)));
        self.tree.add(Node::Choice(comparison, [mask, limit, value, other]))
    }

    fn rope(&mut self, value: Id, distance: usize) -> Id {
        let turned = self.tree.add(Node::Rotate(distance, value));
        if self.chance(0.2) {
            return turned;
        }
        let [a, b] = [value, turned].map(|part| {
            let angle = self.operand(Contents::Normal(0.5, 0.5));
            self.binary(Multiply, part, angle)
        });
        self.binary(Add, a, b)
    }

    /// A norm, two side by side, or one that is spelled with statistics.
    fn reduce(&mut self, value: Id) -> Id {
        match self.rng.random_range(0..12) {
            0 => {
                let [mean, variance] = [Statistic::Mean, Statistic::Var].map(|statistic| {
                    let found = self.tree.add(Node::PerSet(statistic, value));
                    if self.chance(0.5) { self.side_output(found) } else { found }
                });
                let (deviation, square) = (self.binary(Subtract, value, mean), self.with_number(Add, variance, 1e-3));
                let rstd = self.tree.add(Node::Call(Function::Rsqrt, square));
                self.binary(Multiply, deviation, rstd)
            }
            1 => {
                let statistic = self.statistic(value);
                let divisor = self.positive(statistic);
                self.binary(Divide, value, divisor)
            }
            2 | 3 => {
                let other = self.operand(Contents::Sets);
                let ([a, b], operator) =
                    ([value, other].map(|it| self.norm(it)), self.pick(&[Add, Subtract, Multiply]));
                self.binary(operator, a, b)
            }
            _ => self.norm(value),
        }
    }

    fn norm(&mut self, value: Id) -> Id {
        let epsilon = match self.rng.random_range(0..10) {
            0 => Some(self.tree.add(Node::Number(1e-2))),
            1 if self.inputs.len() < MOST_INPUTS => {
                let shape = Some(self.some_shape()).filter(|_| self.chance(0.4));
                Some(self.input(shape, Contents::Near(0.1)))
            }
            _ => None,
        };
        let centered = self.chance(0.55);
        self.tree.add(Node::Norm { centered, value, epsilon })
    }

    fn only_statistics(&mut self, value: Id) {
        let (first, second) = (self.statistic(value), self.statistic(value));
        self.side_output(first);
        let cast = self.perhaps_cast(second);
        self.output(cast);
    }

    /// Scales a value by its `largest` magnitude and rounds it. What follows may read it back.
    fn quantize(&mut self, value: Id, amax: Node) -> Id {
        let dtype: DType = self.pick(&[I8, I8, F8E4M3, F8E4M3, F8E5M2, F16]);
        let amax = self.tree.add(amax);
        let amax = self.with_number(Max, amax, 1e-4);
        let mut scale = self.with_number(Divide, amax, largest(dtype).min(1024.0) as f32);
        if self.chance(0.3) {
            scale = self.tree.add(Node::Call(Function::CeilPow2, scale));
        }
        if self.outputs() + 1 < MOST_OUTPUTS && self.chance(0.8) {
            scale = self.output(scale);
        }
        let scaled = self.binary(Divide, value, scale);
        let rounded = self.tree.add(Node::Cast(dtype, scaled));
        if self.chance(0.6) { rounded } else { self.binary(Multiply, rounded, scale) }
    }
}
