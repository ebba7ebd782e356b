//! A transport on reliable datagram endpoints (`FI_EP_RDM`), one for each of a rank's adapters.
//!
//! A small message is copied into packets, which arrive in a few pre-posted receives that accept any
//! source. Credits bound what a receiver has to buffer. A large payload is *detached*: its packet
//! only says where it lies, and the receiver fetches it with RDMA reads, striped over its adapters.
//!
//! Both ends use the caller's memory where they can, or else a bounce buffer. If that cannot be
//! registered either, the payload travels in packets after all.

mod close;
mod counters;
mod detached_recv;
mod detached_send;
mod endpoint;
mod inbox;
mod locked_memory;
mod packet;
mod peer_state;
mod progress_thread;
mod reassembly;
mod regions;
mod routes;

use std::mem;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use iccl_core::transport::{
    Credits, EndpointAddress, FindAllocation, Header, LANES, Lane, Limits, LocalInfo,
    RdmaTransport, Transport, TransportEndpoint, ZcopyTransport,
};
use iccl_core::{ErrorDetail, Result};
use iccl_os::{Backoff, random};
use iccl_reduce::copy_slice;

use self::endpoint::Endpoint;
use self::packet::{FRAGMENT_BYTES, LARGE_BYTES, MAX_ADAPTERS, MAX_PACKET_BYTES, PAYLOAD_OFFSET};
use self::peer_state::{Message, OpContext};
use self::progress_thread::ProgressThread;
use self::regions::Memory;
use crate::raw::{Domain, Name, Provider, Queue, Role};

const EAGER_BYTES: usize = 256 << 10;

/// A packet of this size holds the list of a rank's adapters.
const MIN_PACKET_BYTES: usize = 1 << 10;

/// The sizes in bytes at which the transport changes how it treats a message.
pub const THRESHOLDS: &[usize] = &[MAX_PACKET_BYTES - PAYLOAD_OFFSET, LARGE_BYTES, EAGER_BYTES];

/// What an [`EndpointAddress`] holds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EndpointAddr {
    /// The name of the endpoint on the rank's first adapter.
    name: Name,
    password: u64,
    /// How many adapters it has.
    adapters: u32,
    /// The provider's largest packet.
    packet: u32,
}

pub(crate) struct OfiEndpoint {
    queues: Vec<Queue<OpContext>>,
    address: EndpointAddr,
    rank: usize,
}

impl OfiEndpoint {
    /// `adapters` has one provider on each, and is not empty. Only the first must reach every rank.
    pub(crate) fn open(adapters: Vec<Provider>, local_info: &LocalInfo) -> Result<Self> {
        let Provider { ref name, max_unexpected_bytes: packet, .. } = adapters[0];
        if packet < MIN_PACKET_BYTES {
            let problem = format!("libfabric's provider {name} sends only {packet} bytes at once");
            return Err(ErrorDetail::Unsupported(problem).into());
        }
        let packet = packet.min(MAX_PACKET_BYTES) as u32;
        let password = u64::from_ne_bytes(random()?);
        let mut queues = Vec::new();
        for provider in adapters.into_iter().take(MAX_ADAPTERS) {
            let device = provider.device.clone();
            let domain = Domain::open(provider, local_info.size, 0);
            match domain.and_then(|domain| Queue::open(&domain, Role::Messages)) {
                Ok(queue) => queues.push(queue),
                Err(error) if queues.is_empty() => return Err(error),
                Err(error) => tracing::warn!("the adapter {device} is not used, since {error}"),
            }
        }
        let (name, adapters) = (queues[0].name()?, queues.len() as u32);
        let address = EndpointAddr { name, password, adapters, packet };
        Ok(Self { address, queues, rank: local_info.rank })
    }
}

impl TransportEndpoint for OfiEndpoint {
    fn address(&self) -> EndpointAddress {
        bytemuck::cast(self.address)
    }

    fn provider_name(&self) -> String {
        self.queues[0].domain.provider.provider_name()
    }

