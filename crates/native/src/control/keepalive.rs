//! Finds out which ranks of other nodes have exited, and which nodes are silent.
//!
//! A *keepalive connection* carries no data, and the two kernels probe it. So it tells a rank that
//! is stopped, whose kernel still answers, from a node that is down or cut off. Each rank has one to
//! its *neighbour*, a rank of the previous node, and fails the communicator if that node is silent
//! for the keepalive timeout. If the neighbour exits, the next rank around the ring replaces it.
//! Recovery asks for connections to more ranks.
//!
//! A rank that ends closes its connections with a FIN, whereas a firewall resets or drops them. But
//! a rank that merely refuses a new connection may be behind a firewall, or may have gone on
//! without us during a partition. So a [`View`] also says whether there may have been a partition.
//! That is so once a node has been silent for a third of the timeout, which is when a connection
//! breaks, or once a rank refuses to replace a connection that was reset. Both happen before the
//! other side can have given this rank up. Ranks pass that news on over these connections at once,
//! so that it outlives them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_bootstrap::{Connector, FIREWALL_ADVICE};
use iccl_core::ErrorDetail;
use iccl_core::clock::Stopwatch;
use iccl_os::{Socket, poll_until};
use rustix::event::PollFd;

use super::attempt::{ATTEMPT_TIME, Attempt};
use super::keepalive_conn::{End, KeepaliveConn};
use super::purpose::Purpose;
use super::{ControlPlane, Duties};
use crate::peers::Peers;

/// The delay before a broken connection is made again.
const RECONNECT_DELAY: Duration = Duration::from_millis(20);

/// The ranks of a node are suspects once it has been silent for this long.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);

/// How often the length of a silence is checked.
const SILENCE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Why a rank is taken to be gone, from the weakest evidence to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Loss {
    /// Its node has not answered for the keepalive timeout.
    Silent,
    /// It refuses connections.
    Refused,
    /// Another rank reports that it has exited.
    Relayed,
    /// It died or left while this rank was in contact with it.
    Exited,
}

/// What one rank knows of the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub lost: BTreeMap<usize, Loss>,
    /// The ranks whose nodes do not answer, but have not been silent for long enough to be lost.
    pub suspects: BTreeSet<usize>,
    /// Whether the network may have been partitioned at some time. This is never cleared.
    pub saw_partition: bool,
}

impl View {
    /// Records that `rank` is lost, unless there is stronger evidence already.
    pub(crate) fn note_loss(&mut self, rank: usize, loss: Loss) {
        self.lost.entry(rank).and_modify(|known| *known = loss.max(*known)).or_insert(loss);
    }
}

/// The control thread's keepalive connections.
pub(super) struct Keepalive {
    control_plane: Arc<ControlPlane>,
    peers: Arc<Peers>,
    timeout: Duration,
    carries_data: bool,
    neighbour: Option<Neighbour>,
    connections: Vec<KeepaliveConn>,
    /// The ranks to which a connection is wanted and missing.
    attempts: BTreeMap<usize, Attempt>,
    /// The ranks that have exited or refused, and when that was last seen.
    exits: BTreeMap<usize, (Loss, Instant)>,
    /// By node, how long the attempts to connect to it have gone unanswered.
    silences: BTreeMap<usize, Silence>,
    /// The ranks whose latest connection was reset, unless it was young.
    resets: BTreeSet<usize>,
    /// The ranks that have been lost at some time. This rank may have voted to go on without them.
    given_up: BTreeSet<usize>,
    saw_partition: bool,
}

struct Neighbour {
    rank: usize,
    /// Whether it has not replaced another. It was then running when this rank started.
    is_first: bool,
    /// The addresses of the first connection to it, once there has been one.
    route: Option<String>,
}

struct Silence {
    /// How long it had lasted when it was noticed.
    before: Duration,
    since_noticed: Stopwatch,
}

