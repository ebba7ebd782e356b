//! The collectives in flight, which run one after the other.

mod executor;
mod plans;

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use iccl_algo::Cut;
use iccl_core::{Delegate, Op, OpKind, Progress, Result, Signature};
use iccl_reduce::Kernels;

use self::executor::{Cursor, Executor};
use self::plans::PlanId;
pub(crate) use self::plans::Plans;
use crate::batches::{BatchId, Batches};
use crate::buffers::{Buffers, Reducer};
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
    reducer: Reducer,
    /// Lent to the call in progress.
    scratch: Vec<u8>,
    delegate: Option<Box<dyn Delegate>>,
    /// Whether a barrier that carries a call's signature goes ahead of the delegate.
    checks: bool,
}

struct Run {
    call: Call,
    history: u32,
    /// `None` once the delegate has the call.
    plan: Option<(PlanId, Cut)>,
    /// The barrier, while the plan is that of a check.
    check: Option<Box<Buffers>>,
    cursor: Cursor,
    stall: Stall,
}

impl Collectives {
    pub(crate) fn new(
        plans: Plans,
        kernels: Kernels,
        delegate: Option<Box<dyn Delegate>>,
        checks: bool,
    ) -> Self {
        Self {
            queue: VecDeque::new(),
            current: None,
            next_seq: 0,
            history: 0,
            reducer: Reducer::new(kernels, plans.size()),
            plans,
            scratch: Vec::new(),
            delegate,
            checks,
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, buffers: Buffers, batch: BatchId) {
        self.queue.push_back((buffers, batch));
    }

    /// Does a bounded part of the oldest call, and returns whether anything moved.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        links: &mut Links,
        batches: &mut Batches,
        watch: &Watch,
    ) -> Result<bool> {
        if self.current.is_none() && !self.queue.is_empty() {
            self.begin(watch)?;
        }
        let (Some(run), Some((buffers, batch))) = (&mut self.current, self.queue.front_mut())
        else {
            return Ok(false);
        };
        let progress = match (run.plan, &mut self.delegate) {
            (Some((plan, cut)), _) => Executor {
                call: run.call,
                history: run.history,
                plan: self.plans.get(plan),
                cut,
                cursor: &mut run.cursor,
                buffers: run.check.as_deref_mut().unwrap_or(buffers),
                reducer: &mut self.reducer,
                links,
                watch,
            }
            .advance()?,
            // SAFETY: `Buffers` vouches for the operation, which stays first until it has finished.
            (None, Some(delegate)) => unsafe { delegate.advance(buffers.op()) }?,
            (None, None) => Progress::Finished,
        };
        match progress {
            Progress::Stuck => return Ok(false),
            Progress::Moved => run.stall = Stall::default(),
            Progress::Finished if run.check.take().is_some() => run.plan = None,
            Progress::Finished => {
                watch.own_seat().finish(run.call.seq);
                if !buffers.scratch.is_empty() {
                    self.scratch = mem::take(&mut buffers.scratch);
                }
                batches.finish_one(*batch);
                self.queue.pop_front();
                self.current = None;
            }
        }
        Ok(true)
    }

    #[inline]
    fn begin(&mut self, watch: &Watch) -> Result<()> {
        let Some((buffers, _)) = self.queue.front_mut() else { return Ok(()) };
        let call = Call { seq: self.next_seq, signature: Signature::of(buffers.op()) };
        let history = self.history;
        (self.next_seq, self.history) = (call.seq + 1, call.signature.extend(history));
        watch.own_seat().enter(call);

        let is_delegated = self.delegate.is_some() && buffers.op().kind != OpKind::Barrier;
        // SAFETY: a barrier has no buffers.
        let barrier = || Box::new(unsafe { Buffers::new(&Op::barrier(), 0, 1) });
        let mut check = (is_delegated && self.checks).then(barrier);
        let planned = check.as_deref_mut().or((!is_delegated).then_some(buffers));
        let mut plan = None;
        if let Some(buffers) = planned {
            let &mut (id, cut) = plan.insert(self.plans.find(buffers.op())?);
            let needed = cut.scratch_bytes(buffers.op(), self.plans.get(id));
            if needed > 0 {
                buffers.scratch = mem::take(&mut self.scratch);
                buffers.scratch.resize(buffers.scratch.len().max(needed), 0);
            }
        }
        let (cursor, stall) = Default::default();
        self.current = Some(Run { call, history, plan, check, cursor, stall });
        Ok(())
    }

    /// The collective in progress, the rank that it last had to wait for, and for how long.
    pub(crate) fn waiting(&mut self) -> Option<(Call, Option<usize>, &mut Stall)> {
        self.current.as_mut().map(|run| (run.call, run.cursor.awaited, &mut run.stall))
    }

    /// How long the rank may sleep, if the delegate has a call.
    pub(crate) fn before_sleep(&mut self) -> Option<Duration> {
        self.current.as_ref().filter(|run| run.plan.is_none())?;
        Some(self.delegate.as_mut()?.before_sleep())
    }

    /// Forgets every call, so that no buffer is touched again.
    pub(crate) fn clear(&mut self) {
        self.queue.clear();
        self.current = None;
    }
}
