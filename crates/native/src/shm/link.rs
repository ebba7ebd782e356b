//! The link between the ranks of one host.
//!
//! Each ordered pair of ranks has a small ring of headers on each lane. A long payload goes to one
//! of its sender's arenas, where receivers read it in place. All collectives share one arena, the
//! outbox, so memory per rank hardly grows with the number of ranks, and a payload for many readers
//! is written once. Point-to-point traffic has an arena for each receiver, so that a slow one holds
//! up no other; like everything here it takes memory only once it is used.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{ptr, slice};

use iccl_core::link::{Header, LANES, Lane, Limits, Link, window};
use iccl_core::{Result, Topology};

use super::arena::Arena;
use super::mapping::{ALIGN, Mapping};
use super::ring::{INLINE_BYTES, Reader, Ring, Writer};
use super::{Bell, Board};
use crate::roster::Roster;

/// The window, and room for what is skipped where the buffer wraps.
const OUTBOX_BYTES: usize = 2 * window::BYTES;

/// What a rank's point-to-point arenas share between them, and the bounds for each.
const MESSAGE_BYTES: usize = 8 << 20;
const MESSAGE_ARENA_BYTES: (usize, usize) = (64 << 10, 512 << 10);

/// Short enough for the receiver's copy to overlap the sender's. Measured with `iccl-bench`.
const FRAGMENT_BYTES: usize = 16 << 10;
const EAGER_BYTES: usize = 64 << 10;

pub(crate) const THRESHOLDS: &[usize] = &[INLINE_BYTES, FRAGMENT_BYTES, EAGER_BYTES];

/// Where things lie in the mapping. Each rank writes one region: rings, outbox, message arenas.
#[derive(Clone, Copy)]
struct Layout {
    rings: usize,
    message_arena: usize,
    region: usize,
}

impl Layout {
    fn new(ranks: usize) -> Self {
        let rings = (LANES * ranks * size_of::<Ring>()).next_multiple_of(ALIGN);
        let (least, most) = MESSAGE_ARENA_BYTES;
        let message_arena = (MESSAGE_BYTES / ranks.next_power_of_two()).clamp(least, most);
        Self { rings, message_arena, region: rings + OUTBOX_BYTES + ranks * message_arena }
    }

    #[inline]
    fn ring(&self, lane: Lane, from: usize, to: usize) -> usize {
        from * self.region + (to * LANES + lane as usize) * size_of::<Ring>()
    }

    #[inline]
    fn arena(&self, lane: Lane, from: usize, to: usize) -> usize {
        let outbox = from * self.region + self.rings;
        match lane {
            Lane::Collective => outbox,
            Lane::PointToPoint => outbox + OUTBOX_BYTES + to * self.message_arena,
        }
    }
}

/// This rank's ends of its rings with one rank, by lane.
#[derive(Clone, Default)]
struct Ends {
    writers: [Writer; LANES],
    readers: [Reader; LANES],
    /// Whether the rank is in `ShmLink::to_wake`.
    to_wake: bool,
}

/// Within this type, ranks are numbered by their position on the host.
pub(crate) struct ShmLink {
    mapping: Mapping,
    layout: Layout,
    roster: Arc<Roster>,
    topology: Arc<Topology>,
    me: usize,
    ends: Vec<Ends>,
    outbox: Arena,
    message_arenas: Vec<Arena>,
    /// The ranks that were given a message or room since the last flush.
    to_wake: Vec<usize>,
}

impl ShmLink {
    /// Maps the part of `file` that follows the board.
    pub(crate) fn new(file: BorrowedFd<'_>, roster: Arc<Roster>) -> Result<Self> {
        let topology = Arc::clone(&roster.topology);
        let ranks = topology.neighbours(roster.rank).len();
        let layout = Layout::new(ranks);
        Ok(Self {
            mapping: Mapping::new(file, Board::BYTES, ranks * layout.region)?,
            layout,
            me: topology.local_rank(roster.rank),
            roster,
            topology,
            ends: vec![Ends::default(); ranks],
            outbox: Arena::new(OUTBOX_BYTES),
            message_arenas: (0..ranks).map(|_| Arena::new(layout.message_arena)).collect(),
            to_wake: Vec::with_capacity(ranks),
        })
    }

