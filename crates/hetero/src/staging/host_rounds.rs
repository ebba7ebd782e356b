//! Staging through the host backend: each round is a call of its own on this rank's slot, from
//! which the network sends and into which it receives.

use iccl_compose::Rounds;
use iccl_core::{Op, OpKind, RawScale, Result, ScaleSource};
use iccl_device::CopyDirection;

use super::collective::ring;
use super::islands::{Inter, Intra};
use super::ring::Slot;
use crate::dispatch::route::{Route, uses_device};
use crate::intra::{StreamContext, VendorCcl};
use crate::rank::Rank;
use crate::round::{Round, Side, Span, chunk_schedule, is_root_in_place};

pub(super) struct HostRounds<'a> {
    op: &'a Op,
    rank: &'a Rank,
    route: Route,
    pub rounds: Rounds,
}

/// What the proxy keeps from one round to the next.
pub(super) struct ProxyState<'a> {
    inter: Option<Inter<'a>>,
    /// The packed input and output of a rank whose buffers are in host memory.
    packed: [Vec<u8>; 2],
}

impl<'a> HostRounds<'a> {
    /// `max_len` is the number of elements in the longest block.
    pub(super) fn new(op: &'a Op, rank: &'a Rank, route: Route, max_len: usize) -> Self {
        Self { op, rank, route, rounds: chunk_schedule(op, rank.size(), rank.chunk, max_len) }
    }

    /// Whether the call runs in the three phases of `islands`. In a gather, scatter or all-to-all
    /// each block has one reader, so an island can only move the blocks that stay inside it.
    fn is_hierarchical(&self) -> bool {
        self.route == Route::Islands
            && !matches!(self.op.kind, OpKind::Gather | OpKind::Scatter | OpKind::AllToAll)
    }

    /// The library that runs the phases within this rank's island, in every round.
    pub(super) fn library_in_rounds(&self) -> Option<&'a VendorCcl> {
        self.rank.library().filter(|_| self.is_hierarchical())
    }

    /// The library that moves the blocks that stay within this rank's island, after the rounds.
    pub(super) fn library_after_rounds(&self) -> Option<&'a VendorCcl> {
        self.rank.library().filter(|_| self.route == Route::Islands && !self.is_hierarchical())
    }

    /// Whether the rounds leave out this rank's own block. A small call is faster with fewer copies.
    pub(super) fn leaves_own_block(&self) -> bool {
        let is_moved = self.op.reduce.is_none() && uses_device(self.op);
        is_moved && self.route != Route::HostCall && !self.is_hierarchical()
    }

    fn round(&self, number: usize) -> Round {
        let Self { op, rank, rounds, .. } = *self;
        let round = Round::new(op, rank.number(), rank.size(), rounds, number);
        match self.library_after_rounds() {
            Some(_) if uses_device(op) => round.without(op, rank.island()),
            _ if self.leaves_own_block() => round.leaving_own_block(op, rank.number()),
            _ => round,
        }
    }

    /// If the call's scale is on the device: its address, and the word of pinned memory in which
    /// round `number` brings it to the proxy.
    fn staged_scale(&self, number: usize) -> Result<Option<(Span, *mut u8)>> {
        let Some(scale) = self.op.scale else { return Ok(None) };
        let ScaleSource::Device(address) = scale.source() else { return Ok(None) };
        Ok(Some((Span { address, len: scale.dtype().size() }, ring(self.rank)?.scale_word(number))))
    }

    /// Enqueues the copies of round `number` to `slot`.
    ///
    /// # Safety
    ///
    /// The buffers are on the device until the stream has passed this, and `slot` is the round's.
    pub(super) unsafe fn fill(
        &self,
        number: usize,
        slot: Slot,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let input = self.round(number).input;
        // SAFETY: the caller keeps the buffers valid, and `chunk_schedule` made a side fit a slot.
        // The scale is valid for as long, and fits its word.
        unsafe {
            if let Some((Span { address, len }, word)) = self.staged_scale(number)? {
                context.copy(word, address, len, CopyDirection::ToHost)?;
            }
            match self.library_in_rounds().filter(|_| self.op.kind.is_reduction()) {
                Some(library) => Intra::new(self.op, library, context).reduce(&input, slot.input),
                None => context.pack(&input, slot.input, CopyDirection::ToHost),
            }
        }
    }

    /// Enqueues the copies of round `number` from `slot`.
    ///
    /// # Safety
    ///
    /// As for [`Self::fill`].
    pub(super) unsafe fn drain(
        &self,
        number: usize,
        slot: Slot,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let (op, output) = (self.op, self.round(number).output);
        let writes = !is_root_in_place(op, self.rank.number());
        // SAFETY: the caller keeps the buffers valid, and `chunk_schedule` made a side fit a slot.
        unsafe {
            match self.library_in_rounds().filter(|_| Intra::gathers(op)) {
                Some(library) => {
                    Intra::new(op, library, context).gather(slot.output, &output, writes)
                }
                None if writes => context.unpack(slot.output, &output, CopyDirection::ToDevice),
                None => Ok(()),
            }
        }
    }

    pub(super) fn proxy_state(&self, is_on_device: impl Fn(usize) -> bool) -> ProxyState<'a> {
        let inter = self.is_hierarchical().then(|| Inter::new(self.rank, is_on_device));
        ProxyState { inter: inter.flatten(), packed: Default::default() }
    }

    /// The proxy's part of round `number`.
    ///
    /// # Safety
    ///
    /// `slot` holds the round's packed input, and nobody else uses it. If there is none, this
    /// round's pieces are in host memory and valid.
    pub(super) unsafe fn serve(
        &self,
        state: &mut ProxyState<'_>,
        number: usize,
        slot: Option<Slot>,
    ) -> Result<()> {
        let (&Self { op, rank, rounds, .. }, round) = (self, self.round(number));
        let vector = op.vector || self.route == Route::Islands && !self.is_hierarchical();
        let ProxyState { inter, packed: [packed_input, packed_output] } = state;
        let is_one_call = inter.is_none();
        let scale = match op.scale.zip(self.staged_scale(number)?) {
            // SAFETY: the word is pinned, and the stream has filled it together with the slot.
            Some((scale, (_, word))) => Some(unsafe { RawScale::read(word, scale.dtype()) }),
            None => op.scale,
        };
        // SAFETY: each slot below holds the round's packed pieces, and nobody else uses it.
        let mut exchange = |slot: Slot| unsafe {
            match inter {
                Some(inter) => inter.run(op, rounds, number, slot),
                None => {
                    let call = round.as_op(op, rank.number(), slot.input, slot.output, vector)?;
                    rank.exchange(Op { scale, ..call })
                }
            }
        };
        if let Some(slot) = slot {
            return exchange(slot);
        }
        // A side that is already packed is used where it lies, and needs no copies.
        let place = |side: &Side, packed: &mut Vec<u8>| match side.runs() {
            runs if is_one_call && runs.len() == 1 => (runs[0].0.address, Vec::new()),
            runs => {
                packed.resize(side.len(), 0);
                (packed.as_mut_ptr(), runs)
            }
        };
        let (input, copied_in) = place(&round.input, packed_input);
        let (output, copied_out) = place(&round.output, packed_output);
        let workers = rank.service().workers();
        // SAFETY: the caller keeps the pieces valid, and the packed buffers were sized above.
        unsafe {
            copied_in
                .iter()
                .for_each(|&(run, at)| workers.copy(input.add(at), run.address, run.len));
            exchange(Slot { input, output })?;
            for (run, at) in copied_out {
                workers.copy(run.address, output.add(at), run.len);
            }
        }
        Ok(())
    }
}
