//! Timeouts of communicators and of single calls.

use std::time::Duration;

use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{CError, Outcome, entry};
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::infinicclResult_t;

/// Converts the argument `seconds` to a timeout. A value too large to represent means no timeout.
pub(crate) fn timeout_of(seconds: f64) -> Outcome<Duration> {
    if seconds > 0.0 {
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        return Ok(timeout.max(Duration::from_nanos(1)));
    }
    let problem = format_args!("is {seconds}, but must be above 0, or INFINITY for no timeout");
    Err(CError::argument("seconds", problem))
}

/// Returns in `*seconds` how long this rank's calls on `comm` may wait without progress, or
/// `INFINITY` if there is no timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommGetTimeout(
    comm: infinicclComm_t,
    seconds: *mut f64,
) -> infinicclResult_t {
    let timeout = || match COMMUNICATORS.get(comm)?.timeout() {
        Duration::MAX => Ok(f64::INFINITY),
        timeout => Ok(timeout.as_secs_f64()),
    };
    // SAFETY: the header requires `seconds` to be null or writable.
    entry("infinicclCommGetTimeout", || unsafe { write_result("seconds", seconds, timeout) })
}

/// Raises or lowers the timeout of `comm`, or turns it off with `INFINITY`. The change affects only
/// this rank. It also applies to calls that are in flight, and to communicators that are later
/// split or shrunk from `comm`. A call that needs a dead rank fails whatever the timeout.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclCommSetTimeout(
    comm: infinicclComm_t,
    seconds: f64,
) -> infinicclResult_t {
    entry("infinicclCommSetTimeout", || {
        Ok(COMMUNICATORS.get(comm)?.set_timeout(timeout_of(seconds)?)?)
    })
}

/// Sets the timeout of all collectives, sends and receives in this thread's outermost open group,
/// in place of their communicators' timeouts. It may be longer or shorter, and `INFINITY` turns it
/// off. Set a longer timeout on every rank that may have to wait.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGroupSetTimeout(seconds: f64) -> infinicclResult_t {
    group_entry("infinicclGroupSetTimeout", || recording::set_timeout(timeout_of(seconds)?))
}
