//! The control thread, which serves incoming RPCs and advances outgoing ones.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use iccl_bootstrap::{Acceptor, FIREWALL_ADVICE, Hello};
use iccl_core::transport::Lane;
use iccl_core::{Context, ErrorDetail};
use iccl_os::{Socket, poll_until};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};

use super::data_monitor::DataMonitor;
use super::extra::{self, Extra, Extras};
use super::extra_budget::Permit;
use super::framed_conn::FramedConn;
use super::keepalive::Keepalive;
use super::purpose::Purpose;
use super::rpc::{Outcome, RPC_TIMEOUT, Rpc, RpcKind};
use super::{ControlPlane, Duties, NewConnection, Role};
use crate::peers::Peers;
use crate::status::{PeerExit, PeerState, StatusSnapshot};

/// How many ranks of a node are notified of a failure, in case some have exited or are stopped.
const NOTICES_PER_NODE: usize = 8;

/// The sleep in place of a wait that has failed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct ControlThread {
    control_plane: Arc<ControlPlane>,
    peers: Arc<Peers>,
    /// Dropped if descriptors run out, so that clients are refused instead of ignored.
    acceptor: Option<Acceptor>,
    keepalive: Keepalive,
    data_monitor: DataMonitor,
    extras: Extras,
    rpcs: Vec<Rpc>,
    incoming_rpcs: Vec<IncomingRpc>,
    /// The data connections that this rank has, or has granted.
    connected: HashSet<(usize, Lane)>,
    /// Whether a refused connection means that a rank has exited. If a provider carries the data,
    /// TCP between nodes may be blocked, so it must have worked once.
    trusts_refusals: bool,
    has_sent_notices: bool,
    has_warned: bool,
}

/// An RPC that this rank serves.
struct IncomingRpc {
    peer: usize,
    kind: RpcKind,
    conn: FramedConn,
    /// Once there is a reply, whether it is non-empty, which grants a connection.
    is_granted: Option<bool>,
    /// The index and the permit of an extra connection that has been granted.
    extra: Option<(usize, Permit)>,
    expiry: Instant,
}

impl ControlThread {
    pub(super) fn new(
        control_plane: Arc<ControlPlane>,
        listeners: Vec<Socket>,
        duties: Duties,
    ) -> Self {
        let peers = Arc::clone(&control_plane.peers);
        if !duties.carries_data {
            let next = node_after(&peers, 1);
            control_plane
                .query([next[peers.topology.local_rank(peers.rank) % next.len()]].into_iter());
        }
        let me = Hello::new(peers.rank, peers.size());
        Self {
            acceptor: Some(Acceptor::new(listeners, control_plane.key, me)),
            trusts_refusals: duties.carries_data,
            keepalive: Keepalive::new(Arc::clone(&control_plane), duties),
            data_monitor: DataMonitor::new(Arc::clone(&control_plane)),
            extras: Extras::new(Arc::clone(&control_plane)),
            control_plane,
            peers,
            rpcs: Vec::new(),
            incoming_rpcs: Vec::new(),
            connected: HashSet::new(),
            has_sent_notices: false,
            has_warned: false,
        }
    }

