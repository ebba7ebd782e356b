//! Diagnosis: finds the culprit of a failure, and builds the error message.

use std::cmp::Reverse;
use std::time::Duration;
use std::{iter, thread};

use iccl_bootstrap::FIREWALL_ADVICE;
use iccl_core::clock::Deadline;
use iccl_core::transport::Header;
use iccl_core::{Error, ErrorDetail, Op, RankList, Result};

use super::PeerMonitor;
use crate::status::{Call, PeerExit, PeerState, Position, StatusSnapshot, group_ranks};

/// How long the error for a mismatch waits for the peer to record its side, and how often it looks.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
const CATCH_UP_INTERVAL: Duration = Duration::from_millis(5);

impl PeerMonitor {
    fn own_snapshot(&self) -> StatusSnapshot {
        StatusSnapshot::of(self.peers.own_status())
    }

    /// The error for a message from `peer` that has the header `found` instead of `expected`.
    #[cold]
    #[inline(never)]
    pub(crate) fn mismatch(&self, peer: usize, expected: Header, found: Header) -> Error {
        let call = |header: &Header| Call { seq: header.seq, signature: header.signature };
        let mine = call(&expected);
        let theirs = call(&found);
        let is_this_call = (expected.seq, expected.imm) == (found.seq, found.imm);
        if !is_this_call {
            // The ranks diverged at an earlier call, and only the peer's status has its side of
            // that.
            if let Err(error) = self.compare_calls_up_to(peer, found.seq) {
                return error;
            }
        }
        match self.own_snapshot().call(found.seq) {
            _ if is_this_call && mine != theirs => self.disagreement(mine, peer, theirs),
            Some(mine) if mine != theirs => self.disagreement(mine, peer, theirs),
            _ => ErrorDetail::Mismatch {
                place: format!("a collective before #{}", mine.seq.max(theirs.seq)),
                rank: self.peers.rank,
                mine: format!("{} as #{}", mine.signature, mine.seq),
                peer,
                theirs: format!("{} as #{}", theirs.signature, theirs.seq),
            }
            .into(),
        }
    }

    /// [`Self::compare_calls`] with the current status of `peer`, which has sent a message of call
    /// `seq`. It may run more calls at once than it records, and then first has to finish the earliest.
    fn compare_calls_up_to(&self, peer: usize, seq: u64) -> Result<()> {
        let deadline = Deadline::after(CATCH_UP_TIMEOUT);
        loop {
            if let Some(control_plane) = &self.control_plane {
                control_plane.await_snapshot(peer);
            }
            let is_behind =
                |it: StatusSnapshot| it.entered <= seq && it.state() == PeerState::Alive;
            let is_behind = self.snapshot(peer, Duration::MAX).is_some_and(is_behind);
            self.compare_calls([peer])?;
            if !is_behind || deadline.has_passed() || self.peers.failure().is_some() {
                return Ok(());
            }
            thread::sleep(CATCH_UP_INTERVAL);
        }
    }

    /// Fails at the oldest recorded call that one of `peers` made differently.
    pub(crate) fn compare_calls(&self, peers: impl IntoIterator<Item = usize>) -> Result<()> {
        let own = self.own_snapshot();
        let first_difference = |peer| {
            let snapshot = self.snapshot(peer, Duration::MAX)?;
            let mut pairs = own.calls().filter_map(|mine| Some((mine, snapshot.call(mine.seq)?)));
            pairs.find(|(mine, theirs)| mine != theirs).map(|(mine, theirs)| (mine, peer, theirs))
        };
        match peers.into_iter().filter_map(first_difference).min_by_key(|(mine, ..)| mine.seq) {
            Some((mine, peer, theirs)) => Err(self.disagreement(mine, peer, theirs)),
            None => Ok(()),
        }
    }

    fn disagreement(&self, mine: Call, peer: usize, theirs: Call) -> Error {
        ErrorDetail::Mismatch {
            place: format!("collective #{}", mine.seq),
            rank: self.peers.rank,
            mine: mine.signature.to_string(),
            peer,
            theirs: theirs.signature.to_string(),
        }
        .into()
    }

