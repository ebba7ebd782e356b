//! What the kernel had no room for, or has not been given yet.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;

use iccl_bootstrap::Socket;
use iccl_core::link::Chunk;

const PARCELS_PER_WRITE: usize = 64;

/// The unsent messages of one connection. A message to several peers is kept once.
#[derive(Default)]
pub(super) struct Backlog {
    /// The rest of a spacer that has begun to go out. It comes before the first parcel.
    pub spacer: &'static [u8],
    /// Each with the number of its bytes that have gone out.
    parcels: VecDeque<(Arc<Chunk>, usize)>,
    /// Whether the peer takes no more. What is left then stays, so that its call does not succeed.
    pub is_refused: bool,
}

impl Backlog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    pub(super) fn push(&mut self, parcel: Arc<Chunk>, sent: usize) {
        self.parcels.push_back((parcel, sent));
    }

    /// Sends what there is room for, and returns whether there was any. `recycle` gets each chunk
    /// that no connection needs any more.
    pub(super) fn flush(&mut self, socket: &Socket, mut recycle: impl FnMut(Chunk)) -> bool {
        if self.is_refused {
            return false;
        }
        let mut parts = [IoSlice::new(&[]); PARCELS_PER_WRITE];
        let unsent =
            self.parcels.iter().map(|(parcel, sent)| IoSlice::new(&parcel.message()[*sent..]));
        let unsent = [IoSlice::new(self.spacer)].into_iter().chain(unsent);
        let count = parts.iter_mut().zip(unsent).map(|(part, unsent)| *part = unsent).count();
        let written = socket.try_write_vectored(&parts[..count]);
        self.is_refused = written.is_err();

        let written = written.unwrap_or(0);
        let mut left = written.saturating_sub(self.spacer.len());
        self.spacer = &self.spacer[written - left..];
        while let Some((parcel, sent)) = self.parcels.front_mut().filter(|_| left > 0) {
            let taken = left.min(parcel.message().len() - *sent);
            (*sent, left) = (*sent + taken, left - taken);
            if *sent == parcel.message().len() {
                let parcel =
                    self.parcels.pop_front().and_then(|(parcel, _)| Arc::into_inner(parcel));
                parcel.into_iter().for_each(&mut recycle);
            }
        }
        written > 0
    }
}
