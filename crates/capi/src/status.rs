//! The library's version, and errors as text.

use std::ffi::{c_char, c_int};

use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{entry, last_culprit, last_error};

use crate::communicator::infinicclComm_t;
use crate::infinicclResult_t;

const fn number(digits: &str) -> c_int {
    match c_int::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => unreachable!(),
    }
}

const VERSION: c_int = number(env!("CARGO_PKG_VERSION_MAJOR")) * 10_000
    + number(env!("CARGO_PKG_VERSION_MINOR")) * 100
    + number(env!("CARGO_PKG_VERSION_PATCH"));

/// Returns the version of the loaded library in `*version`, in the form of
/// `INFINICCL_VERSION_CODE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGetVersion(version: *mut c_int) -> infinicclResult_t {
    // SAFETY: the header requires `version` to be null or writable.
    entry("infinicclGetVersion", || unsafe { write_result("version", version, || Ok(VERSION)) })
}

/// Returns a short, static description of a result code. The result is never null.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGetErrorString(result: infinicclResult_t) -> *const c_char {
    result.description().as_ptr()
}

/// Returns the message of this thread's most recent error, or "" if there has been none. The
/// message names the argument or the rank to look at, and stays valid until the thread's next
/// error. `comm` is ignored, and may be null.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGetLastError(comm: infinicclComm_t) -> *const c_char {
    _ = comm;
    last_error()
}

/// Returns the rank that this thread's most recent error tells you to look at, or -1 if it names
/// none. That is the rank which died, left, aborted, made another call or came too late, or one end
/// of a connection that broke. It is numbered within the communicator of the call that failed.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGetLastErrorRank() -> c_int {
    last_culprit()
}
