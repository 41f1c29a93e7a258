//! Deletes an unfinished file when a signal ends the process, which runs no destructors.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU};
use signal_hook::low_level::{emulate_default_handler, register};

/// Never freed, since a handler may be reading it on another thread.
static UNFINISHED: AtomicPtr<c_char> = AtomicPtr::new(null_mut());

/// From now on an interrupt deletes `path`, and no path that was named before.
pub fn delete_on_interrupt(path: &Path) -> io::Result<()> {
    let has_handlers = !UNFINISHED.swap(CString::new(path.as_os_str().as_bytes())?.into_raw(), SeqCst).is_null();
    if has_handlers {
        return Ok(());
    }
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU].into_iter().filter(|&signal| !is_ignored(signal)) {
        // SAFETY: a handler may call both functions, and the path ends in NUL.
        unsafe {
            register(signal, move || {
                libc::unlink(UNFINISHED.load(SeqCst));
                let _ = emulate_default_handler(signal);
            })
        }?;
    }
    Ok(())
}

/// As under `nohup`, whose wish a handler would overrule.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
