//! The formula that options spell:
//!
//! ```text
//! sum = (x + residual) as T;
//! y = (activation(norm(sum) * (scale + scale_offset) + bias) / out_scale) as U;
//! ```

use super::{Aggregate, Comparison, Function, Normalization, Term, TermId};
use crate::{DType, Flags, Layout, Operands, Role};

/// Its operands are the roles, and it reads no other `inputs`. It has every output that the options allow, and a call stores those that it has.
pub(crate) fn spell(flags: &Flags, layout: &Layout, inputs: Operands) -> Vec<Term> {
    let mut spelling = Spelling { layout, inputs, terms: Vec::new() };
    let sum = spelling.sum();
    let z = spelling.normalize(flags, sum);
    let result = spelling.finish(flags, z);
    let dtype = layout.dtype(Role::Y).unwrap_or(DType::F32);
    let scaled = dtype.saturation().map_or(result, |largest| spelling.quantize(result, largest));
    let y = spelling.push(Term::Cast(dtype, scaled));
    spelling.output(Role::Y, y);
    spelling.terms
}

struct Spelling<'a> {
    layout: &'a Layout,
    inputs: Operands,
    terms: Vec<Term>,
}

impl Spelling<'_> {
    fn sum(&mut self) -> TermId {
        let x = self.push(Term::Input(Role::X.into()));
        let sum = self.with(Function::Add, x, Role::Residual);
        let rounded = self.cast_like(&[Role::Sum, Role::Residual, Role::X], sum);
        self.output(Role::Sum, rounded)
    }

    fn normalize(&mut self, &Flags { mean, variance, epsilon_outside, .. }: &Flags, value: TermId) -> TermId {
        let epsilon = self.push(Term::Epsilon);
        let z = self.push(Term::Norm(Normalization { value, epsilon, mean, variance, epsilon_outside }));
        for (role, statistic) in [(Role::Mean, Term::MeanOf(z)), (Role::Rstd, Term::RstdOf(z))] {
            let statistic = self.push(statistic);
            self.output(role, statistic);
        }
        z
    }

    fn finish(&mut self, flags: &Flags, z: TermId) -> TermId {
        let mut value = if flags.round_before_scale { self.cast_like(&[Role::X], z) } else { z };
        if let Some(mut scale) = self.input(Role::Scale) {
            if f32::from_bits(flags.scale_offset) != 0.0 {
                let offset = self.push(Term::Number(f32::from_bits(flags.scale_offset)));
                scale = self.apply(Function::Add, &[scale, offset]);
            }
            value = self.apply(Function::Mul, &[value, scale]);
        }
        value = self.with(Function::Add, value, Role::Bias);
        if let Some(activation) = flags.activation {
            let alpha = activation.default_alpha().map(|_| self.push(Term::Alpha));
            value = self.apply(Function::Activation(activation), &[&[value], alpha.as_slice()].concat());
        }
        if flags.nan_to_zero { self.apply(Function::NanToZero, &[value]) } else { value }
    }

    /// Divides by the given scale, or by the one that takes each set's largest magnitude to `largest`.
    fn quantize(&mut self, value: TermId, largest: f32) -> TermId {
        let scale = self.input(Role::OutScale).unwrap_or_else(|| {
            let [range, largest, zero, one] =
                [Term::PerSet(Aggregate::Largest, value), Term::Number(largest), Term::Number(0.0), Term::Number(1.0)]
                    .map(|term| self.push(term));
            let scale = self.apply(Function::Div, &[range, largest]);
            let usable = self.apply(Function::Select(Comparison::Equal), &[scale, zero, one, scale]);
            self.output(Role::RowScale, usable)
        });
        self.apply(Function::Div, &[value, scale])
    }

    /// `value` as it is, if the call has no such input.
    fn with(&mut self, function: Function, value: TermId, role: Role) -> TermId {
        self.input(role).map_or(value, |other| self.apply(function, &[value, other]))
    }

    /// To the type of the first of `roles` that the layout has.
    fn cast_like(&mut self, roles: &[Role], value: TermId) -> TermId {
        let dtype = roles.iter().find_map(|&role| self.layout.dtype(role));
        dtype.map_or(value, |dtype| self.push(Term::Cast(dtype, value)))
    }

    fn input(&mut self, role: Role) -> Option<TermId> {
        self.inputs.has(role).then(|| self.push(Term::Input(role.into())))
    }

    fn output(&mut self, role: Role, value: TermId) -> TermId {
        self.push(Term::Output(role.into(), value))
    }

    fn apply(&mut self, function: Function, arguments: &[TermId]) -> TermId {
        self.push(Term::apply(function, arguments))
    }

    fn push(&mut self, term: Term) -> TermId {
        self.terms.push(term);
        self.terms.len() - 1
    }
}