impl Silence {
    fn after(before: Duration) -> Self {
        Self { before, since_noticed: Stopwatch::start() }
    }

    fn length(&self) -> Duration {
        self.before + self.since_noticed.elapsed()
    }
}

impl Keepalive {
    pub(super) fn new(control_plane: Arc<ControlPlane>, duties: Duties) -> Self {
        let mut keepalive = Self {
            peers: Arc::clone(&control_plane.peers),
            timeout: control_plane.keepalive_timeout,
            control_plane,
            carries_data: duties.carries_data,
            neighbour: None,
            connections: Vec::new(),
            attempts: BTreeMap::new(),
            exits: BTreeMap::new(),
            silences: BTreeMap::new(),
            resets: BTreeSet::new(),
            given_up: BTreeSet::new(),
            saw_partition: false,
        };
        if duties.has_ring {
            keepalive.choose_neighbour(true);
        }
        keepalive
    }

    /// Keeps a connection to `rank` from now on, if it is on another node. If it has refused one,
    /// this tries once more.
    pub(super) fn watch(&mut self, rank: usize) {
        self.connect_after(rank, Duration::ZERO);
    }

    fn connect_after(&mut self, rank: usize, delay: Duration) {
        let is_known =
            |&(loss, seen): &(Loss, Instant)| loss == Loss::Exited || seen.elapsed() < ATTEMPT_TIME;
        if self.peers.status(rank).is_none()
            && !self.exits.get(&rank).is_some_and(is_known)
            && !self.connections.iter().any(|it| it.peer == rank)
        {
            self.attempts.entry(rank).or_insert_with(|| Attempt::after(delay));
        }
    }

    /// Takes over a connection that `peer` has made.
    pub(super) fn accept(&mut self, peer: usize, socket: Socket, peer_had_given_up: bool) {
        if peer_had_given_up {
            self.note_partition();
        }
        let timeout = self.control_plane.connection_timeout();
        let mut connection = KeepaliveConn::new(peer, socket, Some(peer_had_given_up), timeout);
        connection.send(self.given_up.contains(&peer));
        self.add(connection);
    }

    fn add(&mut self, mut connection: KeepaliveConn) {
        let peer = connection.peer;
        if self.saw_partition {
            connection.send(true);
        }
        if self.exits.get(&peer).is_some_and(|&(loss, _)| loss == Loss::Refused) {
            self.exits.remove(&peer);
        }
        self.resets.remove(&peer);
        self.connections.push(connection);
    }

    /// Does what can be done without blocking, and publishes the view.
    pub(super) fn advance(&mut self) {
        self.read_connections();
        self.advance_attempts();
        let is_ring_closed = self.check_neighbour();
        let view = self.view();
        self.control_plane.publish_view(view, is_ring_closed);
    }

    fn read_connections(&mut self) {
        // The leader of a recovery has a connection to every rank, and few of them are ready.
        let now = Instant::now();
        let mut fds = Vec::from_iter(self.connections.iter().map(KeepaliveConn::poll_fd));
        let is_polled = poll_until(&mut fds, Some(now)).is_ok();
        let are_idle = Vec::from_iter(fds.iter().map(|fd| is_polled && fd.revents().is_empty()));
        let mut are_idle = are_idle.into_iter();
        let mut has_news = false;
        let mut ended = Vec::new();
        self.connections.retain_mut(|connection| {
            if are_idle.next() == Some(true) && now < connection.wake_at() {
                return true;
            }
            let received = connection.receive();
            has_news |= received == Ok(true);
            received
                .map_err(|end| ended.push((connection.peer, connection.peer_had_given_up, end)))
                .is_ok()
        });
        if has_news {
            self.note_partition();
        }
        for (peer, peer_had_given_up, end) in ended {
            self.note_end(peer, peer_had_given_up, end);
        }
    }

