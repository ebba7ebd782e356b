//! How a large message is divided among connections, as its sender tells its receiver.
//!
//! All headers of a lane travel on one connection, the *lead*, which keeps the messages in order. A
//! striped message sends its [`Stripes`], its header and one contiguous *stripe* of its payload on
//! the lead, and the same on each other connection that has a stripe. The receiver reads all stripes
//! at the same time, each straight to its place.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use iccl_core::transport::Header;

use super::padding;
use crate::control::MAX_CONNECTIONS;

/// Stripes consist of whole pieces, and a message that is shorter than one is never striped.
pub(super) const MIN_PIECE_BYTES: usize = 16 << 10;

const MAX_PIECES: usize = 64;

/// In place of a header's length. No message is that long.
const MARK: u32 = u32::MAX - 1;

/// The stripes of one message. It has the size of a header, and takes the place of some padding.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Stripes {
    pub piece_bytes: u64,
    /// By connection, the number of its pieces. The stripes lie in the payload in this order.
    pub pieces: [u8; MAX_CONNECTIONS],
    /// The lead after this message. It is the present one, or has a stripe.
    pub next_lead: u32,
    mark: u32,
}

/// What precedes each stripe.
pub(super) type Prefix = [Header; padding::HEADERS + 1];

impl Stripes {
    /// For a payload of `len` bytes, with no piece assigned yet.
    pub(super) fn new(len: usize, lead: usize) -> Self {
        Self {
            piece_bytes: len.div_ceil(MAX_PIECES).next_multiple_of(MIN_PIECE_BYTES) as u64,
            pieces: [0; _],
            next_lead: lead as u32,
            mark: MARK,
        }
    }

    /// The stripes, if that is what has been read as `header`.
    #[inline]
    pub(super) fn in_place_of(header: &Header) -> Option<Self> {
        (header.len == MARK).then(|| bytemuck::cast(*header))
    }

    pub(super) fn prefix(self, header: &Header) -> Prefix {
        let mut prefix = [padding::header(); _];
        prefix[padding::HEADERS - 1..].copy_from_slice(&[bytemuck::cast(self), *header]);
        prefix
    }

    /// The connections that take part in a message of `len` bytes, each with its stripe. That of
    /// the `lead` may be empty.
    pub(super) fn ranges(
        self,
        len: usize,
        lead: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut start = 0;
        let parts = self.pieces.into_iter().enumerate();
        parts.filter(move |&(index, pieces)| pieces > 0 || index == lead).map(
            move |(index, pieces)| {
                let end = len.min(start + usize::from(pieces) * self.piece_bytes as usize);
                (index, std::mem::replace(&mut start, end)..end)
            },
        )
    }
}
