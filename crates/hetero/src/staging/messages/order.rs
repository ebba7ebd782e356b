//! The order in which a stream copies the sends of a batch, or its receives.
//!
//! The offered messages are sorted by how many ranks onward they travel, and then by tag. Both ends
//! of a message compute the same key, so the least of a job's matched messages is never behind
//! another matched one. That keeps batches from waiting for each other in a cycle.

use std::ops::Range;

use iccl_core::{Op, OpKind};

use crate::dispatch::route::uses_device;
use crate::rank::Rank;
use crate::staging::host_message::span_of;
use crate::staging::ring::Steps;

#[derive(Clone)]
pub(super) struct Order {
    pub kind: OpKind,
    pub steps: Steps,
    /// By round.
    pub fragments: Vec<Fragment>,
    /// The rounds of each offered message.
    pub offered: Vec<Range<usize>>,
}

/// The part of a message that one round carries.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    /// The message's position in its batch.
    pub op: usize,
    pub offset: usize,
}

impl Order {
    /// The sends that go whole come first, since they must have their data when they are posted.
    pub(super) fn of_sends(ops: &[Op], may_offer: bool, chunk: usize, rank: &Rank) -> Self {
        let mut order = Self::empty(OpKind::Send);
        let [offered, whole] = order.sort(ops, may_offer, chunk, rank);
        whole.into_iter().for_each(|op| _ = order.add(ops, op, chunk));
        order.offered = offered.into_iter().map(|op| order.add(ops, op, chunk)).collect();
        order
    }

    /// The receives that go whole come last, since they are copied once the batch is complete.
    pub(super) fn of_receives(ops: &[Op], may_offer: bool, chunk: usize, rank: &Rank) -> Self {
        let mut order = Self::empty(OpKind::Recv);
        let [offered, whole] = order.sort(ops, may_offer, chunk, rank);
        order.offered = offered.into_iter().map(|op| order.add(ops, op, chunk)).collect();
        whole.into_iter().for_each(|op| _ = order.add(ops, op, chunk));
        order
    }

    fn empty(kind: OpKind) -> Self {
        Self { kind, steps: Steps::of(0), fragments: Vec::new(), offered: Vec::new() }
    }

    /// The positions of the messages on the device that are offered, and of the others.
    fn sort(&self, ops: &[Op], may_offer: bool, chunk: usize, rank: &Rank) -> [Vec<usize>; 2] {
        let (me, size) = (rank.number(), rank.size());
        let own = (0..ops.len()).filter(|&op| ops[op].kind == self.kind && uses_device(&ops[op]));
        let is_only = own.clone().count() == 1;
        // A receive from any rank has no key, which matters only if there are others.
        let has_place = |op: &Op| op.peer.map_or(is_only, |peer| peer != me);
        let (mut offered, whole): (Vec<_>, _) =
            own.partition(|&op| may_offer && span_of(&ops[op]).len > chunk && has_place(&ops[op]));
        offered.sort_by_key(|&op| {
            let Op { peer, tag, .. } = ops[op];
            let peer = peer.unwrap_or(me);
            let (from, to) = if self.kind == OpKind::Send { (me, peer) } else { (peer, me) };
            ((to + size - from) % size, tag)
        });
        [offered, whole]
    }

    /// Appends the fragments of a message, and returns their rounds.
    fn add(&mut self, ops: &[Op], op: usize, chunk: usize) -> Range<usize> {
        let (first, len) = (self.fragments.len(), span_of(&ops[op]).len);
        self.fragments.extend((0..len).step_by(chunk).map(|offset| Fragment { op, offset }));
        self.steps.rounds = self.fragments.len();
        first..self.fragments.len()
    }
}
