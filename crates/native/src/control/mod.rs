//! The control plane between nodes, like NCCL's RAS: a thread on every rank that serves and makes
//! RPCs over TCP.
//!
//! It has seven jobs, none of which needs rank 0 or the rank's own threads:
//!
//! - It makes the connections of the TCP transport, and wakes the rank when they are ready.
//!   That includes the `extra` connections, over which large messages are striped.
//! - It answers status queries for its whole node, and the inquiries of `icclrun --status`.
//! - It broadcasts a failure. The first rank to post one in a node's status table notifies the
//!   nodes 1, 2, 4, ... further on, so every node hears within a logarithmic number of hops, and by
//!   several paths.
//! - It notices a node that has gone silent (`keepalive`), and a data connection that is reset,
//!   refused or silent (`data_monitor`).
//! - It accepts the connections of a recovery.
//! - It drains the last bytes of a rank that is leaving.
//! - It takes the burst with which another node measures the path (`probe`).

mod attempt;
mod data_monitor;
mod data_socket;
mod extra;
mod extra_budget;
mod framed_conn;
mod keepalive;
mod keepalive_conn;
mod notices;
mod probe;
mod purpose;
mod rpc;
mod thread;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use iccl_bootstrap::{Addresses, Connector, Hello, Interface, Key};
use iccl_core::clock::Deadline;
use iccl_core::transport::Lane;
use iccl_core::{Context, Result, lock};
use iccl_os::{Socket, Waker, process};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

pub(crate) use self::attempt::Attempt;
pub(crate) use self::data_socket::DataSocket;
use self::data_socket::DataSockets;
pub(crate) use self::extra::{MAX_CONNECTIONS, Wanted};
pub(crate) use self::framed_conn::FramedConn;
pub(crate) use self::keepalive::{Loss, View};
use self::notices::Notices;
use self::purpose::Purpose;
use self::rpc::{Rpc, RpcKind};
use self::thread::ControlThread;
use crate::peers::Peers;
use crate::status::{PeerExit, PeerState, StatusSnapshot};

/// How long a failing rank waits for other nodes at most.
const NOTIFY_TIMEOUT: Duration = Duration::from_millis(200);

/// The state that a rank shares with its control thread.
pub(crate) struct ControlPlane {
    pub peers: Arc<Peers>,
    data_sockets: DataSockets,
    /// Where to try to reach each rank's control thread.
    addresses: Vec<Addresses>,
    /// The interfaces that may carry data to other nodes.
    interfaces: Vec<Interface>,
    key: Key,
    pub keepalive_timeout: Duration,
    /// Wakes the control thread.
    waker: Waker,
    /// An epoll set of the sockets that a sleeping rank is waiting for.
    epoll_fd: OwnedFd,
    state: Mutex<State>,
    state_changed: Condvar,
    has_connections: AtomicBool,
    /// Whether each of this rank's failure notices has been acknowledged or given up.
    has_broadcast_failure: AtomicBool,
    answer_inquiry: OnceLock<AnswerInquiry>,
}

/// Makes the reply to the request of an [`RpcKind::Inquiry`].
type AnswerInquiry = fn(&[u8]) -> Vec<u8>;

/// A connection for the TCP transport.
pub(crate) struct NewConnection {
    pub peer: usize,
    pub lane: Lane,
    pub role: Role,
    pub data_socket: Arc<DataSocket>,
}

/// What a connection carries. An extra one has an index among those of its lane and direction.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The first of its lane, which has index 0 in both directions.
    First,
    Sending(usize),
    Receiving(usize),
}

#[derive(Default)]
struct State {
    new_rpcs: Vec<Rpc>,
    wanted_extras: Vec<(usize, Lane, Wanted)>,
    /// Connections that the TCP transport has not taken yet.
    connections: Vec<NewConnection>,
    snapshots: HashMap<usize, (Instant, StatusSnapshot)>,
    /// The ranks of other nodes that have exited.
    exits: BTreeMap<usize, PeerExit>,
    /// By rank, the error of the latest connection that it refused.
    refusals: HashMap<usize, String>,
    /// The ranks that neither accept nor refuse a connection, each with a description.
    connect_problems: BTreeMap<usize, String>,
    /// The ranks to which recovery wants a keepalive connection.
    to_watch: BTreeSet<usize>,
    view: View,
    /// Whether the first keepalive connection has been made, or has been refused.
    is_ring_closed: bool,
    /// By rank, its latest connection for the recovery thread, which may not have started yet.
    recovery_sockets: HashMap<usize, Socket>,
    recovery_waker: Option<Arc<Waker>>,
    is_closing: bool,
}

impl State {
    fn wake_recovery(&self) {
        self.recovery_waker.iter().for_each(|waker| waker.wake());
    }
}

/// What a control plane is for.
#[derive(Clone, Copy)]
pub(crate) struct Duties {
    /// Whether it makes the connections of the TCP transport.
    pub carries_data: bool,
    /// Whether it watches a neighbour. A communicator needs only one control plane that does.
    pub has_ring: bool,
}

