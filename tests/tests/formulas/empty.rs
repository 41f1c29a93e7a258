//! Formulas over no sets, and over sets with no elements.

use mvn_runtime::DType::F32;
use mvn_runtime::{ANY, Args, Cpu, Formula, Layout, Norm, Simulator};

const UNTOUCHED: f32 = 7.0;

/// y, and the three outputs per set, of an x with no elements. `sizes` gives the call's open ones.
fn outputs(shape: &[usize], sizes: (Option<usize>, Option<usize>)) -> [[f32; 2]; 4] {
    let text = "y = norm(x) * w; top = amax(y) + base; centre = mean(x); spread = var(rms(x))";
    let formula: Formula = text.parse().unwrap();
    let layout =
        Layout::default().input("x", F32, shape).input("w", F32, &shape[1..]).input("base", F32, &[shape[0], 1]);
    let norm = Norm::layer().formula(&formula);
    let [on_cpu, simulated] = [true, false].map(|on_cpu| {
        let mut outputs = [[UNTOUCHED; 2]; 4];
        let args = Args::of(&formula).input("x", &[0f32; 0]).input("w", &[1f32; 4]).input("base", &[1f32, 2.0]);
        let args = formula.outputs().zip(&mut outputs).fold(args, |args, (name, buffer)| args.output(name, buffer));
        let args = sizes.1.into_iter().fold(sizes.0.into_iter().fold(args, Args::batch), Args::len);
        match on_cpu {
            true => norm.prepare(&Cpu, &layout).unwrap().run(args).unwrap(),
            false => drop(norm.prepare(&Simulator::default(), &layout).unwrap().run(args).unwrap()),
        }
        outputs
    });
    assert_eq!(format!("{on_cpu:?}"), format!("{simulated:?}"));
    on_cpu
}

#[test]
fn with_no_sets_nothing_is_written() {
    for (shape, sizes) in
        [([0, 4], (None, None)), ([ANY, 4], (None, None)), ([2, 4], (Some(0), None)), ([0, 0], (None, None))]
    {
        assert_eq!(outputs(&shape, sizes), [[UNTOUCHED; 2]; 4], "{shape:?}");
    }
}

#[test]
fn an_empty_set_has_an_amax_of_0_and_no_other_statistics() {
    for (shape, sizes) in [
        ([2, 0], (None, None)),
        ([2, ANY], (None, Some(0))),
        ([ANY, ANY], (Some(2), Some(0))),
        ([ANY, 0], (Some(2), None)),
    ] {
        let [y, top, centre, spread] = outputs(&shape, sizes);
        assert_eq!((y, top), ([UNTOUCHED; 2], [1.0, 2.0]), "{shape:?}");
        assert!(centre.iter().chain(&spread).all(|value| value.is_nan()), "{shape:?}: {centre:?}, {spread:?}");
    }
}

#[test]
fn an_empty_last_axis_has_no_blocks_and_no_runs() {
    let formula: Formula = "scales = amax(rotate(x, 4), 16); top = amax(scales)".parse().unwrap();
    let (norm, layout) = (Norm::layer().formula(&formula), Layout::default().input("x", F32, &[2, 0]));
    for on_cpu in [true, false] {
        let (mut scales, mut top) = ([UNTOUCHED; 2], [UNTOUCHED; 2]);
        let args = Args::of(&formula).x(&[0f32; 0]).output("scales", &mut scales).output("top", &mut top);
        match on_cpu {
            true => norm.prepare(&Cpu, &layout).unwrap().run(args).unwrap(),
            false => drop(norm.prepare(&Simulator::default(), &layout).unwrap().run(args).unwrap()),
        }
        assert_eq!((scales, top), ([UNTOUCHED; 2], [0.0; 2]));
    }
}
