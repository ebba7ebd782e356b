//! The TCP transport.
//!
//! Two ranks have a connection for each lane that they use. The control plane makes it when one of
//! them first sends. A message goes straight from the caller's buffer to the kernel. It is copied
//! only if the kernel has no space for it and it is not a zero-copy send.

mod padding;
mod pending_send;
mod recv_state;
mod send_queue;

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use iccl_core::Result;
use iccl_core::transport::{Credits, Header, LANES, Lane, Limits, Transport, ZcopyTransport};
use iccl_os::process;
use rustix::event::epoll::EventFlags;

use self::pending_send::PendingSend;
use self::recv_state::{READ_AHEAD, RecvState};
use self::send_queue::SendQueue;
use crate::control::{ControlPlane, DataSocket};
use crate::memory::pool::Pool;

/// Up to this length, joining the header and the payload is quicker than a vectored write.
const JOINED_BYTES: usize = 2 << 10;

const FRAGMENT_BYTES: usize = 256 << 10;

pub(crate) const THRESHOLDS: &[usize] =
    &[JOINED_BYTES, READ_AHEAD - size_of::<Header>(), FRAGMENT_BYTES];

/// How long to sleep if the kernel will not wake us.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

struct Connection {
    data_socket: Arc<DataSocket>,
    recv_state: RecvState,
    send_queue: SendQueue,
}

#[derive(Default)]
enum Route {
    #[default]
    Unused,
    Connecting,
    Open(Box<Connection>),
}

impl Route {
    #[inline]
    fn connection(&self) -> Option<&Connection> {
        if let Self::Open(connection) = self { Some(connection) } else { None }
    }

    #[inline]
    fn connection_mut(&mut self) -> Option<&mut Connection> {
        if let Self::Open(connection) = self { Some(connection) } else { None }
    }
}

pub(crate) struct TcpTransport {
    control_plane: Arc<ControlPlane>,
    routes: Vec<[Route; LANES]>,
    open: Vec<(usize, Lane)>,
    pending: Vec<(usize, Lane)>,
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
            Route::Open(connection) if connection.send_queue.is_empty() => true,
            Route::Open(_) => {
                lane == Lane::Collective && self.queued_bytes < 2 * self.credits.bytes()
            }
            Route::Connecting => false,
            unused @ Route::Unused => {
                *unused = Route::Connecting;
                self.control_plane.request_connection(peer, lane);
                false
            }
        }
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
        keep: impl Fn(&mut Pool) -> PendingSend,
    ) -> bool {
        if to.iter().filter(|&&peer| !self.has_space(lane, peer)).count() > 0 {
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
            let Some(connection) = self.routes[peer][lane as usize].connection_mut() else {
                continue;
            };
            let socket = &connection.data_socket;
            let sent = if !connection.send_queue.is_empty() || self.is_corked {
                Ok(0)
            } else if self.joined.is_empty() {
                socket.try_write_vectored(&parts.map(IoSlice::new))
            } else {
                socket.try_write(&self.joined)
            };
            // The socket has recorded an error, and the message then stays in the send queue.
            let sent = sent.unwrap_or(0);
            if sent < len {
                let pending_send = pending_send.get_or_insert_with(|| {
                    self.queued_bytes += if lane == Lane::Collective { len } else { 0 };
                    Arc::new(keep(&mut self.pool))
                });
                if connection.send_queue.is_empty() {
                    self.pending.push((peer, lane));
                }
                connection.send_queue.push(Arc::clone(pending_send), sent);
            }
        }
        true
    }

    /// Coalesces small messages until the next flush, like `TCP_CORK`.
    pub(crate) fn cork(&mut self) {
        self.is_corked = true;
    }

    /// Whether the connection to `peer` on `lane` may still deliver data.
    pub(crate) fn has_incoming(&self, lane: Lane, peer: usize) -> bool {
        self.routes[peer][lane as usize]
            .connection()
            .is_some_and(|connection| !connection.data_socket.has_ended())
    }

    /// How many bytes have been read from `peer` on `lane`.
    pub(crate) fn bytes_received(&self, lane: Lane, peer: usize) -> u64 {
        self.routes[peer][lane as usize]
            .connection()
            .map_or(0, |connection| connection.recv_state.bytes_received)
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
        Ok(self.post(lane, to, header, payload, |pool| PendingSend::copied(header, payload, pool)))
    }

    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        let connection = self.routes[peer][lane as usize].connection_mut();
        Ok(connection.and_then(|connection| connection.recv_state.peek(&connection.data_socket)))
    }

    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        let connection = self.routes[peer][lane as usize].connection_mut();
        Ok(connection.is_some_and(|connection| {
            connection.recv_state.fetch(&connection.data_socket, &mut self.pool)
        }))
    }

    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        self.routes[peer][lane as usize]
            .connection()
            .map_or(&[], |connection| connection.recv_state.payload())
    }

    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        if let Some(connection) = self.routes[peer][lane as usize].connection_mut() {
            connection.recv_state.release(&mut self.pool);
        }
        Ok(())
    }

    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        let connection = self.routes[peer][lane as usize].connection_mut();
        Ok(connection.is_some_and(|connection| {
            connection.recv_state.receive(&connection.data_socket, into, &mut self.pool)
        }))
    }

    fn flush(&mut self) -> Result<bool> {
        self.is_corked = false;
        let mut has_progressed = false;
        for (peer, lane, data_socket) in self.control_plane.take_connections() {
            let connection = Connection {
                data_socket,
                recv_state: RecvState::new(),
                send_queue: SendQueue::default(),
            };
            self.routes[peer][lane as usize] = Route::Open(Box::new(connection));
            self.open.push((peer, lane));
            has_progressed = true;
        }
        self.pending.retain(|&(peer, lane)| {
            let Some(connection) = self.routes[peer][lane as usize].connection_mut() else {
                return false;
            };
            has_progressed |=
                connection.send_queue.flush(&connection.data_socket, |pending_send| {
                    self.queued_bytes -=
                        if lane == Lane::Collective { pending_send.len() } else { 0 };
                    pending_send.recycle(&mut self.pool);
                });
            !connection.send_queue.is_empty()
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
            let connection = self.routes[to][on as usize].connection();
            on == Lane::Collective && connection.is_some_and(|it| it.send_queue.holds_up_to(seq))
        };
        self.pending.iter().find(is_match).map(|&(to, _)| to)
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        let mut will_wake = true;
        for &(peer, lane) in &self.open {
            let Some(Connection { data_socket, recv_state, send_queue }) =
                self.routes[peer][lane as usize].connection_mut()
            else {
                continue;
            };
            let mut events = EventFlags::empty();
            events.set(
                EventFlags::IN,
                std::mem::take(&mut recv_state.would_block) && !recv_state.has_ended,
            );
            events.set(EventFlags::OUT, !send_queue.is_empty() && !send_queue.is_closed);
            will_wake &=
                events.is_empty() || self.control_plane.arm_socket(&data_socket.socket, events);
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
        Ok(self.post(lane, to, header, payload, |_| unsafe { PendingSend::zcopy(header, payload) }))
    }

    fn cancel(&mut self) {
        for connection in self.routes.iter_mut().flatten().filter_map(Route::connection_mut) {
            connection.send_queue.is_closed = true;
        }
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        for connection in self.routes.iter().flatten().filter_map(Route::connection) {
            connection.data_socket.end();
        }
        process::drain(&*self.control_plane);
        // Closing a socket with unread input resets it. A peer that asks why must find this rank
        // gone, or it would blame the network. Shared memory has been dropped already.
        self.control_plane.peers.own_status().leave();
    }
}
