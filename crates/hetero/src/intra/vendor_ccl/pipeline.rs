//! Brings the inputs of each share to its owner and reduces them, in rounds that fit the scratch
//! memory.
//!
//! A round has up to three transfers: inputs to the delegates within a node, parts to the owners,
//! and results to the root of a reduce. Each launch of the library makes all three, for consecutive
//! rounds, so the links within and between nodes are busy at the same time.

use iccl_ccl::Call;
use iccl_compose::Rounds;
use iccl_core::{DataType, Op, OpKind, ReduceOp, Result};
use iccl_device::{CopyDirection, ReduceInputs, ReduceKernel, Reduction};

use super::shares::Shares;
use super::{VendorCcl, message, part_len};
use crate::intra::StreamContext;
use crate::round::Span;

/// One rank's part in one call.
///
/// The scratch memory is a row of *slots*, each of which holds a round's piece of one share. A
/// partial result of a wider type takes several. They hold, in this order:
///
/// 1. A part from each group, for the share that this rank owns.
/// 2. If the groups are nodes, that share's result on its way to the root.
/// 3. For each share whose delegate this rank is, an input from each rank of the node, followed by
///    their partial result.
pub(super) struct Pipeline<'a> {
    library: &'a VendorCcl,
    op: &'a Op,
    reduce: ReduceOp,
    shares: Shares<'a>,
    context: StreamContext<'a>,
    /// Whether the groups are nodes. Otherwise a part is an input, and not a partial result.
    has_partials: bool,
    /// The type of a part.
    part_type: DataType,
    /// The bytes in a slot, and the slots that a part takes.
    stride: usize,
    part_slots: usize,
    rounds: Rounds,
    /// This rank and its group.
    me: usize,
    group: usize,
    /// The share that this rank owns, and those whose delegate it is.
    owned: Option<usize>,
    delegated: Vec<usize>,
}

impl<'a> Pipeline<'a> {
    /// The slots are in the first `room` bytes of the scratch memory.
    pub(super) fn new(
        library: &'a VendorCcl,
        op: &'a Op,
        reduce: ReduceOp,
        shares: Shares<'a>,
        part_type: DataType,
        room: usize,
        context: StreamContext<'a>,
    ) -> Self {
        let (me, groups) = (library.position, shares.groups.nodes());
        let (group, has_partials) =
            (shares.groups.node_of(me), groups.len() < shares.groups.size());
        let part_slots = part_type.size() / op.dtype.size();
        // All ranks must cut the same pieces, so this counts for the one that needs the most.
        let for_delegate = |members: usize| shares.most_delegated(members) * (members + part_slots);
        let for_partials = || groups.iter().map(|it| 1 + for_delegate(it.len())).max();
        let slots =
            groups.len() * part_slots + has_partials.then(for_partials).flatten().unwrap_or(0);
        let stride = part_len(room, slots);
        let longest = shares.all.iter().map(|share| share.elements.len()).max().unwrap_or(0);
        let delegated = (0..shares.all.len()).filter(|&index| shares.delegate(group, index) == me);
        Self {
            rounds: Rounds::of(stride / op.dtype.size(), longest),
            owned: shares.all.iter().position(|share| share.owner == me),
            delegated: delegated.collect(),
            library,
            op,
            reduce,
            shares,
            context,
            has_partials,
            part_type,
            stride,
            part_slots,
            me,
            group,
        }
    }

