//! Measures the path to a rank of another node, with a short burst to its control thread.
//!
//! Both figures are the kernel's, and the best that it has seen. So they do not depend on when either
//! process gets to run.

use std::io;
use std::time::{Duration, Instant};

use iccl_core::clock::Deadline;
use iccl_core::{Context, NetworkPath, Result};
use iccl_os::{Socket, is_out_of_resources, poll_until};
use rustix::net::sockopt::set_socket_linger;

use super::ControlPlane;
use super::framed_conn::FramedConn;
use super::purpose::Purpose;
use super::rpc::RpcKind;

const BURST_BYTES: usize = 512 << 10;

/// A burst that has not arrived is cut off after this many round trips, but not before this time.
const MAX_ROUND_TRIPS: u32 = 5;
const MIN_DURATION: Duration = Duration::from_millis(10);

/// The least time between two readings of the kernel's figures.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(50);

/// How long the peer's kernel may take to accept the connection, and the peer to answer.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// The least bandwidth, 1 Gbit/s, that is assumed of a path which the burst did not fill.
const UNFILLED_BYTES_PER_SECOND: u64 = 125_000_000;

impl ControlPlane {
    /// Measures the path to `peer`, or gives up by `deadline`.
    ///
    /// A peer that cannot be reached is no error here. If it has died, the bootstrap says so, and a
    /// blocked route is reported when something needs it.
    pub(crate) fn probe(&self, peer: usize, deadline: &Deadline) -> Result<Option<NetworkPath>> {
        match self.connect_probe(peer, deadline).and_then(|socket| measure(socket, deadline)) {
            Err(error) if !is_out_of_resources(&error) => {
                tracing::debug!(rank = self.peers.rank, peer, %error, "could not measure the path");
                Ok(None)
            }
            path => path.map(Some).context("measure the path to another node"),
        }
    }

    fn connect_probe(&self, peer: usize, deadline: &Deadline) -> io::Result<Socket> {
        let mut connector = self.connector(peer, Purpose::Rpc(RpcKind::Probe));
        let limits = [CONNECT_TIMEOUT, HANDSHAKE_TIMEOUT].map(|limit| deadline.within(limit));
        loop {
            if let Some(socket) = connector.advance()? {
                return Ok(socket);
            }
            let deadline = &limits[usize::from(connector.is_connected())];
            if deadline.has_passed() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let until = Instant::now() + deadline.next_sleep();
            let until = connector.wake_at().map_or(until, |wake_at| wake_at.min(until));
            poll_until(&mut Vec::from_iter(connector.poll_fds()), Some(until))?;
        }
    }
}

fn measure(socket: Socket, deadline: &Deadline) -> io::Result<NetworkPath> {
    // What is still unsent at the end must not compete with the first calls.
    set_socket_linger(&socket, Some(Duration::ZERO))?;
    let mut conn = FramedConn::new(socket).with_outgoing(&vec![0; BURST_BYTES]);
    let (started, mut rate) = (Instant::now(), BestRate::default());
    loop {
        conn.flush()?;
        let has_arrived = conn.receive()?.is_some();
        let (flow, elapsed) = (conn.socket.tcp_flow()?, started.elapsed());
        if flow.min_rtt.is_zero() {
            return Err(io::Error::other("the kernel reports no round-trip time"));
        }
        rate.record(elapsed, flow.delivery_rate);
        let is_over = elapsed >= MIN_DURATION.max(MAX_ROUND_TRIPS * flow.min_rtt);
        if has_arrived || is_over || deadline.has_passed() {
            return Ok(NetworkPath::new(flow.min_rtt, rate.estimate(elapsed, flow.min_rtt)));
        }
        let next_sample = Instant::now() + (flow.min_rtt / 4).max(SAMPLE_INTERVAL);
        poll_until(&mut [conn.poll_fd()], Some(next_sample))?;
    }
}

/// The highest delivery rate of a burst, in bytes per second.
#[derive(Default)]
struct BestRate {
    best: u64,
    /// When the rate last grew by a quarter, and to what.
    last_rise: (Duration, u64),
}

impl BestRate {
    fn record(&mut self, elapsed: Duration, rate: u64) {
        self.best = self.best.max(rate);
        if rate > self.last_rise.1.saturating_add(self.last_rise.1 / 4) {
            self.last_rise = (elapsed, rate);
        }
    }

    /// As in BBR, the path is taken to be full once the rate has stopped rising. Until then the rate
    /// shows only how far slow start has come.
    fn estimate(&self, elapsed: Duration, round_trip: Duration) -> u64 {
        let is_full = elapsed >= self.last_rise.0 + 2 * round_trip;
        if is_full { self.best } else { self.best.max(UNFILLED_BYTES_PER_SECOND) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate from one rate for each round trip.
    fn estimate(rates: &[u64]) -> u64 {
        let (round_trip, mut best) = (Duration::from_millis(20), BestRate::default());
        (1..).zip(rates).for_each(|(trip, &rate)| best.record(trip * round_trip, rate));
        best.estimate(rates.len() as u32 * round_trip, round_trip)
    }

    #[test]
    fn slow_start_is_not_taken_for_the_bandwidth() {
        assert_eq!(estimate(&[100, 200, 400, 800, 1600]), UNFILLED_BYTES_PER_SECOND);
        assert_eq!(estimate(&[100, 200, 400, 420, 90]), 420);
        assert_eq!(estimate(&[1 << 30, 1 << 31]), 1 << 31);
    }
}