    #[inline]
    fn wake_later(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.ends[peer].to_wake, true) {
            self.to_wake.push(peer);
        }
    }
}

impl Link for ShmLink {
    fn limits(&self, _: usize) -> Limits {
        Limits { fragment: FRAGMENT_BYTES, eager: EAGER_BYTES.min(self.layout.message_arena / 2) }
    }

    #[inline]
    fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        let Self { mapping, layout, topology, me, ends, .. } = self;
        let ring = |peer| mapping.get(layout.ring(lane, *me, peer));
        let locals = peers.iter().map(|&peer| topology.local_rank(peer));
        let Some(first) = locals.clone().next() else { return Ok(true) };
        if !locals.clone().all(|peer| ends[peer].writers[lane as usize].has_room(ring(peer))) {
            return Ok(false);
        }

        let offset;
        let mut body = payload;
        if payload.len() > INLINE_BYTES {
            let arena = match lane {
                Lane::Collective => &mut self.outbox,
                Lane::PointToPoint => &mut self.message_arenas[first],
            };
            let spot = arena.reserve(payload.len(), |loan, worth_asking| {
                let writer = &mut ends[loan.reader].writers[lane as usize];
                match worth_asking {
                    true => writer.is_released(ring(loan.reader), loan.letter),
                    false => writer.knows_released(loan.letter),
                }
            });
            let Some(spot) = spot else { return Ok(false) };
            for peer in locals.clone() {
                arena.lend(spot, peer, ends[peer].writers[lane as usize].next());
            }
            let at = layout.arena(lane, *me, first) + spot.offset;
            // SAFETY: the range is mapped, and `reserve` acquired the release of every letter that
            // pointed into it, so nobody reads it until the letters below are posted.
            unsafe {
                ptr::copy_nonoverlapping(
                    payload.as_ptr(),
                    mapping.bytes(at, payload.len()),
                    payload.len(),
                );
            }
            offset = (at as u64).to_ne_bytes();
            body = &offset;
        }
        for peer in locals {
            ends[peer].writers[lane as usize].post(ring(peer), header, body);
        }
        for &peer in peers {
            self.wake_later(self.topology.local_rank(peer));
        }
        Ok(true)
    }

    #[inline]
    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        let peer = self.topology.local_rank(peer);
        let ring = self.mapping.get(self.layout.ring(lane, peer, self.me));
        Ok(self.ends[peer].readers[lane as usize].peek(ring).map(|letter| letter.header))
    }

    #[inline]
    fn fetch(&mut self, _: Lane, _: usize) -> Result<bool> {
        Ok(true)
    }

    #[inline]
    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        let peer = self.topology.local_rank(peer);
        let ring = self.mapping.get(self.layout.ring(lane, peer, self.me));
        let Some(letter) = self.ends[peer].readers[lane as usize].peek(ring) else { return &[] };
        let len = letter.header.len as usize;
        if len <= INLINE_BYTES {
            return &letter.body[..len];
        }
        let at: u64 = bytemuck::pod_read_unaligned(&letter.body[..size_of::<u64>()]);
        // SAFETY: `bytes` checks that the range is mapped. The sender wrote it before it posted the
        // letter, and leaves it alone until `release`, which needs `self` unborrowed.
        unsafe { slice::from_raw_parts(self.mapping.bytes(at as usize, len), len) }
    }

    #[inline]
    fn release(&mut self, lane: Lane, peer: usize) {
        let peer = self.topology.local_rank(peer);
        let ring = self.mapping.get(self.layout.ring(lane, peer, self.me));
        self.ends[peer].readers[lane as usize].release(ring);
        self.wake_later(peer);
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        if !self.to_wake.is_empty() {
            // Another thread of this rank may be asleep, waiting for a call that this one moved.
            let ranks = self.to_wake.drain(..).chain([self.me]);
            let neighbours = self.topology.neighbours(self.roster.rank);
            Bell::ring(ranks.filter_map(|rank| {
                self.ends[rank].to_wake = false;
                Some(&self.roster.seat(neighbours[rank])?.bell)
            }));
        }
        Ok(false)
    }
}