    /// # Safety
    ///
    /// The buffers are on the device until the stream has passed this, and no other thread submits.
    /// `order` is the [`ReduceInputs::order`] of the groups' parts.
    pub(super) unsafe fn enqueue(&self, kernel: &ReduceKernel, order: *const u32) -> Result<()> {
        let (lag, mut calls) = (usize::from(self.has_partials), Vec::new());
        for step in 0..=self.rounds.count + lag {
            let round = |lag| step.checked_sub(lag).filter(|&round| round < self.rounds.count);
            let (inputs, parts) = (round(0).filter(|_| self.has_partials), round(lag));
            // A library matches a pair's messages by their order, which is the same on both sides.
            calls.clear();
            if let Some(round) = inputs {
                self.transfer_inputs(round, &mut calls);
            }
            if let Some(round) = parts {
                self.transfer_parts(round, &mut calls);
            }
            if let Some((round, root)) = round(lag + 1).zip(self.op.peer) {
                self.transfer_results(round, root, &mut calls);
            }
            calls.retain(|call| call.count > 0 && call.peer != self.me);
            // SAFETY: the caller keeps the buffers valid and other submitters out, and `new` made
            // all slots fit the scratch memory. A slot is read, by the launch or the first kernel,
            // before the next round writes it.
            unsafe {
                if !calls.is_empty() {
                    self.library.submit(&calls, self.context)?;
                }
                if let Some((round, index)) = parts.zip(self.owned) {
                    self.reduce_parts(kernel, order, index, round)?;
                }
                if let Some(round) = inputs {
                    self.reduce_inputs(kernel, round)?;
                }
            }
        }
        Ok(())
    }

    fn transfer_inputs(&self, round: usize, calls: &mut Vec<Call>) {
        for index in 0..self.shares.all.len() {
            let delegate = self.shares.delegate(self.group, index);
            calls.push(message(OpKind::Send, delegate, self.input(index, round)));
        }
        for (nth, &index) in self.delegated.iter().enumerate() {
            let len = self.input(index, round).len;
            for (local_rank, &peer) in self.members().iter().enumerate() {
                let address = self.delegate_slot(nth, local_rank);
                calls.push(message(OpKind::Recv, peer, Span { address, len }));
            }
        }
    }

    fn transfer_parts(&self, round: usize, calls: &mut Vec<Call>) {
        for (nth, &index) in self.delegated.iter().enumerate() {
            calls.push(message(OpKind::Send, self.shares.all[index].owner, self.part(nth, round)));
        }
        let Some(index) = self.owned else { return };
        let len = self.input(index, round).len * self.part_slots;
        for group in 0..self.groups() {
            let (peer, address) = (self.shares.delegate(group, index), self.part_slot(group));
            calls.push(message(OpKind::Recv, peer, Span { address, len }));
        }
    }

    fn transfer_results(&self, round: usize, root: usize, calls: &mut Vec<Call>) {
        if root == self.me {
            let shares = self.shares.all.iter().enumerate();
            let receive = |index, owner| message(OpKind::Recv, owner, self.result(index, round));
            calls.extend(shares.map(|(index, share)| receive(index, share.owner)));
        } else if let Some(index) = self.owned {
            calls.push(message(OpKind::Send, root, self.result(index, round)));
        }
    }

    /// Computes the node's partial results for the shares whose delegate this rank is.
    unsafe fn reduce_inputs(&self, kernel: &ReduceKernel, round: usize) -> Result<()> {
        let (StreamContext { current, stream, .. }, dtype) = (self.context, self.op.dtype);
        let (ranks, local_rank) = (self.members().len(), self.shares.groups.local_rank(self.me));
        let op = if self.reduce == ReduceOp::Avg { ReduceOp::Sum } else { self.reduce };
        self.delegated.iter().enumerate().try_for_each(|(nth, &index)| {
            let (input, first) = (self.input(index, round), self.delegate_slot(nth, 0));
            let (count, order) = (input.len / dtype.size(), std::ptr::null());
            let inputs = ReduceInputs { first, stride: self.stride, ranks, count, order };
            // SAFETY: the caller keeps the input valid. The slots are aligned, and hold the piece.
            unsafe {
                let own = (local_rank, self.readable(input, self.delegate_slot(nth, local_rank))?);
                let sum = Reduction { op, input: dtype, output: self.part_type, divisor: 1, own };
                kernel.compute(current, self.part(nth, round).address, inputs, sum, stream)
            }
        })
    }

