//! The communicators of this process, and the facts that it gives about them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use iccl_core::{Result, lock};
use iccl_os::process::{ForkGuard, PerProcess};
use slab::Slab;

use super::facts::{CommunicatorFacts, Facts, Process, RankFacts, StartUp, State};
use super::protocol::{self, Request};
use super::server::Server;
use super::warning;
use crate::control::ControlPlane;
use crate::peers::{CommunicatorId, Peers};
use crate::status::{
    PeerState, Position, ProcessId, ProcessTag, RankRanges, StatusSnapshot, WaitKind, WaitRecord,
};

#[derive(Default)]
struct Registry {
    entries: Slab<Entry>,
    /// This and the server last for as long as there are entries.
    tag: ProcessTag,
    server: Option<Server>,
    communicators_created: u64,
}

#[derive(Clone)]
enum Entry {
    StartUp { rank: usize, size: usize, since: Instant },
    Communicator(Membership),
    Recovery { peers: Arc<Peers>, call: &'static str, ranks: Vec<usize>, since: Instant },
}

/// One of this process's ranks.
#[derive(Clone)]
pub(super) struct Membership {
    pub peers: Arc<Peers>,
    pub control_plane: Option<Arc<ControlPlane>>,
    order: u64,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
    lock(REGISTRY.get())
}

/// Shows a rank in status reports for as long as this exists. The first of a process starts the
/// status thread, and the last ends it.
pub struct Registration {
    key: usize,
    fork_guard: ForkGuard,
}

impl Registration {
    /// Shows that this process is creating a communicator, as `rank` of `size`.
    pub fn start_up(rank: usize, size: usize) -> Result<Self> {
        Self::new(Entry::StartUp { rank, size, since: Instant::now() })
    }

    /// Shows that a rank is in `call`, which is a recovery or a shrink of `ranks`.
    pub(crate) fn recovery(
        peers: Arc<Peers>,
        call: &'static str,
        ranks: Vec<usize>,
    ) -> Result<Self> {
        Self::new(Entry::Recovery { peers, call, ranks, since: Instant::now() })
    }

    fn new(entry: Entry) -> Result<Self> {
        let mut registry = registry();
        if registry.entries.is_empty() {
            // With a new name each time, nobody can have taken the socket's name meanwhile.
            registry.tag = ProcessTag::new()?;
            // A job that cannot be asked is better than no job.
            registry.server = Server::start(registry.tag)
                .inspect_err(|error| tracing::info!(%error, "icclrun --status will not work"))
                .ok();
        }
        Ok(Self { key: registry.entries.insert(entry), fork_guard: ForkGuard::current() })
    }

    /// Turns a start-up into the communicator that it has created.
    pub(crate) fn complete(&self, peers: Arc<Peers>, control_plane: Option<Arc<ControlPlane>>) {
        if let Some(control_plane) = &control_plane {
            control_plane.answer_inquiries_with(answer_inquiry);
        }
        let mut registry = registry();
        let order = registry.communicators_created;
        registry.communicators_created += 1;
        registry.entries[self.key] =
            Entry::Communicator(Membership { peers, control_plane, order });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.fork_guard.is_forked_child() {
            return;
        }
        let mut registry = registry();
        registry.entries.remove(self.key);
        let is_last = registry.entries.is_empty();
        let server = registry.server.take_if(|_| is_last);
        // The status thread may need the lock before it can end.
        drop(registry);
        drop(server);
    }
}

/// The tag of this process, which stays the same while it has a [`Registration`].
pub(crate) fn process_tag() -> ProcessTag {
    registry().tag
}

/// Makes the status thread look for a stall warning to log. Returns whether it will.
pub(super) fn wake_server() -> bool {
    registry().server.as_ref().is_some_and(Server::wake)
}

/// This process's ranks, oldest first.
pub(super) fn memberships() -> Vec<Membership> {
    let mut all = Vec::from_iter(registry().entries.iter().filter_map(|(_, entry)| match entry {
        Entry::Communicator(membership) => Some(membership.clone()),
        _ => None,
    }));
    all.sort_by_key(|membership| membership.order);
    all
}

/// The reply to a request from another node.
fn answer_inquiry(request: &[u8]) -> Vec<u8> {
    match protocol::decode(request) {
        Some(Request::Describe { known, warner }) => protocol::encode(&describe(&known, warner)),
        _ => Vec::new(),
    }
}

/// The reply to [`Request::Describe`].
pub(super) fn describe(known: &[CommunicatorId], warner: Option<ProcessId>) -> Facts {
    let (tag, entries) = {
        let registry = registry();
        (registry.tag, Vec::from_iter(registry.entries.iter().map(|(_, entry)| entry.clone())))
    };
    if let Some(warner) = warner {
        warning::note_other(warner, tag.id());
    }
    let mut own = Process::here(tag.pid, State::Running);
    own.is_warning = warning::is_pending();
    let mut description = Description { known, facts: Facts::default(), states: HashMap::new() };
    for entry in &entries {
        match entry {
            // Both the bootstrap and the rest of a start-up register it, in that order.
            &Entry::StartUp { rank, size, since } => {
                if !own.start_ups.iter().any(|it| (it.rank, it.size) == (rank, size)) {
                    own.start_ups.push(StartUp { rank, size, elapsed: since.elapsed() });
                }
            }
            Entry::Communicator(membership) => description.add(membership, &entries),
            Entry::Recovery { .. } => {}
        }
    }
    description.facts.add_process(tag.id(), own);
    description.facts
}

struct Description<'a> {
    known: &'a [CommunicatorId],
    facts: Facts,
    /// What `/proc` has said about each local peer, or `None` for one that runs.
    states: HashMap<ProcessId, Option<State>>,
}

