//! Each mistake gives an error that names it, before anything is written.

use bytemuck::{cast_slice, cast_slice_mut};
use mvn_codegen::{Call, PerOperand, Plan};
use mvn_runtime::half::f16;
use mvn_runtime::{
    ANY, Activation, Args, Cpu, DType, Error, Gpu, HostBuffer, Layout, Norm, Role, Simulator, SpecError, Step, cuda,
};

const F32: DType = DType::F32;
const X: [f32; 64] = [1.0; 64];
const UNWRITTEN: [f32; 64] = [7.0; 64];

/// Asserts an error's variant, and that its message has these words.
macro_rules! assert_error {
    ($error:expr, $variant:pat, $words:expr) => {{
        let error = $error;
        assert!(matches!(error, $variant), "{error:?}");
        assert!(error.to_string().contains($words), "{error}");
    }};
}

fn shaped(shape: &[usize]) -> Layout {
    Layout::new(F32, shape)
}

fn matrix() -> Layout {
    shaped(&[2, 4])
}

/// Why both devices refuse to prepare an operation.
#[track_caller]
fn refusal(norm: Norm, layout: Layout) -> SpecError {
    let error = norm.prepare(&Cpu, &layout).unwrap_err();
    assert_eq!(error.to_string(), norm.prepare(&Simulator::default(), &layout).unwrap_err().to_string());
    let Error::Spec(error) = error else { panic!("{error:?}") };
    error
}

/// Why both devices refuse a call. `args` gets a buffer for outputs, which must stay as it is.
#[track_caller]
fn failure(norm: Norm, layout: Layout, args: impl Fn(&mut [f32]) -> Args<HostBuffer<'_>>) -> Error {
    let mut outputs = UNWRITTEN;
    let error = norm.prepare(&Cpu, &layout).unwrap().run(args(&mut outputs)).unwrap_err();
    let simulated = norm.prepare(&Simulator::default(), &layout).unwrap().run(args(&mut outputs)).unwrap_err();
    assert_eq!(std::mem::discriminant(&error), std::mem::discriminant(&simulated));
    assert_eq!(outputs, UNWRITTEN);
    error
}

fn usual(y: &mut [f32]) -> Args<HostBuffer<'_>> {
    Args::new().x(&X).y(y)
}

#[test]
fn unknown_names() {
    assert_error!(
        "swish".parse::<Activation>().unwrap_err(),
        SpecError::UnknownName { .. },
        "`swish`; choose one of relu"
    );
    assert_error!("half".parse::<DType>().unwrap_err(), SpecError::UnknownName { .. }, "`half`; choose one of f16");
    assert_error!("weight".parse::<Role>().unwrap_err(), SpecError::UnknownName { .. }, "no tensor `weight`");
}

#[test]
fn bad_axes_and_groups() {
    assert_error!(refusal(Norm::layer(), shaped(&[])), SpecError::Rank { .. }, "has 0 axes");
    assert_error!(refusal(Norm::layer(), shaped(&[1; 9])), SpecError::Rank { .. }, "has 9 axes");
    assert_error!(refusal(Norm::axes(&[]), matrix()), SpecError::NoAxes, "no axis");
    for axis in [2, -3, isize::MAX, isize::MIN] {
        let words = format!("axis {axis} is out of range");
        assert_error!(refusal(Norm::axes(&[axis]), matrix()), SpecError::AxisOutOfRange { .. }, &words);
        assert_error!(refusal(Norm::group(2).channel_axis(axis), matrix()), SpecError::AxisOutOfRange { .. }, &words);
    }
    assert_error!(refusal(Norm::axes(&[1, -1]), matrix()), SpecError::AxisRepeated { .. }, "axis 1 is named twice");
    assert_error!(refusal(Norm::group(2).channel_axis(0), matrix()), SpecError::ChannelAxisIsBatch, "axis 0");
    assert_error!(refusal(Norm::instance(), shaped(&[4])), SpecError::ChannelAxisIsBatch, "a batch axis");
    for groups in [0, 3, 8, usize::MAX] {
        let words = format!("{groups} groups do not divide 4 channels");
        assert_error!(refusal(Norm::group(groups), matrix()), SpecError::Groups { .. }, &words);
    }
}

