//! What a thread's function has done so far, while it is being recorded.

use std::cell::RefCell;

use mvn_codegen::Operand;
use mvn_runtime::DType;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dlpack::{Device, Memory};
use crate::launch::Call;
use crate::name::{Access, Fit};

thread_local! {
    static OPEN: RefCell<Option<Tape>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Tape {
    pub launches: Vec<Launch>,
    /// Each function, with its arguments.
    pub calls: Vec<(Py<PyAny>, Py<PyTuple>)>,
}

pub struct Launch {
    pub call: Call,
    /// Each with its tensor.
    pub operands: Vec<(Place, Py<PyAny>)>,
}

/// Where an operand lies in its tensor.
pub struct Place {
    pub operand: Operand,
    pub fit: Fit,
    pub access: Access,
    pub dtype: DType,
    pub device: Device,
    pub offset: usize,
    pub bytes: usize,
}

impl Tape {
    /// There is none if it was discarded meanwhile.
    pub fn of<T>(action: impl FnOnce() -> T) -> (T, Option<Self>) {
        OPEN.set(Some(Self::default()));
        (action(), OPEN.take())
    }

    pub fn discard() {
        OPEN.take();
    }

    pub fn note_launch(call: Call, memory: Vec<Memory>) {
        let place = |Memory { name, dtype, device, offset, bytes, owner, .. }: Memory| {
            (
                Place { operand: name.operand, fit: name.fit, access: name.access, dtype, device, offset, bytes },
                owner.unbind(),
            )
        };
        if let Some(mut tape) = OPEN.take() {
            tape.launches.push(Launch { call, operands: memory.into_iter().map(place).collect() });
            OPEN.set(Some(tape));
        }
    }
}

/// Calls `function(*arguments)` after a launch, and has each replay call it too, with that replay's tensors.
#[pyfunction]
#[pyo3(signature = (function, /, *arguments))]
pub fn noted<'py>(function: Bound<'py, PyAny>, arguments: Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
    // Whatever the function does, as in a user's hook, it will do again in a replay.
    let tape = OPEN.take();
    let result = function.call1(&arguments)?;
    OPEN.set(tape.map(|mut tape| {
        tape.calls.push((function.unbind(), arguments.unbind()));
        tape
    }));
    Ok(result)
}
