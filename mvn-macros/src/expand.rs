//! Writes a kernel's items. Each method only forwards to `mvn-runtime`.
//!
//! All tokens but the user's own have the macro's span, which keeps the user's lints, `unsafe_code` too, off them.

use mvn_codegen::{ANY, Embedded, Operand};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

use crate::fields::{Field, needs_len};
use crate::parse::Declaration;
use crate::spell::Spell;
use crate::validate::Kernel;

pub fn kernel(declaration: &Declaration, kernel: &Kernel) -> TokenStream {
    let items = Items { declaration, kernel, fields: &kernel.fields };
    [items.kernel(), items.args(), items.owner()].into_iter().collect()
}

/// The error, placed so that rustc says no more about any use of the kernel.
///
/// A failed macro in a type's place would read as `()`. A projection from a type that holds an error is itself an
/// error, and rustc is silent on those.
pub fn mistake(declaration: &Declaration, error: &syn::Error) -> TokenStream {
    let Declaration { visibility, name, .. } = declaration;
    let (conditions, args, owner) = (declaration.conditions(), declaration.args(), declaration.owner());
    let error = error.to_compile_error();
    quote! {
        #conditions #visibility type #name = <[(); #error] as ::core::iter::IntoIterator>::Item;
        #conditions #visibility type #args = #name;
        #conditions #visibility type #owner = #name;
    }
}

impl Declaration {
    pub fn args(&self) -> Ident {
        format_ident!("{}Args", self.name)
    }

    fn owner(&self) -> Ident {
        format_ident!("{}WithWorkspace", self.name)
    }

