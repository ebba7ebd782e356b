//! The interface between the native engine and the transports that move its bytes.
//!
//! A [`TransportProvider`] opens a [`TransportEndpoint`] on each rank. The ranks all-gather the
//! addresses of their endpoints, and each then connects its endpoint to get a [`Transport`].

mod pool;
mod rdma;
mod subnets;

use std::net::IpAddr;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

pub use self::pool::{BufferPool, MessageBuffer, PoolBuffer};
pub use self::rdma::{Allocation, FindAllocation, RdmaTransport};
pub use self::subnets::{Subnet, Subnets};
use crate::rma::RmaEndpoint;
use crate::settings::TransportChoice;
use crate::{Result, Signature};

/// A virtual channel between two ranks. Each lane delivers in order, and neither lane blocks the
/// other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// Carries the messages of collectives.
    Collective,
    /// Carries point-to-point sends and receives.
    PointToPoint,
}

/// The number of [`Lane`]s.
pub const LANES: usize = 2;

/// The header that precedes every payload. A transport may interpret only `len`,
/// [`Self::ADVISORY`] and [`Self::collective`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The sequence number of the collective, or of the send between these two ranks. On
    /// [`Lane::Collective`], the top byte is set by [`Self::overtaking`].
    pub seq: u64,
    /// The call that the payload belongs to.
    pub signature: Signature,
    /// Immediate data, whose meaning depends on the lane: a digest of the earlier collectives, or
    /// the type of a point-to-point message.
    pub imm: u32,
    /// The payload's length in bytes.
    pub len: u32,
}

impl Header {
    /// On [`Lane::PointToPoint`], this bit of `imm` marks a control message that no call waits for.
    /// Its receiver may have left, so a transport that cannot deliver it must not fail.
    pub const ADVISORY: u32 = 1 << 31;

    const OVERTAKEN_SHIFT: u32 = u64::BITS - u8::BITS;

    /// On [`Lane::Collective`], the sequence number of the message's call.
    #[inline(always)]
    pub fn collective(&self) -> u64 {
        self.seq & ((1 << Self::OVERTAKEN_SHIFT) - 1)
    }

    /// This header, for a message that may be followed by those of the previous `calls` collectives.
    #[inline(always)]
    pub fn overtaking(self, calls: u8) -> Self {
        Self { seq: self.collective() | u64::from(calls) << Self::OVERTAKEN_SHIFT, ..self }
    }

    /// Whether this message belongs to a later collective than `seq`, and may be followed by
    /// messages of `seq`.
    #[inline(always)]
    pub fn overtakes(&self, seq: u64) -> bool {
        seq < self.collective() && self.collective() - seq <= self.seq >> Self::OVERTAKEN_SHIFT
    }
}

/// The message sizes that the engine must respect on a transport. Both ends have the same limits.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The maximum payload in bytes on [`Lane::PointToPoint`]. Larger sends are fragmented.
    pub fragment: usize,
    /// The eager threshold: the largest send, in bytes, that goes out before its receive is posted.
    /// Larger sends use the rendezvous protocol.
    pub eager: usize,
}

/// The flow-control credits of one collective: how much every transport accepts on
/// [`Lane::Collective`] before the peers have received any of it. A transport may first wait until
/// the messages of earlier collectives have been received. Collectives are chunked to fit these
/// limits, which keeps them free of deadlock. On a long path, [`Credits`] raises them.
pub mod credits {
    /// The payload bytes to all peers together. One message may have at most half as many. A
    /// message to several peers counts once.
    pub const BYTES: usize = 1 << 20;
    /// A transport may round each payload up to a multiple of this when it counts [`BYTES`].
    pub const GRAIN: usize = 128;
    /// The number of messages to each peer.
    pub const MESSAGES: usize = 32;
}

/// The [`credits`] of an inter-node transport, which are a multiple of those that every transport
/// has. They bound what is in flight, so a longer path needs more. The largest message stays the
/// same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Credits {
    multiple: usize,
}

