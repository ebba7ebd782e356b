//! The progress thread, which polls an endpoint while its rank does not.
//!
//! Most providers accept a connection, or complete a large send, only while the *receiver* polls. A
//! send must not depend on the receiver being in a call of the same communicator. The engine's
//! progress thread cannot do this, since it runs only while its own rank has operations in flight.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use iccl_core::{Result, lock};
use iccl_os::Backoff;
use iccl_os::process::{self, Drain, DrainTimer, StopFlag, StoppableThread};

use super::endpoint::Endpoint;

/// The sleep between two polls doubles while nothing progresses. It is longer than the default,
/// since no local caller waits for this thread, and it polls for as long as the communicator lives.
const BACKOFF: Backoff = Backoff::new(1, Duration::from_micros(100), Duration::from_millis(5));

pub(super) struct ProgressThread {
    shared: Arc<Shared>,
    _thread: StoppableThread,
}

struct Shared {
    /// `None` once the transport is closed.
    endpoint: Mutex<Option<Endpoint>>,
    was_polled: AtomicBool,
    drain_timer: DrainTimer,
}

impl ProgressThread {
    pub(super) fn start(endpoint: Endpoint) -> Result<Self> {
        let (was_polled, drain_timer) = Default::default();
        let shared = Arc::new(Shared { endpoint: Some(endpoint).into(), was_polled, drain_timer });
        process::drain_at_exit(&shared);
        let thread = StoppableThread::spawn("iccl-ofi", {
            let shared = Arc::clone(&shared);
            move |stop_flag: &StopFlag| shared.run(stop_flag)
        })?;
        Ok(Self { shared, _thread: thread })
    }

    #[inline]
    pub(super) fn endpoint(&self) -> MutexGuard<'_, Option<Endpoint>> {
        lock(&self.shared.endpoint)
    }

    /// Waits until all that was sent has arrived, which closing the endpoint could prevent.
    pub(super) fn drain(&self) {
        process::drain(&*self.shared);
    }

    /// Tells the thread that the rank is polling, so that it skips its next poll.
    #[inline]
    pub(super) fn record_poll(&self) {
        self.shared.was_polled.store(true, Relaxed);
    }
}

impl Shared {
    fn run(&self, stop_flag: &StopFlag) {
        let mut backoff = BACKOFF;
        while !stop_flag.is_set() {
            thread::park_timeout(backoff.next());
            if self.was_polled.swap(false, Relaxed) {
                continue;
            }
            let Some(endpoint) = &mut *lock(&self.endpoint) else { return };
            // libfabric's destructor is about to free what its providers use.
            if process::is_exiting() {
                continue;
            }
            let had_progressed = std::mem::take(&mut endpoint.has_progressed);
            endpoint.poll_while_idle();
            if endpoint.has_progressed {
                backoff.reset();
            }
            endpoint.has_progressed |= had_progressed;
        }
    }
}

impl Drain for Shared {
    fn is_draining(&self) -> bool {
        let progress = match self.endpoint.try_lock() {
            Ok(mut endpoint) => endpoint.as_mut().and_then(Endpoint::poll_close),
            Err(_) => return self.drain_timer.keep_waiting_while_locked(),
        };
        self.drain_timer.keep_waiting(progress)
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        *self.endpoint() = None;
    }
}
