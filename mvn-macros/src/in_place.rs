//! The key `in_place`: which outputs are written over which inputs.

use mvn_codegen::{Flaw, Operand, Problem, Role, Sizes};
use proc_macro2::Span;
use syn::{Error, Result};

use crate::formula::Written;
use crate::keys::Keys;
use crate::parse::{Entry, Form, Value};
use crate::suggest::no_such;

pub struct Replacements(Vec<Replacement>);

struct Replacement {
    input: String,
    output: String,
    span: Span,
}

impl Replacements {
    pub fn read(keys: &Keys) -> Result<Self> {
        let read = |value: &Value| match &keys.written {
            Some(written) => of_formula(value, written),
            None => value.each(of_options),
        };
        Ok(Self(keys.read("in_place", read)?.unwrap_or_default()))
    }

    /// Each input, with the output that replaces it.
    pub fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|replacement| (replacement.input.as_str(), replacement.output.as_str()))
    }

    /// The same, less those whose output this step does not write. Each must lie exactly where its output does.
    pub fn check(&self, problem: &Problem, sizes: Sizes) -> Result<Vec<(Operand, Operand)>> {
        let tensor = |name: &str| problem.spec.tensors().find(|&tensor| problem.name(tensor) == name);
        let check = |Replacement { input, output, span }: &Replacement, written| {
            let read = tensor(input).filter(|&read| problem.can_replace(written, read, sizes));
            let refuse = || Error::new(*span, format!("{output} {}", Flaw::NotInPlace { input: input.clone() }));
            read.map(|read| (read, written)).ok_or_else(refuse)
        };
        let written = |name| tensor(name).filter(|&tensor| problem.spec.outputs().has(tensor));
        self.0.iter().filter_map(|replacement| Some(check(replacement, written(&replacement.output)?))).collect()
    }
}

fn of_options(value: &Value) -> Result<Replacement> {
    let pairs = Role::ALL.iter().filter_map(|role| Some((role.name(), (role, role.in_place_output()?))));
    let (input, output) = value.choice(&pairs.collect::<Vec<_>>())?;
    Ok(Replacement { input: input.to_string(), output: output.to_string(), span: value.span })
}

/// `{ input: output, … }`, or an input alone if there is one output.
fn of_formula(value: &Value, written: &Written) -> Result<Vec<Replacement>> {
    let outputs: Vec<_> = written.formula.outputs().collect();
    let replacement = |input: String, output: &str, span| match written.has_input(&input) {
        true => Ok(Replacement { input, output: output.to_owned(), span }),
        false => Err(Error::new(span, no_such("input", &input, written.formula.inputs()))),
    };
    let tokens = match (&value.form, value.items(), &outputs[..]) {
        (Form::Block { tokens, .. }, ..) => tokens.clone(),
        (_, [Value { form: Form::Word(input), span }], [output]) => {
            return Ok(vec![replacement(input.clone(), output, *span)?]);
        }
        _ => {
            let input = value.word().or(written.formula.inputs().next()).unwrap_or_default();
            let message = format!("name the output that replaces each input, as in `{{ {input}: {} }}`", outputs[0]);
            return Err(value.error(message));
        }
    };
    let mut replacements = Vec::<Replacement>::new();
    for Entry { key, value } in Entry::list(tokens)? {
        let output = value.word().ok_or_else(|| value.error("expected the name of an output"))?;
        let next = replacement(key.to_string(), output, key.span())?;
        if !written.has_output(output) {
            return Err(value.error(no_such("output", output, written.formula.outputs())));
        } else if let Some(Replacement { input, .. }) = replacements.iter().find(|earlier| earlier.output == output) {
            return Err(value.error(format!("`{output}` replaces `{input}` already; keep one of the two")));
        }
        replacements.push(next);
    }
    Ok(replacements)
}
