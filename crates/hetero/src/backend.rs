//! The implementation of [`Backend`] that `comm` calls.

use std::collections::HashMap;
use std::mem::{self, ManuallyDrop};
use std::slice;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iccl_backend::{AsyncErrorSource, Backend, DeviceBackend, DeviceOutput, Health, Service};
use iccl_core::{
    Envelope, Envelopes, Error, ErrorDetail, Op, RequestId, Result, Stream, Watcher, lock,
};
use iccl_os::process;

use crate::dispatch::batch::library_position;
use crate::dispatch::submit::Dispatcher;
use crate::dispatch::watched::Watch;
use crate::dispatch::work::Work;
use crate::intra::StreamContext;
use crate::poison::Check;
use crate::rank::Rank;
use crate::setup;
use crate::unordered::conflicts;
use crate::wait::wait_until;
use crate::watchdog::DeviceWatchdog;

/// One rank of a communicator in which some rank has a device.
pub(crate) struct HeteroBackend {
    /// A forked child has neither the threads nor the device, so it must not even drop this.
    inner: ManuallyDrop<Inner>,
}

struct Inner {
    dispatcher: Arc<Dispatcher>,
    watchdog: DeviceWatchdog,
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    by_request_id: HashMap<usize, Work>,
    submitted: usize,
}

impl HeteroBackend {
    pub(crate) fn new(rank: Rank) -> Result<Self> {
        let dispatcher = Arc::new(Dispatcher::new(Arc::new(rank)));
        let watchdog =
            DeviceWatchdog::start(&dispatcher).map_err(|error| dispatcher.rank.fail(error))?;
        process::drain_at_exit(&dispatcher);
        conflicts::add_communicator(&dispatcher);
        Ok(Self {
            inner: ManuallyDrop::new(Inner { dispatcher, watchdog, requests: Mutex::default() }),
        })
    }

    #[inline]
    fn rank(&self) -> &Rank {
        &self.inner.dispatcher.rank
    }

    /// Records that an error has reached the program, since our callers pass all errors on to it.
    #[inline]
    fn reported<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| _ = self.mark_reported())
    }

    /// Marks the communicator's failure as reported, and returns whether there is one. If not, the
    /// error only rejected one call.
    #[cold]
    fn mark_reported(&self) -> bool {
        let rank = self.rank();
        let failure =
            if rank.service().is_forked_child() { None } else { rank.service().check().err() };
        let Some(failure) = failure else { return false };
        self.fail(failure);
        true
    }

    /// # Safety
    ///
    /// As for [`Dispatcher::submit`].
    #[inline]
    unsafe fn submit(&self, ops: &[Op], is_awaited: bool) -> Result<Work> {
        let dispatcher = &self.inner.dispatcher;
        // SAFETY: the caller keeps the buffers valid until the streams have passed the calls.
        unsafe {
            dispatcher.submit(ops, is_awaited).inspect_err(|_| {
                if self.mark_reported() {
                    _ = dispatcher.poison(ops);
                }
            })
        }
    }

    fn take_work(&self, request_id: &RequestId) -> Result<Work> {
        if self.rank().service().is_forked_child() {
            self.rank().service().check()?;
        }
        let work = lock(&self.inner.requests).by_request_id.remove(&request_id.0);
        work.ok_or_else(|| ErrorDetail::Internal("a request id was used twice".into()).into())
    }
}

