//! Each choice that adds to a kernel.

use mvn_runtime::{Activation, DType, Layout};

use crate::Case;

type Change = fn(Case) -> Case;

/// One choice.
#[derive(Clone, Copy)]
pub struct Feature {
    /// Its name in a table.
    pub name: &'static str,
    /// Gives a case that lacks only this.
    pub off: Change,
    /// Adds it to such a case.
    pub on: Change,
    /// The parameters that it brings.
    pub params: &'static [&'static str],
    /// The start of an instruction that it uses, and that a kernel without it has fewer of.
    pub instruction: &'static str,
}

impl Feature {
    /// `case` with the feature on.
    pub fn apply(&self, case: Case) -> Case {
        Case { name: format!("{} + {}", case.name, self.name), ..(self.on)((self.off)(case)) }
    }
}

fn activate(case: Case, activation: Activation) -> Case {
    case.norm(|norm| norm.activation(activation))
}

fn quantize(case: Case, dtype: DType) -> Case {
    case.layout(|layout| layout.y(dtype).out_scale())
}

/// All of them.
#[rustfmt::skip]
pub fn features() -> Vec<Feature> {
    let after = |off, name, params, instruction, on| Feature { name, off, on, params, instruction };
    let feature = |name, params, instruction, on| after(|case| case, name, params, instruction, on);
    vec![
        after(Case::rms, "mean", &[], "sub.rn.f32", |case| case.norm(|norm| norm.mean(true))),
        after(|case| case.norm(|norm| norm.variance(false)), "variance", &["epsilon"], "sqrt", |case| {
            case.norm(|norm| norm.variance(true))
        }),
        feature("scale", &["scale"], "ld.global", Case::scale),
        feature("bias", &["bias"], "ld.global", Case::bias),
        after(Case::scale, "scale-offset", &[], "add.rn.f32", |case| case.norm(|norm| norm.scale_offset(1.0))),
        after(Case::scale, "round-before-scale", &[], "cvt.rn", |case| case.norm(|norm| norm.round_before_scale(true))),
        feature("residual", &["residual"], "ld.global", Case::residual),
        after(Case::residual, "sum", &["sum"], "st.global", |case| {
            let dtype = case.dtype;
            case.layout(|layout| layout.sum(dtype))
        }),
        feature("saved-mean", &["mean"], "st.global", |case| case.layout(Layout::mean)),
        feature("saved-rstd", &["rstd"], "st.global", |case| case.layout(Layout::rstd)),
        feature("nan-to-zero", &[], "setp.nan", |case| case.norm(|norm| norm.nan_to_zero(true))),
        feature("relu", &[], "selp", |case| activate(case, Activation::Relu)),
        feature("leaky-relu", &["alpha"], "selp", |case| activate(case, Activation::LeakyRelu)),
        feature("elu", &["alpha"], "ex2", |case| activate(case, Activation::Elu)),
        feature("silu", &[], "tanh", |case| activate(case, Activation::Silu)),
        feature("gelu", &[], "ex2", |case| activate(case, Activation::Gelu)),
        feature("gelu-tanh", &[], "tanh", |case| activate(case, Activation::GeluTanh)),
        feature("sigmoid", &[], "ex2", |case| activate(case, Activation::Sigmoid)),
        feature("tanh", &[], "ex2", |case| activate(case, Activation::Tanh)),
        feature("f8e4m3", &["out_scale"], "cvt.rn.satfinite", |case| quantize(case, DType::F8E4M3)),
        feature("f8e5m2", &["out_scale"], "cvt.rn.satfinite", |case| quantize(case, DType::F8E5M2)),
        feature("i8", &["out_scale"], "cvt.rni", |case| quantize(case, DType::I8)),
        feature("row-scale", &["row_scale"], "abs", |case| case.layout(|layout| layout.y(DType::I8))),
    ]
}
