//! The TCP transport.
//!
//! Two ranks have a connection for each lane that they use. The control plane makes it when one of
//! them first sends. A message goes straight from the caller's buffer to the kernel. It is copied
//! only if the kernel has no space for it and it is not a zero-copy send.
//!
//! A rank that sends large messages to another node asks for extra connections, and then divides
//! each such message into `stripes`, as its `scheduler` decides.

mod incoming;
mod outgoing;
mod padding;
mod pending_send;
mod recv_state;
mod scheduler;
mod send_queue;
mod stripes;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use iccl_core::Result;
use iccl_core::transport::{Credits, Header, LANES, Lane, Limits, Transport, ZcopyTransport};
use iccl_os::process;
use rustix::event::epoll::EventFlags;

use self::incoming::Incoming;
use self::outgoing::{Message, Outgoing};
use self::pending_send::PendingSend;
use self::recv_state::READ_AHEAD;
use self::stripes::MIN_PIECE_BYTES;
use crate::control::{ControlPlane, DataSocket, NewConnection, Role, Wanted};
use crate::memory::pool::Pool;

/// Up to this length, joining the header and the payload is quicker than a vectored write.
const JOINED_BYTES: usize = 2 << 10;

const FRAGMENT_BYTES: usize = 256 << 10;

pub(crate) const THRESHOLDS: &[usize] =
    &[JOINED_BYTES, READ_AHEAD - size_of::<Header>(), FRAGMENT_BYTES];

/// How long to sleep if the kernel will not wake us.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// What may be queued for one peer on [`Lane::PointToPoint`] if it has several connections, so that
/// one that is full leaves the others work.
const STRIPED_QUEUE_BYTES: usize = 8 * FRAGMENT_BYTES;

/// The connections to one peer on one lane.
struct Channel {
    incoming: Incoming,
    outgoing: Outgoing,
}

#[derive(Default)]
enum Route {
    #[default]
    Unused,
    Connecting,
    Open(Box<Channel>),
}

impl Route {
    #[inline]
    fn channel(&self) -> Option<&Channel> {
        if let Self::Open(channel) = self { Some(channel) } else { None }
    }

    #[inline]
    fn channel_mut(&mut self) -> Option<&mut Channel> {
        if let Self::Open(channel) = self { Some(channel) } else { None }
    }
}

pub(crate) struct TcpTransport {
    control_plane: Arc<ControlPlane>,
    routes: Vec<[Route; LANES]>,
    open: Vec<(usize, Lane)>,
    pending: Vec<(usize, Lane)>,
    /// The channels whose stripes may still be on their way.
    watched: Vec<(usize, Lane)>,
    /// The extra connections that have overtaken the first of their channel.
    early: Vec<NewConnection>,
    /// Whether a message has had to wait for something of which the kernel gives no notice.
    must_poll: bool,
    /// The bytes in the send queues of [`Lane::Collective`].
    queued_bytes: usize,
    credits: Credits,
    pool: Pool,
    joined: Vec<u8>,
    /// Whether messages go to the send queues, to be written together.
    is_corked: bool,
}

impl TcpTransport {
    pub(crate) fn new(control_plane: Arc<ControlPlane>, size: usize) -> Self {
        process::drain_at_exit(&control_plane);
        Self {
            control_plane,
            routes: (0..size).map(|_| Default::default()).collect(),
            open: Vec::new(),
            pending: Vec::new(),
            watched: Vec::new(),
            early: Vec::new(),
            must_poll: false,
            queued_bytes: 0,
            credits: Credits::MIN,
            pool: Pool::default(),
            joined: Vec::new(),
            is_corked: false,
        }
    }

    /// Whether the connection to `peer` can take a message. If there is none yet, this requests it.
    /// The peer's control thread accepts it without any call, so waiting for it cannot deadlock.
    #[inline]
    fn has_space(&mut self, lane: Lane, peer: usize) -> bool {
        match &mut self.routes[peer][lane as usize] {
            Route::Open(channel) if channel.outgoing.is_empty() => true,
            Route::Open(channel) if lane == Lane::PointToPoint => {
                channel.outgoing.is_striped()
                    && channel.outgoing.queued_bytes() < STRIPED_QUEUE_BYTES
            }
            Route::Open(_) => self.queued_bytes < 2 * self.credits.bytes(),
            Route::Connecting => false,
            unused @ Route::Unused => {
                *unused = Route::Connecting;
                self.control_plane.request_connection(peer, lane);
                false
            }
        }
    }

    /// Whether a large message is better divided later. An eager send never waits for its receiver,
    /// and a collective only beyond its credits.
    fn should_wait(&mut self, lane: Lane, peer: usize, is_zcopy: bool) -> bool {
        let may_wait = lane == Lane::Collective || is_zcopy;
        self.routes[peer][lane as usize].channel_mut().is_some_and(
            |Channel { outgoing, .. }| {
                outgoing.is_learning()
                    || (may_wait && outgoing.is_far_ahead(2 * self.credits.bytes()))
            },
        )
    }

