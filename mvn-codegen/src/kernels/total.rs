//! Adds up the rows of the subtotals. A block takes a few columns of one gradient.

use crate::MAX_SPAN;
use crate::parts::{self, Accumulator, Context, Packed, sum_rows};
use crate::ptx::Special;
use crate::schedule::Slot;

pub(super) fn total<'k>(cx: &'k Context<'k>, columns: u64, rows: u64) {
    let (k, outputs, batch) = (cx.k, cx.spec.summed(), u64::from(cx.schedule.vectors));
    let (width, height) = (cx.number(Slot::SubtotalColumns, MAX_SPAN), cx.number(Slot::SubtotalRows, MAX_SPAN));
    let own = k.special_index(Special::BlockY, outputs.count() as u64 - 1);
    let is_own = |position: u64| own.less_than(position + 1) & !own.less_than(position);
    let plane = (0..).zip(cx.graph.results()).fold(k.index(0), |plane, (position, &(_, id))| {
        k.index(cx.graph[id].field() as u64).if_else(is_own(position), plane)
    });
    let column = cx.block * columns + cx.thread % columns;
    let (top, in_range) =
        (cx.pointer(Slot::Subtotals) + (plane * height * width + column) * 4, column.less_than(width));
    cx.await_prior_launch();

    k.section("total");
    let accumulator = Accumulator::compensated(k);
    let sum = k.count_to(height.div_ceil(rows * batch), |round| {
        let read = |position| {
            let row = round * (rows * batch) + cx.thread / columns + position * rows;
            (top + row * (width * 4)).load(4, in_range & row.less_than(height))[0].as_f32()
        };
        accumulator.add(parts::total(&(0..batch).map(read).collect::<Vec<_>>()))
    });
    for summed in sum_rows(cx, &[sum], columns, rows) {
        for (position, output) in (0..).zip(outputs) {
            let (value, live) =
                (Packed::round(cx.dtype(output), &[summed.sum]), summed.live & in_range & is_own(position));
            (cx.element(output, &[]) + column * value.bytes()).store(value.bytes(), &value.words, live);
        }
    }
}
