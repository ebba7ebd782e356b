//! Ending a communicator's calls, or the communicator.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::handles::{Handle, HandleRef};
use iccl_os::idle;

use crate::export::export;
use crate::jobs;
use crate::operators::OPERATORS;
use crate::result::Progress;
use crate::state::{COMMS, Comm, Flag, Ready};

/// How long an abort waits for calls that may be about to complete. A stream can pass a call a
/// moment before our threads have finished their part of it.
const GRACE: Duration = Duration::from_secs(1);

/// Makes sure that no call of `comm` stays in flight.
///
/// Clients abort every communicator that they are done with, so one that is idle must not fail on
/// the other ranks, which may still be receiving its last call's data.
pub(crate) fn end_calls(comm: &HandleRef<'_, Arc<Comm>>) {
    comm.cancel_job();
    let Ok(communicator) = comm.communicator() else { return };
    let is_idle = idle::poll(|waited| {
        if communicator.status().is_err() || waited > GRACE {
            return Some(false);
        }
        (!comm.is_shared() && !comm.has_jobs() && communicator.is_idle()).then_some(true)
    });
    if !is_idle {
        communicator.abort();
    }
}

/// Drops `comm` at the end of the open group. Freeing its memory waits for the whole device, so the
/// group's other communicators must have been aborted by then.
fn release(handle: Handle, comm: HandleRef<'static, Arc<Comm>>) -> Outcome<Progress> {
    OPERATORS.destroy_all(handle);
    let last = Arc::clone(&comm);
    drop(comm);
    jobs::submit(false, move || {
        drop(last);
        Ok(())
    })
}

export! {
    fn ncclCommFinalize(comm: Handle) {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        let comm = Ready::of(comm)?;
        if comm.state.has(Flag::Revoked) || !comm.state.set(Flag::Finalized) {
            return Err(CError::argument("comm", "has already been finalized or revoked"));
        }
        jobs::submit_on(&comm.state, |comm| Ok(comm.communicator()?.synchronize()?))
    }

    fn ncclCommDestroy(comm: Handle) {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        COMMS.get(comm)?.await_jobs()?;
        release(comm, COMMS.remove(comm)?)
    }

    fn ncclCommAbort(comm: Handle) {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        let state = COMMS.remove(comm)?;
        end_calls(&state);
        release(comm, state)
    }

    fn ncclCommRevoke(comm: Handle, revokeFlags: c_int) {
        if comm.is_null() {
            return Ok(());
        }
        if revokeFlags != 0 {
            let problem = format_args!("is {revokeFlags}, but must be 0");
            return Err(CError::argument("revokeFlags", problem));
        }
        let comm = COMMS.get(comm)?;
        if comm.has(Flag::Finalized) || !comm.set(Flag::Revoked) {
            return Err(CError::argument("comm", "has already been finalized or revoked"));
        }
        end_calls(&comm);
        Ok(())
    }
}
