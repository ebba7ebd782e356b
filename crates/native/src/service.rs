//! [`Service`], through which every call enters this crate.

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{ptr, thread};

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::{Bootstrap, Hello, Key, NodeMemory, OobSlot};
use iccl_core::clock::Deadline;
use iccl_core::settings::{TransportChoice, name_of};
use iccl_core::transport::TransportProvider;
use iccl_core::{
    CallTimeout, CollOffload, Envelope, Envelopes, Error, ErrorDetail, NetworkPath, Op, OpKind,
    Operand, RequestId, Result, Settings, Topology, Vendor, Watcher, lock,
};
use iccl_os::process::{self, ForkGuard, PerProcess};

use crate::coll::Runner;
use crate::health::DeviceWait;
use crate::init::split::Subgroup;
use crate::init::{Paths, Resources, initialize};
use crate::inspect::CommunicatorId;
use crate::memory::{SharedFile, SharedWords};
use crate::progress::thread::ProgressThread;
use crate::progress::{EngineGuard, Progress};
use crate::recovery::{Goal, Recovered, Recovery, Tentative};
use crate::rma::{Backing, CreateContext, OneSided, RmaEngine, Window};
use crate::status::{DeathWatch, LivenessGuard};
use crate::wait_policy::WaitPolicy;
use crate::workers::Workers;

/// How often `start` polls the engine. This is enough to send a group's small messages.
const POLLS_AT_START: usize = 4;

/// One rank's part in a communicator, which every backend is given.
///
/// It knows the members and whether they are alive, keeps the communicator's failure, and diagnoses
/// which rank caused it. It also has the native engine, which queues and polls operations on host
/// memory, and the RMA windows. Every method may be called from any thread.
pub struct Service {
    fork_guard: ForkGuard,
    /// A forked child has neither the threads nor the shared memory, so it must not even drop this.
    inner: ManuallyDrop<Inner>,
}

struct Inner {
    /// Started by the first recovery or shrink.
    recovery: Mutex<Option<Arc<Recovery>>>,
    /// Created on first use.
    one_sided: OnceLock<OneSided>,
    /// Started by the first non-blocking call. It is dropped before `resources`.
    progress_thread: OnceLock<ProgressThread>,
    resources: Resources,
    wait_policy: WaitPolicy,
    /// The settings that a child communicator inherits.
    settings: Settings,
    provider: Option<Arc<dyn TransportProvider>>,
    key: Key,
    splits: AtomicU64,
}

impl Service {
    /// Creates a communicator of the ranks in `bootstrap`. If all of them pass a `provider`, it
    /// replaces TCP between nodes. `vendor` is only published: see [`Self::vendor`].
    pub fn connect(
        bootstrap: Bootstrap<'_>,
        settings: &Settings,
        provider: Option<Arc<dyn TransportProvider>>,
        vendor: Option<Vendor>,
    ) -> Result<Self> {
        Self::create(bootstrap, settings, provider, vendor, None)
    }

    fn create(
        mut bootstrap: Bootstrap<'_>,
        settings: &Settings,
        provider: Option<Arc<dyn TransportProvider>>,
        vendor: Option<Vendor>,
        inherited: Option<Paths>,
    ) -> Result<Self> {
        let key = bootstrap.key;
        let resources =
            initialize(&mut bootstrap, settings, provider.as_deref(), vendor, inherited)?;
        let inner = Inner {
            recovery: Mutex::default(),
            one_sided: OnceLock::new(),
            progress_thread: OnceLock::new(),
            // Across nodes a poll is a system call, beside which a yield costs little. Nodes that
            // are containers may share cores without our knowing.
            wait_policy: WaitPolicy::new(resources.cores == 0 || resources.local_info.spans_nodes),
            resources,
            settings: settings.clone(),
            provider,
            key,
            splits: AtomicU64::new(0),
        };
        Ok(Self { fork_guard: ForkGuard::current(), inner: ManuallyDrop::new(inner) })
    }

