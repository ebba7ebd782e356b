//! The shared-memory transport, between the ranks of one node.
//!
//! Each ordered pair of ranks has a small `ring` of headers on each lane. A large payload is copied
//! to one of its sender's arenas, where receivers read it in place. All collectives share the
//! *collective arenas*, so memory per rank hardly grows with the number of ranks, and a
//! payload for many readers is written once. Point-to-point traffic has an arena for each receiver,
//! so that a slow one holds up no other. Like everything here, it takes memory only once it is
//! used.
//!
//! A payload for one reader goes in a `handoff` buffer instead, if the sender owns one.
//!
//! The payload of a zero-copy send (`zcopy`) stays in the sender's buffer. Its space in the arena
//! is reserved all the same, for a fallback copy in case a reader cannot access that buffer.

mod arena;
mod budget;
mod copy_tuner;
mod handoff;
mod layout;
mod recv;
mod ring;
mod send;
mod sync;
mod zcopy;
mod zcopy_recv;
mod zcopy_send;

use std::cell::{Cell, OnceCell};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{mem, slice};

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use iccl_algo::ONE_WAY_CHUNK_BYTES;
use iccl_core::transport::{Header, LANES, Lane, Limits, Transport, ZcopyTransport, credits};
use iccl_core::{Context, Result, Settings};

use self::arena::Arena;
pub(crate) use self::budget::{Account, Membership};
use self::copy_tuner::CopyTuner;
use self::handoff::{HandoffBuffer, HandoffPool};
use self::layout::{Layout, SEND_BUFFER_TIERS};
use self::ring::{Entry, INLINE_BYTES, Reader, Ring, Writer, ZcopyMethod};
use self::zcopy::{PeerHeap, ZcopySender, ZcopySource};
use self::zcopy_send::ZcopySend;
use super::EngineTransport;
use crate::memory::mapping::{Mapped, Mapping, Shared};
use crate::memory::racy::Racy;
use crate::peers::Peers;
use crate::status::{RankStatus, StatusTable};
use crate::workers::Workers;

const FRAGMENT_BYTES: usize = *ONE_WAY_CHUNK_BYTES.end();
const EAGER_BYTES: usize = 256 << 10;

/// A smaller payload is copied in less time than its reader needs to acknowledge a zero-copy send.
pub(crate) const MIN_ZCOPY_BYTES: usize = 8 << 10;

/// How many cells of a ring [`ShmTransport::send_overtaking`] leaves free.
pub(crate) const RESERVED_MESSAGES: usize = credits::MESSAGES / 2;

pub(crate) const THRESHOLDS: &[usize] =
    &[INLINE_BYTES, MIN_ZCOPY_BYTES, *ONE_WAY_CHUNK_BYTES.start(), FRAGMENT_BYTES, EAGER_BYTES];

// SAFETY: a ring is integers in atomics and cells.
unsafe impl Shared for Ring {}

/// The body of an entry whose payload is not inline.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PayloadDesc {
    /// The offset of the payload's reserved space in the mapping.
    at: u64,
    is_zcopy: u16,
    /// See [`copy_tuner`].
    is_sample: u16,
    /// [`HandoffBuffer::used`], or 0 if the space is in an arena.
    handoff_used: u32,
}

impl PayloadDesc {
    #[inline(always)]
    fn read(body: &[u8; INLINE_BYTES]) -> Self {
        pod_read_unaligned(&body[..size_of::<Self>()])
    }
}

/// This rank's ends of the two rings that it shares with one peer on one lane.
struct Channel {
    outgoing: Mapped<Ring>,
    writer: Writer,
    incoming: Mapped<Ring>,
    reader: Reader,
    /// Where the arena for `outgoing` starts.
    arena: usize,
    /// Where the peeked payload is.
    location: PayloadLocation,
}

enum PayloadLocation {
    /// Inline, in the sender's arena, or in a handoff buffer.
    Shared,
    /// In the arena too, and it is a sample that has been timed.
    Timed,
    /// In its sender's heap. There is a copy once [`Transport::payload`] has needed one.
    Mapped(ZcopySource, OnceCell<Vec<u8>>),
    /// The kernel has copied it to [`LocalPeer::copies`].
    Copied,
}

struct LocalPeer {
    channels: [Channel; LANES],
    status: Mapped<RankStatus>,
    message_arena: Arena,
    copy_tuner: CopyTuner,
    peer_heap: PeerHeap,
    copies: [Vec<u8>; LANES],
}

pub(crate) struct ShmTransport {
    mapping: Arc<Mapping>,
    peers: Arc<Peers>,
    /// By rank, the index into `local_peers`.
    local_ranks: Vec<u32>,
    local_peers: Vec<LocalPeer>,
    send_buffer: [Arena; SEND_BUFFER_TIERS.len()],
    handoff_pool: HandoffPool,
    /// Counts the pages of the arenas and handoff buffers that this rank writes.
    account: Arc<Account>,
    /// The local rank of the reader that was last checked for space.
    blocking_peer: usize,
    limits: Limits,
    zcopy_sender: ZcopySender,
    /// How many more entries are assumed to belong to a burst, for which prefetching pays.
    burst: usize,
    zcopy_sends: Vec<ZcopySend>,
    /// Whether a call has asked about its zero-copy sends since the last flush. Until one does, it
    /// is not worth a cache miss to find out that they have been read.
    awaits_zcopy: Cell<bool>,
}

