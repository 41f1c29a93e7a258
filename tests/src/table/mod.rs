//! The cases that every device runs, in groups.

mod backward;
mod features;
mod kinds;
mod layouts;
mod long_sums;
mod mixed;
mod numerics;
mod requests;
mod steps;
mod thresholds;
mod vectors;

pub use backward::{
    backward_broadcasts, backward_features, backward_kinds, backward_outputs, backward_placements, backward_sizes,
};
pub use features::{feature_pairs, features};
pub use kinds::kinds;
pub use layouts::{any_axes, blocks, broadcasts, open_sizes, placements};
pub use long_sums::backward_long_sums;
pub use mixed::mixed_layouts;
pub use numerics::numerics;
pub use requests::request_sizes;
pub use steps::steps;
pub use thresholds::{backward_thresholds, thresholds};
pub use vectors::{onnx, reference};

/// Declares a test for each group of the table, which passes its cases to `$check`. `$gpu` is what they are planned for.
#[macro_export]
macro_rules! table_tests {
    ($(#[$attribute:meta])* gpu: $gpu:expr, check: $check:expr) => {
        $crate::table_tests!(@each [$(#[$attribute])*] $check;
            kinds() numerics() broadcasts() placements() any_axes() blocks() open_sizes() request_sizes() mixed_layouts()
            features() feature_pairs() steps() reference() thresholds(&$gpu)
            backward_kinds() backward_outputs() backward_features() backward_broadcasts() backward_placements()
            backward_sizes() backward_long_sums() backward_thresholds(&$gpu));

        #[test]
        #[ignore = "needs ONNX's cases in the folder that MVN_ONNX_VECTORS names"]
        fn onnx() {
            $check(&$crate::table::onnx());
        }
    };
    (@each $attributes:tt $check:expr; $($group:ident $arguments:tt)+) => {
        $($crate::table_tests!(@one $attributes $check; $group $arguments);)+
    };
    (@one [$($attributes:tt)*] $check:expr; $group:ident $arguments:tt) => {
        #[test]
        $($attributes)*
        fn $group() {
            $check(&$crate::table::$group $arguments);
        }
    };
}
