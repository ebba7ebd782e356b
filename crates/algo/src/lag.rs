//! Stretches a plan for a long path, so that a rank sends many rounds before it awaits the first.
//!
//! A message's *lag* is the number of ticks from its send to its receive. Algorithms write their
//! plans with a lag of 1, for which two ticks fit the smallest credits. With n times those credits,
//! the messages between nodes get a lag of 2n - 1. Those within a node keep theirs, since shared
//! memory's credits stay. All messages from one rank to another have the same lag, so both ends
//! still see them in one order.
//!
//! This cannot deadlock. The rank that is furthest behind finds every message that it awaits,
//! because that was sent at an earlier point. And its peers have received all that it sent more than
//! a lag ago, so it has credits for its next send.

use iccl_core::Topology;
use iccl_core::transport::Credits;

use crate::builder::scratch_usage;
use crate::{Plan, Step};

impl Plan {
    /// This plan of `rank`, changed to keep up to `credits` in flight between nodes. The chunks and
    /// the results stay the same.
    ///
    /// The plan must be one of two kinds, which the symbolic checker verifies:
    ///
    /// - Every message is received in the stage after that of its send, and no step overwrites what
    ///   its own stage has sent to a local peer.
    /// - There is only one stage, and every rank receives in it.
    #[must_use]
    pub fn stretched(mut self, rank: usize, topology: &Topology, credits: Credits) -> Self {
        if credits == Credits::MIN {
            return self;
        }
        let is_remote = |peer: usize| topology.node_of(peer) != topology.node_of(rank);
        let ticks = 2 * credits.multiple();
        let deferred_copy = self.deferred_copy.map(|index| self.steps[index].1.clone());
        if self.steps.iter().any(|(stage, step)| *stage == 0 && matches!(step, Step::Recv { .. })) {
            self.postpone_receives(ticks * self.load, is_remote);
        } else {
            self.spread_stages(ticks - 1, is_remote);
        }
        self.steps.sort_by_key(|(stage, _)| *stage);
        let index_of = |copy| self.steps.iter().position(|(_, step)| *step == copy);
        self.deferred_copy = deferred_copy.and_then(index_of);
        self.scratch_usage = scratch_usage(&self.steps);
        self
    }

    /// Puts `lag` ticks after each stage that sends between nodes. A send to local peers waits until
    /// the last of them.
    fn spread_stages(&mut self, lag: usize, is_remote: impl Fn(usize) -> bool) {
        let network = self.network_stages.clone();
        let offset = |stage: usize| {
            stage + (lag - 1) * (stage.clamp(network.start, network.end) - network.start)
        };
        for (stage, step) in &mut self.steps {
            *stage = match step {
                Step::Send { to, .. } if !is_remote(to[0]) => offset(*stage + 1) - 1,
                _ => offset(*stage),
            };
        }
    }

    /// In a plan with one stage, moves the receives from other nodes behind later sends, until up to
    /// `chunks` are in flight. A plan that passes on what it receives has to wait for it, and stays.
    fn postpone_receives(&mut self, chunks: usize, is_remote: impl Fn(usize) -> bool) {
        let is_independent = |((_, step), is_final): (&(usize, Step), bool)| match step {
            Step::Recv { .. } => is_final,
            Step::Reduce { .. } => false,
            Step::Send { .. } | Step::Copy { .. } => true,
        };
        if !self.steps.iter().zip(self.final_steps()).all(is_independent) {
            return;
        }
        let is_send = |step: &Step| matches!(step, Step::Send { .. });
        let is_postponed =
            |step: &Step| matches!(*step, Step::Recv { from, .. } if is_remote(from));
        let sends = self.steps.iter().filter(|(_, step)| is_send(step)).count();
        if let rounds @ 2.. = chunks / sends.max(1) {
            for (stage, _) in self.steps.iter_mut().filter(|(_, step)| is_postponed(step)) {
                *stage = rounds - 1;
            }
            return;
        }
        // Two rounds do not fit, so the receives move within theirs. The plan already has two loads
        // in flight, and two ranks may be a send apart because each skips itself.
        let distance = chunks - 2 * self.load - 1;
        let mut sent = 0;
        let mut place = |(stage, step): (usize, Step)| {
            let position = (sent + if is_postponed(&step) { distance } else { 0 }, is_send(&step));
            sent += usize::from(is_send(&step));
            (position, (stage, step))
        };
        let mut placed: Vec<_> = self.steps.drain(..).map(&mut place).collect();
        placed.sort_by_key(|(position, _)| *position);
        self.steps.extend(placed.into_iter().map(|(_, step)| step));
    }
}
