//! Global memory: named buffers, of which only the touched pages exist.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Formatter};
use std::ops::Range;

use crate::cells::{ByteSet, Cells, check_bounds};
use crate::fault::{Checked, FaultKind, Violation};
use crate::origin::Origin;
use crate::race::{Access, History};

const PAGE: u64 = 4096;

/// Each buffer starts in the middle of its own stretch of this many addresses, so a stray access still names it.
const STRETCH: u64 = 1 << 44;

/// The global loads and stores of one buffer, each thread's counted separately.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many loads there were of each width in bytes.
    pub loads: BTreeMap<u32, u64>,
    /// How many stores there were of each width in bytes.
    pub stores: BTreeMap<u32, u64>,
}

impl Traffic {
    /// The bytes of all loads.
    pub fn bytes_loaded(&self) -> u64 {
        total_bytes(&self.loads)
    }

    /// The bytes of all stores.
    pub fn bytes_stored(&self) -> u64 {
        total_bytes(&self.stores)
    }
}

fn total_bytes(counts: &BTreeMap<u32, u64>) -> u64 {
    counts.iter().map(|(&width, count)| u64::from(width) * count).sum()
}

/// Global memory. It is sparse, so a buffer may be far larger than the host's memory if little of it is touched.
///
/// The host's methods panic on bytes outside a buffer.
#[derive(Debug, Default)]
pub struct Memory {
    buffers: Vec<Buffer>,
}

impl Memory {
    /// Memory with no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the address of a new unwritten buffer: `misalignment` past a multiple of 256, and far from every other.
    pub fn allocate(&mut self, name: &str, bytes: u64, misalignment: u64) -> u64 {
        self.add(name, bytes, misalignment, None)
    }

    /// Like [`allocate`](Self::allocate), but the buffer holds what `contents(byte_offset, piece)` fills in on first
    /// touch. Pieces end where the buffer does or at addresses that are multiples of 4096, so none splits an element.
    pub fn allocate_with(
        &mut self,
        name: &str,
        bytes: u64,
        misalignment: u64,
        contents: impl Fn(u64, &mut [u8]) + Send + Sync + 'static,
    ) -> u64 {
        self.add(name, bytes, misalignment, Some(Box::new(contents)))
    }

    /// Writes from the host.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let index = self.holding(address, bytes.len());
        for (number, offset, piece) in pieces(address, bytes.len()) {
            let cells = &mut self.buffers[index].touch(number).cells;
            cells.written.insert(offset, piece.len());
            cells.bytes[offset..][..piece.len()].copy_from_slice(&bytes[piece]);
        }
    }

    /// Reads from the host, and leaves `into` alone where memory is unwritten.
    pub fn read(&self, address: u64, into: &mut [u8]) {
        let buffer = &self.buffers[self.holding(address, into.len())];
        for (number, offset, piece) in pieces(address, into.len()) {
            let Page { cells, .. } = match buffer.slots.get(&number) {
                Some(&slot) => &buffer.pages[slot],
                None => &buffer.fresh_page(number),
            };
            for (offset, byte) in (offset..).zip(&mut into[piece]) {
                if cells.written.contains(offset) {
                    *byte = cells.bytes[offset];
                }
            }
        }
    }

    /// The byte offsets that kernels stored to in the buffer at `address`, merged and in order.
    pub fn stored_ranges(&self, address: u64) -> Vec<Range<u64>> {
        let buffer = &self.buffers[self.holding(address, 0)];
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (number, &slot) in &buffer.slots {
            for offset in (0..PAGE).filter(|&offset| buffer.pages[slot].stored.contains(offset as usize)) {
                let byte = number * PAGE + offset - buffer.start;
                match ranges.last_mut() {
                    Some(last) if last.end == byte => last.end += 1,
                    _ => ranges.push(byte..byte + 1),
                }
            }
        }
        ranges
    }

    /// The traffic of the buffer at `address`, over all launches.
    pub fn traffic(&self, address: u64) -> Traffic {
        let buffer = &self.buffers[self.holding(address, 0)];
        let by_width = |counts: Counts| (0..).map(|log| 1 << log).zip(counts).filter(|entry| entry.1 > 0).collect();
        Traffic { loads: by_width(buffer.loads), stores: by_width(buffer.stores) }
    }

    fn add(&mut self, name: &str, len: u64, misalignment: u64, contents: Option<Contents>) -> u64 {
        assert!(len.saturating_add(misalignment) < STRETCH / 2, "`{name}` is too large to simulate");
        let start = (self.buffers.len() as u64 + 1) * STRETCH + STRETCH / 2 + misalignment;
        self.buffers.push(Buffer { name: name.to_owned(), start, len, contents, ..Buffer::default() });
        start
    }

    fn nearest(&self, address: u64) -> Option<usize> {
        ((address / STRETCH) as usize).checked_sub(1).filter(|&index| index < self.buffers.len())
    }

    fn holding(&self, address: u64, len: usize) -> usize {
        let holds = |buffer: &Buffer| address >= buffer.start && address + len as u64 <= buffer.start + buffer.len;
        let index = self.nearest(address).filter(|&index| holds(&self.buffers[index]));
        index.unwrap_or_else(|| panic!("no buffer holds {len} bytes at {address:#x}"))
    }

    /// The buffer that holds all of a kernel's access.
    pub(crate) fn locate(&mut self, address: u64, access: &Access) -> Checked<&mut Buffer> {
        let Some(index) = self.nearest(address) else {
            return Err(Violation::new(
                FaultKind::OutOfBounds,
                access.origin,
                format!("no buffer is near {address:#x}"),
            ));
        };
        let buffer = &mut self.buffers[index];
        let offset = address.wrapping_sub(buffer.start) as i64;
        check_bounds(offset, buffer.len, access).map_err(|violation| violation.at_byte(offset, &buffer.name))?;
        Ok(buffer)
    }

    /// What the tables of pages take when they next double.
    pub(crate) fn table_bytes(&self) -> usize {
        self.buffers.iter().map(|buffer| 2 * buffer.pages.len() * size_of::<Page>()).sum()
    }

    /// Orders every access so far before those of the next launch.
    pub(crate) fn end_launch(&mut self) {
        self.histories().for_each(|history| *history = History::default());
    }

    /// Marks the accesses that this `phase` of the grid's barrier orders.
    pub(crate) fn release(&mut self, phase: u16, is_before_arrival: &impl Fn(Origin) -> bool) {
        self.histories().for_each(|history| history.release(phase, is_before_arrival));
    }

    fn histories(&mut self) -> impl Iterator<Item = &mut History> {
        self.buffers.iter_mut().flat_map(|buffer| &mut buffer.pages).map(|page| &mut page.cells.history)
    }
}

