//! Joining the replacements that `icclrun` starts for dead ranks.

use iccl_ffi::arguments::write_result;
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::infinicclResult_t;

/// Aborts `comm`, and creates a communicator of all the job's ranks, including the replacements
/// that `icclrun --max-restarts` has started. Every surviving rank must call this, and matches a
/// replacement's `infinicclCommInitAll`. The ranks keep their numbers. The new communicator has
/// the options and the timeout of `comm`, whose handle stays valid until it is destroyed.
///
/// This fails at once if some rank has finished or is not replaced. In a job without
/// `--max-restarts`, it returns `infinicclInvalidUsage` and leaves `comm` unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommRejoin(
    comm: infinicclComm_t,
    newcomm: *mut infinicclComm_t,
) -> infinicclResult_t {
    let rejoin = || {
        recording::reject_in_group()?;
        let old = COMMUNICATORS.get(comm)?;
        COMMUNICATORS.insert(|| Ok(old.rejoin()?))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommRejoin", || unsafe { write_result("newcomm", newcomm, rejoin) })
}
