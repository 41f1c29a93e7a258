//! Adds up the rows of the subtotals. A block takes a few columns of one gradient.

use crate::MAX_SPAN;
use crate::parts::{self, Accumulator, Context, Packed, sum_rows};
use crate::ptx::Special;
use crate::schedule::Slot;

pub(super) fn total<'k>(cx: &'k Context<'k>, columns: u64, rows: u64) {
    let (k, planes, batch) = (cx.k, cx.spec.summed().count() as u64, u64::from(cx.schedule.vectors));
    let (width, height) = (cx.number(Slot::SubtotalColumns, MAX_SPAN), cx.number(Slot::SubtotalRows, MAX_SPAN));
    let (plane, column) = (k.special_index(Special::BlockY, planes - 1), cx.block * columns + cx.thread % columns);
    let (top, in_range) = (cx.pointer(Slot::Subtotals) + (plane * width + column) * 4, column.less_than(width));
    cx.await_prior_launch();

    k.section("total");
    let accumulator = Accumulator::compensated(k);
    let sum = k.count_to(height.div_ceil(rows * batch), |turn| {
        let read = |position| {
            let row = turn * (rows * batch) + cx.thread / columns + position * rows;
            (top + row * (width * (planes * 4))).load(4, in_range & row.less_than(height))[0].as_f32()
        };
        accumulator.add(parts::total(&(0..batch).map(read).collect::<Vec<_>>()))
    });
    for summed in sum_rows(cx, &[sum], columns, rows) {
        for (position, output) in (0..).zip(cx.spec.summed()) {
            let (value, own) = (
                Packed::round(cx.dtype(output), &[summed.sum]),
                plane.less_than(position + 1) & !plane.less_than(position),
            );
            (cx.element(output, &[]) + column * value.bytes()).store(
                value.bytes(),
                &value.words,
                summed.live & in_range & own,
            );
        }
    }
}
