//! The client side of the handshake. It connects to an [`Acceptor`](crate::Acceptor) at whichever
//! of its addresses, the *candidates*, works first, without blocking.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use iccl_core::clock::Deadline;
use iccl_os::{KeepaliveTimer, Socket, SocketAddress, is_out_of_resources, poll_until};
use rustix::event::{PollFd, PollFlags};

use crate::handshake::{Handshake, HandshakeReader, Stage};
use crate::interfaces::tcp_candidates;
use crate::{Addresses, Hello, Interface, Key, Link};

/// The head start that each candidate gets on the next.
const STAGGER: Duration = Duration::from_millis(25);

/// The delay before retrying a candidate doubles from the minimum to the maximum. This is not
/// `iccl_os::Backoff`, which polls every few milliseconds: each retry here is a new connection,
/// and thousands of ranks may be retrying against one listener. The delays only pace the attempts,
/// so they use the plain clock; when to give up is decided by the caller's `Deadline`.
const MIN_RETRY_DELAY: Duration = Duration::from_micros(500);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(200);

/// The delay before retrying a listener that has turned out to belong to somebody else.
const REJECTED_RETRY_DELAY: Duration = Duration::from_secs(1);

/// An outgoing connection attempt. Call [`Self::advance`] once, and then whenever one of
/// [`Self::poll_fds`] is ready or [`Self::wake_at`] has come.
pub struct Connector {
    me: Hello,
    /// The rank that the server must have. `None` accepts any server that holds the key.
    server: Option<u32>,
    /// Whether the server may not be listening yet, so that no failure is final.
    retries_all: bool,
    keepalive_timeout: Option<Duration>,
    bind_to: Option<Interface>,
    candidates: Vec<Candidate>,
    /// When the first unused candidate starts, unless those before it fail sooner.
    next_start: Instant,
}

/// A connection whose server has proved that it holds `key`.
pub(crate) struct Authenticated {
    pub socket: Socket,
    pub server: Hello,
    pub key: Key,
}

struct Candidate {
    address: SocketAddress,
    key: Key,
    state: State,
    retry_delay: Duration,
    last_error: Option<io::Error>,
    /// For its latest handshake, if there is a keepalive timeout.
    timer: Option<KeepaliveTimer>,
}

enum State {
    Unused,
    Connecting(Socket),
    Handshaking { socket: Socket, request: Handshake, response: HandshakeReader },
    BackingOff { until: Instant },
    Failed,
}

impl Connector {
    /// Connects as `me` to the rank `server`, which is listening at `addresses` with `key`.
    pub fn new(addresses: &Addresses, key: Key, me: Hello, server: u32) -> Self {
        let addresses = tcp_candidates(addresses.iter()).map(|address| (address, key));
        Self { server: Some(server), ..Self::to_any_server(addresses, me) }
    }

    /// Like [`Self::new`], but only over `link`, to a server that is listening on `port`.
    pub fn over(link: &Link, port: u16, key: Key, me: Hello, server: u32) -> Self {
        let addresses = Addresses::new(port, [link.remote]);
        Self { bind_to: link.bind_to.clone(), ..Self::new(&addresses, key, me, server) }
    }

    /// Connects to the [`Acceptor::on_this_node`](crate::Acceptor::on_this_node) that has `key`.
    pub fn on_this_node(key: Key, me: Hello) -> Self {
        Self::to_any_server([(key.local_address(), key)], me)
    }

    /// Connects to whoever is listening at one of `addresses` with the key that goes with it.
    pub(crate) fn to_any_server(
        addresses: impl IntoIterator<Item = (SocketAddress, Key)>,
        me: Hello,
    ) -> Self {
        let unused = |(address, key)| Candidate {
            address,
            key,
            state: State::Unused,
            retry_delay: MIN_RETRY_DELAY,
            last_error: None,
            timer: None,
        };
        let candidates = addresses.into_iter().map(unused).collect();
        Self {
            me,
            server: None,
            retries_all: false,
            keepalive_timeout: None,
            bind_to: None,
            candidates,
            next_start: Instant::now(),
        }
    }

    /// Keeps retrying the candidates that have failed.
    pub fn with_retries(self) -> Self {
        Self { retries_all: true, ..self }
    }

