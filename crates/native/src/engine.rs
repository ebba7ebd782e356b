//! One rank's calls in flight, as a state machine that never blocks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use iccl_core::link::Link;
use iccl_core::{Error, Fault, Op, Result, Senders, Ticket};

use crate::batches::Batches;
use crate::buffers::Buffers;
use crate::collectives::Collectives;
use crate::links::Links;
use crate::messages::Messages;
use crate::roster::Roster;
use crate::watch::Watch;

/// Reading the clock at every poll would show in the time of a short call.
const POLLS_PER_PATROL: u32 = 256;

pub(crate) struct Engine {
    roster: Arc<Roster>,
    links: Links,
    collectives: Collectives,
    messages: Messages,
    batches: Batches,
    watch: Watch,
    polls: u32,
    failure: Option<Error>,
}

impl Engine {
    pub(crate) fn new(
        roster: Arc<Roster>,
        links: Links,
        collectives: Collectives,
        watch: Watch,
    ) -> Self {
        let (messages, batches) = (Messages::new(roster.rank, roster.size()), Batches::default());
        Self { roster, links, collectives, messages, batches, watch, polls: 0, failure: None }
    }

    /// Takes on `ops` without moving any data yet.
    ///
    /// # Safety
    ///
    /// As for `Backend::start`.
    #[inline]
    pub(crate) unsafe fn start(&mut self, ops: &[Op]) -> Result<Ticket> {
        self.attempt(|engine| {
            engine.roster.failure().map_or(Ok(()), Err)?;
            let Self { roster, links, collectives, messages, batches, .. } = engine;
            let (ticket, batch) = batches.open(ops.len());
            for op in ops {
                // SAFETY: the engine drops `buffers` when the operation finishes, and in `fail`,
                // and the ticket has no outcome before one of the two.
                let buffers = unsafe { Buffers::new(op, roster.rank, roster.size()) };
                match op.kind.is_collective() {
                    true => collectives.push(buffers, batch),
                    false => messages.push(buffers, batch, links, batches)?,
                }
            }
            Ok(ticket)
        })
    }

    /// Does a bounded amount of work, and returns whether anything changed.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let moved = self.attempt(|engine| {
            let Self { links, collectives, messages, batches, watch, .. } = engine;
            let moved = collectives.advance(links, batches, watch)?
                | messages.advance(links, batches)?
                | links.flush()?;
            if moved {
                links.wake_own_threads();
            } else {
                // A call whose data is all there finishes even if a peer has failed since.
                engine.roster.failure().map_or(Ok(()), Err)?;
            }
            engine.polls = engine.polls.wrapping_add(1);
            if engine.polls.is_multiple_of(POLLS_PER_PATROL) {
                engine.look_for_trouble()?;
            }
            Ok(moved)
        });
        moved.unwrap_or(true)
    }

    /// Checks deadlines and peers. [`Self::poll`] does too, but only when it is called often.
    pub(crate) fn patrol(&mut self) {
        _ = self.attempt(Self::look_for_trouble);
    }

    fn look_for_trouble(&mut self) -> Result<()> {
        self.watch.patrol(&mut self.collectives, &mut self.messages, &self.links)
    }

    /// Arranges for the bell to ring when a call can move, or else says how long to sleep.
    pub(crate) fn before_sleep(&mut self) -> Option<Duration> {
        self.links.before_sleep().into_iter().chain(self.collectives.before_sleep()).min()
    }

    pub(crate) fn status(&mut self) -> Result<()> {
        self.attempt(|engine| {
            engine.roster.failure().map_or(Ok(()), Err)?;
            if engine.is_idle() { engine.watch.check_deaths() } else { Ok(()) }
        })
    }

    /// Whether nothing is left to do.
    pub(crate) fn is_idle(&self) -> bool {
        self.failure.is_some() || self.batches.all_finished()
    }

    #[inline]
    pub(crate) fn has_outcome(&self, ticket: &Ticket) -> bool {
        self.batches.is_finished(ticket) || self.failure.is_some()
    }

    /// How a batch ended. It must have an outcome.
    #[inline]
    pub(crate) fn outcome(&mut self, ticket: Ticket) -> Result<Senders> {
        match &self.failure {
            Some(failure) if !self.batches.is_finished(&ticket) => Err(failure.clone()),
            _ => Ok(self.batches.close(ticket)),
        }
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket, buffers: Box<dyn Send>) {
        if self.failure.is_none() {
            self.batches.abandon(ticket, buffers);
        }
    }

    /// Runs `work` unless the engine has failed, and fails it if `work` does, even by a bug.
    #[inline]
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        catch_unwind(AssertUnwindSafe(|| work(self)))
            .unwrap_or_else(|_| Err(Fault::Internal("the engine panicked".into()).into()))
            .map_err(|error| self.fail(error))
    }

    /// Ends every call, tells the peers, and returns the failure that stays.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        iccl_bootstrap::mpi::note_failure();
        self.collectives.clear();
        self.messages.clear();
        self.batches.drop_abandoned();
        let failure = self.failure.insert(self.watch.report(error)).clone();
        tracing::error!(rank = self.roster.rank, "{failure}");
        failure
    }
}
