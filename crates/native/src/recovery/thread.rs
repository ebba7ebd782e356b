//! The recovery thread, which runs this rank's agreements.
//!
//! It goes on while the caller is creating a communicator or has given up waiting, and answers
//! ranks that have missed a decision.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use iccl_core::{Context, Error, lock};
use iccl_os::process::StopFlag;
use iccl_os::{Waker, poll_until};

use super::connections::Connections;
use super::session::Session;
use super::wire::{Message, SessionId};
use crate::control::{ControlPlane, Loss, View};
use crate::peers::Peers;
use crate::status::{PeerExit, PeerState};

/// How long the leader waits for the others to connect, before it connects to them.
const HEAD_START: Duration = Duration::from_millis(20);

/// During an agreement, local peers are checked and tried again at intervals of a tenth of its age,
/// within these bounds.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
const MAX_INTERVAL: Duration = Duration::from_millis(50);

/// What the callers share with the recovery thread.
pub(super) struct Shared {
    pub peers: Arc<Peers>,
    pub control_plane: Option<Arc<ControlPlane>>,
    pub waker: Arc<Waker>,
    pub state: Mutex<State>,
    pub state_changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub sessions: HashMap<SessionId, Session>,
    /// By goal, the number of agreements whose decision a caller has taken.
    pub finished: HashMap<u64, u64>,
    /// The thread's latest error, which the next caller returns.
    pub error: Option<Error>,
    /// An address of this node that has worked during a recovery.
    pub route: Option<IpAddr>,
}

pub(super) struct RecoveryThread {
    shared: Arc<Shared>,
    connections: Connections,
    /// By session, sender and topic, the messages of sessions that this rank has not begun.
    early: HashMap<(SessionId, usize, usize), Message>,
}

impl RecoveryThread {
    pub(super) fn new(shared: Arc<Shared>, connections: Connections) -> Self {
        Self { shared, connections, early: HashMap::new() }
    }

    pub(super) fn run(mut self, stop_flag: &StopFlag) {
        loop {
            self.shared.waker.reset();
            if stop_flag.is_set() {
                return;
            }
            let outcome = self.advance().and_then(|interval| {
                let mut fds = vec![self.shared.waker.poll_fd()];
                fds.extend(self.connections.poll_fds());
                poll_until(&mut fds, interval.map(|it| Instant::now() + it))
            });
            if let Err(error) = outcome.context("reach the other ranks") {
                lock(&self.shared.state).error = Some(error);
                self.shared.state_changed.notify_all();
                // Descriptors or memory have run out, and the program may free some.
                std::thread::park_timeout(MAX_INTERVAL);
            }
        }
    }

    /// Returns how long to sleep at most.
    fn advance(&mut self) -> io::Result<Option<Duration>> {
        // The view comes first, so that whatever a rank sent before it exited is received with it.
        let view = self.view();
        let messages = self.connections.receive()?;
        let mut state = lock(&self.shared.state);
        let State { sessions, finished, error, route } = &mut *state;
        let early = std::mem::take(&mut self.early).into_iter().map(|(key, it)| (key.1, it));
        for (sender, message) in early.chain(messages) {
            let id = message.session;
            let key = (id, sender, message.body.topic());
            if let Some(session) = sessions.get_mut(&id) {
                session.receive(sender, message);
            } else if finished.get(&id.goal).is_none_or(|&count| count <= id.number)
                && self.early.get(&key).is_none_or(|it| it.version < message.version)
            {
                self.early.insert(key, message);
            }
        }

        let rank = self.shared.peers.rank;
        let (mut contacts, mut watched) = (BTreeSet::new(), BTreeSet::new());
        let mut interval = None;
        for session in sessions.values_mut().filter(|it| !it.agreement.report().is_settled) {
            session.step(&view);
            watched.extend(session.agreement.doubted());
            if session.agreement.is_active() {
                let age = session.started.elapsed();
                let ranks = session.agreement.contacts();
                contacts.extend(ranks.iter().filter(|&&peer| peer < rank || age >= HEAD_START));
                session.recipients.extend(ranks);
                let own = (age / 10).clamp(MIN_INTERVAL, MAX_INTERVAL);
                interval = Some(own.min(interval.unwrap_or(own)));
            }
        }
        if let Some(control_plane) = &self.shared.control_plane {
            control_plane.watch(watched.union(&contacts).copied());
        }
        self.connections.connect(contacts, interval.unwrap_or_default())?;
        // A caller may exit as soon as it sees the outcome, so that is sent first.
        self.connections.send(sessions);
        (*error, *route) = (None, self.connections.route);
        self.shared.state_changed.notify_all();
        Ok(interval)
    }

    fn view(&self) -> View {
        let mut view = View::default();
        if let Some(control_plane) = &self.shared.control_plane {
            view = control_plane.view();
            // Status queries may have found more.
            for PeerExit { rank, state, .. } in control_plane.exits() {
                if state == PeerState::Unreachable {
                    view.suspects.insert(rank);
                } else {
                    view.note_loss(rank, Loss::Relayed);
                }
            }
        }
        let exited = self.shared.peers.local_peers().filter(|it| it.1.state() != PeerState::Alive);
        view.lost.extend(exited.map(|(rank, _)| (rank, Loss::Exited)));
        view
    }
}
