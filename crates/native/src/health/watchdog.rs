//! The watchdog, which fails operations that have timed out or that depend on a lost peer.
//!
//! It has no thread. Whichever thread polls the engine runs [`Watchdog::check`].

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_core::clock::MAX_GAP;
use iccl_core::transport::{LANES, Lane};
use iccl_core::{CallTimeout, Error, Result, Settings};

use crate::batches::{BatchId, Batches, Queue};
use crate::coll::{Collectives, OldestCollective};
use crate::control::ControlPlane;
use crate::monitor::PeerMonitor;
use crate::p2p::{PointToPoint, Waiting};
use crate::peers::Peers;
use crate::status::{Call, PeerExit, PeerState, WaitKind, Waiter};
use crate::timers::StallTimer;
use crate::transport::Transports;

/// The minimum time between two checks.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// How long the network gets to deliver an exited rank's last messages, and the notice of its
/// failure.
pub(crate) const DRAIN_GRACE: Duration = Duration::from_millis(200);

/// How long before a timeout all nodes are queried, so that the error can say where every rank is.
const QUERY_LEAD_TIME: Duration = Duration::from_millis(500);

pub(crate) struct Watchdog {
    pub(super) monitor: PeerMonitor,
    /// The timeout of calls that have none of their own.
    pub(super) timeout: Duration,
    pub(super) stall_warning: Duration,
    /// The rank that the oldest collective was waiting for at the last check, and the bytes
    /// received from it.
    received: Option<(usize, u64)>,
    lowered_at: Option<Instant>,
    last_check: Instant,
    /// The ranks that had exited at the last check.
    exited: BTreeMap<usize, ExitedPeer>,
}

struct ExitedPeer {
    exit: PeerExit,
    since: Instant,
    /// By lane, whether all that the rank sent had arrived by the last check, and so has been
    /// polled.
    is_drained: [bool; LANES],
}

