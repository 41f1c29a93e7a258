//! The order in which batch-invariant sets are summed.
//!
//! It may depend on a set's length, but not on the other sets. Those decide strides, and even which inputs are streams:
//! a weight looks like one if there is a single set. So the order is chosen for a *stand-in*, which is a plain norm of
//! the same type, direction and length, over every number of samples at once.

use super::cells::Cell;
use super::contest::{Candidate, Contest};
use super::{Class, portfolio};
use crate::geometry::volume;
use crate::plan::candidates::{Menu, Request};
use crate::plan::task::Tasks;
use crate::{ANY, DType, Flags, Layout, Operation, Problem, Schedule, Sets, Sharing, Step, Tiling};

/// All of a schedule that decides the order of a sum.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Order(Tiling, u32, u32, Sharing, u64);

impl Order {
    pub fn of(&Schedule { mut tiling, width, vectors, sharing, len, .. }: &Schedule, request: Request) -> Self {
        if let Tiling::Rows { teams, .. } = &mut tiling {
            *teams = 1;
        }
        Self(tiling, width, vectors, sharing, if request.has_open_sets() { len.max } else { 0 })
    }
}

impl Class<'_> {
    /// The order for each length of the `cells`, from the shortest, if the problem needs such.
    pub(super) fn orders(self, tasks: &Tasks, contest: &Contest, cells: &[Cell]) -> Option<Vec<Order>> {
        let (request, spec) = (self.request, self.request.spec());
        let stores = || spec.summed().is_empty() || tasks.parts().stored.is_some();
        if !spec.batch_invariant || !request.measures() || request.in_common_order().is_some() || !stores() {
            return None;
        }
        // Whether outputs can be summed along with the rest depends on the other sets.
        let certain = || contest.candidates.iter().filter(|candidate| !candidate.sums_along());
        let possible: Vec<_> = certain().map(|candidate| Order::of(&candidate.schedule, request)).collect();
        let of_stand_in = stand_in(request).map_or_else(Vec::new, |problem| {
            let plain = Tasks::of(&problem, &tasks.whole.gpu);
            let own = Request { task: &plain.whole, aligned: true, ..request };
            let contest = Contest::new(&plain, own, Menu::Usual, own.as_probed());
            Class { request: own, workspace_is_optional: request.workspace_is_optional(&contest), ..self }
                .quickest(&contest, &possible)
        });
        // A rotation may call for vectors that the stand-in does not have, and more reductions for longer pieces.
        let of_length = |(at, cells): (usize, &[Cell])| {
            let admits = contest.admission(&cells[0]);
            let mut able = certain().filter(|it| admits(it));
            let order = |candidate: &Candidate| Order::of(&candidate.schedule, request);
            let wanted =
                of_stand_in.get(at).copied().flatten().filter(|&wanted| able.clone().any(|it| order(it) == wanted));
            wanted.unwrap_or_else(|| {
                order(able.find(|it| !it.leaves_partials()).expect("some candidate takes every call"))
            })
        };
        Some(cells.chunk_by(|a, b| a.lengths == b.lengths).enumerate().map(of_length).collect())
    }

    /// For each length, the `possible` order that loses least over all its cells.
    fn quickest(self, contest: &Contest, possible: &[Order]) -> Vec<Option<Order>> {
        let position = |order| possible.iter().position(|&own| own == order);
        let orders: Vec<_> =
            contest.candidates.iter().map(|it| position(Order::of(&it.schedule, self.request))).collect();
        let of_length = |cells: &[Cell]| {
            let mut sums = vec![0.0; possible.len()];
            for cell in cells {
                let mut least = vec![f64::INFINITY; possible.len()];
                for (order, loss) in orders.iter().zip(portfolio::losses(&self.times(contest, cell))) {
                    order.iter().for_each(|&order| least[order] = loss.min(least[order]));
                }
                sums.iter_mut().zip(least).for_each(|(sum, least)| *sum += least / cells.len() as f64);
            }
            sums
        };
        let losses: Vec<_> = self.request.cells().chunk_by(|a, b| a.lengths == b.lengths).map(of_length).collect();
        portfolio::pick(&losses, self.price()).into_iter().map(|picked| Some(possible[picked?])).collect()
    }
}

fn stand_in(request: Request) -> Option<Problem> {
    let (problem, spec) = (&request.task.problem, request.spec());
    let (dtype, open) = (
        if spec.element_bytes() == 4 { DType::F32 } else { DType::F16 },
        if request.has_open_sets() { ANY } else { 1 },
    );
    let len = request.set_len().factor as usize;
    let (sets, shape) = match request.interleave() {
        Some(sets) => {
            let [groups, channels, pixels] =
                [volume(sets.groups), sets.channels(), volume(sets.pixels)].map(|it| it.factor as usize);
            (Sets::Groups { count: Some(groups), channel_axis: -1 }, [ANY, open, pixels, channels])
        }
        None => (Sets::Axes(vec![1, 2, 3]), [ANY, open, 1, len]),
    };
    let mut layout = Layout::new(dtype, &shape);
    let has_scale = !problem.is_grouped() && !request.has_open_sets();
    layout = if has_scale { layout.scale(dtype, &[len]) } else { layout };
    layout = if has_scale && spec.is_backward() { layout.dscale(dtype) } else { layout };
    layout = if spec.is_backward() { layout.dx(dtype) } else { layout };
    let step = if spec.is_backward() { Step::Backward } else { Step::Normalize };
    let flags = Flags { step, batch_invariant: true, ..Flags::default() };
    let plain = Problem::new(&Operation { sets, flags, formula: None, block: problem.block, portable: None }, &layout);
    let mut plain = plain.ok()?;
    plain.has_rows = problem.has_rows;
    Some(plain)
}
