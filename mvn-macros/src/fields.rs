//! The struct that holds one call's arguments: exactly the fields that the kernel needs.

use mvn_codegen::{DType, Problem, Role};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

use crate::validate::Kernel;

pub struct Field {
    pub name: Ident,
    /// A type parameter, for a tensor.
    pub ty: TokenStream,
    /// For a tensor: `Input` or `Output`, and the type of its elements.
    tensor: Option<(TokenStream, TokenStream)>,
    pub doc: String,
    /// The method of `Args` that takes it.
    pub setter: Ident,
}

pub fn fields(Kernel { problem, in_place, .. }: &Kernel) -> Vec<Field> {
    let replaces_input = |role| in_place.iter().any(|input| input.in_place_output() == Some(role));
    let tensors = problem.spec.roles().filter(|&(role, _)| !replaces_input(role));
    let alpha = problem.spec.default_alpha().map(|usual| format!("The activation's α; {usual} is usual."));
    let scalars = [
        ("len", "usize", needs_len(problem).then(|| "The size of the axis that the shape leaves open.".to_owned())),
        ("epsilon", "f32", problem.spec.takes_epsilon().then(|| "ε: finite and not negative.".to_owned())),
        ("alpha", "f32", alpha),
    ];
    let scalars = scalars.into_iter().filter_map(|(name, ty, doc)| Some(Field::scalar(name, ty, doc?)));
    tensors.map(|(role, dtype)| Field::tensor(role, dtype, in_place.contains(&role))).chain(scalars).collect()
}

/// A merge reads no x, so an open axis matters to it only if that tells sets apart.
pub fn needs_len(problem: &Problem) -> bool {
    let sets = |len| problem.sets(problem.sizes(1, len));
    problem.open_len && (problem.spec.has(Role::X) || sets(1) != sets(2))
}

impl Field {
    pub fn parameter(&self) -> Option<&TokenStream> {
        self.tensor.as_ref().map(|_| &self.ty)
    }

    /// What a call on this kind of `buffer` takes for the field's type parameter.
    pub fn argument(&self, buffer: &TokenStream) -> Option<TokenStream> {
        self.tensor.as_ref().map(|(access, element)| quote!(impl ::mvn_runtime::#access<#buffer, Element = #element>))
    }

    fn tensor(role: Role, dtype: DType, in_place: bool) -> Self {
        let (name, parameter) = (format_ident!("{role}"), format_ident!("{}", format!("{role:?}")));
        let (access, doc) = match (in_place, role.is_output()) {
            (true, _) => (quote!(Output), "Input and, in place, output"),
            (_, true) => (quote!(Output), "Output"),
            _ => (quote!(Input), "Input"),
        };
        Self {
            ty: quote!(#parameter),
            tensor: Some((access, element(dtype))),
            doc: format!("{doc} of type `{dtype}`."),
            setter: if in_place { format_ident!("{name}_in_place") } else { name.clone() },
            name,
        }
    }

    fn scalar(name: &str, ty: &str, doc: String) -> Self {
        let (name, ty) = (format_ident!("{name}"), format_ident!("{ty}"));
        Self { ty: quote!(::core::primitive::#ty), tensor: None, doc, setter: name.clone(), name }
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
