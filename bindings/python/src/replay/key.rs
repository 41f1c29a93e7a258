//! All of a call's arguments but the tensors' addresses and values, as words that are quick to hash.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::dlpack::Exchange;

/// With its address.
pub type Tensor<'py> = (Bound<'py, PyAny>, usize);

pub struct Classes {
    pub tensors: Vec<Py<PyAny>>,
    /// Their instances are told apart by their addresses.
    pub constants: Vec<Py<PyAny>>,
}

impl Classes {
    /// Whether the value is immutable, and so has no tensor in it.
    pub fn is_constant(&self, value: &Bound<PyAny>) -> bool {
        match value.cast::<PyTuple>() {
            Ok(items) => items.iter().all(|item| self.is_constant(&item)),
            Err(_) => {
                value.is_exact_instance_of::<PyInt>()
                    || value.is_exact_instance_of::<PyFloat>()
                    || value.is_exact_instance_of::<PyString>()
                    || is_of(&self.constants, value)
            }
        }
    }
}

fn is_of(classes: &[Py<PyAny>], value: &Bound<PyAny>) -> bool {
    classes.iter().any(|class| class.as_ptr() == value.get_type_ptr().cast())
}

pub struct Key<'py> {
    pub words: Vec<u64>,
    /// Each tensor among the arguments, once.
    pub tensors: Vec<Tensor<'py>>,
    /// The objects whose addresses are among the words.
    pub constants: Vec<Bound<'py, PyAny>>,
}

impl<'py> Key<'py> {
    /// `None` if an argument is of another class, or is a tensor without aligned memory.
    pub fn of(
        exchange: &Exchange,
        classes: &Classes,
        function: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
        modes: u64,
    ) -> Option<Self> {
        let key =
            Self { words: Vec::with_capacity(120), tensors: Vec::with_capacity(8), constants: Vec::with_capacity(16) };
        let mut reader = Reader { exchange, classes, key };
        reader.key.words.push(modes);
        reader.constant(function);
        reader.value(arguments, 0)?;
        Some(reader.key)
    }
}

struct Reader<'a, 'py> {
    exchange: &'a Exchange,
    classes: &'a Classes,
    key: Key<'py>,
}

impl<'py> Reader<'_, 'py> {
    /// A value's words start with its class, and tell where they end, so that different arguments have different keys.
    fn value(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Option<()> {
        // A list may hold itself.
        const MAX_DEPTH: usize = 8;
        self.push(value.get_type_ptr().addr());
        if is_of(&self.classes.tensors, value) {
            self.tensor(value)?;
        } else if is_of(&self.classes.constants, value) {
            self.constant(value);
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            self.key.words.push(number.value().to_bits());
        } else if value.is_exact_instance_of::<PyInt>() {
            self.key.words.push(value.extract::<i64>().ok()?.cast_unsigned());
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            self.text(text.to_str().ok()?);
        } else if depth == MAX_DEPTH {
            return None;
        } else if let Ok(items) = value.cast::<PyTuple>() {
            self.push(items.len());
            items.iter_borrowed().try_for_each(|item| self.value(&item, depth + 1))?;
        } else if let Ok(items) = value.cast_exact::<PyList>() {
            self.value(&items.to_tuple(), depth)?;
        } else {
            let entries = value.cast_exact::<PyDict>().ok()?;
            self.push(entries.len());
            entries.iter().flat_map(<[_; 2]>::from).try_for_each(|item| self.value(&item, depth + 1))?;
        }
        Some(())
    }

    fn tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Option<()> {
        let earlier = self.key.tensors.iter().position(|(known, _)| known.is(tensor));
        self.push(earlier.unwrap_or(self.key.tensors.len()));
        if earlier.is_some() {
            return Some(());
        }
        let (python, address) = (tensor.py(), self.exchange.glance(tensor, &mut self.key.words)?);
        // DLPack tells neither. Python has only one `True` and one `False`.
        let is_negated = tensor.call_method0(intern!(python, "is_neg"));
        for answer in [is_negated, tensor.getattr(intern!(python, "requires_grad"))] {
            self.push(answer.ok()?.as_ptr().addr());
        }
        self.key.tensors.push((tensor.clone(), address));
        Some(())
    }

    fn constant(&mut self, value: &Bound<'py, PyAny>) {
        self.push(value.as_ptr().addr());
        self.key.constants.push(value.clone());
    }

    fn text(&mut self, text: &str) {
        let (words, rest) = text.as_bytes().as_chunks();
        self.push(text.len());
        self.key.words.extend(words.iter().copied().map(u64::from_ne_bytes));
        self.key.words.push(rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    }

    fn push(&mut self, word: usize) {
        self.key.words.push(word as u64);
    }
}