    /// Computes the result of share `index`, which this rank owns.
    unsafe fn reduce_parts(
        &self,
        kernel: &ReduceKernel,
        order: *const u32,
        index: usize,
        round: usize,
    ) -> Result<()> {
        let (StreamContext { current, stream, .. }, dtype) = (self.context, self.op.dtype);
        let (input, slot) = (self.input(index, round), self.part_slot(self.group));
        let inputs = ReduceInputs {
            first: self.part_slot(0),
            stride: self.stride * self.part_slots,
            ranks: self.groups(),
            count: input.len / dtype.size(),
            order,
        };
        // SAFETY: the caller keeps the buffers valid, and the slots are aligned and hold the piece.
        // The result overlaps no part, except that it may be this rank's own input or its slot.
        unsafe {
            let own =
                if self.has_partials { slot.cast_const() } else { self.readable(input, slot)? };
            let reduction = Reduction {
                op: self.reduce,
                input: self.part_type,
                output: dtype,
                divisor: self.shares.groups.size(),
                own: (self.group, own),
            };
            kernel.compute(current, self.result(index, round).address, inputs, reduction, stream)
        }
    }

    /// Where the kernel can read `input`: in place if it consists of whole vectors, or else in
    /// `slot`, to which this copies it.
    unsafe fn readable(&self, input: Span, slot: *mut u8) -> Result<*const u8> {
        let is_aligned = (input.address.addr() | input.len).is_multiple_of(ReduceKernel::ALIGN);
        let address = if is_aligned { input.address } else { slot };
        // SAFETY: the caller keeps `input` valid, and passes a slot that is free.
        unsafe {
            self.context.copy(address, input.address, input.len, CopyDirection::WithinDevice)
        }?;
        Ok(address)
    }

    /// This rank's input for a round of share `index`.
    fn input(&self, index: usize, round: usize) -> Span {
        let piece = self.rounds.piece(self.shares.all[index].elements.clone(), round);
        Span::of(self.op, &self.op.input, piece)
    }

    /// The group's part for a round of the `nth` share whose delegate this rank is.
    fn part(&self, nth: usize, round: usize) -> Span {
        let index = self.delegated[nth];
        let input = self.input(index, round);
        let address = match (self.has_partials, self.owned == Some(index)) {
            (false, _) => input.address,
            (true, true) => self.part_slot(self.group),
            (true, false) => self.delegate_slot(nth, self.members().len()),
        };
        Span { address, len: input.len * self.part_slots }
    }

    /// Where this rank keeps the result of a round of share `index`.
    fn result(&self, index: usize, round: usize) -> Span {
        let (op, elements) = (self.op, self.shares.all[index].elements.clone());
        if op.peer.is_some_and(|root| root != self.me) {
            // The own slot is free, unless the next round's partial result goes there.
            let slot = if self.has_partials { self.groups() } else { self.group };
            return Span { address: self.part_slot(slot), ..self.input(index, round) };
        }
        let elements = if op.kind == OpKind::ReduceScatter { 0..elements.len() } else { elements };
        Span::of(op, &op.output, self.rounds.piece(elements, round))
    }

    fn part_slot(&self, group: usize) -> *mut u8 {
        self.library.scratch().wrapping_add(group * self.part_slots * self.stride)
    }

    /// Slot `at` of those for the `nth` share whose delegate this rank is.
    fn delegate_slot(&self, nth: usize, at: usize) -> *mut u8 {
        let slot = 1 + nth * (self.members().len() + self.part_slots) + at;
        self.part_slot(self.groups()).wrapping_add(slot * self.stride)
    }

    fn groups(&self) -> usize {
        self.shares.groups.nodes().len()
    }

    /// The ranks of this rank's group.
    fn members(&self) -> &[usize] {
        self.shares.groups.local_peers(self.me)
    }
}
