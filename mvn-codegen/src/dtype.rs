//! Element types.

named_enum! {
    /// The type of a tensor's elements.
    #[non_exhaustive]
    pub enum DType: "type" {
        /// IEEE half precision.
        F16 = "f16",
        /// bfloat16.
        BF16 = "bf16",
        /// IEEE single precision.
        F32 = "f32",
        /// IEEE double precision, for moments only.
        F64 = "f64",
        /// 8-bit float up to 448, for outputs only.
        F8E4M3 = "f8e4m3",
        /// 8-bit float up to 57344, for outputs only.
        F8E5M2 = "f8e5m2",
        /// Integers from -127 to 127, for outputs only.
        I8 = "i8",
        /// Bytes: for a formula's masks, for the workspace and for buffers whose type is named at run time.
        U8 = "u8",
    }
}

impl DType {
    /// The size of an element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The magnitude at which a quantized type saturates; `None` for the other types.
    pub const fn saturation(self) -> Option<f32> {
        match self {
            Self::F8E4M3 => Some(448.0),
            Self::F8E5M2 => Some(57344.0),
            Self::I8 => Some(127.0),
            _ => None,
        }
    }
}
