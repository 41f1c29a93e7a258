//! What the backward step reads, and the workspace that it takes.

use mvn_codegen::Plan;
use mvn_runtime::DType::{BF16, F32};
use mvn_runtime::{DType, Gpu, Layout, Norm, Simulator, Step};
use mvn_tests::formula::{self, before_backward};
use mvn_tests::{Simulated, each};

const ROWS: [usize; 2] = [4096, 1024];

/// w and b have a value for each channel. The other inputs have the whole shape, and are bf16 unless `wide` names them.
fn step(text: &str, gradients: &str, wide: &str) -> (Norm, Layout) {
    let formula: mvn_runtime::Formula = text.parse().unwrap();
    let layout = formula.inputs().fold(Layout::default().saved(), |layout, name| {
        let dtype: DType = if name == wide { F32 } else { BF16 };
        layout.input(name, dtype, if ["w", "b"].contains(&name) { &ROWS[1..] } else { &ROWS })
    });
    let layout = gradients.split(' ').fold(layout, |layout, name| layout.gradient(name, BF16));
    (Norm::layer().formula(&formula).step(Step::Backward), layout)
}

fn reads((norm, layout): (Norm, Layout)) -> String {
    let mut names: Vec<_> = norm.inputs(&layout).unwrap().into_iter().map(|(name, ..)| name).collect();
    names.sort();
    names.join(" ")
}

fn workspace((norm, layout): (Norm, Layout)) -> u64 {
    let problem = norm.problem(&layout).unwrap();
    Plan::new(&problem, &Gpu::H100).unwrap().workspace_bytes(problem.sizes(ROWS[0], 1))
}

const GATED: &str = "y = norm(x) * w * silu(gate) + b + skip";

#[test]
fn only_what_the_gradients_need_is_read() {
    for (gradients, wanted) in
        [("y x gate w b skip", "dy gate saved w x"), ("y w", "dy gate saved x"), ("y b", "dy"), ("y skip", "dy")]
    {
        assert_eq!(reads(step(GATED, gradients, "")), wanted, "for {gradients}");
    }
    assert_eq!(reads(step("y = rms(x); other = rms(gate) * w", "y x", "")), "dy saved x");
}

#[test]
fn a_sum_is_read_in_place_of_its_terms_unless_it_is_larger() {
    let add = "sum = x + h; y = rms(sum) * w";
    assert_eq!(reads(step(add, "y sum x h w", "")), "dsum dy saved sum w");
    assert_eq!(reads(step(add, "y x", "x")), "dy saved sum w");
    assert_eq!(reads(step(add, "sum x", "")), "dsum");
    assert_eq!(reads(step("sum = (x + b) as f32; y = rms(sum)", "y x", "")), "b dy saved x");
    // The gradient of w needs x, and the sum still stands for h.
    assert_eq!(reads(step("sum = h + w * x; y = rms(sum)", "y x w", "")), "dy saved sum w x");
}

#[test]
fn only_sums_over_rows_take_a_workspace() {
    assert_eq!(workspace(step(GATED, "y x", "")), 0);
    assert_eq!(workspace(step(GATED, "y x gate skip", "")), 0);
    let [one, both] = ["y x w", "y x w b"].map(|gradients| workspace(step(GATED, gradients, "")));
    assert!(0 < one && one < both, "{one} and {both}");
}

#[test]
fn a_gradient_that_is_not_asked_for_has_no_instruction() {
    let lines = |gradients| {
        let (norm, layout) = step(GATED, gradients, "");
        norm.ptx(&Gpu::H100, &layout).unwrap().lines().count()
    };
    let counts = ["y x", "y x gate", "y x gate w", "y x gate w b"].map(lines);
    assert!(counts.is_sorted_by(|fewer, more| fewer < more), "{counts:?}");
}

#[test]
fn the_streams_of_models_move_once_in_16_byte_accesses() {
    let mut cases = formula::training(2, 8, 256);
    cases.retain(|case| !case.frame.reduces(1));
    each(&cases, |case| {
        let [_, mut memory] = before_backward(&Simulated::sm_90(), case)?.expect("it has no fp8");
        let prepared = case.norm().prepare(&Simulator::default(), &case.layout()).unwrap();
        let report = prepared.run(memory.args(case)).unwrap();
        let is_stream = |buffer: &mvn_tests::Buffer| buffer.values().count() == case.frame.elements();
        for region in memory.regions.iter().filter(|region| is_stream(&region.buffer)) {
            let (traffic, bytes) = (report.traffic_of(&region.name), region.buffer.range.len() as u64);
            let widths = if region.is_output { &traffic.stores } else { &traffic.loads };
            let width = 8 * region.buffer.dtype.bytes() as u64;
            if !widths.iter().map(|(&width, &count)| (u64::from(width), count)).eq([(width, bytes / width)]) {
                return Err(format!("{} moves {widths:?}", region.name));
            }
        }
        Ok(())
    });
}
