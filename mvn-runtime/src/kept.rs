//! What the macro's code works out once, and keeps in a static.

use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use crate::{Cpu, Error, Formula, Layout, Norm, cpu};

/// Unlike a `LazyLock`, it has no generic method and no destructor, which each user's build would have to compile.
#[derive(Debug)]
pub struct Kept<T>(ManuallyDrop<OnceLock<T>>);

impl<T> Kept<T> {
    /// Nothing yet.
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self(ManuallyDrop::new(OnceLock::new()))
    }
}

impl Kept<Formula> {
    /// The formula of a text that the macro has accepted.
    pub fn parsed(&self, text: &str) -> &Formula {
        self.0.get_or_init(|| text.parse().expect("the macro has parsed the same text"))
    }
}

impl Kept<Result<cpu::Prepared, Error>> {
    /// The operation, ready to run on the CPU.
    pub fn prepared(&self, norm: fn() -> Norm, layout: fn() -> Layout) -> Result<&cpu::Prepared, Error> {
        self.0.get_or_init(|| norm().prepare(&Cpu, &layout())).as_ref().map_err(Error::clone)
    }
}