    fn connect(self: Box<Self>, addresses: &[EndpointAddress]) -> Result<Box<dyn ZcopyTransport>> {
        let addresses: Vec<EndpointAddr> = addresses.iter().copied().map(bytemuck::cast).collect();
        let packet = addresses.iter().map(|it| it.packet).fold(self.address.packet, u32::min);
        let endpoint = Endpoint::new(self.queues, &addresses, self.rank, packet as usize)?;
        Ok(Box::new(OfiTransport {
            heads: addresses.iter().map(|_| Default::default()).collect(),
            progress_thread: ProgressThread::start(endpoint)?,
            copied: 0,
            is_polled: false,
            backoff: Backoff::default(),
        }))
    }
}

/// The message that has been peeked.
struct Head {
    message: Message,
    /// A detached payload, once it has been read.
    fetched: Option<Memory>,
}

struct OfiTransport {
    /// By rank and lane.
    heads: Vec<[Option<Head>; LANES]>,
    progress_thread: ProgressThread,
    /// The bytes that have been copied outside the endpoint, whose counters are behind a lock.
    copied: u64,
    /// Whether the provider has been polled in the engine's current poll, and given no work since.
    is_polled: bool,
    backoff: Backoff,
}

impl OfiTransport {
    #[inline]
    fn with_endpoint<T>(
        progress_thread: &ProgressThread,
        work: impl FnOnce(&mut Endpoint) -> T,
    ) -> Result<T> {
        let closed =
            || ErrorDetail::Internal("a transport was used after its failure".into()).into();
        progress_thread.endpoint().as_mut().map(work).ok_or_else(closed)
    }

    #[inline]
    fn head(&self, lane: Lane, peer: usize) -> Option<&Head> {
        self.heads[peer][lane as usize].as_ref()
    }

    /// # Safety
    ///
    /// If it `may_stay` where it is, `payload` meets the requirements of
    /// [`ZcopyTransport::send_zcopy`].
    #[inline]
    unsafe fn send_message(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        may_stay: bool,
    ) -> Result<bool> {
        // SAFETY: a payload that may stay is unchanged while the send is pending or until `cancel`,
        // which drops the endpoint.
        let is_sent = Self::with_endpoint(&self.progress_thread, |endpoint| unsafe {
            endpoint.send(lane, to, header, payload, may_stay)
        })?;
        self.is_polled &= !is_sent;
        Ok(is_sent)
    }

    /// Returns whether the peeked message's payload is here. A detached one may be read `into` that.
    ///
    /// # Safety
    ///
    /// `into` is left alone until this has returned `true`, or until `cancel`.
    #[inline]
    unsafe fn read(&mut self, lane: Lane, peer: usize, into: Option<Memory>) -> Result<bool> {
        let Some(head) = &mut self.heads[peer][lane as usize] else { return Ok(false) };
        if head.message.inline.is_none() && head.fetched.is_none() {
            // SAFETY: `into` is left alone until there is a payload, or `cancel` drops the endpoint.
            head.fetched = Self::with_endpoint(&self.progress_thread, |endpoint| unsafe {
                endpoint.read_first(lane, peer, into)
            })?;
        }
        Ok(head.message.inline.is_some() || head.fetched.is_some())
    }

    /// Consumes the fetched message, and copies its payload unless that has been read `into` place.
    #[inline]
    fn deliver(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        let fetched = self.head(lane, peer).and_then(|head| head.fetched);
        if fetched.is_none_or(|fetched| fetched.0.addr() != into.as_ptr().addr()) {
            copy_slice(self.payload(lane, peer), into);
            self.copied += into.len() as u64;
        }
        self.release(lane, peer).map(|()| true)
    }
}

impl Transport for OfiTransport {
    fn limits(&self, _: usize) -> Limits {
        Limits { fragment: FRAGMENT_BYTES, eager: EAGER_BYTES }
    }

    fn raise_credits(&mut self, wanted: Credits) -> Credits {
        _ = Self::with_endpoint(&self.progress_thread, |endpoint| endpoint.set_credits(wanted));
        wanted
    }

