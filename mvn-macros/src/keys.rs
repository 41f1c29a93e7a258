//! The keys of one declaration: each is known, and given at most once.

use std::fmt::Display;

use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Ident, Result, Token};

use crate::parse::{Declaration, Entry, Value};

#[rustfmt::skip]
const KNOWN: &[&str] = &[
    "norm", "axes", "groups", "channel_axis",
    "dtype", "len", "shape", "scale", "bias", "residual", "sum", "out_dtype", "out_scale", "stats", "in_place",
    "x_strides", "y_strides", "scale_strides", "bias_strides", "residual_strides", "sum_strides",
    "dy", "dsum", "dx", "dscale", "dbias", "dy_strides", "dsum_strides", "dx_strides",
    "mean", "variance", "epsilon_outside", "scale_offset", "round_before_scale", "activation", "nan_to_zero",
    "batch_invariant", "step", "block", "portable", "arch",
];

pub struct Keys {
    name: Ident,
    entries: Vec<Entry>,
}

impl Keys {
    pub fn of(declaration: &Declaration) -> Result<Self> {
        let mut keys = Self { name: declaration.name.clone(), entries: Vec::new() };
        for entry in Punctuated::<Entry, Token![,]>::parse_terminated.parse2(declaration.body.clone())? {
            let key = entry.key.to_string();
            if !KNOWN.contains(&key.as_str()) {
                return Err(Error::new(entry.key.span(), format!("there is no key `{key}`; {}", advice(&key))));
            } else if keys.get(&key).is_some() {
                return Err(Error::new(entry.key.span(), format!("`{key}` is given twice; keep one")));
            }
            keys.entries.push(entry);
        }
        Ok(keys)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub fn read<T>(&self, key: &str, read: impl FnOnce(&Value) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Fails on the first of `keys` that is given, since it has no meaning here.
    pub fn refuse(&self, keys: &[&str], fix: &str) -> Result<()> {
        let given = self.entries.iter().map(|entry| &entry.key).find(|&given| keys.iter().any(|key| given == key));
        given.map_or(Ok(()), |key| Err(Error::new(key.span(), format!("`{key}` {fix}"))))
    }

    /// An error on the value of the first of `suspects` that is given, or else on the struct's name.
    pub fn error(&self, suspects: &[&str], message: impl Display) -> Error {
        Error::new(suspects.iter().find_map(|key| self.get(key)).map_or(self.name.span(), |value| value.span), message)
    }
}

fn advice(unknown: &str) -> String {
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(unknown, known);
    let nearest = KNOWN.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|key| likeness(key) > 0.6);
    match (unknown, nearest) {
        ("epsilon" | "eps" | "alpha", _) => "it is an argument of each call, so leave it out here".to_owned(),
        ("weight" | "gamma", _) => "did you mean `scale`?".to_owned(),
        ("dweight" | "dgamma", _) => "did you mean `dscale`?".to_owned(),
        ("dresidual", _) => "`dx` is the gradient of the residual too".to_owned(),
        ("dscale_strides" | "dbias_strides", _) => "that gradient is always dense".to_owned(),
        (_, Some(key)) => format!("did you mean `{key}`?"),
        (_, None) => format!("choose among {}", KNOWN.join(", ")),
    }
}
