//! The struct that holds one call's arguments: exactly the fields that the kernel needs.

use mvn_codegen::{DType, Operand, Operands, Problem, Step};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Error, Result};

use crate::keys::Keys;

pub struct Field {
    pub name: Ident,
    /// A type parameter, for a tensor.
    pub ty: TokenStream,
    /// For a tensor: how the call uses it, and the type of its elements.
    tensor: Option<(Access, DType)>,
    pub doc: String,
    /// The calls that put the field of `args` into the run-time API's `Args`.
    pub setter: TokenStream,
}

#[derive(Clone, Copy)]
enum Access {
    Input,
    Mask,
    Output,
    /// An input that this output replaces.
    InPlace(Operand),
}

/// The fields of the struct `args`. `in_place` has inputs, each with the output that replaces it.
pub fn fields(keys: &Keys, problem: &Problem, in_place: &[(Operand, Operand)], args: &Ident) -> Result<Vec<Field>> {
    let (spec, mut fields) = (&problem.spec, Vec::new());
    let mut parameters = vec!["Self".to_owned(), args.to_string()];
    let replacing = in_place.iter().map(|&(_, output)| output).collect::<Operands>();
    for operand in (spec.tensors() | spec.scalars()) - replacing {
        let name = problem.name(operand);
        let token = keys.written.as_ref().and_then(|written| written.token(name));
        let token = token.unwrap_or_else(|| identifier(name));
        let access = match in_place.iter().find(|&&(input, _)| input == operand) {
            Some(&(_, output)) => Access::InPlace(output),
            None if spec.scalars().has(operand) => {
                let setter = set(operand, quote!(Scalar(args.#token)));
                fields.push(Field { setter, ..Field::number(token, "f32", "Input, by value.".to_owned()) });
                continue;
            }
            None if spec.outputs().has(operand) => Access::Output,
            None if spec.dtype(operand) == DType::U8 => Access::Mask,
            None => Access::Input,
        };
        fields.push(Field::tensor(problem, operand, token, access, &parameter(name, &mut parameters)));
    }

    let alpha = spec.default_alpha().map(|usual| format!("The activation's α; {usual} is usual."));
    let len = needs_len(problem).then(|| "The size of the axis that the shape leaves open.".to_owned());
    let epsilon = spec.takes_epsilon().then(|| "ε: finite and not negative.".to_owned());
    let numbers = [
        ("len", "usize", len, "the size that the shape leaves open; choose another name"),
        (
            "epsilon",
            "f32",
            epsilon,
            "the call's ε; choose another name, or give every `norm` and `rms` a second argument",
        ),
        ("alpha", "f32", alpha, "the activation's α; choose another name"),
    ];
    for (name, ty, doc, clash) in numbers {
        let Some(doc) = doc else { continue };
        if let Some(field) = fields.iter().find(|field| field.name.unraw() == name) {
            return Err(Error::new(field.name.span(), format!("the arguments have a field `{name}` for {clash}")));
        }
        fields.push(Field::number(format_ident!("{name}"), ty, doc));
    }
    Ok(fields)
}

/// A merge reads no x, so an open axis matters to it only if that tells sets apart.
pub fn needs_len(problem: &Problem) -> bool {
    let sets = |len| problem.sets(problem.sizes(1, len));
    problem.open_len && (!matches!(problem.spec.step, Step::Merge(_)) || sets(1) != sets(2))
}

/// A gradient's name may be a keyword, as that of `o` is.
fn identifier(name: &str) -> Ident {
    syn::parse_str(name).unwrap_or_else(|_| format_ident!("r#{name}"))
}

/// A field's name in camel case, as a type parameter that is not yet `taken`.
fn parameter(field: &str, taken: &mut Vec<String>) -> Ident {
    let words = field.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name: String = words.map(|word| word[..1].to_ascii_uppercase() + &word[1..]).collect();
    while !name.starts_with(char::is_alphabetic) || taken.contains(&name) {
        name.insert(0, 'T');
    }
    taken.push(name.clone());
    format_ident!("{name}")
}

fn spell(operand: Operand) -> TokenStream {
    let number = operand.number();
    quote!(::mvn_runtime::__private::Operand::at(#number))
}

/// By number, which spares each launch a search for the name.
fn set(operand: Operand, argument: TokenStream) -> TokenStream {
    let operand = spell(operand);
    quote!(.set(#operand, ::mvn_runtime::__private::Argument::#argument))
}

impl Field {
    pub fn parameter(&self) -> Option<&TokenStream> {
        self.tensor.map(|_| &self.ty)
    }

    /// What a call on this kind of `buffer` takes for the field's type parameter.
    pub fn argument(&self, buffer: &TokenStream) -> Option<TokenStream> {
        self.tensor.map(|(access, dtype)| match (access, element(dtype)) {
            (Access::Input, element) => quote!(impl ::mvn_runtime::Input<#buffer, Element = #element>),
            (Access::Mask, _) => quote!(impl ::mvn_runtime::Mask<#buffer>),
            (Access::Output | Access::InPlace(_), element) => {
                quote!(impl ::mvn_runtime::Output<#buffer, Element = #element>)
            }
        })
    }

    /// Whether rustc would rather have the name in snake case.
    pub fn is_off_style(&self) -> bool {
        let name = self.name.to_string();
        name.contains(char::is_uppercase) || name.contains("__")
    }

    fn tensor(problem: &Problem, operand: Operand, name: Ident, access: Access, parameter: &Ident) -> Self {
        let dtype = problem.spec.dtype(operand);
        let (setter, doc) = match access {
            Access::Input => (set(operand, quote!(input(args.#name))), format!("Input of type `{dtype}`.")),
            Access::Mask => (set(operand, quote!(mask(args.#name))), "Mask of type `bool` or `u8`.".to_owned()),
            Access::Output => (set(operand, quote!(output(args.#name))), format!("Output of type `{dtype}`.")),
            Access::InPlace(output) => {
                let holder = spell(output);
                let calls = [set(output, quote!(output(args.#name))), set(operand, quote!(ReplacedBy(#holder)))];
                (quote!(#(#calls)*), format!("Input of type `{dtype}`, which `{}` replaces.", problem.name(output)))
            }
        };
        Self { name, ty: quote!(#parameter), tensor: Some((access, dtype)), doc, setter }
    }

    /// It is set by the method of its name.
    fn number(name: Ident, ty: &str, doc: String) -> Self {
        let ty = format_ident!("{ty}");
        Self { ty: quote!(::core::primitive::#ty), tensor: None, doc, setter: quote!(.#name(args.#name)), name }
    }
}

fn element(dtype: DType) -> TokenStream {
    let name = format_ident!("{dtype}");
    match dtype {
        DType::F16 | DType::BF16 => quote!(::mvn_runtime::half::#name),
        DType::F8E4M3 => quote!(::mvn_runtime::float8::F8E4M3),
        DType::F8E5M2 => quote!(::mvn_runtime::float8::F8E5M2),
        _ => quote!(::core::primitive::#name),
    }
}