#[test]
fn bad_layouts() {
    let refused = |layout| refusal(Norm::layer(), layout);
    assert_error!(refused(Layout::new(DType::I8, &[4])), SpecError::DType { .. }, "x cannot be i8");
    assert_error!(refused(matrix().y(DType::F64)), SpecError::DType { .. }, "y cannot be f64");
    assert_error!(refused(matrix().scale(F32, &[3])), SpecError::Broadcast { .. }, "scale of shape [3]");
    assert_error!(refused(matrix().bias(F32, &[1, 2, 4])), SpecError::Broadcast { .. }, "x of shape [2, 4]");
    let per_column = shaped(&[2, 4, 5]).scale(F32, &[5]);
    assert_error!(refusal(Norm::group(2), per_column), SpecError::Broadcast { .. }, "for each channel");
    assert_error!(refused(matrix().strides(Role::X, &[1])), SpecError::StrideCount { .. }, "2 axes but 1 strides");
    assert_error!(refused(matrix().strides(Role::Scale, &[1])), SpecError::StridesNotTaken { .. }, "scale takes no");
    assert_error!(refused(matrix().mean().strides(Role::Mean, &[1])), SpecError::StridesNotTaken { .. }, "mean takes");
    for strides in [[3, 1], [0, 1], [4, 0], [1, 1]] {
        assert_error!(refused(matrix().strides(Role::Y, &strides)), SpecError::SelfOverlap { .. }, "strides of y");
    }
    assert_error!(refused(shaped(&[2, ANY, ANY])), SpecError::OpenSize { .. }, "[2, _, _]");
    assert_error!(refused(shaped(&[2, ANY]).strides(Role::X, &[9, 1])), SpecError::OpenSize { .. }, "with strides");
    assert_error!(refusal(Norm::group(2), shaped(&[2, ANY])), SpecError::OpenSize { .. }, "the channel axis");
}

#[test]
fn bad_choices() {
    for block in [0, 48, 2048] {
        assert_error!(refusal(Norm::layer().block(block), matrix()), SpecError::Block { .. }, &format!("of {block} "));
    }
    let offset = Norm::layer().scale_offset(f32::INFINITY);
    assert_error!(refusal(offset, matrix().scale(F32, &[4])), SpecError::ScaleOffset { .. }, "is inf");
    let senseless = [
        (Norm::layer().channel_axis(1), matrix(), "a channel axis needs groups"),
        (Norm::layer().scale_offset(1.0), matrix(), "scale_offset needs a scale"),
        (Norm::layer(), matrix().sum(F32), "sum needs a residual"),
        (Norm::layer(), matrix().out_scale(), "out_scale needs a y of type"),
        (Norm::layer().step(Step::Apply), matrix().y(DType::I8), "apply step needs an out_scale"),
        (Norm::layer().step(Step::Merge(0)), matrix(), "at least one shard"),
    ];
    for (norm, layout, words) in senseless {
        assert_error!(refusal(norm, layout), SpecError::Needs { .. }, words);
    }
}

fn backward() -> Norm {
    Norm::layer().step(Step::Backward)
}

#[test]
fn bad_gradients() {
    let refused = |layout| refusal(backward(), layout);
    let senseless = [
        (matrix(), "the backward step needs a dx, a dscale or a dbias"),
        (matrix().dx(F32).y(DType::I8), "the backward step needs a y of type f16"),
        (matrix().bias(F32, &[4]).dscale(F32), "dscale needs a scale"),
        (matrix().scale(F32, &[4]).dbias(F32), "dbias needs a bias"),
        (matrix().bias(F32, &[4]).dbias(F32).dsum(F32, &[2, 4]), "dsum needs a dx"),
    ];
    for (layout, words) in senseless {
        assert_error!(refused(layout), SpecError::Needs { .. }, words);
    }
    let dx = || matrix().dx(F32);
    assert_error!(refused(matrix().dx(DType::I8)), SpecError::DType { .. }, "dx cannot be i8");
    assert_error!(refused(dx().dy(DType::F64, &[4])), SpecError::DType { .. }, "dy cannot be f64");
    assert_error!(refused(dx().dy(F32, &[3])), SpecError::Broadcast { .. }, "dy of shape [3]");
    assert_error!(refused(dx().dsum(F32, &[4, 4])), SpecError::Broadcast { .. }, "dsum of shape [4, 4]");
    assert_error!(refused(dx().strides(Role::Dx, &[0, 1])), SpecError::SelfOverlap { .. }, "strides of dx");
    let strided = dx().scale(F32, &[4]).dscale(F32).strides(Role::Dscale, &[2]);
    assert_error!(refused(strided), SpecError::StridesNotTaken { .. }, "dscale takes no strides");
}

