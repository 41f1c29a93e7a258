//! Operations whose kernels were chosen by timing them.

use mvn_runtime::DType::{BF16, F16};
use mvn_runtime::Role;
use mvn_runtime::cuda::{Tuning, compiled_kernels};
use mvn_tests::{Buffers, Case, Sets, judge};

use crate::card::{Call, alone, context};

/// The planner's rules are far from the best on some of these, so another kernel wins there.
#[test]
#[ignore = "needs a GPU"]
fn they_keep_the_bound_at_any_batch_and_alignment() {
    let (_turn, context) = (alone(), context());
    let stream = context.new_stream().unwrap();
    let cases = [
        Case::layer("rows", BF16, &[300, 4096]).affine(),
        Case::new("batch statistics", BF16, &[3, 4096, 96], Sets::Axes(vec![0, 1])),
        Case::interleaved("groups", F16, &[10, 256, 512], 32).affine().backward(),
        Case::layer("transposed", F16, &[2, 1235, 576]).strides(Role::X, &[1235 * 576, 1, 1235]).affine().backward(),
    ];
    for case in cases {
        case.norm().prepare(&context, &case.layout()).unwrap();
        let planned = compiled_kernels();
        let prepared = case.norm().prepare(&Tuning::new(&context), &case.layout()).unwrap();
        assert!(compiled_kernels() > planned + 4, "{} tried no other kernels", case.name);

        let smaller = case.clone().declaring(0, case.shape()[0]).with_batch(1);
        for call in [Some(case.clone().shift(Role::X, 1)), (!case.reduces(0)).then_some(smaller), Some(case)]
            .into_iter()
            .flatten()
        {
            let before = Buffers::new(&call);
            let mut uploaded = Call::upload(&stream, &prepared, &call, &before).unwrap();
            uploaded.launch().unwrap();
            assert_eq!(judge(&call, &before, &uploaded.download().unwrap()), Ok(()), "{}", call.name);
        }
    }
}
