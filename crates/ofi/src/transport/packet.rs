//! The wire format. A packet is one libfabric message.

use bytemuck::{Pod, Zeroable};
use iccl_core::rma::RemoteAddr;
use iccl_core::transport::{Header, LANES, Lane, credits};

/// The values of [`PacketHeader::kind`] other than a lane's number.
pub(super) mod kind {
    /// Plus a lane's number: a message whose [`Source`](super::Source) takes the place of its
    /// payload.
    pub(in super::super) const DETACHED: u32 = 2;
    /// Only a packet header, which returns credits.
    pub(in super::super) const CREDIT: u32 = 4;
    /// The sender is closing after `seq` data packets, and wants them acknowledged.
    pub(in super::super) const FIN: u32 = 5;
    /// The sender has received `seq` data packets.
    pub(in super::super) const ACK: u32 = 6;
    /// Lists the sender's adapters.
    pub(in super::super) const ADAPTERS: u32 = 7;
    /// Only a packet header, which says that payloads have been read. A call waits for it, so the
    /// closing handshake counts it as a data packet.
    pub(in super::super) const READ: u32 = 8;
}

/// The start of every packet. In the first packet of a message, the message's [`Header`] follows.
/// The rest is payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PacketHeader {
    /// The receiver's password, which only the ranks of its communicator know.
    pub password: u64,
    pub source: u32,
    pub kind: u32,
    /// The packet's sequence number on its lane. Providers need not deliver or complete in order.
    pub seq: u64,
    /// By lane, the [`cost`] of all of the receiver's messages that the sender has released.
    pub released: [u64; LANES],
    /// By lane, how many of the receiver's detached payloads the sender has read.
    pub read: [u64; LANES],
}

impl PacketHeader {
    /// The header of `packet`, unless that is too short.
    #[inline]
    pub(super) fn of(packet: &[u8]) -> Option<Self> {
        packet.get(..PACKET_HEADER_BYTES).map(bytemuck::pod_read_unaligned)
    }

    /// The lane, if this is a data packet.
    #[inline]
    pub(super) fn lane(&self) -> Option<Lane> {
        (self.kind < kind::CREDIT).then(|| ALL_LANES[self.kind as usize % LANES])
    }

    #[inline]
    pub(super) fn is_detached(&self) -> bool {
        (kind::DETACHED..kind::CREDIT).contains(&self.kind)
    }
}

pub(super) const ALL_LANES: [Lane; LANES] = [Lane::Collective, Lane::PointToPoint];

pub(super) const PACKET_HEADER_BYTES: usize = size_of::<PacketHeader>();

/// Where a message's payload starts.
pub(super) const PAYLOAD_OFFSET: usize = PACKET_HEADER_BYTES + size_of::<Header>();

/// The largest packet. `ofi_rxm` sends this much at once, and needs none of its own protocols for
/// longer messages, which can crash a rank whose peer has gone.
pub(super) const MAX_PACKET_BYTES: usize = 16 << 10;

/// A payload of this size is *large*, and is detached unless no memory can be registered for it.
/// Reading a smaller one would lose more time in the round trip than it saves in copies.
pub(super) const LARGE_BYTES: usize = 32 << 10;

/// The largest payload. A longer message shows progress with each, and needs no more memory if it
/// has to be copied.
pub(super) const FRAGMENT_BYTES: usize = 4 << 20;

/// The most adapters that a rank uses.
pub(super) const MAX_ADAPTERS: usize = 8;

/// Where a detached payload lies in its sender's memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Source {
    /// 1 if it is in a bounce buffer. Such a send must not depend on a call of its receiver.
    pub is_buffered: u64,
    /// Bit `n` is set if it can be read through the sender's adapter `n`. Bit 0 always is.
    pub adapters: u64,
    pub addresses: [RemoteAddr; MAX_ADAPTERS],
}

/// The least credits of one lane to one peer: the cost that may be sent and not yet released.
/// Releases are reported at the latest when they reach half of this, so the engine's own credits
/// always fit.
pub(super) const CREDITS: u64 = 2 * (credits::BYTES + credits::MESSAGES * OVERHEAD) as u64;

/// The approximate memory that it takes to buffer an empty message.
const OVERHEAD: usize = 512;

/// How many of the [`CREDITS`] a message with this many bytes of payload takes. It is never more
/// than half of them. Only the fragments of a matched message would cost more.
#[inline]
pub(super) fn cost(payload: usize) -> u64 {
    (OVERHEAD + payload.min(credits::BYTES)) as u64
}