    /// Creates a communicator of `members`, which are ranks of this communicator in their new
    /// order. This is a collective, in which each rank passes its own part of a partition. A rank
    /// that passes no members gets `None`.
    pub fn split(&self, members: &[usize]) -> Result<Option<Self>> {
        let Inner { resources, key, splits, .. } = self.inner()?;
        let Resources { progress, route, paths, .. } = resources;
        let all_gather = |mine: &_| self.all_gather(*mine);
        let mut subgroup = Subgroup::new(&all_gather, members, *route);
        let number = splits.fetch_add(1, Ordering::Relaxed);
        let child = members.iter().position(|&member| member == progress.peers.rank).map(|rank| {
            let key = key.derive("split", bytemuck::bytes_of(&[number, members[0] as u64]));
            let oob = Box::new(&mut subgroup);
            self.child(Bootstrap { rank, size: members.len(), key, oob }, paths.among(members))
        });
        subgroup.finish(resources.max_allgathers())?;
        child.transpose()
    }

    /// Creates a communicator of `members`, which are in ascending order and include this rank.
    /// Only the members call this, and it works even after the communicator has failed.
    ///
    /// `create` builds the rest of a communicator on its service. It is called again if another rank
    /// fails to, and `tentative` must be the same in every call.
    pub fn shrink<T>(
        &self,
        members: &[usize],
        tentative: &Tentative<T>,
        create: impl Fn(Self) -> Result<T>,
    ) -> Result<T> {
        Ok(self.agree(Goal::Shrink(members), 0, tentative, create)?.communicator)
    }

    /// Like [`Self::shrink`], for all ranks that are not lost. This rank has completed `completed`
    /// collectives, and the communicator has failed, so it will complete no more.
    pub fn recover<T>(
        &self,
        completed: u64,
        tentative: &Tentative<T>,
        create: impl Fn(Self) -> Result<T>,
    ) -> Result<Recovered<T>> {
        self.agree(Goal::Recover, completed, tentative, create)
    }

    fn agree<T>(
        &self,
        goal: Goal<'_>,
        completed: u64,
        tentative: &Tentative<T>,
        create: impl Fn(Self) -> Result<T>,
    ) -> Result<Recovered<T>> {
        let Inner { recovery, resources, key, .. } = self.inner()?;
        let recovery = match &mut *lock(recovery) {
            Some(recovery) => Arc::clone(recovery),
            none => Arc::clone(none.insert(Arc::new(Recovery::start(resources, key)?))),
        };
        let path = resources.paths.longest();
        let create =
            |bootstrap: Bootstrap<'_>| create(self.child(bootstrap, Paths::Uniform(path))?);
        recovery.agree(goal, completed, self.timeout(), tentative, create)
    }

    fn child(&self, bootstrap: Bootstrap<'_>, paths: Paths) -> Result<Self> {
        // What the parent has done without, the child does not try again.
        let transport = self.inner.resources.transport;
        let provider =
            self.inner.provider.clone().filter(|it| !it.is_optional() || it.choice() == transport);
        Self::create(bootstrap, &self.settings(), provider, self.vendor(self.rank()), Some(paths))
    }

    /// The settings from initialization, with the current timeout.
    pub fn settings(&self) -> Settings {
        Settings { timeout: self.timeout(), ..self.inner.settings.clone() }
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.inner.progress().peers.rank
    }

    /// The communicator's name in status reports and traces.
    pub fn id(&self) -> CommunicatorId {
        self.inner.progress().peers.communicator_id()
    }

    /// The name of this rank's host.
    pub fn hostname(&self) -> String {
        self.inner.progress().peers.hostname(self.rank())
    }

