//! The common path from an operation's C arguments to a call of `comm`.

use std::ffi::c_void;

use comm::{Communicator, Stream};
use iccl_ffi::error::Outcome;
use iccl_ffi::operation::{Operation, run_or_record};
use iccl_ffi::recording::group_entry;

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::infinicclResult_t;

/// Runs the call that `describe` builds, or adds it to this thread's open group. Errors name the
/// exported `function`.
///
/// # Safety
///
/// As for [`Stream::from_raw`].
#[inline(always)]
pub(crate) unsafe fn submit<B: Send + 'static>(
    function: &str,
    handle: infinicclComm_t,
    stream: *mut c_void,
    describe: impl FnOnce(&Communicator) -> Outcome<Operation<B>>,
) -> infinicclResult_t {
    group_entry(function, || {
        let comm = COMMUNICATORS.get(handle)?;
        // SAFETY: the caller passes null, or a stream of the rank's device that outlives the call.
        run_or_record(handle, &comm, describe(&comm)?, unsafe { Stream::from_raw(stream) })
    })
}
