//! One-sided operations as libfabric's RMA and atomics.
//!
//! A rank has one endpoint as the target of its peers' operations, and each transmit context has
//! its own endpoints as initiators. Every operation completes only when it has taken effect, so no
//! endpoint needs to keep any order.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use iccl_core::rma::{RemoteAddr, RmaEndpoint, RmaRequest, RmaTransport, TxContext};
use iccl_core::settings::OfiSettings;
use iccl_core::transport::{EndpointAddress, LocalInfo};
use iccl_core::{Context, ErrorDetail, Result, lock};
use iccl_os::{Waker, poll_until};
use iccl_reduce::copy_slice;
use rustix::event::{PollFd, PollFlags};

use crate::deferred_error::DeferredError;
use crate::raw::{
    Completion, Domain, Name, Peer, Provider, Queue, Registration, Remote, Role, WorkRequest,
};

/// A larger put or get is striped over the endpoints in fragments of this size.
const FRAGMENT_BYTES: usize = 256 << 10;

/// The most bytes that one transmit context may have in flight.
const MAX_BYTES_IN_FLIGHT: usize = 4 << 20;

/// How often a target polls if its provider cannot wake it.
const POLL_INTERVAL: Duration = Duration::from_micros(250);

const ADVICE: &str = "check that it has not released the window, and then the fabric";

pub(crate) struct OfiRmaEndpoint {
    target: Queue<()>,
    name: Name,
    endpoints: usize,
}

impl OfiRmaEndpoint {
    /// Returns `None` if the provider lacks an atomic operation that we need.
    pub(crate) fn open(
        provider: Provider,
        local_info: &LocalInfo,
        settings: OfiSettings,
    ) -> Result<Option<Self>> {
        let (Provider { name, max_endpoints, .. }, endpoints) = (&provider, settings.endpoints);
        // The target takes one endpoint too.
        if endpoints >= *max_endpoints {
            return Err(ErrorDetail::Setting {
                name: "INFINICCL_OFI_TX_MUX_ENDPOINTS".into(),
                value: endpoints.to_string(),
                accepts: format!("1 to {} with the provider {name}", max_endpoints - 1),
            }
            .into());
        }
        let domain = Domain::open(provider, local_info.size, settings.shared_contexts)?;
        let target = Queue::open(&domain, Role::Target)?;
        let name = target.name()?;
        Ok(target.has_all_atomics().then_some(Self { target, name, endpoints }))
    }
}

impl RmaEndpoint for OfiRmaEndpoint {
    fn address(&self) -> EndpointAddress {
        let mut address = EndpointAddress::zeroed();
        address[..size_of::<Name>()].copy_from_slice(&self.name);
        address
    }

    fn connect(self: Box<Self>, addresses: &[EndpointAddress]) -> Result<Box<dyn RmaTransport>> {
        let domain = Arc::clone(&self.target.domain);
        let insert_address = |it: &EndpointAddress| {
            domain.insert_address(&bytemuck::pod_read_unaligned(&it[..size_of::<Name>()]))
        };
        let descriptor = self.target.descriptor().map(|it| it.try_clone_to_owned());
        Ok(Box::new(OfiRmaTransport {
            peers: addresses.iter().map(insert_address).collect::<Result<_>>()?,
            cq_fd: descriptor.transpose().context("copy a descriptor")?,
            waker: Waker::new().context("create an event")?,
            registrations: Mutex::default(),
            target: self.target.into(),
            endpoints: self.endpoints,
            domain,
        }))
    }
}

// Registrations are dropped before the target.
struct OfiRmaTransport {
    peers: Arc<[Peer]>,
    /// Becomes readable when the target has to be polled.
    cq_fd: Option<OwnedFd>,
    /// Ends `sleep`.
    waker: Waker,
    registrations: Mutex<HashMap<u64, Registration>>,
    target: Mutex<Queue<()>>,
    endpoints: usize,
    domain: Arc<Domain>,
}

impl RmaTransport for OfiRmaTransport {
    fn requires_nic_atomics(&self) -> bool {
        true
    }

    unsafe fn register(&self, window: u64, memory: *mut [u8]) -> Result<RemoteAddr> {
        if memory.is_empty() {
            return Ok(RemoteAddr::zeroed());
        }
        // SAFETY: `RmaTransport::register` requires the memory to stay valid until `deregister`
        // reports it free or the transport is dropped. `deregister` never does for registered
        // memory, and dropping the transport drops the queue.
        let registration = unsafe { lock(&self.target).register_remote(memory) }?;
        let remote_addr = registration.remote_addr();
        lock(&self.registrations).insert(window, registration);
        Ok(remote_addr)
    }

