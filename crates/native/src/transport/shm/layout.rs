//! The layout of the shared-memory transport within a node's shared file.

use iccl_core::transport::{LANES, Lane, credits};

use super::ring::Ring;
use crate::memory::mapping::ALIGN;

/// One of the collective arenas, and the largest payload that it takes.
pub(super) struct Tier {
    pub size: usize,
    pub max_len: usize,
    /// Whether a call waits, instead of trying the next tier, while earlier calls fill this one. A
    /// rank that ran further ahead of its readers would push their data out of the cache.
    pub limits_lead: bool,
    /// Whether it takes messages that overtake an earlier collective. No call may have to wait for
    /// room in such a tier.
    pub takes_overtaking: bool,
}

/// The tiers are tried in order, so that traffic which its readers keep up with stays in a few
/// cached pages. The last holds a lane's full credits, plus what is skipped where the buffer wraps.
pub(super) const SEND_BUFFER_TIERS: [Tier; 4] = [
    // Lines of a larger payload would still be in their reader's private cache, from where they are
    // slowest to take back.
    Tier { size: 64 << 10, max_len: 4 << 10, limits_lead: false, takes_overtaking: true },
    Tier { size: 512 << 10, max_len: 256 << 10, limits_lead: true, takes_overtaking: false },
    Tier { size: 512 << 10, max_len: 256 << 10, limits_lead: false, takes_overtaking: true },
    Tier {
        size: 2 * credits::BYTES,
        max_len: credits::BYTES,
        limits_lead: false,
        takes_overtaking: false,
    },
];

const SEND_BUFFER_BYTES: usize = {
    let [first, second, third, last] = SEND_BUFFER_TIERS;
    first.size + second.size + third.size + last.size
};

/// The [handoff buffers](super::handoff) of one size with which each rank begins.
pub(super) struct HandoffClass {
    pub size: usize,
    count: usize,
}

/// Two ranks together have enough for an eager message, and each for the chunks that a pipelined
/// collective sends before it reads one. More would not stay in a core's cache.
pub(super) const HANDOFF_CLASSES: [HandoffClass; 2] =
    [HandoffClass { size: 32 << 10, count: 8 }, HandoffClass { size: 256 << 10, count: 4 }];

impl HandoffClass {
    /// The distance between two buffers, each of which begins at [`SKEW`].
    const fn stride(&self) -> usize {
        self.size + PAGE
    }
}

const HANDOFF_BYTES: usize = {
    let [small, large] = HANDOFF_CLASSES;
    (small.count * small.stride() + large.count * large.stride()).next_multiple_of(ALIGN)
};

/// The total size of a rank's point-to-point arenas, and the bounds for each.
const MESSAGE_BYTES: usize = 8 << 20;
const MIN_MESSAGE_ARENA_BYTES: usize = 64 << 10;
const MAX_MESSAGE_ARENA_BYTES: usize = 512 << 10;

/// Arenas and handoff buffers start this far into a page. Large buffers start at or just after the start of one, and
/// `memcpy` stumbles where its two ranges are nearly level.
pub(super) const SKEW: usize = 1024;
/// The smallest size of a page.
pub(super) const PAGE: usize = 4 << 10;

/// Each rank has one region, which has its rings, its collective arenas and its point-to-point
/// arenas. The handoff buffers that it begins with are at the end. Ranks here are local ranks.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    rings: usize,
    pub message_arena: usize,
    pub region: usize,
}

impl Layout {
    pub(super) fn new(ranks: usize) -> Self {
        let rings = (LANES * ranks * size_of::<Ring>()).next_multiple_of(ALIGN);
        let message_arena = (MESSAGE_BYTES / ranks.next_power_of_two())
            .clamp(MIN_MESSAGE_ARENA_BYTES, MAX_MESSAGE_ARENA_BYTES);
        Self {
            rings,
            message_arena,
            region: rings + ALIGN + SEND_BUFFER_BYTES + ranks * message_arena + HANDOFF_BYTES,
        }
    }

    pub(super) fn ring(&self, lane: Lane, from: usize, to: usize) -> usize {
        from * self.region + (to * LANES + lane as usize) * size_of::<Ring>()
    }

    /// Where the payloads start in the handoff buffers of `class` with which `rank` begins.
    pub(super) fn handoff_buffers(&self, rank: usize, class: usize) -> impl Iterator<Item = usize> {
        let before: usize = HANDOFF_CLASSES[..class].iter().map(|it| it.count * it.stride()).sum();
        let first = (rank + 1) * self.region - HANDOFF_BYTES + before + SKEW;
        let class = &HANDOFF_CLASSES[class];
        (first..).step_by(class.stride()).take(class.count)
    }

    pub(super) fn arena(&self, lane: Lane, from: usize, to: usize) -> usize {
        let send_buffer = from * self.region + self.rings + SKEW;
        match lane {
            Lane::Collective => send_buffer,
            Lane::PointToPoint => send_buffer + SEND_BUFFER_BYTES + to * self.message_arena,
        }
    }
}