    pub(super) fn run(mut self) {
        while self.take_new_rpcs() {
            self.accept();
            let incoming_rpcs = mem::take(&mut self.incoming_rpcs);
            self.incoming_rpcs =
                incoming_rpcs.into_iter().filter_map(|incoming| self.serve(incoming)).collect();
            self.send_notices();
            self.advance_rpcs();
            for Extra { peer, lane, index, socket, permit } in self.extras.advance() {
                self.deliver(peer, lane, Role::Sending(index), socket, Some(permit));
            }
            self.wake_if_ready();
            self.keepalive.advance();
            self.data_monitor.advance(&mut self.rpcs);
            if let Err(error) = self.wait() {
                // Ending the thread would close its connections, which others take for an exit.
                self.fail("wait for other ranks' calls", error);
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }

    /// Returns `false` when it is time to stop.
    fn take_new_rpcs(&mut self) -> bool {
        self.control_plane.waker.reset();
        let mut state = self.control_plane.state();
        let new_rpcs = mem::take(&mut state.new_rpcs);
        let is_closing = state.is_closing;
        let mut to_watch = mem::take(&mut state.to_watch);
        drop(state);
        // The survivors must agree on whether a rank that refuses connections is lost, and some have
        // a connection to it. So during a recovery, such a rank connects to all.
        if self.acceptor.is_none() && !to_watch.is_empty() {
            to_watch.extend(0..self.peers.size());
        }
        to_watch.into_iter().for_each(|rank| self.keepalive.watch(rank));
        for rpc @ Rpc { peer, kind, .. } in new_rpcs {
            let is_connected =
                matches!(kind, RpcKind::Connect(lane) if self.connected.contains(&(peer, lane)));
            if !is_connected && !self.has_rpc(peer, kind) {
                self.rpcs.push(rpc);
            }
        }
        !is_closing
    }

    fn has_rpc(&self, peer: usize, kind: RpcKind) -> bool {
        self.rpcs.iter().any(|rpc| (rpc.peer, rpc.kind) == (peer, kind))
    }

    fn accept(&mut self) {
        while let Some(accepted) =
            self.acceptor.as_mut().and_then(|acceptor| acceptor.accept().transpose())
        {
            let (socket, Hello { rank, detail, .. }) = match accepted {
                Ok(client) => client,
                Err(error) => {
                    self.acceptor = None;
                    return self.fail("take another rank's call", error);
                }
            };
            let peer = rank as usize;
            match Purpose::decode(detail).filter(|_| peer < self.peers.size()) {
                None => {}
                Some(Purpose::Keepalive { had_given_up }) => {
                    self.keepalive.accept(peer, socket, had_given_up);
                }
                Some(Purpose::Recovery) => {
                    _ = socket.set_keepalive_timeout(self.control_plane.connection_timeout());
                    let mut state = self.control_plane.state();
                    state.recovery_sockets.insert(peer, socket);
                    state.wake_recovery();
                }
                Some(Purpose::Rpc(kind)) => {
                    let conn = FramedConn::new(socket);
                    let expiry = Instant::now() + RPC_TIMEOUT;
                    self.incoming_rpcs.push(IncomingRpc {
                        peer,
                        kind,
                        conn,
                        is_granted: None,
                        extra: None,
                        expiry,
                    });
                }
            }
        }
    }

    /// Advances `incoming`, and returns it unless it is finished.
    fn serve(&mut self, mut incoming: IncomingRpc) -> Option<IncomingRpc> {
        if incoming.is_granted.is_none()
            && let Some(request) = incoming.conn.receive().ok()?
        {
            let reply = if let RpcKind::ConnectExtra(_) = incoming.kind {
                incoming.extra = extra::grant(request, self.peers.size());
                Vec::from_iter(incoming.extra.as_ref().map(|_| 1))
            } else {
                self.reply(incoming.peer, incoming.kind, request)
            };
            incoming.is_granted = Some(!reply.is_empty());
            incoming.conn = incoming.conn.with_outgoing(&reply);
        }
        let is_sent = incoming.is_granted.map_or(Ok(false), |_| incoming.conn.flush());
        if matches!(is_sent, Ok(false)) && Instant::now() < incoming.expiry {
            return Some(incoming);
        }
        if let (RpcKind::Connect(lane), Some(true)) = (incoming.kind, incoming.is_granted) {
            match is_sent {
                Ok(true) => self.deliver_connection(incoming.peer, lane, incoming.conn.socket),
                // The peer has not heard of the grant, so it asks again, and must not be declined.
                _ => _ = self.connected.remove(&(incoming.peer, lane)),
            }
        } else if let (RpcKind::ConnectExtra(lane), Some((index, permit)), Ok(true)) =
            (incoming.kind, incoming.extra, is_sent)
        {
            let role = Role::Receiving(index);
            self.deliver(incoming.peer, lane, role, incoming.conn.socket, Some(permit));
        }
        None
    }

    fn reply(&mut self, peer: usize, kind: RpcKind, request: &[u8]) -> Vec<u8> {
        match kind {
            // If two ranks connect to each other at once, the lower rank's connection is kept.
            RpcKind::Connect(_) if self.peers.rank < peer && self.has_rpc(peer, kind) => vec![],
            RpcKind::Connect(lane) if !self.connected.insert((peer, lane)) => vec![],
            RpcKind::Connect(_) => {
                self.rpcs.retain(|rpc| (rpc.peer, rpc.kind) != (peer, kind));
                vec![1]
            }
            RpcKind::StatusQuery => {
                let snapshots: Vec<_> =
                    self.peers.local_peers().map(|it| StatusSnapshot::of(it.1)).collect();
                let failure =
                    self.peers.failure().map(|failure| ErrorDetail::encode(&failure, None));
                [bytemuck::cast_slice(&snapshots), &failure.unwrap_or_default()[..]].concat()
            }
            RpcKind::Inquiry => {
                self.control_plane.answer_inquiry.get().map_or(vec![], |answer| answer(request))
            }
            RpcKind::Interfaces => self.extras.describe_interfaces(),
            RpcKind::Probe | RpcKind::ConnectExtra(_) => vec![],
            RpcKind::Drain => {
                self.control_plane.data_sockets.buffer_input_from(peer);
                self.peers.wake();
                vec![]
            }
            RpcKind::FailureNotice => {
                self.peers.report(ErrorDetail::decode(request));
                vec![]
            }
        }
    }

    fn send_notices(&mut self) {
        let is_due = !self.has_sent_notices && self.peers.is_first_reporter();
        let Some(failure) = self.peers.failure().filter(|_| is_due) else { return };
        self.has_sent_notices = true;
        let distances = (0..).map(|power| 1 << power);
        for distance in distances.take_while(|&it| it < self.peers.topology.nodes().len()) {
            let ranks = node_after(&self.peers, distance).iter().take(NOTICES_PER_NODE);
            self.rpcs.extend(ranks.map(|&rank| Rpc::failure_notice(rank, &failure)));
        }
    }

    fn advance_rpcs(&mut self) {
        let mut notified = Vec::new();
        for rpc @ Rpc { peer, kind, started, .. } in mem::take(&mut self.rpcs) {
            match rpc.advance(|| self.control_plane.connector(peer, Purpose::Rpc(kind))) {
                Outcome::Pending(rpc) => {
                    self.note_connect_problem(&rpc);
                    self.rpcs.push(rpc);
                }
                Outcome::Answered { reply, socket } => match kind {
                    RpcKind::Connect(lane) => self.deliver_connection(peer, lane, socket),
                    RpcKind::StatusQuery => self.store_status_reply(peer, started, &reply),
                    RpcKind::Drain
                    | RpcKind::Inquiry
                    | RpcKind::Probe
                    | RpcKind::Interfaces
                    | RpcKind::ConnectExtra(_) => {}
                    RpcKind::FailureNotice => notified.push(self.peers.topology.node_of(peer)),
                },
                Outcome::Failed(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    self.note_refusal(peer, &error);
                    // The connection is retried until the watchdog finds that the peer has exited.
                    let is_wanted =
                        matches!(kind, RpcKind::Connect(_)) && self.peers.failure().is_none();
                    if is_wanted {
                        self.rpcs.push(Rpc::new(peer, kind, Vec::new()).delayed());
                    }
                }
                Outcome::Failed(error) if matches!(kind, RpcKind::Connect(_)) => {
                    self.fail(&format!("connect to rank {peer}"), error);
                }
                // Descriptors have run out, so this rank may not be able to answer a query either.
                Outcome::Failed(_) if kind == RpcKind::FailureNotice => {
                    let failure = self.peers.failure();
                    self.rpcs.extend(failure.map(|it| Rpc::failure_notice(peer, &it).delayed()));
                }
                Outcome::GivenUp if kind == RpcKind::StatusQuery => self.note_unanswered(peer),
                Outcome::Failed(_) | Outcome::GivenUp => {}
            }
        }
        let topology = &self.peers.topology;
        let is_notice = |it: &Rpc| it.kind == RpcKind::FailureNotice;
        self.rpcs.retain(|it| !(is_notice(it) && notified.contains(&topology.node_of(it.peer))));
        if self.has_sent_notices && !self.rpcs.iter().any(is_notice) {
            self.control_plane.has_broadcast_failure.store(true, Release);
        }
    }

    fn deliver_connection(&mut self, peer: usize, lane: Lane, socket: Socket) {
        self.connected.insert((peer, lane));
        self.deliver(peer, lane, Role::First, socket, None);
    }

    fn deliver(
        &mut self,
        peer: usize,
        lane: Lane,
        role: Role,
        socket: Socket,
        permit: Option<Permit>,
    ) {
        self.data_monitor.watch(&socket);
        let data_socket = self.control_plane.add_data_socket(peer, role, socket, permit);
        let mut state = self.control_plane.state();
        state.connect_problems.remove(&peer);
        state.connections.push(NewConnection { peer, lane, role, data_socket });
        self.control_plane.has_connections.store(true, Relaxed);
        drop(state);
        self.peers.wake();
    }

    fn store_status_reply(&mut self, peer: usize, asked: Instant, reply: &[u8]) {
        self.trusts_refusals = true;
        let ranks = self.peers.topology.local_peers(peer);
        let snapshot_bytes = size_of::<StatusSnapshot>();
        let Some((snapshots, failure)) = reply.split_at_checked(ranks.len() * snapshot_bytes)
        else {
            return;
        };
        // The failure goes first, since it may be why ranks have left.
        if !failure.is_empty() {
            self.peers.report(ErrorDetail::decode(failure));
            self.control_plane.wake_thread();
        }
        let mut state = self.control_plane.state();
        state.connect_problems.remove(&peer);
        for (&rank, bytes) in ranks.iter().zip(snapshots.chunks_exact(snapshot_bytes)) {
            let snapshot: StatusSnapshot = bytemuck::pod_read_unaligned(bytes);
            state.snapshots.insert(rank, (Instant::now(), snapshot));
            let peer_state = snapshot.state();
            let finished = snapshot.finished;
            match peer_state {
                PeerState::Alive if rank == peer => _ = state.exits.remove(&rank),
                PeerState::Alive => {}
                _ => _ = state.exits.insert(rank, PeerExit { rank, state: peer_state, finished }),
            }
        }
        self.data_monitor.note_reply(peer, asked);
        self.control_plane.state_changed.notify_all();
    }

    fn note_connect_problem(&mut self, rpc: &Rpc) {
        let Some((waited, failures)) = rpc.connect_problem() else { return };
        let rank = self.peers.rank;
        let peer = rpc.peer;
        let connect_problem = format!(
            "rank {rank} cannot connect to rank {peer} ({failures}); check that its host is up, and \
             {FIREWALL_ADVICE}"
        );
        // Warn now, since the operation's own timeout may be ten minutes away.
        if waited >= RPC_TIMEOUT && !mem::replace(&mut self.has_warned, true) {
            tracing::warn!("{connect_problem}");
        }
        self.control_plane.state().connect_problems.insert(peer, connect_problem);
    }

    /// A rank may exit, and its node then go silent before any query has been refused. No connection
    /// is left to time out then, so a call that needs the rank would wait for its whole timeout.
    fn note_unanswered(&mut self, rank: usize) {
        self.keepalive.watch(rank);
        if self.control_plane.view().lost.contains_key(&rank) {
            self.note_refusal(rank, &io::Error::other("its host no longer answers"));
        }
    }

    fn note_refusal(&mut self, rank: usize, error: &io::Error) {
        if !self.trusts_refusals || self.peers.status(rank).is_some() {
            return;
        }
        let mut state = self.control_plane.state();
        let finished = state.snapshots.get(&rank).map_or(0, |(_, snapshot)| snapshot.finished);
        state.exits.entry(rank).or_insert(PeerExit {
            rank,
            state: PeerState::Unreachable,
            finished,
        });
        // The rank's local peers know whether it left or died.
        if state.refusals.insert(rank, error.to_string()).is_none() {
            drop(state);
            self.data_monitor.note_refusal(rank, error);
            let local_peers = self.peers.topology.local_peers(rank).iter().copied();
            self.control_plane.query(local_peers.filter(|&other| other != rank).take(2));
        }
    }

    fn wake_if_ready(&self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready =
            epoll::wait(&self.control_plane.epoll_fd, &mut events, Some(&Timespec::default()));
        if ready.is_ok_and(|(ready, _)| !ready.is_empty()) {
            self.peers.wake();
        }
    }

    fn wait(&self) -> io::Result<bool> {
        let ControlPlane { waker, epoll_fd, .. } = &*self.control_plane;
        let mut fds = vec![waker.poll_fd(), PollFd::new(epoll_fd, PollFlags::IN)];
        fds.extend(self.keepalive.poll_fds());
        fds.extend(self.acceptor.iter().flat_map(Acceptor::poll_fds));
        fds.extend(self.incoming_rpcs.iter().map(|incoming| incoming.conn.poll_fd()));
        let rpcs = || self.rpcs.iter().chain(self.extras.rpcs());
        fds.extend(rpcs().flat_map(Rpc::poll_fds));
        let expiries = self.incoming_rpcs.iter().map(|incoming| incoming.expiry);
        let times = rpcs().filter_map(Rpc::wake_at).chain(self.keepalive.wake_at());
        poll_until(&mut fds, times.chain(self.data_monitor.wake_at()).chain(expiries).min())
    }

    fn fail(&self, action: &str, error: io::Error) {
        if let Err(error) = Err::<(), _>(error).context(action) {
            self.peers.report(error);
        }
        self.control_plane.wake_thread();
    }
}

/// The ranks of the node that is `distance` further on, in the ring of nodes.
fn node_after(peers: &Peers, distance: usize) -> &[usize] {
    let nodes = peers.topology.nodes();
    &nodes[(peers.topology.node_of(peers.rank) + distance) % nodes.len()]
}
