//! The macro's grammar. Of the keys it knows only `formula`, which has a grammar of its own.

use std::fmt::Display;
use std::str::FromStr;

use proc_macro2::{Span, TokenStream};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Error, Ident, Lit, Result, Token, Visibility, braced, bracketed, parenthesized, token};

pub struct Declarations(pub Vec<Declaration>);

/// `pub struct Name { … }`. The body is parsed later, so that a mistake in it spares the other declarations.
pub struct Declaration {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub name: Ident,
    pub body: TokenStream,
}

/// `key: value`
pub struct Entry {
    pub key: Ident,
    pub value: Value,
}

pub struct Value {
    pub form: Form,
    pub span: Span,
}

pub enum Form {
    /// `_`
    Open,
    Bool(bool),
    /// The digits, with their sign.
    Number(String),
    /// `bf16`, `gelu_tanh` or `gelu-tanh`
    Word(String),
    /// `[_, 4096]`
    List(Vec<Value>),
    /// `f32[4096]` or `merge(4)`
    Applied(Box<Value>, Box<Value>),
    /// `{ … }`, which holds a formula or entries of its own.
    Block {
        tokens: TokenStream,
        closing_brace: Span,
    },
}

impl Parse for Declarations {
    fn parse(input: ParseStream) -> Result<Self> {
        std::iter::from_fn(|| (!input.is_empty()).then(|| input.parse())).collect::<Result<_>>().map(Self)
    }
}

impl Parse for Declaration {
    fn parse(input: ParseStream) -> Result<Self> {
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        if !(input.peek(Token![struct]) && input.peek3(token::Brace)) {
            return Err(input.error("declare a kernel as `struct Name { norm: rms, dtype: bf16, len: 4096 }`"));
        }
        input.parse::<Token![struct]>()?;
        let name = input.parse()?;
        let body;
        braced!(body in input);
        Ok(Self { attributes, visibility, name, body: body.parse()? })
    }
}

impl Parse for Entry {
    fn parse(input: ParseStream) -> Result<Self> {
        let key = input.call(Ident::parse_any)?.unraw();
        if !input.peek(Token![:]) || input.peek2(Token![,]) {
            return Err(Error::new(key.span(), format!("`{key}` has no value; write `{key}: value`")));
        }
        input.parse::<Token![:]>()?;
        if input.is_empty() {
            return Err(Error::new(key.span(), format!("`{key}` has no value; write one after the colon")));
        }
        if key == "formula" && !input.peek(token::Brace) {
            return Err(input.error("write the formula in braces and without quotes, as in `{ y = norm(x) }`"));
        }
        Ok(Self { key, value: input.parse()? })
    }
}

impl Entry {
    /// Entries with commas between them, each key at most once.
    pub fn list(tokens: TokenStream) -> Result<Vec<Self>> {
        let entries = Vec::from_iter(Punctuated::<Self, Token![,]>::parse_terminated.parse2(tokens)?);
        for (position, Self { key, .. }) in entries.iter().enumerate() {
            if entries[..position].iter().any(|earlier| earlier.key == *key) {
                return Err(Error::new(key.span(), format!("`{key}` is given twice; keep one")));
            }
        }
        Ok(entries)
    }
}

impl Parse for Value {
    fn parse(input: ParseStream) -> Result<Self> {
        let value = Self::parse_simple(input)?;
        let argument = if input.peek(token::Bracket) {
            Self::parse_simple(input)?
        } else if input.peek(token::Paren) {
            let inner;
            parenthesized!(inner in input);
            inner.parse()?
        } else if input.is_empty() || input.peek(Token![,]) {
            return Ok(value);
        } else if matches!(value.form, Form::Block { .. }) {
            return Err(input.error("expected `,` after the closing brace"));
        } else {
            return Err(input.error("expected `,`; a value is one literal, name or list, and no expression"));
        };
        Ok(Self { span: value.span, form: Form::Applied(value.into(), argument.into()) })
    }
}

impl Value {
    fn parse_simple(input: ParseStream) -> Result<Self> {
        if input.peek(token::Bracket) {
            let items;
            let span = bracketed!(items in input).span.join();
            let items = items.parse_terminated(Self::parse, Token![,])?;
            Ok(Self { form: Form::List(items.into_iter().collect()), span })
        } else if input.peek(token::Brace) {
            let inside;
            let braces = braced!(inside in input).span;
            Ok(Self {
                form: Form::Block { tokens: inside.parse()?, closing_brace: braces.close() },
                span: braces.join(),
            })
        } else if input.peek(Token![_]) {
            Ok(Self { form: Form::Open, span: input.parse::<Token![_]>()?.span })
        } else if input.peek(Ident) {
            let first: Ident = input.parse()?;
            let mut word = first.unraw().to_string();
            while input.parse::<Option<Token![-]>>()?.is_some() {
                word = format!("{word}-{}", input.parse::<Ident>()?);
            }
            Ok(Self { form: Form::Word(word), span: first.span() })
        } else {
            let expected = |span| Error::new(span, "expected a number, a list, or a name without quotes");
            let literal: Lit = input.parse().map_err(|error| expected(error.span()))?;
            let form = match &literal {
                Lit::Bool(flag) => Form::Bool(flag.value),
                Lit::Int(number) => Form::Number(number.base10_digits().to_owned()),
                Lit::Float(number) => Form::Number(number.base10_digits().to_owned()),
                _ => return Err(expected(literal.span())),
            };
            Ok(Self { form, span: literal.span() })
        }
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::new(self.span, message)
    }

    pub fn flag(&self) -> Result<bool> {
        if let Form::Bool(on) = self.form { Ok(on) } else { Err(self.error("expected `true` or `false`")) }
    }

    pub fn word(&self) -> Option<&str> {
        if let Form::Word(word) = &self.form { Some(word) } else { None }
    }

    /// `what` names the kind of number, with an example.
    pub fn number<T: FromStr>(&self, what: &str) -> Result<T> {
        match &self.form {
            Form::Number(digits) => digits.parse().map_err(|_| self.error(format!("expected {what}"))),
            Form::Word(word) => Err(self.error(format!(
                "a macro cannot read the value of `{word}`; write the number itself, or use `Norm` at run time"
            ))),
            _ => Err(self.error(format!("expected {what}"))),
        }
    }

    /// The items of a list. Any other value counts as a list of one.
    pub fn items(&self) -> &[Self] {
        if let Form::List(items) = &self.form { items } else { std::slice::from_ref(self) }
    }

    pub fn each<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        self.items().iter().map(read).collect()
    }

    /// The one of `choices` that the value names. `_` and `-` are the same in a name.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let spelled = |name: &str| name.replace('-', "_");
        let found = choices.iter().find(|(name, _)| self.word().map(spelled) == Some(spelled(name)));
        found.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| spelled(name)).collect();
            self.error(format!("expected one of {}", names.join(", ")))
        })
    }
}
