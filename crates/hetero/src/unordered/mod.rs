//! *Unordered* sends and receives of device memory, which behave as in a CUDA-aware MPI.
//!
//! Such a message starts after the work that is already on its stream, and its request tells when
//! it has completed. No stream waits for its peer. So it holds up nothing that the program does
//! later, not even a `cudaFree`, and any number of them can be matched in any order.
//!
//! The engine matches each `message` as an [`Offer`](iccl_core::Offer), and times it. The two ends
//! then agree on a `transfer`, which a `progress` thread enqueues: a call of the vendor library, or
//! `chunks` that pass through device memory on one GPU, or else through pinned `slots`.
//!
//! An end can instead *withdraw*, and the message then goes through the engine, from or into an
//! unpinned copy. That serves a peer whose buffer is in host memory, and resolves `conflicts` with
//! stream-ordered calls. An `inexact` receive always takes that way.

mod chunks;
pub(crate) mod conflicts;
mod inexact;
mod launch_order;
mod message;
mod progress;
mod slots;
mod transfer;

use std::sync::Arc;

use iccl_core::{Envelopes, ErrorDetail, Memory, Op, OpKind, RequestId, Result};

pub(crate) use self::inexact::is_inexact;
pub(crate) use self::message::Message;
pub(crate) use self::progress::ProgressThread;
pub(crate) use self::slots::MessageSlots;
use crate::dispatch::route::uses_device;
use crate::dispatch::submit::Dispatcher;
use crate::dispatch::work::Work;
use crate::rank::Rank;

/// The transports' eager limit. A send of up to this size must complete without its receive, so it
/// is copied to the host at once.
const MAX_EAGER_BYTES: usize = 256 << 10;

impl Dispatcher {
    /// Starts `ops`, which are messages in any memory.
    ///
    /// # Safety
    ///
    /// As for [`iccl_backend::Backend::start`].
    pub(crate) unsafe fn submit_unordered(&self, ops: &[Op]) -> Result<Work> {
        let mut messages = Vec::new();
        // SAFETY: the caller keeps the buffers valid, and the work keeps the messages.
        let request = unsafe { self.post_unordered(ops, &mut messages) };
        for message in messages.iter().filter(|message| !message.is_settled()) {
            match request {
                Ok(_) => self.unordered.add(message),
                Err(_) => message.mark_settled(),
            }
        }
        conflicts::remove_settled_messages();
        Ok(Work::of_unordered(request?, messages))
    }

    /// Gives `ops` to the engine. Even if this fails, the caller must see that the `messages` which
    /// it adds are settled.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit_unordered`]. `messages` are kept until the request is complete.
    unsafe fn post_unordered(
        &self,
        ops: &[Op],
        messages: &mut Vec<Arc<Message>>,
    ) -> Result<RequestId> {
        let (rank, mut on_host) = (&*self.rank, Vec::new());
        for op in ops {
            if !uses_device(op) {
                on_host.push(Op { memory: Memory::Host, ..op.clone() });
                continue;
            }
            let current = rank.device_state()?.device.enter()?;
            if current.capture(op.stream)?.is_some() {
                let rule = "a graph can capture only sends and receives that are stream-ordered";
                return Err(ErrorDetail::Usage(rule.into()).into());
            }
            let is_offered =
                op.count * op.dtype.size() > MAX_EAGER_BYTES && !conflicts::has_captured();
            let owner = is_offered.then(|| self.unordered.thread(&self.rank)).transpose()?;
            // SAFETY: the caller keeps the buffer valid until the work has been waited for, which
            // ends with `finish`.
            let message = Arc::new(unsafe { Message::new(op, owner, rank, &current) }?);
            messages.push(Arc::clone(&message));
            if is_offered {
                // This comes first, so that another thread's stream-ordered call either finds the
                // message, or is seen by `may_defer`.
                conflicts::add_message(&message);
            }
            if op.kind == OpKind::Send && !(is_offered && conflicts::may_defer(&message, rank)?) {
                message.wait_until_ready(rank)?;
                message.withdraw(rank)?;
            }
            on_host.push(message.on_host());
        }
        self.wait_for_staged_messages(&on_host)?;
        // SAFETY: the caller keeps its host buffers valid, and the messages with their copies.
        unsafe { rank.host.start(&on_host) }
    }
}

/// Completes `messages`, whose request has ended with `outcome`. Even after an error, the device no
/// longer uses their buffers. The receives' are then poisoned.
pub(crate) fn finish(
    messages: &[Arc<Message>],
    outcome: Result<Envelopes>,
    rank: &Rank,
) -> Result<Envelopes> {
    let outcome = outcome.and_then(|envelopes| {
        let uploaded = messages.iter().try_for_each(|it| it.upload_if_withdrawn(&envelopes, rank));
        uploaded.map(|()| envelopes).map_err(|error| rank.fail(error))
    });
    if outcome.is_err() && !rank.service().is_forked_child() {
        messages.iter().for_each(|message| message.ask_to_settle());
        iccl_os::idle::poll(|_| messages.iter().all(|it| it.is_settled()).then_some(()));
        for receive in messages.iter().filter(|message| !message.is_send()) {
            // The first error is the one to report.
            _ = receive.poison(rank);
        }
    }
    outcome
}