impl Watchdog {
    pub(crate) fn new(
        peers: Arc<Peers>,
        control_plane: Option<Arc<ControlPlane>>,
        settings: &Settings,
    ) -> Self {
        let monitor = PeerMonitor::new(peers, control_plane);
        Self {
            monitor,
            timeout: settings.timeout,
            stall_warning: settings.stall_warning,
            received: None,
            lowered_at: None,
            last_check: Instant::now(),
            exited: BTreeMap::new(),
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// `is_waiting` tells whether some call may be in flight.
    pub(crate) fn set_timeout(&mut self, timeout: Duration, is_waiting: bool) {
        if is_waiting && timeout < self.timeout && self.may_time_out() {
            self.monitor.query_all();
            self.lowered_at = Some(Instant::now());
        }
        self.timeout = timeout;
    }

    /// Whether an overdue call may fail now. If the timeout has just been lowered, it first needs
    /// time to query the other ranks, or it would blame the wrong one.
    pub(super) fn may_time_out(&self) -> bool {
        self.lowered_at.is_none_or(|at| at.elapsed() >= query_lead_time(self.timeout))
    }

    #[inline]
    pub(crate) fn monitor(&self) -> &PeerMonitor {
        &self.monitor
    }

    /// Reports `error` to every rank, and returns this node's first failure.
    pub(crate) fn report(&self, error: Error) -> Error {
        let first = self.monitor.peers.report(error);
        if let Some(control_plane) = &self.monitor.control_plane {
            control_plane.wake_thread();
        }
        first
    }

    /// Fails if a rank has died. This is for a communicator with no call in flight.
    pub(crate) fn check_deaths(&self) -> Result<()> {
        let death = self.monitor.exits().into_iter().find(|it| it.state == PeerState::Died);
        death.map_or(Ok(()), |death| Err(self.monitor.peer_lost_error(death, "")))
    }

    /// Fails if a call in flight has timed out or can no longer finish. The calls must be polled
    /// between two checks.
    pub(crate) fn check(
        &mut self,
        collectives: &mut Collectives,
        p2p: &mut PointToPoint,
        batches: &mut Batches,
        transports: &mut Transports,
    ) -> Result<()> {
        let now = Instant::now();
        let gap = (now - self.last_check).min(MAX_GAP);
        if gap < CHECK_INTERVAL {
            return Ok(());
        }
        self.last_check = now;

        let mut waits = Vec::new();
        if let Some(oldest) = collectives.oldest() {
            let peer = oldest.awaited;
            if let Some(waited) = self.check_collective(oldest, gap, transports)? {
                waits.push((waited, peer));
            }
        }
        let in_collective = !waits.is_empty();
        // With no collective to say which ranks are needed, any death is a failure. But data from
        // dead ranks is received first, as long as no call waits for anything else.
        let death = self.dead().next().filter(|_| collectives.oldest().is_none());
        if let Some(death) = death
            && !self.has_data_from_dead_peers(p2p, transports)?
        {
            return Err(self.monitor.peer_lost_error(death.exit, ""));
        }
        // A peer's death must be detected even if no caller waits, so every stall leads to queries.
        let mut stalls = waits.clone();
        let mut awaited = BTreeSet::new();
        let mut overdue = None;
        for batch in batches.take_awaited() {
            let timeout = CallTimeout::resolve(batches.message_timeout(batch), self.timeout);
            let watched = batches.check_watchers(batch, timeout);
            let (queues, wait) = batches.in_flight(batch);
            let progress_counts = queues.iter().map(|&queue| p2p.progress_count(queue)).sum();
            let waited = wait.measure((progress_counts, queues.len()), watched.waited);
            let is_timed = !queues.is_empty() && (wait.is_blocked() || !watched.has_deadline);
            if is_timed && waited.end >= timeout && self.may_time_out() {
                overdue = overdue.or(Some((batch, waited.end, timeout)));
            }
            self.note_stall(Waiter::Batch(batch.slot()), WaitKind::Message, waited.end, || {
                describe_batch(batch, &queues, p2p)
            });
            waits.extend(queues.iter().map(|queue| (waited.end, queue.peer)));
            self.query_all_if_due(waited, timeout);
            awaited.extend(queues);
        }
        for waiting @ Waiting { queue, .. } in p2p.waiting() {
            let Some(stalled) = p2p.stall(queue).extend(gap) else { continue };
            if let Some(death) = death.filter(|_| !self.is_arriving(queue)) {
                return Err(self.monitor.peer_lost_error(death.exit, ""));
            }
            self.check_peer(&waiting, awaited.contains(&queue), p2p)?;
            stalls.push((stalled, queue.peer));
        }
        if let Some((batch, waited, timeout)) = overdue {
            self.time_out(batch, waited, timeout, p2p, transports)?;
        }
        self.monitor
            .own_status()
            .publish_activity(waits.into_iter().max().and_then(|(_, peer)| peer));
        let longest = stalls.iter().map(|&(stalled, _)| stalled).max().unwrap_or_default();
        let peers: Vec<_> = stalls.into_iter().filter_map(|(_, peer)| peer).collect();
        // Ranks whose calls mismatch may all be waiting, with no message to reveal it.
        if self.monitor.query_if_due(&peers, longest) && in_collective {
            self.monitor.compare_calls(0..self.monitor.peers.size())?;
        }
        self.note_exits(transports, now);
        Ok(())
    }

    /// Returns how long the collective has been stalled, or `None` if it has just made progress.
    fn check_collective(
        &mut self,
        OldestCollective { call, awaited, timeout, stall }: OldestCollective<'_>,
        gap: Duration,
        transports: &Transports,
    ) -> Result<Option<Duration>> {
        // On a slow network, receiving part of a chunk is progress too.
        let received =
            awaited.map(|peer| (peer, transports.bytes_received(Lane::Collective, peer)));
        if let (Some(before), Some(now)) = (mem::replace(&mut self.received, received), received)
            && before.0 == now.0
            && before.1 < now.1
        {
            *stall = StallTimer::default();
        }
        let Some(mut waited) = stall.extend(gap) else {
            self.monitor.own_status().publish_progress(call.seq);
            return Ok(None);
        };
        self.check_members(call, awaited)?;
        let timeout = CallTimeout::resolve(timeout, self.timeout);
        let ahead = query_lead_time(timeout);
        if waited >= timeout && self.may_time_out() {
            self.monitor.compare_calls(0..self.monitor.peers.size())?;
            // This rank may be waiting for its turn while other ranks still make progress.
            let idle = self.monitor.time_since_progress(call.seq);
            waited = idle
                .filter(|&idle| idle < timeout - ahead)
                .ok_or_else(|| self.monitor.collective_timeout(call, awaited, waited, 2 * ahead))?;
            stall.limit_to(waited);
        }
        self.note_stall(Waiter::Collectives, WaitKind::Collective(call.seq), waited, || {
            Some((call.to_string(), Vec::new()))
        });
        self.query_all_if_due(waited.saturating_sub(gap)..waited, timeout);
        Ok(Some(waited))
    }

    fn dead(&self) -> impl Iterator<Item = &ExitedPeer> {
        self.exited.values().filter(|exited| exited.exit.state == PeerState::Died)
    }

    /// Whether a dead rank has sent something that this one has not received.
    fn has_data_from_dead_peers(
        &self,
        p2p: &PointToPoint,
        transports: &mut Transports,
    ) -> Result<bool> {
        for ExitedPeer { exit, is_drained, .. } in self.dead() {
            if exit.finished > self.monitor.own_status().finished()
                || !is_drained[Lane::PointToPoint as usize]
                || p2p.has_unreceived(exit.rank, transports)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `queue` has receives for which a dead rank's data may still be on the network.
    fn is_arriving(&self, queue: Queue) -> bool {
        let may_send = |exited: &ExitedPeer| {
            !exited.is_drained[Lane::PointToPoint as usize]
                && queue.peer.is_none_or(|peer| peer == exited.exit.rank)
        };
        !queue.is_send && self.dead().any(may_send)
    }

    /// Queries all nodes if a wait has just come close to its timeout.
    fn query_all_if_due(&self, waited: Range<Duration>, timeout: Duration) {
        if waited.contains(&(timeout - query_lead_time(timeout))) {
            self.monitor.query_all();
        }
    }

    fn note_exits(&mut self, transports: &Transports, now: Instant) {
        let before = mem::take(&mut self.exited);
        for exit @ PeerExit { rank, .. } in self.monitor.exits() {
            let since = before.get(&rank).map_or(now, |exited| exited.since);
            let is_drained = [Lane::Collective, Lane::PointToPoint].map(|lane| {
                !transports.is_remote(rank)
                    || (now - since >= DRAIN_GRACE && !transports.has_incoming(lane, rank))
            });
            self.exited.insert(rank, ExitedPeer { exit, since, is_drained });
        }
    }

    /// Fails if a rank has exited before it did its part in `call`.
    fn check_members(&self, call: Call, awaited: Option<usize>) -> Result<()> {
        let needed = self.exited.values().filter(|ExitedPeer { exit, is_drained, .. }| {
            let is_awaited = awaited == Some(exit.rank);
            exit.finished <= call.seq
                && (exit.state != PeerState::Unreachable
                    || (is_awaited && is_drained[Lane::Collective as usize]))
        });
        // A rank that leaves may only be reacting to one that died.
        if let Some(exited) = needed.min_by_key(|exited| exited.exit.state != PeerState::Died) {
            self.monitor.compare_calls(0..self.monitor.peers.size())?;
            return Err(self
                .monitor
                .peer_lost_error(exited.exit, &format!(" before it finished {call}")));
        }
        Ok(())
    }

    /// Fails if a stalled queue needs a rank that has exited.
    fn check_peer(&self, waiting: &Waiting, is_awaited: bool, p2p: &PointToPoint) -> Result<()> {
        let &Waiting { queue, is_unmatched } = waiting;
        // A program may exit without sending a message for which a receive has been posted.
        let matters = |exited: &&ExitedPeer| {
            is_awaited || !is_unmatched || exited.exit.state != PeerState::Left
        };
        if let Some(exited) = self.exited_peer(queue.peer).filter(matters)
            && let Some((_, op)) = p2p.find(|it, _| it == queue)
        {
            let when = format!(" while rank {} was in {}", self.monitor.peers.rank, op.describe());
            return Err(self.monitor.peer_lost_error(exited.exit, &when));
        }
        Ok(())
    }

    /// The exit because of which nothing more can come from `peer`, or from any other rank.
    fn exited_peer(&self, peer: Option<usize>) -> Option<&ExitedPeer> {
        // What a rank sent before it exited is still delivered.
        let is_drained = |exited: &ExitedPeer| exited.is_drained[Lane::PointToPoint as usize];
        match peer {
            Some(peer) => self.exited.get(&peer).filter(|exited| is_drained(exited)),
            None if self.exited.len() + 1 == self.monitor.peers.size()
                && self.exited.values().all(is_drained) =>
            {
                self.exited.values().min_by_key(|exited| exited.exit.state == PeerState::Left)
            }
            None => None,
        }
    }

    /// Watches the ranks for a non-blocking probe that has found nothing from `peer`, as for a
    /// receive that nobody waits for. The program may be repeating it in place of a wait.
    pub(crate) fn check_probe(&mut self, peer: Option<usize>) -> Result<()> {
        self.monitor.query_if_due(peer.as_slice(), Duration::MAX);
        let is_arriving = self.is_arriving(Queue { peer, is_send: false });
        let lost = self.dead().next().filter(|_| !is_arriving).or_else(|| self.exited_peer(peer));
        match lost.filter(|exited| exited.exit.state != PeerState::Left) {
            Some(exited) => Err(self.monitor.peer_lost_error(exited.exit, "")),
            None => Ok(()),
        }
    }

    /// Returns the timeout error for an unfinished message of `batch`.
    fn time_out(
        &self,
        batch: BatchId,
        waited: Duration,
        timeout: Duration,
        p2p: &PointToPoint,
        transports: &mut Transports,
    ) -> Result<()> {
        let Some((queue, op)) = p2p.find(|_, it| it == batch) else { return Ok(()) };
        let advice = if queue.is_send {
            "check that it posts the matching receive; ranks that send to each other before \
                 they receive must do so in a group"
        } else {
            "check that the matching send is made, with this tag"
        };
        let mut facts = p2p.near_misses(batch, transports);
        let peers = &self.monitor.peers;
        if !op.accepts.is_strict() && op.tag == 0 && peers.vendor(peers.rank).is_some() {
            facts.push("a message with tag 0 that a vendor's library carries needs `recv`".into());
        }
        let max_age = 2 * query_lead_time(timeout);
        Err(self.monitor.message_timeout(op, &facts, advice, waited, max_age))
    }
}

pub(super) fn query_lead_time(timeout: Duration) -> Duration {
    QUERY_LEAD_TIME.min(timeout / 4)
}

/// An unfinished message of `batch`, and the peers of all of them, which are in `queues`.
fn describe_batch(
    batch: BatchId,
    queues: &[Queue],
    p2p: &PointToPoint,
) -> Option<(String, Vec<usize>)> {
    let (_, op) = p2p.find(|_, it| it == batch)?;
    let group = if queues.len() > 1 { "a group with " } else { "" };
    let peers = queues.iter().filter_map(|queue| queue.peer).collect();
    Some((format!("{group}{}", op.describe()), peers))
}
