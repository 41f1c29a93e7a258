//! Spells an operation and a layout as the `mvn-runtime` calls that build them again.
//!
//! The embedded kernels are safe to launch only if those calls give the very problem that they were generated for.

use std::fmt::Debug;

use mvn_codegen::{ANY, DType, Flags, Layout, Operation, Role, Sets, Step};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};

/// A value as an expression.
pub trait Spell {
    fn spell(&self) -> TokenStream;
}

fn variant(of: TokenStream, value: impl Debug) -> TokenStream {
    let name = format_ident!("{}", format!("{value:?}"));
    quote!(::mvn_runtime::#of::#name)
}

impl Spell for DType {
    fn spell(&self) -> TokenStream {
        variant(quote!(DType), self)
    }
}

impl Spell for Role {
    fn spell(&self) -> TokenStream {
        variant(quote!(Role), self)
    }
}

impl Spell for str {
    fn spell(&self) -> TokenStream {
        quote!(#self)
    }
}

impl Spell for [usize] {
    fn spell(&self) -> TokenStream {
        let sizes = self.iter().map(|&size| if size == ANY { quote!(::mvn_runtime::ANY) } else { quote!(#size) });
        quote!(&[#(#sizes),*])
    }
}

impl Spell for Operation {
    fn spell(&self) -> TokenStream {
        // No `..`, so that a new choice does not compile until it is spelled.
        let Self { sets, flags, formula, block, portable } = self;
        let portable = portable.iter();
        let Flags {
            step,
            mean,
            variance,
            epsilon_outside,
            scale_offset,
            round_before_scale,
            activation,
            nan_to_zero,
            batch_invariant,
        } = *flags;
        let sets = match sets {
            Sets::Axes(axes) => quote!(axes(&[#(#axes),*])),
            Sets::Groups { count: Some(count), channel_axis } => quote!(group(#count).channel_axis(#channel_axis)),
            Sets::Groups { count: None, channel_axis } => quote!(instance().channel_axis(#channel_axis)),
        };
        let step = match step {
            Step::Merge(shards) => quote!(::mvn_runtime::Step::Merge(#shards)),
            _ => variant(quote!(Step), step),
        };
        let (activation, block) = (activation.iter().map(|name| variant(quote!(Activation), name)), block.iter());
        let formula = formula.as_ref().map(|_| quote!(.formula(Self::formula())));
        quote! {
            ::mvn_runtime::Norm::#sets
                #formula
                .step(#step)
                .mean(#mean)
                .variance(#variance)
                .epsilon_outside(#epsilon_outside)
                .scale_offset(::core::primitive::f32::from_bits(#scale_offset))
                .round_before_scale(#round_before_scale)
                .nan_to_zero(#nan_to_zero)
                .batch_invariant(#batch_invariant)
                #(.portable(#portable))*
                #(.activation(#activation))*
                #(.block(#block))*
        }
    }
}

/// A layout with the calls that built it. Each method makes a call and spells it, so the two cannot differ.
pub struct SpelledLayout {
    pub value: Layout,
    pub calls: TokenStream,
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*);)+) => {$(
        pub fn $method(self, $($argument: $type),*) -> Self {
            let (before, arguments): (_, &[TokenStream]) = (self.calls, &[$($argument.spell()),*]);
            Self { value: self.value.$method($($argument),*), calls: quote!(#before.$method(#(#arguments),*)) }
        }
    )+};
}

impl SpelledLayout {
    pub fn new() -> Self {
        let calls = quote!(<::mvn_runtime::Layout as ::core::default::Default>::default());
        Self { value: Layout::default(), calls }
    }

    forward! {
        input(name: &str, dtype: DType, shape: &[usize]);
        scalar(name: &str);
        gradient(name: &str, dtype: DType);
        saved();
        typed(role: Role, dtype: DType);
        strides_of(name: &str, strides: &[usize]);
    }
}