impl Backend for HeteroBackend {
    fn name(&self) -> &'static str {
        self.rank().host.name()
    }

    fn service(&self) -> &Service {
        self.rank().service()
    }

    unsafe fn start(&self, ops: &[Op]) -> Result<RequestId> {
        // SAFETY: `Backend::start` requires the buffers to stay valid until the request is
        // complete, and `is_awaited` makes the request cover the streams.
        let work = unsafe { self.submit(ops, true) }?;
        let mut requests = lock(&self.inner.requests);
        requests.submitted += 1;
        let number = requests.submitted;
        requests.by_request_id.insert(number, work);
        Ok(RequestId(number))
    }

    fn test(&self, request_id: &RequestId) -> bool {
        if self.rank().service().is_forked_child() {
            return true;
        }
        let (dispatcher, requests) = (&self.inner.dispatcher, lock(&self.inner.requests));
        let Some(work) = requests.by_request_id.get(&request_id.0) else { return true };
        if !dispatcher.is_host_done(work) {
            return false;
        }
        let (on_device, uploads) = (work.on_device, Vec::from_iter(work.uploads().cloned()));
        drop(requests);
        on_device.is_none_or(|number| dispatcher.is_complete(number).unwrap_or(true))
            && !uploads.iter().any(|message| message.is_behind_stream(self.rank()))
    }

    fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool {
        if self.rank().service().is_forked_child() {
            return true;
        }
        let Inner { dispatcher, watchdog, requests } = &*self.inner;
        let watch = match lock(requests).by_request_id.get(&request_id.0) {
            Some(Work { host: Some(host), .. }) if !self.rank().host.watch(host, watcher) => {
                return false;
            }
            Some(work) => Watch::new(work, watcher),
            None => return true,
        };
        if self.test(request_id) || dispatcher.watch(request_id, watch) {
            return true;
        }
        watchdog.poll_events_now();
        false
    }

    fn cancel(&self, request_id: &RequestId) -> bool {
        let Inner { dispatcher, requests, .. } = &*self.inner;
        !self.rank().service().is_forked_child()
            && lock(requests)
                .by_request_id
                .get(&request_id.0)
                .is_some_and(|it| dispatcher.cancel(it))
    }

    fn wait(&self, request_id: RequestId) -> Result<Envelopes> {
        self.reported(self.inner.dispatcher.wait(self.take_work(&request_id)?))
    }

    fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>) {
        match self.take_work(&request_id) {
            Ok(work) => lock(&self.inner.dispatcher.detached).push((work, buffers)),
            Err(_) => mem::forget(buffers),
        }
    }

    #[inline]
    unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        // SAFETY: `Backend::run` requires host buffers to stay valid until it returns, which is
        // after this wait, and device buffers until their stream has passed the call.
        self.reported(self.inner.dispatcher.wait(unsafe { self.submit(ops, false) }?))
    }

    fn try_probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Option<Envelope>> {
        self.check()?;
        if self.inner.dispatcher.has_unposted_receive(peer, tag) {
            return Ok(None);
        }
        self.reported(self.rank().host.try_probe(peer, tag))
    }

    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
        let dispatcher = &self.inner.dispatcher;
        // A vendor library cannot split a communicator that has calls in flight.
        self.reported(dispatcher.drain())?;
        let _order = dispatcher.order();
        self.reported(conflicts::settle_messages(self.rank()))?;
        dispatcher.collectives.wait(dispatcher.collectives.latest());
        setup::split(self.rank(), members)
    }

    fn child(&self, service: Service) -> Result<Box<dyn Backend>> {
        setup::child(self.rank(), service)
    }

    fn devices(&self) -> Option<&dyn DeviceBackend> {
        Some(self)
    }
}

impl DeviceBackend for HeteroBackend {
    fn device_path(&self) -> &str {
        &self.rank().layout.description
    }

    fn synchronize(&self) -> Result<()> {
        self.reported(self.inner.dispatcher.drain())?;
        // The list is cloned because the watchdog needs its lock during these waits.
        let error_sources = lock(&self.rank().error_sources).clone();
        for source in error_sources {
            // After a failure, the stream may be held until this thread has returned the error.
            wait_until(|| self.check().and_then(|()| source.is_complete()))?;
        }
        self.status()
    }

    fn is_idle(&self) -> bool {
        !self.rank().service().is_forked_child() && self.inner.dispatcher.is_idle().unwrap_or(false)
    }

    fn library_carries(&self, message: &Op) -> bool {
        matches!(library_position(message, slice::from_ref(message), self.rank()), Ok(Some(_)))
    }

    fn supports_graph_replay(&self) -> bool {
        self.rank().layout.is_single_island()
    }

