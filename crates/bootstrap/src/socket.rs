//! Stream sockets whose waits have deadlines, survive signals and raise none.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::Key;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A non-blocking listener or connection.
pub(crate) struct Socket(OwnedFd);

impl Socket {
    /// Listens on this host under the name that `key` gives, unless another socket already does.
    ///
    /// The name is abstract, so it vanishes with the process however that ends.
    pub(crate) fn claim(key: &Key) -> io::Result<Option<Self>> {
        let socket = Self::new(AddressFamily::UNIX)?;
        match net::bind(&socket, &local_address(key)?) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound?,
        }
        net::listen(&socket, i32::MAX)?;
        Ok(Some(socket))
    }

    /// Connects to whoever has claimed `key`'s name, if anybody has and is taking connections.
    pub(crate) fn call_claimant(key: &Key) -> io::Result<Option<Self>> {
        let socket = Self::new(AddressFamily::UNIX)?;
        match net::connect(&socket, &local_address(key)?) {
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            connected => Ok(connected.map(|()| Some(socket))?),
        }
    }

    fn new(family: AddressFamily) -> io::Result<Self> {
        Ok(Self(net::socket_with(family, SocketType::STREAM, FLAGS, None)?))
    }

    /// The next connection that is waiting, if there is one.
    pub(crate) fn accept(&self) -> io::Result<Option<Self>> {
        match net::accept_with(self, FLAGS) {
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                Err(error.into())
            }
            // Any other error belongs to a connection that has already gone.
            accepted => Ok(accepted.ok().map(Self)),
        }
    }

    /// Whether the other end is a process of this host that runs as somebody else.
    pub(crate) fn is_other_user(&self) -> bool {
        let local =
            net::getsockname(self).is_ok_and(|at| at.address_family() == AddressFamily::UNIX);
        local
            && !sockopt::socket_peercred(self)
                .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    /// Reads what has arrived, which may be nothing. The end of the stream is an error.
    pub(crate) fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        match net::recv(self, &mut *into, RecvFlags::empty()) {
            Ok((0, _)) if !into.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            read => Ok(read?.0),
        }
    }

    pub(crate) fn read_exact(&self, mut into: &mut [u8], deadline: Instant) -> io::Result<()> {
        while !into.is_empty() {
            match self.try_read(into)? {
                0 => self.ready(PollFlags::IN, deadline)?,
                read => into = &mut into[read..],
            }
        }
        Ok(())
    }

    pub(crate) fn write_all(&self, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
        while !bytes.is_empty() {
            match net::send(self, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN | Errno::INTR) => self.ready(PollFlags::OUT, deadline)?,
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }

    pub(crate) fn ready(&self, events: PollFlags, deadline: Instant) -> io::Result<()> {
        match wait(&mut [PollFd::new(self, events)], Some(deadline))? {
            true => Ok(()),
            false => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn local_address(key: &Key) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(key.public_name().as_bytes())?)
}

/// Blocks until one of `fds` is ready, or returns `false` at `deadline`.
pub(crate) fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Calls `attempt`, ever less often, until it has an answer. Returns `None` at `deadline`.
pub(crate) fn retry<T, E>(
    deadline: Instant,
    mut attempt: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let mut pause = Duration::from_micros(100);
    loop {
        let answer = attempt()?;
        let left = deadline.saturating_duration_since(Instant::now());
        if answer.is_some() || left.is_zero() {
            return Ok(answer);
        }
        std::thread::sleep(pause.min(left));
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