    fn deregister(&self, window: u64) -> bool {
        lock(&self.registrations).remove(&window).is_none()
    }

    fn create_context(&self) -> Result<Box<dyn TxContext>> {
        let mut queue = Queue::open(&self.domain, Role::Initiator(self.endpoints))?;
        queue.reserve(FRAGMENT_BYTES)?;
        Ok(Box::new(OfiTxContext {
            completed: Vec::new(),
            queue,
            peers: Arc::clone(&self.peers),
            loads: vec![0; self.endpoints],
            next_endpoint: 0,
            bytes: 0,
            deferred_error: DeferredError::default(),
        }))
    }

    fn progress(&self) -> Result<bool> {
        // A target posts nothing, so its errors are only about initiators that have gone.
        if let Ok(Err(error)) = self.target.try_lock().map(|mut it| it.poll(&mut Vec::new())) {
            tracing::debug!("{error}");
        }
        Ok(false)
    }

    fn sleep(&self, timeout: Duration) -> bool {
        if !lock(&self.target).may_sleep() {
            return true;
        }
        let timeout = if self.cq_fd.is_some() { timeout } else { timeout.min(POLL_INTERVAL) };
        let mut poll_fds = vec![self.waker.poll_fd()];
        poll_fds.extend(self.cq_fd.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        let is_woken = poll_until(&mut poll_fds, Some(Instant::now() + timeout)).unwrap_or(false);
        if !poll_fds[0].revents().is_empty() {
            self.waker.reset();
        }
        is_woken
    }

    fn wake(&self) {
        self.waker.wake();
    }
}

/// What a completion needs to know about its operation.
struct OpContext {
    token: usize,
    rank: usize,
    endpoint: usize,
    /// How many bytes at the start of the buffer are the result.
    fetched: usize,
}

struct OfiTxContext {
    completed: Vec<Completion<OpContext>>,
    queue: Queue<OpContext>,
    peers: Arc<[Peer]>,
    /// The number of operations in flight on each endpoint.
    loads: Vec<usize>,
    /// The endpoint of the next operation.
    next_endpoint: usize,
    bytes: usize,
    deferred_error: DeferredError,
}

impl TxContext for OfiTxContext {
    fn fragment(&self, _: usize) -> usize {
        FRAGMENT_BYTES.min(self.queue.domain.provider.max_message_bytes)
    }

    fn is_ordered(&self) -> bool {
        false
    }

    fn post(
        &mut self,
        token: usize,
        rank: usize,
        address: RemoteAddr,
        request: RmaRequest<'_>,
    ) -> Result<bool> {
        let (at, endpoint) = (Remote { peer: self.peers[rank], address }, self.next_endpoint);
        let is_full = self.bytes >= MAX_BYTES_IN_FLIGHT
            || self.loads[endpoint] >= self.queue.domain.provider.depth;
        if is_full || self.deferred_error.concerns(rank) {
            return Ok(false);
        }
        let (work, len, fetched) = match request {
            RmaRequest::Put(bytes) => (WorkRequest::Write(at), bytes.len(), 0),
            RmaRequest::Get(len) => (WorkRequest::Read(at), len, len),
            RmaRequest::Atomic { atomic, fetches } => {
                let fetched = if fetches { atomic.bytes } else { 0 };
                (WorkRequest::Atomic { at, atomic, fetches }, WorkRequest::ATOMIC_BYTES, fetched)
            }
        };
        let mut buffer = self.queue.buffer(len);
        if let RmaRequest::Put(bytes) = request {
            copy_slice(bytes, buffer.bytes_mut());
        }
        match self.queue.post(endpoint, work, buffer, OpContext { token, rank, endpoint, fetched })
        {
            Ok(None) => {
                self.loads[endpoint] += 1;
                self.bytes += len;
                self.next_endpoint = (endpoint + 1) % self.loads.len();
                return Ok(true);
            }
            Ok(Some(buffer)) => self.queue.recycle(buffer),
            Err(error) => self.deferred_error.record(rank, &error, ADVICE),
        }
        Ok(false)
    }

    fn poll(&mut self, complete: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        if let Err(error) = self.queue.poll(&mut self.completed) {
            tracing::debug!("{error}");
        }
        for Completion { buffer, op_context, outcome } in self.completed.drain(..) {
            self.loads[op_context.endpoint] -= 1;
            self.bytes -= buffer.bytes().len();
            match outcome {
                Ok(_) => complete(op_context.token, &buffer.bytes()[..op_context.fetched]),
                Err(error) => self.deferred_error.record(op_context.rank, &error, ADVICE),
            }
            self.queue.recycle(buffer);
        }
        self.deferred_error.check()
    }
}
