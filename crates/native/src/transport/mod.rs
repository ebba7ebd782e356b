//! The transports, and the routing of each peer to one of them.
//!
//! Local peers are reached through shared memory (`shm`). All others are reached through one
//! inter-node transport: `tcp`, or a provider's, such as MPI or libfabric.

mod engine_transport;
mod inter_node;
pub(crate) mod shm;
pub(crate) mod tcp;

use std::sync::Arc;
use std::time::Duration;

use iccl_core::Result;
use iccl_core::transport::{
    Credits, Header, Lane, Limits, RdmaTransport, Transport, ZcopyTransport,
};

pub(crate) use self::engine_transport::EngineTransport;
pub(crate) use self::inter_node::InterNode;
use self::shm::{Account, ShmTransport};
use self::tcp::TcpTransport;
use crate::memory::heap;
use crate::memory::racy::Racy;
use crate::peers::Peers;
use crate::workers::Workers;

/// All of a rank's transports, behind one [`Transport`]. Calls to shared memory are not dispatched
/// dynamically, so that they inline.
///
/// What only shared memory or only TCP can do is a method of this type, so that the traits which
/// providers implement stay small.
pub(crate) struct Transports {
    /// Dropped first, because dropping TCP marks the rank as having left.
    shm: ShmTransport,
    net_transport: Option<InterNode>,
    /// Those of `net_transport`.
    credits: Credits,
    /// By rank, whether it is reached through `net_transport`.
    is_remote: Vec<bool>,
    /// Whether the ranks of this node run at the same time, so that their copies can overlap.
    overlaps: bool,
}

/// Calls a method of the transport for `$peer`. The tokens in brackets say how to borrow it.
macro_rules! route {
    ([$($borrow:tt)*] $transports:ident, $peer:expr, $($call:tt)*) => {
        match $($borrow)* $transports.net_transport {
            Some(net_transport) if $transports.is_remote[$peer] => net_transport.$($call)*,
            _ => $transports.shm.$($call)*,
        }
    };
}

impl Transports {
    /// `net_transport` is used for other nodes, and if it `is_forced` for every rank but this one.
    pub(crate) fn new(
        shm: ShmTransport,
        mut net_transport: Option<InterNode>,
        is_forced: bool,
        overlaps: bool,
        peers: &Peers,
    ) -> Self {
        if let Some(rdma) = net_transport.as_mut().and_then(|transport| transport.rdma()) {
            rdma.keep_registered(heap::allocation_of);
        }
        let is_remote = |rank| {
            if net_transport.is_some() && is_forced {
                rank != peers.rank
            } else {
                peers.status(rank).is_none()
            }
        };
        let is_remote = (0..peers.size()).map(is_remote).collect();
        Self { is_remote, shm, net_transport, credits: Credits::MIN, overlaps }
    }

    /// Whether `peer` is reached through the inter-node transport, where a message takes time to
    /// arrive.
    pub(crate) fn is_remote(&self, peer: usize) -> bool {
        self.is_remote[peer]
    }

    /// Whether the inter-node transport is a provider's.
    pub(crate) fn has_provider(&self) -> bool {
        matches!(self.net_transport, Some(InterNode::Provider(_)))
    }

    /// See [`ShmTransport::begin_collective`].
    #[inline]
    pub(crate) fn begin_collective(&mut self) {
        self.shm.begin_collective();
    }

    /// The payload bytes and the messages to each peer that the inter-node transport, if there is
    /// one, accepts on [`Lane::Collective`] before any has been received.
    pub(crate) fn network_credits(&self) -> Option<(usize, usize)> {
        Some(match self.net_transport.as_ref()? {
            // A stream of bytes does not count messages.
            InterNode::Tcp(_) => (self.credits.bytes(), usize::MAX),
            InterNode::Provider(_) => (self.credits.bytes(), self.credits.messages()),
        })
    }

    /// Sends a collective's message while an earlier collective has yet to send. See
    /// [`ShmTransport::send_overtaking`].
    pub(crate) fn send_overtaking(
        &mut self,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        workers: &Workers,
    ) -> Result<bool> {
        match self.net_transport.as_mut().filter(|_| self.is_remote[to[0]]) {
            Some(transport) => transport.send(Lane::Collective, to, header, payload),
            None => Ok(self.shm.send_overtaking(to, header, payload, workers)),
        }
    }

    /// Announces that more small messages are about to follow, so that they may be coalesced.
    #[inline]
    pub(crate) fn cork(&mut self) {
        self.shm.cork();
        if let Some(InterNode::Tcp(tcp)) = &mut self.net_transport {
            tcp.cork();
        }
    }

    /// Whether more data from `peer` is known to be in flight on `lane`, even though `peer` has
    /// exited. Only TCP can tell.
    pub(crate) fn has_incoming(&self, lane: Lane, peer: usize) -> bool {
        self.tcp_to(peer).is_some_and(|tcp| tcp.has_incoming(lane, peer))
    }

    /// A count that grows while a message from `peer` arrives in parts. Only TCP can tell.
    pub(crate) fn bytes_received(&self, lane: Lane, peer: usize) -> u64 {
        self.tcp_to(peer).map_or(0, |tcp| tcp.bytes_received(lane, peer))
    }

    fn tcp_to(&self, peer: usize) -> Option<&TcpTransport> {
        match &self.net_transport {
            Some(InterNode::Tcp(tcp)) if self.is_remote[peer] => Some(tcp),
            _ => None,
        }
    }

    /// See [`ShmTransport::publish_match`].
    #[inline]
    pub(crate) fn publish_match(&mut self, peer: usize, seq: u64) {
        if !self.is_remote[peer] {
            self.shm.publish_match(peer, seq);
        }
    }

