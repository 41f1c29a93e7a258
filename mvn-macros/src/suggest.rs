//! What to say of a name that is not known.

/// The message for a name that is none of the formula's `known` inputs, or outputs.
pub fn no_such<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.map(str::to_owned).collect();
    format!("the formula has no {kind} `{name}`; {}", nearest(name, &known))
}

/// The one of `known` that was probably meant, or else all of them.
pub fn nearest(unknown: &str, known: &[String]) -> String {
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(unknown, known);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|name| likeness(name) > 0.6) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("choose among {}", known.join(", ")),
    }
}
