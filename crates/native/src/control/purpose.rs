//! What a connection to a control thread is for, as its client says in the handshake.

use iccl_core::transport::Lane;

use super::rpc::RpcKind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Rpc(RpcKind),
    /// After the handshake, the connection belongs to `keepalive`.
    Keepalive {
        had_given_up: bool,
    },
    /// After the handshake, the connection belongs to the recovery thread.
    Recovery,
}

impl Purpose {
    const ALL: &[Self] = &[
        Self::Rpc(RpcKind::Connect(Lane::Collective)),
        Self::Rpc(RpcKind::Connect(Lane::PointToPoint)),
        Self::Rpc(RpcKind::StatusQuery),
        Self::Rpc(RpcKind::FailureNotice),
        Self::Rpc(RpcKind::Drain),
        Self::Rpc(RpcKind::Probe),
        Self::Keepalive { had_given_up: false },
        Self::Keepalive { had_given_up: true },
        Self::Recovery,
        Self::Rpc(RpcKind::Inquiry),
        Self::Rpc(RpcKind::Interfaces),
        Self::Rpc(RpcKind::ConnectExtra(Lane::Collective)),
        Self::Rpc(RpcKind::ConnectExtra(Lane::PointToPoint)),
    ];

    /// The `detail` of the client's `Hello`.
    pub(super) fn encode(self) -> u32 {
        Self::ALL.iter().take_while(|&&other| other != self).count() as u32
    }

    pub(super) fn decode(detail: u32) -> Option<Self> {
        Self::ALL.get(detail as usize).copied()
    }
}