#[test]
fn wrong_buffers_for_gradients() {
    fn saved<'a>() -> Args<HostBuffer<'a>> {
        Args::new().x(&X).bias(&X).given_mean(&X).given_rstd(&X)
    }
    let layout = |shape| shaped(shape).bias(F32, &[4]).dbias(F32);
    assert_error!(failure(backward(), layout(&[2, 4]), |out| saved().dbias(out)), Error::Missing { .. }, "has no dy");
    let error = failure(backward().mean(false), layout(&[2, 4]), |out| saved().dy(&X).dbias(out));
    assert_error!(error, Error::Unexpected { .. }, "has a given_mean");
    // An empty x still has its dbias written.
    for shape in [&[2, 4], &[0, 4]] {
        let error = failure(backward(), layout(shape), |out| saved().dy(&X).dbias(&mut out[..3]));
        assert_error!(error, Error::TooShort { .. }, "dbias has 3 elements, but the call needs 4");
    }
}

#[test]
fn a_gpu_that_is_too_old() {
    assert_error!(Gpu::typical(70).unwrap_err(), SpecError::OldGpu { .. }, "sm_75 or later, and the GPU is sm_70");
    let fp8 = Norm::layer().prepare(&Simulator::new(Gpu::typical(80).unwrap()), &matrix().y(DType::F8E4M3));
    assert_error!(fp8.unwrap_err(), Error::Spec(SpecError::OldGpu { .. }), "fp8 output needs sm_89");
}

#[test]
fn layouts_whose_sizes_overflow() {
    const HUGE: usize = usize::MAX - 1;
    let layouts = [
        (shaped(&[1 << 20, (1 << 20) + 1]), "x"),
        (shaped(&[1 << 32, 1 << 32]), "x"),
        (shaped(&[HUGE; 8]), "x"),
        (shaped(&[ANY, HUGE, HUGE]), "x"),
        (matrix().strides(Role::X, &[usize::MAX, 1]), "x"),
        (matrix().strides(Role::Y, &[1, 1 << 63]), "y"),
        (matrix().scale(F32, &[4]).strides(Role::Scale, &[1 << 62]), "scale"),
    ];
    for (layout, role) in layouts {
        assert_error!(refusal(Norm::layer(), layout), SpecError::TooLarge { .. }, &format!("{role} spans more"));
    }
    assert_error!(refusal(Norm::layer().step(Step::Merge(HUGE)), matrix()), SpecError::TooLarge { .. }, "shards");
    let broadcast = shaped(&[1 << 32, 1 << 32]).strides(Role::X, &[0, 0]);
    assert_error!(refusal(Norm::axes(&[0, 1]).step(Step::Moments), broadcast), SpecError::TooLarge { .. }, "x spans");
}

#[test]
fn calls_whose_sizes_overflow() {
    for (batch, len) in [(usize::MAX, 1), (1, usize::MAX), (1 << 32, 1 << 32), (1 << 62, 4)] {
        let error = failure(Norm::layer(), shaped(&[ANY, 4, ANY]), |y| usual(y).batch(batch).len(len));
        assert_error!(error, Error::Spec(SpecError::TooLarge { .. }), "x spans more");
    }
    // Here the batch is worked out from spans that saturate.
    for len in [1 << 41, 1 << 61, 1 << 62, usize::MAX] {
        let error = failure(Norm::layer(), shaped(&[ANY, 4, ANY]), |y| usual(y).len(len));
        assert_error!(error, Error::Spec(SpecError::TooLarge { .. }), "x spans more");
    }
}

/// No buffers are this large, so the plan is asked directly.
#[test]
fn more_blocks_than_a_launch_has() {
    let problem = Norm::layer().block(32).problem(&shaped(&[ANY, 1])).unwrap();
    let call = Call { addresses: PerOperand::default(), sizes: problem.sizes(1 << 40, 1), epsilon: 0.0, alpha: 0.0 };
    let launched = Plan::new(&problem, &Gpu::H100).unwrap().dispatch(&call, |_, grid, _| panic!("launched {grid:?}"));
    let Err(error @ SpecError::TooManyBlocks { blocks }) = launched else { panic!("{launched:?}") };
    assert!(error.to_string().contains(&format!("needs {blocks} blocks")), "{error}");
}

