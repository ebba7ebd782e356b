//! Calls a [`Lobby`](crate::Lobby) at whichever of its addresses works, without ever blocking.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rustix::event::{PollFd, PollFlags};

use crate::greeting::{Greeting, Incoming, Turn};
use crate::socket::{Endpoint, is_shortage, wait};
use crate::{Addresses, Claim, Key, Socket};

/// The head start that each candidate gets on the next.
const STAGGER: Duration = Duration::from_millis(25);
/// The pause before calling a candidate again doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(500), Duration::from_millis(200));

/// An outgoing call. Call [`Self::advance`] at first, and then whenever one of
/// [`Self::poll_fds`] is ready or [`Self::wake_at`] has come.
pub struct Dial {
    key: Key,
    me: Claim,
    /// `None` takes anybody who holds the key.
    callee: Option<u32>,
    /// Whether the callee may not be listening yet, so that no failure is final.
    is_patient: bool,
    candidates: Vec<Candidate>,
    /// When the first unused candidate starts, unless those before it fail sooner.
    next_start: Instant,
}

struct Candidate {
    endpoint: Endpoint,
    state: State,
    pause: Duration,
    trouble: Option<io::Error>,
}

enum State {
    Unused,
    Connecting(Socket),
    Calling { socket: Socket, call: Greeting, answer: Incoming },
    Resting { until: Instant },
    Failed,
}

impl Dial {
    /// Calls the rank `callee`, which is listening at `addresses` with `key`, as `me`.
    pub fn new(addresses: &Addresses, key: Key, me: Claim, callee: u32) -> Self {
        Self { callee: Some(callee), ..Self::anybody(addresses.iter().map(Endpoint::Tcp), key, me) }
    }

    /// Calls whoever is listening at one of `endpoints` with `key`.
    pub(crate) fn anybody(
        endpoints: impl IntoIterator<Item = Endpoint>,
        key: Key,
        me: Claim,
    ) -> Self {
        let unused =
            |endpoint| Candidate { endpoint, state: State::Unused, pause: PAUSES.0, trouble: None };
        let candidates = endpoints.into_iter().map(unused).collect();
        Self { key, me, callee: None, is_patient: false, candidates, next_start: Instant::now() }
    }

    /// Keeps calling the candidates that have failed.
    pub fn patient(self) -> Self {
        Self { is_patient: true, ..self }
    }

