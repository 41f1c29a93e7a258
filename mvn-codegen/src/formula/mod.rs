//! The language: what a user computes, before any shape is known.
//!
//! A text is parsed into [`Term`]s, and options spell the same terms. `graph` lowers them for the devices.

mod call;
mod function;
mod mistake;
mod options;
mod parse;
mod term;
mod token;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

pub use function::{Comparison, Function};
pub use mistake::FormulaError;
use mistake::Mistake;
pub(crate) use options::spell;
pub use term::{Aggregate, Normalization, Term, TermId};

use crate::{Operand, Operands, PerOperand, SpecError};

/// A normalization with what surrounds it, parsed from a text such as `y = rms(x) * weight * silu(gate)`.
///
/// `docs/formulas.md` in the repository describes the language. Cloning is cheap.
#[derive(Clone)]
pub struct Formula(Arc<Parsed>);

struct Parsed {
    text: String,
    /// By the number of their operand, which is the order in which the text first has them.
    names: Vec<Name>,
    terms: Vec<Term>,
    /// Where each term stands in the text.
    ranges: Vec<Range<usize>>,
}

/// The name of [`Operand::SAVED`].
const SAVED: &str = "saved";

/// The most names of a formula that has a gradient. Each has a second operand for that.
pub(crate) const MAX_DIFFERENTIATED: usize = Operand::SAVED.number() / 2;

struct Name {
    text: String,
    /// The name of its gradient.
    gradient: String,
    is_output: bool,
    range: Range<usize>,
}

impl Formula {
    /// The names of the inputs, in the order in which the text first uses them.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.0.names.iter().filter(|name| !name.is_output).map(|name| name.text.as_str())
    }

    /// The names of the outputs, in the order of their statements.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.0.names.iter().filter(|name| name.is_output).map(|name| name.text.as_str())
    }

    #[doc(hidden)]
    #[inline]
    pub fn operand(&self, name: &str) -> Option<Operand> {
        self.0.names.iter().position(|known| known.text == name).map(Operand::at).or_else(|| self.derived_operand(name))
    }

    fn derived_operand(&self, name: &str) -> Option<Operand> {
        let primal = self.0.names.iter().position(|known| known.gradient == name).map(Operand::at);
        primal
            .filter(|_| self.has_room_for_gradients())
            .map(|it| self.gradient(it))
            .or((name == SAVED).then_some(Operand::SAVED))
    }

    pub(crate) fn has_room_for_gradients(&self) -> bool {
        self.0.names.len() <= MAX_DIFFERENTIATED
    }

    /// The operand of an input's or an output's gradient.
    #[doc(hidden)]
    pub fn gradient(&self, operand: Operand) -> Operand {
        Operand::at(self.0.names.len() + operand.number())
    }

    #[doc(hidden)]
    pub fn name(&self, operand: Operand) -> Option<&str> {
        let names = &self.0.names;
        match operand.number().checked_sub(names.len()) {
            _ if operand >= Operand::SAVED => (operand == Operand::SAVED).then_some(SAVED),
            None => Some(&names[operand.number()].text),
            Some(primal) => names.get(primal).map(|name| name.gradient.as_str()),
        }
    }

    /// Where the text first has this input or output.
    #[doc(hidden)]
    pub fn range_of(&self, name: &str) -> Option<Range<usize>> {
        self.0.names.iter().find(|known| known.text == name).map(|known| known.range.clone())
    }

    #[doc(hidden)]
    pub fn terms(&self) -> &[Term] {
        &self.0.terms
    }

    /// For each output, the inputs from which it is computed.
    #[doc(hidden)]
    pub fn sources(&self) -> PerOperand<Operands> {
        let (mut of_terms, mut of_outputs) = (Vec::<Operands>::new(), PerOperand::default());
        for term in &self.0.terms {
            let own = if let &Term::Input(input) = term { input.into() } else { Operands::default() };
            let all = term.arguments().iter().fold(own, |all, &argument| all | of_terms[argument]);
            if let &Term::Output(output, _) = term {
                of_outputs[output] = all;
            }
            of_terms.push(all);
        }
        of_outputs
    }

    /// Each operand with its name, and whether it is an output.
    pub(crate) fn operands(&self) -> impl Iterator<Item = (Operand, &str, bool)> {
        self.0.names.iter().enumerate().map(|(number, name)| (Operand::at(number), name.text.as_str(), name.is_output))
    }

    /// A mistake in one term, which only the shapes have brought out.
    pub(crate) fn blame(&self, term: TermId, message: String) -> SpecError {
        SpecError::Formula(Mistake::new(self.0.ranges[term].clone(), message).within(&self.0.text))
    }
}

impl FromStr for Formula {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let parsed = parse::parse(text).map_err(|mistake| SpecError::Formula(mistake.within(text)))?;
        Ok(Self(Arc::new(parsed)))
    }
}

/// The text as it was given.
impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Formula").field(&self.0.text).finish()
    }
}

/// Formulas are equal if their texts are.
impl PartialEq for Formula {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.text == other.0.text
    }
}

impl Eq for Formula {}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.text.hash(state);
    }
}
