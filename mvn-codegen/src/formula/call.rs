//! What a call in a text means.

use std::ops::Range;

use super::mistake::Mistake;
use super::parse::Parser;
use super::{Aggregate, Function, Normalization, Term, TermId};

/// The calls that look beyond one element, and how each is written.
const ACROSS_ELEMENTS: [(&str, &str); 7] = [
    ("norm", "`norm(v)` or `norm(v, ε)`"),
    ("rms", "`rms(v)` or `rms(v, ε)`"),
    ("mean", "`mean(v)`"),
    ("var", "`var(v)`"),
    ("mean_square", "`mean_square(v)`"),
    ("amax", "`amax(v)` or `amax(v, n)`"),
    ("rotate", "`rotate(v, d)`"),
];

const BLOCKS: [u64; 4] = [16, 32, 64, 128];

/// Up to here, f32 has every whole number.
const MAX_DISTANCE: u64 = 1 << 23;

/// `name` stands at `place`, and the call with its brackets at `whole`.
pub(super) fn call(
    parser: &mut Parser,
    name: &str,
    place: Range<usize>,
    whole: Range<usize>,
    arguments: &[(TermId, Range<usize>)],
) -> Result<Term, Mistake> {
    let values: Vec<_> = arguments.iter().map(|&(value, _)| value).collect();
    let refuse_second = |message: &str| Mistake::new(arguments[1].1.clone(), message);
    let count = |parser: &Parser, id| match *parser.term(id) {
        Term::Number(number) if number.fract() == 0.0 => number as u64,
        _ => 0,
    };
    let norm = |value, epsilon| {
        Term::Norm(Normalization { value, epsilon, mean: name == "norm", variance: true, epsilon_outside: false })
    };
    Ok(match (name, &values[..]) {
        ("norm" | "rms", &[value]) => norm(value, parser.push(Term::Epsilon, whole)?),
        ("norm" | "rms", &[_, epsilon]) if matches!(parser.term(epsilon), Term::Number(..0.0)) => {
            return Err(refuse_second("ε is negative; use 0 or more"));
        }
        ("norm" | "rms", &[value, epsilon]) => norm(value, epsilon),
        ("mean", &[value]) => Term::PerSet(Aggregate::Mean, value),
        ("var", &[value]) => Term::PerSet(Aggregate::Variance, value),
        ("mean_square", &[value]) => Term::PerSet(Aggregate::MeanSquare, value),
        ("amax", &[value]) => Term::PerSet(Aggregate::Largest, value),
        ("amax", &[value, len]) => match count(parser, len) {
            len if BLOCKS.contains(&len) => Term::BlockMax(len, value),
            _ => return Err(refuse_second("a block has 16, 32, 64 or 128 elements; write one of these numbers")),
        },
        ("rotate", &[value, distance]) => match count(parser, distance) {
            distance @ 1..=MAX_DISTANCE => Term::Rotate(distance, value),
            _ => return Err(refuse_second("the distance is a whole number from 1 to 2^23; write one, such as 64")),
        },
        _ => match Function::named().find(|(known, ..)| known == name) {
            Some((_, function, count)) if count == values.len() => Term::apply(function, &values),
            Some((_, function, count)) => return Err(miscounted(whole, &usage(name, function, count))),
            None => match ACROSS_ELEMENTS.iter().find(|(known, _)| *known == name) {
                Some((_, usage)) => return Err(miscounted(whole, usage)),
                None => return Err(unknown(name, place)),
            },
        },
    })
}

fn usage(name: &str, function: Function, count: usize) -> String {
    match (function, count) {
        (_, 1) => format!("`{name}(v)`"),
        (Function::Activation(_), _) => format!("`{name}(v, α)`"),
        _ => format!("`{name}(a, b)`"),
    }
}

fn miscounted(whole: Range<usize>, usage: &str) -> Mistake {
    Mistake::new(whole, format!("the number of arguments is wrong; write {usage}"))
}

fn unknown(name: &str, place: Range<usize>) -> Mistake {
    let across = ACROSS_ELEMENTS.iter().map(|(name, _)| (*name).to_owned());
    let known: Vec<_> = across.chain(Function::named().map(|(name, ..)| name)).collect();
    let likeness = |known: &&String| (strsim::jaro_winkler(name, known) * 100.0) as u32;
    let fix = match known.iter().max_by_key(likeness).filter(|nearest| likeness(nearest) >= 85) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("use one of {}", known.join(", ")),
    };
    Mistake::new(place, format!("there is no such function; {fix}"))
}
