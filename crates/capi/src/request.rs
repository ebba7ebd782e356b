//! Groups that are in flight.

use std::ffi::c_int;

use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{Outcome, entry};
use iccl_ffi::group::{CommGroup, StartedGroup};
use iccl_ffi::handles::Table;

use crate::infinicclResult_t;

/// An opaque type, which exists only to give requests a pointer type of their own.
pub struct infinicclRequest;

/// A request: the calls of a group that are in flight, from `infinicclGroupEndAsync` until
/// `infinicclWait`.
pub type infinicclRequest_t = *mut infinicclRequest;

static REQUESTS: Table<StartedGroup> =
    Table::new(0xC9, "request", "a request that has not been waited for");

/// Starts `parts`, and returns their request.
pub(crate) fn start(parts: Vec<CommGroup>) -> Outcome<infinicclRequest_t> {
    Ok(REQUESTS.insert(|| StartedGroup::start(parts))?.cast())
}

/// Blocks until the calls of `request` have finished or failed, including those on devices, and
/// returns their result. In both cases, their buffers may then be reused and the handle is no
/// longer valid. Every request must be waited for exactly once, on any thread and in any order.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclWait(request: infinicclRequest_t) -> infinicclResult_t {
    entry("infinicclWait", || REQUESTS.remove(request.cast())?.wait())
}

/// Sets `*done` to 1 if the request has finished or failed, so that `infinicclWait` would not
/// block, and otherwise to 0. The request stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclTest(
    request: infinicclRequest_t,
    done: *mut c_int,
) -> infinicclResult_t {
    let is_done = || Ok(REQUESTS.get(request.cast())?.is_done().into());
    // SAFETY: the header requires `done` to be null or writable.
    entry("infinicclTest", || unsafe { write_result("done", done, is_done) })
}
