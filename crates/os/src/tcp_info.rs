//! Asks the kernel whether the other end of a TCP connection answers, and how fast data gets there.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, io, mem};

use rustix::net::sockopt;

use crate::Socket;

// From the kernel's `tcp_states.h`.
const TCP_ESTABLISHED: u8 = 1;
const TCP_CLOSE: u8 = 7;

/// The kernel's limit on `TCP_KEEPCNT`.
const MAX_PROBES: u64 = 127;

/// The state of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    /// It is established, and the peer's kernel is not overdue with an answer. The peer's process
    /// may be stopped, with a full receive window.
    Answering,
    /// It is established, but retransmissions or probes have gone unanswered. Nothing has arrived
    /// for this long.
    Silent(Duration),
    /// One side has sent a FIN.
    Closing,
    /// It has been reset, has timed out, or has been shut down by both sides.
    Closed,
}

/// The flow of data on a TCP connection at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpFlow {
    /// The bytes that the peer has acknowledged so far.
    pub delivered: u64,
    /// The bytes that have arrived from the peer so far.
    pub received: u64,
    /// The bytes that are sent and not acknowledged, in whole segments.
    pub in_flight: u64,
    /// The bytes that the kernel has not sent yet.
    pub unsent: u64,
    /// The maximum segment size.
    pub segment: u64,
    /// The receiver's window in bytes.
    pub receiver_window: u64,
    /// The kernel's latest measurement in bytes per second.
    pub delivery_rate: u64,
    /// The bytes per second that congestion control allows.
    pub pacing_rate: u64,
    /// The round-trip time without queues, or 0 if it is unknown.
    pub min_rtt: Duration,
    /// For how long the receiver's window has been full so far.
    pub receiver_limited: Duration,
}

/// About the most bytes that one connection can have in flight, with this node's limits on socket
/// buffers at both ends.
pub fn max_tcp_window() -> u64 {
    const USUAL_SEND_BUFFER: u64 = 4 << 20;
    static WINDOW: OnceLock<u64> = OnceLock::new();
    let limit = |name: &str| -> Option<u64> {
        let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).ok()?;
        text.split_whitespace().last()?.parse().ok()
    };
    *WINDOW.get_or_init(|| {
        // Up to half of a receive buffer is overhead.
        let receive = limit("tcp_rmem").map_or(u64::MAX, |bytes| bytes / 2);
        limit("tcp_wmem").unwrap_or(USUAL_SEND_BUFFER).min(receive)
    })
}

impl Socket {
    fn tcp_info(&self) -> io::Result<libc::tcp_info> {
        // SAFETY: `tcp_info` consists of integers, for which zero is valid.
        let mut info: libc::tcp_info = unsafe { mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        let (fd, into) = (self.as_fd().as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes to `info`, for which any bytes are valid.
        if unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(info)
    }

    /// For how long neither data nor an acknowledgement has arrived on this TCP connection.
    pub(crate) fn silence(&self) -> io::Result<Duration> {
        Ok(Duration::from_millis(silence_ms(&self.tcp_info()?).into()))
    }

    /// The flow of data on this TCP connection. What the kernel is too old to report is 0.
    pub fn tcp_flow(&self) -> io::Result<TcpFlow> {
        let info = self.tcp_info()?;
        let segment = u64::from(info.tcpi_snd_mss);
        let min_rtt = if info.tcpi_min_rtt == u32::MAX { 0 } else { info.tcpi_min_rtt };
        Ok(TcpFlow {
            delivered: info.tcpi_bytes_acked,
            received: info.tcpi_bytes_received,
            in_flight: u64::from(info.tcpi_unacked) * segment,
            unsent: info.tcpi_notsent_bytes.into(),
            segment,
            receiver_window: info.tcpi_snd_wnd.into(),
            delivery_rate: info.tcpi_delivery_rate,
            pacing_rate: info.tcpi_pacing_rate,
            min_rtt: Duration::from_micros(min_rtt.into()),
            receiver_limited: Duration::from_micros(info.tcpi_rwnd_limited),
        })
    }

    /// The state of this TCP connection.
    pub fn tcp_state(&self) -> io::Result<TcpState> {
        let info = self.tcp_info()?;
        // A long silence alone means nothing, since the probes of a full window are up to two
        // minutes apart. So are the retransmissions to a receiver that acknowledges and drops them.
        let silence_ms = silence_ms(&info);
        let is_overdue = info.tcpi_probes >= 2
            || (info.tcpi_retransmits >= 2 && info.tcpi_last_data_sent < silence_ms);
        Ok(match info.tcpi_state {
            TCP_ESTABLISHED if is_overdue => {
                TcpState::Silent(Duration::from_millis(silence_ms.into()))
            }
            TCP_ESTABLISHED => TcpState::Answering,
            TCP_CLOSE => TcpState::Closed,
            _ => TcpState::Closing,
        })
    }

    /// Makes the kernel probe this connection at every `interval` while it is idle, and keep it for
    /// at least `timeout` if its limits allow. `interval` counts in whole seconds.
    pub fn set_probes(&self, interval: Duration, timeout: Duration) -> io::Result<()> {
        let seconds = interval.as_secs().max(1);
        let count = (timeout.as_secs() / seconds + 1).min(MAX_PROBES);
        sockopt::set_tcp_keepidle(self, Duration::from_secs(seconds))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(seconds))?;
        Ok(sockopt::set_tcp_keepcnt(self, count as u32)?)
    }
}

fn silence_ms(info: &libc::tcp_info) -> u32 {
    info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv)
}
