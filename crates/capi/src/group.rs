//! Groups of calls that run concurrently.

use iccl_ffi::arguments::Out;
use iccl_ffi::error::{CError, entry};
use iccl_ffi::group;
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::COMMUNICATORS;
use crate::infinicclResult_t;
use crate::request::{self, infinicclRequest_t};

/// Opens a group on this thread. Until the group ends, operations are validated and recorded, but
/// nothing is sent. Groups may be nested, and may span several communicators.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGroupStart() -> infinicclResult_t {
    entry("infinicclGroupStart", || {
        recording::open();
        Ok(())
    })
}

/// Ends a group. Ending the outermost group runs all its calls concurrently, so that none has to
/// wait for an earlier one, and blocks until those on host memory have finished. If any of the
/// calls was rejected, this fails with the same code and nothing is sent.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclGroupEnd() -> infinicclResult_t {
    group_entry("infinicclGroupEnd", || {
        let ((), parts) = recording::close(|| Ok(()), |handle| COMMUNICATORS.get(handle))?;
        group::run(parts)
    })
}

/// Ends the outermost group, and starts its calls without waiting for them. They make progress
/// while the program does something else, and own their buffers until `infinicclWait` returns. Any
/// number of requests may be in flight. If this fails, there is no request and no buffer is in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGroupEndAsync(
    request: *mut infinicclRequest_t,
) -> infinicclResult_t {
    group_entry("infinicclGroupEndAsync", || {
        let validate = || {
            if recording::is_open() {
                return Err(CError::usage("an inner group cannot start before the one around it"));
            }
            // SAFETY: the header requires `request` to be null or writable.
            unsafe { Out::new("request", request) }
        };
        let (request, parts) = recording::close(validate, |handle| COMMUNICATORS.get(handle))?;
        request.set(request::start(parts)?);
        Ok(())
    })
}
