//! The sockets that carry data: their errors, and how their last bytes are delivered when a rank
//! leaves.
//!
//! A send returns once the kernel has its bytes. The kernel drops undelivered bytes if the closed
//! socket has or gets any input, or if the receiver leaves them for some minutes. So a leaving rank
//! waits until they are acknowledged. A receiver that is in no call would not read them, so its
//! control thread is asked to read them into memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use iccl_core::lock;
use iccl_os::process::{Drain, DrainTimer};
use iccl_os::{Socket, TcpState, poll_until};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown, sockopt};

use super::extra_budget::Permit;
use super::{ControlPlane, Role};

/// How often a leaving rank asks its receivers to drain their sockets.
const DRAIN_REQUEST_INTERVAL: Duration = Duration::from_millis(10);

/// One request has up to 256 reads of this length, which is more than two kernels hold by default.
const READ_BYTES: usize = 64 << 10;

/// One connection's socket. The control thread may read its input ahead of the transport.
pub(crate) struct DataSocket {
    pub(crate) socket: Socket,
    pub(super) peer: usize,
    /// Both addresses. The kernel forgets the peer's when the connection is reset.
    pub(super) route: String,
    control_plane: Weak<ControlPlane>,
    /// Input that was read ahead. It precedes the bytes that are still in the socket.
    buffered: Mutex<VecDeque<u8>>,
    has_sent_end: AtomicBool,
    /// The first error. The kernel reports it only once, to whichever call comes first.
    error: OnceLock<Errno>,
    /// Whether [`Self::inspect`] has found it closing or broken, and so has no more to report.
    is_retired: AtomicBool,
    /// Whether the previous inspection found it silent.
    was_silent: AtomicBool,
    /// Whether it is an extra connection that the peer has not sent on yet. The peer may have given
    /// it up without this rank's knowledge, so its faults do not count.
    is_unused: AtomicBool,
    _permit: Option<Permit>,
}

/// Why a connection is not in working order.
pub(super) enum Fault {
    /// A rank has closed it, or its error has been returned before.
    Ended,
    /// It has been silent for too long, but the answer to a probe may be on its way.
    MaybeSilent,
    /// It is still silent at the next inspection.
    Silent,
    Broken(io::Error),
}

impl DataSocket {
    /// A socket whose errors no control plane is told of.
    pub(crate) fn new(peer: usize, socket: Socket) -> Self {
        Self {
            route: socket.describe_route(),
            socket,
            peer,
            control_plane: Weak::new(),
            buffered: Mutex::default(),
            has_sent_end: false.into(),
            error: OnceLock::new(),
            is_retired: false.into(),
            was_silent: false.into(),
            is_unused: false.into(),
            _permit: None,
        }
    }

    /// Notes that the peer has sent a stripe on this connection.
    #[inline]
    pub(crate) fn note_use(&self) {
        self.is_unused.store(false, Relaxed);
    }

