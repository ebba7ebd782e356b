//! The owner of a vendor's communicator.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use iccl_core::{Error, ErrorKind, Fault, Result, Stream};

use crate::collectives::int;
use crate::control::{Failure, check};
use crate::gate::{Gate, Inside};
use crate::handle::Handle;
use crate::{Call, Collectives};

/// Starts a thread for some work, and returns once that has made a communicator's device current.
pub type Spawn = Arc<dyn Fn(Box<dyn FnOnce() + Send>) -> Result<()> + Send + Sync>;

/// A communicator. Dropping it waits for its calls and its graphs, unless it was aborted.
pub struct Comm {
    handle: Arc<Handle>,
    /// Wakes the thread that aborts. That is started early, since making a device current may wait
    /// behind a `cudaFree`, which waits for the very streams that the abort is to free.
    aborter: Sender<()>,
    spawn: Spawn,
    splitting: Mutex<()>,
}

impl Comm {
    /// # Safety
    ///
    /// `raw` is a live communicator of `library`'s, which nothing else owns.
    pub(crate) unsafe fn new(
        library: &'static Collectives,
        raw: nccl_sys::Comm,
        spawn: Spawn,
    ) -> Result<Self> {
        let handle = Arc::new(Handle { library, raw, gate: Gate::default() });
        let ((aborter, order), shared) = (mpsc::channel(), Arc::clone(&handle));
        // SAFETY: only `Self::abort` sends, once, after it has closed the gate.
        let wait = move || _ = order.recv().map(|()| unsafe { shared.abort() });
        if let Err(error) = spawn(Box::new(wait)) {
            handle.gate.close();
            // SAFETY: the gate is closed, and there is no thread that could abort it too.
            unsafe { handle.abort() };
            return Err(error);
        }
        Ok(Self { handle, aborter, spawn, splitting: Mutex::new(()) })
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
        let Handle { library, raw, .. } = *self.handle;
        // SAFETY: the caller vouches for the call, and this thread is inside the gate.
        let issue = |call: &Call| unsafe { call.issue(library, raw, stream) };
        match calls {
            [] => Ok(()),
            [call] => issue(call),
            _ => {
                let api = &library.transfers;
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
        let Handle { library, raw, .. } = *self.handle;
        // SAFETY: this thread is inside the gate, the lock keeps other splits out, and `submit`'s
        // callers stay out.
        let Some(part) = (unsafe { library.control.split(raw, color, key) }) else {
            let problem = format!("{} cannot split a communicator", library.name());
            return Err(Fault::Unsupported(problem).into());
        };
        let part = self.worded(part)?;
        // SAFETY: the library has just made it.
        let own = || unsafe { Self::new(library, part, Arc::clone(&self.spawn)) };
        (!part.is_null()).then(own).transpose()
    }

    /// The error that the library has met in the background, if any. Any thread may ask at any time.
    pub fn status(&self) -> Result<()> {
        let _inside = self.enter()?;
        // SAFETY: this thread is inside the gate.
        self.worded(unsafe { self.handle.library.control.status(self.handle.raw) })
    }

    /// Makes later calls fail, and has another thread end those in flight. It does not wait for
    /// that. Any thread may call it any number of times.
    pub fn abort(&self) {
        if self.handle.gate.close() {
            _ = self.aborter.send(());
        }
    }

    #[inline]
    fn enter(&self) -> Result<Inside<'_>> {
        self.handle.gate.enter().ok_or_else(|| self.aborted())
    }

    #[inline]
    fn worded<T>(&self, result: Result<T, Failure>) -> Result<T> {
        result.map_err(|failure| self.handle.library.error(failure))
    }

    /// Who aborted, and why, only the owner knows.
    #[cold]
    fn aborted(&self) -> Error {
        let message = format!("the {} communicator was aborted", self.handle.library.row.name);
        Fault::Relayed { kind: ErrorKind::Aborted, culprit: None, message }.into()
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.handle.gate.is_closed() {
            // SAFETY: the gate is open, and `&mut self` shows that no thread is inside.
            unsafe { self.handle.library.control.destroy(self.handle.raw) };
        }
    }
}