impl Description<'_> {
    fn add(&mut self, Membership { peers, order, .. }: &Membership, entries: &[Entry]) {
        let id = peers.communicator_id();
        let mut communicator = self
            .facts
            .communicators
            .remove(&id)
            .unwrap_or_else(|| CommunicatorFacts { order: *order, ..Default::default() });
        if communicator.members.is_empty() && self.known.binary_search(&id).is_err() {
            for rank in 0..peers.size() {
                communicator.members.push(peers.process_tag(rank).id());
                self.add_process(peers, rank, State::Unknown);
            }
        }
        communicator.failure = peers.failure().map(|failure| failure.to_string());
        for (rank, status) in peers.local_peers() {
            let peer_state = status.state();
            let is_own = rank == peers.rank;
            let state = match peer_state {
                PeerState::Died => Some(State::Dead),
                PeerState::Alive if is_own => Some(State::Running),
                PeerState::Alive => self.state_unless_running(peers.process_tag(rank)),
                _ => Some(State::Unknown),
            };
            // A peer that runs answers for itself.
            let Some(state) = state else { continue };
            self.add_process(peers, rank, state);
            if is_own || !communicator.ranks.contains_key(&rank) {
                let position = Position::of(&StatusSnapshot::of(status));
                let waits = is_own.then(|| own_waits(peers, &position, entries));
                let has_left = peer_state == PeerState::Left;
                communicator.ranks.insert(rank, RankFacts { has_left, position, waits });
            }
        }
        self.facts.communicators.insert(id, communicator);
    }

    fn add_process(&mut self, peers: &Peers, rank: usize, state: State) {
        let tag = peers.process_tag(rank);
        if self.facts.processes.contains_key(&tag.id()) {
            self.facts.note_state(tag.id(), state);
        } else {
            self.facts.add_process(tag.id(), Process::new(peers.hostname(rank), tag.pid, state));
        }
    }

    fn state_unless_running(&mut self, tag: ProcessTag) -> Option<State> {
        let read = || tag.stat().map_or(Some(State::Unknown), |stat| State::if_stopped(&stat));
        *self.states.entry(tag.id()).or_insert_with(read)
    }
}

fn own_waits(own: &Arc<Peers>, position: &Position, entries: &[Entry]) -> Vec<WaitRecord> {
    let mut waits = if own.failure().is_none() { own.waits.current() } else { Vec::new() };
    waits.retain(|wait| !matches!(wait.kind, WaitKind::Collective(seq) if seq < position.finished));
    waits.extend(entries.iter().filter_map(|entry| match entry {
        Entry::Recovery { peers, call, ranks, since } if Arc::ptr_eq(peers, own) => {
            let (call, peers) = ((*call).into(), RankRanges::of(ranks));
            Some(WaitRecord { kind: WaitKind::Recovery, call, peers, waited: since.elapsed() })
        }
        _ => None,
    }));
    waits
}