    /// Which ranks share a node.
    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.inner.progress().peers.topology
    }

    /// The name of the transport through which this rank reaches `peer`.
    pub fn transport_to(&self, peer: usize) -> &'static str {
        let Resources { transport, is_forced, .. } = self.inner.resources;
        let is_local = self.topology().local_peers(self.rank()).contains(&peer);
        let is_shm = peer == self.rank() || (is_local && !is_forced);
        name_of(Some(if is_shm { TransportChoice::Shm } else { transport }), TransportChoice::NAMES)
    }

    /// The vendor of the device that `rank` has selected, if any.
    pub fn vendor(&self, rank: usize) -> Option<Vendor> {
        self.inner.progress().peers.vendor(rank)
    }

    /// Allocates zeroed words that the ranks of each node share. This is a collective, to be called
    /// once for each `name`.
    pub fn allocate_shared_words(&self, name: &str, count: usize) -> Result<SharedWords> {
        let map = |file: BorrowedFd<'_>| SharedWords::map(file, count).map(Some);
        let (key, me) = self.node_key(name)?;
        let found = NodeMemory::find(&key, me, &Deadline::after(self.timeout()), map);
        let (_fd_server, words) = found.map_err(|error| self.fail(error))?;
        self.internal_barrier().map(|()| words)
    }

    /// Gives the ranks of each node the file that one of them has `offered`, or a new one if none
    /// has. This is a collective, to be called once for each `name`.
    pub fn share_file(&self, name: &str, offered: Option<&SharedFile>) -> Result<SharedFile> {
        let (key, me) = self.node_key(name)?;
        let server = offered.map(|file| NodeMemory::offer(&key, me, file.0.clone()));
        let server = server.transpose().map_err(|error| self.fail(error))?;
        self.internal_barrier()?;
        let find =
            || NodeMemory::find(&key, me, &Deadline::after(self.timeout()), |_| Ok(Some(())));
        let memory = server.map_or_else(|| find().map(|found| found.0), Ok);
        let memory = memory.map_err(|error| self.fail(error))?;
        self.internal_barrier().map(|()| SharedFile(memory.into_file()))
    }

    /// Returns `None` if `rank` is on another node.
    pub fn watch_for_death(&self, rank: usize) -> Option<DeathWatch> {
        let peers = &self.inner.progress().peers;
        peers.status(rank).map(|_| DeathWatch(peers.share_status(rank)))
    }

    /// Keeps this rank's death visible to its local peers for as long as the guard exists.
    pub fn keep_liveness(&self) -> LivenessGuard {
        self.inner.resources.liveness.guard.clone()
    }

    /// The key and the greeting with which this node's ranks share the memory called `name`.
    fn node_key(&self, name: &str) -> Result<(Key, Hello)> {
        let key = self.inner()?.key.derive("words", name.as_bytes());
        Ok((key, Hello::new(self.rank(), self.topology().size())))
    }

    fn internal_barrier(&self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(&[Op { is_internal: true, ..Op::barrier() }]) }.map(drop)
    }

    /// The state that this rank's windows and RMA contexts share.
    pub fn rma_engine(&self) -> Result<&Arc<RmaEngine>> {
        Ok(&self.inner()?.one_sided().rma_engine)
    }

    /// Creates a window. This is a collective, which exchanges bytes with `all_gather` so that it
    /// keeps its place among the backend's calls. If any rank passes an error as `backing`, all
    /// ranks return it.
    ///
    /// # Safety
    ///
    /// Borrowed memory is readable and writable until the window has been
    /// [released](RmaEngine::release) and every access to it has ended. No reference to it is used
    /// while another rank may write.
    pub unsafe fn create_window(
        &self,
        all_gather: impl Fn(&[u8], &mut [u8]) -> Result<()>,
        backing: Result<Backing>,
    ) -> Result<Arc<Window>> {
        let inner @ Inner { resources, provider, key, .. } = self.inner()?;
        let settings = &self.settings();
        let rank = self.rank();
        let size = self.topology().size();
        let members = Vec::from_iter(0..size);
        let all_gather = |mine: &OobSlot| {
            let mut all = vec![OobSlot::zeroed(); size];
            all_gather(bytemuck::bytes_of(mine), bytemuck::cast_slice_mut(&mut all)).map(|()| all)
        };
        let mut all = Subgroup::new(&all_gather, &members, resources.route);
        let bootstrap = Bootstrap { rank, size, key: *key, oob: Box::new(&mut all) };
        // SAFETY: the caller keeps borrowed memory valid, and free of references, until the window
        // is released.
        unsafe {
            inner.one_sided().create_window(
                backing,
                CreateContext { bootstrap, resources, settings, provider: provider.as_deref() },
            )
        }
    }

    /// Fails the communicator if this thread is unwinding.
    pub fn report_panic(&self) {
        if let Some(progress) =
            self.inner().ok().filter(|_| thread::panicking()).map(Inner::progress)
        {
            let rank = progress.peers.rank;
            let reason = "panicked".into();
            let process = progress.peers.process(rank);
            progress.lock().fail(ErrorDetail::PeerLost { rank, process, fate: reason }.into());
        }
    }

    /// Whether the caller is a forked child of the process that made this.
    #[inline]
    pub fn is_forked_child(&self) -> bool {
        self.fork_guard.is_forked_child()
    }

    /// A counter that changes whenever an operation makes progress, or `None` after a failure. It
    /// takes no lock.
    pub fn progress(&self) -> Option<u64> {
        self.inner.progress().peers.progress_count()
    }

    /// The number of cores for each rank of this node, or 0 if the node is oversubscribed.
    pub fn cores_per_rank(&self) -> usize {
        self.inner.resources.cores
    }

    /// The threads that share this process's large copies and reductions in host memory.
    #[inline]
    pub fn workers(&self) -> &Workers {
        &self.inner.resources.workers
    }

    /// Whether any thread may make calls. An MPI that the program initialised may forbid it.
    pub fn allows_threads(&self) -> bool {
        self.inner.resources.allows_progress_thread
    }

    /// Publishes how many collectives this rank has enqueued on its device.
    #[inline]
    pub fn publish_device_calls(&self, count: u64) {
        self.inner.progress().peers.own_status().publish_device_calls(count);
    }

    /// Publishes how many collectives this rank's device has begun in the replays of graphs.
    pub fn publish_replayed_calls(&self, count: u64) {
        self.inner.progress().peers.own_status().publish_replayed_calls(count);
    }

    /// Publishes that this process is running. Once called, it must be called often.
    pub fn heartbeat(&self) {
        self.inner.progress().peers.own_status().heartbeat();
    }

    /// Fails the communicator if `wait` cannot or will not end. Call this often while it lasts.
    pub fn check_device_wait(&self, wait: &DeviceWait<'_>) -> Result<()> {
        let inner = self.inner()?;
        let result = inner.progress().lock().check_device_wait(wait);
        result.inspect_err(|_| inner.flush_failure())
    }

    /// Queries the other nodes for why a call on this rank's device has failed, and fails the
    /// communicator with the cause. Call this often. After five seconds it fails with what it
    /// knows.
    pub fn diagnose_device_failure(&self, waited: Duration) -> Result<()> {
        let inner = self.inner()?;
        let result = inner.progress().lock().diagnose_device_failure(waited);
        result.inspect_err(|_| inner.flush_failure())
    }

    #[inline]
    fn inner(&self) -> Result<&Inner> {
        if self.is_forked_child() {
            return Err(forked_child_error());
        }
        process::note_call();
        Ok(&self.inner)
    }
}