impl Credits {
    /// What every transport has.
    pub const MIN: Self = Self { multiple: 1 };
    /// The cap, which bounds the memory for queued messages and for partial results.
    pub const MAX: Self = Self { multiple: 32 };

    /// The smallest power of two that holds `bytes`, from [`Self::MIN`] to [`Self::MAX`].
    pub fn holding(bytes: usize) -> Self {
        Self {
            multiple: bytes.div_ceil(credits::BYTES).min(Self::MAX.multiple).next_power_of_two(),
        }
    }

    /// How many times [`Self::MIN`] these are.
    #[inline]
    pub const fn multiple(self) -> usize {
        self.multiple
    }

    /// What takes the place of [`credits::BYTES`].
    #[inline]
    pub const fn bytes(self) -> usize {
        self.multiple * credits::BYTES
    }

    /// What takes the place of [`credits::MESSAGES`].
    #[inline]
    pub const fn messages(self) -> usize {
        self.multiple * credits::MESSAGES
    }
}

/// Carries messages between this rank and some of its peers, and never blocks.
///
/// Peers are identified by their rank in the communicator. No method keeps a reference to the
/// caller's memory; those that do are in [`ZcopyTransport`].
pub trait Transport: Send {
    /// The message sizes to use with `peer`.
    fn limits(&self, peer: usize) -> Limits;

    /// Raises the credits towards `wanted`, and returns those that the transport now has. It should
    /// also keep that much in flight on [`Lane::PointToPoint`].
    ///
    /// Every rank calls this at most once, before its first message and with the same value, and
    /// must get the same answer. A peer's messages may arrive before the call.
    fn raise_credits(&mut self, _wanted: Credits) -> Credits {
        Credits::MIN
    }

    /// Sends one message to all of `peers`, or returns `false` if there is no room for it yet. The
    /// caller may reuse `payload` as soon as this returns.
    fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool>;

    /// Returns the header of the next message from `peer` if it has arrived, without consuming the
    /// message.
    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>>;

    /// Progresses the peeked message, and returns whether its payload is ready for
    /// [`Self::payload`].
    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool>;

    /// The fetched payload, in the memory where the transport holds it.
    fn payload(&self, lane: Lane, peer: usize) -> &[u8];

    /// Consumes the fetched message. If this fails, whatever was read from its payload is invalid.
    fn release(&mut self, lane: Lane, peer: usize) -> Result<()>;

    /// Copies the peeked message's payload to `into`, which must have the same length, and consumes
    /// the message. If this returns `false`, call it again with the same buffer.
    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        let ready = self.fetch(lane, peer)?;
        if ready {
            into.copy_from_slice(self.payload(lane, peer));
            self.release(lane, peer)?;
        }
        Ok(ready)
    }

    /// Pushes out everything that has been sent so far, and returns whether it made progress. The
    /// engine calls this at the end of every poll.
    fn flush(&mut self) -> Result<bool>;

    /// Returns a rank that would lose data sent on `lane` if this process ended now. If `peer` is
    /// given, only that rank is considered. A call is not complete while it has such pending data.
    fn pending_peer(&self, _lane: Lane, _peer: Option<usize>) -> Option<usize> {
        None
    }

    /// Like [`Self::pending_peer`] on [`Lane::Collective`], but ignores the messages of the
    /// collectives after `seq`, which the peers may not call before this rank has finished `seq`.
    ///
    /// Those messages are never zero-copy sends. So the default suits a transport whose other sends
    /// stop being pending even if their receivers make no call.
    fn pending_peer_up_to(&self, _seq: u64) -> Option<usize> {
        self.pending_peer(Lane::Collective, None)
    }

    /// Arms a wake-up for the event that this rank last had to wait for. A transport that cannot
    /// wake the rank returns how long it may sleep before it must poll again.
    fn before_sleep(&mut self) -> Option<Duration> {
        None
    }
}

