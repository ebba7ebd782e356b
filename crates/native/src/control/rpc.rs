//! An outgoing RPC, as a state machine that never blocks.

use std::io;
use std::time::{Duration, Instant};

use iccl_bootstrap::Connector;
use iccl_core::transport::Lane;
use iccl_core::{Error, ErrorDetail};
use iccl_os::Socket;
use rustix::event::PollFd;

use super::framed_conn::FramedConn;

/// The timeout of every RPC but [`RpcKind::Connect`].
pub(super) const RPC_TIMEOUT: Duration = Duration::from_secs(5);

/// The delay before a connection that was declined or broke off is requested again.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// The kinds of RPC, with their requests and replies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RpcKind {
    /// The reply is one byte if this socket now is the lane's connection, and empty if another will
    /// be.
    Connect(Lane),
    /// The reply is a snapshot of each rank on the server's node, and then its failure if it has
    /// one.
    StatusQuery,
    /// The request is a failure, and the reply is empty.
    FailureNotice,
    /// The client is leaving, and asks the server to read its last bytes. Request and reply are
    /// empty.
    Drain,
    /// The request is filler, whose transfer the client times. The reply is empty.
    Probe,
    /// The request and the reply belong to `crate::inspect`, which is also the client.
    Inquiry,
    /// The reply is a `LinkEnd` for each of the server's addresses.
    Interfaces,
    /// The request is the connection's index, and filler. The reply is one byte if the server will
    /// read the lane's stripes from this socket, and empty if it has no descriptors to spare.
    ConnectExtra(Lane),
}

pub(super) struct Rpc {
    pub peer: usize,
    pub kind: RpcKind,
    request: Vec<u8>,
    stage: Stage,
    expiry: Option<Instant>,
    pub started: Instant,
}

enum Stage {
    Delayed { until: Instant },
    Connecting(Connector),
    Exchanging(FramedConn),
}

pub(super) enum Outcome {
    Pending(Rpc),
    Answered {
        reply: Vec<u8>,
        socket: Socket,
    },
    /// The error of [`Connector::advance`].
    Failed(io::Error),
    GivenUp,
}

impl Rpc {
    pub(super) fn new(peer: usize, kind: RpcKind, request: Vec<u8>) -> Self {
        let now = Instant::now();
        // The peer may only be stopped, and the operation that needs it has its own timeout.
        let expiry = (!matches!(kind, RpcKind::Connect(_))).then_some(now + RPC_TIMEOUT);
        Self { peer, kind, request, stage: Stage::Delayed { until: now }, expiry, started: now }
    }

    pub(super) fn failure_notice(peer: usize, failure: &Error) -> Self {
        Self::new(peer, RpcKind::FailureNotice, ErrorDetail::encode(failure, None))
    }

    pub(super) fn delayed(self) -> Self {
        Self { stage: Stage::Delayed { until: Instant::now() + RETRY_DELAY }, ..self }
    }

    /// Advances as far as it can without blocking.
    pub(super) fn advance(mut self, connector: impl Fn() -> Connector) -> Outcome {
        let now = Instant::now();
        let is_connect = self.expiry.is_none();
        // A stopped rank keeps every connection in its listen backlog. If queries were given up and
        // repeated, that would fill, and the rank would look as if its node were silent.
        if matches!(self.kind, RpcKind::StatusQuery | RpcKind::Interfaces)
            && matches!(&self.stage, Stage::Connecting(connector) if connector.is_connected())
        {
            self.expiry = Some(now + RPC_TIMEOUT);
        }
        while self.expiry.is_none_or(|expiry| now < expiry) {
            self.stage = match self.stage {
                Stage::Delayed { until } if now < until => return Outcome::Pending(self),
                Stage::Delayed { .. } => Stage::Connecting(connector()),
                Stage::Connecting(ref mut connector) => match connector.advance() {
                    Ok(None) => return Outcome::Pending(self),
                    Ok(Some(socket)) => {
                        Stage::Exchanging(FramedConn::new(socket).with_outgoing(&self.request))
                    }
                    Err(error) => return Outcome::Failed(error),
                },
                Stage::Exchanging(mut conn) => match conn.flush().and_then(|_| conn.receive()) {
                    Ok(None) => {
                        return Outcome::Pending(Self { stage: Stage::Exchanging(conn), ..self });
                    }
                    Ok(Some([])) | Err(_) if is_connect => {
                        Stage::Delayed { until: now + RETRY_DELAY }
                    }
                    Ok(Some(reply)) => {
                        return Outcome::Answered { reply: reply.to_vec(), socket: conn.socket };
                    }
                    Err(_) => break,
                },
            };
        }
        Outcome::GivenUp
    }

    /// If no address of the peer has accepted a connection, returns for how long, and what happened
    /// at each.
    pub(super) fn connect_problem(&self) -> Option<(Duration, String)> {
        let Stage::Connecting(connector) = &self.stage else { return None };
        let waited = self.started.elapsed();
        (waited >= RETRY_DELAY && !connector.is_connected())
            .then(|| (waited, connector.describe_failures()))
    }

    /// Whether the peer's kernel has accepted a connection.
    pub(super) fn is_connected(&self) -> bool {
        match &self.stage {
            Stage::Delayed { .. } => false,
            Stage::Connecting(connector) => connector.is_connected(),
            Stage::Exchanging(_) => true,
        }
    }

    pub(super) fn poll_fds(&self) -> Vec<PollFd<'_>> {
        match &self.stage {
            Stage::Delayed { .. } => Vec::new(),
            Stage::Connecting(connector) => connector.poll_fds().collect(),
            Stage::Exchanging(conn) => vec![conn.poll_fd()],
        }
    }

    /// When there is something to do even if no descriptor is ready.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let next = match &self.stage {
            Stage::Delayed { until } => Some(*until),
            Stage::Connecting(connector) => connector.wake_at(),
            Stage::Exchanging(_) => None,
        };
        next.into_iter().chain(self.expiry).min()
    }
}
