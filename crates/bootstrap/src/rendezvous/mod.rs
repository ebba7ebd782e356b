//! An [`Exchange`] through one thread, the root, that every rank connects to.
//!
//! After the greeting, a rank sends a [`Slot`] for each exchange. The root answers with [`TABLE`]
//! and all ranks' slots, or with [`FAILURE`] and an error. No length is ever sent.

mod root;

use std::io;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use iccl_core::{Context, Error, Fault, Result};
use rustix::net::{Shutdown, shutdown};

use crate::meeting::Alone;
use crate::socket::{Endpoint, Socket, retry};
use crate::{Claim, Dial, Exchange, Key, Lobby, Meeting, Slot};

const TABLE: u8 = 0;
const FAILURE: u8 = 1;
/// An encoded error is cut or padded with zeros to this length.
const FAILURE_BYTES: usize = 2048;

/// How long the root gets, beyond a rank's deadline, to say who is missing.
const GRACE: Duration = Duration::from_secs(1);

/// A meeting of the ranks on this host that hold `key`. The first of them to come runs the root.
pub(crate) fn meeting(key: Key, rank: usize, size: usize) -> Meeting<'static> {
    let me = Claim::new(rank, size);
    let exchange: Box<dyn Exchange> = match size {
        1 => Box::new(Alone),
        _ => Box::new(Guest { key: key.derive("root", &[]), me, line: None }),
    };
    Meeting { rank, size, key, exchange, route: None, mpi_rank: None }
}

struct Guest {
    key: Key,
    me: Claim,
    line: Option<Line>,
}

/// A connection to the root.
struct Line {
    socket: Socket,
    root: Claim,
}

impl Exchange for Guest {
    fn all_gather(&mut self, mine: &Slot, deadline: Instant) -> Result<Vec<Slot>> {
        let line = match self.line.take() {
            Some(line) => line,
            None => self.connect(deadline)?,
        };
        let (me, line) = (self.me, self.line.insert(line));
        let started = Instant::now();
        line.swap(mine, me.size as usize, deadline + GRACE)
            .unwrap_or_else(|error| Err(line.lost(me, &error, started.elapsed())))
    }
}

impl Guest {
    fn connect(&self, deadline: Instant) -> Result<Line> {
        let mut trouble = io::Error::from(io::ErrorKind::TimedOut);
        let line: Result<_> = retry(deadline, || {
            if let Some(listener) = Socket::claim(&self.key).context("listen on this host")? {
                root::spawn(Lobby::new(vec![listener], self.key, self.me), Some(deadline))?;
            }
            let patience = deadline.saturating_duration_since(Instant::now()).as_millis();
            let me = Claim { detail: patience.try_into().unwrap_or(u32::MAX), ..self.me };
            let mut dial = Dial::anybody([Endpoint::local(&self.key)], self.key, me);
            let answered = dial.wait(deadline + GRACE).map_err(|why| trouble = why);
            Ok(answered.ok().flatten().map(|(socket, root)| Line { socket, root }))
        });
        line?.ok_or(trouble).context("reach the other ranks")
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
        let rank = self.root.rank as usize;
        match error.kind() {
            _ if self.root.rank == Claim::NO_RANK => Fault::System {
                action: "hear from the process that made the unique id".into(),
                cause: error.to_string(),
            },
            io::ErrorKind::TimedOut => Fault::Timeout {
                rank: me.rank as usize,
                waited,
                awaited: format!("rank {rank}"),
                call: "start-up".into(),
                advice: "check that its process is running and can be reached".into(),
                culprit: Some(rank),
            },
            _ => root::left(rank),
        }
        .into()
    }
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
