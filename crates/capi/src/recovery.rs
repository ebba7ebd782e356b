//! Recovering from a failure.

use std::ffi::c_int;

use comm::Recovery;
use iccl_ffi::arguments::{Out, non_null, write_result};
use iccl_ffi::error::{Outcome, entry};
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::infinicclResult_t;

/// Agrees with the other survivors on which ranks of `comm` are gone, and creates a communicator of
/// the rest, in the same order. Every rank that is still running must call this. It aborts `comm`,
/// whose handle stays valid until `infinicclCommDestroy`.
///
/// `lostRanks` gets the ranks of `comm` that are gone, in ascending order, and must have room for
/// as many ranks as `comm` has. `*lostCount` gets their number, which is 0 if only a connection had
/// broken. `*completed` gets the lowest `infinicclCommCompleted` of any survivor. All survivors get
/// the same values, and each of these three pointers may be null.
///
/// A rank that has been cut off from the others gets `infinicclRemoteError`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommRecover(
    comm: infinicclComm_t,
    newcomm: *mut infinicclComm_t,
    lostRanks: *mut c_int,
    lostCount: *mut c_int,
    completed: *mut u64,
) -> infinicclResult_t {
    let recover = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        let ranks = (!lostRanks.is_null()).then(|| non_null("lostRanks", lostRanks)).transpose()?;
        // SAFETY: the header requires `lostCount` and `completed` to be null or writable.
        let (lost_out, completed_out) =
            unsafe { (optional("lostCount", lostCount)?, optional("completed", completed)?) };
        COMMUNICATORS.insert(|| {
            let Recovery { communicator, lost, completed, .. } = parent.recover()?;
            if let Some(ranks) = ranks {
                for (index, &rank) in lost.iter().enumerate() {
                    // SAFETY: the header requires room for all ranks of `comm`, and `lost` has each
                    // at most once. `non_null` has checked the alignment.
                    unsafe { ranks.add(index).write(rank as c_int) };
                }
            }
            if let Some(out) = lost_out {
                out.set(lost.len() as c_int);
            }
            if let Some(out) = completed_out {
                out.set(completed);
            }
            Ok(communicator)
        })
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommRecover", || unsafe { write_result("newcomm", newcomm, recover) })
}

/// Returns in `*completed` how many collectives this rank has completed on `comm`, with valid
/// outputs. This does not wait for any rank or stream, and works after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommCompleted(
    comm: infinicclComm_t,
    completed: *mut u64,
) -> infinicclResult_t {
    let count = || Ok(COMMUNICATORS.get(comm)?.completed());
    // SAFETY: the header requires `completed` to be null or writable.
    entry("infinicclCommCompleted", || unsafe { write_result("completed", completed, count) })
}

/// # Safety
///
/// As for [`Out::new`].
unsafe fn optional<T>(name: &str, pointer: *mut T) -> Outcome<Option<Out<T>>> {
    // SAFETY: the caller keeps `pointer` writable for as long as the result lives.
    (!pointer.is_null()).then(|| unsafe { Out::new(name, pointer) }).transpose()
}
