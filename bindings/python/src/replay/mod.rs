//! Replays PyTorch's eager calls. In Python, a call's checks and allocations take several times as long as its launch.
//!
//! The first call with a [`Key`] runs the Python function, while a [`Tape`] notes what that does. If it only allocates
//! outputs, launches once and makes [`noted`] calls, later calls with the key do those things without the function.

mod key;
mod recording;
pub mod tape;

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxBuildHasher;

use self::key::{Classes, Key, Tensor};
use self::recording::Recording;
use self::tape::Tape;
pub use self::tape::noted;
use crate::dlpack::Device;
use crate::library::Library;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

type Recordings = LruCache<Vec<u64>, Arc<Recording>, FxBuildHasher>;

/// Dropping a recording may run Python, so none is dropped under the lock.
fn recordings() -> MutexGuard<'static, Recordings> {
    static RECORDINGS: LazyLock<Mutex<Recordings>> = LazyLock::new(|| Mutex::new(no_recordings()));
    RECORDINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_recordings() -> Recordings {
    LruCache::with_hasher(CAPACITY, FxBuildHasher)
}

pub fn forget_all() {
    let _forgotten = std::mem::replace(&mut *recordings(), no_recordings());
}

/// Replays calls whose tensors are exactly of `tensor_classes`. Instances of `constant_classes` must never change.
///
/// `empty_on_cpu` and `empty_on_gpu` take a shape, strides and a type. The second allocates on `current_gpu()`.
/// `empty_beside` takes a tensor and a tuple of those three, and allocates on the tensor's device.
#[pyclass(frozen, module = "mvnorm._native")]
pub struct Replayer {
    library: Py<Library>,
    classes: Classes,
    empty_on_cpu: Py<PyAny>,
    empty_on_gpu: Py<PyAny>,
    empty_beside: Py<PyAny>,
    current_gpu: Py<PyAny>,
}

#[pymethods]
impl Replayer {
    #[new]
    fn new(
        library: Py<Library>,
        tensor_classes: Vec<Py<PyAny>>,
        constant_classes: Vec<Py<PyAny>>,
        empty_on_cpu: Py<PyAny>,
        empty_on_gpu: Py<PyAny>,
        empty_beside: Py<PyAny>,
        current_gpu: Py<PyAny>,
    ) -> Self {
        let classes = Classes { tensors: tensor_classes, constants: constant_classes };
        Self { library, classes, empty_on_cpu, empty_on_gpu, empty_beside, current_gpu }
    }

    /// The result of `function(*arguments)`. `modes` stands for all else that decides what the function does.
    #[pyo3(signature = (function, arguments, modes, /))]
    fn call<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
        modes: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        // An outer function's tape would miss what this call does.
        Tape::discard();
        let Some(mut key) = Key::of(self.library.get().exchange()?, &self.classes, function, arguments, modes) else {
            return function.call1(arguments);
        };
        let kept = recordings().get(&key.words).cloned();
        if let Some(recording) = kept
            && self.launch(&recording, &mut key.tensors)?
        {
            return recording.finish(function.py(), &key.tensors);
        }
        let (result, tape) = Tape::of(|| function.call1(arguments));
        let result = result?;
        if let Some(recording) = tape.and_then(|tape| Recording::new(tape, &key, &self.classes, &result)) {
            let _evicted = recordings().push(key.words, Arc::new(recording));
        }
        Ok(result)
    }
}

impl Replayer {
    /// Adds the outputs to the arguments' `tensors`. Does nothing if the operation was prepared for other conditions.
    fn launch(&self, recording: &Recording, tensors: &mut Vec<Tensor>) -> PyResult<bool> {
        let (library, x) = (self.library.get(), &recording.first_input(tensors));
        let (python, device) = (x.py(), recording.device());
        let arguments = tensors.len();
        let empty = match device {
            Device::Cpu => Some(&self.empty_on_cpu),
            Device::Cuda(ordinal) => {
                let current: usize = self.current_gpu.bind(python).call0()?.extract()?;
                (ordinal == current).then_some(&self.empty_on_gpu)
            }
        };
        for blank in &recording.blanks {
            let output = match empty {
                Some(empty) => empty.bind(python).call1(blank)?,
                None => self.empty_beside.bind(python).call1((x, blank))?,
            };
            let address = library.exchange()?.address(&output)?;
            tensors.push((output, address));
        }
        // After the allocations, since those may make a context current, and the target puts back the one that it found.
        let target = library.target(python, device)?;
        if !recording.call.entry.suits(python, target.as_ref())? {
            tensors.truncate(arguments);
            return Ok(false);
        }
        library.start(&recording.call, &recording.memory(tensors)?, target, x)?;
        Ok(true)
    }
}