    /// See [`ShmTransport::may_send_zcopy`].
    #[inline]
    pub(crate) fn may_send_zcopy(&mut self, peer: usize, seq: u64, payload: &[u8]) -> bool {
        !self.is_remote[peer] && self.shm.may_send_zcopy(peer, seq, payload)
    }

    /// The largest fragment of a message with `len` bytes, to or from `peer`.
    #[inline(always)]
    pub(crate) fn fragment(&self, peer: usize, len: usize) -> usize {
        let max_len = self.limits(peer).fragment;
        if self.is_remote[peer] || !self.overlaps {
            max_len
        } else {
            max_len.min(iccl_algo::one_way_chunk_bytes(len))
        }
    }

    /// The shared memory that these transports keep for payloads. Their owner joins it to the
    /// process's budget, with a way to call [`Self::trim`].
    pub(crate) fn account(&self) -> Arc<Account> {
        self.shm.account()
    }

    /// See [`ShmTransport::trim`].
    pub(crate) fn trim(&mut self) {
        self.shm.trim();
    }

    /// The shared-memory transport, if there is no other.
    #[inline]
    pub(crate) fn only_shm(&mut self) -> Option<&mut ShmTransport> {
        self.net_transport.is_none().then_some(&mut self.shm)
    }
}

// Only shared memory has a say in any of this.
impl EngineTransport for Transports {
    #[inline(always)]
    unsafe fn send_with(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        is_zcopy: bool,
        workers: &Workers,
    ) -> Result<bool> {
        // SAFETY: the caller keeps a zero-copy payload valid and unchanged until the send is no
        // longer pending or is cancelled, and those calls are routed to the same transport.
        unsafe {
            match self.net_transport.as_mut().filter(|_| self.is_remote[to[0]]) {
                Some(transport) if is_zcopy => transport.send_zcopy(lane, to, header, payload),
                Some(transport) => transport.send(lane, to, header, payload),
                None => self.shm.send_with(lane, to, header, payload, is_zcopy, workers),
            }
        }
    }

    #[inline(always)]
    unsafe fn receive_with(
        &mut self,
        lane: Lane,
        peer: usize,
        into: &mut [u8],
        workers: &Workers,
    ) -> Result<bool> {
        // SAFETY: the caller keeps `into` valid until the receive completes or is cancelled, and
        // those calls are routed to the same transport.
        unsafe {
            match self.net_transport.as_mut().filter(|_| self.is_remote[peer]) {
                Some(transport) => transport.receive_zcopy(lane, peer, into),
                None => self.shm.receive_with(lane, peer, into, workers),
            }
        }
    }

    #[inline]
    fn is_remote(&self, peer: usize) -> bool {
        self.is_remote[peer]
    }

    fn blocking_peer(&self, peer: usize) -> usize {
        if self.is_remote[peer] { peer } else { self.shm.blocking_peer(peer) }
    }

    #[inline]
    fn prefers_zcopy_of_fresh_data(&mut self, peer: usize, len: usize) -> bool {
        self.is_remote[peer] || self.shm.prefers_zcopy_of_fresh_data(peer, len)
    }

    #[inline]
    fn is_in_memory(&mut self, lane: Lane, peer: usize) -> bool {
        !self.is_remote[peer] && self.shm.is_in_memory(lane, peer)
    }

    #[inline(always)]
    fn zcopy_payload(&self, lane: Lane, peer: usize) -> Option<Racy<'_>> {
        if self.is_remote[peer] { None } else { self.shm.zcopy_payload(lane, peer) }
    }
}

impl Transport for Transports {
    #[inline]
    fn limits(&self, peer: usize) -> Limits {
        route!([&] self, peer, limits(peer))
    }

    fn raise_credits(&mut self, wanted: Credits) -> Credits {
        let net_transport = self.net_transport.as_mut();
        self.credits = net_transport.map_or(Credits::MIN, |net| net.raise_credits(wanted));
        self.credits
    }

    #[inline(always)]
    fn send(&mut self, lane: Lane, to: &[usize], header: &Header, payload: &[u8]) -> Result<bool> {
        route!([&mut] self, to[0], send(lane, to, header, payload))
    }

    #[inline(always)]
    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        route!([&mut] self, peer, peek(lane, peer))
    }

    #[inline(always)]
    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        route!([&mut] self, peer, fetch(lane, peer))
    }

    #[inline(always)]
    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        route!([&] self, peer, payload(lane, peer))
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        route!([&mut] self, peer, release(lane, peer))
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        route!([&mut] self, peer, receive(lane, peer, into))
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        Ok(self.shm.flush()?
            | self.net_transport.as_mut().map_or(Ok(false), |transport| transport.flush())?)
    }

    #[inline]
    fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        self.shm
            .pending_peer(lane, peer)
            .or_else(|| self.net_transport.as_ref()?.pending_peer(lane, peer))
    }

    #[inline]
    fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        self.shm
            .pending_peer_up_to(seq)
            .or_else(|| self.net_transport.as_ref()?.pending_peer_up_to(seq))
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        self.net_transport.as_mut()?.before_sleep()
    }
}

impl ZcopyTransport for Transports {
    #[inline]
    unsafe fn send_zcopy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        // SAFETY: the requirements are the same.
        unsafe { self.send_with(lane, to, header, payload, true, Workers::NONE) }
    }

    #[inline(always)]
    unsafe fn receive_zcopy(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        // SAFETY: the requirements are the same.
        unsafe { self.receive_with(lane, peer, into, Workers::NONE) }
    }

    #[inline(always)]
    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        match &mut self.net_transport {
            Some(InterNode::Provider(transport)) => transport.rdma(),
            _ => None,
        }
    }

    fn cancel(&mut self) {
        self.shm.cancel();
        if let Some(transport) = &mut self.net_transport {
            transport.cancel();
        }
    }
}
