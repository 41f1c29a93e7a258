//! The largest errors that a check has seen.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail};
use mvn_codegen::Operand;
use rayon::prelude::*;

use super::distance::Distance;
use super::errors::Errors;
use super::evaluator::{Evaluator, Scratch};
use crate::options::Options;

#[derive(Default)]
pub struct Findings {
    outputs: BTreeMap<Operand, Errors>,
    gradients: BTreeMap<Operand, Distance>,
    /// Sets on which the bound makes no promise.
    pub out_of_range: usize,
    /// The same for the gradients' bound.
    pub uncovered: usize,
}

impl Findings {
    /// What `add` finds for all `items`, with scratch to compute in.
    pub fn gather(
        items: impl ParallelIterator<Item = usize>,
        evaluator: &Evaluator,
        add: impl Fn(&mut Self, &mut Scratch, usize) + Send + Sync,
    ) -> Self {
        let parts = items.fold(
            || (Self::default(), evaluator.scratch()),
            |(mut findings, mut scratch), item| {
                add(&mut findings, &mut scratch, item);
                (findings, scratch)
            },
        );
        parts.map(|(findings, _)| findings).reduce(Self::default, Self::merge)
    }

    pub fn of_gradient(&mut self, output: Operand, tolerance: f64) -> &mut Distance {
        self.gradients.entry(output).or_insert_with(|| Distance::new(tolerance))
    }

    pub fn of(&mut self, output: Operand) -> &mut Errors {
        self.outputs.entry(output).or_default()
    }

    pub fn merge(mut self, other: Self) -> Self {
        for (output, errors) in other.outputs {
            self.of(output).merge(errors);
        }
        for (output, distance) in other.gradients {
            self.gradients.entry(output).and_modify(|own| *own = own.merge(distance)).or_insert(distance);
        }
        Self {
            out_of_range: self.out_of_range + other.out_of_range,
            uncovered: self.uncovered + other.uncovered,
            ..self
        }
    }
}

/// The findings, and the options that name their outputs.
pub struct Report<'a> {
    pub(super) options: &'a Options,
    pub(super) findings: Findings,
}

impl Report<'_> {
    pub fn passes(&self) -> bool {
        self.verdict().is_ok()
    }

    pub fn verdict(&self) -> Result<()> {
        let Findings { outputs, gradients, .. } = &self.findings;
        if let Some((&output, errors)) = outputs.iter().find(|(_, errors)| !errors.pass()) {
            bail!("{}: that exceeds the bound", errors.worst.describe(self.options.name(output)));
        }
        if let Some((&output, distance)) = gradients.iter().find(|(_, distance)| distance.share() > 1.0) {
            bail!("{}: the L2 error exceeds the bound", distance.worst.describe(self.options.name(output)));
        }
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Findings { outputs, gradients, out_of_range, uncovered } = &self.findings;
        for (&output, Errors { largest, worst, .. }) in outputs {
            let name = self.options.name(output);
            writeln!(f, "{name}: largest error {largest:.2e}, at most {:.3} of the bound", worst.share)?;
        }
        for (&output, distance) in gradients {
            let (name, largest, share) = (self.options.name(output), distance.largest, distance.share());
            writeln!(f, "{name}: largest error {largest:.2e}, L2 error {share:.3} of the bound")?;
        }
        if outputs.is_empty() && *out_of_range == 0 {
            writeln!(f, "the tensor is empty, so there is nothing to check")?;
        }
        let open = outputs.values().map(|errors| errors.open).chain(gradients.values().map(|distance| distance.open));
        let let_off = [
            ("elements on which the bound sets no limit", open.sum()),
            ("sets outside the range in which the bound holds", *out_of_range),
            ("sets whose gradients the bound does not cover", *uncovered),
        ];
        let_off.iter().filter(|(_, count)| *count > 0).try_for_each(|(what, count)| writeln!(f, "{what}: {count}"))
    }
}
