//! Submits the calls of a batch to the host backend, the proxies and a stream.

use std::collections::HashSet;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};

use iccl_core::{Memory, Op, OpKind, Result, Signature, Stream, lock};
use iccl_os::process::{Drain, DrainTimer};

use crate::dispatch::batch::{Batch, Step, not_capturable};
use crate::dispatch::compare::compare;
use crate::dispatch::completed::CompletedCount;
use crate::dispatch::enqueue::Enqueuer;
use crate::dispatch::route::uses_device;
use crate::dispatch::selector::Selector;
use crate::dispatch::watched::Watches;
use crate::dispatch::work::Work;
use crate::intra::StreamContext;
use crate::rank::Rank;
use crate::replay::Replays;
use crate::staging::captured::poll_for_replays;
use crate::staging::collective::{self, Collective};
use crate::staging::messages::{self, Messages, Placement};
use crate::staging::proxy::Proxy;
use crate::unordered::conflicts::{LibraryCounts, settle_messages};
use crate::unordered::{ProgressThread, is_inexact};
use crate::wait::wait_until;
use crate::watchdog::BatchInfo;

/// Across nodes, a proxy compares the calls while the vendor library runs them. It may fall this
/// many calls behind.
const MAX_UNCOMPARED: u64 = 1024;

// The fields are dropped in this order, so that buffers are freed only once no thread uses them.
pub(crate) struct Dispatcher {
    pub collectives: Proxy,
    pub messages: Proxy,
    pub unordered: ProgressThread,
    pub rank: Arc<Rank>,
    /// Batches that nobody waits for, with their buffers.
    pub detached: Mutex<Vec<(Work, Box<dyn Send>)>>,
    /// Whether `iccl-events` is finishing some of those, which may wait for the whole device.
    pub(super) is_reaping: AtomicBool,
    pub(super) completed: CompletedCount,
    pub(super) watches: Mutex<Watches>,
    order: Mutex<Order>,
    /// The tags of the staged messages that have not been posted to the host backend yet.
    unposted_tags: Mutex<Vec<Weak<[Selector]>>>,
    /// The tags of the staged messages in graphs, once there is one.
    captured_tags: OnceLock<Mutex<HashSet<Selector>>>,
    /// The host backend holds a clone for each batch of announcements that is still in flight.
    announcing: Arc<()>,
    drain_timer: DrainTimer,
}

/// The state behind the *order lock*, which serialises collectives and calls on device memory.
#[derive(Default)]
pub(crate) struct Order {
    /// The number of collectives given to the device transport, which all ranks count alike.
    calls: u64,
    /// The number of collectives in any memory, if the ranks compare them in their call logs.
    collectives: u64,
    pub device_jobs: DeviceJobs,
    /// The collectives proxy's latest job on host memory.
    host_job: u64,
    pub library_counts: LibraryCounts,
}

/// Each proxy's latest job on device memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceJobs {
    pub collective_job: u64,
    pub message_job: u64,
}

impl Dispatcher {
    pub(crate) fn new(rank: Arc<Rank>) -> Self {
        Self {
            rank,
            collectives: Proxy::new("iccl-proxy-coll"),
            messages: Proxy::new("iccl-proxy-p2p"),
            unordered: ProgressThread::default(),
            detached: Mutex::default(),
            is_reaping: AtomicBool::new(false),
            completed: CompletedCount::default(),
            watches: Mutex::default(),
            order: Mutex::default(),
            unposted_tags: Mutex::default(),
            captured_tags: OnceLock::new(),
            announcing: Arc::default(),
            drain_timer: DrainTimer::default(),
        }
    }

