//! The queue of messages that the kernel has not taken yet.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use super::DataSocket;
use super::pending_send::{self, PendingSend};
use super::stripes::Prefix;

const PARTS_PER_WRITE: usize = 64;

/// One connection's part of a striped message.
pub(super) struct Stripe {
    pub prefix: Prefix,
    pub range: Range<usize>,
}

impl Stripe {
    /// What is written for it, given the whole `payload`.
    pub(super) fn parts<'a>(&'a self, payload: &'a [u8]) -> [&'a [u8]; 3] {
        [bytemuck::cast_slice(&self.prefix), &payload[self.range.clone()], &[]]
    }
}

struct Queued {
    message: Arc<PendingSend>,
    stripe: Option<Box<Stripe>>,
}

impl Queued {
    fn parts(&self) -> [&[u8]; 3] {
        match &self.stripe {
            Some(stripe) => stripe.parts(self.message.payload()),
            None => self.message.parts(),
        }
    }

    fn len(&self) -> usize {
        pending_send::len_of(self.parts())
    }
}

/// The unsent messages of one connection. A message for several is kept once.
#[derive(Default)]
pub(super) struct SendQueue {
    sends: VecDeque<Queued>,
    /// The length of all `sends`.
    total: usize,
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
        self.sends.iter().any(|send| send.message.header().collective() <= seq)
    }

    /// The bytes that are left to write.
    pub(super) fn bytes(&self) -> usize {
        self.total - self.sent
    }

    /// Only the first message can have bytes that are `sent` already.
    pub(super) fn push(
        &mut self,
        message: Arc<PendingSend>,
        stripe: Option<Box<Stripe>>,
        sent: usize,
    ) {
        let queued = Queued { message, stripe };
        self.total += queued.len();
        self.sends.push_back(queued);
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
            (self.total, self.sent) = (self.total - (self.sent - rest), rest);
            if let Some(send) = self.sends.pop_front().and_then(|it| Arc::into_inner(it.message)) {
                recycle(send);
            }
        }
        written > 0
    }
}
