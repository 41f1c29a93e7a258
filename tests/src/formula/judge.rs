//! Holds a formula's outputs against the oracle.

use mvn_runtime::DType;

use super::bounds::Bounds;
use super::buffers::Memory;
use super::case::{FormulaCase, SAVED};
use super::oracle;
use crate::Verdict;
use crate::number::ulp;

/// How sharp a verdict was. Each figure counts an output's value once for each element that shares it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tightness {
    /// All that were judged.
    pub values: usize,
    /// Those that had to be finite, and within a step of their type or 2⁻¹² of 1 + their magnitude.
    pub tight: usize,
    /// Those that had to be NaN.
    pub nan: usize,
}

/// Judges every output, and that nothing else was written.
pub fn judge(case: &FormulaCase, before: &Memory, after: &Memory) -> Result<Tightness, String> {
    wrote_only_its_results(case, before, after)?;
    let inputs: Vec<_> = (0..case.inputs.len()).map(|input| case.input_values(input, before)).collect();
    let mut tightness = Tightness::default();
    for (output, bounds) in case.outputs.iter().zip(oracle::outputs(case, &inputs)) {
        let buffer = after.buffer(&output.name);
        for (at, (offset, bounds)) in case.output_offsets(output).into_iter().zip(bounds).enumerate() {
            let got = buffer.value(offset);
            if !bounds.admits(got) {
                let read: Vec<_> = inputs.iter().map(|values| values[at] as f32).collect();
                return Err(format!("{} at element {at} is {got:e}, not {bounds}; inputs {read:?}", output.name));
            }
            tightness.values += 1;
            tightness.tight += usize::from(is_tight(bounds, buffer.dtype));
            tightness.nan += usize::from(!bounds.has_numbers());
        }
    }
    Ok(tightness)
}

pub(super) fn wrote_only_its_results(case: &FormulaCase, before: &Memory, after: &Memory) -> Verdict {
    let results = case.results();
    for (old, new) in before.regions.iter().zip(&after.regions) {
        let offsets = results.iter().filter(|(name, _)| *name == new.name).flat_map(|(_, offsets)| offsets).copied();
        let saved = if new.is_output && new.name == SAVED { new.buffer.values().count() } else { 0 };
        if let Some(byte) = new.buffer.stray_write(&old.buffer, offsets.chain(0..saved)) {
            return Err(format!("byte {byte} of {} was written, and is no element of an output", new.name));
        }
    }
    Ok(())
}

fn is_tight(bounds: Bounds, dtype: DType) -> bool {
    let allowed = ulp(dtype, bounds.magnitude()).max((1.0 + bounds.magnitude()) / 4096.0);
    bounds.is_finite() && bounds.high - bounds.low <= allowed
}