/// Owns the control thread, and stops it when dropped.
pub(crate) struct ControlHandle {
    control_plane: Arc<ControlPlane>,
    thread: Option<JoinHandle<()>>,
    notices: Arc<Notices>,
}

impl ControlPlane {
    /// Starts the control thread, which serves `listeners` and reaches each rank at its entry in
    /// `addresses`.
    pub(crate) fn start(
        peers: Arc<Peers>,
        listeners: Vec<Socket>,
        addresses: Vec<Addresses>,
        key: Key,
        keepalive_timeout: Duration,
        duties: Duties,
    ) -> Result<ControlHandle> {
        let addresses = addresses.iter().map(|it| it.seen_from(&addresses[peers.rank])).collect();
        let sends_to_nodes = duties.carries_data && peers.topology.nodes().len() > 1;
        let interfaces = if sends_to_nodes { Interface::allowed()? } else { Vec::new() };
        let control_plane = Arc::new(Self {
            peers,
            data_sockets: DataSockets::default(),
            addresses,
            interfaces,
            key,
            keepalive_timeout,
            waker: Waker::new().context("create an event")?,
            epoll_fd: epoll::create(epoll::CreateFlags::CLOEXEC).context("create an epoll set")?,
            state: Mutex::default(),
            state_changed: Condvar::new(),
            has_connections: AtomicBool::new(false),
            has_broadcast_failure: AtomicBool::new(false),
            answer_inquiry: OnceLock::new(),
        });
        let control_thread = ControlThread::new(Arc::clone(&control_plane), listeners, duties);
        let thread = Some(process::spawn("iccl-control", move || control_thread.run())?);
        // Until the ring is closed, the neighbour's death would look like a partition.
        control_plane.wait_until(&Deadline::after(NOTIFY_TIMEOUT), |state| state.is_ring_closed);
        let notices =
            Arc::new(Notices { control_plane: Arc::clone(&control_plane), since: OnceLock::new() });
        process::drain_at_exit(&notices);
        Ok(ControlHandle { control_plane, thread, notices })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Wakes the control thread.
    pub(crate) fn wake_thread(&self) {
        self.waker.wake();
    }

    fn hello(&self, purpose: Purpose) -> Hello {
        Hello { detail: purpose.encode(), ..Hello::new(self.peers.rank, self.peers.size()) }
    }

    fn connector(&self, peer: usize, purpose: Purpose) -> Connector {
        let me = self.hello(purpose);
        let connector = Connector::new(&self.addresses[peer], self.key, me, peer as u32);
        match purpose {
            Purpose::Rpc(_) => connector,
            Purpose::Keepalive { .. } | Purpose::Recovery => {
                connector.with_keepalive_timeout(self.connection_timeout())
            }
        }
    }

    /// Connects to `peer` for an inquiry, whose outcome this control plane does not learn.
    pub(crate) fn inquiry_connector(&self, peer: usize) -> Connector {
        self.connector(peer, Purpose::Rpc(RpcKind::Inquiry))
    }

    pub(crate) fn answer_inquiries_with(&self, answer: AnswerInquiry) {
        _ = self.answer_inquiry.set(answer);
    }

    /// How long a connection for keepalives or for a recovery may go unanswered before it breaks.
    fn connection_timeout(&self) -> Duration {
        (self.keepalive_timeout / 3).min(Duration::from_secs(10))
    }

    fn submit(&self, peers: impl Iterator<Item = usize>, kind: RpcKind, request: &[u8]) {
        self.state().new_rpcs.extend(peers.map(|peer| Rpc::new(peer, kind, request.into())));
        self.wake_thread();
    }

    /// Requests a connection. [`Self::take_connections`] returns it, and also those that peers
    /// make.
    pub(crate) fn request_connection(&self, peer: usize, lane: Lane) {
        self.submit([peer].into_iter(), RpcKind::Connect(lane), &[]);
    }

    /// Requests extra connections to a rank of another node. There may be none to be had.
    pub(crate) fn request_extras(&self, peer: usize, lane: Lane, wanted: Wanted) {
        self.state().wanted_extras.push((peer, lane, wanted));
        self.wake_thread();
    }

    /// Whether this node or that of `peer` has advertised several addresses.
    pub(crate) fn has_several_addresses(&self, peer: usize) -> bool {
        [self.peers.rank, peer].into_iter().any(|rank| {
            self.addresses[rank].iter().filter(|it| !it.ip().is_loopback()).nth(1).is_some()
        })
    }

    /// The addresses of a connection for an error message, and its interface if there is a choice.
    fn describe_route(&self, socket: &Socket) -> String {
        let (route, local) = (socket.describe_route(), socket.route());
        let own = self.interfaces.iter().find(|it| Some(it.ip) == local);
        let is_other =
            |it: &Interface, own: &Interface| !it.ip.is_loopback() && it.name != own.name;
        match own.filter(|own| self.interfaces.iter().any(|it| is_other(it, own))) {
            Some(own) => format!("{route}, on {}", own.name),
            None => route,
        }
    }

    #[inline]
    pub(crate) fn take_connections(&self) -> Vec<NewConnection> {
        if !self.has_connections.load(Relaxed) {
            return Vec::new();
        }
        let mut state = self.state();
        self.has_connections.store(false, Relaxed);
        mem::take(&mut state.connections)
    }

    /// Rings the rank's doorbell, once, when `socket` has one of `events`. Returns whether it will.
    pub(crate) fn arm_socket(&self, socket: impl AsFd, events: EventFlags) -> bool {
        let data = EventData::new_u64(0);
        let events = events | EventFlags::ONESHOT;
        match epoll::modify(&self.epoll_fd, &socket, data, events) {
            Err(Errno::NOENT) => epoll::add(&self.epoll_fd, &socket, data, events).is_ok(),
            modified => modified.is_ok(),
        }
    }

    /// Sends each of `ranks` a status query about its node.
    pub(crate) fn query(&self, ranks: impl Iterator<Item = usize>) {
        self.submit(ranks, RpcKind::StatusQuery, &[]);
    }

    /// Asks each of `ranks` to read what this one has sent.
    pub(crate) fn request_drain(&self, ranks: impl Iterator<Item = usize>) {
        self.submit(ranks, RpcKind::Drain, &[]);
    }

    /// Queries `rank` if it is on another node, and waits briefly for the reply.
    pub(crate) fn await_snapshot(&self, rank: usize) {
        if self.peers.status(rank).is_none() {
            let asked = Instant::now();
            self.query([rank].into_iter());
            let is_fresh = |(seen, _): &(Instant, _)| *seen > asked;
            self.wait_until(&Deadline::after(NOTIFY_TIMEOUT), |state| {
                state.snapshots.get(&rank).is_some_and(is_fresh)
            });
        }
    }

    fn wait_until(&self, deadline: &Deadline, is_done: impl Fn(&State) -> bool) {
        let mut state = self.state();
        while !is_done(&state) && !deadline.has_passed() {
            let woken = self.state_changed.wait_timeout(state, deadline.next_sleep());
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub(crate) fn snapshot(&self, rank: usize, max_age: Duration) -> Option<StatusSnapshot> {
        let &(seen, snapshot) = self.state().snapshots.get(&rank)?;
        let age = seen.elapsed();
        (snapshot.state() != PeerState::Alive || age <= max_age).then(|| snapshot.aged_by(age))
    }

    pub(crate) fn exits(&self) -> Vec<PeerExit> {
        self.state().exits.values().copied().collect()
    }

    /// Describes why this rank cannot connect to `rank`, or else to some other rank, if that is so.
    pub(crate) fn connect_problem(&self, rank: Option<usize>) -> Option<String> {
        let connect_problems = &self.state().connect_problems;
        rank.and_then(|rank| connect_problems.get(&rank))
            .or(connect_problems.values().next())
            .cloned()
    }

    pub(crate) fn last_refusal(&self, rank: usize) -> String {
        self.state().refusals.get(&rank).cloned().unwrap_or_default()
    }
}

/// What the recovery thread needs.
impl ControlPlane {
    /// Has `waker` woken whenever the view changes, or a connection arrives.
    pub(crate) fn set_recovery_waker(&self, waker: Arc<Waker>) {
        self.state().recovery_waker = Some(waker);
    }

    pub(crate) fn recovery_connector(&self, peer: usize) -> Connector {
        self.connector(peer, Purpose::Recovery)
    }

    pub(crate) fn take_recovery_sockets(&self) -> HashMap<usize, Socket> {
        mem::take(&mut self.state().recovery_sockets)
    }

    /// Makes sure that [`Self::view`] will show it if one of `ranks` is lost.
    pub(crate) fn watch(&self, ranks: impl Iterator<Item = usize>) {
        let mut state = self.state();
        state.to_watch.extend(ranks.filter(|&rank| self.peers.status(rank).is_none()));
        if !state.to_watch.is_empty() {
            self.wake_thread();
        }
    }

    /// What this rank knows of the ranks of other nodes.
    pub(crate) fn view(&self) -> View {
        self.state().view.clone()
    }

    fn publish_view(&self, view: View, is_ring_closed: bool) {
        let mut state = self.state();
        if state.view != view {
            state.view = view;
            state.wake_recovery();
        }
        if is_ring_closed && !mem::replace(&mut state.is_ring_closed, true) {
            self.state_changed.notify_all();
        }
    }
}

impl ControlHandle {
    pub(crate) fn control_plane(&self) -> Arc<ControlPlane> {
        Arc::clone(&self.control_plane)
    }

    /// If this rank has a failure to broadcast, waits briefly for the other nodes to acknowledge
    /// it.
    pub(crate) fn flush_failure(&self) {
        self.notices.flush();
    }
}

impl Drop for ControlHandle {
    fn drop(&mut self) {
        process::drain(&*self.notices);
        self.control_plane.state().is_closing = true;
        self.control_plane.wake_thread();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}
