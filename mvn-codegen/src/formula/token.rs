//! From a formula's text to its tokens, which are Rust's.

use std::ops::Range;

use super::mistake::Mistake;

/// The longer ones come first.
const SYMBOLS: [&str; 17] = ["<=", ">=", "==", "!=", "<", ">", "=", "+", "-", "*", "/", "(", ")", "{", "}", ",", ";"];

const KEYWORDS: [&str; 4] = ["let", "if", "else", "as"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Name(&'a str),
    Number(f32),
    /// Punctuation or a keyword.
    Symbol(&'a str),
    End,
}

/// Each token with its place. The last is the end.
pub(super) fn tokens(text: &str) -> Result<Vec<(Token<'_>, Range<usize>)>, Mistake> {
    let (mut tokens, mut start) = (Vec::new(), 0);
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        let mistake = |len: usize, message: &str| Mistake::new(start..start + len, message);
        let (token, len) = if first.is_whitespace() || first == '\u{feff}' {
            (None, first.len_utf8())
        } else if rest.starts_with("//") {
            (None, rest.find('\n').unwrap_or(rest.len()))
        } else if let Some(comment) = rest.strip_prefix("/*") {
            (None, comment.find("*/").ok_or_else(|| mistake(2, "this comment never ends; close it with `*/`"))? + 4)
        } else if first.is_alphabetic() || first == '_' {
            let word = &rest[..rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len())];
            (Some(if KEYWORDS.contains(&word) { Token::Symbol(word) } else { Token::Name(word) }), word.len())
        } else if rest.strip_prefix('.').unwrap_or(rest).starts_with(|c: char| c.is_ascii_digit()) {
            let len = number_len(rest);
            (Some(Token::Number(number(&rest[..len]).map_err(|message| mistake(len, message))?)), len)
        } else if rest.starts_with("**") {
            return Err(mistake(2, advice('^')));
        } else {
            let symbol = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol));
            let symbol = symbol.ok_or_else(|| mistake(first.len_utf8(), advice(first)))?;
            (Some(Token::Symbol(symbol)), symbol.len())
        };
        tokens.extend(token.map(|token| (token, start..start + len)));
        start += len;
    }
    tokens.push((Token::End, start..start));
    Ok(tokens)
}

/// It takes in any letters that follow, so that a message quotes all of `2x`.
fn number_len(text: &str) -> usize {
    let is_sign = |at: usize, c| matches!(c, '+' | '-') && text[..at].ends_with(['e', 'E']);
    let ends = |&(at, c): &(usize, char)| !(c.is_alphanumeric() || c == '_' || c == '.' || is_sign(at, c));
    text.char_indices().find(ends).map_or(text.len(), |(at, _)| at)
}

fn number(text: &str) -> Result<f32, &'static str> {
    let digits = text.strip_suffix("f32").unwrap_or(text).replace('_', "");
    match digits.parse::<f32>() {
        Ok(number) if number.is_finite() => Ok(number),
        Ok(_) => Err("this number is too large for f32; use one below 3.4e38"),
        Err(_) => Err("this is no number; write one like 2, 0.5 or 1e-6, and a product like `2 * x`"),
    }
}

fn advice(stray: char) -> &'static str {
    match stray {
        '^' => "there are no powers; write a product, `sqrt` or `exp`",
        '.' => "there are no methods; write a call such as `abs(x)`",
        '&' | '|' | '!' => "a condition is one comparison; nest one `if` in another",
        '[' | ']' => "there is no indexing; pass a view of the tensor as an input",
        ':' => "a value has no declared type; round it with `as`",
        '#' => "a comment starts with `//`",
        '−' | '–' | '×' | '·' | '÷' => "write the operators as `+ - * /`",
        _ => "this character means nothing in a formula; remove it",
    }
}