    fn note_end(&mut self, peer: usize, peer_had_given_up: Option<bool>, end: End) {
        match (end, peer_had_given_up) {
            (End::Closed, Some(false)) => self.note_exit(peer, Loss::Exited),
            // It may have voted to go on without this rank before they were connected.
            (End::Closed, Some(true)) => self.note_exit(peer, Loss::Refused),
            (End::Closed, None) | (End::Reset { was_young: true }, _) => {}
            (End::Reset { was_young: false }, _) => _ = self.resets.insert(peer),
            (End::TimedOut, _) => {
                // If this rank was stopped, the outage may have been long, and may be over.
                self.note_partition();
                let silence = Silence::after(self.control_plane.connection_timeout());
                self.silences.entry(self.peers.topology.node_of(peer)).or_insert(silence);
            }
        }
        self.connect_after(peer, RECONNECT_DELAY);
    }

    fn note_exit(&mut self, rank: usize, loss: Loss) {
        let before = self.exits.get(&rank).map(|&(before, _)| before);
        self.exits.insert(rank, (before.unwrap_or(loss).max(loss), Instant::now()));
        self.attempts.remove(&rank);
    }

    fn advance_attempts(&mut self) {
        let timeout = self.control_plane.connection_timeout();
        let topology = Arc::clone(&self.peers.topology);
        let (mut tried, mut answered) = (BTreeSet::new(), BTreeSet::new());
        for (peer, mut attempt) in mem::take(&mut self.attempts) {
            let node = topology.node_of(peer);
            // One attempt is enough to find out when a silent node is back.
            let is_spare = !tried.insert(node)
                && self.silences.get(&node).is_some_and(|it| it.length() >= SUSPECT_AFTER);
            let outcome = attempt.advance(|| (!is_spare).then(|| self.connector(peer)));
            // Running out of descriptors says nothing about the peer, so it counts as an answer.
            if attempt.is_peer_stopped() || !matches!(outcome, Ok(None)) {
                answered.insert(node);
            }
            match outcome {
                Ok(Some(socket)) => self.add(KeepaliveConn::new(peer, socket, None, timeout)),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    self.note_exit(peer, Loss::Refused);
                }
                Ok(None) | Err(_) => _ = self.attempts.insert(peer, attempt),
            }
        }
        answered.extend(self.connections.iter().map(|it| topology.node_of(it.peer)));
        self.silences.retain(|node, _| tried.contains(node) && !answered.contains(node));
        for &node in tried.difference(&answered) {
            self.silences.entry(node).or_insert_with(|| Silence::after(Duration::ZERO));
        }
    }

    fn connector(&self, peer: usize) -> Connector {
        let had_given_up = self.given_up.contains(&peer);
        self.control_plane.connector(peer, Purpose::Keepalive { had_given_up })
    }

    fn note_partition(&mut self) {
        if mem::replace(&mut self.saw_partition, true) {
            return;
        }
        self.connections.iter_mut().for_each(|connection| connection.send(true));
    }

    fn give_up(&mut self, rank: usize) {
        // The `Hello` of an attempt is out of date now.
        if self.given_up.insert(rank)
            && let Some(attempt) = self.attempts.get_mut(&rank)
        {
            *attempt = Attempt::after(Duration::ZERO);
        }
    }

    /// Chooses the first rank that has not exited, going backwards around the ring of nodes.
    fn choose_neighbour(&mut self, is_first: bool) {
        let Peers { topology, rank, .. } = &*self.peers;
        let (before, after) = topology.nodes().split_at(topology.node_of(*rank));
        let nodes = before.iter().rev().chain(after[1..].iter().rev());
        let mut ranks = nodes.flat_map(|ranks| {
            let (first, rest) = ranks.split_at(topology.local_rank(*rank) % ranks.len());
            rest.iter().chain(first).copied()
        });
        let chosen = ranks.find(|rank| !self.exits.contains_key(rank));
        self.neighbour = chosen.map(|rank| Neighbour { rank, is_first, route: None });
        if let Some(rank) = chosen {
            self.watch(rank);
        }
    }

    /// Replaces a neighbour that has exited, and fails the communicator if it is silent. Returns
    /// whether there is no first connection to wait for.
    fn check_neighbour(&mut self) -> bool {
        let Some(Neighbour { rank, is_first, route }) = &mut self.neighbour else { return true };
        let mut established = self.connections.iter().filter(|it| it.peer_had_given_up.is_some());
        if let Some(connection) = established.find(|it| it.peer == *rank) {
            route.get_or_insert_with(|| self.control_plane.describe_route(&connection.socket));
            return true;
        }
        let (peer, is_first, route) = (*rank, *is_first, route.clone());
        if let Some(&(loss, _)) = self.exits.get(&peer) {
            if loss != Loss::Exited && (is_first || route.is_some()) {
                self.note_partition();
            }
            if is_first && route.is_none() && !self.carries_data {
                // TCP between the nodes is probably blocked, so every other rank would refuse too.
                self.neighbour = None;
            } else {
                self.choose_neighbour(false);
            }
            return true;
        }
        let silence = self.silences.get(&self.peers.topology.node_of(peer)).map(Silence::length);
        // A replacement may have left long ago, with its node. And if a provider carries the data,
        // TCP between the nodes need not work at all.
        let must_answer = route.is_some() || (is_first && self.carries_data);
        if must_answer
            && silence.is_some_and(|it| it >= self.timeout)
            && self.peers.failure().is_none()
        {
            self.report_silence(peer, route);
        }
        !is_first
    }

    fn report_silence(&self, peer: usize, route: Option<String>) {
        let advice =
            if route.is_some() { "or raise INFINICCL_KEEPALIVE_TIMEOUT" } else { FIREWALL_ADVICE };
        let route = route.unwrap_or_else(|| format!("to {}", self.control_plane.addresses[peer]));
        let fault = format!(
            "timed out after {:?} of silence; check that the host of rank {peer} ({}) and the \
             network are up, {advice}",
            self.timeout,
            self.peers.process(peer)
        );
        self.peers
            .report(ErrorDetail::Network { rank: self.peers.rank, peer, route, fault }.into());
        self.control_plane.wake_thread();
    }

    fn view(&mut self) -> View {
        let (mut lost, mut suspects) = (BTreeMap::new(), BTreeSet::new());
        for (&node, silence) in &self.silences {
            let ranks = self.peers.topology.nodes()[node].iter().copied();
            match silence.length() {
                length if length >= self.timeout => lost.extend(ranks.map(|it| (it, Loss::Silent))),
                length if length >= SUSPECT_AFTER => suspects.extend(ranks),
                _ => {}
            }
        }
        // A rank is not lost while an older connection to it stands.
        let is_connected = |rank| self.connections.iter().any(|it| it.peer == rank);
        let exits = self.exits.iter().map(|(&rank, &(loss, _))| (rank, loss));
        lost.extend(exits.filter(|&(rank, loss)| loss == Loss::Exited || !is_connected(rank)));
        lost.keys().for_each(|&rank| self.give_up(rank));
        let outage = self.control_plane.connection_timeout();
        if self.silences.values().any(|silence| silence.length() >= outage)
            || self.resets.iter().any(|rank| lost.get(rank) == Some(&Loss::Refused))
        {
            self.note_partition();
        }
        View { lost, suspects, saw_partition: self.saw_partition }
    }

    pub(super) fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let connections = self.connections.iter().map(KeepaliveConn::poll_fd);
        connections.chain(self.attempts.values().flat_map(Attempt::poll_fds))
    }

    /// When there is something to do even if no descriptor is ready.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let attempts = self.attempts.values().filter_map(Attempt::wake_at);
        let connections = self.connections.iter().map(KeepaliveConn::wake_at);
        let check = (!self.silences.is_empty()).then(|| Instant::now() + SILENCE_CHECK_INTERVAL);
        attempts.chain(connections).chain(check).min()
    }
}