/// The length of the file that `ranks` on one node share.
pub(crate) fn file_bytes(ranks: usize) -> usize {
    StatusTable::BYTES + ranks * Layout::new(ranks).region
}

impl ShmTransport {
    /// Maps the part of `file` that follows the status table. With no file, the transport reaches
    /// only this rank.
    pub(crate) fn new(
        file: Option<BorrowedFd<'_>>,
        peers: Arc<Peers>,
        settings: &Settings,
    ) -> Result<Self> {
        let topology = &peers.topology;
        let first = settings.first_call;
        let ranks = topology.local_peers(peers.rank);
        let me = topology.local_rank(peers.rank);
        let layout = Layout::new(ranks.len());
        let len = ranks.len() * layout.region;
        let mapping = Arc::new(match file {
            Some(file) => Mapping::new(file, StatusTable::BYTES, len)?,
            None => {
                Mapping::anonymous(len).context("map address space")?.exclude_from_forks_and_dumps()
            }
        });
        let local_peer = |(peer, &rank)| LocalPeer {
            channels: [Lane::Collective, Lane::PointToPoint].map(|lane| Channel {
                outgoing: mapping.share(layout.ring(lane, me, peer)),
                writer: Writer::new(first),
                incoming: mapping.share(layout.ring(lane, peer, me)),
                reader: Reader::new(first),
                arena: layout.arena(lane, me, peer),
                location: PayloadLocation::Shared,
            }),
            status: peers.share_status(rank),
            message_arena: Arena::new(layout.message_arena, first),
            copy_tuner: CopyTuner::default(),
            peer_heap: PeerHeap::default(),
            copies: Default::default(),
        };
        let eager = EAGER_BYTES.min(layout.message_arena / 2);
        Ok(Self {
            local_ranks: (0..peers.size()).map(|rank| topology.local_rank(rank) as u32).collect(),
            local_peers: ranks.iter().enumerate().map(local_peer).collect(),
            send_buffer: SEND_BUFFER_TIERS.map(|tier| Arena::new(tier.size, first)),
            handoff_pool: HandoffPool::new(&layout, me),
            account: Account::new(),
            blocking_peer: me,
            limits: Limits { fragment: FRAGMENT_BYTES.min(eager / 2), eager },
            zcopy_sender: ZcopySender::new(
                u64::from_ne_bytes(iccl_os::random()?),
                settings.kernel_copy,
            ),
            burst: 0,
            zcopy_sends: Vec::new(),
            awaits_zcopy: Cell::new(false),
            mapping,
            peers,
        })
    }

    #[inline(always)]
    fn local_peer(&mut self, rank: usize) -> &mut LocalPeer {
        &mut self.local_peers[self.local_ranks[rank] as usize]
    }

    #[inline(always)]
    fn channel(&mut self, lane: Lane, rank: usize) -> &mut Channel {
        &mut self.local_peer(rank).channels[lane as usize]
    }

    /// Prefetches the next collective entry from every local peer, so that the cache misses
    /// overlap.
    #[inline]
    pub(crate) fn prefetch_all(&self) {
        for LocalPeer { channels: [channel, _], .. } in &self.local_peers {
            channel.reader.prefetch(&channel.incoming);
        }
    }

    /// Announces that a collective is about to send its first message. See [`credits`].
    #[inline]
    pub(crate) fn begin_collective(&mut self) {
        self.send_buffer.iter_mut().for_each(Arena::mark);
    }

    /// Announces a burst of small messages, for which prefetching pays.
    pub(crate) fn cork(&mut self) {
        self.burst = credits::MESSAGES;
    }

    /// Tells `peer` that its message `seq` has been matched with a receive.
    #[inline]
    pub(crate) fn publish_match(&mut self, peer: usize, seq: u64) {
        self.channel(Lane::PointToPoint, peer).incoming.publish_match(seq);
    }

    /// Whether `payload`, of the eager message `seq`, can be sent zero-copy because `peer` has
    /// matched it.
    #[inline]
    pub(crate) fn may_send_zcopy(&mut self, peer: usize, seq: u64, payload: &[u8]) -> bool {
        self.zcopy_sender.describe(payload, true).is_some()
            && self.channel(Lane::PointToPoint, peer).outgoing.is_matched(seq)
    }
}

impl Channel {
    /// Whether the reader is done with `entry`. Without `refresh`, the answer may be stale.
    #[inline]
    fn is_released(&mut self, entry: u64, refresh: bool) -> bool {
        if refresh {
            self.writer.is_released(&self.outgoing, entry)
        } else {
            self.writer.knows_released(entry)
        }
    }
}

impl Transport for ShmTransport {
    #[inline]
    fn limits(&self, _: usize) -> Limits {
        self.limits
    }

