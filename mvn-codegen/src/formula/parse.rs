//! From tokens to terms, by recursive descent.
//!
//! ```text
//! statement  = ["let"] name "=" sum
//! sum        = product {("+" | "-") product}
//! product    = cast {("*" | "/") cast}
//! cast       = unary {"as" type}
//! unary      = "-" unary | number | name | name "(" sum {"," sum} ")" | "(" sum ")" | choice
//! choice     = "if" sum comparison sum "{" sum "}" "else" ("{" sum "}" | choice)
//! ```

use std::collections::HashMap;
use std::ops::Range;

use super::call::call;
use super::mistake::Mistake;
use super::token::{Token, tokens};
use super::{Comparison, Function, Name, Parsed, Term, TermId};
use crate::{DType, Operand};

const MAX_TEXT_BYTES: usize = 32 << 10;
const MAX_NAMES: usize = 24;
const MAX_OPERATIONS: usize = 400;
const MAX_NESTING: usize = 64;

/// Each comparison's symbol, and whether it swaps the sides and the branches.
const COMPARISONS: [(&str, Comparison, bool, bool); 6] = [
    ("<", Comparison::Less, false, false),
    (">", Comparison::Less, true, false),
    ("<=", Comparison::LessOrEqual, false, false),
    (">=", Comparison::LessOrEqual, true, false),
    ("==", Comparison::Equal, false, false),
    ("!=", Comparison::Equal, false, true),
];

const CASTS: [DType; 6] = [DType::F16, DType::BF16, DType::F32, DType::F8E4M3, DType::F8E5M2, DType::I8];

type Result<T> = std::result::Result<T, Mistake>;

pub(super) fn parse(text: &str) -> Result<Parsed> {
    if text.len() > MAX_TEXT_BYTES {
        let start = text.chars().next().map_or(0, char::len_utf8);
        return Err(Mistake::new(0..start, format!("a formula has at most {MAX_TEXT_BYTES} bytes; split it")));
    }
    let parsed = Parsed { text: text.to_owned(), names: Vec::new(), terms: Vec::new(), ranges: Vec::new() };
    let mut parser =
        Parser { tokens: tokens(text)?, next: 0, nesting: 0, operations: 0, meanings: HashMap::new(), parsed };
    while parser.peek() != Token::End {
        if !parser.eat(";") {
            parser.statement()?;
        }
    }

    let whole = parser.tokens[0].1.start..parser.end();
    let reduces = |term: &Term| matches!(term, Term::Norm(_) | Term::PerSet(..) | Term::BlockMax(..));
    let lack = match &parser.parsed {
        Parsed { names, .. } if !names.iter().any(|name| name.is_output) => "an output; add one, as in `y = norm(x)`",
        Parsed { terms, .. } if !terms.iter().any(reduces) => {
            "a reduction; use norm, rms, mean, var, mean_square or amax"
        }
        Parsed { names, .. } if names.iter().all(|name| name.is_output) => "an input; name one, as in `y = norm(x)`",
        _ => return Ok(parser.parsed),
    };
    Err(Mistake::new(whole.start.min(whole.end)..whole.end, format!("a formula needs {lack}")))
}

pub(super) struct Parser<'a> {
    tokens: Vec<(Token<'a>, Range<usize>)>,
    next: usize,
    nesting: usize,
    operations: usize,
    /// The term that each name stands for so far.
    meanings: HashMap<&'a str, TermId>,
    parsed: Parsed,
}

impl<'a> Parser<'a> {
    fn statement(&mut self) -> Result<()> {
        let is_output = !self.eat("let");
        let (Token::Name(name), place) = self.tokens[self.next].clone() else {
            return Err(self.unexpected("a statement such as `y = norm(x)` or `let n = norm(x)`"));
        };
        self.next += 1;
        self.expect("=", "`=`, since each statement names its value")?;
        let mut value = self.sum()?;
        if is_output {
            if let Some(&earlier) = self.meanings.get(name) {
                let message = match self.parsed.terms[earlier] {
                    Term::Input(_) => "this is an input; give the output its own name, and it can still run in place",
                    _ => "this name has a value already; give the output its own name",
                };
                return Err(Mistake::new(place, message));
            }
            let operand = self.declare(name, place.clone(), true)?;
            value = self.push(Term::Output(operand, value), place)?;
        }
        self.meanings.insert(name, value);
        match self.peek() {
            Token::End | Token::Symbol(";") => Ok(()),
            _ => Err(self.unexpected("an operator, or `;` to end the statement")),
        }
    }

