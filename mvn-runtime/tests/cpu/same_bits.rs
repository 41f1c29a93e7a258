//! What must not change a result: the threads, the other sets, and working in place.

use mvn_runtime::{ANY, Args, Cpu, DType, Formula, Layout, Norm, Role, Step};
use rayon::ThreadPoolBuilder;

use crate::call::{Call, fused, geometries, noise, trained};

/// Each way in which the device shares its work, at sizes that pay for several threads.
fn shared() -> Vec<(Norm, Vec<usize>)> {
    vec![
        (Norm::layer(), vec![801, 257]),
        (Norm::layer(), vec![15001, 3]),
        (Norm::layer(), vec![1, 200_001]),
        (Norm::group(1), vec![2, 6, 150, 150]),
        (Norm::group(32).channel_axis(-1), vec![1, 45, 45, 96]),
        (Norm::instance().channel_axis(-1), vec![1, 20, 10, 1100]),
        (Norm::axes(&[0]), vec![3, 50001]),
        (Norm::axes(&[0, 2, 3]), vec![400, 11, 7, 7]),
    ]
}

#[test]
fn with_any_number_of_threads() {
    let pools = [1, 2, 7].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (norm, shape) in shared() {
        for step in [Step::Normalize, Step::Moments, Step::Backward] {
            let call = Call::new(&norm.clone().step(step), &trained(DType::F32, &shape));
            let [one, others @ ..] = pools.each_ref().map(|pool| pool.install(|| call.clone().on_cpu()));
            assert!(others.iter().all(|other| other.tensors == one.tensors), "{step:?} of {shape:?}");
        }
    }
}

#[test]
fn in_place() {
    for (norm, shape) in geometries().into_iter().chain(shared()) {
        let call = Call::new(&norm, &fused(DType::F32, &shape));
        assert!(call.clone().in_place().outputs().eq(call.on_cpu().outputs()), "{shape:?}");
    }
}

/// The bits of each set's moments, which show a change in the order of summation that y would round away.
fn moments(norm: &Norm, shape: &[usize], x: &[f32], len: Option<usize>) -> Vec<u64> {
    let (norm, layout) = (norm.clone().step(Step::Moments), Layout::new(DType::F32, shape));
    let mut moments = vec![f64::NAN; 3 * x.len()];
    let args = Args::new().x(x).moments(&mut moments);
    norm.prepare(&Cpu, &layout).unwrap().run(len.into_iter().fold(args, Args::len)).unwrap();
    moments.into_iter().take_while(|value| !value.is_nan()).map(f64::to_bits).collect()
}

fn has_batch((norm, shape): &(Norm, Vec<usize>)) -> bool {
    norm.problem(&Layout::new(DType::F32, shape)).unwrap().batch.is_some()
}

#[test]
fn alone_and_in_a_batch() {
    for (norm, mut shape) in geometries().into_iter().filter(has_batch) {
        let sample: usize = shape[1..].iter().product();
        let x = noise(1, sample * shape[0].max(3));
        shape[0] = 1;
        let alone: Vec<_> = x.chunks(sample).flat_map(|x| moments(&norm, &shape, x, None)).collect();
        shape[0] = ANY;
        assert!(!alone.is_empty() && alone == moments(&norm, &shape, &x, None), "{shape:?}");
    }
}

#[test]
fn in_the_dx_of_a_first_sample_alone_and_in_a_batch() {
    for (norm, mut shape) in geometries().into_iter().filter(has_batch) {
        let [alone, in_batch] = [1, shape[0].max(3)].map(|batch| {
            shape[0] = batch;
            let call = Call::new(&norm.clone().step(Step::Backward), &trained(DType::F32, &shape)).on_cpu();
            call.tensors[Role::Dx].clone().unwrap()
        });
        assert!(in_batch.bytes().starts_with(alone.bytes()), "{shape:?}");
    }
}

#[test]
fn as_a_row_and_as_a_column_among_others() {
    for (len, columns) in [(5, 3), (77, 1), (77, 300), (5001, 19), (33001, 2)] {
        for mean in [true, false] {
            let x = noise(2, len * columns);
            let transposed: Vec<_> =
                (0..columns).flat_map(|column| x[column..].iter().step_by(columns).copied()).collect();
            let as_columns = moments(&Norm::axes(&[0]).mean(mean), &[len, ANY], &x, Some(columns));
            let as_rows = moments(&Norm::layer().mean(mean), &[ANY, ANY], &transposed, Some(len));
            assert!(as_rows.len() == 3 * columns && as_columns == as_rows, "{columns} sets of {len}");
        }
    }
}

#[test]
fn batch_invariant_whether_or_not_other_sets_lie_between_its_axes() {
    // A large mean has pieces summed again, and 16,390 elements end in a very short one.
    let sizes = [(64, 2, 1), (64, 49, 1), (1639, 10, 1), (701, 100, 1), (3, 20001, 1), (64, 8, 2), (701, 100, 2)];
    for ((height, width, inner), mean) in sizes.into_iter().flat_map(|it| [(it, 0.0), (it, 100.0)]) {
        let (norm, run) = (Norm::axes(&[0, 2]).batch_invariant(true), width * inner);
        let x: Vec<_> = noise(3, height * 3 * run).iter().map(|value| value + mean).collect();
        let first: Vec<_> = x.chunks(run).step_by(3).flatten().copied().collect();
        let alone = moments(&norm, &[height, 1, width, inner], &first, None);
        let among_others = moments(&norm, &[height, 3, width, inner], &x, None);
        assert!(alone.len() == 3 * inner && among_others.starts_with(&alone), "{height} x {width} x {inner}");
    }
}

