//! The executor: runs each collective's plan, in order, as far as the links allow.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use iccl_algo::{Algorithm, Cut, Piece, Plan, Source, Step};
use iccl_core::link::{Header, Lane::Collective as LANE};
use iccl_core::{Fault, Op, OpKind, ReduceOp, Result, Signature, Topology};
use iccl_reduce::{Form, Kernels};

use crate::batches::{BatchId, Batches};
use crate::buffers::{Buffers, Operand, Operands};
use crate::links::Links;
use crate::shm::Call;
use crate::watch::{Stall, Watch};

pub(crate) struct Collectives {
    queue: VecDeque<(Buffers, BatchId)>,
    /// The progress of the first in the queue, once it has begun.
    current: Option<Run>,
    next_seq: u64,
    /// A digest of every call so far. It travels with the data, so that a disagreement which left
    /// both ranks sending, and neither receiving, is caught by their next exchange.
    history: u32,
    plans: Plans,
    kernels: Kernels,
    operands: Operands,
}

struct Run {
    call: Call,
    history: u32,
    plan: usize,
    cut: Cut,
    tick: usize,
    step: usize,
    /// How many sources of the current reduction have arrived.
    arrived: usize,
    awaited: usize,
    stall: Stall,
}

/// The plans that have been needed so far.
struct Plans {
    rank: usize,
    topology: Arc<Topology>,
    /// Each with the length of its chunks in bytes.
    made: Vec<(Plan, usize)>,
    /// Positions in `made`, by kind and algorithm, then by root.
    index: Vec<Vec<Option<usize>>>,
}

impl Plans {
    #[inline]
    fn find(&mut self, op: &Op) -> Result<usize> {
        let algorithm = Algorithm::choose(op, &self.topology);
        let (row, root) =
            (op.kind as usize * Algorithm::ALL.len() + algorithm as usize, op.peer.unwrap_or(0));
        match self.index[row].get(root) {
            Some(&Some(position)) => Ok(position),
            _ => self.make(op.kind, algorithm, row, root),
        }
    }

    #[cold]
    fn make(
        &mut self,
        kind: OpKind,
        algorithm: Algorithm,
        row: usize,
        root: usize,
    ) -> Result<usize> {
        let plan = algorithm.plan(kind, root, self.rank, &self.topology);
        let plan = plan.ok_or_else(|| Fault::Internal(format!("{algorithm:?} has no {kind}")))?;
        let chunk_bytes = Cut::chunk_bytes(&plan);
        tracing::debug!(rank = self.rank, %kind, root, ?algorithm, chunk_bytes, "made a plan");
        let roots = &mut self.index[row];
        roots.resize(roots.len().max(root + 1), None);
        roots[root] = Some(self.made.len());
        self.made.push((plan, chunk_bytes));
        Ok(self.made.len() - 1)
    }
}

impl Collectives {
    pub(crate) fn new(rank: usize, topology: Arc<Topology>, kernels: Kernels) -> Self {
        let index = vec![Vec::new(); OpKind::ALL.len() * Algorithm::ALL.len()];
        Self {
            queue: VecDeque::new(),
            current: None,
            next_seq: 0,
            history: 0,
            plans: Plans { rank, topology, made: Vec::new(), index },
            kernels,
            operands: Operands::default(),
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, buffers: Buffers, batch: BatchId) {
        self.queue.push_back((buffers, batch));
    }

    /// Runs at most one tick, so that messages and other threads get their turn. Returns whether
    /// anything moved.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        links: &mut Links,
        batches: &mut Batches,
        watch: &Watch,
    ) -> Result<bool> {
        let Some((buffers, batch)) = self.queue.front_mut() else { return Ok(false) };
        let run = match &mut self.current {
            Some(run) => run,
            idle => {
                let call = Call { seq: self.next_seq, signature: Signature::of(buffers.op()) };
                let (history, plan) = (self.history, self.plans.find(buffers.op())?);
                let (steps, chunk_bytes) = &self.plans.made[plan];
                let cut = Cut::new(buffers.op(), steps, *chunk_bytes);
                (self.next_seq, self.history) = (call.seq + 1, call.signature.extend(history));
                watch.own_seat().enter(call);
                let (stall, awaited) = (Stall::default(), self.plans.rank);
                idle.insert(Run {
                    call,
                    history,
                    plan,
                    cut,
                    tick: 0,
                    step: 0,
                    arrived: 0,
                    awaited,
                    stall,
                })
            }
        };
        let plan = &self.plans.made[run.plan].0;
        let (kernels, operands, ranks) =
            (self.kernels, &mut self.operands, self.plans.topology.size());
        let mut executor = Executor { run, plan, buffers, links, watch, kernels, operands, ranks };

        let before = (executor.run.tick, executor.run.step);
        if executor.tick()? {
            watch.own_seat().finish(run.call.seq);
            batches.finish_one(*batch);
            self.queue.pop_front();
            self.current = None;
            return Ok(true);
        }
        let moved = (run.tick, run.step) != before;
        if moved {
            run.stall = Stall::default();
        }
        Ok(moved)
    }