    pub(crate) fn order(&self) -> MutexGuard<'_, Order> {
        lock(&self.order)
    }

    pub(crate) fn try_order(&self) -> Option<MutexGuard<'_, Order>> {
        match self.order.try_lock() {
            Ok(order) => Some(order),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Starts `ops`. If `is_awaited`, the returned work also covers the calls on device memory.
    ///
    /// # Safety
    ///
    /// As for [`iccl_backend::Backend::start`]. Device memory stays valid until its stream has passed the call.
    #[inline]
    pub(crate) unsafe fn submit(&self, ops: &[Op], is_awaited: bool) -> Result<Work> {
        self.rank.check()?;
        if ops.iter().any(is_inexact) {
            // SAFETY: the caller keeps the buffers valid, and waits for the work.
            return unsafe { self.submit_inexact(ops, is_awaited) };
        }
        if ops.first().is_some_and(|op| op.is_unordered) {
            // SAFETY: the caller keeps the buffers valid until the work is complete.
            return unsafe { self.submit_unordered(ops) };
        }
        if let Some(replays) = self.rank.replays() {
            replays.order.wait_before(ops, &self.rank)?;
        }
        if let Some(first) = ops.iter().find(|op| uses_device(op)) {
            // SAFETY: the caller keeps the buffers valid.
            return unsafe { self.submit_on_device(ops, first, is_awaited) };
        }
        self.wait_for_staged_messages(ops)?;
        // Messages take no lock, so they can pass a thread that is blocked in a device call.
        let mut order = ops.iter().any(|op| op.kind.is_collective()).then(|| self.order());
        let mut batch = self.classify(ops)?;
        // SAFETY: the caller keeps the buffers valid until the work is complete.
        let mut work = unsafe { self.post(&mut batch, order.as_deref_mut(), is_awaited) }?;
        batch.collectives.iter().for_each(|step| step.skip(&self.rank));
        work.counted = self.completed.add(self.countable(ops, false), true, None);
        Ok(work)
    }

    /// # Safety
    ///
    /// As for [`Self::submit`]. `first` is the first of `ops` that uses the device.
    unsafe fn submit_on_device(&self, ops: &[Op], first: &Op, is_awaited: bool) -> Result<Work> {
        let (rank, stream) = (&*self.rank, first.stream);
        let device_state = rank.device_state()?;
        let current = &device_state.device.enter()?;
        let capture = current.capture(stream)?;
        let mut order = self.order();
        let mut batch = self.classify(ops)?;
        if capture.is_some() {
            Replays::check_capturable(rank, &batch)?;
            batch.check_capturable(first, rank)?;
            batch.mark_captured();
        }
        settle_messages(rank)?;
        self.wait_for_staged_messages(&batch.on_host)?;
        if rank.layout.is_single_island() && !rank.logs_collectives() {
            self.collectives.wait(self.collectives.latest().saturating_sub(MAX_UNCOMPARED));
        }
        // SAFETY: the caller keeps the buffers valid until the work is complete.
        let mut work = unsafe { self.post(&mut batch, Some(&mut order), is_awaited) }?;

        let Batch { collectives: steps, library_messages, .. } = &batch;
        order.calls += steps.iter().filter(|step| step.is_on_all_devices()).count() as u64;
        for (op, _) in library_messages {
            order.library_counts.add(op);
        }
        rank.service().publish_device_calls(order.calls);
        let info = BatchInfo {
            call: Signature::for_display(first),
            peer: first.peer.filter(|_| !first.kind.is_collective()),
            calls: order.calls,
            sends: ops.iter().any(|op| op.kind != OpKind::Recv),
            timeout: batch.timeout.clone(),
        };
        let earlier = device_state.events.open(info, stream, is_awaited);
        let context = StreamContext { current, stream, is_captured: capture.is_some() };
        let others = other_streams(ops, stream);
        let queued = (|| {
            if let Some(event) = earlier.as_deref().filter(|_| !context.is_captured) {
                event.make_stream_wait(current, stream)?;
            }
            others.iter().try_for_each(|&other| current.order(other, stream))?;
            let running = device_state.replays.begin(rank, &batch, first, capture, context)?;
            let last = Enqueuer { rank, checker: &device_state.checker, context, running };
            // A single call has a single check, which can end the batch too.
            let enqueuer =
                if ops.len() == 1 { last } else { Enqueuer { running: null_mut(), ..last } };
            // SAFETY: the caller keeps the buffers valid, and this thread holds the order.
            unsafe {
                enqueuer.enqueue(work.messages.as_deref(), library_messages, steps)?;
                if enqueuer.running != running {
                    last.check([], 0)?;
                }
            }
            device_state.replays.order.end(capture, context)?;
            if device_state.checker.blocks() { rank.check() } else { Ok(()) }
        })();
        // The other streams wait even after a failure, since their buffers must outlive whatever
        // has been enqueued.
        let rejoin = |&other| current.order(stream, other).or_else(|_| current.synchronize());
        let queued = queued.and(others.iter().try_for_each(rejoin));
        let marked = match capture {
            Some(_) => {
                device_state.events.cancel();
                Ok(None)
            }
            None => device_state.events.close(current, stream).map(Some),
        };
        let number = queued.and(marked).map_err(|error| self.fail_submission(&mut work, error))?;
        work.on_device = number.filter(|_| is_awaited);
        let collectives = self.countable(ops, capture.is_some());
        work.counted = self.completed.add(collectives, !ops.iter().all(uses_device), number);
        Ok(work)
    }

    /// Enqueues the poisoning of the outputs of `ops`, which cannot run because the communicator
    /// has failed.
    ///
    /// # Safety
    ///
    /// Their device memory stays valid until its streams have passed this.
    #[cold]
    pub(crate) unsafe fn poison(&self, ops: &[Op]) -> Result<()> {
        let Some(first) = ops.iter().find(|op| uses_device(op)) else { return Ok(()) };
        let (rank, device_state) = (&*self.rank, self.rank.device_state()?);
        let current = &device_state.device.enter()?;
        for stream in [first.stream].into_iter().chain(other_streams(ops, first.stream)) {
            let context =
                StreamContext { current, stream, is_captured: current.capture(stream)?.is_some() };
            let enqueuer =
                Enqueuer { rank, checker: &device_state.checker, context, running: null_mut() };
            // SAFETY: the caller keeps the outputs valid, and there are no tokens.
            unsafe { enqueuer.check(ops.iter().filter(|op| op.stream == stream), 0) }?;
        }
        Ok(())
    }

    /// Waits until all announcements of this rank's messages are complete.
    pub(crate) fn finish_announcements(&self) -> Result<()> {
        wait_until(|| self.rank.service().check().map(|()| !self.is_announcing()))
    }

    pub(super) fn is_announcing(&self) -> bool {
        Arc::strong_count(&self.announcing) > 1
    }

    #[inline]
    fn classify<'a>(&self, ops: &'a [Op]) -> Result<Batch<'a>> {
        let is_proxy_idle = self.collectives.has_finished(self.collectives.latest());
        let mut batch = Batch::classify(ops, &self.rank, is_proxy_idle)?;
        // A call with pairwise counts always has a step.
        for step in batch.collectives.iter_mut().filter(|it| self.is_captured_without_data(it.op)) {
            // It would run now and only once, while the other ranks' parts run in each replay.
            if !self.rank.layout.is_single_island() {
                return Err(not_capturable(step.op, "this rank has no data in it", &self.rank));
            }
            step.is_captured = true;
        }
        Ok(batch)
    }

    /// Waits until no staged message could be overtaken by one of `ops`.
    pub(crate) fn wait_for_staged_messages(&self, ops: &[Op]) -> Result<()> {
        let messages = || ops.iter().filter(|op| !op.kind.is_collective()).map(Selector::of);
        let is_overtaken = |&earlier: &Selector| messages().any(|it| it.competes_with(earlier));
        let is_in_graph = |tags: &Mutex<HashSet<Selector>>| lock(tags).iter().any(is_overtaken);
        if self.captured_tags.get().is_some_and(is_in_graph) {
            self.rank.device_state()?.replays.order.wait(&self.rank)?;
        }
        let is_clear = || !self.has_unposted(is_overtaken);
        if ops.is_empty() || is_clear() {
            Ok(())
        } else {
            wait_until(|| self.rank.service().check().map(|()| is_clear()))
        }
    }

    /// Whether a staged receive that has not been posted yet could take a message from `peer` with
    /// `tag`.
    pub(crate) fn has_unposted_receive(&self, peer: Option<usize>, tag: Option<u32>) -> bool {
        let probe = Selector { peer, tag, is_receive: true };
        self.has_unposted(|it| it.is_receive && it.competes_with(probe))
    }

    fn has_unposted(&self, is_wanted: impl Fn(&Selector) -> bool) -> bool {
        let batches = lock(&self.unposted_tags);
        batches.iter().filter_map(Weak::upgrade).any(|tags| tags.iter().any(&is_wanted))
    }

    /// Starts the host's part of `batch`, and leaves the stream's part in it. The host's part must
    /// come first, since a full stream blocks its caller until a proxy lets it advance.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn post(
        &self,
        batch: &mut Batch<'_>,
        mut order: Option<&mut Order>,
        is_awaited: bool,
    ) -> Result<Work> {
        let mut work = Work::default();
        if !batch.on_host.is_empty() {
            // SAFETY: the caller keeps the buffers valid until the work, which has the request, is
            // complete.
            work.host = Some(unsafe { self.rank.host.start(&batch.on_host) }?);
        }
        // This comes second because the host backend may reject a batch, which must then stay out
        // of the call logs.
        let compared = match order.as_deref_mut() {
            Some(order) => compare(&self.rank, batch, &mut order.collectives, order.calls),
            None => Ok(()),
        };
        // SAFETY: the caller keeps the buffers valid until the work is complete.
        let posted =
            compared.and_then(|()| unsafe { self.post_jobs(batch, order, is_awaited, &mut work) });
        posted.map_err(|error| self.fail_submission(&mut work, error))?;
        Ok(work)
    }

    /// Starts the announcements and the proxies' jobs of `batch`, and records the jobs in `work`.
    ///
    /// # Safety
    ///
    /// The buffers in host memory stay valid until `work` is complete, even if this fails.
    #[inline]
    unsafe fn post_jobs(
        &self,
        batch: &mut Batch<'_>,
        mut order: Option<&mut Order>,
        is_awaited: bool,
        work: &mut Work,
    ) -> Result<()> {
        let is_alone = batch.collectives.is_empty() && batch.library_messages.is_empty();
        let Batch { staged_messages, announcements, collectives, is_captured, .. } = batch;
        if !announcements.is_empty() {
            // SAFETY: announcements have no buffers.
            let request_id = unsafe { self.rank.host.start(announcements) }?;
            self.rank.host.detach(request_id, Box::new(Arc::clone(&self.announcing)));
        }
        for step in collectives.iter_mut() {
            if step.is_on_all_devices() && self.rank.logs_collectives() {
                continue;
            }
            let host_job = order.as_ref().map_or(0, |order| order.host_job);
            let has_host_job = !self.collectives.has_finished(host_job);
            let mut collective = Collective::new(step, &self.rank, has_host_job)?;
            if step.is_captured && collective.is_staged() {
                collective.capture(&self.rank)?;
                poll_for_replays(&self.collectives, &self.rank, collective::ring)?;
                step.staged = Some(collective);
                continue;
            }
            step.staged = Some(collective.clone());
            let rank = Arc::clone(&self.rank);
            // SAFETY: `work` covers every job on host memory, so its buffers outlive the job.
            let serve = move || rank.run_job(|| unsafe { collective.serve(&rank) });
            let job = self.collectives.post(serve)?;
            if is_awaited || step.op.memory == Memory::Host {
                work.collective_job = job;
            }
            match (&mut order, step.op.memory) {
                (Some(order), Memory::Device) => order.device_jobs.collective_job = job,
                (Some(order), _) => order.host_job = job,
                (None, _) => {}
            }
        }
        collectives.retain(Step::uses_stream);
        if staged_messages.is_empty() {
            return Ok(());
        }

        let blocks =
            staged_messages.iter().any(|op| op.memory == Memory::Host || op.peer.is_none());
        let ops = std::mem::take(staged_messages);
        let messages =
            Messages::new(ops, Placement { is_alone, is_captured: *is_captured }, &self.rank)?;
        if *is_captured {
            lock(self.captured_tags.get_or_init(Mutex::default)).extend(&*messages.tags());
            work.messages = Some(Arc::new(messages.capture(&self.rank)?));
            return poll_for_replays(&self.messages, &self.rank, messages::ring);
        }
        let messages = Arc::new(messages);
        let (rank, tags) = (Arc::clone(&self.rank), messages.tags());
        let mut unposted_tags = lock(&self.unposted_tags);
        unposted_tags.retain(|tags| tags.strong_count() > 0);
        unposted_tags.push(Arc::downgrade(&tags));
        work.messages = Some(Arc::clone(&messages));
        // SAFETY: `work` covers this job if any of its buffers is in host memory.
        let serve = move || rank.run_job(|| unsafe { messages.serve(&rank, tags) });
        let job = self.messages.post(serve)?;
        work.message_job = if is_awaited || blocks { job } else { 0 };
        if let Some(order) = order {
            order.device_jobs.message_job = job;
        }
        Ok(())
    }

    /// Fails the communicator because a batch was only partly submitted, and waits until the
    /// batch's host memory is no longer in use.
    #[cold]
    fn fail_submission(&self, work: &mut Work, error: iccl_core::Error) -> iccl_core::Error {
        let failure = self.rank.fail(error);
        if let Some(request_id) = work.host.take() {
            _ = self.rank.host.wait(request_id);
        }
        self.collectives.wait(work.collective_job);
        self.messages.wait(work.message_job);
        failure
    }
}

impl Drain for Dispatcher {
    // The proxies and the watchdog advance the calls, so the exiting thread need not call the
    // driver.
    fn is_draining(&self) -> bool {
        let replayed = self.rank.replays().and_then(|it| it.progress_at_exit(self.rank.service()));
        let queued = self
            .rank
            .device_state
            .as_ref()
            .and_then(|device_state| device_state.events.oldest_while_sending());
        let queued = queued.or(self.is_announcing().then_some(0));
        let queued = queued.into_iter().chain(replayed).reduce(u64::wrapping_add);
        let progress = queued.zip(self.rank.service().progress());
        self.drain_timer.keep_waiting(progress.map(|(queued, count)| queued.wrapping_add(count)))
    }
}

fn other_streams(ops: &[Op], main: Stream) -> Vec<Stream> {
    let mut others = Vec::new();
    for op in ops.iter().filter(|op| op.stream != main && uses_device(op)) {
        if !others.contains(&op.stream) {
            others.push(op.stream);
        }
    }
    others
}
