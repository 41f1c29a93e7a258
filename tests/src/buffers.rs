//! A call's memory on the host, with poison in its gaps, round its ends and in its outputs.

use std::collections::BTreeMap;
use std::ops::Range;

use mvn_runtime::{Args, DType, HostBuffer, Role, Step};

use crate::{Case, Walks, gradient, number};

/// A multiple of every alignment that a kernel asks about.
const GUARD_BYTES: usize = 256;

/// One tensor between its guards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The role that it is passed under: the input's, if it is used in place.
    pub role: Role,
    /// The elements' type.
    pub dtype: DType,
    /// The tensor's place among the bytes.
    pub range: Range<usize>,
    aligned: Vec<u128>,
}

impl Buffer {
    /// For `span` elements, which start `shift` elements past an aligned address.
    pub(crate) fn poisoned(role: Role, dtype: DType, shift: usize, span: usize) -> Self {
        let start = GUARD_BYTES + shift * dtype.bytes() % size_of::<u128>();
        let range = start..start + span * dtype.bytes();
        let aligned = vec![u128::from_le_bytes([Self::poison(role, dtype); 16]); (range.end + GUARD_BYTES) / 16];
        Self { role, dtype, range, aligned }
    }

    /// Finds a byte that differs from `before`, and is no part of the elements at the offsets that are `written`.
    pub(crate) fn stray_write(&self, before: &Self, written: impl Iterator<Item = usize>) -> Option<isize> {
        let (mut restored, size) = (self.clone(), self.dtype.bytes());
        let (old, new) = (before.bytes(), restored.bytes_mut());
        for offset in written {
            new[offset * size..][..size].copy_from_slice(&old[offset * size..][..size]);
        }
        let byte = restored.whole().iter().zip(before.whole()).position(|(new, old)| new != old)?;
        Some(byte as isize - self.range.start as isize)
    }

    /// NaN for an input, so that a stray read shows. An output may rightly be NaN, so it gets an absurd number.
    pub fn poison(role: Role, dtype: DType) -> u8 {
        match dtype {
            DType::I8 => 0x80,
            _ if role.is_output() => 0xfb,
            _ => 0xff,
        }
    }

    /// The tensor and its guards.
    pub fn whole(&self) -> &[u8] {
        bytemuck::cast_slice(&self.aligned)
    }

    /// The tensor and its guards.
    pub fn whole_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.aligned)
    }

    /// The tensor.
    pub fn bytes(&self) -> &[u8] {
        &self.whole()[self.range.clone()]
    }

    /// The tensor.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let range = self.range.clone();
        &mut self.whole_mut()[range]
    }

    /// The element at `offset`.
    pub fn value(&self, offset: usize) -> f64 {
        number::read(self.dtype, self.bytes(), offset)
    }

    /// Every element, gaps included.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        (0..self.range.len() / self.dtype.bytes()).map(|offset| self.value(offset))
    }
}

/// All the buffers of a call. One that is used in place stands under its output's role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffers(pub BTreeMap<Role, Buffer>);

impl Buffers {
    /// The buffers as they are before the call.
    pub fn new(case: &Case) -> Self {
        let mut buffers = BTreeMap::new();
        // Inputs come first, so an output that overwrites one finds its buffer made.
        for (role, walk) in case.walks() {
            let poisoned = || Buffer::poisoned(role, walk.dtype, walk.shift, walk.span());
            let buffer = buffers.entry(case.holder(role)).or_insert_with(poisoned);
            if !role.is_output() {
                let (data, bytes) = (case.contents(role), buffer.bytes_mut());
                walk.places().for_each(|at| number::write(walk.dtype, bytes, at.offset, data.at(at)));
            }
        }
        let mut buffers = Self(buffers);
        if case.step == Step::Backward {
            buffers.save_statistics(case);
        }
        buffers
    }

    /// Gives the backward step the statistics of its own x.
    fn save_statistics(&mut self, case: &Case) {
        let walks = case.walks();
        for set in 0..walks[&Role::X].sets {
            for (role, value) in gradient::saved(case, &walks, set, &|role, offset| Some(self.0[&role].value(offset))) {
                if let Some(buffer) = self.0.get_mut(&role) {
                    number::write(buffer.dtype, buffer.bytes_mut(), set, value);
                }
            }
        }
    }

    /// The arguments of a call on the host.
    pub fn args(&mut self, case: &Case) -> Args<HostBuffer<'_>> {
        self.0.iter_mut().fold(case.args(), |args, (holder, buffer)| match holder.is_output() {
            true => args.output_bytes(buffer.role, buffer.dtype, buffer.bytes_mut()),
            false => args.input_bytes(buffer.role, buffer.dtype, buffer.bytes()),
        })
    }

    /// Finds a byte that differs from `before` and is no part of an output's element.
    pub(crate) fn stray_write(&self, before: &Self, walks: &Walks) -> Option<(Role, isize)> {
        self.0.iter().find_map(|(&role, after)| {
            let written = walks[&role].offsets().take_while(|_| role.is_output());
            Some((role, after.stray_write(&before.0[&role], written)?))
        })
    }

    /// Whether the two hold the same bits, NaN payloads aside.
    pub fn same_bits(&self, other: &Self) -> crate::Verdict {
        for ((role, ours), theirs) in self.0.iter().zip(other.0.values()).filter(|((_, a), b)| a != b) {
            let differ = |(_, (a, b)): &(usize, (f64, f64))| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
            if let Some((offset, (a, b))) = ours.values().zip(theirs.values()).enumerate().find(differ) {
                return Err(format!("{role}[{offset}] is {a:e} against {b:e}"));
            }
        }
        Ok(())
    }
}