#[test]
fn an_empty_tensor_is_no_mistake_however_large_its_other_sizes() {
    const HUGE: usize = usize::MAX - 1;
    for shape in [[0, HUGE, HUGE], [HUGE, 0, HUGE], [HUGE, HUGE, 0], [0, 1 << 41, 3], [0, 3, 1 << 41]] {
        for norm in [Norm::layer(), Norm::axes(&[1]), Norm::axes(&[0, 2]), Norm::instance()] {
            let layout = shaped(&shape);
            norm.prepare(&Cpu, &layout).unwrap().run(usual(&mut [])).unwrap();
            norm.prepare(&Simulator::default(), &layout).unwrap().run(usual(&mut [])).unwrap();
            if shape[0] == 0 && norm != Norm::axes(&[0, 2]) {
                let merge = norm.step(Step::Merge(2)).prepare(&Simulator::default(), &layout).unwrap();
                merge.run(Args::new().shards(&[0.0; 0]).moments(&mut [0.0; 0])).unwrap();
            }
        }
    }
}

#[test]
fn wrong_buffers() {
    let norm = Norm::layer;
    assert_error!(failure(norm(), matrix(), |y| Args::new().y(y)), Error::Missing { .. }, "has no x");
    assert_error!(failure(norm(), matrix().rstd(), usual), Error::Missing { .. }, "has no rstd");
    assert_error!(failure(norm(), matrix(), |y| usual(y).bias(&X)), Error::Unexpected { .. }, "has a bias");
    let error = failure(norm(), matrix(), |y| usual(y).x(&[f16::ZERO; 8]));
    assert_error!(error, Error::WrongType { .. }, "x is f16, but the layout says f32");
    let error = failure(norm(), matrix().mean(), |y| usual(y).input_bytes(Role::Mean, F32, &[0u8; 8]));
    assert_error!(error, Error::ReadOnly { .. }, "mean is written");
}

#[test]
fn short_buffers() {
    let error = failure(Norm::layer(), matrix(), |y| usual(&mut y[..7]));
    assert_error!(error, Error::TooShort { .. }, "y has 7 elements, but the call needs 8");
    let error = failure(Norm::layer(), matrix().strides(Role::X, &[61, 1]), usual);
    assert_error!(error, Error::TooShort { .. }, "x has 64 elements, but the call needs 65");
    let error = failure(Norm::layer(), matrix().mean(), |outputs| {
        let (mean, y) = outputs.split_at_mut(1);
        usual(y).mean(mean)
    });
    assert_error!(error, Error::TooShort { .. }, "mean has 1 elements, but the call needs 2");
    let error = failure(Norm::layer(), matrix(), |y| usual(y).input_bytes(Role::X, F32, &cast_slice(&X)[..31]));
    assert_error!(error, Error::TooShort { .. }, "x has 7 elements");
    let error = failure(Norm::layer(), shaped(&[ANY, 5]), usual);
    assert_error!(error, Error::Ragged { .. }, "64 elements, which is no multiple of the 5");
}

#[test]
fn misaligned_bytes() {
    for skipped in 1..4 {
        let error =
            failure(Norm::layer(), matrix(), |y| usual(y).input_bytes(Role::X, F32, &cast_slice(&X)[skipped..]));
        assert_error!(error, Error::Misaligned { role: Role::X, .. }, "multiple of 4");
        for role in [Role::Y, Role::X] {
            let error = failure(Norm::layer(), matrix(), |y| {
                Args::new().x(&X).output_bytes(role, F32, &mut cast_slice_mut(y)[skipped..])
            });
            assert_error!(error, Error::Misaligned { .. }, &format!("{role} is at address 0x"));
        }
    }
}

#[test]
fn an_empty_buffer_needs_no_alignment() {
    let mut outputs = UNWRITTEN;
    let (x, y) = (&cast_slice::<_, u8>(&X)[1..1], &mut cast_slice_mut::<_, u8>(&mut outputs)[1..1]);
    let norm = Norm::layer().prepare(&Cpu, &shaped(&[ANY, 4])).unwrap();
    assert_eq!(norm.run(Args::new().input_bytes(Role::X, F32, x).output_bytes(Role::Y, F32, y)), Ok(()));
}

