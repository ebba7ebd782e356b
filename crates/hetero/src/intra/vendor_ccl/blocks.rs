//! Builds the collectives that a library lacks from one of its calls for each block.

use iccl_ccl::Call;
use iccl_core::{Op, OpKind, Result};
use iccl_device::CopyDirection;

use super::{VendorCcl, message};
use crate::intra::StreamContext;
use crate::intra::transfer::Transfer;
use crate::round::Span;

impl VendorCcl {
    /// Moves those blocks of `rank`'s `op` that stay within the island.
    ///
    /// # Safety
    ///
    /// The buffers are on the device until the stream has passed this. No other thread submits.
    pub(crate) unsafe fn move_blocks(
        &self,
        op: &Op,
        rank: usize,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let transfers =
            Vec::from_iter(self.members.iter().map(|&peer| Transfer::of(op, rank, peer)));
        let own = transfers[self.position];
        if op.kind != OpKind::AllToAll {
            // SAFETY: the transfers lie in the buffers of `op`, which the caller keeps valid, and
            // no other thread submits.
            return unsafe { self.exchange(own, &self.messages(&transfers), context) };
        }
        // One rank may work in place while its peer does not, so all ranks use pieces that fit the
        // scratch memory.
        let piece = self.stride(self.members.len());
        let mut rounds = Transfer::in_rounds(&transfers, piece);
        if op.input.address != op.output.address {
            let messages = Vec::from_iter(rounds.flat_map(|round| self.messages(&round)));
            // SAFETY: the messages lie in the buffers of `op`, which the caller keeps valid, and no
            // other thread submits.
            return unsafe { self.exchange(own, &messages, context) };
        }
        rounds.try_for_each(|mut round| {
            // SAFETY: the caller keeps the buffers valid and is the only submitter, and the scratch
            // memory has room for one piece per member.
            unsafe {
                for (position, Transfer { send, recv }) in round.iter_mut().enumerate() {
                    if position != self.position || send.address != recv.address {
                        let saved = self.scratch().wrapping_add(position * piece);
                        context.copy(saved, send.address, send.len, CopyDirection::WithinDevice)?;
                        send.address = saved;
                    }
                }
                self.exchange(round[self.position], &self.messages(&round), context)
            }
        })
    }

    /// Runs a vector reduce-scatter as one reduction to each rank.
    ///
    /// # Safety
    ///
    /// As for [`Self::move_blocks`], and the members are all ranks.
    pub(super) unsafe fn reduce_blocks(&self, op: &Op, context: StreamContext<'_>) -> Result<()> {
        let call = |root| {
            let block = op.block(&op.input, root);
            let (count, input) = (block.len(), Span::of(op, &op.input, block).address);
            let output =
                if root == self.position { op.output.address } else { std::ptr::null_mut() };
            (count > 0).then_some(Call {
                kind: OpKind::Reduce,
                count,
                input,
                output,
                ..Self::call(op, root)
            })
        };
        // SAFETY: each call covers one block of the buffers of `op`, which the caller keeps valid,
        // and no other thread submits.
        unsafe { self.submit(&Vec::from_iter((0..self.members.len()).filter_map(call)), context) }
    }

    /// The sends and receives of `transfers`, which has an entry for each member.
    pub(super) fn messages(&self, transfers: &[Transfer]) -> Vec<Call> {
        let both = |(peer, &Transfer { send, recv }): (usize, &Transfer)| {
            [message(OpKind::Send, peer, send), message(OpKind::Recv, peer, recv)]
        };
        let calls = transfers.iter().enumerate().flat_map(both);
        calls.filter(|call| call.count > 0 && call.peer != self.position).collect()
    }

    /// Enqueues the copy of this rank's own block, and `messages` as one group.
    ///
    /// # Safety
    ///
    /// The spans stay valid until the stream has passed this. No other thread submits.
    pub(super) unsafe fn exchange(
        &self,
        Transfer { send, recv }: Transfer,
        messages: &[Call],
        context: StreamContext<'_>,
    ) -> Result<()> {
        let len = send.len.min(recv.len);
        // SAFETY: the caller keeps the spans valid and is the only submitter, and the copy is no
        // longer than either of its spans.
        unsafe {
            context.copy(recv.address, send.address, len, CopyDirection::WithinDevice)?;
            self.submit(messages, context)
        }
    }
}