#[test]
fn whether_or_not_the_outputs_can_be_parted_among_threads() {
    let (shape, sets) = ([70, 90, 32], 70 * 90);
    let dense = Call::new(&Norm::layer(), &fused(DType::F32, &shape)).on_cpu();
    let crossed = Call::new(&Norm::layer(), &fused(DType::F32, &shape).strides(Role::Sum, &[1, 70, sets])).on_cpu();
    for role in [Role::Y, Role::Mean, Role::Rstd] {
        assert!(dense.tensors[role] == crossed.tensors[role], "{role}");
    }
}

/// Rows with a scale and a bias, and every gradient: what the short cut takes.
fn rows(dtype: DType, shape: &[usize]) -> Layout {
    let row = &shape[shape.len() - 1..];
    Layout::new(dtype, shape).scale(dtype, row).bias(dtype, row).dx(dtype).dscale(DType::F32).dbias(DType::F32)
}

#[test]
fn in_the_gradients_of_rows_with_any_number_of_threads() {
    let call = Call::new(&Norm::layer().step(Step::Backward), &rows(DType::F32, &[1030, 257]));
    let pools = [1, 3].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let [one, three] = pools.map(|pool| pool.install(|| call.clone().on_cpu()));
    assert!(one.tensors == three.tensors);
}

/// A dx with gaps takes the general way.
#[test]
fn in_the_dx_of_rows_with_and_without_the_short_cut() {
    for shape @ [_, len] in [[1, 32], [37, 33], [3, 100], [170, 777], [2, 16384]] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for (norm, layout) in [
                (Norm::layer(), rows(dtype, &shape)),
                (Norm::rms().scale_offset(1.0), rows(dtype, &shape).strides(Role::X, &[len + 3, 1])),
                (Norm::layer(), Layout::new(dtype, &shape).dx(DType::F32)),
            ] {
                let (norm, with_gaps) = (norm.step(Step::Backward), layout.clone().strides(Role::Dx, &[2 * len, 2]));
                let [short_cut, passes] = [layout, with_gaps].map(|layout| Call::new(&norm, &layout).on_cpu());
                let [ours, theirs] = [&short_cut, &passes].map(|call| call.tensors[Role::Dx].as_ref().unwrap());
                assert!(ours.values().eq(theirs.values().step_by(2)), "{norm:?} of {dtype} {shape:?}");
            }
        }
    }
}

#[test]
fn of_a_set_whether_or_not_its_neighbours_have_a_large_mean() {
    let (len, mut x) = (100, noise(4, 300));
    let as_rows = |x: &[f32]| moments(&Norm::layer(), &[3, len], x, None);
    let before = as_rows(&x);
    x[len..2 * len].iter_mut().for_each(|value| *value += 1000.0);
    let after = as_rows(&x);
    assert!(before[..3] == after[..3] && before[6..] == after[6..]);
    let transposed: Vec<_> = (0..x.len()).map(|at| x[at % 3 * len + at / 3]).collect();
    assert_eq!(after, moments(&Norm::axes(&[0]), &[len, 3], &transposed, None));
}

/// A sum is usually stored first and read back, which must not happen while its input is still needed.
#[test]
fn with_an_output_in_place_of_an_input_that_a_later_pass_reads() {
    let formula: Formula = "sum = h + x; y = rms(sum) * h".parse().unwrap();
    let layout = Layout::default().input("h", DType::F32, &[5, 70]).input("x", DType::F32, &[5, 70]);
    let norm = Norm::layer().formula(&formula).prepare(&Cpu, &layout).unwrap();
    let (mut h, x, [mut sum, mut y, mut y_in_place]) = (noise(5, 350), noise(6, 350), [[0.0f32; 350]; 3]);
    let args = || Args::of(&formula).input("x", &x);
    norm.run(args().input("h", &h).output("sum", &mut sum).output("y", &mut y)).unwrap();
    norm.run(args().output("sum", &mut h).in_place("h", "sum").output("y", &mut y_in_place)).unwrap();
    assert!(h == sum && y == y_in_place);
}

#[test]
fn of_a_short_row_whatever_follows_it() {
    for len in [2, 3, 7, 9, 13] {
        let norm = Norm::layer().prepare(&Cpu, &Layout::new(DType::F32, &[ANY, len])).unwrap();
        let (row, mut alone, mut followed) = (noise(3, len), vec![0.0f32; len], vec![0.0f32; 9 * len]);
        norm.run(Args::new().x(&row).y(&mut alone)).unwrap();
        norm.run(Args::new().x(&[row, vec![f32::NAN; 8 * len]].concat()).y(&mut followed)).unwrap();
        assert_eq!(alone, followed[..len]);
    }
}
