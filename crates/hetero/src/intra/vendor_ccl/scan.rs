//! Runs a scan, for which the library only moves the data.
//!
//! In a small call, every rank gathers all inputs. In a large one, each rank computes one share of
//! every result, between two all-to-alls in each round.

use iccl_compose::Rounds;
use iccl_core::{OpKind, Result};
use iccl_device::ReduceKernel;

use super::reducer::MAX_GATHERED_BYTES;
use super::{VendorCcl, move_bytes};
use crate::intra::scanner::{Row, Scanner, partial_type};
use crate::intra::{StreamContext, Transfer};
use crate::round::{Span, share};

impl VendorCcl {
    /// Enqueues the scan of `scanner`.
    ///
    /// # Safety
    ///
    /// The buffers, and a scale that is not a value, are on the device until the stream has passed
    /// this. The members are all ranks, and no other thread submits.
    pub(super) unsafe fn scan(&self, scanner: &Scanner<'_>) -> Result<()> {
        let (op, ranks, me) = (scanner.op, self.members.len(), self.position);
        let stride = (op.count * partial_type(op).size()).next_multiple_of(ReduceKernel::ALIGN);
        if stride > MAX_GATHERED_BYTES / ranks {
            // SAFETY: the caller vouches for the buffers and the members.
            return unsafe { self.scan_shares(scanner) };
        }
        let row = Row { first: self.scratch(), stride, ranks, count: op.count };
        let [input, output] = [&op.input, &op.output].map(|it| Span::of(op, it, 0..op.count));
        let gather = move_bytes(OpKind::AllGather, 0, stride, row.slot(me), row.first);
        // SAFETY: the caller keeps the buffers valid and other submitters out. The scratch memory
        // has at least `MAX_GATHERED_BYTES`.
        unsafe {
            scanner.widen(input, row.slot(me))?;
            self.submit(&[gather], scanner.context)?;
            scanner.finish(Row { ranks: op.kind.prefix_len(me), ..row }, output)
        }
    }

    /// The first half of the scratch memory holds this rank's piece of a round, and the second half
    /// every rank's part of the share that this rank computes.
    ///
    /// # Safety
    ///
    /// As for [`Self::scan`].
    unsafe fn scan_shares(&self, scanner: &Scanner<'_>) -> Result<()> {
        let (op, context, ranks) = (scanner.op, scanner.context, self.members.len());
        let (own, stride, width) =
            (self.scratch(), self.stride(2 * ranks), partial_type(op).size());
        let rounds = Rounds::of(ranks * stride / width, op.count);
        for number in 0..rounds.count {
            let piece = rounds.piece(0..op.count, number);
            let share = |rank| share(piece.len(), ranks, rank);
            let (first, count) = (own.wrapping_add(ranks * stride), share(self.position).len());
            let row = Row { first, stride, ranks, count };
            let in_row = |rank| Span { address: row.slot(rank), len: count * width };
            let in_piece = |rank| {
                let share = share(rank);
                Span { address: own.wrapping_add(share.start * width), len: share.len() * width }
            };
            let [input, output] = [&op.input, &op.output].map(|it| Span::of(op, it, piece.clone()));
            // SAFETY: the caller keeps the buffers valid and other submitters out. A piece fits the
            // first half of the scratch memory, and so each of its shares fits a slot.
            unsafe {
                scanner.widen(input, own)?;
                self.all_to_all(in_piece, in_row, context)?;
                scanner.accumulate(row)?;
                self.all_to_all(in_row, in_piece, context)?;
                scanner.finish(Row::single(own, piece.len()), output)?;
            }
        }
        Ok(())
    }

    /// Sends `from(rank)` to each rank, and receives `to(rank)` from it.
    ///
    /// # Safety
    ///
    /// The spans are disjoint parts of the scratch memory, and no other thread submits.
    unsafe fn all_to_all(
        &self,
        from: impl Fn(usize) -> Span,
        to: impl Fn(usize) -> Span,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let transfer = |rank| Transfer { send: from(rank), recv: to(rank) };
        let all = Vec::from_iter((0..self.members.len()).map(transfer));
        // SAFETY: the caller vouches for the spans, and keeps other submitters out.
        unsafe { self.exchange(all[self.position], &self.messages(&all), context) }
    }
}
