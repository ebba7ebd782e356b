//! The engine: one rank's operations in flight, as a state machine that never blocks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use iccl_core::transport::{Transport, ZcopyTransport};
use iccl_core::{
    CallTimeout, CollOffload, Envelope, Envelopes, Error, ErrorDetail, ErrorKind, MAX_CALLS, Op,
    RequestId, Result, Watcher,
};

use crate::batches::Batches;
use crate::buffers::{Buffers, PendingOp};
use crate::coll::{Collectives, Runner};
use crate::health::{DeviceWait, RmaWait, Watchdog};
use crate::p2p::PointToPoint;
use crate::peers::Peers;
use crate::timers::end_polling;
use crate::transport::Transports;
use crate::wait_policy::SpinBudget;
use crate::watchers::WakeQueue;

/// Reading the clock at every poll would show in the time of a small call.
const POLLS_PER_WATCHDOG_CHECK: u32 = 256;

pub(crate) struct Engine {
    peers: Arc<Peers>,
    /// Dropped before any buffer, which cancels its zero-copy sends.
    transports: Transports,
    collectives: Collectives,
    p2p: PointToPoint,
    batches: Batches,
    watchdog: Watchdog,
    polls: u32,
    failure: Option<Error>,
}

impl Engine {
    pub(crate) fn new(
        peers: Arc<Peers>,
        transports: Transports,
        collectives: Collectives,
        p2p: PointToPoint,
        watchdog: Watchdog,
    ) -> Self {
        let batches = Batches::new(WakeQueue::new(&peers));
        Self { peers, transports, collectives, p2p, batches, watchdog, polls: 0, failure: None }
    }

    /// Queues `ops`, which make progress when the engine is polled.
    ///
    /// # Safety
    ///
    /// `ops` are valid, and their buffers are left to the engine until the request has an outcome,
    /// as for `Service::start`.
    pub(crate) unsafe fn start(&mut self, ops: &[Op], runner: Runner) -> Result<RequestId> {
        end_polling();
        if self.failure.is_none() && self.batches.unfinished() + ops.len() > MAX_CALLS {
            let limit = format!("at most {MAX_CALLS} calls can be in flight; wait for some first");
            return Err(ErrorDetail::Usage(limit).into());
        }
        if self.failure.is_none() {
            super::queue_memory::check_queue_memory(self.batches.unfinished(), ops.len())?;
        }
        self.run_or_fail(|engine| {
            engine.peers.failure().map_or(Ok(()), Err)?;
            // SAFETY: the caller has validated `ops`, and keeps their buffers valid until they have
            // an outcome.
            unsafe { engine.enqueue(ops, 0, runner) }
        })
    }