    fn sum(&mut self) -> Result<TermId> {
        self.chain(&[("+", Function::Add), ("-", Function::Sub)], Self::product)
    }

    fn product(&mut self) -> Result<TermId> {
        self.chain(&[("*", Function::Mul), ("/", Function::Div)], Self::cast)
    }

    /// Operands with one of `operators` between each two, joined from the left.
    fn chain(&mut self, operators: &[(&str, Function)], operand: fn(&mut Self) -> Result<TermId>) -> Result<TermId> {
        let (start, mut left) = (self.start(), operand(self)?);
        while let Some(&(_, function)) = operators.iter().find(|(symbol, _)| self.eat(symbol)) {
            let right = operand(self)?;
            left = self.push(Term::apply(function, &[left, right]), start..self.end())?;
        }
        Ok(left)
    }

    fn cast(&mut self) -> Result<TermId> {
        let (start, mut value) = (self.start(), self.nested(Self::unary)?);
        while self.eat("as") {
            let dtype = CASTS.into_iter().find(|dtype| self.peek() == Token::Name(dtype.name()));
            let dtype = dtype.ok_or_else(|| self.unexpected("a type: f16, bf16, f32, f8e4m3, f8e5m2 or i8"))?;
            self.next += 1;
            value = self.push(Term::Cast(dtype, value), start..self.end())?;
        }
        Ok(value)
    }

    fn unary(&mut self) -> Result<TermId> {
        let (token, place) = self.tokens[self.next].clone();
        if !matches!(token, Token::Number(_) | Token::Name(_) | Token::Symbol("-" | "(" | "if")) {
            return Err(self.unexpected("a number, a name, a call, `if` or `(`"));
        }
        self.next += 1;
        match token {
            Token::Number(number) => self.push(Term::Number(number), place),
            Token::Name(name) if self.eat("(") => {
                let arguments = self.arguments()?;
                let whole = place.start..self.end();
                let term = call(self, name, place, whole.clone(), &arguments)?;
                self.push(term, whole)
            }
            Token::Name(name) => self.variable(name, place),
            Token::Symbol("-") => {
                let value = self.nested(Self::unary)?;
                let negated = match self.parsed.terms[value] {
                    Term::Number(number) => Term::Number(-number),
                    _ => Term::apply(Function::Neg, &[value]),
                };
                self.push(negated, place.start..self.end())
            }
            Token::Symbol("if") => self.choice(place.start),
            _ => {
                let value = self.sum()?;
                self.expect(")", "an operator or `)`").map(|()| value)
            }
        }
    }

    fn variable(&mut self, name: &'a str, place: Range<usize>) -> Result<TermId> {
        if let Some(&known) = self.meanings.get(name) {
            return Ok(known);
        }
        let operand = self.declare(name, place.clone(), false)?;
        let input = self.push(Term::Input(operand), place)?;
        self.meanings.insert(name, input);
        Ok(input)
    }

    /// What follows a call's `(`.
    fn arguments(&mut self) -> Result<Vec<(TermId, Range<usize>)>> {
        let mut arguments = Vec::new();
        while !self.eat(")") {
            let start = self.start();
            arguments.push((self.sum()?, start..self.end()));
            if self.peek() != Token::Symbol(")") {
                self.expect(",", "an operator, `,` or `)`")?;
            }
        }
        Ok(arguments)
    }

