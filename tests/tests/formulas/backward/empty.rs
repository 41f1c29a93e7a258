//! Gradients over no sets, and over sets with no elements.

use mvn_runtime::DType::F32;
use mvn_runtime::{ANY, Args, Cpu, Formula, Layout, Norm, Simulator, Step};

const UNTOUCHED: f32 = 7.0;

/// dx, dw, done and drow where x has no elements. `sizes` gives the call's open ones.
fn gradients(shape: [usize; 2], sizes: (Option<usize>, Option<usize>)) -> [[f32; 2]; 4] {
    let formula: Formula = "y = norm(x + row) * w + one".parse().unwrap();
    let layout = Layout::default().input("x", F32, &shape).input("w", F32, &shape[1..]).input("one", F32, &[1]);
    let layout = layout.input("row", F32, &[shape[0], 1]);
    let layout = ["y", "x", "w", "one", "row"].iter().fold(layout, |layout, name| layout.gradient(name, F32));
    let norm = Norm::layer().formula(&formula).step(Step::Backward);
    let [on_cpu, simulated] = [true, false].map(|on_cpu| {
        let mut gradients = [[UNTOUCHED; 2]; 4];
        let args = ["x", "dy"].iter().fold(Args::of(&formula), |args, name| args.input(name, &[0f32; 0]));
        let args = ["w", "row"].iter().fold(args, |args, name| args.input(name, &[1f32; 2]));
        let outputs = ["dx", "dw", "done", "drow"].iter().zip(&mut gradients);
        let args = outputs.fold(args, |args, (name, buffer)| args.output(name, buffer));
        let args = sizes.1.into_iter().fold(sizes.0.into_iter().fold(args, Args::batch), Args::len);
        match on_cpu {
            true => norm.prepare(&Cpu, &layout).unwrap().run(args).unwrap(),
            false => drop(norm.prepare(&Simulator::default(), &layout).unwrap().run(args).unwrap()),
        }
        gradients
    });
    assert_eq!(on_cpu, simulated, "{shape:?}");
    on_cpu
}

#[test]
fn with_no_sets_sums_are_zeros() {
    for (shape, sizes) in [([0, 2], (None, None)), ([ANY, 2], (Some(0), None)), ([ANY, ANY], (Some(0), Some(2)))] {
        assert_eq!(gradients(shape, sizes), [[UNTOUCHED; 2], [0.0; 2], [0.0, UNTOUCHED], [UNTOUCHED; 2]], "{shape:?}");
    }
}

#[test]
fn with_empty_sets_sums_are_zeros() {
    for (shape, sizes) in [([2, 0], (None, None)), ([2, ANY], (None, Some(0))), ([ANY, ANY], (Some(2), Some(0)))] {
        assert_eq!(gradients(shape, sizes), [[UNTOUCHED; 2], [UNTOUCHED; 2], [0.0, UNTOUCHED], [0.0; 2]], "{shape:?}");
    }
}