    /// Implements [`Transport::send`]. `keep` is called if the kernel does not take all of the
    /// message.
    #[inline(always)]
    fn post(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        is_zcopy: bool,
        keep: impl Fn(&mut Pool) -> PendingSend,
    ) -> bool {
        if to.iter().filter(|&&peer| !self.has_space(lane, peer)).count() > 0 {
            return false;
        }
        let is_large = payload.len() >= MIN_PIECE_BYTES;
        if is_large && to.iter().any(|&peer| self.should_wait(lane, peer, is_zcopy)) {
            self.must_poll = true;
            return false;
        }
        let parts = pending_send::parts(header, payload);
        let len = pending_send::len_of(parts);
        self.joined.clear();
        if payload.len() <= JOINED_BYTES {
            parts.iter().for_each(|part| self.joined.extend_from_slice(part));
        }
        let mut pending_send = None;
        for &peer in to {
            let Some(Channel { outgoing, .. }) = self.routes[peer][lane as usize].channel_mut()
            else {
                continue;
            };
            let was_empty = outgoing.is_empty();
            let message =
                Message { header, payload, joined: &self.joined, is_corked: self.is_corked };
            outgoing.post(&message, || {
                Arc::clone(pending_send.get_or_insert_with(|| {
                    self.queued_bytes += if lane == Lane::Collective { len } else { 0 };
                    Arc::new(keep(&mut self.pool))
                }))
            });
            if was_empty && !outgoing.is_empty() {
                self.pending.push((peer, lane));
            }
            if is_large && outgoing.is_striped() && !self.watched.contains(&(peer, lane)) {
                self.watched.push((peer, lane));
            }
            if outgoing.is_request_due() {
                self.request_extras(peer, lane);
            }
        }
        true
    }

    /// How many connections to one peer it takes to keep the credits in flight on one link. Those to
    /// other nodes share the credits, and each further connection has its own slow start.
    fn connections_per_link(&self) -> usize {
        const MAX_CONNECTIONS: usize = 4;
        if self.credits == Credits::MIN {
            return 1;
        }
        let needed = self.credits.bytes() / iccl_os::max_tcp_window().max(1) as usize;
        let other_nodes = self.control_plane.peers.topology.nodes().len() - 1;
        needed.min(MAX_CONNECTIONS) / other_nodes.max(1)
    }

    #[cold]
    fn request_extras(&mut self, peer: usize, lane: Lane) {
        let per_link = self.connections_per_link();
        let Some(channel) = self.routes[peer][lane as usize].channel_mut() else { return };
        for wanted in channel.outgoing.wanted(per_link) {
            if matches!(wanted, Wanted::Links { .. })
                && self.control_plane.has_several_addresses(peer)
            {
                channel.outgoing.start_learning();
            }
            self.control_plane.request_extras(peer, lane, wanted);
        }
    }

    #[cold]
    fn add_connections(&mut self, mut connections: Vec<NewConnection>) {
        connections.append(&mut self.early);
        for connection @ NewConnection { peer, lane, role, .. } in connections {
            let route = &mut self.routes[peer][lane as usize];
            match (role, route.channel_mut()) {
                (Role::First, _) => {
                    let is_on_this_node = self.control_plane.peers.status(peer).is_some();
                    let incoming = Incoming::new(Arc::clone(&connection.data_socket));
                    let outgoing = Outgoing::new(connection.data_socket, is_on_this_node);
                    *route = Route::Open(Box::new(Channel { incoming, outgoing }));
                    self.open.push((peer, lane));
                }
                (Role::Sending(index), Some(it)) => it.outgoing.add(index, connection.data_socket),
                (Role::Receiving(index), Some(it)) => {
                    it.outgoing.add_reverse(Arc::clone(&connection.data_socket));
                    it.incoming.add(index, connection.data_socket);
                }
                (_, None) => self.early.push(connection),
            }
        }
    }

    /// Coalesces small messages until the next flush, like `TCP_CORK`.
    pub(crate) fn cork(&mut self) {
        self.is_corked = true;
    }

    /// Whether a connection to `peer` on `lane` may still deliver data.
    pub(crate) fn has_incoming(&self, lane: Lane, peer: usize) -> bool {
        self.routes[peer][lane as usize]
            .channel()
            .is_some_and(|channel| channel.incoming.sockets().any(|it| !it.has_ended()))
    }

    /// How many bytes have been read from `peer` on `lane`.
    pub(crate) fn bytes_received(&self, lane: Lane, peer: usize) -> u64 {
        self.routes[peer][lane as usize]
            .channel()
            .map_or(0, |channel| channel.incoming.bytes_received())
    }
}