impl Inner {
    fn one_sided(&self) -> &OneSided {
        self.one_sided.get_or_init(|| OneSided::new(&self.resources, self.wait_policy))
    }

    /// Completes the default RMA context's operations if `ops` include a barrier.
    #[inline(always)]
    fn quiet_for(&self, ops: &[Op]) -> Result<()> {
        if let Some(OneSided { rma_engine, .. }) = self.one_sided.get()
            && let Some(barrier) = ops.iter().find(|op| op.kind == OpKind::Barrier)
        {
            let quiet = rma_engine.default_context.quiet(rma_engine, barrier.timeout.as_ref());
            return quiet.inspect_err(|_| self.flush_failure());
        }
        Ok(())
    }

    #[inline]
    fn progress(&self) -> &Progress {
        &self.resources.progress
    }

    #[inline]
    fn progress_thread(&self) -> Result<&ProgressThread> {
        self.progress_thread.get().map_or_else(|| self.spawn_progress_thread(), Ok)
    }

    #[cold]
    fn spawn_progress_thread(&self) -> Result<&ProgressThread> {
        static SPAWNING: PerProcess<Mutex<()>> = PerProcess::new();
        // The wake queue knows only one thread.
        let _alone = lock(SPAWNING.get());
        if let Some(progress_thread) = self.progress_thread.get() {
            return Ok(progress_thread);
        }
        let Resources { progress, allows_progress_thread, .. } = &self.resources;
        let spawned = ProgressThread::spawn(Arc::clone(progress), *allows_progress_thread)?;
        Ok(self.progress_thread.get_or_init(|| spawned))
    }

