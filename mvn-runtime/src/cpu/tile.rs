//! A *tile* is the box of elements that a pass reads and writes at a time. Loops see it as rows of f32, and go
//! through it in *strips*, whose values stay in the first cache from one loop to the next.

use std::ops;

use mvn_codegen::DType;

use super::floats::Floats;
use super::region::{Along, Range, Region};
use super::tensor::View;
use super::vector::Sheet;
use super::walk::Walk;

/// The elements that one turn of an unrolled vector loop takes.
const SHORTEST_ROW: usize = 32;

/// The elements of a strip, unless it must be longer.
const STRIP: usize = 2048;

/// A region as rows.
pub(super) struct Tile<'a> {
    region: &'a Region,
    /// The ranges that lead from row to row.
    down: &'a [Range],
    /// The ranges of a row: as few as fill a vector loop, so that most broadcasts run wholly along or across it.
    across: &'a [Range],
    row_len: usize,
    rows: usize,
}

impl<'a> Tile<'a> {
    #[inline]
    pub fn of(region: &'a Region) -> Self {
        let (mut outer, mut row_len) = (region.ranges().len(), 1);
        while outer > 0 && row_len < SHORTEST_ROW {
            outer -= 1;
            row_len *= region.ranges()[outer].len;
        }
        let (down, across) = region.ranges().split_at(outer);
        Self { region, down, across, row_len, rows: down.iter().map(|range| range.len).product() }
    }

    pub fn as_one_strip(&self) -> Strip {
        Strip { row: 0, column: 0, row_len: self.row_len, numbers: 0..self.region.size(Along::All) }
    }

    /// Visits whole rows, or parts of one, which are cut at multiples of `grain` if those fit the rows.
    pub fn for_each_strip(&self, grain: usize, mut visit: impl FnMut(&Strip)) {
        let Self { row_len, rows, .. } = *self;
        let unit = if row_len > STRIP { grain } else { grain.max(row_len) };
        let size = (STRIP / unit).max(1) * unit;
        let (height, width) = ((size / row_len).max(1), size.min(row_len));
        let (mut row, mut column, mut done) = (0, 0, 0);
        while row < rows {
            let (height, width) = (height.min(rows - row), width.min(row_len - column));
            visit(&Strip { row, column, row_len: width, numbers: done..done + height * width });
            done += height * width;
            (row, column) = if column + width < row_len { (row, column + width) } else { (row + height, 0) };
        }
    }
}

/// Elements that follow each other in a tile.
pub(super) struct Strip {
    row: usize,
    column: usize,
    pub row_len: usize,
    pub numbers: ops::Range<usize>,
}

impl Strip {
    /// A tile's sheet from the start of this strip on.
    #[inline(always)]
    pub fn of<'a>(&self, sheet: Sheet<'a>) -> Sheet<'a> {
        Sheet { values: &sheet.row(self.row)[if sheet.is_splat { 0 } else { self.column }..], ..sheet }
    }
}

/// A tile of one tensor.
pub(super) enum Loaded<'a> {
    Floats(Sheet<'a>),
    /// Adjacent elements of another type, from this offset on. They are widened a strip at a time.
    Narrow(View<'a>, usize),
}

/// Reads tiles of one tensor: where they lie if their rows are evenly spaced, and else into a copy.
#[derive(Default)]
pub(super) struct Reader {
    copy: Floats,
    /// What the copy was made of. A broadcast tensor gives the same one over and over.
    copied: Option<Walk>,
}

impl Reader {
    /// A sheet that `is_dense` has its broadcasts spread out.
    pub fn load<'a>(&'a mut self, tensor: View<'a>, tile: &Tile, is_dense: bool) -> Loaded<'a> {
        let (placement, first) = (tensor.placement, tensor.placement.first(tile.region));
        let (down, across) = match placement.stride(tile.region.ranges()) {
            Some(1) if tensor.dtype != DType::F32 => return Loaded::Narrow(tensor, first),
            Some(1) => (Some(tile.row_len), Some(1)),
            _ if is_dense => (None, None),
            _ => (placement.stride(tile.down), placement.stride(tile.across)),
        };
        let is_splat = across == Some(0);
        if let (DType::F32, Some(pitch), Some(0 | 1)) = (tensor.dtype, down, across) {
            return Loaded::Floats(Sheet { values: &tensor.elements()[first..], pitch, is_splat });
        }

        let (width, along_row) = if is_splat { (1, &[][..]) } else { (tile.row_len, tile.across) };
        let (pitch, rows, by_row) = if down == Some(0) { (0, 1, &[][..]) } else { (width, tile.rows, tile.down) };
        let walk = placement.walk_from(first, by_row.iter().chain(along_row));
        if self.copied.as_ref() != Some(&walk) {
            tensor.gather(&walk, self.copy.resized(rows * width));
            self.copied = Some(walk);
        }
        Loaded::Floats(Sheet { values: &self.copy, pitch, is_splat })
    }

    /// Makes it fit for another tensor.
    pub fn forget(&mut self) {
        self.copied = None;
    }
}
