//! An [`Exchange`] through one thread, the root, that every rank connects to.
//!
//! After the greeting, a rank sends a [`Slot`] for each exchange. The root answers with [`TABLE`]
//! and all ranks' slots, or with [`FAILURE`] and an error. No length is ever sent.

mod root;
mod venue;

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use iccl_core::{Error, Fault, Result};
use rustix::net::{Shutdown, shutdown};

use self::root::Verdict;
pub(crate) use self::venue::{Venue, open_venue};
use crate::meeting::Alone;
use crate::socket::Socket;
use crate::{Claim, Exchange, Key, Meeting, Slot};

const TABLE: u8 = 0;
const FAILURE: u8 = 1;
/// An encoded error is cut or padded with zeros to this length.
const FAILURE_BYTES: usize = 2048;

/// How long the root gets, beyond a rank's deadline, to say who is missing.
const GRACE: Duration = Duration::from_secs(1);

/// A meeting at `venue` of the ranks that hold `key`.
pub(crate) fn meeting(venue: Venue, key: Key, rank: usize, size: usize) -> Meeting<'static> {
    let me = Claim::new(rank, size);
    let exchange: Box<dyn Exchange> = match venue {
        // A root that is already running ends only when its ranks have come.
        Venue::Host | Venue::Port { .. } if size == 1 => Box::new(Alone),
        _ => Box::new(Guest { venue, key, me, line: None }),
    };
    Meeting { rank, size, key, exchange }
}

struct Guest {
    venue: Venue,
    key: Key,
    me: Claim,
    line: Option<Line>,
}

/// A connection to the root.
struct Line {
    socket: Socket,
    root: Claim,
    /// Why the root ended, if this rank started it. It may have been unable to say so on the line.
    verdict: Verdict,
}

impl Exchange for Guest {
    fn all_gather(&mut self, mine: &Slot, deadline: Instant) -> Result<Vec<Slot>> {
        let line = match self.line.take() {
            Some(line) => line,
            None => self.venue.enter(&self.key, self.me, deadline)?,
        };
        let (me, line) = (self.me, self.line.insert(line));
        let started = Instant::now();
        line.swap(mine, me.size as usize, deadline + GRACE)
            .unwrap_or_else(|error| Err(line.lost(me, &error, started.elapsed())))
    }

    fn route(&self) -> Option<IpAddr> {
        let ip = self.line.as_ref()?.socket.address().ok()?.ip().to_canonical();
        (!ip.is_loopback()).then_some(ip)
    }
}

impl Line {
    fn swap(&self, mine: &Slot, size: usize, deadline: Instant) -> io::Result<Result<Vec<Slot>>> {
        // If this fails, the root's reason may still be there to read.
        _ = self.socket.write_all(bytemuck::bytes_of(mine), deadline);
        let mut answer = [0];
        self.socket.read_exact(&mut answer, deadline)?;
        if answer == [TABLE] {
            let mut slots = vec![Slot::zeroed(); size];
            self.socket.read_exact(bytemuck::cast_slice_mut(&mut slots), deadline)?;
            return Ok(Ok(slots));
        }
        let mut encoded = [0; FAILURE_BYTES];
        self.socket.read_exact(&mut encoded, deadline)?;
        let len = encoded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        Ok(Err(Fault::decode(&encoded[..len])))
    }

    fn lost(&self, me: Claim, error: &io::Error, waited: Duration) -> Error {
        if let Some(verdict) = self.verdict.get() {
            return verdict.clone();
        }
        let rank = self.root.rank as usize;
        match error.kind() {
            _ if self.root.rank == Claim::NO_RANK => Fault::System {
                action: "hear from the process that made the unique id".into(),
                cause: error.to_string(),
            },
            io::ErrorKind::TimedOut => {
                let advice = "check that its process is running and can be reached";
                no_word_from(rank, me, waited, advice.into())
            }
            _ => root::left(rank),
        }
        .into()
    }
}

fn no_word_from(rank: usize, me: Claim, waited: Duration, advice: String) -> Fault {
    let (awaited, call) = (format!("rank {rank}"), "start-up".into());
    Fault::Timeout { rank: me.rank as usize, waited, awaited, call, advice, culprit: Some(rank) }
}

impl Drop for Line {
    // The root hangs up once it has answered every rank. Waiting for that keeps the process that
    // runs it from exiting too soon.
    fn drop(&mut self) {
        if shutdown(&self.socket, Shutdown::Write).is_ok() {
            let deadline = Instant::now() + 2 * GRACE;
            while self.socket.read_exact(&mut [0; FAILURE_BYTES], deadline).is_ok() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_of_different_protocol_versions_are_both_told_both() {
        let key = Key::from_secret(format!("versions {}", std::process::id()));
        let deadline = Instant::now() + Duration::from_secs(30);
        let ranks = [(0, 7), (1, 8)].map(|(rank, version)| {
            let me = Claim { version, ..Claim::new(rank, 2) };
            let mut guest = Guest { venue: Venue::Host, key, me, line: None };
            std::thread::spawn(move || guest.all_gather(&Slot::zeroed(), deadline).err())
        });
        for rank in ranks {
            let error = rank.join().unwrap().expect("the ranks met").to_string();
            for phrase in ["protocol version", "rank 0 has 7", "rank 1 has 8"] {
                assert!(error.contains(phrase), "{error}");
            }
        }
    }
}
