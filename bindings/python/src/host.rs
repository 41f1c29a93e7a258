//! Runs a call on the CPU, whose slices must not overlap where Python's arrays may.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use mvn_codegen::Operands;
use mvn_runtime::__private::Argument;
use mvn_runtime::{Args, Flaw, HostBuffer, Input, Output, cpu};
use pyo3::prelude::*;
use rayon::ThreadPool;

use crate::dlpack::{Form, Memory};
use crate::error;
use crate::launch::Call;
use crate::name::Access;

pub fn run(python: Python<'_>, prepared: &cpu::Prepared, call: &Call, tensors: &[Memory]) -> PyResult<()> {
    let interleaved = interleaved_outputs(call, tensors)?;
    let is_interleaved = |tensor: &Memory| interleaved.has(tensor.name.operand);
    // Each is computed apart, in words that suit any type's alignment, and then copied into its place.
    let mut copies: Vec<_> = (call.forms.iter().zip(tensors).filter(|(_, tensor)| is_interleaved(tensor)))
        .map(|(form, tensor)| (form, tensor, vec![0u64; tensor.bytes.div_ceil(8)]))
        .collect();

    let (mut args, mut unused_copies): (Args<HostBuffer>, _) = (call.args(), copies.iter_mut());
    for tensor @ &Memory { name, dtype, address, bytes, .. } in tensors {
        let is_replacement = |output: &&Memory| output.name.is_output() && !is_interleaved(output);
        let start = match is_interleaved(tensor).then(|| unused_copies.next()).flatten() {
            Some((.., words)) => words.as_mut_ptr().cast(),
            None if bytes == 0 => ptr::dangling_mut(),
            None => ptr::with_exposed_provenance_mut::<u8>(address),
        };
        let argument = if name.is_output() {
            // SAFETY: the call keeps the memory alive. Whatever overlaps it is an input that gets no slice below.
            Argument::Tensor(dtype, unsafe { slice::from_raw_parts_mut(start, bytes) }.into_output())
        } else if let Some(output) = tensors.iter().filter(is_replacement).find(|output| overlap(output, tensor)) {
            Argument::ReplacedBy(output.name.operand)
        } else {
            // SAFETY: the call keeps the memory alive, and no output's slice overlaps it.
            Argument::Tensor(dtype, unsafe { slice::from_raw_parts(start, bytes) }.into_input())
        };
        args.put(name.operand, argument);
    }
    let pool = pool_after_fork();
    let run = || prepared.run(args);
    python.detach(|| if let Some(pool) = pool { pool.install(run) } else { run() }).map_err(error)?;

    for (form, tensor, words) in copies {
        // SAFETY: both hold the form's span, and the slices have ended with the run.
        unsafe { copy_elements(form, 0, words.as_ptr().cast(), ptr::with_exposed_provenance_mut(tensor.address)) };
    }
    Ok(())
}

fn overlap(a: &Memory, b: &Memory) -> bool {
    a.address.max(b.address) < (a.address + a.bytes).min(b.address + b.bytes)
}

/// Those that have another tensor in their gaps. It refuses the overlaps that a launch on a GPU refuses.
fn interleaved_outputs(call: &Call, tensors: &[Memory]) -> PyResult<Operands> {
    let problem = &call.entry.problem;
    let sizes = problem.sizes(call.batch.unwrap_or(1), 1);
    let mut interleaved = Operands::default();
    for output in tensors.iter().filter(|tensor| tensor.name.is_output()) {
        let (written, refuse) = (output.name.operand, |flaw: Flaw| Err(error(format!("{} {flaw}", output.name))));
        for other in tensors.iter().filter(|other| other.name.operand != written && overlap(output, other)) {
            let places = [output, other].map(|tensor| (tensor.name.operand, tensor.address as u64));
            if other.address == output.address && other.name.access == Access::Read {
                if !problem.can_replace(written, other.name.operand, sizes) {
                    return refuse(Flaw::NotInPlace { input: other.name.to_string() });
                }
            } else if problem.lie_side_by_side(places, sizes) {
                interleaved = interleaved | written;
            } else {
                return refuse(Flaw::Overlap { other: other.name.to_string() });
            }
        }
    }
    Ok(interleaved)
}

/// Copies the elements along `axis` and the later axes, and leaves the gaps between them alone.
///
/// # Safety
///
/// Both pointers are valid for the span of those axes, and the two spans lie apart.
unsafe fn copy_elements(form: &Form, axis: usize, from: *const u8, to: *mut u8) {
    let bytes = form.dtype.bytes();
    // SAFETY: each offset is that of an element.
    unsafe {
        match (&form.shape[axis..], &form.strides[axis..]) {
            (&[len], [1]) => ptr::copy_nonoverlapping(from, to, len * bytes),
            (&[len, ..], &[stride, ..]) => {
                for offset in (0..len).map(|index| index * stride * bytes) {
                    copy_elements(form, axis + 1, from.add(offset), to.add(offset));
                }
            }
            _ => ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}

/// A forked child has none of the threads of its parent's pool, and would wait for them for ever.
fn pool_after_fork() -> Option<&'static ThreadPool> {
    static POOL: Mutex<Option<(u32, Option<&ThreadPool>)>> = Mutex::new(None);
    let forks = Some(forks_since_first_call()).filter(|&forks| forks > 0)?;
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if pool.is_none_or(|(owner, _)| owner != forks) {
        *pool = Some((forks, cpu::threads::builder().build().ok().map(|pool| &*Box::leak(Box::new(pool)))));
    }
    let pool = pool.and_then(|(_, pool)| pool);
    if pool.is_none() {
        cpu::threads::work_alone();
    }
    pool
}

/// How many forks lie between this process and the one that first called. Asking for its id would take a system call.
fn forks_since_first_call() -> u32 {
    static FORKS: AtomicU32 = AtomicU32::new(0);
    #[cfg(unix)]
    {
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only adds to an atomic, and Python never unloads an extension.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
    }
    FORKS.load(Ordering::Relaxed)
}