    fn send(&mut self, lane: Lane, to: &[usize], header: &Header, payload: &[u8]) -> Result<bool> {
        // SAFETY: the payload is copied.
        unsafe { self.send_message(lane, to, header, payload, false) }
    }

    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        if self.head(lane, peer).is_none() {
            let message = Self::with_endpoint(&self.progress_thread, |endpoint| {
                if let Some(message) = endpoint.take(lane, peer) {
                    return Some(message);
                }
                if self.is_polled {
                    return None;
                }
                self.is_polled = true;
                endpoint.poll();
                endpoint.take(lane, peer)
            })?;
            self.heads[peer][lane as usize] =
                message.map(|message| Head { message, fetched: None });
        }
        Ok(self.head(lane, peer).map(|head| head.message.header))
    }

    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        // SAFETY: no memory of the caller's is given.
        unsafe { self.read(lane, peer, None) }
    }

    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        match self.head(lane, peer) {
            Some(Head { message: Message { inline: Some(message), .. }, .. }) => message.payload(),
            // SAFETY: all reads into this memory have completed, and the endpoint keeps it until
            // `release` or `cancel`, which both borrow `self` mutably and remove the head.
            Some(Head { fetched: Some(fetched), .. }) => unsafe { &*fetched.0 },
            _ => &[],
        }
    }

    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        let Some(head) = self.heads[peer][lane as usize].take() else { return Ok(()) };
        self.backoff.reset();
        let release = |endpoint: &mut Endpoint| endpoint.release(lane, peer, head.message);
        Self::with_endpoint(&self.progress_thread, release)?
    }

    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        Ok(self.fetch(lane, peer)? && self.deliver(lane, peer, into)?)
    }

    fn flush(&mut self) -> Result<bool> {
        self.progress_thread.record_poll();
        let has_progressed = Self::with_endpoint(&self.progress_thread, |endpoint| {
            if !mem::take(&mut self.is_polled) {
                endpoint.poll();
            }
            endpoint.check().map(|()| mem::take(&mut endpoint.has_progressed))
        })??;
        if has_progressed {
            self.backoff.reset();
        }
        Ok(has_progressed)
    }

    fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        self.progress_thread.endpoint().as_ref()?.pending_peer(lane, peer)
    }

    fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        self.progress_thread.endpoint().as_ref()?.pending_peer_up_to(seq)
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        Some(self.backoff.next())
    }
}

impl ZcopyTransport for OfiTransport {
    unsafe fn send_zcopy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        // SAFETY: the requirements are the same.
        unsafe { self.send_message(lane, to, header, payload, true) }
    }

    unsafe fn receive_zcopy(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        // A collective names its memory when it posts the receive.
        let sink = (lane == Lane::PointToPoint).then_some(Memory(into));
        // SAFETY: on that lane, `ZcopyTransport::receive_zcopy` requires `into` to be left alone
        // until this returns `true` or until `cancel`.
        Ok(unsafe { self.read(lane, peer, sink) }? && self.deliver(lane, peer, into)?)
    }

    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        Some(self)
    }

    fn cancel(&mut self) {
        self.heads.fill_with(Default::default);
        let mut endpoint = self.progress_thread.endpoint();
        if let Some(endpoint) = &mut *endpoint {
            endpoint.counters.copied += self.copied;
        }
        *endpoint = None;
    }
}

// After a failure there is no endpoint, and nothing to tell it.
impl RdmaTransport for OfiTransport {
    fn keep_registered(&mut self, find: FindAllocation) {
        _ = Self::with_endpoint(&self.progress_thread, |it| it.regions.find_allocation = find);
    }

    fn begin_collective(&mut self, seq: u64, input: *const [u8], output: *mut [u8]) {
        let (input, output) = (Memory(input.cast_mut()), Memory(output));
        _ = Self::with_endpoint(&self.progress_thread, |endpoint| {
            endpoint.has_collectives = true;
            endpoint.regions.begin_call(seq, input, output);
        });
    }

    unsafe fn post_recv(&mut self, peer: usize, header: &Header, into: Option<*mut [u8]>) {
        if header.len as usize >= LARGE_BYTES {
            // SAFETY: `RdmaTransport::post_recv` requires `into` to be left alone until the message
            // has been received or until `cancel`, which drops the endpoint.
            _ = Self::with_endpoint(&self.progress_thread, |endpoint| unsafe {
                endpoint.post_recv(peer, *header, into.map(Memory));
            });
        }
    }

    fn end_collective(&mut self, seq: u64) {
        _ = Self::with_endpoint(&self.progress_thread, |it| it.regions.end_call(seq));
    }

    fn count_copy(&mut self, bytes: usize) {
        self.copied += bytes as u64;
    }
}

impl Drop for OfiTransport {
    fn drop(&mut self) {
        self.progress_thread.drain();
        self.cancel();
    }
}
