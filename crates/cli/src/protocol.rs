//! The protocol between the supervisor and an agent.
//!
//! The agent starts with a handshake line that gives its version. After it, each message is a
//! 32-bit length followed by that many bytes in postcard's encoding. Both ends must have the same
//! version, so the format is free to change.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::env::Variable;
use crate::drop_in;

/// Flow control: how many bytes of one stream an agent may send before [`Request::Printed`]
/// acknowledges some. A slow reader then blocks the rank that writes, but never delays a signal or
/// a failure report.
pub(crate) const OUTPUT_CREDITS: usize = 4 * MAX_FRAGMENT;

/// The maximum number of bytes of output in one message.
pub(crate) const MAX_FRAGMENT: usize = 64 << 10;

const HANDSHAKE_PREFIX: &str = "icclrun agent, version ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// From the supervisor to an agent.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Always first, and answered by [`Report::Ready`].
    Prepare(LaunchSpec),
    /// Starts the ranks, once every agent is ready. `root` is where rank 0 listens, in a job on
    /// several hosts. `store` is a host and a port that are reserved for PyTorch's store.
    Start { root: Option<String>, store: Option<(String, u16)> },
    /// Standard input for rank 0. An empty message marks its end.
    Input(Vec<u8>),
    /// Returns credits: `bytes` more bytes of a stream have been printed.
    Printed { rank: usize, stream: usize, bytes: usize },
    /// A signal to forward. Processes that outlive the ranks may then run until
    /// [`Request::GraceOver`].
    Signal(i32),
    /// The grace period after the last signal has run out.
    GraceOver,
    /// Stop the ranks' process groups, as a terminal would.
    Suspend,
    /// Continue them.
    Resume,
    /// Terminate the ranks.
    End,
    /// Start a replacement for `rank`, which has had `restarts` before it. If ranks can be
    /// replaced, this or [`Request::NoRestart`] answers each [`Report::Exited`] of a failed rank.
    Restart { rank: usize, restarts: u32 },
    /// The failed `rank` is not replaced.
    NoRestart { rank: usize },
    /// An encoded `Answer` to the join requests with these tickets.
    Answer { tickets: Vec<u64>, answer: Vec<u8> },
    /// A rank has died, so the ranks that are connecting to it must request the handles again.
    CancelRosters,
}

/// From an agent to the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// The ranks can start. The ports were bound for rank 0.
    Ready { port: Option<u16>, store_port: Option<u16> },
    /// The agent has failed, and suggests `status` as the job's exit status.
    Failed { message: String, status: u8 },
    /// The ranks are running as these processes.
    Started { pids: Vec<i32> },
    /// Rank 0 has room for more input.
    InputConsumed,
    /// What a rank wrote to one of [`LaunchSpec::streams`]. An empty message marks the stream's
    /// end.
    Output { rank: usize, stream: usize, bytes: Vec<u8> },
    /// A library call has failed on `rank`. `error` is an encoded `ErrorDetail`, or empty if the
    /// rank has recovered.
    CallFailed { rank: usize, error: Vec<u8> },
    /// A rank's process has ended, with the raw `status` of `wait`.
    Exited { rank: usize, status: i32 },
    /// The replacement for `rank` is running as this process.
    Restarted { rank: usize, pid: i32 },
    /// The replacement for `rank` cannot be started.
    RestartFailed { rank: usize, message: String, status: u8 },
    /// A process waits for the handles of all ranks, as in `BrokerEvent::Requested`.
    JoinRequested { ticket: u64, rank: usize, restarts: u32, handle: Vec<u8> },
    /// It has stopped waiting, as in `BrokerEvent::Withdrawn`.
    JoinWithdrawn { ticket: u64, rank: usize, timed_out: bool },
    /// The agent is alive.
    Heartbeat,
    /// All processes have exited, but some output may still follow.
    Idle,
    /// Always last: no process is left, and all output has been sent.
    Done,
}

/// Everything that an agent needs in order to start its ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LaunchSpec {
    pub(crate) placement: Placement,
    pub(crate) command: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    /// What `command` will add to `env`, as a cluster file writes it.
    pub(crate) backend_env: Vec<Variable>,
    pub(crate) pin: bool,
    /// Whether the agent adds to `env` what makes ranks load its drop-in `libnccl.so.2`.
    pub(crate) nccl: bool,
    /// Whether to bind a port for rank 0.
    pub(crate) listen: bool,
    /// Whether rank 0 reads [`Request::Input`], or else the agent's own standard input.
    pub(crate) relay_input: bool,
    /// Standard output and standard error, or one stream that serves as both.
    pub(crate) streams: Vec<StdioKind>,
    /// The restart count of each rank, if ranks can be replaced.
    pub(crate) restarts: Option<Vec<u32>>,
    /// Whether to send [`Report::Heartbeat`] while the ranks run.
    pub(crate) heartbeats: bool,
}

