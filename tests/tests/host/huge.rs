//! Offsets past 2³², huge sets and the limits of a grid, as chosen blocks over sparse buffers.

use std::collections::BTreeMap;
use std::ops::Range;

use mvn_codegen::{Gpu, PerOperand};
use mvn_runtime::DType::{BF16, F16};
use mvn_runtime::half::bf16;
use mvn_runtime::{Role, Step};
use mvn_sim::{Launch, Memory};
use mvn_tests::huge::{self, PERIOD};
use mvn_tests::{Case, Simulated, Verdict, each, judge_set, launches, number, specimen};

/// Along an axis of the grid with more blocks than this, only the first and the last run.
const FEW_BLOCKS: u32 = 40;

/// What the chosen blocks of a call left behind.
struct Run {
    memory: Memory,
    y: u64,
    /// The offsets that were stored to in y.
    stored: Vec<Range<usize>>,
}

impl Run {
    /// `contents` gives the byte at each offset of each input. The workspace holds the partials of no elements.
    fn new<F: Fn(usize) -> u8 + Send + Sync + 'static>(
        case: &Case,
        gpu: &Gpu,
        contents: impl Fn(Role) -> F,
    ) -> Result<Self, String> {
        let (problem, plan) = case.plan(gpu).map_err(|error| error.to_string())?;
        let (mut memory, mut addresses) = (Memory::new(), PerOperand::default());
        for (role, walk) in case.walks() {
            let bytes = (walk.span() * walk.dtype.bytes()) as u64;
            addresses[role] = match role.is_output() {
                true => memory.allocate(role.name(), bytes, 0),
                false => memory.allocate_with(role.name(), bytes, 0, filling(contents(role))),
            };
        }
        let workspace = plan.workspace_bytes(case.sizes(&problem));
        addresses[Role::Workspace] = memory.allocate_with("workspace", workspace, 0, |_, bytes| bytes.fill(0));

        let call = case.call(&problem, |role| addresses[role]);
        for (variant, grid, params) in launches(&plan, &call).map_err(|error| error.to_string())? {
            let kernel = plan.variants()[variant].generate();
            let [xs, ys] = grid.map(|size| (0..size).step_by(if size > FEW_BLOCKS { size as usize - 1 } else { 1 }));
            let blocks: Vec<_> = xs.flat_map(|x| ys.clone().map(move |y| [x, y])).collect();
            let launch = Launch { blocks: Some(&blocks), ..Launch::new(&kernel, grid, &params[..kernel.params.len()]) };
            mvn_sim::run(&launch, &mut memory).map_err(|fault| fault.to_string())?;
        }
        let (y, size) = (addresses[Role::Y], case.dtype(Role::Y).bytes());
        let stored =
            memory.stored_ranges(y).into_iter().map(|bytes| bytes.start as usize / size..bytes.end as usize / size);
        Ok(Self { stored: stored.collect(), memory, y })
    }

    fn y(&self, case: &Case, offset: usize) -> Option<f64> {
        self.stored
            .get(self.stored.partition_point(|range| range.end <= offset))
            .filter(|range| range.contains(&offset))?;
        let (dtype, mut bytes) = (case.dtype(Role::Y), [0; 4]);
        self.memory.read(self.y + (offset * dtype.bytes()) as u64, &mut bytes[..dtype.bytes()]);
        Some(number::read(dtype, &bytes, 0))
    }
}

fn filling(byte_at: impl Fn(usize) -> u8) -> impl Fn(u64, &mut [u8]) {
    move |start, bytes| (start as usize..).zip(bytes).for_each(|(at, byte)| *byte = byte_at(at))
}

/// Runs the chosen blocks, and judges the members of sets that `choose` picks from the result.
fn judged(case: &Case, gpu: &Gpu, choose: impl Fn(&Run) -> Result<Vec<(usize, Range<usize>)>, String>) -> Verdict {
    let walks = case.walks();
    let inputs = walks.iter().filter(|(role, _)| !role.is_output());
    let periods: BTreeMap<_, _> = inputs.map(|(&role, walk)| (role, huge::period(role, walk.dtype))).collect();
    let run = Run::new(case, gpu, |role| {
        let period = periods[&role].clone();
        move |at| period[at % period.len()]
    })?;
    let read = |role, offset| match role {
        Role::Y => run.y(case, offset),
        _ => periods.get(&role).map(|period| number::read(walks[&role].dtype, period, offset % PERIOD)),
    };
    choose(&run)?.into_iter().try_for_each(|(set, members)| judge_set(case, &walks, set, members, &read))
}

