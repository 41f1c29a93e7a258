//! A mistake in a formula, with its place in the text.

use std::ops::Range;

/// The most characters of the text that a message quotes.
const QUOTED: usize = 40;

/// What is wrong with a formula, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column} of the formula, {quote}: {message}")]
pub struct FormulaError {
    message: String,
    quote: String,
    range: Range<usize>,
    line: usize,
    column: usize,
}

/// A mistake that has yet to meet its text.
pub(crate) struct Mistake {
    pub range: Range<usize>,
    pub message: String,
}

impl Mistake {
    pub fn new(range: Range<usize>, message: impl Into<String>) -> Self {
        Self { range, message: message.into() }
    }

    pub fn within(self, text: &str) -> FormulaError {
        let Self { range, message } = self;
        let (before, part) = (&text[..range.start], &text[range.clone()]);
        let shown = |c: char| if c.is_whitespace() || c.is_control() { ' ' } else { c };
        let quoted: String = part.chars().take(QUOTED).map(shown).collect();
        let quote = match part.chars().nth(QUOTED) {
            _ if part.is_empty() => "at its end".to_owned(),
            Some(_) => format!("at `{quoted}…`"),
            None => format!("at `{quoted}`"),
        };
        let (line, column) = (before.matches('\n').count(), before.chars().rev().take_while(|&c| c != '\n').count());
        FormulaError { message, quote, range, line: line + 1, column: column + 1 }
    }
}

impl FormulaError {
    /// The cause and the fix, without the place.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The bytes of the text that are at fault.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}
