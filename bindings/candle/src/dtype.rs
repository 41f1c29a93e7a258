//! The types that both candle and mvn have.

use mvn_runtime::DType;

const SHARED: [(candle_core::DType, DType); 5] = [
    (candle_core::DType::F32, DType::F32),
    (candle_core::DType::BF16, DType::BF16),
    (candle_core::DType::F16, DType::F16),
    (candle_core::DType::U8, DType::U8),
    (candle_core::DType::F8E4M3, DType::F8E4M3),
];

pub(crate) fn from_candle(dtype: candle_core::DType) -> Option<DType> {
    SHARED.into_iter().find_map(|(theirs, ours)| (theirs == dtype).then_some(ours))
}

pub(crate) fn is_shared(dtype: DType) -> bool {
    SHARED.iter().any(|&(_, ours)| ours == dtype)
}

/// Whether it is a type that has gradients.
pub(crate) fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
}
