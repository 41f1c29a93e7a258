//! A stretch of checked memory: a page of a buffer, or a block's shared memory.

use crate::fault::{Checked, FaultKind, Violation};
use crate::race::{Access, GRANULE, History};

/// One bit for each byte.
pub(crate) struct ByteSet(Vec<u16>);

impl ByteSet {
    pub fn empty(bytes: usize) -> Self {
        Self(vec![0; bytes.div_ceil(GRANULE)])
    }

    pub fn contains(&self, offset: usize) -> bool {
        self.0[offset / GRANULE] & mask(offset, 1) != 0
    }

    pub fn insert(&mut self, mut offset: usize, len: usize) {
        let end = offset + len;
        while offset < end {
            let width = (GRANULE - offset % GRANULE).min(end - offset);
            self.0[offset / GRANULE] |= mask(offset, width);
            offset += width;
        }
    }
}

/// The bits of `width` bytes that lie within one granule.
fn mask(offset: usize, width: usize) -> u16 {
    (u16::MAX >> (GRANULE - width)) << (offset % GRANULE)
}

pub(crate) struct Cells {
    pub bytes: Vec<u8>,
    pub written: ByteSet,
    pub history: History,
}

impl Cells {
    pub fn unwritten(len: usize) -> Self {
        Self { bytes: vec![0; len], written: ByteSet::empty(len), history: History::default() }
    }

    /// Checks an access that is in bounds, and gives the bytes for it to read or write.
    pub fn access(&mut self, offset: usize, access: &Access) -> Checked<&mut [u8]> {
        let width = access.width as usize;
        if offset & (width - 1) != 0 {
            let detail = format!("the address is no multiple of {width}");
            return Err(Violation::new(FaultKind::Misaligned, access.origin, detail));
        }
        let (granule, bytes) = (offset / GRANULE, mask(offset, width));
        self.history.admit(granule, bytes, access)?;
        let written = &mut self.written.0[granule];
        if access.action.reads() && bytes & !*written != 0 {
            let detail = format!("{} of the {width} bytes read hold nothing", (bytes & !*written).count_ones());
            return Err(Violation::new(FaultKind::UnwrittenMemory, access.origin, detail));
        }
        *written |= bytes;
        Ok(&mut self.bytes[offset..offset + width])
    }
}

/// Checks that an access at `offset` lies within `len` bytes.
pub(crate) fn check_bounds(offset: i64, len: u64, access: &Access) -> Checked {
    if offset < 0 || offset as u64 + u64::from(access.width) > len {
        let detail = format!("a {}-byte access leaves the {len} bytes that there are", access.width);
        return Err(Violation::new(FaultKind::OutOfBounds, access.origin, detail));
    }
    Ok(())
}
