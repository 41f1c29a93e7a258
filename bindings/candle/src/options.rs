//! The options of a layer, and the formula that they spell.

use std::sync::Arc;

use candle_core::{Error, Result, bail};
use mvn_runtime::{Activation, DType, Formula};

use crate::cache::Cache;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Options {
    pub mean: bool,
    /// The bits of an f32.
    pub scale_offset: u32,
    pub round_before_scale: bool,
    pub activation: Option<Activation>,
}

/// The inputs that a call has, with the types that the text must name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Operands {
    pub x: DType,
    pub residual: Option<DType>,
    pub has_scale: bool,
    pub has_bias: bool,
}

static SPELLED: Cache<(Options, Operands), Formula> = Cache::new();

impl Options {
    /// Its inputs are x and those of residual, scale, bias and alpha that there are, in that order. It gives y last.
    pub fn formula(self, operands: Operands) -> Result<Arc<Formula>> {
        SPELLED.get(&(self, operands), || self.spell(operands)?.parse().map_err(Error::wrap))
    }

    fn spell(self, Operands { x, residual, has_scale, has_bias }: Operands) -> Result<String> {
        let (sum, values) = match residual {
            Some(dtype) => (format!("sum = (x + residual) as {dtype}; "), "sum"),
            None => (String::new(), "x"),
        };
        let mut y = format!("{}({values})", if self.mean { "norm" } else { "rms" });
        if self.round_before_scale {
            y += &format!(" as {x}");
        }
        match (has_scale, f32::from_bits(self.scale_offset)) {
            (_, offset) if !offset.is_finite() => bail!("scale_offset is {offset}; use a number that is finite"),
            (false, 0.0) => {}
            (false, _) => bail!("scale_offset needs a scale to be added to"),
            (true, 0.0) => y += " * scale",
            (true, offset) => y += &format!(" * (scale + {offset:?})"),
        }
        if has_bias {
            y += " + bias";
        }
        if let Some(activation) = self.activation {
            let alpha = if activation.default_alpha().is_some() { ", alpha" } else { "" };
            y = format!("{}({y}{alpha})", activation.name().replace('-', "_"));
        }
        Ok(format!("{sum}y = {y}"))
    }
}
