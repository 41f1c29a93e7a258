//! Everything that needs no GPU, in one binary.

mod backward;
mod candidates;
mod differences;
mod extremes;
mod huge;
mod mutation;
mod plans;
mod random;
mod sizes;
mod traffic;
mod trust;

macro_rules! devices {
    ($($name:ident: $device:expr, planned for $gpu:expr;)+) => {$(
        mod $name {
            use mvn_tests::*;

            table_tests!(gpu: $gpu, check: |cases| check_all(&$device, cases));

            #[test]
            fn batch_invariance() {
                properties::batch_invariance(&$device, 1 << 16);
            }

            #[test]
            fn invariance_to_channels() {
                properties::invariance_to_channels(&$device);
            }

            #[test]
            fn shards_make_the_whole() {
                properties::shards_make_the_whole(&$device);
            }
        }
    )+};
}

devices! {
    // The planner's thresholds mean nothing to the CPU, so it takes those with the smaller cases.
    cpu: mvn_runtime::Cpu, planned for Simulated::sm_75().0;
    sm_75: Simulated::sm_75(), planned for Simulated::sm_75().0;
    sm_90: Simulated::sm_90(), planned for Simulated::sm_90().0;
}