    #[inline(never)]
    fn finish(&self, mut engine: EngineGuard<'_>, request_id: RequestId) -> Result<Envelopes> {
        engine.note_blocking(&request_id);
        let wait = || {
            self.progress()
                .drive(engine, self.wait_policy, |engine| engine.has_outcome(&request_id))
        };
        let mut engine = match self.progress_thread.get() {
            Some(progress_thread) => progress_thread.while_caller_drives(wait),
            None => wait(),
        };
        let outcome = engine.outcome(request_id);
        drop(engine);
        outcome.inspect_err(|_| self.flush_failure())
    }

    /// Waits briefly until the other nodes have been told of the failure. The caller may exit as
    /// soon as it gets the error, and they would then blame this rank.
    #[cold]
    fn flush_failure(&self) {
        if let Some(control_handle) = &self.resources.control_handle {
            control_handle.flush_failure();
        }
    }
}

/// Operations on host memory. They have the contracts of `iccl_backend::Backend`'s methods.
impl Service {
    /// Starts all of `ops`, or none of them.
    ///
    /// # Safety
    ///
    /// `ops` are valid for this communicator, and nobody else uses their buffers until
    /// [`Self::wait`] returns for the request or [`Self::detach`] drops them.
    pub unsafe fn start(&self, ops: &[Op]) -> Result<RequestId> {
        // SAFETY: the caller has validated `ops`, and leaves their buffers to the request.
        unsafe { self.start_on(ops, Runner::Plans) }
    }

    /// Installs the library for [`Self::start_offloaded`] and [`Self::run_offloaded`]. Call this
    /// once, before either of them.
    pub fn set_offload(&self, offload: Box<dyn CollOffload>) -> Result<()> {
        self.inner()?.progress().lock().set_offload(offload);
        Ok(())
    }

    /// Like [`Self::start`], but the installed library runs all collectives except barriers.
    ///
    /// # Safety
    ///
    /// As for [`Self::start`].
    pub unsafe fn start_offloaded(&self, ops: &[Op]) -> Result<RequestId> {
        // SAFETY: the caller has validated `ops`, and leaves their buffers to the request.
        unsafe { self.start_on(ops, Runner::Offload) }
    }

    /// # Safety
    ///
    /// As for [`Self::start`].
    unsafe fn start_on(&self, ops: &[Op], runner: Runner) -> Result<RequestId> {
        let inner = self.inner()?;
        let progress_thread = self.allows_threads().then(|| inner.progress_thread()).transpose()?;
        inner.quiet_for(ops)?;
        let mut engine = inner.progress().lock();
        // SAFETY: the caller keeps the buffers valid until the request has an
        // outcome, which is what the engine requires.
        let request_id = unsafe { engine.start(ops, runner) }?;
        for _ in 0..POLLS_AT_START {
            if engine.is_idle() || !engine.poll() {
                break;
            }
        }
        if let Some(progress_thread) = progress_thread.filter(|_| !engine.is_idle()) {
            progress_thread.request_progress();
            // The progress thread may be asleep on earlier operations, with no wake-up armed for
            // these.
            inner.progress().peers.wake();
        }
        Ok(request_id)
    }

    /// Returns whether [`Self::wait`] would return without blocking.
    pub fn test(&self, request_id: &RequestId) -> bool {
        let Ok(inner) = self.inner() else { return true };
        let mut engine = inner.progress().lock();
        if !engine.has_outcome(request_id) {
            engine.note_polling(request_id);
            engine.poll();
        }
        engine.has_outcome(request_id)
    }

