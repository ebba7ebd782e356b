//! What a collective takes of the network's credits and of memory while it runs.

use std::ops::{Add, Sub};

use iccl_algo::{BufferKind, ChunkSchedule, Plan, Step};
use iccl_core::transport::credits;
use iccl_core::{Op, OpKind};

use super::{PlanCache, Stage};
use crate::transport::Transports;
use crate::transport::shm::RESERVED_MESSAGES;

/// What a plan does in one round of each pass, whatever its size.
pub(super) struct Outline {
    pub sends: usize,
    /// The most messages that go to any one peer.
    messages: usize,
    /// The number of steps before the first that writes the caller's output.
    pub steps_before_output: usize,
}

impl Outline {
    pub(super) fn of(plan: &Plan) -> Self {
        let mut receivers: Vec<_> = sends(&plan.steps).flat_map(|(_, to)| to).collect();
        receivers.sort_unstable();
        let leaves_output = |(_, step): &&(usize, Step)| {
            matches!(step, Step::Send { .. }) || step.chunk().buffer != BufferKind::Output
        };
        Self {
            sends: sends(&plan.steps).count(),
            messages: receivers.chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap_or(0),
            steps_before_output: plan.steps.iter().take_while(leaves_output).count(),
        }
    }
}

/// The sends among `steps`, each with its receivers.
pub(super) fn sends(steps: &[(usize, Step)]) -> impl Iterator<Item = (&Step, &[usize])> {
    steps.iter().filter_map(|(_, step)| match step {
        Step::Send { to, .. } => Some((step, &to[..])),
        _ => None,
    })
}

/// Upper bounds for a whole call, or their sum over several calls.
#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    /// The larger of what it sends over the network and the memory that it takes.
    pub bytes: u64,
    /// The messages to any one peer.
    pub messages: u64,
}

impl Footprint {
    /// More than any credits, so the call neither overtakes nor is overtaken.
    const TOO_LARGE: Self = Self { bytes: 1 << 48, messages: 0 };

    /// The footprint of `op`. Without a network nothing overtakes, and so nothing is counted.
    #[inline]
    pub(super) fn of(op: &Op, stage: Stage, plans: &PlanCache, transports: &Transports) -> Self {
        match stage {
            Stage::Checking(..) | Stage::Offloaded | Stage::Scaled { .. } => Self::TOO_LARGE,
            _ if transports.network_credits().is_none() => Self::default(),
            Stage::SingleChunk(id, schedule) => {
                let cached = plans.get(id);
                Self::of_round(op, &cached.plan, &cached.outline, schedule, transports)
                    .for_call(op, 1, 0, plans)
            }
            Stage::Chunking(id, schedule) => {
                let cached = plans.get(id);
                let scratch_bytes = schedule.scratch_bytes(op, &cached.plan);
                Self::of_round(op, &cached.plan, &cached.outline, schedule, transports).for_call(
                    op,
                    schedule.runs_per_step(),
                    scratch_bytes,
                    plans,
                )
            }
        }
    }

    /// The sends of the first round of each pass. No other round has larger chunks.
    fn of_round(
        op: &Op,
        plan: &Plan,
        outline: &Outline,
        schedule: impl ChunkSchedule,
        transports: &Transports,
    ) -> Self {
        let remote = sends(&plan.steps).filter(|(_, to)| transports.is_remote(to[0]));
        let chunks = remote.map(|(step, _)| step.chunk());
        let lens = chunks.map(|it| schedule.locate(op, plan, it, it.pass as usize).bytes.len());
        let bytes: usize = lens.map(|len| len.max(1).next_multiple_of(credits::GRAIN)).sum();
        Self { bytes: bytes as u64, messages: outline.messages as u64 }
    }

    fn for_call(self, op: &Op, rounds: usize, scratch_bytes: usize, plans: &PlanCache) -> Self {
        let messages = self.messages.saturating_mul(rounds as u64);
        if messages > RESERVED_MESSAGES as u64 {
            return Self::TOO_LARGE;
        }
        // The root of a gather may have to set aside a block from every rank.
        let senders = if op.kind == OpKind::Gather { plans.rank_and_size().1 } else { 0 };
        let memory = (op.count * op.dtype.size()).saturating_mul(senders).max(scratch_bytes);
        let bytes = (self.bytes * rounds as u64).max(memory as u64);
        Self { bytes: bytes.min(Self::TOO_LARGE.bytes), messages }
    }
}

impl Add for Footprint {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, messages: self.messages + other.messages }
    }
}

impl Sub for Footprint {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self { bytes: self.bytes - other.bytes, messages: self.messages - other.messages }
    }
}
