//! The executor: runs one call's plan as far as the links allow.

use iccl_algo::{Cut, Piece, Plan, Source, Span, Step};
use iccl_core::link::{Header, Lane::Collective as LANE, Link};
use iccl_core::{Progress, Result};

use crate::buffers::{Buffers, Operand, Reducer};
use crate::links::Links;
use crate::shm::Call;
use crate::watch::Watch;

/// How far a plan has come.
#[derive(Default)]
pub(super) struct Cursor {
    tick: usize,
    step: usize,
    /// How many sources of the current reduction have arrived.
    arrived: usize,
    /// The rank that the call last had to wait for.
    pub awaited: Option<usize>,
}

/// Everything that the steps of one collective need.
pub(super) struct Executor<'a> {
    pub call: Call,
    pub history: u32,
    pub plan: &'a Plan,
    pub cut: Cut,
    pub cursor: &'a mut Cursor,
    pub buffers: &'a mut Buffers,
    pub reducer: &'a mut Reducer,
    pub links: &'a mut Links,
    pub watch: &'a Watch,
}

impl Executor<'_> {
    /// Runs at most one tick, so that messages and other threads get their turn.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<Progress> {
        let (ticks, before) = (self.cut.ticks(self.plan), (self.cursor.tick, self.cursor.step));
        if self.cursor.tick < ticks {
            self.tick()?;
        }
        if self.cursor.tick == ticks {
            self.cursor.awaited = self.links.backlog(LANE, None);
            if self.cursor.awaited.is_none() {
                return Ok(Progress::Finished);
            }
        }
        let has_moved = (self.cursor.tick, self.cursor.step) != before;
        Ok(if has_moved { Progress::Moved } else { Progress::Stuck })
    }

    #[inline]
    fn tick(&mut self) -> Result<()> {
        while let Some((stage, step)) = self.plan.steps.get(self.cursor.step) {
            if let Some(round) = self.cut.round(self.cursor.tick, *stage)
                && !self.step(step, round)?
            {
                return Ok(());
            }
            self.cursor.step += 1;
        }
        (self.cursor.tick, self.cursor.step) = (self.cursor.tick + 1, 0);
        Ok(())
    }

    /// Returns `false` if the step has to be tried again.
    #[inline]
    fn step(&mut self, step: &Step, round: usize) -> Result<bool> {
        let span = self.locate(step.piece(), round);
        if span.count == 0 && round > 0 {
            return Ok(true);
        }
        match step {
            Step::Send { piece, to } => {
                self.cursor.awaited = Some(to[0]);
                let header = self.header(piece, span.bytes.len());
                self.links.send(LANE, to, &header, self.buffers.read(span.area, span.bytes))
            }
            Step::Recv { piece, from } => Ok(self
                .has_arrived(*from, &self.header(piece, span.bytes.len()))?
                && self.links.receive(LANE, *from, self.buffers.write(span.area, span.bytes))?),
            Step::Copy { from, .. } => {
                self.buffers.copy(&span, &self.locate(from, round));
                Ok(true)
            }
            Step::Reduce { piece, sources, form } => {
                let header = self.header(piece, span.count * Cut::width(self.buffers.op(), *form));
                if !self.gather(sources, &header)? {
                    return Ok(false);
                }
                let Self { cut, plan, ref links, .. } = *self;
                let operand = |op: &_, source: &Source| match source {
                    Source::Local(piece) => Operand::Own(cut.locate(op, plan, piece, round)),
                    Source::Peer(peer) => Operand::Message(links.payload(LANE, *peer)),
                };
                self.buffers.reduce(&span, (sources, *form), operand, self.reducer);
                for source in sources {
                    if let Source::Peer(peer) = *source {
                        self.links.release(LANE, peer);
                    }
                }
                Ok(true)
            }
        }
    }

    /// Whether the messages among `sources` are all there.
    #[inline]
    fn gather(&mut self, sources: &[Source], header: &Header) -> Result<bool> {
        while let Some(source) = sources.get(self.cursor.arrived) {
            if let Source::Peer(peer) = *source
                && !(self.has_arrived(peer, header)? && self.links.fetch(LANE, peer)?)
            {
                return Ok(false);
            }
            self.cursor.arrived += 1;
        }
        self.cursor.arrived = 0;
        Ok(true)
    }

    #[inline]
    fn locate(&self, piece: &Piece, round: usize) -> Span {
        self.cut.locate(self.buffers.op(), self.plan, piece, round)
    }

    /// The header of a message with `len` bytes of `piece`, at both of its ends.
    #[inline]
    fn header(&self, piece: &Piece, len: usize) -> Header {
        let (op, Call { seq, mut signature }) = (self.buffers.op(), self.call);
        if op.uneven && signature.has_pairwise_counts() {
            signature = signature.with_count(Cut::whole_block(op, piece).len());
        }
        Header { seq, signature, note: self.history, len: len as u32 }
    }

    /// Whether `peer`'s next message is there. It is an error if that is not the `expected` one.
    #[inline]
    fn has_arrived(&mut self, peer: usize, expected: &Header) -> Result<bool> {
        self.cursor.awaited = Some(peer);
        match self.links.peek(LANE, peer)? {
            Some(found) if found != *expected => Err(self.watch.mismatch(peer, expected, &found)),
            found => Ok(found.is_some()),
        }
    }
}