fn first_and_last_sets_are_right(cases: &[Case]) {
    each(cases, |case| {
        let walk = &case.walks()[&Role::Y];
        let whole = |run: &Run, set| match (0..walk.len).map(walk.set(set)).find(|at| run.y(case, at.offset).is_none())
        {
            Some(at) => Err(format!("nothing was stored at {at:?}")),
            None => Ok((set, 0..walk.len)),
        };
        let ends = |run: &Run| [0, walk.sets - 1].into_iter().map(|set| whole(run, set)).collect();
        judged(case, &Simulated::sm_75().0, ends).and_then(|()| judged(case, &Gpu::H100, ends))
    });
}

#[test]
fn tensors_of_more_than_2_to_the_32_elements() {
    first_and_last_sets_are_right(&huge::many_sets());
}

/// One axis at a time gets a stride that takes it past 2³².
#[test]
fn offsets_past_2_to_the_32_on_every_specimen() {
    let stretched = |specimen: Case, axis: usize| {
        let shape = specimen.shape().to_vec();
        let volume = |axes: &[usize]| axes.iter().product::<usize>();
        let step = ((1 << 32) / (shape[axis] - 1).max(1) + volume(&shape)).next_multiple_of(64);
        let stride = |at| if at > axis { volume(&shape[at + 1..]) } else { step * volume(&shape[at + 1..=axis]) };
        let strides: Vec<_> = (0..shape.len()).map(stride).collect();
        let case = specimen.affine().full(Role::Residual, F16).named(format_args!("strides {strides:?}"));
        [Role::X, Role::Residual, Role::Y].into_iter().fold(case, |case, role| case.strides(role, &strides))
    };
    let cases: Vec<_> = specimen::all(F16)
        .into_iter()
        .flat_map(|specimen| [0, 1].map(|axis| stretched(specimen.clone(), axis)))
        .collect();
    let columns = ["narrow rows", "strided rows"].map(|name| stretched(specimen::named(name, F16), 2));
    first_and_last_sets_are_right(&[&cases[..], &columns].concat());
}

/// So many multiprocessors that a split meets the limit of the grid's y.
#[test]
fn sets_of_more_than_2_to_the_32_elements() {
    let cases = [
        Case::layer("row", F16, &[1, 1 << 33]),
        Case::layer("odd row", BF16, &[1, (1 << 33) + 1]),
        Case::interleaved("one group", F16, &[1, 1 << 27, 64], 1),
    ];
    each(&cases.map(|case| Case { step: Step::Apply, ..case.affine() }), |case| {
        judged(case, &Gpu::new(90, 1 << 16, 227 << 10), |run| match run.stored.last() {
            Some(last) if last.start > 1 << 32 => Ok(run.stored.iter().map(|members| (0, members.clone())).collect()),
            last => Err(format!("the last store is at {last:?}")),
        })
    });
}

/// Only the first elements are not 0, so the blocks that do not run would add nothing to the squares.
#[test]
fn the_huge_row() {
    let case = Case { mean: false, epsilon: 0.0, ..huge::huge_row() };
    let x = |at: usize| if at < 128 { bf16::ONE.to_le_bytes()[at % 2] } else { 0 };
    for gpu in [Simulated::sm_75().0, Gpu::H100] {
        let run = Run::new(&case, &gpu, |_| x).unwrap();
        assert!(run.stored[0].start == 0 && run.stored.last().unwrap().end > case.elements() / 8 * 7);
        for offset in run.stored.iter().flat_map(Range::clone) {
            assert_eq!(run.y(&case, offset), Some(if offset < 64 { 2048.0 } else { 0.0 }), "at {offset}");
        }
    }
}
