//! All that a device needs to know of one call.

use candle_core::{Error, Result, Storage, Tensor};
use mvn_runtime::__private::Argument;
use mvn_runtime::{Args, Buffer, DType};

use crate::dtype::from_candle;
use crate::form::Batch;
use crate::signature::Signature;

pub(crate) struct Call<'a> {
    pub signature: &'a Signature,
    pub batch: &'a Batch,
    pub epsilon: f64,
    pub scalars: &'a [(String, f64)],
    pub inputs: &'a [Input<'a>],
}

impl Call<'_> {
    /// The arguments that are not buffers.
    #[inline]
    pub fn numbers<B: Buffer>(&self) -> Args<B> {
        let args = || Args::of(&self.signature.text).epsilon(self.epsilon as f32);
        let mut args = self.batch.size().map_or_else(args, |size| args().batch(size));
        for (name, value) in self.scalars {
            if let Some(operand) = self.signature.text.operand(name) {
                args.put(operand, Argument::Scalar(*value as f32));
            }
        }
        args
    }
}

/// Where an input lies.
pub(crate) struct Input<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub storage: &'a Storage,
    /// In bytes. That of an empty tensor may lie beyond the storage.
    pub offset: usize,
}

impl<'a> Input<'a> {
    pub fn of(name: &'a str, tensor: &Tensor, storage: &'a Storage) -> Result<Self> {
        let dtype = from_candle(tensor.dtype()).ok_or_else(|| Error::UnsupportedDTypeForOp(tensor.dtype(), "mvn"))?;
        Ok(Self { name, dtype, storage, offset: tensor.layout().start_offset() * dtype.bytes() })
    }
}
