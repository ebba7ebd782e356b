//! The thread that collects every rank's slot, and says who is missing or disagrees.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use iccl_core::{Context, Error, Fault, MAX_RANKS, RankList, Result};
use rustix::event::{PollFd, PollFlags};

use super::{FAILURE, FAILURE_BYTES, GRACE, TABLE};
use crate::greeting::Claim;
use crate::lobby::Lobby;
use crate::socket::{Socket, wait};
use crate::{Slot, process};

/// How long a root that has failed stays to tell ranks that are only a moment late.
const LINGER: Duration = Duration::from_millis(500);

/// Comes to hold why a root ended, before it hangs up on anybody.
pub(super) type Verdict = Arc<OnceLock<Error>>;

/// Runs a root on `lobby` until its ranks have met or failed to. If none comes it ends at `expiry`.
pub(super) fn spawn(lobby: Lobby, expiry: Instant) -> Result<Verdict> {
    let mut root = Root { lobby: Some(lobby), expiry, guests: BTreeMap::new(), terms: None };
    let verdict = Arc::new(OnceLock::new());
    let shared = Arc::clone(&verdict);
    process::spawn("iccl-root", move || {
        let Err(error) = root.serve();
        root.dismiss(shared.get_or_init(|| error));
    })?;
    Ok(verdict)
}

pub(super) fn left(rank: usize) -> Fault {
    let fate = "went away before all ranks had joined".into();
    Fault::PeerLost { rank, process: "still starting".into(), fate }
}

struct Root {
    /// Closed once every rank is in.
    lobby: Option<Lobby>,
    expiry: Instant,
    guests: BTreeMap<u32, Guest>,
    terms: Option<Terms>,
}

/// What the first guest claimed, which the others must match, and when patience ends.
struct Terms {
    first: Claim,
    opened: Instant,
    deadline: Instant,
}

struct Guest {
    socket: Socket,
    slot: Slot,
    received: usize,
}

impl Guest {
    fn is_ready(&self) -> bool {
        self.received == size_of::<Slot>()
    }
}

impl Root {
    /// Serves exchanges until one cannot complete. That is also how success ends: the first rank
    /// to hang up has left, and the others are past caring.
    fn serve(&mut self) -> Result<std::convert::Infallible> {
        loop {
            self.admit()?;
            if self.lobby.is_none() && self.guests.values().all(Guest::is_ready) {
                self.send_table();
            }
            self.listen()?;
        }
    }

    fn admit(&mut self) -> Result<()> {
        while let Some(lobby) = &mut self.lobby {
            let Some((socket, claim)) = lobby.admit().context("take a rank's call")? else { break };
            if let Err(error) = self.agree(claim) {
                send_failure(&socket, &error);
                return Err(error);
            }
            self.guests.insert(claim.rank, Guest { socket, slot: Slot::zeroed(), received: 0 });
            if let Some(lobby) = self.lobby.take_if(|_| self.guests.len() == claim.size as usize) {
                lobby.close();
            }
        }
        Ok(())
    }

    fn agree(&mut self, claim: Claim) -> Result<()> {
        let now = Instant::now();
        let deadline = now + Duration::from_millis(claim.detail.into());
        let terms = self.terms.get_or_insert(Terms { first: claim, opened: now, deadline });
        terms.deadline = terms.deadline.min(deadline);

        let (first, Claim { rank, size, .. }) = (terms.first, claim);
        let both =
            |theirs, its| format!("rank {} has {theirs}, but rank {rank} has {its}", first.rank);
        let (subject, claims) = if claim.version != first.version {
            ("the library's protocol version", both(first.version, claim.version))
        } else if size != first.size {
            ("the number of ranks", both(first.size, size))
        } else if rank >= size || size as usize > MAX_RANKS {
            ("who is who", format!("a process claims to be rank {rank} of {size}"))
        } else if self.guests.contains_key(&rank) {
            ("who is who", format!("two of them claim to be rank {rank}"))
        } else {
            return Ok(());
        };
        Err(Fault::Disagreement { subject: subject.into(), rank: rank as usize, claims }.into())
    }

    /// Waits for anything to happen, and reads what the guests have sent.
    fn listen(&mut self) -> Result<()> {
        let guests = self.guests.values().map(|guest| PollFd::new(&guest.socket, PollFlags::IN));
        let mut fds: Vec<_> = guests.chain(self.lobby.iter().flat_map(Lobby::poll_fds)).collect();
        let deadline = self.terms.as_ref().map_or(self.expiry, |terms| terms.deadline);
        wait(&mut fds, Some(deadline)).context("wait for the ranks")?;
        let stirred: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        for ((&rank, guest), _) in
            self.guests.iter_mut().zip(stirred).filter(|(_, stirred)| *stirred)
        {
            // A guest whose slot is complete has nothing more to say, so it has hung up.
            let ready = guest.is_ready();
            let rest = &mut bytemuck::bytes_of_mut(&mut guest.slot)[guest.received..];
            let read = guest.socket.try_read(rest).ok().filter(|_| !ready);
            guest.received += read.ok_or_else(|| left(rank as usize))?;
        }
        match &self.terms {
            _ if Instant::now() < deadline => Ok(()),
            Some(terms) => self.check_attendance(terms),
            None => Err(std::io::ErrorKind::TimedOut).context("wait for the ranks"),
        }
    }

    fn check_attendance(&self, terms: &Terms) -> Result<()> {
        let size = terms.first.size;
        let missing = (0..size).filter(|rank| !self.guests.get(rank).is_some_and(Guest::is_ready));
        let missing = RankList(missing.map(|rank| rank as usize).collect());
        if missing.0.is_empty() {
            return Ok(());
        }
        Err(Fault::Absent { missing, size: size as usize, waited: terms.opened.elapsed() }.into())
    }

    fn send_table(&mut self) {
        let mut table = vec![TABLE];
        table.extend(self.guests.values().flat_map(|guest| bytemuck::bytes_of(&guest.slot)));
        let deadline =
            self.terms.as_ref().map_or_else(Instant::now, |terms| terms.deadline) + GRACE;
        for guest in self.guests.values_mut() {
            guest.received = 0;
            // `listen` notices a guest that has gone.
            _ = guest.socket.write_all(&table, deadline);
        }
    }

    /// Gives `error` to every guest, and to latecomers.
    fn dismiss(&mut self, error: &Error) {
        for guest in self.guests.values() {
            send_failure(&guest.socket, error);
        }
        let Some(mut lobby) = self.lobby.take() else { return };
        // Only the rank whose process runs this thread needs to wait for its end.
        self.guests.retain(|&rank, _| rank == lobby.me().rank);
        let deadline = Instant::now() + LINGER;
        // Closing a socket with the rank's slot unread could reset it before the error is read.
        let mut told = Vec::new();
        while Instant::now() < deadline {
            match lobby.admit() {
                Ok(Some((socket, _))) => {
                    send_failure(&socket, error);
                    told.push(socket);
                }
                Ok(None) if wait(&mut Vec::from_iter(lobby.poll_fds()), Some(deadline)).is_ok() => {
                }
                _ => return,
            }
        }
    }
}

fn send_failure(socket: &Socket, error: &Error) {
    let mut message = vec![FAILURE];
    message.extend(Fault::encode(error, None));
    message.resize(1 + FAILURE_BYTES, 0);
    _ = socket.write_all(&message, Instant::now());
}
