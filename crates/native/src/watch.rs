//! Decides when a call that does not move has failed, and whom to blame.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_core::link::Header;
use iccl_core::{Error, Fault, OpKind, RankList, Result};

use crate::collectives::Collectives;
use crate::messages::{Messages, Waiting};
use crate::roster::Roster;
use crate::shm::{Call, Fate, Seat};

/// The least time between two patrols.
const PATROL_EVERY: Duration = Duration::from_millis(5);

/// A longer gap between patrols means that this process was suspended, which is nobody's fault.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// After this long a rank compares its call with its neighbours', in case all of them are waiting.
const COMPARE_AFTER: Duration = Duration::from_millis(100);

/// How long a call has not moved. Reset it whenever the call does, which takes no clock.
#[derive(Default)]
pub(crate) struct Stall(Option<Duration>);

impl Stall {
    /// Counts the time since the last patrol, unless the call has moved within it.
    fn extend(&mut self, gap: Duration) -> Option<Duration> {
        let stalled = self.0.map(|before| before + gap);
        self.0 = Some(stalled.unwrap_or_default());
        stalled
    }
}

pub(crate) struct Watch {
    roster: Arc<Roster>,
    timeout: Duration,
    last_patrol: Instant,
    /// The ranks that had gone at the last patrol. Whatever they sent has been looked at since.
    gone: Vec<(usize, Fate)>,
}

impl Watch {
    pub(crate) fn new(roster: Arc<Roster>, timeout: Duration) -> Self {
        Self { roster, timeout, last_patrol: Instant::now(), gone: Vec::new() }
    }

    #[inline]
    pub(crate) fn own_seat(&self) -> &Seat {
        self.roster.own_seat()
    }

    /// Fails if a call in flight cannot or will not finish. Advance the calls between patrols.
    pub(crate) fn patrol(
        &mut self,
        collectives: &mut Collectives,
        messages: &mut Messages,
    ) -> Result<()> {
        let now = Instant::now();
        let gap = (now - self.last_patrol).min(LONGEST_GAP);
        if gap < PATROL_EVERY {
            return Ok(());
        }
        self.last_patrol = now;
        if let Some((call, awaited, stall)) = collectives.waiting()
            && let Some(waited) = stall.extend(gap)
        {
            self.check_collective(call, awaited, waited)?;
        }
        messages.waiting().try_for_each(|message| self.check_message(message, gap))?;
        self.gone = self.roster.gone().collect();
        Ok(())
    }

    /// Fails if a rank has died. For a communicator with no call in flight.
    pub(crate) fn check_deaths(&self) -> Result<()> {
        match self.roster.gone().find(|&(_, fate)| fate == Fate::Died) {
            Some((rank, fate)) => Err(self.lost(rank, fate, "")),
            None => Ok(()),
        }
    }

    fn check_collective(&self, call: Call, awaited: usize, waited: Duration) -> Result<()> {
        let seats = || self.roster.neighbours();
        if waited >= COMPARE_AFTER || !self.gone.is_empty() {
            seats().try_for_each(|(peer, seat)| self.compare_calls(peer, seat))?;
        }
        let is_needed =
            |rank| self.roster.seat(rank).is_some_and(|seat| seat.finished() <= call.seq);
        let needed = self.gone.iter().filter(|&&(rank, _)| is_needed(rank));
        // A rank that leaves may only be reacting to one that died.
        if let Some(&(rank, fate)) = needed.min_by_key(|&&(_, fate)| fate != Fate::Died) {
            return Err(self.lost(rank, fate, &format!(" before it finished {}", numbered(call))));
        }
        if waited < self.timeout {
            return Ok(());
        }
        let behind = seats().filter(|(_, seat)| seat.entered() <= call.seq);
        let culprit =
            behind.min_by_key(|(_, seat)| seat.entered()).map_or(awaited, |(rank, _)| rank);
        let advice = format!(
            "{}; check that rank {culprit} is running and makes the same calls in the same order",
            self.whereabouts()
        );
        Err(self.timed_out(waited, Some(culprit), numbered(call), advice))
    }