    /// Runs small operations on an idle engine without queueing them, spinning briefly for each.
    /// Returns `None` if they have finished, and otherwise behaves like [`Self::start`].
    ///
    /// # Safety
    ///
    /// As for [`Self::start`].
    #[inline(always)]
    pub(crate) unsafe fn try_fast_path(
        &mut self,
        ops: &[Op],
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<Option<RequestId>> {
        if self.batches.unfinished() > 0 {
            // SAFETY: the caller has validated `ops`, and keeps their buffers valid until they have
            // an outcome.
            return unsafe { self.start(ops, Runner::Plans) }.map(Some);
        }
        end_polling();
        // This returns a count because that comes back in a register, and a request id would not.
        let finished = self.run_or_fail(
            #[inline(always)]
            // SAFETY: the caller has validated `ops` and keeps their buffers valid, and the
            // unfinished ones are enqueued next.
            |engine| unsafe { engine.fast_path_when_idle(ops, spin_budget) },
        )?;
        if finished == ops.len() {
            self.batches.count_collectives(ops, None);
            return Ok(None);
        }
        // SAFETY: the caller has validated `ops`, and keeps their buffers valid until they have an
        // outcome.
        self.run_or_fail(|engine| unsafe { engine.enqueue(ops, finished, Runner::Plans) }).map(Some)
    }

    /// Returns how many of `ops` have finished.
    ///
    /// # Safety
    ///
    /// As for [`Self::start`]. The caller enqueues the rest next.
    #[inline(always)]
    unsafe fn fast_path_when_idle(
        &mut self,
        ops: &[Op],
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<usize> {
        self.peers.failure().map_or(Ok(()), Err)?;
        self.count_poll()?;
        let Self { peers, transports, collectives, p2p, watchdog, .. } = self;
        // SAFETY: the caller has validated `ops` for this rank, and keeps their buffers valid.
        unsafe {
            match (transports.only_shm(), ops) {
                (_, [op]) if !op.kind.is_collective() => {
                    let buffers = Buffers::new(op, peers.rank, peers.size());
                    p2p.try_fast_path(buffers, transports, spin_budget).map(usize::from)
                }
                (Some(shm), [op]) => collectives
                    .try_fast_path(op, shm, watchdog.monitor(), spin_budget)
                    .map(usize::from),
                (Some(shm), _) if ops.iter().all(|op| op.kind.is_collective()) => {
                    collectives.try_fast_path_group(ops, shm, watchdog.monitor(), spin_budget)
                }
                _ => Ok(0),
            }
        }
    }

    /// Queues a call's operations, except for the first few that have `finished` on the fast path.
    ///
    /// # Safety
    ///
    /// As for `Service::start`.
    #[inline(never)]
    unsafe fn enqueue(&mut self, all: &[Op], finished: usize, runner: Runner) -> Result<RequestId> {
        let Self { peers, transports, collectives, p2p, batches, .. } = self;
        let ops = &all[finished..];
        let (request_id, batch) = batches.open(ops.len());
        for op in ops {
            // SAFETY: the caller keeps the buffers valid until the request has an outcome. It has
            // none before the engine drops `pending`, when the operation finishes or in `fail`.
            let pending = unsafe { PendingOp::new(op, peers.rank, peers.size()) };
            if op.kind.is_collective() {
                collectives.push(pending, batch, runner, transports)?;
            } else {
                p2p.push(pending, batch, batches)?;
            }
        }
        batches.count_collectives(all, Some(&request_id));
        if ops.iter().any(|op| op.timeout.is_some()) {
            let p2p = ops.iter().filter(|op| !op.kind.is_collective());
            batches.set_message_timeout(batch, CallTimeout::longest(p2p, self.watchdog.timeout()));
        }
        // A message that announces a call on a device has no caller waiting for it, but must still
        // time out.
        if ops.iter().any(|op| op.announces.is_some()) {
            self.note_blocking(&request_id);
        }
        // These operations may have finished already, and then nobody else would poll to send the
        // flow-control notice.
        if self.p2p.has_freed_quota() {
            self.poll();
        }
        Ok(request_id)
    }

    /// The envelope of the message that a receive from `peer` with `tag` would take now, if any.
    pub(crate) fn try_probe(
        &mut self,
        peer: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Option<Envelope>> {
        end_polling();
        self.poll();
        self.run_or_fail(|engine| {
            let Self { transports, p2p, batches, .. } = engine;
            let (envelope, has_read) = p2p.try_probe(peer, tag, transports, batches)?;
            if has_read {
                // What was read may have finished another thread's call, or may need an answer.
                engine.peers.wake();
                engine.peers.note_progress();
                engine.poll();
            } else if envelope.is_none() {
                engine.watchdog.check_probe(peer)?;
                engine.check_health()?;
            }
            Ok(envelope)
        })
    }

    /// Starts the timeout of a batch's messages, on which a thread is about to block.
    #[inline]
    pub(crate) fn note_blocking(&mut self, request_id: &RequestId) {
        if let Some(timer) = self.batches.await_messages(request_id) {
            timer.block();
        }
    }

    /// Records that this thread polls a batch, which may be how it waits.
    pub(crate) fn note_polling(&mut self, request_id: &RequestId) {
        if let Some(timer) = self.batches.await_messages(request_id) {
            timer.poll();
        }
    }

    /// Has `watcher` woken once a batch has an outcome, which it has not yet.
    pub(crate) fn watch(&mut self, request_id: &RequestId, watcher: &Arc<Watcher>) {
        self.batches.watch(request_id, watcher);
    }

    pub(crate) fn wake_queue(&self) -> &Arc<WakeQueue> {
        &self.batches.wake_queue
    }

    /// Finishes a batch and returns `true`, if it has only receives and none of them is matched.
    pub(crate) fn cancel(&mut self, request_id: &RequestId) -> bool {
        let Some(batch) = self.batches.find(request_id) else { return false };
        self.run_or_fail(|engine| Ok(engine.p2p.cancel(batch, &mut engine.batches)))
            .unwrap_or(false)
    }

    #[inline(always)]
    fn count_poll(&mut self) -> Result<()> {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_WATCHDOG_CHECK) {
            self.check_health()
        } else {
            Ok(())
        }
    }

    /// Does a bounded amount of work, and returns whether it made progress or failed.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let has_progressed = self.run_or_fail(|engine| {
            let Self { transports, collectives, p2p, batches, watchdog, .. } = engine;
            let mut has_progressed =
                collectives.advance(transports, batches, watchdog.monitor())?
                    | p2p.advance(transports, batches)?;
            // A send that has just been flushed must finish before the watchdog sees that its peer
            // has exited.
            if transports.flush()? {
                p2p.advance(transports, batches)?;
                has_progressed = true;
            }
            if has_progressed {
                // Another thread may be asleep, waiting for this progress.
                engine.peers.wake();
                engine.peers.note_progress();
            } else {
                // A call whose data has all arrived finishes even if a peer has failed since.
                engine.peers.failure().map_or(Ok(()), Err)?;
            }
            engine.count_poll().map(|()| has_progressed)
        });
        has_progressed.unwrap_or(true)
    }

    /// Checks deadlines and peers. [`Self::poll`] does too, but only when it is called often.
    pub(crate) fn run_watchdog(&mut self) {
        _ = self.run_or_fail(Self::check_health);
    }

    pub(crate) fn check_device_wait(&mut self, wait: &DeviceWait<'_>) -> Result<()> {
        self.run_or_fail(|engine| engine.watchdog.check_device_wait(wait))
    }

    pub(crate) fn diagnose_device_failure(&mut self, waited: Duration) -> Result<()> {
        self.run_or_fail(|engine| {
            engine.peers.failure().map_or(Ok(()), Err)?;
            engine.watchdog.diagnose_device_failure(waited)
        })
    }

    pub(crate) fn check_rma_wait(&mut self, wait: &RmaWait<'_>) -> Result<()> {
        self.watchdog.check_rma_wait(wait)
    }

    pub(crate) fn set_offload(&mut self, offload: Box<dyn CollOffload>) {
        self.collectives.set_offload(offload);
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.watchdog.timeout()
    }

    pub(crate) fn set_timeout(&mut self, timeout: Duration) {
        // Calls on a device bypass the engine, so it cannot tell whether any is in flight.
        let has_devices = self.peers.vendor(self.peers.rank).is_some();
        self.watchdog.set_timeout(timeout, has_devices || !self.is_idle());
    }

    /// See [`Transports::trim`].
    pub(crate) fn trim(&mut self) {
        self.transports.trim();
    }

    #[inline(never)]
    fn check_health(&mut self) -> Result<()> {
        let Self { watchdog, collectives, p2p, batches, transports, .. } = self;
        watchdog.check(collectives, p2p, batches, transports)
    }

    /// Arranges for the doorbell to ring when progress is possible, or else returns how long to
    /// sleep.
    pub(crate) fn before_sleep(&mut self) -> Option<Duration> {
        self.transports.before_sleep().into_iter().chain(self.collectives.before_sleep()).min()
    }

    pub(crate) fn status(&mut self) -> Result<()> {
        self.run_or_fail(|engine| {
            engine.peers.failure().map_or(Ok(()), Err)?;
            if engine.is_idle() { engine.watchdog.check_deaths() } else { Ok(()) }
        })
    }

    /// See [`Batches::completed_collectives`].
    pub(crate) fn completed(&self) -> u64 {
        self.batches.completed_collectives()
    }

    /// Whether nothing is left to do.
    pub(crate) fn is_idle(&self) -> bool {
        self.failure.is_some() || self.batches.unfinished() == 0
    }

    #[inline]
    pub(crate) fn has_outcome(&self, request_id: &RequestId) -> bool {
        self.batches.is_finished(request_id) || self.failure.is_some()
    }

    /// How a batch ended. It must have an outcome.
    #[inline]
    pub(crate) fn outcome(&mut self, request_id: RequestId) -> Result<Envelopes> {
        match &self.failure {
            Some(failure) if !self.batches.is_finished(&request_id) => Err(failure.clone()),
            _ => Ok(self.batches.close(request_id)),
        }
    }

    pub(crate) fn detach(&mut self, request_id: RequestId, buffers: Box<dyn Send>) {
        if self.failure.is_none() {
            self.batches.detach(request_id, buffers);
        }
    }

    /// Runs `work` unless the engine has failed. An error or a panic in `work` fails the engine.
    #[inline(always)]
    fn run_or_fail<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        catch_unwind(AssertUnwindSafe(|| work(self)))
            .unwrap_or_else(|_| Err(ErrorDetail::Internal("the engine panicked".into()).into()))
            .map_err(|error| self.fail(error))
    }

    /// Ends every operation, notifies the peers, and returns the sticky failure.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        iccl_os::process::note_failure();
        let failure = self.failure.insert(self.watchdog.report(error)).clone();
        self.transports.cancel();
        self.collectives.clear();
        self.p2p.clear();
        self.batches.fail();
        let rank = self.peers.rank;
        // Programs abort a communicator on purpose, so that is not logged as an error.
        if (failure.kind(), failure.culprit()) == (ErrorKind::Aborted, Some(rank)) {
            tracing::info!(rank, "{failure}");
        } else {
            tracing::error!(rank, "{failure}");
        }
        failure
    }
}