#[test]
fn outputs_that_would_collide() {
    let error = failure(Norm::layer(), matrix().strides(Role::X, &[5, 1]), |x| Args::new().x_in_place(x));
    assert_error!(error, Error::NotInPlace { .. }, "y cannot replace x");
    let error = failure(Norm::layer(), matrix().residual(F32, &[4]).sum(F32), |outputs| {
        let (residual, y) = outputs.split_at_mut(8);
        usual(y).residual_in_place(residual)
    });
    assert_error!(error, Error::NotInPlace { .. }, "sum cannot replace residual");
    let error = failure(Norm::layer(), matrix().strides(Role::Y, &[1, 2]), |y| usual(y).batch(3));
    assert_error!(error, Error::Spec(SpecError::SelfOverlap { .. }), "strides of y");
}

#[test]
fn bad_numbers() {
    for epsilon in [-1.0, f32::NAN, f32::INFINITY] {
        let error = failure(Norm::layer(), matrix(), |y| usual(y).epsilon(epsilon));
        assert_error!(error, Error::Scalar { .. }, &format!("epsilon is {epsilon}"));
    }
    let error = failure(Norm::layer().activation(Activation::Elu), matrix(), |y| usual(y).alpha(f32::NAN));
    assert_error!(error, Error::Scalar { .. }, "alpha is NaN");
    assert_error!(failure(Norm::layer(), matrix(), |y| usual(y).alpha(1.0)), Error::NotTaken { .. }, "gives alpha");
    assert_error!(failure(Norm::layer(), matrix(), |y| usual(y).len(4)), Error::NotTaken { .. }, "gives len");
    assert_error!(failure(Norm::axes(&[0]), matrix(), |y| usual(y).batch(2)), Error::NotTaken { .. }, "gives batch");
    assert_error!(failure(Norm::layer(), shaped(&[2, ANY]), usual), Error::Open { .. }, "leaves len open");
    let broadcast = shaped(&[ANY, 4]).strides(Role::X, &[0, 1]);
    assert_error!(
        failure(Norm::layer(), broadcast.strides(Role::Y, &[0, 1]), usual),
        Error::Open { .. },
        "leaves batch open"
    );
}

#[test]
fn a_gpu_that_is_not_there() {
    match cuda::open(usize::MAX).unwrap_err() {
        error @ Error::NoGpu { .. } => assert!(error.to_string().contains(&format!("no GPU {}", usize::MAX))),
        error => {
            assert!(error.to_string().contains("driver"), "{error}");
            assert_eq!(cuda::open(0).unwrap_err(), error);
        }
    }
}

/// Borrowed buffers cannot overlap, and only a GPU takes a workspace.
#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn overlaps_and_workspaces_on_a_gpu() {
    use mvn_runtime::cuda::Raw;
    use mvn_runtime::cudarc::driver::DevicePtr;

    const LEN: usize = 1 << 24;
    let context = cuda::open(0).unwrap();
    let stream = context.default_stream();
    let (x, mut y) = (stream.alloc_zeros::<f32>(LEN).unwrap(), stream.clone_htod(&vec![7.0f32; LEN]).unwrap());

    let norm = Norm::layer().prepare(&context, &shaped(&[LEN])).unwrap();
    let (needed, mut byte) = (norm.workspace_bytes(None, None).unwrap(), stream.alloc_zeros::<u8>(1).unwrap());
    let error = norm.launch(&stream, Args::new().x(&x).y(&mut y)).unwrap_err();
    assert_error!(error, Error::NoWorkspace { .. }, &format!("{needed} bytes"));
    let error = norm.launch(&stream, Args::new().x(&x).y(&mut y).workspace(&mut byte)).unwrap_err();
    assert_error!(error, Error::TooShort { .. }, &format!("workspace has 1 elements, but the call needs {needed}"));
    let read_only = Args::new().x(&x).y(&mut y).input_bytes(Role::Workspace, DType::U8, &byte);
    assert_error!(norm.launch(&stream, read_only).unwrap_err(), Error::ReadOnly { .. }, "workspace is written");

    let norm = Norm::layer().prepare(&context, &matrix()).unwrap();
    let (address, _guard) = y.device_ptr(&stream);
    let shifted = Args::new().x(Raw::<f32>::new(address, 8)).y(Raw::<f32>::new(address + 4, 8));
    // SAFETY: both lie within `y`, which outlives the call and is used on this stream alone.
    let error = unsafe { norm.launch_raw(stream.cu_stream(), shifted) }.unwrap_err();
    assert_error!(error, Error::Overlap { .. }, "y overlaps x");
    assert!(stream.clone_dtoh(&y).unwrap().iter().all(|&y| y == 7.0));
}