    /// Applies [`Socket::set_keepalive_timeout`] from the start, since a server that is stopped
    /// leaves the handshake unfinished.
    pub fn with_keepalive_timeout(self, timeout: Duration) -> Self {
        Self { keepalive_timeout: Some(timeout), ..self }
    }

    /// The descriptors to wait on.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.candidates.iter().filter_map(|candidate| match &candidate.state {
            State::Connecting(socket) => Some(PollFd::new(socket, PollFlags::OUT)),
            State::Handshaking { socket, .. } => Some(PollFd::new(socket, PollFlags::IN)),
            _ => None,
        })
    }

    /// When there is something to do even if no descriptor is ready.
    pub fn wake_at(&self) -> Option<Instant> {
        let times = self.candidates.iter().filter_map(|candidate| match candidate.state {
            State::Unused => Some(self.next_start),
            State::BackingOff { until } => Some(until),
            State::Handshaking { .. } => candidate.timer.as_ref().map(KeepaliveTimer::wake_at),
            _ => None,
        });
        times.min()
    }

    /// Makes what progress it can, and returns the connection once the server is authenticated.
    ///
    /// # Errors
    ///
    /// `ConnectionRefused` once the server is known to be at none of its addresses. Any other error
    /// means that this process is out of descriptors or memory.
    pub fn advance(&mut self) -> io::Result<Option<Socket>> {
        Ok(self.step()?.map(|connection| connection.socket))
    }

    /// Blocks until a server is authenticated. Returns `None` at `deadline`, after which the
    /// attempt may be continued.
    pub(crate) fn wait(&mut self, deadline: &Deadline) -> io::Result<Option<Authenticated>> {
        loop {
            let connection = self.step()?;
            if connection.is_some() || deadline.has_passed() {
                return Ok(connection);
            }
            let until = Instant::now() + deadline.next_sleep();
            let until = self.wake_at().map_or(until, |wake_at| wake_at.min(until));
            poll_until(&mut Vec::from_iter(self.poll_fds()), Some(until))?;
        }
    }

    /// The latest error of each candidate, for an error message. Of the ports of one address that
    /// have the same error, only the first is shown.
    pub fn describe_failures(&self) -> String {
        let (mut seen, mut shown) = (Vec::new(), Vec::new());
        for Candidate { address, last_error, .. } in &self.candidates {
            let last_error = last_error.as_ref().map_or("no answer".into(), io::Error::to_string);
            let ip =
                if let SocketAddress::Tcp(address) = address { Some(address.ip()) } else { None };
            let is_beside_others = ip.is_none() && self.candidates.len() > 1;
            if !is_beside_others && !seen.contains(&(ip, last_error.clone())) {
                shown.push(format!("{address}: {last_error}"));
                seen.push((ip, last_error));
            }
        }
        if shown.is_empty() { "no address".into() } else { shown.join("; ") }
    }

    /// Whether some candidate is connected and waits for the server's response.
    pub fn is_connected(&self) -> bool {
        self.candidates.iter().any(|candidate| matches!(candidate.state, State::Handshaking { .. }))
    }

    /// Whether the first candidate has been refused. Others may be dead ends that never answer.
    pub fn is_refused_at_best_address(&self) -> bool {
        let last_error = self.candidates.first().and_then(|best| best.last_error.as_ref());
        last_error.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Each candidate, and whether its latest attempt found no listener or somebody else's.
    pub(crate) fn refusals(&self) -> impl Iterator<Item = (&SocketAddress, bool)> {
        let is_refusal = |error: &io::Error| {
            is_rejection(error)
                || matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData)
        };
        self.candidates.iter().map(move |it| (&it.address, it.last_error.iter().any(is_refusal)))
    }

    /// Whether a listener has turned out to belong to another user or job.
    pub(crate) fn was_rejected(&self) -> bool {
        self.candidates.iter().flat_map(|candidate| &candidate.last_error).any(is_rejection)
    }

    fn step(&mut self) -> io::Result<Option<Authenticated>> {
        let now = Instant::now();
        // Whether the previous candidate is still connecting.
        let mut is_behind = false;
        for index in 0..self.candidates.len() {
            match self.candidates[index].state {
                State::Unused if is_behind && now < self.next_start => break,
                State::Unused => self.next_start = now + STAGGER,
                _ => {}
            }
            match self.advance_candidate(index, now) {
                Ok(None) => {}
                Ok(connection) => {
                    self.candidates.clear();
                    return Ok(connection);
                }
                Err(error) => self.record_failure(index, error, now)?,
            }
            let state = &self.candidates[index].state;
            is_behind = matches!(state, State::Connecting(_) | State::Handshaking { .. });
        }
        let has_failed = |candidate: &Candidate| matches!(candidate.state, State::Failed);
        if self.candidates.iter().all(has_failed) {
            return Err(io::Error::new(ErrorKind::ConnectionRefused, self.describe_failures()));
        }
        Ok(None)
    }

    /// Advances one candidate until it would block.
    fn advance_candidate(
        &mut self,
        index: usize,
        now: Instant,
    ) -> io::Result<Option<Authenticated>> {
        let rejection = |why: String| io::Error::new(ErrorKind::PermissionDenied, why);
        let Candidate { address, key, state, timer, .. } = &mut self.candidates[index];
        loop {
            *state = match std::mem::replace(state, State::Failed) {
                State::Unused => State::Connecting(match (&*address, &self.bind_to) {
                    (&SocketAddress::Tcp(to), Some(from)) => {
                        Socket::connect_through(from.device(), from.ip, to)?
                    }
                    _ => Socket::connect(address)?,
                }),
                State::BackingOff { until } if now >= until => State::Unused,
                State::Connecting(socket) if socket.is_connected()? => {
                    if socket.is_other_user() {
                        return Err(rejection("the listener belongs to another user".into()));
                    }
                    self.keepalive_timeout.map_or(Ok(()), |it| socket.set_keepalive_timeout(it))?;
                    *timer = self.keepalive_timeout.map(KeepaliveTimer::start);
                    let request = Handshake::new(key, Stage::Request, self.me)?;
                    request.send(&socket)?;
                    State::Handshaking { socket, request, response: HandshakeReader::zeroed() }
                }
                State::Handshaking { socket, request, mut response } => {
                    let Some(response) = response.read(&socket)? else {
                        timer.as_mut().map_or(Ok(()), |it| it.check(&socket))?;
                        *state = State::Handshaking { socket, request, response };
                        return Ok(None);
                    };
                    if !response.is_signed(key, Stage::Response(&request)) {
                        return Err(rejection("the listener has another job or secret".into()));
                    }
                    if self.server.is_some_and(|server| server != response.hello.rank) {
                        return Err(rejection(format!(
                            "the listener is rank {}",
                            response.hello.rank
                        )));
                    }
                    Handshake::new(key, Stage::Confirmation(&response), self.me)?.send(&socket)?;
                    return Ok(Some(Authenticated { socket, server: response.hello, key: *key }));
                }
                unchanged => {
                    *state = unchanged;
                    return Ok(None);
                }
            };
        }
    }

    /// Records a candidate's error, and schedules a retry if one may help. Fails if the process is
    /// out of resources.
    fn record_failure(&mut self, index: usize, error: io::Error, now: Instant) -> io::Result<()> {
        let is_transient = match error.kind() {
            // A full acceptor or listen backlog, or lost packets.
            ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe
            | ErrorKind::WriteZero
            | ErrorKind::WouldBlock
            | ErrorKind::TimedOut => true,
            // For the best address this is an outage; the others are probably just unreachable.
            ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable
            | ErrorKind::NetworkDown
            | ErrorKind::AddrNotAvailable => index == 0,
            // A local firewall. Our own rejections have the same kind, but no error number.
            _ => index == 0 && error.raw_os_error() == Some(libc::EPERM),
        };
        let is_fatal = is_out_of_resources(&error);
        let candidate = &mut self.candidates[index];
        if is_rejection(&error) || error.kind() == ErrorKind::InvalidData {
            candidate.retry_delay = REJECTED_RETRY_DELAY;
        }
        if is_transient || is_fatal || self.retries_all {
            candidate.state = State::BackingOff { until: now + candidate.retry_delay };
            candidate.retry_delay = (candidate.retry_delay * 2).min(MAX_RETRY_DELAY);
        }
        if is_fatal {
            return Err(error);
        }
        candidate.last_error = Some(error);
        Ok(())
    }
}

/// Whether `error` is a failed authentication, and not an error from the kernel.
fn is_rejection(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}
