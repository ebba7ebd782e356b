//! Recovery and shrink, which create a communicator without using the old one's transports.
//!
//! Either all of its ranks get the new communicator or none does, whatever fails meanwhile. The
//! protocol is in `agreement`. The recovery `thread` runs it over `connections` of its own, in a
//! `session` for each new communicator. This module has the caller's part, which is to create
//! communicators until one is decided.

mod agreement;
mod connections;
mod errors;
mod session;
#[cfg(test)]
mod simulation;
mod thread;
mod wire;

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use iccl_bootstrap::{Bootstrap, Key, Oob, OobSlot};
use iccl_core::clock::Deadline;
use iccl_core::{Context, Error, ErrorDetail, ErrorKind, Result, lock};
use iccl_os::Waker;
use iccl_os::process::StoppableThread;

use self::agreement::{Agreement, Ballot, Proposal};
use self::connections::Connections;
use self::session::Session;
use self::thread::{RecoveryThread, Shared};
use self::wire::SessionId;
use crate::control::ControlHandle;
use crate::init::Resources;
use crate::inspect::Registration;
use crate::monitor::PeerMonitor;

/// How long a rank that has the decision stays for the others to get it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the ranks want of the new communicator.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    /// It has all ranks that are not lost.
    Recover,
    /// It has exactly these ranks, which are in ascending order.
    Shrink(&'a [usize]),
}

impl Goal<'_> {
    /// The name of the call, and the ranks that may take part, of `size` in all.
    fn name_and_members(self, size: usize) -> (&'static str, Vec<usize>) {
        match self {
            Self::Recover => ("recover", Vec::from_iter(0..size)),
            Self::Shrink(members) => ("shrink", members.into()),
        }
    }
}

/// The outcome of a recovery.
pub struct Recovered<T> {
    /// The new communicator.
    pub communicator: T,
    /// The ranks of the old communicator that it leaves out, in ascending order.
    pub lost: Vec<usize>,
    /// The number of collectives that all its ranks had completed in the old communicator.
    pub completed: u64,
}

/// The communicators that a recovery or a shrink had created when it returned an error. The other
/// ranks may yet decide on one, and the next call then returns it.
pub struct Tentative<T>(Mutex<HashMap<SessionId, (Ballot, T)>>);

impl<T> Default for Tentative<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// A communicator's recovery thread, which ends when this is dropped.
pub(crate) struct Recovery {
    shared: Arc<Shared>,
    thread: StoppableThread,
    key: Key,
    route: Option<IpAddr>,
}

impl Recovery {
    /// Starts the thread for the communicator that has `key`.
    pub(crate) fn start(resources: &Resources, key: &Key) -> Result<Self> {
        let key = key.derive("recovery", &[]);
        let peers = Arc::clone(&resources.progress.peers);
        let control_plane = resources.control_handle.as_ref().map(ControlHandle::control_plane);
        let waker = Arc::new(Waker::new().context("create an event")?);
        let connections = Connections::new(Arc::clone(&peers), control_plane.clone(), key)?;
        if let Some(control_plane) = &control_plane {
            control_plane.set_recovery_waker(Arc::clone(&waker));
        }
        let (state, state_changed) = Default::default();
        let shared = Arc::new(Shared { peers, control_plane, waker, state, state_changed });
        let work = RecoveryThread::new(Arc::clone(&shared), connections);
        let thread = StoppableThread::spawn("iccl-recovery", |stop_flag| work.run(stop_flag))?;
        Ok(Self { shared, thread, key, route: resources.route })
    }

