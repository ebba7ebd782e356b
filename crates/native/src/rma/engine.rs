//! The RMA engine: the state that a rank's windows and contexts share, and their wait loop.

use std::fmt::Display;
use std::hint;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use iccl_core::rma::RmaTransport;
use iccl_core::{CallTimeout, Error, ErrorDetail, Result, lock};
use iccl_os::idle;
use iccl_os::process::{Drain, DrainTimer, ForkGuard};

use super::progress_thread::Signals;
use super::stalled_wait::StalledWait;
use super::{Context, Window};
use crate::health::RmaWait;
use crate::memory::SharedAllocation;
use crate::progress::{MAX_SLEEP, Progress};
use crate::service::forked_child_error;
use crate::status::PeerState;
use crate::wait_policy::{Pause, WaitPolicy};

/// One rank's RMA state on one communicator.
// The contexts are dropped before the transport, and that before the memory that it may still
// write.
pub struct RmaEngine {
    /// The context that a barrier completes.
    pub default_context: Arc<Context>,
    contexts: Mutex<Vec<Weak<Context>>>,
    pub(super) rma_transport: OnceLock<Box<dyn RmaTransport>>,
    /// The allocations of released windows on which an access may have been in flight. Their pages
    /// are freed with their last user, but their addresses stay valid.
    retired: Mutex<Vec<Arc<SharedAllocation>>>,
    pub(super) signals: Signals,
    pub(super) progress: Arc<Progress>,
    wait_policy: WaitPolicy,
    fork_guard: ForkGuard,
    drain_timer: DrainTimer,
}

/// The result of one poll in a wait.
pub(super) enum WaitStatus {
    Done,
    Advanced,
    Blocked,
}

impl RmaEngine {
    pub(super) fn new(progress: Arc<Progress>, wait_policy: WaitPolicy) -> Self {
        let default_context = Arc::default();
        Self {
            contexts: vec![Arc::downgrade(&default_context)].into(),
            default_context,
            rma_transport: OnceLock::new(),
            retired: Mutex::default(),
            signals: Signals::default(),
            progress,
            wait_policy,
            fork_guard: ForkGuard::current(),
            drain_timer: DrainTimer::default(),
        }
    }

    #[inline]
    pub(super) fn rma_transport(&self) -> Option<&dyn RmaTransport> {
        self.rma_transport.get().map(Box::as_ref)
    }

    /// Whether the caller is a forked child, which must neither use nor drop any of this.
    #[inline]
    pub fn is_forked_child(&self) -> bool {
        self.fork_guard.is_forked_child()
    }

