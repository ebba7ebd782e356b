//! Receives into device memory that do not know their message's tag or length.
//!
//! A stream's copies are enqueued before the message is matched, so they cannot depend on it. Such a
//! receive goes to an unpinned copy instead, as a withdrawn message does, and whoever waits for it
//! uploads as much as has arrived.

use std::sync::Arc;

use iccl_core::{ErrorDetail, Op, Result};

use super::Message;
use crate::dispatch::batch::not_capturable;
use crate::dispatch::route::uses_device;
use crate::dispatch::submit::Dispatcher;
use crate::dispatch::work::Work;
use crate::rank::Rank;

/// Whether `op` is such a receive.
#[inline]
pub(crate) fn is_inexact(op: &Op) -> bool {
    !op.accepts.is_strict() && uses_device(op)
}

impl Dispatcher {
    /// Like [`Self::submit`], for `ops` of which some are [inexact](is_inexact).
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`]. The buffers of those stay valid until the work has been waited for.
    pub(crate) unsafe fn submit_inexact(&self, ops: &[Op], is_awaited: bool) -> Result<Work> {
        let (rank, mut ops, mut messages) = (&*self.rank, ops.to_vec(), Vec::new());
        let with_envelopes = ops.iter_mut().filter(|op| op.returns_envelope()).enumerate();
        for (index, op) in with_envelopes.filter(|(_, op)| is_inexact(op)) {
            check_tag(op, rank)?;
            let current = rank.device_state()?.device.enter()?;
            if current.capture(op.stream)?.is_some() {
                return Err(not_capturable(op, "its caller waits for it on the host", rank));
            }
            // SAFETY: the caller keeps the buffer valid until the work has been waited for, which
            // ends with `finish`.
            let mut message = unsafe { Message::new(op, None, rank, &current) }?;
            message.envelope_index = Some(index);
            *op = message.on_host();
            messages.push(Arc::new(message));
        }
        // SAFETY: the caller keeps its own buffers valid. The copies belong to `messages`, which the
        // work keeps, and a batch that is refused no longer uses its host memory.
        let mut work = unsafe { self.submit(&ops, is_awaited) }?;
        work.unordered.extend(messages);
        Ok(work)
    }
}

/// Rejects a receive whose message would go through the vendor library.
fn check_tag(op: &Op, rank: &Rank) -> Result<()> {
    let is_in_island = rank.library().is_some_and(|library| {
        op.peer.is_none_or(|peer| library.members.binary_search(&peer).is_ok())
    });
    if is_in_island && op.tag == 0 && !op.accepts.any_tag {
        let problem = "is 0, which on these devices goes to a library that must know the length";
        return Err(ErrorDetail::argument("tag", problem));
    }
    Ok(())
}