    /// The collective in progress, the rank that it last had to wait for, and for how long.
    pub(crate) fn waiting(&mut self) -> Option<(Call, usize, &mut Stall)> {
        self.current.as_mut().map(|run| (run.call, run.awaited, &mut run.stall))
    }

    /// Forgets every call, so that no buffer is touched again.
    pub(crate) fn clear(&mut self) {
        self.queue.clear();
        self.current = None;
    }
}

/// Everything that the steps of one collective need.
struct Executor<'a> {
    run: &'a mut Run,
    plan: &'a Plan,
    buffers: &'a mut Buffers,
    links: &'a mut Links,
    watch: &'a Watch,
    kernels: Kernels,
    operands: &'a mut Operands,
    ranks: usize,
}

impl Executor<'_> {
    /// Goes on with the current tick, and returns whether that completed the call.
    #[inline]
    fn tick(&mut self) -> Result<bool> {
        let Run { tick, cut: Cut { rounds, .. }, .. } = *self.run;
        while let Some((stage, step)) = self.plan.steps.get(self.run.step) {
            // A single round has nothing to overlap with, so one tick runs all of its stages.
            let round = if rounds == 1 { Some(0) } else { tick.checked_sub(*stage) };
            if let Some(round) = round.filter(|&round| round < rounds)
                && !self.step(step, round)?
            {
                return Ok(false);
            }
            self.run.step += 1;
        }
        (self.run.tick, self.run.step) = (tick + 1, 0);
        Ok(rounds == 1 || self.run.tick == rounds + self.plan.last_stage())
    }

    /// Returns `false` if the step has to be tried again.
    #[inline]
    fn step(&mut self, step: &Step, round: usize) -> Result<bool> {
        let elements = self.locate(step.piece(), round);
        if elements.is_empty() && round > 0 {
            return Ok(true);
        }
        let (area, header) = (step.piece().area, self.header(step.piece(), &elements));
        match step {
            Step::Send { to, .. } => {
                self.run.awaited = to[0];
                self.links.to(to[0]).send(LANE, to, &header, self.buffers.read(area, elements))
            }
            Step::Recv { from, .. } => Ok(self.has_arrived(*from, &header)?
                && self.links.to(*from).receive(
                    LANE,
                    *from,
                    self.buffers.write(area, elements),
                )?),
            Step::Copy { from, .. } => {
                self.buffers.copy((area, elements), (from.area, self.locate(from, round)));
                Ok(true)
            }
            Step::Reduce { sources, .. } => {
                while let Some(source) = sources.get(self.run.arrived) {
                    if let Source::Peer(peer) = *source
                        && !(self.has_arrived(peer, &header)?
                            && self.links.to(peer).fetch(LANE, peer)?)
                    {
                        return Ok(false);
                    }
                    self.run.arrived += 1;
                }
                self.run.arrived = 0;
                self.reduce(step.piece(), sources, round, elements);
                Ok(true)
            }
        }
    }

    #[inline]
    fn reduce(&mut self, into: &Piece, sources: &[Source], round: usize, elements: Range<usize>) {
        let op = self.buffers.op();
        let reduce = op.reduce.unwrap_or(ReduceOp::Sum);
        let kernel = self.kernels.get(op.dtype, reduce, Form::Element, Form::Element);
        let (cut, plan, links) = (self.run.cut, self.plan, &*self.links);
        let operand = |op: &Op, source: &Source| match source {
            Source::Local(piece) => Operand::Own(piece.area, cut.locate(op, plan, piece, round)),
            Source::Peer(peer) => Operand::Message(links.from(*peer).payload(LANE, *peer)),
        };
        self.buffers.reduce(
            (into.area, elements),
            sources,
            operand,
            self.operands,
            kernel,
            self.ranks,
        );
        for source in sources {
            if let Source::Peer(peer) = *source {
                self.links.to(peer).release(LANE, peer);
            }
        }
    }

    #[inline]
    fn locate(&self, piece: &Piece, round: usize) -> Range<usize> {
        self.run.cut.locate(self.buffers.op(), self.plan, piece, round)
    }

    /// The header of the message that carries `elements` of `piece`, at both of its ends.
    #[inline]
    fn header(&self, piece: &Piece, elements: &Range<usize>) -> Header {
        let (op, Call { seq, mut signature }) = (self.buffers.op(), self.run.call);
        if signature.has_pairwise_counts() {
            signature = signature.with_count(Cut::whole_block(op, piece).len());
        }
        let len = (elements.len() * op.dtype.size()) as u32;
        Header { seq, signature, note: self.run.history, len }
    }

    /// Whether `peer`'s next message is there. It is an error if that is not the `expected` one.
    #[inline]
    fn has_arrived(&mut self, peer: usize, expected: &Header) -> Result<bool> {
        self.run.awaited = peer;
        match self.links.to(peer).peek(LANE, peer)? {
            Some(found) if found != *expected => Err(self.watch.mismatch(peer, expected, &found)),
            found => Ok(found.is_some()),
        }
    }
}