    /// Like [`Self::test`], but has `watcher` woken when it is worth calling again.
    pub fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool {
        let Ok(inner) = self.inner() else { return true };
        let progress_thread = inner.progress_thread().map_err(|error| self.fail(error));
        let Ok(progress_thread) = progress_thread else { return true };
        let mut engine = inner.progress().lock();
        if !engine.has_outcome(request_id) {
            engine.poll();
            if !self.allows_threads() {
                engine.run_watchdog();
            }
        }
        if engine.has_outcome(request_id) {
            return true;
        }
        engine.watch(request_id, watcher);
        if self.allows_threads() {
            progress_thread.take_over(engine);
        } else {
            // Only the watcher may poll the engine, so it must come back in any case.
            inner.progress().wake_queue.push([Arc::downgrade(watcher)]);
        }
        false
    }

    /// Has the progress thread wake `watchers`, whose requests have ended outside the engine.
    pub fn wake(&self, watchers: Vec<Weak<Watcher>>) {
        match self.inner.progress_thread() {
            Ok(_) => self.inner.progress().wake_queue.push(watchers),
            Err(_) => watchers.iter().filter_map(Weak::upgrade).for_each(|it| it.wake()),
        }
    }

    /// Finishes a batch and returns `true`, if it has only receives and none of them is matched.
    /// Another thread may be waiting for the batch, or may just have done so.
    pub fn cancel(&self, request_id: &RequestId) -> bool {
        self.inner().is_ok_and(|inner| {
            let is_cancelled = inner.progress().lock().cancel(request_id);
            inner.progress().peers.wake();
            is_cancelled
        })
    }

    /// Returns the envelope of the message that a receive from `peer` with `tag` would take now.
    pub fn try_probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Option<Envelope>> {
        let inner = self.inner()?;
        let envelope = inner.progress().lock().try_probe(peer, tag);
        envelope.inspect_err(|_| inner.flush_failure())
    }

    /// Polls the engine, so that it sends and receives the notes of offers. Unlike [`Self::test`],
    /// this starts no timeout.
    pub fn poll_messages(&self) {
        let Ok(progress) = self.inner().map(Inner::progress) else { return };
        match progress.try_lock() {
            Some(mut engine) => _ = engine.poll(),
            // The thread that drives the engine must poll once more before it sleeps.
            None => progress.peers.wake(),
        }
    }

    /// Blocks until a batch has completed or failed.
    pub fn wait(&self, request_id: RequestId) -> Result<Envelopes> {
        let inner = self.inner()?;
        inner.finish(inner.progress().lock(), request_id)
    }

