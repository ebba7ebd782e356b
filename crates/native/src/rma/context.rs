//! An RMA context: a scope of ordering and completion, as in OpenSHMEM. Threads may share one.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Mutex, MutexGuard};

use iccl_core::{CallTimeout, Error, ErrorKind, MAX_CALLS, Result, lock};

use super::engine::{RmaEngine, WaitStatus};
use super::op_queue::{Access, OpQueue, ProgressMark, RmaOpId};
use super::stalled_wait::StalledWait;
use crate::status::PeerState;

/// The operations that one fence orders and one quiet completes.
#[derive(Default)]
pub struct Context {
    /// Whether the queue is non-empty. If it is empty, an access to a mapped target bypasses it and
    /// its lock.
    is_busy: AtomicBool,
    queue: Mutex<OpQueue>,
    /// For callers that poll instead of waiting.
    stalled_wait: Mutex<(ProgressMark, StalledWait)>,
}

impl Context {
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.load(Ordering::Acquire)
    }

    /// Starts `accesses`, which have one target, with a fence between each and the next.
    ///
    /// # Safety
    ///
    /// Each has passed [`Window::check`](super::Window::check), in a window of `rma_engine`. Its
    /// local buffer stays valid and is left alone until [`Self::finish`] has returned for the
    /// result, or [`Self::quiet`] has, or [`Self::detach`] drops it.
    #[inline(always)]
    pub unsafe fn start<const N: usize>(
        &self,
        rma_engine: &RmaEngine,
        accesses: [Access<'_>; N],
    ) -> Result<RmaOpId> {
        rma_engine.check()?;
        let targets = accesses.each_ref().map(Access::mapped);
        if targets[0].is_some_and(|it| it.status.state() != PeerState::Alive) {
            rma_engine.check_target(accesses[0].rank)?;
        }
        if self.is_busy() || targets.iter().any(Option::is_none) {
            // SAFETY: the caller has checked the accesses, and keeps their buffers valid until they
            // finish.
            return unsafe { self.enqueue(rma_engine, &accesses) };
        }
        for (access, mapped) in accesses.iter().zip(targets.into_iter().flatten()) {
            // SAFETY: the caller keeps the local buffer valid, and the access ends within this
            // call.
            unsafe { access.perform(mapped) };
            fence(Ordering::Release);
        }
        Ok(RmaOpId::default())
    }

    /// # Safety
    ///
    /// As for [`Self::start`].
    #[inline(never)]
    unsafe fn enqueue(&self, rma_engine: &RmaEngine, accesses: &[Access<'_>]) -> Result<RmaOpId> {
        let mut queue = lock(&self.queue);
        if queue.waiting() >= MAX_CALLS {
            drop(queue);
            let has_space = |queue: &OpQueue| queue.waiting() < MAX_CALLS;
            self.wait(rma_engine, "a one-sided operation", None, RmaOpId::LAST, has_space)?;
            queue = lock(&self.queue);
        }
        Self::ensure_tx_context(rma_engine, &mut queue)?;
        let mut op_id = RmaOpId::default();
        for (index, &access) in accesses.iter().enumerate() {
            if index > 0 {
                queue.push_fence(Some(access.rank));
            }
            // SAFETY: the caller has checked the access, and keeps its buffer valid until it
            // finishes or fails. The queue is cleared before any caller is told of a failure.
            let id = unsafe { queue.push(access) };
            if queue.is_worth_awaiting(access.op) {
                op_id = id;
            }
        }
        self.advance(rma_engine, &mut queue)?;
        rma_engine.request_progress();
        Ok(op_id)
    }

    /// Creates the queue's transmit context, once there is an RMA transport.
    fn ensure_tx_context(rma_engine: &RmaEngine, queue: &mut OpQueue) -> Result<()> {
        if queue.tx_context.is_none()
            && let Some(rma_transport) = rma_engine.rma_transport()
        {
            rma_engine.check()?;
            queue.tx_context = Some(rma_transport.create_context()?);
        }
        Ok(())
    }

    pub(super) fn prepare(&self, rma_engine: &RmaEngine) -> Result<()> {
        Self::ensure_tx_context(rma_engine, &mut lock(&self.queue))
    }

    /// Advances `queue`. An error fails the communicator and clears the queue.
    fn advance(&self, rma_engine: &RmaEngine, queue: &mut MutexGuard<'_, OpQueue>) -> Result<bool> {
        let advanced = rma_engine.run_or_fail(|| queue.advance()).inspect_err(|_| queue.clear());
        self.is_busy.store(!queue.is_idle(), Ordering::Release);
        advanced
    }

    /// Advances the context unless another thread holds it, and returns whether it made progress.
    pub(super) fn try_advance(&self, rma_engine: &RmaEngine) -> bool {
        let queue = self.is_busy().then(|| self.queue.try_lock().ok()).flatten();
        queue.is_some_and(|mut queue| self.advance(rma_engine, &mut queue).unwrap_or(false))
    }

    /// Whether [`Self::finish`] would return at once. Like that, it detects a target that has
    /// exited.
    pub fn is_done(&self, rma_engine: &RmaEngine, call: &str, op_id: RmaOpId) -> bool {
        if rma_engine.check().is_err() {
            return true;
        }
        let mut queue = lock(&self.queue);
        if queue.has_finished(op_id) || self.advance(rma_engine, &mut queue).is_err() {
            return true;
        }
        let (seen, stalled_wait) = &mut *lock(&self.stalled_wait);
        let oldest = queue.oldest();
        if mem::replace(seen, queue.progress(oldest)) != *seen {
            *stalled_wait = StalledWait::default();
        }
        queue.has_finished(op_id)
            || rma_engine
                .run_or_fail(|| {
                    stalled_wait.check(rma_engine, &call, &queue.awaited_ranks(oldest), None)
                })
                .is_err()
    }

    /// Blocks until a put's source can be reused, or the result of a get or an atomic has arrived.
    /// Even after an error, the local buffer is not touched again.
    #[inline]
    pub fn finish(&self, rma_engine: &RmaEngine, call: &str, op_id: RmaOpId) -> Result<()> {
        if op_id == RmaOpId::default() {
            return Ok(());
        }
        self.wait(rma_engine, call, None, op_id, |queue| queue.has_finished(op_id))
    }

    /// Drops `buffer` once its operation has no more need of it.
    pub fn detach(&self, rma_engine: &RmaEngine, op_id: RmaOpId, buffer: Box<dyn Send>) {
        if op_id != RmaOpId::default() && !rma_engine.is_forked_child() {
            lock(&self.queue).detach(op_id, buffer);
        }
    }

    /// Makes each target see this context's earlier operations before its later ones.
    #[inline]
    pub fn fence(&self, rma_engine: &RmaEngine) -> Result<()> {
        rma_engine.check()?;
        fence(Ordering::Release);
        if self.is_busy() {
            let mut queue = lock(&self.queue);
            queue.push_fence(None);
            self.advance(rma_engine, &mut queue)?;
        }
        Ok(())
    }

    /// Blocks until all earlier operations have taken effect.
    pub fn quiet(&self, rma_engine: &RmaEngine, timeout: Option<&CallTimeout>) -> Result<()> {
        if self.is_busy() && !rma_engine.is_forked_child() {
            let op_id = lock(&self.queue).push_quiet();
            self.wait(rma_engine, "quiet", timeout, op_id, |queue| queue.has_finished(op_id))?;
        }
        fence(Ordering::SeqCst);
        rma_engine.check()
    }

    /// Completes the operations in flight. A target that has exited is no error, because a rank may
    /// leave as soon as it has seen what it was waiting for.
    pub fn close(&self, rma_engine: &RmaEngine) {
        if !self.is_busy() || rma_engine.is_forked_child() {
            return;
        }
        let try_drop_target = |error: &Error| {
            let lost = error.culprit().filter(|_| error.kind() == ErrorKind::PeerLost);
            rma_engine.check().is_ok()
                && lost.is_some_and(|rank| lock(&self.queue).drop_target(rank))
        };
        let call = "the end of a context";
        while let Err(error) =
            self.drive_until(rma_engine, call, None, RmaOpId::LAST, OpQueue::is_idle)
        {
            if !try_drop_target(&error) {
                rma_engine.fail(error);
                break;
            }
        }
        lock(&self.queue).clear();
        self.is_busy.store(false, Ordering::Release);
    }

    /// Like [`Self::drive_until`], but an error fails the communicator and clears the queue.
    #[inline(never)]
    fn wait(
        &self,
        rma_engine: &RmaEngine,
        call: &str,
        timeout: Option<&CallTimeout>,
        op_id: RmaOpId,
        is_done: impl Fn(&OpQueue) -> bool,
    ) -> Result<()> {
        if rma_engine.is_forked_child() {
            return rma_engine.check();
        }
        self.drive_until(rma_engine, call, timeout, op_id, is_done).map_err(|error| {
            let failure = rma_engine.fail(error);
            lock(&self.queue).clear();
            failure
        })
    }

    /// Advances the queue until `is_done`. It times out if `op_id` makes no progress.
    fn drive_until(
        &self,
        rma_engine: &RmaEngine,
        call: &str,
        timeout: Option<&CallTimeout>,
        op_id: RmaOpId,
        is_done: impl Fn(&OpQueue) -> bool,
    ) -> Result<()> {
        let mut seen = ProgressMark::default();
        let poll = || {
            let mut queue = lock(&self.queue);
            if !is_done(&queue) {
                self.advance(rma_engine, &mut queue)?;
            }
            Ok(if is_done(&queue) {
                WaitStatus::Done
            } else if mem::replace(&mut seen, queue.progress(op_id)) != seen {
                WaitStatus::Advanced
            } else {
                WaitStatus::Blocked
            })
        };
        rma_engine.wait(call, timeout, poll, || lock(&self.queue).awaited_ranks(op_id))
    }
}