/// The zero-copy extension of a [`Transport`], whose methods may keep using the caller's memory
/// after they have returned.
///
/// Every method falls back to a copy, so a transport without zero-copy has an empty implementation.
pub trait ZcopyTransport: Transport {
    /// Like [`Transport::send`], but the transport may let the peers read `payload` in place instead of
    /// copying it. [`Transport::pending_peer`] reports the message until they have done so.
    ///
    /// # Safety
    ///
    /// `payload` must stay readable and unchanged until the message is no longer pending, or
    /// [`Self::cancel`] has been called, or the transport has been dropped.
    unsafe fn send_zcopy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        self.send(lane, to, header, payload)
    }

    /// Like [`Transport::receive`], but the transport may keep writing to `into` after it has returned
    /// `false`.
    ///
    /// # Safety
    ///
    /// On [`Lane::PointToPoint`], `into` must stay valid and otherwise unused until this has
    /// returned `true`, or [`Self::cancel`] has been called, or the transport has been dropped.
    #[inline(always)]
    unsafe fn receive_zcopy(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        self.receive(lane, peer, into)
    }

    /// The transport's RDMA extension, if it has one.
    #[inline(always)]
    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        None
    }

    /// Cancels all zero-copy sends and receives, and releases their buffers. A peer that is still
    /// reading one gets an error. Afterwards, the only valid use of the transport is to drop it.
    fn cancel(&mut self) {}
}

/// The address of a rank's endpoint. Only its [`TransportProvider`] can interpret it.
pub type EndpointAddress = [u8; 112];

/// What a provider needs to know about this rank in order to open an endpoint.
pub struct LocalInfo {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The index of this rank among the ranks of its node.
    pub local_rank: usize,
    /// Its index among those of them whose devices are of the same vendor.
    pub vendor_rank: usize,
    /// Whether the transport also carries the messages within a node.
    pub serves_local_peers: bool,
    /// Whether the communicator has a rank on another node.
    pub spans_nodes: bool,
    /// The IP addresses at which the other ranks can reach this one, best first.
    pub addresses: Vec<IpAddr>,
    /// The index and the PCI address of this rank's device, from [`TransportProvider::survey`] on.
    pub device: Option<(usize, String)>,
    /// What [`Subnets::shared`] makes of all ranks' surveys.
    pub subnets: Vec<Subnet>,
}

/// Creates inter-node transports on top of another library, such as MPI or libfabric.
pub trait TransportProvider: Send + Sync {
    /// The value of `INFINICCL_TRANSPORT` that selects this provider.
    fn choice(&self) -> TransportChoice;

    /// Whether our progress threads may use its transports. MPI's thread level may forbid that.
    fn allows_progress_thread(&self) -> bool;

    /// Whether nobody has asked for this provider. It must then prove itself at start-up, and TCP
    /// takes its place if it does not.
    fn is_optional(&self) -> bool {
        false
    }

    /// Finds the adapters that this rank could use, before [`Self::open`]. A provider that chooses
    /// its adapters by itself returns `None` on every rank.
    fn survey(&self, _local_info: &mut LocalInfo) -> Option<Result<Subnets>> {
        None
    }

    /// Opens this rank's endpoint for one communicator. This does not wait for any peer.
    fn open(&self, local_info: &LocalInfo) -> Result<Box<dyn TransportEndpoint>>;

    /// Opens this rank's endpoint for one-sided operations, if the provider has native RMA.
    fn open_rma_endpoint(&self, _local_info: &LocalInfo) -> Result<Option<Box<dyn RmaEndpoint>>> {
        Ok(None)
    }
}

/// The local end of a [`Transport`], before the ranks have exchanged their addresses.
pub trait TransportEndpoint {
    /// The address at which the other ranks can reach this one.
    fn address(&self) -> EndpointAddress;

    /// A readable name, such as that of the libfabric provider. Endpoints can only communicate if
    /// their names are equal.
    fn provider_name(&self) -> String {
        String::new()
    }

    /// Creates the transport from every rank's address. This does not wait for any other rank.
    fn connect(self: Box<Self>, addresses: &[EndpointAddress]) -> Result<Box<dyn ZcopyTransport>>;
}