    /// What follows an `if`.
    fn choice(&mut self, start: usize) -> Result<TermId> {
        let is_bracketed = self.brackets_a_condition() && self.eat("(");
        let left = self.sum()?;
        let Some((_, comparison, swaps_sides, swaps_branches)) = COMPARISONS.into_iter().find(|it| self.eat(it.0))
        else {
            return Err(self.unexpected("a comparison, as in `if mask != 0`"));
        };
        let right = self.sum()?;
        if is_bracketed {
            self.expect(")", "an operator or `)`")?;
        }
        let yes = self.branch()?;
        self.expect("else", "`else`, since every element needs a value")?;
        let no = if self.peek() == Token::Symbol("if") { self.nested(Self::unary)? } else { self.branch()? };
        let ordered = |swaps, a, b| if swaps { [b, a] } else { [a, b] };
        let arguments = [ordered(swaps_sides, left, right), ordered(swaps_branches, yes, no)];
        self.push(Term::apply(Function::Select(comparison), arguments.as_flattened()), start..self.end())
    }

    /// Whether the next token is a bracket that closes just before a branch.
    fn brackets_a_condition(&self) -> bool {
        let mut depth = 0;
        let closing = self.tokens[self.next..].iter().position(|(token, _)| {
            depth += i32::from(*token == Token::Symbol("(")) - i32::from(*token == Token::Symbol(")"));
            depth <= 0
        });
        closing.and_then(|at| self.tokens.get(self.next + at + 1)).is_some_and(|it| it.0 == Token::Symbol("{"))
    }

    fn branch(&mut self) -> Result<TermId> {
        self.expect("{", "`{`")?;
        let value = self.sum()?;
        self.expect("}", "an operator or `}`").map(|()| value)
    }

    /// Every recursion passes through here.
    fn nested(&mut self, inner: fn(&mut Self) -> Result<TermId>) -> Result<TermId> {
        if self.nesting > MAX_NESTING {
            let message = format!("a formula nests at most {MAX_NESTING} deep; name a part of it with `let`");
            return Err(Mistake::new(self.tokens[self.next].1.clone(), message));
        }
        self.nesting += 1;
        let value = inner(self);
        self.nesting -= 1;
        value
    }

    fn declare(&mut self, name: &str, place: Range<usize>, is_output: bool) -> Result<Operand> {
        let names = &mut self.parsed.names;
        if names.len() == MAX_NAMES {
            return Err(Mistake::new(place, format!("a formula has at most {MAX_NAMES} inputs and outputs; split it")));
        }
        names.push(Name { text: name.to_owned(), gradient: format!("d{name}"), is_output, range: place });
        Ok(Operand::at(names.len() - 1))
    }

    pub(super) fn term(&self, id: TermId) -> &Term {
        &self.parsed.terms[id]
    }

    pub(super) fn push(&mut self, term: Term, place: Range<usize>) -> Result<TermId> {
        let is_operation = !matches!(term, Term::Number(_) | Term::Epsilon | Term::Input(_) | Term::Output(..));
        self.operations += usize::from(is_operation);
        if self.operations > MAX_OPERATIONS {
            return Err(Mistake::new(place, format!("a formula has at most {MAX_OPERATIONS} operations; split it")));
        }
        self.parsed.terms.push(term);
        self.parsed.ranges.push(place);
        Ok(self.parsed.terms.len() - 1)
    }

    fn peek(&self) -> Token<'a> {
        self.tokens[self.next].0
    }

    /// Where the next token starts.
    fn start(&self) -> usize {
        self.tokens[self.next].1.start
    }

    /// Where the last token ended.
    fn end(&self) -> usize {
        self.next.checked_sub(1).map_or(0, |last| self.tokens[last].1.end)
    }

    fn eat(&mut self, symbol: &str) -> bool {
        let is_next = self.peek() == Token::Symbol(symbol);
        self.next += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, symbol: &str, wanted: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.unexpected(wanted)) }
    }

    fn unexpected(&self, wanted: &str) -> Mistake {
        let compares = COMPARISONS.iter().any(|it| self.peek() == Token::Symbol(it.0));
        let hint = if compares { "; a comparison belongs in an `if`, as in `if a < b { 1 } else { 0 }`" } else { "" };
        Mistake::new(self.tokens[self.next].1.clone(), format!("expected {wanted}{hint}"))
    }
}