    /// What to wait on.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.candidates.iter().filter_map(|candidate| match &candidate.state {
            State::Connecting(socket) => Some(PollFd::new(socket, PollFlags::OUT)),
            State::Calling { socket, .. } => Some(PollFd::new(socket, PollFlags::IN)),
            _ => None,
        })
    }

    /// When there is something to do even if no descriptor is ready.
    pub fn wake_at(&self) -> Option<Instant> {
        let times = self.candidates.iter().filter_map(|candidate| match candidate.state {
            State::Unused => Some(self.next_start),
            State::Resting { until } => Some(until),
            _ => None,
        });
        times.min()
    }

    /// Does what can be done now, and returns the connection once the callee has proved itself.
    ///
    /// # Errors
    ///
    /// `ConnectionRefused` once the callee is known to be at none of its addresses. Any other error
    /// means that this process is out of descriptors or memory.
    pub fn advance(&mut self) -> io::Result<Option<Socket>> {
        Ok(self.step()?.map(|(socket, _)| socket))
    }

    /// Blocks until the call is answered, and says by whom. Returns `None` at `deadline`, after
    /// which the call may go on.
    pub(crate) fn wait(&mut self, deadline: Instant) -> io::Result<Option<(Socket, Claim)>> {
        loop {
            let answered = self.step()?;
            if answered.is_some() || Instant::now() >= deadline {
                return Ok(answered);
            }
            let until = self.wake_at().map_or(deadline, |wake_at| wake_at.min(deadline));
            wait(&mut Vec::from_iter(self.poll_fds()), Some(until))?;
        }
    }

    /// What has become of each candidate, for an error message.
    pub fn troubles(&self) -> String {
        let each =
            self.candidates.iter().map(|Candidate { endpoint, trouble, .. }| match trouble {
                Some(trouble) => format!("{endpoint}: {trouble}"),
                None => format!("{endpoint}: no answer"),
            });
        each.reduce(|all, next| format!("{all}; {next}")).unwrap_or_else(|| "no address".into())
    }

    /// Whether a listener has turned out to belong to another user or job.
    pub(crate) fn met_a_stranger(&self) -> bool {
        let mut troubles = self.candidates.iter().flat_map(|candidate| &candidate.trouble);
        troubles.any(|trouble| trouble.kind() == ErrorKind::PermissionDenied)
    }

    fn step(&mut self) -> io::Result<Option<(Socket, Claim)>> {
        let now = Instant::now();
        // Whether the candidate before the current one is still under way.
        let mut is_behind = false;
        for index in 0..self.candidates.len() {
            match self.candidates[index].state {
                State::Unused if is_behind && now < self.next_start => break,
                State::Unused => self.next_start = now + STAGGER,
                _ => {}
            }
            match self.progress(index, now) {
                Ok(None) => {}
                Ok(answered) => {
                    self.candidates.clear();
                    return Ok(answered);
                }
                Err(error) => self.set_back(index, error, now)?,
            }
            let state = &self.candidates[index].state;
            is_behind = matches!(state, State::Connecting(_) | State::Calling { .. });
        }
        let has_failed = |candidate: &Candidate| matches!(candidate.state, State::Failed);
        if self.candidates.iter().all(has_failed) {
            return Err(io::Error::new(ErrorKind::ConnectionRefused, self.troubles()));
        }
        Ok(None)
    }

    /// Takes one candidate as far as it will go.
    fn progress(&mut self, index: usize, now: Instant) -> io::Result<Option<(Socket, Claim)>> {
        let refusal = |why: String| io::Error::new(ErrorKind::PermissionDenied, why);
        let Candidate { endpoint, state, .. } = &mut self.candidates[index];
        loop {
            *state = match std::mem::replace(state, State::Failed) {
                State::Unused => State::Connecting(Socket::connect(endpoint)?),
                State::Resting { until } if now >= until => State::Unused,
                State::Connecting(socket) if socket.is_connected()? => {
                    if socket.is_other_user() {
                        return Err(refusal("the listener belongs to another user".into()));
                    }
                    let call = Greeting::new(&self.key, Turn::Call, self.me)?;
                    call.send(&socket)?;
                    State::Calling { socket, call, answer: Incoming::zeroed() }
                }
                State::Calling { socket, call, mut answer } => {
                    let Some(answer) = answer.read(&socket)? else {
                        *state = State::Calling { socket, call, answer };
                        return Ok(None);
                    };
                    if !answer.is_signed(&self.key, Turn::Answer(&call)) {
                        return Err(refusal("the listener has another job or secret".into()));
                    }
                    if self.callee.is_some_and(|callee| callee != answer.claim.rank) {
                        return Err(refusal(format!("the listener is rank {}", answer.claim.rank)));
                    }
                    Greeting::new(&self.key, Turn::Confirmation(&answer), self.me)?
                        .send(&socket)?;
                    return Ok(Some((socket, answer.claim)));
                }
                unchanged => {
                    *state = unchanged;
                    return Ok(None);
                }
            };
        }
    }

    fn set_back(&mut self, index: usize, error: io::Error, now: Instant) -> io::Result<()> {
        let may_pass = match error.kind() {
            // A full lobby or backlog, or lost packets.
            ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe
            | ErrorKind::WriteZero
            | ErrorKind::WouldBlock
            | ErrorKind::TimedOut => true,
            // For the best address this is an outage; for the others, a dead end.
            ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable
            | ErrorKind::NetworkDown
            | ErrorKind::AddrNotAvailable => index == 0,
            // A local firewall, unlike our own refusals of this kind.
            _ => index == 0 && error.raw_os_error() == Some(libc::EPERM),
        };
        let is_fatal = is_shortage(&error);
        let candidate = &mut self.candidates[index];
        if may_pass || is_fatal || self.is_patient {
            candidate.state = State::Resting { until: now + candidate.pause };
            candidate.pause = (candidate.pause * 2).min(PAUSES.1);
        }
        if is_fatal {
            return Err(error);
        }
        candidate.trouble = Some(error);
        Ok(())
    }
}
