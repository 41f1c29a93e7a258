//! A formula's tokens as the text that the generator parses, and the way back from that text to the tokens.

use std::fmt::Display;
use std::ops::Range;

use mvn_codegen::{Formula, SpecError};
use proc_macro2::{Delimiter, Group, Ident, Spacing, Span, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::{Error, Result};

/// The words that the text takes for its own, whether or not the token was raw.
const RESERVED: [&str; 4] = ["let", "if", "else", "as"];

pub struct Written {
    pub formula: Formula,
    source: Source,
}

struct Source {
    text: String,
    /// Each token with its place in the text. A group has one for each bracket.
    places: Vec<(Range<usize>, Span)>,
    names: Vec<Ident>,
    closing_brace: Span,
}

impl Written {
    pub fn parse(tokens: TokenStream, closing_brace: Span) -> Result<Self> {
        let mut source = Source { text: String::new(), places: Vec::new(), names: Vec::new(), closing_brace };
        source.write(tokens)?;
        let formula = source.text.parse().map_err(|error| match error {
            SpecError::Formula(error) => source.error(error.range(), error.message()),
            other => Error::new(closing_brace, other),
        })?;
        Ok(Self { formula, source })
    }

    /// The inputs and the outputs.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.formula.inputs().chain(self.formula.outputs())
    }

    pub fn has_input(&self, name: &str) -> bool {
        self.formula.inputs().any(|input| input == name)
    }

    pub fn has_output(&self, name: &str) -> bool {
        self.formula.outputs().any(|output| output == name)
    }

    /// An input or an output as it is first written.
    pub fn token(&self, name: &str) -> Option<Ident> {
        let mut token = self.source.names.iter().find(|token| token.unraw() == name)?.clone();
        // A function may have had the name before.
        token.set_span(self.source.spans(self.formula.range_of(name)?)[0]);
        Some(token)
    }

    /// An error on the tokens that a range of the text came from.
    pub fn error(&self, range: Range<usize>, message: impl Display) -> Error {
        self.source.error(range, message)
    }
}

impl Source {
    fn write(&mut self, tokens: TokenStream) -> Result<()> {
        let mut is_joined = false;
        for token in tokens {
            match &token {
                TokenTree::Group(group) => self.write_group(group)?,
                TokenTree::Ident(name) => self.write_name(name)?,
                TokenTree::Punct(mark) => {
                    // Joined to any other mark, a `/` could start a comment.
                    let is_close = matches!(mark.as_char(), ',' | ';') || (is_joined && !self.text.ends_with('/'));
                    self.push(&mark.to_string(), mark.span(), is_close);
                }
                TokenTree::Literal(literal) => self.push(&literal.to_string(), literal.span(), false),
            }
            is_joined = matches!(token, TokenTree::Punct(mark) if mark.spacing() == Spacing::Joint);
        }
        Ok(())
    }

    fn write_group(&mut self, group: &Group) -> Result<()> {
        let starts_statement = self.text.is_empty() || self.text.ends_with(';');
        let (open, close) = match group.delimiter() {
            // A part that another macro passes binds as one, but only an expression can show that with brackets.
            Delimiter::None if starts_statement || group.stream().into_iter().count() <= 1 => {
                return self.write(group.stream());
            }
            Delimiter::None | Delimiter::Parenthesis => ("(", ")"),
            Delimiter::Brace => ("{", "}"),
            Delimiter::Bracket => ("[", "]"),
        };
        let follows_name = self.text.ends_with(char::is_alphanumeric) && !self.text.ends_with(" if");
        self.push(open, group.span_open(), open == "(" && follows_name);
        self.write(group.stream())?;
        self.push(close, group.span_close(), close == ")");
        Ok(())
    }

    /// Any name may become a field, so it must be one that Rust allows.
    fn write_name(&mut self, token: &Ident) -> Result<()> {
        let name = token.unraw().to_string();
        let fix = match (RESERVED.contains(&name.as_str()), *token != name) {
            (true, true) => Some("is a keyword of formulas too; choose another name".to_owned()),
            (true, false) => None,
            _ if syn::parse2::<Ident>(TokenTree::from(token.clone()).into()).is_ok() => None,
            _ if matches!(name.as_str(), "_" | "self" | "Self" | "super" | "crate") => {
                Some("cannot be the name of a value; choose another".to_owned())
            }
            _ => Some(format!("is a keyword of Rust that formulas lack; as a name, write `r#{name}`")),
        };
        if let Some(fix) = fix {
            return Err(Error::new(token.span(), format!("`{name}` {fix}")));
        }
        self.push(&name, token.span(), false);
        self.names.push(token.clone());
        Ok(())
    }

    /// With a space before it, unless it `is_close` to what is there.
    fn push(&mut self, token: &str, span: Span, is_close: bool) {
        if !(is_close || self.text.is_empty() || self.text.ends_with('(')) {
            self.text.push(' ');
        }
        self.places.push((self.text.len()..self.text.len() + token.len(), span));
        self.text.push_str(token);
    }

    /// Those of the first and the last token in `range`.
    fn spans(&self, range: Range<usize>) -> [Span; 2] {
        let mut within = self.places.iter().filter(|(place, _)| place.start < range.end && range.start < place.end);
        let first = within.next().map_or(self.closing_brace, |&(_, span)| span);
        [first, within.next_back().map_or(first, |&(_, span)| span)]
    }

    fn error(&self, range: Range<usize>, message: impl Display) -> Error {
        // A macro cannot join two spans, but an error reaches from its first token to its last.
        let ends = self.spans(range).map(|span| TokenTree::from(Ident::new("_", span)));
        Error::new_spanned(TokenStream::from_iter(ends), message)
    }
}
