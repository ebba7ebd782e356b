//! A library's communicator: how to wait for its calls, and how to abort it during one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use iccl_core::{Error, ErrorDetail, ErrorKind, Result, lock};
use iccl_os::idle::poll_uninterruptible;
use nccl_sys::{SUCCESS, Transfers};

use crate::CclLibrary;
use crate::control::NewComm;
use crate::gate::{Gate, GateGuard};
use crate::hccl::HcclSubmitter;

/// A thread that is still in the library this long after a failure is waiting for a dead peer, or
/// for room in a launch queue that only the abort can empty.
const STUCK_TIMEOUT: Duration = Duration::from_secs(2);

/// How a communicator's calls reach the library.
pub(crate) enum Submitter {
    /// In groups, on the caller's stream.
    Nccl(&'static Transfers),
    Hccl(Box<HcclSubmitter>),
}

/// What a [`Comm`](crate::Comm) shares with the thread that aborts it.
pub(crate) struct Handle {
    pub library: &'static CclLibrary,
    /// Live while `gate` is open, and for the threads that are inside it.
    pub raw: nccl_sys::Comm,
    pub is_blocking: bool,
    pub submitter: Submitter,
    pub gate: Gate,
    /// Serialises calls. Recent releases of NCCL join a non-blocking call's thread both in a status
    /// query and in an abort, without a lock of their own. Their non-blocking calls return at once,
    /// so this lock is never held for long.
    call_lock: Option<Mutex<()>>,
    /// If the library defers freeing, this says that its abort has stopped any call in progress.
    /// Otherwise it says that some thread has begun the abort.
    is_stopped: AtomicBool,
}

// SAFETY: the libraries tie a communicator to no thread.
unsafe impl Send for Handle {}
// SAFETY: the libraries let any thread query a communicator that is in use. `Comm` serialises the
// other calls, and the gate keeps the communicator from being freed during one.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) fn new(
        library: &'static CclLibrary,
        NewComm { raw, is_blocking }: NewComm,
        submitter: Submitter,
    ) -> Self {
        let call_lock = (!is_blocking && library.defers_freeing()).then(Mutex::default);
        Self {
            library,
            raw,
            is_blocking,
            submitter,
            gate: Gate::default(),
            call_lock,
            is_stopped: false.into(),
        }
    }

    #[inline]
    pub(crate) fn enter(&self) -> Result<GateGuard<'_>> {
        self.gate.enter().ok_or_else(|| self.aborted())
    }

    /// Takes the call lock, which must be held during each call into the library. Fails if an abort
    /// may have come first.
    #[inline]
    pub(crate) fn lock_calls(&self) -> Result<Option<MutexGuard<'_, ()>>> {
        let call_lock = self.call_lock.as_ref().map(lock);
        if self.gate.is_closed() { Err(self.aborted()) } else { Ok(call_lock) }
    }

    /// Waits until this thread's call is no longer in progress. It does not return before an abort
    /// has stopped the call, which could otherwise still launch a kernel.
    ///
    /// # Safety
    ///
    /// This thread is inside the gate, and is the only one that has a call in progress.
    pub(crate) unsafe fn wait_for_call(&self) -> Result<()> {
        let Submitter::Nccl(transfers) = self.submitter else { return Ok(()) };
        let control = &self.library.control;
        let state = poll_uninterruptible(|_| {
            let call_lock = self.lock_calls();
            // An older library is aborted only as a last resort, and can be queried until then.
            if call_lock.is_err()
                && (self.library.defers_freeing() || self.is_stopped.load(Acquire))
            {
                return Some(None);
            }
            // SAFETY: the communicator is live because this thread is inside the gate, and it holds
            // the call lock if there is one.
            let Some(state) = (unsafe { control.status(self.raw) }) else {
                return call_lock.is_err().then_some(None);
            };
            let state = state.map_err(|error| self.library.error(error));
            // Up to 2.26, NCCL keeps the call in this thread's local storage until its thread is
            // joined: up to 2.18 by the start of a group, and later by a call on the communicator.
            // SAFETY: the communicator is live because this thread is inside the gate, and the
            // empty group is ended if it was begun.
            unsafe {
                control.count(self.raw);
                if (transfers.group_start)() == SUCCESS {
                    (transfers.group_end)();
                }
            }
            Some(Some(state))
        });
        if let Some(state) = state {
            return state;
        }
        if self.library.defers_freeing() {
            poll_uninterruptible(|_| self.is_stopped.load(Acquire).then_some(()));
        } else {
            // An older abort frees at once, and up to 2.18 stops only its own thread's call.
            self.gate.wait_until_alone();
            if !self.is_stopped.swap(true, AcqRel) {
                // SAFETY: no other thread is inside the closed gate, and the flag keeps
                // `Self::abort` away.
                unsafe { control.abort(self.raw) };
            }
        }
        Err(self.aborted())
    }

    /// Returns once the library has freed the communicator, which in NCCL is only after every graph
    /// that captured it has been destroyed.
    ///
    /// # Safety
    ///
    /// The gate is closed, and this is called once.
    pub(crate) unsafe fn abort(&self) {
        let control = &self.library.control;
        let transfers = match &self.submitter {
            Submitter::Nccl(transfers) => transfers,
            Submitter::Hccl(submitter) => {
                self.wait_until_empty_or_stuck();
                // SAFETY: the gate is closed, this is the only abort, and a thread that is still
                // inside is blocked in the library.
                return unsafe { submitter.abort(self) };
            }
        };
        // A thread inside may be waiting for a dead peer, and then only the abort flag releases it.
        let is_deferred = !self.gate.is_empty() && self.library.defers_freeing();
        // SAFETY: it only changes this thread's state in the library.
        if is_deferred && unsafe { (transfers.group_start)() } == SUCCESS {
            let call_lock = self.call_lock.as_ref().map(lock);
            // SAFETY: in a group this sets the flag and frees nothing, and no later call can enter.
            unsafe { control.abort(self.raw) };
            drop(call_lock);
            self.is_stopped.store(true, Release);
            self.gate.wait_until_empty();
            // SAFETY: it ends the group begun above, and no thread is inside.
            unsafe { (transfers.group_end)() };
            return;
        }
        self.wait_until_empty_or_stuck();
        if !self.is_stopped.swap(true, AcqRel) {
            // SAFETY: `Self::wait_for_call` has not freed it, and the gate is closed. A thread that
            // is still inside is blocked until this abort, which is all that such a library offers
            // for it.
            unsafe { control.abort(self.raw) };
        }
    }

    fn wait_until_empty_or_stuck(&self) {
        poll_uninterruptible(|waited| {
            (self.gate.is_empty() || waited >= STUCK_TIMEOUT).then_some(())
        });
    }

    /// The error for calls after an abort. Only the owner knows which rank caused it, and why.
    #[cold]
    fn aborted(&self) -> Error {
        let message = format!("the {} communicator was aborted", self.library.spec.name);
        ErrorDetail::Relayed { kind: ErrorKind::Aborted, culprit: None, message }.into()
    }
}
