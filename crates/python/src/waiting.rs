//! Waits that release the GIL, and that a signal or a time limit can end.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use comm::{Communicator, ErrorKind};
use iccl_core::clock::Stopwatch;
use iccl_core::{Context, ErrorDetail, lock};
use pyo3::prelude::*;

use crate::error::{OrRaise, exception};

/// How often a wait takes the GIL to run Python's signal handlers.
pub(crate) const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// This thread's current wait, or null. It lies in the frame of [`wait_interruptibly`], so that
    /// a call neither moves it nor clones its communicator.
    static WAIT: Cell<*mut Wait<'static>> = const { Cell::new(ptr::null_mut()) };
}

/// Makes a wait the current one again when it is dropped.
struct Suspended(*mut Wait<'static>);

impl Drop for Suspended {
    fn drop(&mut self) {
        WAIT.set(self.0);
    }
}

struct Wait<'a> {
    comm: &'a Communicator,
    /// The time limit of the wait, in seconds.
    limit: Option<f64>,
    /// The time since the first sleep, and the time of the latest check for signals. A call that
    /// never sleeps reads no clock.
    times: Option<(Stopwatch, Instant)>,
    raised: Option<PyErr>,
}

/// Runs `work`, which waits in `comm`, without the GIL. If a signal handler raises meanwhile, or
/// `limit` seconds pass, this aborts `comm`, since nothing else makes a call release its buffers.
pub(crate) fn wait_interruptibly<T: Send>(
    py: Python<'_>,
    comm: &Communicator,
    limit: Option<f64>,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    let mut wait = Wait { comm, limit, times: None, raised: None };
    let outer = Suspended(WAIT.replace(ptr::from_mut(&mut wait).cast()));
    let outcome = py.detach(work);
    drop(outer);
    wait.raised.map_or(Ok(outcome), Err)
}

/// The interrupt hook, which a waiting thread calls between its sleeps.
pub(crate) fn check_interrupt() {
    // The wait is taken out of the cell, since a signal handler may make calls of its own.
    let current = Suspended(WAIT.replace(ptr::null_mut()));
    // SAFETY: a wait is in the cell only while this thread runs its `work`, during which nothing
    // else uses it. The cell is null for as long as this reference lives.
    if let Some(wait) = unsafe { current.0.as_mut() }
        && wait.raised.is_none()
    {
        wait.raised = wait.check().inspect_err(|_| wait.comm.abort()).err();
    }
}

impl Wait<'_> {
    fn check(&mut self) -> PyResult<()> {
        let now = Instant::now();
        let (began, last_check) = self.times.get_or_insert_with(|| (Stopwatch::start(), now));
        if let Some(limit) = self.limit.filter(|&limit| began.elapsed().as_secs_f64() >= limit) {
            let rank = self.comm.rank();
            let message = format!(
                "timed out: rank {rank} abandoned a call after its timeout of {limit}s, and aborted"
            );
            return Err(exception(ErrorKind::Timeout, message, None, None));
        }
        if now - *last_check < SIGNAL_CHECK_INTERVAL {
            return Ok(());
        }
        *last_check = now;
        Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
    }
}

/// Runs `connect` on a helper thread, which is abandoned if a signal handler raises. There is no
/// communicator yet that could be aborted instead.
pub(crate) fn connect_on_thread<T: Send + 'static>(
    py: Python<'_>,
    connect: impl FnOnce() -> comm::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    let thread = thread::Builder::new().name("iccl-join".into());
    thread.spawn(move || sender.send(connect())).context("start a thread").or_raise()?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| lock(&outcome).recv_timeout(SIGNAL_CHECK_INTERVAL)) {
            Ok(connected) => return connected.or_raise(),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(ErrorDetail::Internal("joining panicked".into()).into()).or_raise();
            }
        }
    }
}
