//! Finds the token behind each mistake that the generator reports.

use mvn_codegen::{Flaw, SpecError};

use crate::inputs;
use crate::keys::Keys;

pub fn blame(keys: &Keys, error: &SpecError) -> syn::Error {
    let on = |suspects: &[&str]| keys.error(suspects, error);
    match *error {
        SpecError::Formula(ref mistake) => {
            keys.written.as_ref().map_or_else(|| on(&[]), |written| written.error(mistake.range(), mistake.message()))
        }
        SpecError::Tensor { ref name, flaw: Flaw::StrideCount { .. } | Flaw::SelfOverlap | Flaw::Dense } => {
            on(&[&format!("{name}_strides"), "in_place"])
        }
        SpecError::Tensor { ref name, flaw: Flaw::TooLarge } => {
            on(&[&format!("{name}_strides"), "shape", "len", "inputs"])
        }
        SpecError::Tensor { ref name, flaw: Flaw::NoGradient { .. } } => on(&[&format!("d{name}")]),
        SpecError::Tensor { ref name, ref flaw } => inputs::blame(keys, name, flaw).unwrap_or_else(|| on(&["formula"])),
        SpecError::NoAxes | SpecError::AxisRepeated { .. } => on(&["axes"]),
        SpecError::AxisOutOfRange { .. } | SpecError::ChannelAxisIsBatch => {
            on(&["axes", "channel_axis", "shape", "inputs"])
        }
        SpecError::Groups { .. } => on(&["groups"]),
        SpecError::Broadcast { role, .. } => on(&[role.name()]),
        SpecError::StrideCount { role, .. } | SpecError::StridesNotTaken { role } | SpecError::SelfOverlap { role } => {
            on(&[&format!("{role}_strides"), "in_place"])
        }
        SpecError::TooLarge { role } => on(&[&format!("{role}_strides"), "shape", "len"]),
        SpecError::OpenSize { .. } if keys.get("shape").is_none() => {
            keys.error(&["axes", "len", "norm", "groups", "inputs"], format!("{error}; add a `shape`"))
        }
        SpecError::Rank { .. } | SpecError::OpenSize { .. } => on(&["shape", "inputs"]),
        SpecError::Block { .. } => on(&["block"]),
        SpecError::ScaleOffset { .. } => on(&["scale_offset"]),
        SpecError::Needs { needs, .. } if needs.contains("out_scale") => {
            keys.error(&["out_scale", "out_dtype"], format!("{error}; write `out_scale: given`"))
        }
        SpecError::Needs { feature: "the backward step", .. } if keys.written.is_some() => {
            let message =
                "the backward step reads the gradient of an output and writes that of an input; keep one of each";
            keys.error(&["step"], message)
        }
        SpecError::Needs { feature: "a gradient", .. } => on(&["step", "saved", "formula"]),
        SpecError::Needs { feature: "the backward step", needs } if needs.contains("dx") => {
            keys.error(&["dx"], "the backward step has no gradient left to write; keep `dx`, `dscale` or `dbias`")
        }
        SpecError::Needs { feature: "the backward step", .. } => on(&["out_dtype"]),
        SpecError::Needs { feature: "a formula", .. } => on(&["shape", "inputs"]),
        // The other features go by their keys' names, but for a merge.
        SpecError::Needs { feature, .. } => on(&[feature, "step"]),
        SpecError::OldGpu { feature, needs, .. } => {
            keys.error(&["arch"], format!("{feature} needs sm_{needs} or later; remove older targets from `arch`"))
        }
        _ => on(&[]),
    }
}