    fn check_message(&self, message: Waiting<'_>, gap: Duration) -> Result<()> {
        let Waiting { kind, signature, peer, stall } = message;
        let (call, advice) = match kind {
            OpKind::Send => (signature, "check that it posts the matching receive"),
            _ => (signature.as_receive(), "check that the matching send is made, with this tag"),
        };
        let stalled = stall.extend(gap);
        let everybody_has_gone = self.gone.len() + 1 == self.roster.size();
        for &(rank, fate) in &self.gone {
            // What a rank sent before it went is still delivered.
            let is_hopeless = match peer {
                Some(peer) if peer == rank => stalled.is_some(),
                Some(_) => fate == Fate::Died,
                None => stalled.is_some() && (fate == Fate::Died || everybody_has_gone),
            };
            if is_hopeless {
                let me = self.roster.rank;
                return Err(self.lost(rank, fate, &format!(" while rank {me} was in {call}")));
            }
        }
        let Some(waited) = stalled.filter(|&waited| waited >= self.timeout) else { return Ok(()) };
        let mut advice = advice.to_owned();
        if kind == OpKind::Send {
            advice += "; ranks that send to each other before they receive must do so in a group";
        }
        Err(self.timed_out(waited, peer, call.to_string(), advice))
    }

    /// Why `peer`'s message has the header `found` instead of `expected`.
    #[cold]
    pub(crate) fn mismatch(&self, peer: usize, expected: &Header, found: &Header) -> Error {
        let call = |header: &Header| Call { seq: header.seq, signature: header.signature };
        let (mine, theirs) = (call(expected), call(found));
        let is_this_call = (expected.seq, expected.note) == (found.seq, found.note);
        if !is_this_call
            && let Some(Err(error)) =
                self.roster.seat(peer).map(|seat| self.compare_calls(peer, seat))
        {
            return error;
        }
        match self.own_seat().call(found.seq) {
            _ if is_this_call && mine != theirs => self.disagreement(mine, peer, theirs),
            Some(mine) if mine != theirs => self.disagreement(mine, peer, theirs),
            _ => Fault::Mismatch {
                place: format!("a collective before #{}", mine.seq.max(theirs.seq)),
                rank: self.roster.rank,
                mine: format!("{} as #{}", mine.signature, mine.seq),
                peer,
                theirs: format!("{} as #{}", theirs.signature, theirs.seq),
            }
            .into(),
        }
    }

    /// Fails at the oldest call on record that `peer` made differently.
    fn compare_calls(&self, peer: usize, seat: &Seat) -> Result<()> {
        let mut pairs =
            self.own_seat().calls().filter_map(|mine| Some((mine, seat.call(mine.seq)?)));
        match pairs.find(|(mine, theirs)| mine != theirs) {
            Some((mine, theirs)) => Err(self.disagreement(mine, peer, theirs)),
            None => Ok(()),
        }
    }

    fn disagreement(&self, mine: Call, peer: usize, theirs: Call) -> Error {
        Fault::Mismatch {
            place: format!("collective #{}", mine.seq),
            rank: self.roster.rank,
            mine: mine.signature.to_string(),
            peer,
            theirs: theirs.signature.to_string(),
        }
        .into()
    }

    fn lost(&self, rank: usize, fate: Fate, when: &str) -> Error {
        let fate = match fate {
            Fate::Died => format!("died or exited{when}; look at that process's own output"),
            _ => format!("left the communicator{when}"),
        };
        Fault::PeerLost { rank, process: self.roster.process(rank), fate }.into()
    }

    fn timed_out(
        &self,
        waited: Duration,
        culprit: Option<usize>,
        call: String,
        advice: String,
    ) -> Error {
        let awaited = culprit.map_or("any rank".into(), |rank| {
            format!("rank {rank} ({})", self.roster.process(rank))
        });
        Fault::Timeout { rank: self.roster.rank, waited, awaited, call, advice, culprit }.into()
    }

    /// This host's ranks, grouped by the call that they are in or last finished.
    fn whereabouts(&self) -> String {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (rank, seat) in self.roster.neighbours() {
            let (finished, entered) = (seat.finished(), seat.entered());
            let latest = entered.checked_sub(1).and_then(|seq| seat.call(seq));
            let place = match latest.map(|call| format!("{} #{}", call.signature.name(), call.seq))
            {
                Some(call) if finished < entered => format!("entered {call}"),
                Some(call) => format!("last finished {call}"),
                None => "made no collective call".into(),
            };
            groups.entry((entered, place)).or_default().push(rank);
        }
        let groups = groups.into_iter().rev();
        let groups = groups.map(|((_, place), ranks)| format!("{} {place}", RankList(ranks)));
        groups.collect::<Vec<_>>().join("; ")
    }
}

fn numbered(call: Call) -> String {
    format!("{} #{}", call.signature, call.seq)
}