    /// Lets a batch complete without a waiter, and drops `buffers` some time after it has.
    pub fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>) {
        if let Ok(inner) = self.inner() {
            inner.progress().lock().detach(request_id, buffers);
        }
    }

    /// Starts `ops` and waits for them.
    ///
    /// # Safety
    ///
    /// `ops` are valid for this communicator, and nobody else uses their buffers during this call.
    pub unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        let inner = self.inner()?;
        inner.quiet_for(ops)?;
        let mut engine = inner.progress().lock();
        // SAFETY: the caller keeps the buffers valid until this returns, and by then the operations
        // have finished or the engine has failed.
        match unsafe {
            engine.try_fast_path(ops, &mut inner.wait_policy.spin_budget(&inner.progress().peers))
        } {
            Ok(None) => Ok(Envelopes::new()),
            Ok(Some(request_id)) => inner.finish(engine, request_id),
            Err(error) => {
                drop(engine);
                inner.flush_failure();
                Err(error)
            }
        }
    }

    /// Like [`Self::run`], but the installed library runs all collectives except barriers.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    pub unsafe fn run_offloaded(&self, ops: &[Op]) -> Result<Envelopes> {
        if !ops.iter().any(|op| Runner::Offload.offloads(op)) {
            // SAFETY: the caller has validated `ops`, and keeps their buffers valid during this call.
            return unsafe { self.run(ops) };
        }
        let inner = self.inner()?;
        inner.quiet_for(ops)?;
        let mut engine = inner.progress().lock();
        // SAFETY: the caller keeps the buffers valid until `finish` has the request's outcome.
        match unsafe { engine.start(ops, Runner::Offload) } {
            Ok(request_id) => inner.finish(engine, request_id),
            Err(error) => {
                drop(engine);
                inner.flush_failure();
                Err(error)
            }
        }
    }

    /// Returns every rank's value of `mine`, in rank order. This is a collective.
    pub fn all_gather<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        self.exchange(OpKind::AllGather, &[mine], None)
    }

    /// [`Self::all_gather`] as a step of `op`, whose timeout it has.
    pub fn all_gather_for<T: Pod>(&self, op: &Op, mine: T) -> Result<Vec<T>> {
        self.exchange(OpKind::AllGather, &[mine], op.timeout.clone())
    }

    /// Sends `value_for(rank)` to each rank as a step of `op`, and returns what each has sent.
    pub fn all_to_all_for<T: Pod>(
        &self,
        op: &Op,
        value_for: impl FnMut(usize) -> T,
    ) -> Result<Vec<T>> {
        let mine = Vec::from_iter((0..self.topology().size()).map(value_for));
        self.exchange(OpKind::AllToAll, &mine, op.timeout.clone())
    }

    fn exchange<T: Pod>(
        &self,
        kind: OpKind,
        mine: &[T],
        timeout: Option<CallTimeout>,
    ) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.topology().size()];
        let op = Op {
            kind,
            count: size_of::<T>(),
            input: Operand { address: ptr::from_ref(mine).cast_mut().cast(), blocks: None },
            output: Operand { address: all.as_mut_ptr().cast(), blocks: None },
            timeout,
            is_internal: true,
            ..Op::barrier()
        };
        // SAFETY: the callers pass as many values as `kind` reads, and `all` has one for each rank.
        unsafe { self.run(&[op]) }.map(|_| all)
    }

    /// The path between nodes that all ranks plan for, if there are several nodes.
    pub fn network_path(&self) -> Option<NetworkPath> {
        let Resources { paths, local_info, .. } = &self.inner.resources;
        local_info.spans_nodes.then(|| paths.longest())
    }

    /// The table of algorithms in use, in the syntax of `INFINICCL_ALGORITHMS`.
    pub fn algorithms(&self) -> String {
        self.inner.resources.table.to_string()
    }
}

/// The communicator's failure and timeout. `iccl_backend::Health` describes them in full.
impl Service {
    /// Returns the failure that some rank has already recorded.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.inner()?.progress().peers.failure().map_or(Ok(()), |_| self.status())
    }

    /// Fails the communicator on every rank, and returns its first failure.
    pub fn fail(&self, error: Error) -> Error {
        let Ok(inner) = self.inner() else { return error };
        let failure = inner.progress().lock().fail(error);
        inner.flush_failure();
        failure
    }

    /// The number of the program's collectives whose batches the engine has finished.
    pub fn completed(&self) -> u64 {
        self.inner().map_or(0, |inner| inner.progress().lock().completed())
    }

    /// How long this rank's calls may wait without progress, unless they have their own timeout.
    pub fn timeout(&self) -> Duration {
        let current = self.inner().map(|inner| inner.progress().lock().timeout());
        current.unwrap_or(self.inner.settings.timeout)
    }

    /// Changes [`Self::timeout`], for the calls in flight too.
    pub fn set_timeout(&self, timeout: Duration) {
        if let Ok(inner) = self.inner() {
            inner.progress().lock().set_timeout(timeout);
        }
    }

    /// Fails the communicator without waiting for the peers to hear of it.
    pub fn abort(&self) {
        if let Ok(progress) = self.inner().map(Inner::progress) {
            progress.lock().fail(ErrorDetail::Aborted { rank: progress.peers.rank }.into());
        }
    }

    /// Returns the communicator's first failure, after looking for a rank that has died.
    pub fn status(&self) -> Result<()> {
        let inner = self.inner()?;
        let status = inner.progress().lock().status();
        status.inspect_err(|_| inner.flush_failure())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.is_forked_child() {
            return;
        }
        self.report_panic();
        // SAFETY: `self` is not used again.
        unsafe { ManuallyDrop::drop(&mut self.inner) };
    }
}

/// The error for a call that a forked child makes on its parent's communicator.
#[cold]
pub(crate) fn forked_child_error() -> Error {
    ErrorDetail::Usage(
        "a forked child cannot use its parent's communicator; make one of its own".into(),
    )
    .into()
}
