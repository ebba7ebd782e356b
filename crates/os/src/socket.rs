//! Stream sockets whose waits have deadlines, resume after signals, and never raise `SIGPIPE`.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fmt, io};

use iccl_core::clock::Deadline;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketAddrUnix,
    SocketFlags, SocketType, sockopt,
};

use crate::close_on_fork::CloseOnFork;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The idle time before a TCP keepalive, which is short enough for firewalls and NAT to keep a
/// connection.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// The address of a listener.
#[derive(Clone, PartialEq, Eq)]
pub enum SocketAddress {
    /// The name of an abstract Unix socket on this node. It disappears with its process, however
    /// that ends.
    Local(String),
    /// An IP address and a TCP port.
    Tcp(SocketAddr),
}

impl fmt::Display for SocketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this host"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// A non-blocking listener or connection, which forked children do not inherit. TCP sockets have
/// `TCP_NODELAY` and keepalives enabled.
#[derive(Debug)]
pub struct Socket(CloseOnFork);

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(CloseOnFork::new(fd))
    }
}

impl Socket {
    /// Listens on the abstract Unix socket `name`, or returns `None` if another socket is bound to
    /// it.
    pub fn try_listen_local(name: &str) -> io::Result<Option<Self>> {
        let socket = Self::new(AddressFamily::UNIX)?;
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        match net::bind(&socket, &name) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound?,
        }
        net::listen(&socket, i32::MAX)?;
        Ok(Some(socket))
    }

    /// Listens on a TCP address. The unspecified IPv6 address accepts IPv4 connections too.
    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::tcp(address)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // The last job's closed connections must not hold the port.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    /// Starts a non-blocking connect. Poll [`Self::is_connected`] for its result.
    pub fn connect(to: &SocketAddress) -> io::Result<Self> {
        let (started, socket) = match to {
            SocketAddress::Local(name) => {
                let socket = Self::new(AddressFamily::UNIX)?;
                (
                    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?),
                    socket,
                )
            }
            SocketAddress::Tcp(address) => {
                let socket = Self::tcp(*address)?;
                (net::connect(&socket, address), socket)
            }
        };
        socket.unless_failed(started)
    }

    /// Like [`Self::connect`], but through the interface `device` and from its address `source`,
    /// whatever the routing table says. Before Linux 5.7 this needs `CAP_NET_RAW`.
    pub fn connect_through(device: &str, source: IpAddr, to: SocketAddr) -> io::Result<Self> {
        let socket = Self::tcp(to)?;
        let (fd, name, len) = (socket.as_fd().as_raw_fd(), device.as_ptr(), device.len() as _);
        // SAFETY: the kernel reads at most `len` bytes at `name`, and `device` has that many.
        if unsafe {
            libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.cast(), len)
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        net::bind(&socket, &SocketAddr::new(source, 0))?;
        let started = net::connect(&socket, &to);
        socket.unless_failed(started)
    }

    fn unless_failed(self, connect: Result<(), Errno>) -> io::Result<Self> {
        match connect {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(self),
            Err(error) => Err(error.into()),
        }
    }

    /// Duplicates a socket that the launcher has left open as descriptor `number`.
    pub fn inherited(number: RawFd) -> io::Result<Self> {
        // SAFETY: `fcntl` takes any number, and what it returns is a new descriptor or -1.
        let socket = Self::from(unsafe {
            match libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) {
                -1 => return Err(io::Error::last_os_error()),
                copy => OwnedFd::from_raw_fd(copy),
            }
        });
        sockopt::socket_type(&socket)?;
        Ok(socket)
    }

    /// Like [`Self::inherited`], for a socket that must be a TCP listener.
    pub fn inherited_listener(number: RawFd) -> io::Result<Self> {
        let socket = Self::inherited(number)?;
        if !sockopt::socket_acceptconn(&socket)? {
            return Err(io::Error::other("it is not listening"));
        }
        rustix::io::ioctl_fionbio(&socket, true)?;
        socket.tune().map(|()| socket)
    }

    /// Returns whether a connect has completed, or the error with which it has failed.
    pub fn is_connected(&self) -> io::Result<bool> {
        if !poll_until(&mut [PollFd::new(self, PollFlags::OUT)], Some(Instant::now()))? {
            return Ok(false);
        }
        Ok(sockopt::socket_error(self)?.map(|()| true)?)
    }

    fn new(family: AddressFamily) -> io::Result<Self> {
        Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?.into())
    }

    // The connections that a listener accepts inherit its options.
    fn tcp(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Self::new(family)?;
        socket.tune()?;
        Ok(socket)
    }

    /// Enables `TCP_NODELAY` and keepalives.
    pub fn tune(&self) -> io::Result<()> {
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_socket_keepalive(self, true)?;
        Ok(sockopt::set_tcp_keepidle(self, KEEPALIVE)?)
    }

    /// Makes a TCP connection break if its peer's kernel does not answer for `timeout`, or if the
    /// peer leaves its window full for that long. A [`KeepaliveTimer`](crate::KeepaliveTimer) covers
    /// the cases in which the kernel does not.
    pub fn set_keepalive_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.set_probes(Self::keepalive_interval(timeout), timeout)?;
        Ok(sockopt::set_tcp_user_timeout(self, timeout.as_millis().try_into().unwrap_or(u32::MAX))?)
    }

    /// The time between two probes under [`Self::set_keepalive_timeout`].
    pub(crate) fn keepalive_interval(timeout: Duration) -> Duration {
        Duration::from_secs((timeout.as_secs() / 4).max(1))
    }

    /// Accepts a pending connection, if there is one.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        match net::accept_with(self, FLAGS).map_err(io::Error::from) {
            Err(error) if is_out_of_resources(&error) => Err(error),
            // Any other error belongs to a connection that has already gone.
            accepted => Ok(accepted.ok().map(Self::from)),
        }
    }

    /// Shuts a listener down and closes it. Closing alone would leave a forked child's copy
    /// listening.
    pub fn stop_listening(self) {
        _ = net::shutdown(&self, Shutdown::Read);
    }

    /// The local TCP address.
    pub fn address(&self) -> io::Result<SocketAddr> {
        Ok(net::getsockname(self)?.try_into()?)
    }

    /// The local IP address, unless it is a loopback address.
    pub fn route(&self) -> Option<IpAddr> {
        Some(self.address().ok()?.ip().to_canonical()).filter(|ip| !ip.is_loopback())
    }

    /// The peer's TCP address.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        net::getpeername(self).ok()??.try_into().ok()
    }

    /// The addresses of both ends of a TCP connection, for an error message. The kernel forgets the
    /// peer's once the connection has broken.
    pub fn describe_route(&self) -> String {
        let [here, there] = [self.address().ok(), self.peer_address()].map(|address| {
            let plain = address.map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
            plain.map_or("an unknown address".into(), |it| it.to_string())
        });
        format!("{here} to {there}")
    }

    /// Whether this is a Unix socket rather than a TCP socket.
    pub fn is_local(&self) -> bool {
        net::getsockname(self).is_ok_and(|at| at.address_family() == AddressFamily::UNIX)
    }

    /// Whether the peer is a process on this node that runs as another user.
    pub fn is_other_user(&self) -> bool {
        let user = rustix::process::geteuid().as_raw();
        self.is_local() && self.peer().is_none_or(|peer| peer.uid != user)
    }

    /// The credentials of a Unix socket's peer. The pid is 0 if the peer is outside our pid
    /// namespace, which rustix's own type cannot represent.
    pub fn peer(&self) -> Option<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, into) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the kernel writes at most `len` bytes to `peer`, for which any bytes are valid.
        let status =
            unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) };
        (status == 0).then_some(peer)
    }

    /// Reads the bytes that have arrived, and returns 0 if there are none. The end of the stream is
    /// reported as `UnexpectedEof`.
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        match net::recv(self, &mut *into, RecvFlags::DONTWAIT) {
            Ok((0, _)) if !into.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            read => Ok(read?.0),
        }
    }

    /// Writes as many bytes as fit in the socket's buffer, and returns 0 if it is full.
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        match net::send(self, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            written => Ok(written?),
        }
    }

    /// Like [`Self::try_write`], but gathers the bytes from several buffers.
    pub fn try_write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match net::sendmsg(self, parts, &mut SendAncillaryBuffer::default(), flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            written => Ok(written?),
        }
    }

    /// Blocks until `into` is full, or fails with `TimedOut` at `deadline`.
    pub fn read_exact(&self, mut into: &mut [u8], deadline: &Deadline) -> io::Result<()> {
        while !into.is_empty() {
            match self.try_read(into)? {
                0 => self.ready(PollFlags::IN, deadline)?,
                read => into = &mut into[read..],
            }
        }
        Ok(())
    }

    /// Blocks until all of `bytes` are written, or fails with `TimedOut` at `deadline`.
    pub fn write_all(&self, mut bytes: &[u8], deadline: &Deadline) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.try_write(bytes)? {
                0 => self.ready(PollFlags::OUT, deadline)?,
                written => bytes = &bytes[written..],
            }
        }
        Ok(())
    }

    /// Blocks until the socket is ready for one of `events`, or fails with `TimedOut` at
    /// `deadline`.
    pub fn ready(&self, events: PollFlags, deadline: &Deadline) -> io::Result<()> {
        let fds = &mut [PollFd::new(self, events)];
        while !poll_until(fds, Some(Instant::now() + deadline.next_sleep()))? {
            if deadline.has_passed() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether `error` means that this process is out of descriptors or memory, rather than that one
/// connection has failed.
pub fn is_out_of_resources(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

/// Blocks until one of `fds` is ready, or returns `false` at `deadline`.
pub fn poll_until(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Calls `attempt` with exponential back-off until it returns a value. Returns `None` at
/// `deadline`.
pub fn retry<T, E>(
    deadline: &Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let mut backoff =
        crate::Backoff::new(4, Duration::from_micros(100), Duration::from_millis(200));
    loop {
        let answer = attempt()?;
        if answer.is_some() || deadline.has_passed() {
            return Ok(answer);
        }
        std::thread::sleep(backoff.next().min(deadline.next_sleep()));
    }
}
