//! Decides when a call that does not move has failed.

mod access;
mod blame;
mod devices;
mod witness;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_core::clock::LONGEST_GAP;
use iccl_core::link::{Header, LANES, Lane, Link};
use iccl_core::{Error, OpKind, Result};

pub(crate) use self::access::AccessWait;
pub use self::devices::DeviceWait;
pub(crate) use self::witness::Departure;
use self::witness::Witness;
use crate::collectives::Collectives;
use crate::links::Links;
use crate::messages::{Messages, Waiting};
use crate::roster::Roster;
use crate::shm::{Call, Fate, Seat};
use crate::switchboard::Switchboard;

/// The least time between two patrols.
pub(crate) const PATROL_EVERY: Duration = Duration::from_millis(5);

/// What a network gets to deliver a rank's last messages, and word of why it went.
pub(crate) const LAST_WORDS: Duration = Duration::from_millis(200);

/// How long before a deadline all hosts are asked where their ranks are.
const CANVASS_AHEAD: Duration = Duration::from_millis(500);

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
    witness: Witness,
    pub timeout: Duration,
    last_patrol: Instant,
    /// The ranks that had gone at the last patrol.
    gone: BTreeMap<usize, Gone>,
}

struct Gone {
    departure: Departure,
    since: Instant,
    /// By lane, whether all that it sent had arrived by the last patrol, and so has been looked at.
    is_drained: [bool; LANES],
}

impl Watch {
    pub(crate) fn new(
        roster: Arc<Roster>,
        switchboard: Option<Arc<Switchboard>>,
        timeout: Duration,
    ) -> Self {
        let witness = Witness::new(roster, switchboard);
        Self { witness, timeout, last_patrol: Instant::now(), gone: BTreeMap::new() }
    }

    #[inline]
    pub(crate) fn own_seat(&self) -> &Seat {
        self.witness.roster.own_seat()
    }

    /// Tells every rank of `error`, and returns whichever failure came first on this host.
    pub(crate) fn report(&self, error: Error) -> Error {
        let first = self.witness.roster.report(error);
        self.witness.switchboard.iter().for_each(|switchboard| switchboard.rouse());
        first
    }

    /// Why `peer`'s message has the header `found` instead of `expected`.
    #[cold]
    pub(crate) fn mismatch(&self, peer: usize, expected: Header, found: Header) -> Error {
        self.witness.mismatch(peer, &expected, &found)
    }

    /// Fails if a rank has died. For a communicator with no call in flight.
    pub(crate) fn check_deaths(&self) -> Result<()> {
        let death = self.witness.departures().into_iter().find(|it| it.fate == Fate::Died);
        death.map_or(Ok(()), |death| Err(self.witness.lost(death, "")))
    }

    /// Fails if a call in flight cannot or will not finish. Advance the calls between patrols.
    pub(crate) fn patrol(
        &mut self,
        collectives: &mut Collectives,
        messages: &mut Messages,
        links: &mut Links,
    ) -> Result<()> {
        let now = Instant::now();
        let gap = (now - self.last_patrol).min(LONGEST_GAP);
        if gap < PATROL_EVERY {
            return Ok(());
        }
        self.last_patrol = now;

        let mut waits = Vec::new();
        if let Some((call, peer, stall)) = collectives.waiting()
            && let Some(waited) = stall.extend(gap)
        {
            self.check_collective(call, peer, waited)?;
            waits.push((waited, peer));
        }
        let in_collective = !waits.is_empty();
        // Without a collective to ask who is needed, any death counts.
        // But what the dead had sent is received first, as long as no call waits for anything else.
        let death = self.dead().next().filter(|_| collectives.waiting().is_none());
        if let Some(death) = death
            && !self.has_data_of_the_dead(messages, links)?
        {
            return Err(self.witness.lost(death.departure, ""));
        }
        for message in messages.waiting() {
            let stalled = message.stall.extend(gap);
            if let Some(death) = death.filter(|_| stalled.is_some() && !self.is_arriving(&message))
            {
                return Err(self.witness.lost(death.departure, ""));
            }
            self.check_message(&message, stalled)?;
            waits.extend(stalled.map(|waited| (waited, message.peer)));
        }
        let (longest, awaited_longest) = waits.iter().copied().max().unwrap_or_default();
        let awaited: Vec<_> = waits.into_iter().filter_map(|(_, peer)| peer).collect();
        self.own_seat().beat(awaited_longest);
        if (longest.saturating_sub(gap)..longest).contains(&(self.timeout - self.canvass_ahead())) {
            self.witness.canvass();
        }
        // Ranks that disagree may all be waiting, with no message to show it.
        if self.witness.inquire(&awaited, longest) && in_collective {
            self.witness.compare_calls(0..self.witness.roster.size())?;
        }
        self.note_departures(links, now);
        Ok(())
    }