    /// Agrees with the other ranks on a new communicator, of which `create` makes this rank's part.
    /// After an error, another call with the same goal continues the same agreement.
    pub(crate) fn agree<T>(
        &self,
        goal: Goal<'_>,
        completed: u64,
        timeout: Duration,
        tentative: &Tentative<T>,
        create: impl FnMut(Bootstrap<'_>) -> Result<T>,
    ) -> Result<Recovered<T>> {
        let Shared { peers, control_plane, .. } = &*self.shared;
        let (name, members) = goal.name_and_members(peers.size());
        let _registration = Registration::recovery(Arc::clone(peers), name, members)?;
        let id = self.enter(goal, completed)?;
        let monitor = PeerMonitor::new(Arc::clone(peers), control_plane.clone());
        let deadline = Deadline::after(timeout);
        let mut call = Call { recovery: self, id, goal, monitor, has_queried_all: false, deadline };
        let mut created = lock(&tentative.0).remove(&id);
        let decision = call.decide(&mut created, create);
        let Proposal { id: decided, lost, completed } = match decision {
            Ok(decision) => decision,
            Err(error) => {
                lock(&tentative.0).extend(created.map(|created| (id, created)));
                return Err(error);
            }
        };
        let created = created.filter(|(id, _)| *id == decided);
        let (_, communicator) = created.ok_or_else(|| errors::evicted(peers.rank))?;
        let mut state = lock(&self.shared.state);
        state.finished.insert(id.goal, id.number + 1);
        // All ranks have taken part in this session, so none needs an earlier one.
        state.sessions.retain(|other, _| other.goal != id.goal || other.number >= id.number);
        drop(state);
        Ok(Recovered { communicator, lost, completed })
    }

    fn enter(&self, goal: Goal<'_>, completed: u64) -> Result<SessionId> {
        let peers = &self.shared.peers;
        let (name, members) = goal.name_and_members(peers.size());
        let may_lose = matches!(goal, Goal::Recover);
        let goal = self.key.derive(name, bytemuck::cast_slice(&members)).fingerprint();
        let mut state = lock(&self.shared.state);
        let id = SessionId { goal, number: state.finished.get(&goal).copied().unwrap_or(0) };
        let reject = |rule: &str| Err(ErrorDetail::Usage(rule.into()).into());
        if may_lose && id.number > 0 {
            return reject("this communicator has already been recovered; use the new one");
        }
        let session = state.sessions.entry(id).or_insert_with(|| {
            Session::new(id, peers.rank, Agreement::new(peers.rank, members, may_lose))
        });
        if session.agreement.report().completed.is_some() {
            return reject(&format!("another thread is already in this {name}"));
        }
        session.agreement.enter(completed);
        self.shared.waker.wake();
        Ok(id)
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        self.thread.stop(|| self.shared.waker.wake());
    }
}

/// One call of [`Recovery::agree`], which leaves the agreement when it is dropped.
struct Call<'a> {
    recovery: &'a Recovery,
    id: SessionId,
    goal: Goal<'a>,
    monitor: PeerMonitor,
    has_queried_all: bool,
    deadline: Deadline,
}

enum Task {
    Create { proposal: Proposal, members: Vec<usize> },
    Finish(Proposal),
}

