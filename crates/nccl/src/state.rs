//! What an `ncclComm_t` refers to. It exists before its communicator does, and has the states that
//! NCCL adds to ours.

use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use comm::{Communicator, UniqueId};
use iccl_core::clock::Cancellation;
use iccl_core::lock;
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::handles::{Handle, HandleRef, Table};
use iccl_ffi::recording;
use iccl_os::idle;

pub(crate) static COMMS: Table<Arc<Comm>> =
    Table::new(0xD7, "comm", "a communicator that has not been destroyed or aborted");

/// A reason for which a communicator takes no more operations.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    Finalized = 1,
    Revoked = 2,
    Suspended = 4,
}

#[derive(Default)]
pub(crate) struct Comm {
    /// The outcome of the start-up, once it has ended.
    started: OnceLock<Outcome<Communicator>>,
    /// Ends the latest job early.
    cancellation: Mutex<Cancellation>,
    pub is_non_blocking: bool,
    /// The jobs that create this communicator or use it, and have not ended.
    jobs: AtomicUsize,
    flags: AtomicU32,
    /// What `ncclCommGetUniqueId` has made for the next `ncclCommGrow`.
    pub grow_id: Mutex<Option<UniqueId>>,
}

impl Comm {
    pub(crate) fn new(is_non_blocking: bool) -> Arc<Self> {
        Arc::new(Self { is_non_blocking, ..Self::default() })
    }

    /// Records the outcome of the start-up. Only the first counts.
    pub(crate) fn finish_start(&self, outcome: Outcome<Communicator>) {
        _ = self.started.set(outcome);
    }

    /// The communicator, or why there is none.
    #[inline]
    pub(crate) fn communicator(&self) -> Outcome<&Communicator> {
        match self.started.get() {
            Some(started) => started.as_ref().map_err(Clone::clone),
            None => Err(not_ready()),
        }
    }

    #[inline]
    pub(crate) fn has_jobs(&self) -> bool {
        self.jobs.load(Acquire) > 0
    }

    /// Waits for the jobs, so that calls reach the communicator in the order in which they were
    /// made.
    #[inline]
    pub(crate) fn await_jobs(&self) -> Outcome {
        if !self.has_jobs() {
            return Ok(());
        }
        // The open group may be what the jobs are waiting for.
        if recording::has_jobs() {
            return Err(not_ready());
        }
        idle::poll(|_| (!self.has_jobs()).then_some(Ok(())))
    }

    /// Makes the job that is running give up waiting for other ranks.
    pub(crate) fn cancel_job(&self) {
        lock(&self.cancellation).cancel();
    }

    /// Sets `flag`, and returns whether it was clear.
    pub(crate) fn set(&self, flag: Flag) -> bool {
        self.flags.fetch_or(flag as u32, AcqRel) & flag as u32 == 0
    }

    /// Clears `flag`, and returns whether it was set.
    pub(crate) fn clear(&self, flag: Flag) -> bool {
        self.flags.fetch_and(!(flag as u32), AcqRel) & flag as u32 != 0
    }

    #[inline]
    pub(crate) fn has(&self, flag: Flag) -> bool {
        self.flags.load(Acquire) & flag as u32 != 0
    }

    /// Fails unless the communicator takes operations.
    #[inline]
    pub(crate) fn check_open(&self) -> Outcome {
        let state = match self.flags.load(Acquire) {
            0 => return Ok(()),
            _ if self.has(Flag::Revoked) => "revoked",
            _ if self.has(Flag::Finalized) => "finalized",
            _ => "suspended",
        };
        Err(CError::usage(format_args!("the communicator has been {state}")))
    }
}

#[cold]
fn not_ready() -> CError {
    CError::argument("comm", "is not ready: the group that creates or uses it has not ended")
}

/// Counts one job of a communicator for as long as it lives.
pub(crate) struct Busy(pub Arc<Comm>);

impl Busy {
    pub(crate) fn new(comm: &Arc<Comm>, cancellation: &Cancellation) -> Self {
        *lock(&comm.cancellation) = cancellation.clone();
        comm.jobs.fetch_add(1, AcqRel);
        Self(Arc::clone(comm))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        // This is for a start-up that was dropped with its group, or could not get a thread.
        self.0
            .started
            .get_or_init(|| Err(CError::usage("the communicator's start-up did not run")));
        self.0.jobs.fetch_sub(1, AcqRel);
    }
}

/// A handle whose communicator has started, and has no jobs.
pub(crate) struct Ready {
    pub handle: Handle,
    pub state: HandleRef<'static, Arc<Comm>>,
}

impl Ready {
    #[inline]
    pub(crate) fn of(handle: Handle) -> Outcome<Self> {
        let state = COMMS.get(handle)?;
        state.await_jobs()?;
        Self::new(handle, state)
    }

    /// For a query, which waits only for the start-up.
    pub(crate) fn started(handle: Handle) -> Outcome<Self> {
        Self::despite_jobs(handle).or_else(|_| Self::of(handle))
    }

    /// For the end of a group, whose own jobs have yet to run. Its calls have waited for the others.
    pub(crate) fn despite_jobs(handle: Handle) -> Outcome<Self> {
        Self::new(handle, COMMS.get(handle)?)
    }

    #[inline]
    fn new(handle: Handle, state: HandleRef<'static, Arc<Comm>>) -> Outcome<Self> {
        state.communicator()?;
        Ok(Self { handle, state })
    }
}

impl Deref for Ready {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        match self.state.started.get() {
            Some(Ok(communicator)) => communicator,
            _ => unreachable!("`Ready::new` has seen the communicator"),
        }
    }
}
