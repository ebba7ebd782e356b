//! The calls that create or end a communicator. Each is a *job*, which runs at the end of the open
//! group if there is one, and on a thread of its own if the communicator is non-blocking.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use comm::Communicator;
use iccl_core::clock::Cancellation;
use iccl_ffi::arguments::non_null;
use iccl_ffi::error::{Outcome, catch_panic};
use iccl_ffi::handles::Handle;
use iccl_ffi::recording;
use iccl_os::process;

use crate::result::Progress;
use crate::state::{Busy, COMMS, Comm};

thread_local! {
    /// Whether the open group has a job that goes on after the group has ended.
    static HAS_NON_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `job` now, or at the end of the open group.
pub(crate) fn submit(
    is_non_blocking: bool,
    job: impl FnOnce() -> Outcome + Send + 'static,
) -> Outcome<Progress> {
    if !is_non_blocking {
        return recording::submit_job(Box::new(job)).map(Progress::from);
    }
    // `ncclCommGetAsyncError` finds a failure in the communicator that the job creates or uses.
    let spawn = || Ok(process::spawn("iccl-job", || _ = catch_panic(job)).map(drop)?);
    recording::submit_job(Box::new(spawn))?;
    if recording::is_open() {
        HAS_NON_BLOCKING.set(true);
        return Ok(Progress::Done);
    }
    Ok(Progress::InProgress)
}

/// Submits a `job` that uses `comm`, and creates no communicator.
pub(crate) fn submit_on(
    comm: &Arc<Comm>,
    job: impl FnOnce(&Comm) -> Outcome + Send + 'static,
) -> Outcome<Progress> {
    let cancellation = Cancellation::default();
    let busy = Busy::new(comm, &cancellation);
    submit(comm.is_non_blocking, move || cancellation.run(|| job(&busy.0)))
}

/// Returns how far the jobs of the group that has just ended have come.
pub(crate) fn end_group() -> Progress {
    if !recording::is_open() && HAS_NON_BLOCKING.take() {
        Progress::InProgress
    } else {
        Progress::Done
    }
}

/// Stores a new handle in the argument `name` at once, and submits the job that gives it the
/// communicator which `start` creates. `parent` counts as busy until then, and as in NCCL it
/// decides whether this blocks. Aborting either of the two cancels the job.
///
/// If this fails, the handle is null. If the job fails later, the handle keeps its error.
///
/// # Safety
///
/// Unless it is null or misaligned, `handle` is writable.
pub(crate) unsafe fn create(
    (name, handle): (&str, *mut Handle),
    is_non_blocking: bool,
    parent: Option<&Arc<Comm>>,
    start: impl FnOnce() -> Outcome<Communicator> + Send + 'static,
) -> Outcome<Progress> {
    let (out, comm) = (non_null(name, handle)?, Comm::new(is_non_blocking));
    let is_non_blocking = parent.map_or(is_non_blocking, |parent| parent.is_non_blocking);
    let cancellation = Cancellation::default();
    let busy = Busy::new(&comm, &cancellation);
    let parent = parent.map(|parent| Busy::new(parent, &cancellation));
    let new = COMMS.insert(|| Ok(comm))?;
    // SAFETY: `non_null` has checked `out`, and the caller keeps it writable during this call.
    let store = |handle| unsafe { out.write(handle) };
    // Another thread may abort the start-up through the handle.
    store(new);
    let job = move || {
        let (_parent, busy) = (parent, busy);
        let started = cancellation.run(start);
        let outcome = started.as_ref().map(drop).map_err(Clone::clone);
        busy.0.finish_start(started);
        outcome
    };
    submit(is_non_blocking, job).inspect_err(|_| {
        store(ptr::null_mut());
        _ = COMMS.remove(new);
    })
}
