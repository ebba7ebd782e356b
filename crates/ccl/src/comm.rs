//! The owner of a vendor's communicator.

use std::sync::{Mutex, Once};
use std::time::Duration;

use iccl_core::{Error, ErrorKind, Fault, Result, Stream};

use crate::collectives::int;
use crate::control::{Failure, check};
use crate::gate::{Gate, Inside};
use crate::{Call, Collectives};

/// How long an abort waits for other threads to leave the library. One that stays longer is taken
/// to be waiting there for a dead peer, and only the abort frees it.
const PATIENCE: Duration = Duration::from_millis(200);

/// A blocking communicator. Dropping it waits for its calls to finish, unless it was aborted.
pub struct Comm {
    library: &'static Collectives,
    /// Live while `gate` is open.
    handle: nccl_sys::Comm,
    gate: Gate,
    splitting: Mutex<()>,
    aborted: Once,
}

// SAFETY: the libraries tie a communicator to no thread.
unsafe impl Send for Comm {}
// SAFETY: they let any thread query or abort one that is in use. Other calls must take turns,
// which the contract of `submit` and the lock in `split` see to.
unsafe impl Sync for Comm {}

impl Comm {
    /// # Safety
    ///
    /// `handle` is a live communicator of `library`'s, which nothing else owns.
    pub(crate) unsafe fn new(library: &'static Collectives, handle: nccl_sys::Comm) -> Self {
        let (gate, splitting, aborted) = (Gate::default(), Mutex::new(()), Once::new());
        Self { library, handle, gate, splitting, aborted }
    }

    /// Queues `calls` on `stream`, as one group if there are several.
    ///
    /// # Safety
    ///
    /// Each call's buffers are memory that the device can reach, as long as its kind and count
    /// need, and are left alone until the stream has passed it. Its peer is one of the ranks. No
    /// other thread is in `submit` or [`Self::split`] on this communicator.
    #[inline]
    pub unsafe fn submit(&self, calls: &[Call], stream: Stream) -> Result<()> {
        let _inside = self.enter()?;
        let issue = |call: &Call| {
            // An abort may have run out of patience during the call before.
            if self.gate.is_closed() {
                return Err(self.aborted());
            }
            // SAFETY: the caller's promise, and the gate is open.
            unsafe { call.issue(self.library, self.handle, stream) }
        };
        match calls {
            [] => Ok(()),
            [call] => issue(call),
            _ => {
                let api = &self.library.transfers;
                // SAFETY: it only changes this thread's state in the library.
                self.worded(check("GroupStart", unsafe { (api.group_start)() }))?;
                let issued = calls.iter().try_for_each(issue);
                // SAFETY: it ends the group begun above, which left open would swallow this
                // thread's later calls on every communicator.
                let ended = check("GroupEnd", unsafe { (api.group_end)() });
                issued.and_then(|()| self.worded(ended))
            }
        }
    }

    /// Waits for every rank to call it, and returns the communicator of those with this `color`,
    /// in the order of their keys. Both numbers must be below 2^31.
    pub fn split(&self, color: Option<u32>, key: usize) -> Result<Option<Self>> {
        let color = color.map(|color| int("color", color as usize)).transpose()?;
        let key = int("key", key)?;
        // It guards no data, so a poisoned lock serves as well.
        let _turn = self.splitting.lock();
        let _inside = self.enter()?;
        // SAFETY: the gate is open, the lock keeps other splits out, and `submit`'s callers stay out.
        let Some(part) = (unsafe { self.library.control.split(self.handle, color, key) }) else {
            let problem = format!("{} cannot split a communicator", self.library.name());
            return Err(Fault::Unsupported(problem).into());
        };
        let part = self.worded(part)?;
        // SAFETY: the library has just made it.
        Ok((!part.is_null()).then(|| unsafe { Self::new(self.library, part) }))
    }

    /// The error that the library has met in the background, if any. Any thread may ask at any time.
    pub fn status(&self) -> Result<()> {
        let _inside = self.enter()?;
        // SAFETY: the gate is open.
        self.worded(unsafe { self.library.control.status(self.handle) })
    }

    /// Ends the calls in flight, and makes later ones fail. Any thread may call it any number of
    /// times, and it returns once the library has let go of the communicator.
    pub fn abort(&self) {
        self.aborted.call_once(|| {
            self.gate.close(PATIENCE);
            // SAFETY: this runs once, and the closed gate keeps later calls and `drop` away.
            unsafe { self.library.control.abort(self.handle) };
        });
    }

    #[inline]
    fn enter(&self) -> Result<Inside<'_>> {
        self.gate.enter().ok_or_else(|| self.aborted())
    }

    #[inline]
    fn worded<T>(&self, result: Result<T, Failure>) -> Result<T> {
        result.map_err(|failure| self.library.error(failure))
    }

    /// Who aborted, and why, only the owner knows.
    #[cold]
    fn aborted(&self) -> Error {
        let message = format!("the {} communicator was aborted", self.library.row.name);
        Fault::Relayed { kind: ErrorKind::Aborted, culprit: None, message }.into()
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.gate.is_closed() {
            // SAFETY: the gate is open, and `&mut self` shows that no thread is inside.
            unsafe { self.library.control.destroy(self.handle) };
        }
    }
}
