//! The connections that carry the messages of a recovery.
//!
//! Local peers use a socket that exists from their first recovery on. Other ranks reach this one
//! through its control plane. A connection that breaks is made again, and the latest message of each
//! topic is then sent again.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use iccl_bootstrap::{Acceptor, Connector, Hello, Key};
use iccl_core::{Context, Result};
use iccl_os::Socket;
use rustix::event::PollFd;

use super::session::Session;
use super::wire::{Message, SessionId};
use crate::control::{Attempt, ControlPlane, FramedConn};
use crate::peers::Peers;

pub(super) struct Connections {
    peers: Arc<Peers>,
    control_plane: Option<Arc<ControlPlane>>,
    key: Key,
    acceptor: Acceptor,
    open: Vec<Connection>,
    attempts: HashMap<usize, Attempt>,
    /// This node's address on the latest connection to another node.
    pub route: Option<IpAddr>,
}

struct Connection {
    peer: usize,
    conn: FramedConn,
    /// By session and topic, the version that has been sent.
    sent: HashMap<(SessionId, usize), u64>,
}

impl Connections {
    pub(super) fn new(
        peers: Arc<Peers>,
        control_plane: Option<Arc<ControlPlane>>,
        key: Key,
    ) -> Result<Self> {
        let me = Hello::new(peers.rank, peers.size());
        let acceptor = Acceptor::on_this_node(local_key(&key, peers.rank), me)
            .context("listen on this host")?;
        Ok(Self {
            peers,
            control_plane,
            key,
            acceptor,
            open: Vec::new(),
            attempts: HashMap::new(),
            route: None,
        })
    }

    fn add(&mut self, peer: usize, socket: Socket) {
        self.route = socket.route().or(self.route);
        self.open.push(Connection { peer, conn: FramedConn::new(socket), sent: HashMap::new() });
    }

    /// Accepts connections, and returns the messages that have arrived, each with its sender.
    pub(super) fn receive(&mut self) -> io::Result<Vec<(usize, Message)>> {
        while let Some((socket, hello)) = self.acceptor.accept()? {
            if (hello.rank as usize) < self.peers.size() {
                self.add(hello.rank as usize, socket);
            }
        }
        let remote = self.control_plane.as_ref().map(|it| it.take_recovery_sockets());
        for (peer, socket) in remote.into_iter().flatten() {
            self.add(peer, socket);
        }
        let (mut messages, size) = (Vec::new(), self.peers.size());
        self.open.retain_mut(|Connection { peer, conn, .. }| {
            loop {
                match conn.take_frame() {
                    Ok(Some(frame)) => {
                        messages.extend(Message::decode(&frame, size).map(|it| (*peer, it)));
                    }
                    other => return other.is_ok(),
                }
            }
        });
        Ok(messages)
    }

    /// Connects to those of `wanted` to which there is no connection. A rank that has refused is
    /// tried again after `retry_delay`.
    pub(super) fn connect(
        &mut self,
        mut wanted: BTreeSet<usize>,
        retry_delay: Duration,
    ) -> io::Result<()> {
        for connection in &self.open {
            wanted.remove(&connection.peer);
        }
        self.attempts.retain(|peer, _| wanted.contains(peer));
        for peer in wanted {
            let mut attempt = self.attempts.remove(&peer).unwrap_or(Attempt::after(Duration::ZERO));
            match attempt.advance(|| self.connector(peer)) {
                Ok(Some(socket)) => {
                    self.add(peer, socket);
                    continue;
                }
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    attempt = Attempt::after(retry_delay);
                }
                Err(error) => return Err(error),
            }
            self.attempts.insert(peer, attempt);
        }
        Ok(())
    }

    fn connector(&self, peer: usize) -> Option<Connector> {
        if self.peers.status(peer).is_none() {
            return Some(self.control_plane.as_ref()?.recovery_connector(peer));
        }
        let me = Hello::new(self.peers.rank, self.peers.size());
        Some(Connector::on_this_node(local_key(&self.key, peer), me))
    }

    /// Sends each peer the latest messages that it has not been sent. Nothing is queued for a peer
    /// that does not read, so memory stays bounded.
    pub(super) fn send(&mut self, sessions: &HashMap<SessionId, Session>) {
        for Connection { peer, conn, sent } in &mut self.open {
            // An error shows when the connection is read, after the peer's last messages.
            if !conn.flush().unwrap_or(false) {
                continue;
            }
            sent.retain(|(id, _), _| sessions.contains_key(id));
            for (&id, session) in sessions.iter().filter(|(_, it)| it.recipients.contains(peer)) {
                for (topic, (version, bytes)) in session.outbox.iter().enumerate() {
                    if sent.insert((id, topic), *version).unwrap_or(0) != *version {
                        conn.queue(bytes);
                    }
                }
            }
            _ = conn.flush();
        }
    }

    pub(super) fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let attempts = self.attempts.values().flat_map(Attempt::poll_fds);
        let open = self.open.iter().map(|it| it.conn.poll_fd());
        open.chain(self.acceptor.poll_fds()).chain(attempts)
    }
}

/// The key of the socket on which `rank` listens for its local peers.
fn local_key(key: &Key, rank: usize) -> Key {
    key.derive("rank", &(rank as u64).to_le_bytes())
}