    unsafe fn poison_on_failure(
        &self,
        outputs: &[DeviceOutput],
        error: *const u64,
        stream: Stream,
    ) -> Result<()> {
        let Some(device_state) =
            self.rank().device_state.as_ref().filter(|_| !self.rank().service().is_forked_child())
        else {
            return Ok(());
        };
        let current = &device_state.device.enter()?;
        let context =
            StreamContext { current, stream, is_captured: current.capture(stream)?.is_some() };
        // SAFETY: the caller keeps the outputs and the word valid, and there are no tokens.
        unsafe { device_state.checker.check(Check { error, ..Check::of(outputs, 0) }, context) }
    }

    fn add_error_source(&self, source: Arc<dyn AsyncErrorSource>) {
        lock(&self.rank().error_sources).push(source);
    }

    fn remove_error_source(&self, source: &dyn AsyncErrorSource) {
        lock(&self.rank().error_sources).retain(|it| !std::ptr::addr_eq(Arc::as_ptr(it), source));
    }
}

impl Health for HeteroBackend {
    fn completed(&self) -> u64 {
        if self.rank().service().is_forked_child() {
            return 0;
        }
        let Inner { dispatcher, requests, .. } = &*self.inner;
        lock(requests).by_request_id.values().for_each(|work| dispatcher.count_on_host(work));
        lock(&dispatcher.detached).iter().for_each(|(work, _)| dispatcher.count_on_host(work));
        dispatcher.count_on_device();
        dispatcher.completed()
    }

    fn check(&self) -> Result<()> {
        self.reported(self.rank().check())
    }

    fn fail(&self, error: Error) -> Error {
        let failure = self.rank().fail(error);
        if !self.rank().service().is_forked_child() {
            // A language binding that sets this hook holds streams on poisoned integers, and decides by
            // itself when the program has seen the error.
            if self.rank().settings.device.on_unreported_error.is_none() {
                self.rank().flags.report();
            }
            self.inner.watchdog.wake();
        }
        failure
    }

    fn set_timeout(&self, timeout: Duration) {
        self.rank().service().set_timeout(timeout);
    }

    fn abort(&self) {
        self.fail(ErrorDetail::Aborted { rank: self.rank().number() }.into());
        if !self.rank().service().is_forked_child() {
            self.rank().flags.report();
        }
    }

    fn status(&self) -> Result<()> {
        self.reported(self.rank().status())
    }
}

impl Drop for HeteroBackend {
    fn drop(&mut self) {
        if self.rank().service().is_forked_child() {
            return;
        }
        // SAFETY: `self.inner` is not used again.
        let Inner { dispatcher, watchdog, .. } = unsafe { ManuallyDrop::take(&mut self.inner) };
        dispatcher.rank.service().report_panic();
        dispatcher.rank.flags.report();
        let drained = dispatcher.drain().and_then(|()| dispatcher.finish_announcements());
        if let Err(error) = drained.and_then(|()| dispatcher.unordered.settle(&dispatcher.rank)) {
            dispatcher.rank.fail(error);
        }
        // The watchdog must outlive the proxies, which may be waiting for a stream.
        dispatcher.collectives.wait(dispatcher.collectives.latest());
        dispatcher.messages.wait(dispatcher.messages.latest());
        dispatcher.unordered.stop();
        conflicts::remove_communicator(&dispatcher);
        drop(watchdog);
        let Some(Dispatcher { rank, detached, .. }) = Arc::into_inner(dispatcher) else { return };
        let Some(Rank { device_state, host, shared_slots, .. }) = Arc::into_inner(rank) else {
            return mem::forget(detached);
        };
        // Disconnect from the peers first, since freeing the rest waits for the program's own
        // streams.
        drop((host, detached, shared_slots));
        let Some(device_state) = device_state else { return };
        let comms = device_state.library.as_ref().map(|library| library.comms.clone());
        let device = device_state.device;
        // `close` needs the last references to the communicators.
        drop(device_state);
        if let Some(comms) = comms {
            comms.close(device);
        }
    }
}
