//! The queue of messages that the kernel has not taken yet.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;

use super::DataSocket;
use super::pending_send::PendingSend;

const PARTS_PER_WRITE: usize = 64;

/// The unsent messages of one connection. A message to several peers is kept once.
#[derive(Default)]
pub(super) struct SendQueue {
    sends: VecDeque<Arc<PendingSend>>,
    /// The bytes of the first message that have been sent.
    sent: usize,
    /// Set after an error or a cancellation. The remaining messages stay queued, so that their
    /// calls do not succeed, and are not read again.
    pub is_closed: bool,
}

impl SendQueue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    /// Whether a message of collective `seq` or an earlier one is queued.
    pub(super) fn holds_up_to(&self, seq: u64) -> bool {
        self.sends.iter().any(|send| send.header().collective() <= seq)
    }

    /// Only the first message can have bytes that are `sent` already.
    pub(super) fn push(&mut self, pending_send: Arc<PendingSend>, sent: usize) {
        self.sends.push_back(pending_send);
        self.sent += sent;
    }

    /// Sends what the kernel has space for, and returns whether it had any. `recycle` gets each
    /// message that no connection needs any more.
    pub(super) fn flush(
        &mut self,
        socket: &DataSocket,
        mut recycle: impl FnMut(PendingSend),
    ) -> bool {
        if self.is_closed {
            return false;
        }
        let mut slices = [IoSlice::new(&[]); PARTS_PER_WRITE];
        let parts = self.sends.iter().flat_map(|it| it.parts()).filter(|it| !it.is_empty());
        let mut count = 0;
        for (slice, part) in slices.iter_mut().zip(parts) {
            *slice = IoSlice::new(part);
            count += 1;
        }
        let mut unsent = &mut slices[..count];
        IoSlice::advance_slices(&mut unsent, self.sent);
        let written = socket.try_write_vectored(unsent);
        self.is_closed = written.is_err();

        let written = written.unwrap_or(0);
        self.sent += written;
        while let Some(rest) = self.sends.front().and_then(|it| self.sent.checked_sub(it.len())) {
            self.sent = rest;
            if let Some(send) = self.sends.pop_front().and_then(Arc::into_inner) {
                recycle(send);
            }
        }
        written > 0
    }
}
