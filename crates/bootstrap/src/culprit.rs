//! How a rank tells `icclrun` the *culprit* of its failure, which is the rank that it holds
//! responsible. Under another launcher this does nothing.
//!
//! Each agent of `icclrun` has a datagram socket, whose abstract name follows from `INFINICCL_JOB`
//! and the agent's first rank. So a rank inherits no descriptor, and needs no file system.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use iccl_core::settings::Env;
use iccl_core::{Error, ErrorDetail};

use crate::Key;

/// A longer message is truncated.
const MAX_BYTES: usize = 2048;

/// How long a rank waits for an agent that has no room for its report.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

/// A process's `icclrun` job and its rank in that, whatever its rank in a communicator.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WorldRank {
    /// Zeros under another launcher.
    job: [u8; 8],
    rank: u32,
}

impl WorldRank {
    /// The job and rank of this process.
    pub fn current() -> Self {
        let of = |own: &Reporter| Self { job: own.job(), rank: own.rank as u32 };
        Reporter::current().map_or(Self::zeroed(), of)
    }
}

/// Reports a communicator's first failure. `member` maps a rank of that communicator to its rank in
/// the job.
pub fn report(error: &Error, member: impl FnOnce(usize) -> Option<WorldRank>) {
    let Some(own) = Reporter::current() else { return };
    match error.culprit().map(member) {
        None => own.report_culprit(own.rank, error),
        Some(Some(WorldRank { job, rank })) if job == own.job() => {
            own.report_culprit(rank as usize, error)
        }
        Some(_) => {}
    }
}

/// Reports that `rank` of `size` could not join. The ranks may not have exchanged their world
/// ranks, so the culprit is known only if they are numbered as in the job.
pub fn report_start(error: &Error, rank: usize, size: usize) {
    if let Some(own) = Reporter::current().filter(|own| (own.rank, own.size) == (rank, size))
        && !iccl_core::clock::Cancellation::is_this_thread_cancelled()
    {
        own.report_culprit(error.culprit().unwrap_or(rank), error);
    }
}

/// Withdraws this process's reports, since it has gone on to create another communicator.
pub fn clear_reports() {
    if let Some(own) = Reporter::current()
        && HAS_REPORTED.swap(false, Ordering::Relaxed)
    {
        _ = own.send(&[]);
    }
}

struct Reporter {
    key: Key,
    rank: usize,
    size: usize,
    local_rank: usize,
}

impl Reporter {
    /// The variables are read as the first communicator is made, and never by a thread of ours.
    fn current() -> Option<&'static Self> {
        static CURRENT: OnceLock<Option<Reporter>> = OnceLock::new();
        let read = || {
            let number = |name| Env::process().get(name)?.parse().ok();
            Some(Self {
                key: Key::from_secret(Env::process().get("INFINICCL_JOB")?),
                rank: number("INFINICCL_RANK")?,
                size: number("INFINICCL_WORLD_SIZE")?,
                local_rank: number("INFINICCL_LOCAL_RANK")?,
            })
        };
        CURRENT.get_or_init(read).as_ref()
    }

    fn job(&self) -> [u8; 8] {
        self.key.fingerprint().to_le_bytes()
    }

    fn report_culprit(&self, culprit: usize, error: &Error) {
        let (kind, message) = (error.kind(), error.to_string());
        let error = ErrorDetail::Relayed { kind, culprit: Some(culprit), message }.into();
        HAS_REPORTED.store(true, Ordering::Relaxed);
        _ = self.send(&ErrorDetail::encode(&error, None));
    }

    fn send(&self, body: &[u8]) -> io::Result<()> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        // A node may have several agents. Ours is the one with the highest first rank that is not
        // above our own.
        for first in (self.rank.saturating_sub(self.local_rank)..=self.rank).rev() {
            let (address, password) = receiver_address(&self.key, first)?;
            let mut message = [&password[..], &(self.rank as u32).to_le_bytes(), body].concat();
            message.truncate(MAX_BYTES);
            match socket.send_to_addr(&message, &address) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                sent => return sent.map(drop),
            }
        }
        Ok(())
    }
}

/// The address and password of an agent's socket. Any process of the node can see the address, so a
/// report starts with the password.
fn receiver_address(job: &Key, first_rank: usize) -> io::Result<(SocketAddr, [u8; 32])> {
    let key = job.derive("inbox", &(first_rank as u64).to_le_bytes());
    Ok((SocketAddr::from_abstract_name(key.public_name())?, key.derive("password", &[]).0))
}

/// Where an agent receives the reports of its ranks.
pub struct ReportReceiver {
    socket: UnixDatagram,
    password: [u8; 32],
}

impl ReportReceiver {
    /// Binds the socket for the ranks from `first_rank` on, whose `INFINICCL_JOB` is `job`.
    pub fn bind(job: &str, first_rank: usize) -> io::Result<Self> {
        let (address, password) = receiver_address(&Key::from_secret(job), first_rank)?;
        let socket = UnixDatagram::bind_addr(&address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, password })
    }

    /// The reports that have arrived. Each is a rank and its encoded error (see
    /// [`ErrorDetail::decode`]), whose culprit is a rank of the job. An empty error withdraws the
    /// rank's reports.
    pub fn take(&self) -> Vec<(usize, Vec<u8>)> {
        let mut buffer = [0; MAX_BYTES];
        let read = |message: &[u8]| {
            let (rank, body) = message.strip_prefix(&self.password)?.split_first_chunk()?;
            Some((u32::from_le_bytes(*rank) as usize, body.to_vec()))
        };
        let mut reports = Vec::new();
        // The bound is above what the socket holds, and keeps a flood from holding up the agent.
        for _ in 0..1024 {
            let Ok(len) = self.socket.recv(&mut buffer) else { break };
            reports.extend(read(&buffer[..len]));
        }
        reports
    }
}

impl AsFd for ReportReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_reaches_the_ranks_own_agent_and_needs_the_password() {
        let job = crate::key::hex(&iccl_os::random::<16>().unwrap());
        let [first, second] = [4, 6].map(|rank| ReportReceiver::bind(&job, rank).unwrap());
        let key = Key::from_secret(&job);
        let (address, _) = receiver_address(&key, 6).unwrap();
        UnixDatagram::unbound().unwrap().send_to_addr(&[0; 64], &address).unwrap();
        Reporter { key, rank: 7, size: 8, local_rank: 3 }.send(b"seven").unwrap();
        Reporter { key, rank: 5, size: 8, local_rank: 1 }.send(b"five").unwrap();
        assert_eq!(first.take(), [(5, b"five".into())]);
        assert_eq!(second.take(), [(7, b"seven".into())]);
    }
}