    /// The error for a peer that has exited. `when` is empty, or starts with a space.
    pub(crate) fn peer_lost_error(
        &self,
        PeerExit { rank, state, .. }: PeerExit,
        when: &str,
    ) -> Error {
        let reason = match state {
            PeerState::Died => format!("died{when}; look at that process's own output"),
            PeerState::Unreachable => {
                let refusal = self.control_plane.as_ref().map(|it| it.last_refusal(rank));
                let refusal = refusal.unwrap_or_default();
                format!("died or left{when} ({refusal}); {FIREWALL_ADVICE}")
            }
            PeerState::Left | PeerState::Alive => format!("left the communicator{when}"),
        };
        ErrorDetail::PeerLost { rank, process: self.peers.process(rank), fate: reason }.into()
    }

    /// The error for a collective that has timed out. It uses snapshots up to `max_age` old.
    pub(crate) fn collective_timeout(
        &self,
        call: Call,
        awaited: Option<usize>,
        waited: Duration,
        max_age: Duration,
    ) -> Error {
        let snapshots: Vec<_> =
            (0..self.peers.size()).map(|it| self.snapshot(it, max_age)).collect();
        // Active ranks are themselves waiting for somebody. Among the inactive ones, the rank that
        // is furthest behind holds up the rest.
        let is_inactive = |snapshot: &StatusSnapshot| snapshot.inactive_time() > waited / 2;
        let suspects = snapshots.iter().enumerate().filter(|&(rank, snapshot)| {
            rank != self.peers.rank && snapshot.is_none_or(|it| it.finished <= call.seq)
        });
        let culprit = suspects.min_by_key(|&(rank, snapshot)| {
            let is_active = snapshot.is_some_and(|it| !is_inactive(&it));
            (is_active, snapshot.map_or(u64::MAX, |it| it.entered), Some(rank) != awaited)
        });
        let culprit = culprit.map(|(rank, _)| rank).or(awaited);

        let groups = group_ranks(snapshots.iter().map(|snapshot| {
            // `{s}` stands for the ending of a verb in the singular.
            let verb = |it| if is_inactive(it) { "stopped in" } else { "wait{s} in" };
            let place = snapshot.as_ref().map(|it| Position::of(it).describe(verb(it)));
            (Reverse(snapshot.map(|it| it.entered)), Reverse(place))
        }));
        let groups = groups.into_iter().map(|((_, Reverse(place)), ranks)| {
            let ending = if ranks.len() == 1 { "s" } else { "" };
            let place = place.unwrap_or("did not answer".into()).replace("{s}", ending);
            format!("{} {place}", RankList(ranks))
        });
        let mut advice: Vec<_> = groups.collect();
        if let Some(rank) = culprit {
            advice.push(format!(
                "check that rank {rank} is running and makes the same calls in the same order"
            ));
        }
        self.timeout_error(waited, culprit, call.to_string(), advice.join("; "))
    }

    /// The error for a message that has timed out. If its peer is itself waiting, the culprit is
    /// the rank at the end of that chain. `facts` come before any advice.
    pub(crate) fn message_timeout(
        &self,
        op: &Op,
        facts: &[String],
        advice: &str,
        waited: Duration,
        max_age: Duration,
    ) -> Error {
        let awaited_by = |&rank: &usize| {
            let active = self.snapshot(rank, max_age).filter(|it| it.inactive_time() <= waited / 2);
            active?.awaited().filter(|&next| next < self.peers.size())
        };
        // A chain that has as many entries as there are ranks may be a cycle.
        let chain: Vec<_> = iter::successors(op.peer, awaited_by).take(self.peers.size()).collect();
        let (culprit, advice) = match chain[..] {
            [first, .., last]
                if chain.len() < self.peers.size() && !chain.contains(&self.peers.rank) =>
            {
                let advice = format!(
                    "its peer, rank {first}, is held up by rank {last}; check that that is running"
                );
                (Some(last), advice)
            }
            _ => (op.peer, advice.into()),
        };
        self.timeout_error(waited, culprit, op.describe(), [facts, &[advice]].concat().join("; "))
    }

    pub(crate) fn timeout_error(
        &self,
        waited: Duration,
        culprit: Option<usize>,
        call: String,
        advice: String,
    ) -> Error {
        let awaited = culprit.map_or("any rank".into(), |rank| {
            format!("rank {rank} ({})", self.peers.process(rank))
        });
        let connect_problem =
            self.control_plane.as_ref().and_then(|it| it.connect_problem(culprit));
        let advice = connect_problem
            .map_or(advice.clone(), |connect_problem| format!("{connect_problem}; {advice}"));
        ErrorDetail::Timeout { rank: self.peers.rank, waited, awaited, call, advice, culprit }
            .into()
    }
}
