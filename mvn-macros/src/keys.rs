//! The keys of one declaration: each is known, and given at most once.

use std::fmt::Display;

use mvn_codegen::Step;
use syn::{Error, Ident, Result};

use crate::formula::Written;
use crate::parse::{Declaration, Entry, Form, Value};
use crate::suggest::{nearest, no_such};

#[rustfmt::skip]
const SHARED: &[&str] = &[
    "formula", "norm", "axes", "groups", "channel_axis", "dtype", "len", "shape", "in_place", "step",
    "batch_invariant", "block", "portable", "arch",
];

/// The keys that a formula replaces, and how it does so.
const OPTIONS: &[(&str, &str)] = &[
    ("scale", "write `norm(x) * scale`, and give its shape in `inputs`"),
    ("bias", "write `norm(x) + bias`, and give its shape in `inputs`"),
    ("residual", "write `norm(x + residual)`"),
    ("sum", "write `sum = x + residual; y = norm(sum)`"),
    ("out_dtype", "write `y = norm(x) as f16`"),
    ("out_scale", "write `y = (norm(x) / out_scale) as i8`, where out_scale is an input or comes from `amax`"),
    ("stats", "add outputs such as `mean = mean(x); rstd = rsqrt(var(x) + 1e-5)`, or `saved: true` for gradients"),
    ("mean", "`norm(x)` subtracts the mean, and `rms(x)` does not"),
    ("variance", "`norm(x)` divides by the deviation, and `x - mean(x)` does not"),
    ("epsilon_outside", "write `(x - mean(x)) / (sqrt(var(x)) + 1e-5)`"),
    ("scale_offset", "write `norm(x) * (1 + scale)`"),
    ("round_before_scale", "write `norm(x) as bf16 * scale`"),
    ("activation", "call it, as in `silu(norm(x))`"),
    ("nan_to_zero", "write `let n = norm(x); y = if n == n { n } else { 0 }`"),
];

/// The gradients of options.
const GRADIENTS: &[&str] = &["dy", "dsum", "dx", "dscale", "dbias"];

/// The tensors of options that have a key for their strides.
const STRIDED: &[&str] = &["x", "y", "scale", "bias", "residual", "sum", "dy", "dsum", "dx"];

pub struct Keys {
    name: Ident,
    entries: Vec<Entry>,
    pub written: Option<Written>,
}

impl Keys {
    pub fn of(declaration: &Declaration) -> Result<Self> {
        let entries = Entry::list(declaration.body.clone())?;
        let mut keys = Self { name: declaration.name.clone(), entries, written: None };
        if let Some(Form::Block { tokens, closing_brace }) = keys.get("formula").map(|value| &value.form) {
            keys.written = Some(Written::parse(tokens.clone(), *closing_brace)?);
        }
        let known = keys.known();
        match keys.entries.iter().find(|entry| !known.iter().any(|key| entry.key == key)) {
            Some(Entry { key, .. }) => Err(Error::new(key.span(), keys.objection(&key.to_string(), &known))),
            None => Ok(keys),
        }
    }

    fn known(&self) -> Vec<String> {
        let gradients = self.gradients();
        let of_gradients = gradients.iter().map(String::as_str);
        let (own, strided): (Vec<_>, Vec<_>) = match &self.written {
            Some(written) => (vec!["inputs", "saved"], written.names().chain(of_gradients.clone()).collect()),
            None => (OPTIONS.iter().map(|&(key, _)| key).collect(), STRIDED.to_vec()),
        };
        let plain = SHARED.iter().copied().chain(own).chain(of_gradients).map(str::to_owned);
        plain.chain(strided.iter().map(|name| format!("{name}_strides"))).collect()
    }

    /// The keys that gradients have.
    fn gradients(&self) -> Vec<String> {
        match &self.written {
            Some(written) => written.names().filter_map(|name| gradient_key(written, name)).collect(),
            None => GRADIENTS.iter().map(|&key| key.to_owned()).collect(),
        }
    }

    /// A forward step has no use for the keys of gradients, but checks any that are given as the backward one would.
    pub fn have_gradients(&self, step: Step) -> bool {
        let is_given = |key: &String| self.get(key).or(self.get(&format!("{key}_strides"))).is_some();
        step == Step::Backward || self.gradients().iter().any(is_given)
    }

    /// What is wrong with a key that is not among the `known`.
    fn objection(&self, key: &str, known: &[String]) -> String {
        let advice = match (&self.written, OPTIONS.iter().find(|(option, _)| *option == key)) {
            (Some(written), _) if written.has_input(key) => {
                return format!("`{key}` is an input of the formula; describe it as in `inputs: {{ {key}: f32[64] }}`");
            }
            (Some(written), _) if written.has_output(key) => {
                return format!(
                    "`{key}` is an output of the formula, which gives it its type; round it there with `as`"
                );
            }
            (_, Some((_, fix))) => return format!("a formula takes the place of `{key}`; {fix}"),
            (Some(written), _) if GRADIENTS.contains(&key) => no_such("input or output", &key[1..], written.names()),
            (None, _) if key == "inputs" => return "`inputs` describes those of a `formula`; add one".to_owned(),
            (Some(_), _) => nearest(key, known),
            (None, _) => option_advice(key).map_or_else(|| nearest(key, known), str::to_owned),
        };
        let is_number = matches!(key, "epsilon" | "eps" | "alpha");
        let advice = if is_number { "it is an argument of each call, so leave it out here" } else { &advice };
        format!("there is no key `{key}`; {advice}")
    }

    /// Each tensor that has a key for its strides, with the value of that key.
    pub fn strides(&self) -> impl Iterator<Item = (String, &Value)> {
        let tensor = |key: &Ident| key.to_string().strip_suffix("_strides").map(str::to_owned);
        self.entries.iter().filter_map(move |entry| Some((tensor(&entry.key)?, &entry.value)))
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

/// The key for the gradient of a formula's input or output, unless that word has another meaning.
pub fn gradient_key(written: &Written, name: &str) -> Option<String> {
    Some(format!("d{name}")).filter(|key| !SHARED.contains(&key.as_str()) && written.names().all(|name| name != key))
}

fn option_advice(unknown: &str) -> Option<&'static str> {
    match unknown {
        "weight" | "gamma" => Some("did you mean `scale`?"),
        "dweight" | "dgamma" => Some("did you mean `dscale`?"),
        "saved" => Some("without a formula, `stats: true` saves what the backward step reads"),
        "dresidual" => Some("`dx` is the gradient of the residual too"),
        "dscale_strides" | "dbias_strides" => Some("that gradient is always dense"),
        _ => None,
    }
}
