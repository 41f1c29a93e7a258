//! Tensors in `.npy` and `.safetensors` files. They are streamed, so that no second copy is held in memory.

mod array;
mod destination;
#[cfg(unix)]
mod interrupt;
mod npy;
mod safetensors;
mod source;

pub use destination::Destination;
pub use source::Source;

const _: () = assert!(cfg!(target_endian = "little"), "tensors are written as they lie in memory");
