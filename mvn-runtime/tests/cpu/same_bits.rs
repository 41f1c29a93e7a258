//! What must not change a result: the threads, the other sets, and working in place.

use mvn_runtime::{ANY, Args, Cpu, DType, Layout, Norm, Role, Step};
use rayon::ThreadPoolBuilder;

use crate::call::{Call, fused, geometries, noise, trained};

#[test]
fn with_any_number_of_threads() {
    let pools = [1, 2, 7].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (norm, shape) in geometries() {
        for step in [Step::Normalize, Step::Moments, Step::Backward] {
            let call = Call::new(&norm.clone().step(step), &trained(DType::F32, &shape));
            let [one, others @ ..] = pools.each_ref().map(|pool| pool.install(|| call.clone().on_cpu()));
            assert!(others.iter().all(|other| other.tensors == one.tensors), "{step:?} of {shape:?}");
        }
    }
}

#[test]
fn in_place() {
    for (norm, shape) in geometries() {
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
    for (len, columns) in [(5, 3), (77, 1), (77, 300), (5001, 19)] {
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
fn whether_or_not_the_outputs_can_be_parted_among_threads() {
    let (shape, sets) = ([70, 90, 16], 70 * 90);
    let dense = Call::new(&Norm::layer(), &fused(DType::F32, &shape)).on_cpu();
    let crossed = Call::new(&Norm::layer(), &fused(DType::F32, &shape).strides(Role::Sum, &[1, 70, sets])).on_cpu();
    for role in [Role::Y, Role::Mean, Role::Rstd] {
        assert!(dense.tensors[role] == crossed.tensors[role], "{role}");
    }
}

#[test]
fn of_dense_rows_whether_or_not_their_statistics_are_saved() {
    let short = (1..=17).flat_map(|len| [vec![len], vec![1, len], vec![37, len]]);
    let long = [vec![5000, 8], vec![1, 64], vec![1, 65], vec![3, 24, 777], vec![9, 4096], vec![2, 4097]];
    for shape in short.chain(long) {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let (bare, row) = (Layout::new(dtype, &shape), &shape[shape.len() - 1..]);
            let (scaled, biased) = (bare.clone().scale(dtype, row), bare.clone().bias(dtype, row));
            for (norm, layout) in [
                (Norm::layer(), scaled.clone().bias(dtype, row)),
                (Norm::rms().scale_offset(1.0), scaled.clone()),
                (Norm::rms().round_before_scale(true), scaled),
                (Norm::layer().epsilon_outside(true), biased),
                (Norm::rms(), bare),
            ] {
                let [plain, saving] = [layout.clone(), layout.rstd()].map(|layout| Call::new(&norm, &layout).on_cpu());
                assert!(plain.tensors[Role::Y] == saving.tensors[Role::Y], "{norm:?} of {dtype} {shape:?}");
            }
        }
    }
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