impl Transport for TcpTransport {
    fn limits(&self, _: usize) -> Limits {
        Limits { fragment: FRAGMENT_BYTES, eager: FRAGMENT_BYTES }
    }

    fn raise_credits(&mut self, wanted: Credits) -> Credits {
        self.credits = wanted;
        wanted
    }

    fn send(&mut self, lane: Lane, to: &[usize], header: &Header, payload: &[u8]) -> Result<bool> {
        Ok(self.post(lane, to, header, payload, false, |pool| {
            PendingSend::copied(header, payload, pool)
        }))
    }

    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        let channel = self.routes[peer][lane as usize].channel_mut();
        Ok(channel.and_then(|channel| channel.incoming.peek()))
    }

    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        let channel = self.routes[peer][lane as usize].channel_mut();
        Ok(channel.is_some_and(|channel| channel.incoming.fetch(&mut self.pool)))
    }

    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        self.routes[peer][lane as usize].channel().map_or(&[], |channel| channel.incoming.payload())
    }

    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        if let Some(channel) = self.routes[peer][lane as usize].channel_mut() {
            channel.incoming.release(&mut self.pool);
        }
        Ok(())
    }

    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        let channel = self.routes[peer][lane as usize].channel_mut();
        Ok(channel.is_some_and(|channel| channel.incoming.receive(into, &mut self.pool)))
    }

    fn flush(&mut self) -> Result<bool> {
        self.is_corked = false;
        let connections = self.control_plane.take_connections();
        let mut has_progressed = !connections.is_empty();
        if has_progressed {
            self.add_connections(connections);
        }
        self.pending.retain(|&(peer, lane)| {
            let Some(channel) = self.routes[peer][lane as usize].channel_mut() else {
                return false;
            };
            has_progressed |= channel.outgoing.flush(|pending_send| {
                self.queued_bytes -= if lane == Lane::Collective { pending_send.len() } else { 0 };
                pending_send.recycle(&mut self.pool);
            });
            !channel.outgoing.is_empty()
        });
        self.watched.retain(|&(peer, lane)| {
            self.routes[peer][lane as usize].channel_mut().is_some_and(|it| it.outgoing.watch())
        });
        Ok(has_progressed)
    }

    fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        let is_match =
            |&&(to, on): &&(usize, Lane)| on == lane && peer.is_none_or(|peer| peer == to);
        self.pending.iter().find(is_match).map(|&(to, _)| to)
    }

    fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        let is_match = |&&(to, on): &&(usize, Lane)| {
            let channel = self.routes[to][on as usize].channel();
            on == Lane::Collective && channel.is_some_and(|it| it.outgoing.holds_up_to(seq))
        };
        self.pending.iter().find(is_match).map(|&(to, _)| to)
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        let mut will_wake = !std::mem::take(&mut self.must_poll);
        let mut arm = |data_socket: &DataSocket, events| {
            will_wake &= self.control_plane.arm_socket(&data_socket.socket, events);
        };
        for &(peer, lane) in &self.open {
            let Some(Channel { incoming, outgoing }) =
                self.routes[peer][lane as usize].channel_mut()
            else {
                continue;
            };
            // Only the first connection is used in both directions.
            let mut first_events = EventFlags::IN;
            for (index, data_socket) in outgoing.awaited() {
                first_events |= if index == 0 { EventFlags::OUT } else { EventFlags::empty() };
                arm(data_socket, EventFlags::OUT);
            }
            for (index, data_socket) in incoming.take_awaited() {
                arm(data_socket, if index == 0 { first_events } else { EventFlags::IN });
            }
        }
        (!will_wake).then_some(POLL_INTERVAL)
    }
}

impl ZcopyTransport for TcpTransport {
    unsafe fn send_zcopy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        // SAFETY: the caller keeps `payload` valid while the send is pending. It is only read from
        // a send queue, and `cancel` closes those.
        Ok(self.post(lane, to, header, payload, true, |_| unsafe {
            PendingSend::zcopy(header, payload)
        }))
    }

    fn cancel(&mut self) {
        for channel in self.routes.iter_mut().flatten().filter_map(Route::channel_mut) {
            channel.outgoing.cancel();
        }
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        for channel in self.routes.iter().flatten().filter_map(Route::channel) {
            let extras = channel.incoming.sockets().skip(1);
            channel.outgoing.sockets().chain(extras).for_each(DataSocket::end);
        }
        process::drain(&*self.control_plane);
        // Closing a socket with unread input resets it. A peer that asks why must find this rank
        // gone, or it would blame the network. Shared memory has been dropped already.
        self.control_plane.peers.own_status().leave();
    }
}