    #[inline(always)]
    fn send(&mut self, lane: Lane, to: &[usize], header: &Header, payload: &[u8]) -> Result<bool> {
        self.send_copy(lane, to, header, payload, Workers::NONE)
    }

    #[inline(always)]
    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        let Channel { reader, incoming, .. } = self.channel(lane, peer);
        Ok(reader.peek(incoming).map(|entry| entry.header))
    }

    #[inline(always)]
    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        let send = self.unread_zcopy(lane, peer);
        Ok(send.is_none_or(|(source, len)| {
            self.fetch_zcopy(lane, peer, source, len, None, Workers::NONE)
        }))
    }

    #[inline(always)]
    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        let LocalPeer { channels, peer_heap, copies, .. } =
            &self.local_peers[self.local_ranks[peer] as usize];
        let Channel { reader, incoming, location, .. } = &channels[lane as usize];
        let Some(Entry { header, body }) = reader.peek(incoming) else { return &[] };
        let len = header.len as usize;
        match location {
            _ if len <= INLINE_BYTES => &body[..len],
            PayloadLocation::Shared | PayloadLocation::Timed => {
                let PayloadDesc { at, .. } = PayloadDesc::read(body);
                // SAFETY: `bytes` checks that the range is mapped. The sender filled it before it
                // posted the entry or published the fallback copy, and leaves it alone until
                // `release`, which needs `self` unborrowed.
                unsafe { slice::from_raw_parts(self.mapping.bytes(at as usize, len), len) }
            }
            PayloadLocation::Mapped(source, copy) => copy
                .get_or_init(|| peer_heap.bytes(source, len).map_or_else(Vec::new, Racy::to_vec)),
            PayloadLocation::Copied => &copies[lane as usize],
        }
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        if self.burst > 0 {
            self.burst -= 1;
            let Channel { reader, incoming, .. } = self.channel(lane, peer);
            reader.prefetch_ahead(incoming);
        }
        let LocalPeer { channels, status, .. } =
            &mut self.local_peers[self.local_ranks[peer] as usize];
        let Channel { reader, incoming, location, .. } = &mut channels[lane as usize];
        if let Some(Entry { header, body }) = reader.peek(incoming)
            && header.len as usize > INLINE_BYTES
            && let PayloadDesc { at, handoff_used: used @ 1.., .. } = PayloadDesc::read(body)
        {
            let buffer = HandoffBuffer { at: at as usize, used };
            self.handoff_pool.keep(buffer, header.len as usize, &self.account);
        }
        if !matches!(location, PayloadLocation::Shared) {
            let is_zcopy =
                !matches!(mem::replace(location, PayloadLocation::Shared), PayloadLocation::Timed);
            if is_zcopy && incoming.is_cancelled() {
                return Err(self.cancelled_by(peer));
            }
        }
        reader.release(incoming);
        status.doorbell.ring();
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        self.receive_copy(lane, peer, into, Workers::NONE)
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        Ok(!self.zcopy_sends.is_empty() && self.progress_zcopy_sends())
    }

    #[inline]
    fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        let is_match =
            |send: &&ZcopySend| send.lane == lane && peer.is_none_or(|peer| peer == send.reader);
        let send = self.zcopy_sends.iter().find(is_match)?;
        self.awaits_zcopy.set(true);
        Some(send.reader)
    }
}

impl EngineTransport for ShmTransport {
    #[inline(always)]
    unsafe fn send_with(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        is_zcopy: bool,
        workers: &Workers,
    ) -> Result<bool> {
        if is_zcopy {
            // SAFETY: the caller meets the requirements of a zero-copy send.
            unsafe { self.send_zcopy_or_copy(lane, to, header, payload, workers) }
        } else {
            self.send_copy(lane, to, header, payload, workers)
        }
    }

    #[inline(always)]
    unsafe fn receive_with(
        &mut self,
        lane: Lane,
        peer: usize,
        into: &mut [u8],
        workers: &Workers,
    ) -> Result<bool> {
        self.receive_copy(lane, peer, into, workers)
    }

    fn blocking_peer(&self, _: usize) -> usize {
        self.peers.topology.local_peers(self.peers.rank)[self.blocking_peer]
    }

    #[inline]
    fn prefers_zcopy_of_fresh_data(&mut self, peer: usize, len: usize) -> bool {
        self.local_peer(peer).copy_tuner.prefers_zcopy(len)
    }

    #[inline]
    fn is_in_memory(&mut self, lane: Lane, peer: usize) -> bool {
        self.unread_zcopy(lane, peer).is_none_or(|(source, _)| source.method() == ZcopyMethod::Mmap)
    }

    #[inline(always)]
    fn zcopy_payload(&self, lane: Lane, peer: usize) -> Option<Racy<'_>> {
        let LocalPeer { channels, peer_heap, .. } =
            &self.local_peers[self.local_ranks[peer] as usize];
        let Channel { reader, incoming, location, .. } = &channels[lane as usize];
        let PayloadLocation::Mapped(source, _) = location else { return None };
        peer_heap.bytes(source, reader.peek(incoming)?.header.len as usize)
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        self.cancel();
    }
}

#[cfg(test)]
mod tests;
