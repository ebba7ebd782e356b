//! An endpoint's state for one peer.

use std::collections::VecDeque;

use iccl_core::transport::{Header, LANES, Lane, MessageBuffer};

use super::close::CloseState;
use super::detached_recv::Read;
use super::inbox::Inbox;
use super::reassembly::Reassembly;
use super::regions::RegionRef;
use super::routes::Routes;
use crate::deferred_error::DeferredError;
use crate::raw::{Buffer, Peer, WorkRequest};

/// What a posted operation is for, and the peer if it has one.
#[derive(Clone, Copy)]
pub(super) enum OpContext {
    /// A pre-posted receive for a packet from any rank.
    Preposted,
    Packet(usize, Lane),
    /// A control packet or an advisory message, which a peer that has left does not need.
    Control,
    Fin(usize),
    Read(Read),
    /// The read that tests this candidate for a route to this rank.
    Probe(usize, usize),
}

/// A message that has arrived.
pub(super) struct Message {
    pub header: Header,
    /// `None` if the payload is detached.
    pub inline: Option<MessageBuffer>,
}

pub(super) struct PeerState {
    pub lanes: [LaneState; LANES],
    /// The packets that the provider has had no room for yet, in order.
    pub unposted: VecDeque<(WorkRequest, Buffer, OpContext)>,
    pub routes: Routes,
    /// How many of the peer's payloads are being read.
    pub reading: usize,
    /// Those for which reads are still to be posted, by lane and number.
    pub unrequested: VecDeque<(Lane, usize)>,
    pub close: CloseState,
    pub deferred_error: DeferredError,
    /// Whether the peer is in the endpoint's list of busy ranks.
    pub is_busy: bool,
}

/// The state of one lane in both directions. Credits are running totals of
/// [`cost`](super::packet::cost).
#[derive(Default)]
pub(super) struct LaneState {
    pub reassembly: Reassembly,
    pub arrived: VecDeque<Message>,
    pub inbox: Inbox,
    /// The credits that we have released, and how many of them we have reported to the peer.
    pub released: u64,
    pub reported: u64,
    /// The credits that we have spent, and how many of them the peer has returned.
    pub sent: u64,
    pub credited: u64,
    pub packets: u64,
    /// The number of packets whose sends have not completed.
    pub unfinished: usize,
    /// The detached payloads that the peer has not read yet, each with its [`Header::collective`],
    /// and how many it has read.
    pub unread: VecDeque<(u64, RegionRef)>,
    pub read_by_peer: u64,
}

impl LaneState {
    #[inline]
    pub(super) fn has_room(&self, cost: u64, credits: u64) -> bool {
        self.sent + cost <= self.credited + credits
    }

    #[inline]
    pub(super) fn has_pending(&self) -> bool {
        self.has_pending_up_to(u64::MAX)
    }

    /// Whether a packet is pending, or a payload of a collective up to `seq`. A message that the
    /// peer has released has arrived, even if its send has not completed.
    #[inline]
    pub(super) fn has_pending_up_to(&self, seq: u64) -> bool {
        (self.unfinished > 0 && self.credited < self.sent)
            || self.unread.iter().any(|&(collective, _)| collective <= seq)
    }
}

impl PeerState {
    pub(super) fn new(address: Peer) -> Self {
        Self {
            lanes: Default::default(),
            unposted: VecDeque::new(),
            routes: Routes::new(address),
            reading: 0,
            unrequested: VecDeque::new(),
            close: CloseState::default(),
            deferred_error: DeferredError::default(),
            is_busy: false,
        }
    }
}
