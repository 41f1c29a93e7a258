//! The names of the tensors of an operation that options spell.

named_enum! {
    /// A buffer of a call. "Per set" means dense, in the order of the axes that are not reduced.
    #[non_exhaustive]
    pub enum Role: "tensor" {
        /// The input.
        X = "x",
        /// Added to x first.
        Residual = "residual",
        /// Multiplies the normalized value.
        Scale = "scale",
        /// Added after the scale.
        Bias = "bias",
        /// One f32 by which a quantized y is divided.
        OutScale = "out_scale",
        /// Count, mean and M2 to normalize with: three f64 per set.
        GivenMoments = "given_moments",
        /// A stored mean to normalize with, or the saved one for the backward step: f32 per set.
        GivenMean = "given_mean",
        /// A stored variance to normalize with: f32 per set.
        GivenVariance = "given_variance",
        /// The saved rstd, for the backward step: f32 per set.
        GivenRstd = "given_rstd",
        /// The gradient of y.
        Dy = "dy",
        /// The gradient of the sum, which is added to dx.
        Dsum = "dsum",
        /// The moments of several shards, one shard after the other.
        Shards = "shards",
        /// The output.
        Y = "y",
        /// Output: x plus the residual.
        Sum = "sum",
        /// Output: the mean, f32 per set.
        Mean = "mean",
        /// Output: the reciprocal of the deviation, f32 per set.
        Rstd = "rstd",
        /// Output: the scale that was computed for a quantized y, f32 per set.
        RowScale = "row_scale",
        /// Output: count, mean and M2, three f64 per set.
        Moments = "moments",
        /// Output: the gradient of x, and of a residual that is shaped like x.
        Dx = "dx",
        /// Output: the gradient of the scale, dense and of its shape.
        Dscale = "dscale",
        /// Output: the gradient of the bias, dense and of its shape.
        Dbias = "dbias",
        /// Scratch memory on the GPU. Its contents do not matter, before or after.
        Workspace = "workspace",
    }
}

impl Role {
    /// Whether a call writes the buffer.
    pub fn is_output(self) -> bool {
        self >= Self::Y
    }

    /// The output that may share this input's buffer.
    pub fn in_place_output(self) -> Option<Self> {
        match self {
            Self::X => Some(Self::Y),
            Self::Residual => Some(Self::Sum),
            _ => None,
        }
    }

    /// Whether the tensor has, or is broadcast to, a value for each element of x.
    pub fn is_elementwise(self) -> bool {
        use Role::*;
        matches!(self, X | Residual | Scale | Bias | Y | Sum | Dy | Dsum | Dx | Dscale | Dbias)
    }

    /// The tensor whose gradient this is, where that is a sum over a broadcast.
    pub(crate) fn summed_for(self) -> Option<Self> {
        match self {
            Self::Dscale => Some(Self::Scale),
            Self::Dbias => Some(Self::Bias),
            _ => None,
        }
    }
}