impl LaunchSpec {
    /// Adds the variables of [`Self::nccl`].
    pub(crate) fn preload_drop_in(&mut self) -> iccl_core::Result<()> {
        if self.nccl {
            let variables = drop_in::variables(|name| self.variable(name))?;
            self.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value)));
        }
        Ok(())
    }

    /// The value that the ranks get for the variable `name`, unless that is empty.
    pub(crate) fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.env.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.clone());
        given.or_else(|| env::var_os(name)).filter(|value| !value.is_empty())
    }
}

/// The position of some consecutive ranks in the world and on their host.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) ranks: Range<usize>,
    pub(crate) size: usize,
    /// The local rank of the first of `ranks`.
    pub(crate) first_local: usize,
    pub(crate) local_size: usize,
}

/// Whether a rank's output stream is a pipe or a pseudo-terminal.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum StdioKind {
    Pipe,
    Terminal { rows: u16, columns: u16 },
}

/// One end of a connection, which receives `In` and sends `Out`.
pub(crate) struct Connection<In, Out> {
    reader: File,
    writer: File,
    received: Vec<u8>,
    /// What the supervisor has queued, and the agent has had no room for.
    unsent: Vec<u8>,
    has_handshake: bool,
    messages: PhantomData<fn(Out) -> In>,
}

impl Connection<Request, Report> {
    /// The agent's end.
    pub(crate) fn to_supervisor(reader: OwnedFd, writer: OwnedFd) -> io::Result<Self> {
        let mut connection = Self::new(reader, writer, true);
        connection.writer.write_all(format!("{HANDSHAKE_PREFIX}{VERSION}\n").as_bytes())?;
        Ok(connection)
    }

    pub(crate) fn send(&mut self, report: &Report) -> io::Result<()> {
        self.writer.write_all(&frame(report)?)
    }
}

impl Connection<Report, Request> {
    /// The supervisor's end. It never blocks in a write, since the agent may be blocked in one too,
    /// or its host may be lost.
    pub(crate) fn to_agent(reader: OwnedFd, writer: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self::new(reader, writer, false))
    }

    /// Sends `request`, or queues it for [`Self::flush`].
    pub(crate) fn send(&mut self, request: &Request) -> io::Result<()> {
        self.unsent.extend(frame(request)?);
        self.flush();
        Ok(())
    }

    /// The descriptor to poll for room, if something is queued.
    pub(crate) fn blocked_writer(&self) -> Option<&File> {
        (!self.unsent.is_empty()).then_some(&self.writer)
    }

    /// Writes as much of the queue as fits. Errors are ignored, since the next read detects a lost
    /// connection.
    pub(crate) fn flush(&mut self) {
        match self.writer.write(&self.unsent) {
            Ok(length) => drop(self.unsent.drain(..length)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.unsent.clear(),
        }
    }
}

impl<In: DeserializeOwned, Out> Connection<In, Out> {
    fn new(reader: OwnedFd, writer: OwnedFd, has_handshake: bool) -> Self {
        let reader = reader.into();
        let writer = writer.into();
        let (received, unsent) = Default::default();
        Self { reader, writer, received, unsent, has_handshake, messages: PhantomData }
    }

    /// Whether the agent's handshake line has arrived.
    pub(crate) fn has_handshake(&self) -> bool {
        self.has_handshake
    }

    /// Reads from the connection once, and buffers the bytes for [`Self::next`]. A closed
    /// connection is an error.
    pub(crate) fn fill(&mut self) -> io::Result<()> {
        let mut buffer = [0; MAX_FRAGMENT];
        match self.reader.read(&mut buffer)? {
            0 => return Err(io::Error::other("the connection closed")),
            length => self.received.extend_from_slice(&buffer[..length]),
        }
        self.find_handshake()
    }

    /// Looks for the handshake line, and skips whatever a login script has printed ahead of it.
    fn find_handshake(&mut self) -> io::Result<()> {
        while !self.has_handshake
            && let Some(end) = self.received.iter().position(|&byte| byte == b'\n')
        {
            let line: Vec<_> = self.received.drain(..=end).collect();
            match String::from_utf8_lossy(&line[..end]).split_once(HANDSHAKE_PREFIX) {
                Some((_, VERSION)) => self.has_handshake = true,
                Some((_, other)) => {
                    let message = format!("its icclrun is version {other}, and ours is {VERSION}");
                    return Err(io::Error::other(message));
                }
                None => {}
            }
        }
        Ok(())
    }

    /// The next message, if all of it has been read.
    pub(crate) fn next(&mut self) -> io::Result<Option<In>> {
        let header = self.received.split_first_chunk().filter(|_| self.has_handshake);
        let body =
            header.and_then(|(length, rest)| rest.get(..u32::from_le_bytes(*length) as usize));
        let Some(body) = body else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(malformed)?;
        self.received.drain(..4 + body.len());
        Ok(Some(message))
    }

    /// Waits for the next message.
    pub(crate) fn receive(&mut self) -> io::Result<In> {
        loop {
            match self.next()? {
                Some(message) => return Ok(message),
                None => self.fill()?,
            }
        }
    }
}

impl<In, Out> AsFd for Connection<In, Out> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(malformed)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

fn malformed(error: postcard::Error) -> io::Error {
    io::Error::other(format!("a message was garbled: {error}"))
}