impl Call<'_> {
    /// Creates each communicator that is proposed, and returns the one that is decided.
    fn decide<T>(
        &mut self,
        created: &mut Option<(Ballot, T)>,
        mut create: impl FnMut(Bootstrap<'_>) -> Result<T>,
    ) -> Result<Proposal> {
        let mut failed_with = None;
        loop {
            let (proposal, members) = match self.next_task()? {
                Task::Create { proposal, members } => (proposal, members),
                Task::Finish(decision) => {
                    self.deadline = Deadline::after(SETTLE_TIMEOUT);
                    _ = self.wait(|it, _| it.agreement.report().is_settled.then_some(()));
                    return Ok(decision);
                }
            };
            *created = None;
            let outcome = create(self.bootstrap(proposal.id, &members));
            // Once this rank has reported its failure, the others are no longer where they were.
            let timeout =
                (outcome.is_err() && self.deadline.has_passed()).then(|| self.timed_out());
            self.update(|it| it.agreement.finish_creating(proposal.id, outcome.is_ok()));
            match outcome {
                Ok(communicator) => *created = Some((proposal.id, communicator)),
                Err(error) => {
                    timeout.map_or(Ok(()), Err)?;
                    // A death can cause any kind of error, but then the next members differ.
                    if !is_transient(&error)
                        && failed_with.replace(proposal.lost.clone()) == Some(proposal.lost)
                    {
                        return Err(errors::not_created(&error, &members));
                    }
                }
            }
        }
    }

    fn next_task(&mut self) -> Result<Task> {
        let goal = self.goal;
        self.wait(|Session { agreement, .. }, monitor| {
            if let Some(decision) = &agreement.report().decision {
                Some(Ok(Task::Finish(decision.clone())))
            } else if agreement.is_blocked() {
                Some(Err(errors::blocked(monitor, goal, agreement)))
            } else {
                let proposal = agreement.to_create()?.clone();
                let mut members = agreement.members().to_vec();
                members.retain(|rank| proposal.lost.binary_search(rank).is_err());
                Some(Ok(Task::Create { proposal, members }))
            }
        })?
    }

    fn bootstrap<'a>(&'a mut self, id: Ballot, members: &'a [usize]) -> Bootstrap<'a> {
        let name = [self.id.goal, self.id.number, id.round, id.leader as u64];
        Bootstrap {
            rank: members.partition_point(|&member| member < self.monitor.peers.rank),
            size: members.len(),
            key: self.recovery.key.derive("child", bytemuck::bytes_of(&name)),
            oob: Box::new(LeaderOob { call: self, proposal: id, members, round: 0 }),
        }
    }

    /// Blocks until `poll` returns a value, or fails at the deadline.
    fn wait<T>(
        &mut self,
        mut poll: impl FnMut(&mut Session, &PeerMonitor) -> Option<T>,
    ) -> Result<T> {
        let shared = &self.recovery.shared;
        let mut state = lock(&shared.state);
        loop {
            let session = state.sessions.get_mut(&self.id);
            if let Some(value) = session.and_then(|session| poll(session, &self.monitor)) {
                return Ok(value);
            }
            state.error.take().map_or(Ok(()), Err)?;
            if self.deadline.has_passed() {
                drop(state);
                return Err(self.timed_out());
            }
            // A shrink must fail soon after a death, even if the leader is not there to notice it.
            if matches!(self.goal, Goal::Shrink(_))
                && self.monitor.query_if_due(&[], self.deadline.waited())
                && !mem::replace(&mut self.has_queried_all, true)
            {
                self.monitor.query_all();
            }
            let woken = shared.state_changed.wait_timeout(state, self.deadline.next_sleep());
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let shared = &self.recovery.shared;
        let value = lock(&shared.state).sessions.get_mut(&self.id).map(change);
        shared.waker.wake();
        value
    }

    fn timed_out(&self) -> Error {
        let awaited = self.update(|it| it.awaited()).unwrap_or_default();
        errors::timed_out(&self.monitor, self.goal, awaited, self.deadline.waited())
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.update(|it| it.agreement.leave());
    }
}

/// Whether creating a communicator failed only because of what happened to another rank.
fn is_transient(error: &Error) -> bool {
    use ErrorKind::{Aborted, Network, PeerLost, Timeout};
    matches!(error.kind(), Aborted | Network | PeerLost | Timeout)
}

/// The all-gather of a new communicator's bootstrap, which goes through the leader.
struct LeaderOob<'a, 'b> {
    call: &'a mut Call<'b>,
    proposal: Ballot,
    members: &'a [usize],
    round: u64,
}

impl Oob for LeaderOob<'_, '_> {
    // The call has a deadline of its own.
    fn allgather(&mut self, mine: &OobSlot, _: &Deadline) -> Result<Vec<OobSlot>> {
        self.round += 1;
        let Self { proposal, members, round, .. } = *self;
        self.call.update(|it| it.contribute(proposal, round, *mine));
        let slots = self.call.wait(|session, _| match session.agreement.to_create() {
            Some(it) if it.id == proposal => session.gathered(proposal, round, members).map(Some),
            _ => Some(None),
        });
        self.call.recovery.shared.waker.wake();
        slots?.ok_or_else(|| ErrorDetail::Aborted { rank: 0 }.into())
    }

    // The link of the old communicator's route may be the one that has failed.
    fn route(&self) -> Option<IpAddr> {
        let recovery = self.call.recovery;
        lock(&recovery.shared.state).route.or(recovery.route)
    }
}