/// Cuts `len` bytes at page boundaries into: the page's number, the offset in it, and the range within the `len`.
fn pieces(address: u64, len: usize) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
    let end = address + len as u64;
    (address / PAGE..end.div_ceil(PAGE)).map(move |number| {
        let (from, to) = (address.max(number * PAGE), end.min((number + 1) * PAGE));
        (number, (from % PAGE) as usize, (from - address) as usize..(to - address) as usize)
    })
}

type Contents = Box<dyn Fn(u64, &mut [u8]) + Send + Sync>;

/// Accesses by the logarithm of their width.
type Counts = [u64; 5];

struct Page {
    cells: Cells,
    /// What kernels wrote, as opposed to the host.
    stored: ByteSet,
}

#[derive(Default)]
pub(crate) struct Buffer {
    name: String,
    start: u64,
    len: u64,
    contents: Option<Contents>,
    pages: Vec<Page>,
    /// Where each touched page lies in `pages`, by its address over [`PAGE`].
    slots: BTreeMap<u64, usize>,
    /// The entry of `slots` last used, since neighbouring lanes mostly share a page. No buffer reaches page 0.
    recent: (u64, usize),
    loads: Counts,
    stores: Counts,
}

impl Buffer {
    /// Checks and counts a kernel's access that is in bounds, and gives the bytes for it to read or write.
    pub fn access(&mut self, address: u64, access: &Access) -> Checked<&mut [u8]> {
        let offset = (address % PAGE) as usize;
        self.touch(address / PAGE);
        let page = &mut self.pages[self.recent.1];
        let placed = |violation: Violation| violation.at_byte((address - self.start) as i64, &self.name);
        let bytes = page.cells.access(offset, access).map_err(placed)?;
        if access.action.reads() {
            self.loads[access.width.ilog2() as usize] += 1;
        } else {
            self.stores[access.width.ilog2() as usize] += 1;
            page.stored.insert(offset, bytes.len());
        }
        Ok(bytes)
    }

    fn touch(&mut self, number: u64) -> &mut Page {
        if self.recent.0 != number {
            let slot = *self.slots.entry(number).or_insert(self.pages.len());
            if slot == self.pages.len() {
                self.pages.push(self.fresh_page(number));
            }
            self.recent = (number, slot);
        }
        &mut self.pages[self.recent.1]
    }

    fn fresh_page(&self, number: u64) -> Page {
        let mut cells = Cells::unwritten(PAGE as usize);
        if let Some(contents) = &self.contents {
            let (from, to) = (self.start.max(number * PAGE), (self.start + self.len).min((number + 1) * PAGE));
            let (offset, len) = ((from % PAGE) as usize, (to - from) as usize);
            contents(from - self.start, &mut cells.bytes[offset..][..len]);
            cells.written.insert(offset, len);
        }
        Page { cells, stored: ByteSet::empty(PAGE as usize) }
    }
}

impl Debug for Buffer {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {} bytes at {:#x}", self.name, self.len, self.start)
    }
}