    /// As [`Socket::try_write`].
    #[inline]
    pub(crate) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.try_write(bytes).inspect_err(|error| self.record(error))
    }

    /// As [`Socket::try_write_vectored`].
    #[inline]
    pub(crate) fn try_write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.try_write_vectored(parts).inspect_err(|error| self.record(error))
    }

    #[inline]
    fn read_socket(&self, into: &mut [u8]) -> io::Result<usize> {
        self.socket.try_read(into).inspect_err(|error| self.record(error))
    }

    /// Keeps the first error for the control thread. End of file and `EPIPE` say nothing about the
    /// network: they follow either the peer's FIN or an error that has been recorded.
    #[cold]
    fn record(&self, error: &io::Error) {
        if let Some(errno) = Errno::from_io_error(error).filter(|&errno| errno != Errno::PIPE)
            && self.error.set(errno).is_ok()
            && let Some(control_plane) = self.control_plane.upgrade()
        {
            control_plane.data_sockets.has_error.store(true, Release);
            control_plane.wake_thread();
        }
    }

    /// Fails if the connection has ended, or has been silent for `timeout`.
    pub(super) fn inspect(&self, timeout: Duration) -> Result<(), Fault> {
        if self.is_retired.load(Relaxed) || self.has_sent_end.load(Relaxed) {
            return Err(Fault::Ended);
        }
        if self.is_unused.load(Relaxed) {
            return Ok(());
        }
        let state = self.socket.tcp_state().unwrap_or(TcpState::Answering);
        // Before it is closed, the socket's error may be a passing one, such as a missing route.
        if state == TcpState::Closed
            && let Ok(Err(errno)) = sockopt::socket_error(&self.socket)
        {
            self.record(&errno.into());
        }
        let error = self.error.get();
        // A rank that has left may take its node along, so its socket's later errors do not count.
        self.is_retired.store(error.is_some() || state == TcpState::Closing, Relaxed);
        if let Some(&errno) = error {
            return Err(Fault::Broken(errno.into()));
        }
        let is_silent = matches!(state, TcpState::Silent(length) if length >= timeout);
        let was_silent = self.was_silent.swap(is_silent, Relaxed);
        match state {
            TcpState::Closing | TcpState::Closed => Err(Fault::Ended),
            _ if is_silent && was_silent => Err(Fault::Silent),
            _ if is_silent => Err(Fault::MaybeSilent),
            _ => Ok(()),
        }
    }

    /// As [`Socket::try_read`].
    #[inline]
    pub(crate) fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut buffered = lock(&self.buffered);
        if buffered.is_empty() {
            return self.read_socket(into);
        }
        let len = into.len().min(buffered.len());
        buffered.read_exact(&mut into[..len])?;
        if buffered.is_empty() {
            buffered.shrink_to_fit();
        }
        Ok(len)
    }

    /// Moves what has arrived out of the kernel, unless the transport is reading just now.
    fn buffer_input(&self) {
        let Ok(mut buffered) = self.buffered.try_lock() else { return };
        let mut bytes = vec![0; READ_BYTES];
        for _ in 0..256 {
            match self.read_socket(&mut bytes) {
                Ok(len @ 1..) => buffered.extend(&bytes[..len]),
                _ => break,
            }
        }
    }

    /// Whether the peer has closed its end, which is only seen after all of its data has arrived.
    pub(crate) fn has_ended(&self) -> bool {
        let end = PollFd::new(&self.socket, PollFlags::RDHUP);
        poll_until(&mut [end], Some(Instant::now())).unwrap_or(true)
    }

    /// Shuts down the sending side. A peer that leaves too then need not wait for an
    /// acknowledgement.
    pub(crate) fn end(&self) {
        self.has_sent_end.store(shutdown(&self.socket, Shutdown::Write).is_ok(), Relaxed);
    }

    /// The bytes in the kernel's send queue that `request` counts, not including the FIN.
    fn queued(&self, request: libc::Ioctl) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the callers' requests store one `int`, or fail and store nothing.
        unsafe { libc::ioctl(self.socket.as_fd().as_raw_fd(), request, &raw mut bytes) };
        (bytes as u64).saturating_sub(self.has_sent_end.load(Relaxed).into())
    }

    fn unacknowledged(&self) -> u64 {
        self.queued(libc::TIOCOUTQ)
    }

    fn unsent(&self) -> u64 {
        self.queued(libc::SIOCOUTQNSD as libc::Ioctl)
    }
}

/// All of one rank's data sockets, including those that the transport has not taken yet.
#[derive(Default)]
pub(crate) struct DataSockets {
    all: Mutex<Vec<Weak<DataSocket>>>,
    /// Whether a socket has recorded an error that the control thread has not looked for.
    has_error: AtomicBool,
    drain_timer: DrainTimer,
    last_asked: Mutex<Option<Instant>>,
}

impl ControlPlane {
    pub(super) fn add_data_socket(
        self: &Arc<Self>,
        peer: usize,
        role: Role,
        socket: Socket,
        permit: Option<Permit>,
    ) -> Arc<DataSocket> {
        let data_socket = Arc::new(DataSocket {
            control_plane: Arc::downgrade(self),
            route: self.describe_route(&socket),
            is_unused: matches!(role, Role::Receiving(_)).into(),
            _permit: permit,
            ..DataSocket::new(peer, socket)
        });
        lock(&self.data_sockets.all).push(Arc::downgrade(&data_socket));
        data_socket
    }
}

impl DataSockets {
    pub(super) fn take_has_error(&self) -> bool {
        self.has_error.swap(false, Acquire)
    }

    pub(super) fn open(&self) -> Vec<Arc<DataSocket>> {
        lock(&self.all).iter().filter_map(Weak::upgrade).collect()
    }

    /// Reads ahead from `peer`, which is leaving, to make space for its last bytes.
    pub(crate) fn buffer_input_from(&self, peer: usize) {
        self.open().iter().filter(|it| it.peer == peer).for_each(|it| it.buffer_input());
    }

    fn is_time_to_ask(&self) -> bool {
        let mut last_asked = lock(&self.last_asked);
        let is_due = last_asked.is_none_or(|asked| asked.elapsed() >= DRAIN_REQUEST_INTERVAL);
        if is_due {
            *last_asked = Some(Instant::now());
        }
        is_due
    }
}

impl Drain for ControlPlane {
    fn is_draining(&self) -> bool {
        let mut behind = self.data_sockets.open();
        behind.retain(|it| it.unacknowledged() > 0 && !it.has_ended());
        let bytes = behind.iter().map(|it| it.unacknowledged()).reduce(u64::wrapping_add);
        if self.peers.failure().is_some() || !self.data_sockets.drain_timer.keep_waiting(bytes) {
            // With no input unread, a socket closes with a FIN. Its peer then sees no fault of the
            // network, and the kernel goes on trying for a peer that is only stopped.
            self.data_sockets.open().iter().for_each(|it| it.buffer_input());
            return false;
        }
        behind.retain(|it| it.unsent() > 0);
        if !behind.is_empty() && self.data_sockets.is_time_to_ask() {
            self.request_drain(behind.iter().map(|it| it.peer));
        }
        true
    }
}