    fn dead(&self) -> impl Iterator<Item = &Gone> {
        self.gone.values().filter(|gone| gone.departure.fate == Fate::Died)
    }

    /// Whether a dead rank has sent something that this one has not received.
    fn has_data_of_the_dead(&self, messages: &Messages, links: &mut Links) -> Result<bool> {
        for Gone { departure, is_drained, .. } in self.dead() {
            if departure.finished > self.own_seat().finished()
                || !is_drained[Lane::PointToPoint as usize]
                || messages.has_unreceived(departure.rank, links)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `message` is a receive for which a dead rank's data may still be on the network.
    fn is_arriving(&self, message: &Waiting<'_>) -> bool {
        let may_send = |gone: &Gone| {
            !gone.is_drained[Lane::PointToPoint as usize]
                && message.peer.is_none_or(|peer| peer == gone.departure.rank)
        };
        message.kind != OpKind::Send && self.dead().any(may_send)
    }

    fn canvass_ahead(&self) -> Duration {
        CANVASS_AHEAD.min(self.timeout / 4)
    }

    fn note_departures(&mut self, links: &Links, now: Instant) {
        let before = std::mem::take(&mut self.gone);
        for departure @ Departure { rank, .. } in self.witness.departures() {
            let since = before.get(&rank).map_or(now, |gone| gone.since);
            let is_drained = [Lane::Collective, Lane::PointToPoint].map(|lane| {
                !links.is_remote(rank)
                    || (now - since >= LAST_WORDS && !links.is_delivering(lane, rank))
            });
            self.gone.insert(rank, Gone { departure, since, is_drained });
        }
    }

    fn check_collective(&self, call: Call, awaited: Option<usize>, waited: Duration) -> Result<()> {
        let needed = self.gone.values().filter(|Gone { departure, is_drained, .. }| {
            let is_awaited = awaited == Some(departure.rank);
            departure.finished <= call.seq
                && (departure.fate != Fate::Unreachable
                    || (is_awaited && is_drained[Lane::Collective as usize]))
        });
        // A rank that leaves may only be reacting to one that died.
        if let Some(gone) = needed.min_by_key(|gone| gone.departure.fate != Fate::Died) {
            self.witness.compare_calls(0..self.witness.roster.size())?;
            return Err(self.witness.lost(gone.departure, &format!(" before it finished {call}")));
        }
        if waited < self.timeout {
            return Ok(());
        }
        self.witness.compare_calls(0..self.witness.roster.size())?;
        Err(self.witness.collective_timeout(call, awaited, waited, 2 * self.canvass_ahead()))
    }

    fn check_message(&self, message: &Waiting<'_>, stalled: Option<Duration>) -> Result<()> {
        let (&Waiting { kind, signature, peer, .. }, roster) = (message, &self.witness.roster);
        let (call, advice) = match kind {
            OpKind::Send => (
                signature,
                "check that it posts the matching receive; ranks that send to each other before \
                 they receive must do so in a group",
            ),
            _ => (signature.as_receive(), "check that the matching send is made, with this tag"),
        };
        // What a rank sent before it went is still delivered.
        let is_spent =
            |gone: &Gone| stalled.is_some() && gone.is_drained[Lane::PointToPoint as usize];
        let nobody_is_left =
            self.gone.len() + 1 == roster.size() && self.gone.values().all(is_spent);
        let is_fatal = |gone: &&Gone| match peer {
            Some(peer) => peer == gone.departure.rank && is_spent(gone),
            None => nobody_is_left,
        };
        if let Some(gone) = self.gone.values().find(is_fatal) {
            let when = format!(" while rank {} was in {call}", roster.rank);
            return Err(self.witness.lost(gone.departure, &when));
        }
        match stalled.filter(|&waited| waited >= self.timeout) {
            Some(waited) => Err(self.witness.message_timeout(
                call,
                peer,
                advice,
                waited,
                2 * self.canvass_ahead(),
            )),
            None => Ok(()),
        }
    }
}