    /// The attributes that decide whether the kernel exists, which all its items must share.
    fn conditions(&self) -> TokenStream {
        let conditions = self.attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        quote!(#(#conditions)*)
    }

    fn derives(&self, name: &Ident) -> bool {
        let lists = self.attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
        let mut tokens = lists.filter(|list| list.path.is_ident("derive")).flat_map(|list| list.tokens.clone());
        tokens.any(|token| *name == token.to_string())
    }
}

fn result(of: TokenStream) -> TokenStream {
    quote!(::core::result::Result<#of, ::mvn_runtime::Error>)
}

struct Items<'a> {
    declaration: &'a Declaration,
    kernel: &'a Kernel,
    fields: &'a [Field],
}

impl Items<'_> {
    fn kernel(&self) -> TokenStream {
        let Declaration { attributes, visibility, name, .. } = self.declaration;
        let derives = [format_ident!("Clone"), format_ident!("Debug")];
        let derives = derives.iter().filter(|name| !self.declaration.derives(name));
        let methods =
            [self.definition(), self.formula(), self.saved(), self.launches(), self.workspace(), self.on_host()];
        let conditions = self.declaration.conditions();
        quote! {
            #(#attributes)*
            #[derive(#(#derives),*)]
            #visibility struct #name {
                prepared: ::mvn_runtime::cuda::Prepared,
            }

            #conditions
            impl #name {
                #(#methods)*
            }
        }
    }

    fn args(&self) -> TokenStream {
        let Declaration { visibility, name, .. } = self.declaration;
        let (conditions, args) = (self.declaration.conditions(), self.declaration.args());
        let parameters = self.fields.iter().filter_map(Field::parameter);
        let members = self.fields.iter().map(|Field { name, ty, doc, .. }| quote!(#[doc = #doc] pub #name: #ty));
        let doc = format!("The arguments of one call of [`{name}`].");
        // The user's attributes do not reach this struct, so the lint could not be answered.
        let allowance = self.fields.iter().any(Field::is_off_style).then(|| quote!(#[allow(non_snake_case)]));
        quote! {
            #conditions
            #allowance
            #[doc = #doc]
            #[derive(Clone, Copy, Debug)]
            #visibility struct #args<#(#parameters),*> {
                #(#members,)*
            }
        }
    }

    fn owner(&self) -> TokenStream {
        let Declaration { visibility, name, .. } = self.declaration;
        let (conditions, owner) = (self.declaration.conditions(), self.declaration.owner());
        let (args, untyped) = (self.args_in(quote!(cuda::DeviceBuffer<'a>)), self.untyped());
        let (doc, done) = (format!("[`{name}`] with a workspace of its own."), result(quote!(())));
        quote! {
            #conditions
            #[doc = #doc]
            #[derive(Debug)]
            #visibility struct #owner(::mvn_runtime::cuda::WithWorkspace);

            #conditions
            impl #owner {
                /// Checks the arguments and queues the kernel on `stream`.
                #[inline]
                pub fn launch<'a>(
                    &'a mut self,
                    stream: &::mvn_runtime::cudarc::driver::CudaStream,
                    args: #args,
                ) -> #done {
                    self.0.launch(stream, #untyped)
                }
            }
        }
    }

    /// The type of a call's `args` in one kind of memory.
    fn args_in(&self, buffer: TokenStream) -> TokenStream {
        let (args, buffer) = (self.declaration.args(), quote!(::mvn_runtime::#buffer));
        let arguments = self.fields.iter().filter_map(|field| field.argument(&buffer));
        quote!(#args<#(#arguments),*>)
    }

    /// A call's `args` as the run-time API takes them.
    fn untyped(&self) -> TokenStream {
        let (problem, name) = (&self.kernel.problem, &self.declaration.name);
        let setters = self.fields.iter().map(|field| &field.setter);
        let any_len = (problem.open_len && !needs_len(problem)).then(|| quote!(.len(1)));
        let start = if problem.formula.is_some() { quote!(of(#name::formula())) } else { quote!(new()) };
        quote!(::mvn_runtime::Args::#start #(#setters)* #any_len)
    }

    fn definition(&self) -> TokenStream {
        let Kernel { operation, layout, targets, .. } = self.kernel;
        let (norm, layout, loaded) = (operation.spell(), &layout.calls, result(quote!(Self)));
        let texts = targets.iter().map(|Embedded { sm, ptx, .. }| {
            let ptx = raw_string(ptx);
            quote!((#sm, #ptx))
        });
        let targets = targets.iter().enumerate().map(|(position, Embedded { sm, shared_bytes, .. })| {
            quote!(::mvn_runtime::__private::Embedded {
                sm: #sm,
                ptx: ::std::borrow::Cow::Borrowed(Self::PTX[#position].1),
                shared_bytes: ::std::borrow::Cow::Borrowed(&[#(#shared_bytes),*]),
            })
        });
        quote! {
            /// Each embedded module with its target (90 for sm_90), oldest first.
            pub const PTX: &'static [(::core::primitive::u32, &'static ::core::primitive::str)] = &[#(#texts),*];

            const TARGETS: &'static [::mvn_runtime::__private::Embedded] = &[#(#targets),*];

            /// The operation, in the terms of the run-time API.
            pub fn norm() -> ::mvn_runtime::Norm {
                #norm
            }

            /// The tensors, in the terms of the run-time API.
            pub fn layout() -> ::mvn_runtime::Layout {
                #layout
            }

            /// Has the driver compile the newest embedded module that the context's GPU can run.
            pub fn load(context: &::std::sync::Arc<::mvn_runtime::cudarc::driver::CudaContext>) -> #loaded {
                let problem = Self::norm().problem(&Self::layout())?;
                // SAFETY: the macro generated the targets for this very problem.
                let prepared = unsafe { ::mvn_runtime::cuda::Prepared::embedded(context, problem, Self::TARGETS) };
                prepared.map(|prepared| Self { prepared })
            }
        }
    }

    fn formula(&self) -> TokenStream {
        let Some(text) = self.kernel.problem.formula.as_ref().map(ToString::to_string) else { return quote!() };
        quote! {
            /// The formula, for the run-time API. It is parsed once, which `load` sees to before any launch.
            pub fn formula() -> &'static ::mvn_runtime::Formula {
                static FORMULA: ::mvn_runtime::__private::Kept<::mvn_runtime::Formula> =
                    ::mvn_runtime::__private::Kept::new();
                FORMULA.parsed(#text)
            }
        }
    }

    fn saved(&self) -> TokenStream {
        let spec = &self.kernel.problem.spec;
        let values = spec.has(Operand::SAVED).then(|| usize::from(spec.tensor(Operand::SAVED).fields)).into_iter();
        quote! {#(
            /// The values that `saved` has for each set.
            pub const SAVED_PER_SET: ::core::primitive::usize = #values;
        )*}
    }

    fn launches(&self) -> TokenStream {
        let (args, raw_args) = (self.args_in(quote!(cuda::DeviceBuffer<'a>)), self.args_in(quote!(cuda::RawBuffer)));
        let (untyped, done, byte) = (self.untyped(), result(quote!(())), quote!(::core::primitive::u8));
        quote! {
            /// Checks the arguments and queues the kernel on `stream`. A call that needs a workspace is refused.
            #[inline]
            pub fn launch<'a>(&self, stream: &::mvn_runtime::cudarc::driver::CudaStream, args: #args) -> #done {
                self.prepared.launch(stream, #untyped)
            }

            /// Like [`launch`](Self::launch), with a workspace of at least [`workspace_bytes`](Self::workspace_bytes).
            #[inline]
            pub fn launch_with_workspace<'a>(
                &self,
                stream: &::mvn_runtime::cudarc::driver::CudaStream,
                args: #args,
                workspace: impl ::mvn_runtime::Output<::mvn_runtime::cuda::DeviceBuffer<'a>, Element = #byte>,
            ) -> #done {
                self.prepared.launch(stream, #untyped.workspace(workspace))
            }

            /// Like [`launch`](Self::launch), on memory and a stream that cudarc does not manage.
            ///
            /// # Safety
            ///
            /// As for `mvn_runtime::cuda::Prepared::launch_raw`.
            #[inline]
            pub unsafe fn launch_raw(
                &self,
                stream: ::mvn_runtime::cudarc::driver::sys::CUstream,
                args: #raw_args,
                workspace: ::core::option::Option<::mvn_runtime::cuda::Raw<#byte>>,
            ) -> #done {
                let args = workspace.into_iter().fold(#untyped, ::mvn_runtime::Args::workspace);
                // SAFETY: the caller's promise.
                unsafe { self.prepared.launch_raw(stream, args) }
            }
        }
    }

    /// These take the sizes that the shape leaves open. Nothing in a signature depends on the planner's choice.
    fn workspace(&self) -> TokenStream {
        let (problem, owner, size) = (&self.kernel.problem, self.declaration.owner(), quote!(::core::primitive::usize));
        let (open_batch, open_len) = (problem.batch == Some(ANY), needs_len(problem));
        let parameters = [open_batch.then(|| quote!(batch: #size,)), open_len.then(|| quote!(len: #size,))];
        let given = |open: bool, size| if open { quote!(Some(#size)) } else { quote!(None) };
        let batch = given(open_batch, quote!(batch));
        let len = given(problem.open_len, if open_len { quote!(len) } else { quote!(1) });
        let sizes = quote!(::core::option::Option::#batch, ::core::option::Option::#len);
        let (bytes, owned) = (result(size), result(quote!(#owner)));
        quote! {
            /// The bytes of workspace that a call needs, which is mostly 0. They also serve smaller sizes.
            pub fn workspace_bytes(&self, #(#parameters)*) -> #bytes {
                self.prepared.workspace_bytes(#sizes)
            }

            /// Allocates [`workspace_bytes`](Self::workspace_bytes), and keeps them with the kernel.
            pub fn with_workspace(
                self,
                stream: &::std::sync::Arc<::mvn_runtime::cudarc::driver::CudaStream>,
                #(#parameters)*
            ) -> #owned {
                self.prepared.with_workspace_for(stream, #sizes).map(#owner)
            }
        }
    }

    fn on_host(&self) -> TokenStream {
        let (args, untyped) = (self.args_in(quote!(HostBuffer<'a>)), self.untyped());
        let (done, report) = (result(quote!(())), result(quote!(::mvn_runtime::sim::Report)));
        let prepared = result(quote!(::mvn_runtime::cpu::Prepared));
        quote! {
            /// Runs the same operation on host slices. It needs no GPU and no driver.
            pub fn run_on_cpu<'a>(args: #args) -> #done {
                static PREPARED: ::mvn_runtime::__private::Kept<#prepared> = ::mvn_runtime::__private::Kept::new();
                PREPARED.prepared(Self::norm, Self::layout)?.run(#untyped)
            }

            /// Runs and checks, on host slices, the kernels that the modelled GPU would load.
            pub fn simulate<'a>(simulator: &::mvn_runtime::Simulator, args: #args) -> #report {
                simulator.embedded(Self::norm().problem(&Self::layout())?, Self::TARGETS)?.run(#untyped)
            }
        }
    }
}

/// A debug build runs the macro unoptimized, and would be slow to escape megabytes of PTX.
fn raw_string(ptx: &str) -> TokenStream {
    let literal: proc_macro::TokenStream = format!("r\"{ptx}\"").parse().expect("PTX has no quotation mark");
    literal.into()
}
