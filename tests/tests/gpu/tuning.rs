//! Operations whose kernels were chosen by timing them.

use mvn_runtime::DType::{BF16, F16};
use mvn_runtime::Role;
use mvn_runtime::cuda::{Prepared, Tuning};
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
        Case::new("batch statistics", BF16, &[3, 4096, 96], Sets::Axes(vec![0, 1])).statistics(),
        Case::interleaved("groups", F16, &[10, 256, 512], 32).affine().backward(),
        Case::layer("transposed", F16, &[2, 1235, 576]).strides(Role::X, &[1235 * 576, 1, 1235]).affine().backward(),
    ];
    let judged = |prepared: &Prepared, case: &Case| {
        let before = Buffers::new(case);
        let mut call = Call::upload(&stream, prepared, case, &before).unwrap();
        call.launch().unwrap();
        let after = call.download().unwrap();
        assert_eq!(judge(case, &before, &after), Ok(()), "{}", case.name);
        after
    };
    let has_other_bits = |case: &&Case| {
        let (norm, layout) = (case.norm(), case.layout());
        let (planned, tuned) =
            (norm.prepare(&context, &layout), norm.prepare(&Tuning::new(&context), &layout).unwrap());
        judged(&tuned, &(*case).clone().shift(Role::X, 1));
        if !case.reduces(0) {
            judged(&tuned, &(*case).clone().declaring(0, case.shape()[0]).with_batch(1));
        }
        judged(&tuned, case).same_bits(&judged(&planned.unwrap(), case)).is_err()
    };
    assert!(cases.iter().filter(has_other_bits).count() > 0, "no other kernel than the planner's has run");
}