    /// The communicator's failure, if one has been noticed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_forked_child() {
            return Err(forked_child_error());
        }
        self.progress.peers.failure().map_or(Ok(()), |failure| Err(self.fail(failure)))
    }

    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        self.progress.lock().fail(error)
    }

    /// Like [`Self::check`], but first fails the communicator if `rank` is a local peer that has
    /// exited.
    #[cold]
    pub fn check_target(&self, rank: usize) -> Result<()> {
        let peers = &self.progress.peers;
        let status = (rank < peers.size()).then(|| peers.status(rank)).flatten();
        self.run_or_fail(|| {
            let wait = RmaWait {
                call: &"a one-sided operation",
                ranks: &[rank],
                waited: Duration::ZERO,
                timeout: None,
            };
            let has_gone = status.is_some_and(|status| status.state() != PeerState::Alive);
            if has_gone { self.progress.lock().check_rma_wait(&wait) } else { Ok(()) }
        })
    }

    /// Runs `work` unless the communicator has failed. An error or a panic in `work` fails it.
    pub(super) fn run_or_fail<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|_| {
                Err(ErrorDetail::Internal("a one-sided operation panicked".into()).into())
            })
            .map_err(|error| self.fail(error))
    }

    /// Creates a context. This is not a collective.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.check()?;
        let context = Arc::<Context>::default();
        context.prepare(self)?;
        let mut contexts = lock(&self.contexts);
        contexts.retain(|it| it.strong_count() > 0);
        contexts.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// Ends the other ranks' access to this one's part of `window`.
    pub fn release(&self, window: &Window) {
        window.local.valid().store(0, Ordering::Release);
        let is_free = self
            .rma_transport()
            .is_none_or(|rma_transport| rma_transport.deregister(window.number));
        if let Some(allocation) = window.local.allocation.as_ref().filter(|_| !is_free) {
            lock(&self.retired).push(Arc::clone(&allocation.0));
        }
    }

    /// Makes sure that the progress thread advances the operations in flight.
    pub(super) fn request_progress(&self) {
        if let Some(rma_transport) = self.rma_transport() {
            self.signals.request_progress(rma_transport);
        }
    }

    /// Serves other ranks' requests and advances every context. Returns whether it made progress,
    /// and whether any context has work left.
    pub(super) fn progress_all(&self) -> (bool, bool) {
        let Some(rma_transport) = self.rma_transport() else { return (false, false) };
        let mut has_progressed = self.run_or_fail(|| rma_transport.progress()).unwrap_or(false);
        let mut is_busy = false;
        for context in lock(&self.contexts).iter().filter_map(Weak::upgrade) {
            has_progressed |= context.try_advance(self);
            is_busy |= context.is_busy();
        }
        (has_progressed, is_busy)
    }

    /// Blocks until `is_done`, which depends on a write by some other rank.
    #[inline]
    pub fn wait_until(&self, call: impl Display, mut is_done: impl FnMut() -> bool) -> Result<()> {
        if self.is_forked_child() {
            return Err(forked_child_error());
        }
        let poll = || Ok(if is_done() { WaitStatus::Done } else { WaitStatus::Blocked });
        self.wait(call, None, poll, Vec::new).map_err(|error| self.fail(error))
    }

    /// Spins, yields and sleeps until `poll` is done or fails, or the watchdog gives up. In the
    /// last case it is up to the caller to fail the communicator.
    ///
    /// The wait depends on the `awaited` ranks, or on any rank if there are none.
    #[inline]
    pub(super) fn wait(
        &self,
        call: impl Display,
        timeout: Option<&CallTimeout>,
        mut poll: impl FnMut() -> Result<WaitStatus>,
        awaited: impl Fn() -> Vec<usize>,
    ) -> Result<()> {
        let mut wait_policy = self.wait_policy;
        let mut stalled_wait = StalledWait::default();
        let doorbell = &self.progress.peers.own_status().rma_doorbell;
        let mut armed = None;
        loop {
            match poll()? {
                WaitStatus::Done => return Ok(()),
                WaitStatus::Blocked => {}
                WaitStatus::Advanced => {
                    wait_policy.reset();
                    stalled_wait = StalledWait::default();
                    armed = None;
                    continue;
                }
            }
            self.check()?;
            if let Some(armed) = armed.take() {
                stalled_wait.check(self, &call, &awaited(), timeout)?;
                // A NIC writes without ringing the doorbell, so the sleep must be short.
                doorbell.sleep(
                    armed,
                    self.rma_transport().map_or(MAX_SLEEP, |_| stalled_wait.backoff.next()),
                );
                idle::check_interrupt();
            }
            let (has_progressed, _) = self.progress_all();
            match wait_policy.next() {
                // Serving other ranks without pause must not keep this wait from timing out.
                Pause::Sleep if has_progressed => {
                    stalled_wait.check(self, &call, &awaited(), timeout)?;
                    idle::check_interrupt();
                }
                Pause::Sleep => armed = Some(doorbell.arm()),
                Pause::Yield => {
                    self.signals.note_caller_driving();
                    self.progress.peers.yield_core();
                }
                _ => {
                    self.signals.note_caller_driving();
                    hint::spin_loop();
                }
            }
        }
    }
}

impl Drain for RmaEngine {
    // The progress thread advances the contexts meanwhile.
    fn is_draining(&self) -> bool {
        let Ok(contexts) = self.contexts.try_lock() else {
            return self.drain_timer.keep_waiting_while_locked();
        };
        let is_busy = contexts.iter().filter_map(Weak::upgrade).any(|context| context.is_busy());
        self.drain_timer.keep_waiting(self.progress.peers.progress_count().filter(|_| is_busy))
    }
}
