//! The two halves of a staged collective: the proxy's on the host, and the stream's.

use iccl_compose::longest_block;
use iccl_core::{Memory, Op, Result, Signature};
use iccl_device::CopyDirection;

use super::host_rounds::HostRounds;
use super::pipeline::{Stage, Stages};
use super::precheck::Precheck;
use super::ring::{Gate, Ring, Steps};
use super::shared_slots::SharedCall;
use crate::dispatch::batch::Step;
use crate::dispatch::route::{Route, uses_device};
use crate::intra::{StreamContext, Transfer};
use crate::lease::Lease;
use crate::rank::Rank;

/// A collective that involves a proxy.
#[derive(Clone)]
pub(crate) struct Collective {
    op: Op,
    route: Route,
    /// Its steps in the ring. It has none if its data is not staged.
    steps: Steps,
    /// Whether the stream first waits until the proxy has come to this call. An earlier call in
    /// host memory may still be using this rank's shared slots.
    waits_for_slots: bool,
    /// On a device transport, this makes the stream wait until pairwise counts have been compared.
    gate: Option<Gate>,
    /// Its shared slots, unless it uses the communicator's private ones.
    lease: Option<Lease>,
    /// What the ranks compare before any step.
    signature: Signature,
}

impl Collective {
    /// `has_host_job` says that the proxy has yet to finish a call in host memory.
    pub(crate) fn new(step: &Step<'_>, rank: &Rank, has_host_job: bool) -> Result<Self> {
        let &Step { op, route, is_captured, .. } = step;
        let signature = if Precheck::implies_device(op, rank) {
            step.signature()
        } else {
            step.marked(Signature::of(op).announced(false))
        };
        let mut lease = None;
        if let Some(slots) = rank.shared_slots.as_ref().filter(|_| route == Route::SharedSlots) {
            lease = slots.acquire(is_captured);
            // The ranks of a communicator that has failed may have chosen different slots.
            rank.check()?;
        }
        let waits_for_slots =
            (is_captured || has_host_job) && route == Route::SharedSlots && uses_device(op);
        let steps = Steps::of(0);
        let mut call =
            Self { op: op.clone(), route, steps, waits_for_slots, gate: None, lease, signature };
        if !uses_device(op) {
            return Ok(call);
        }
        let max_len = longest_block(op);
        if route == Route::Direct {
            let ring = ring(rank)?;
            call.gate = op.has_pairwise_counts().then(|| ring.new_gate());
        } else if let Some(shared) = call.shared(rank, max_len) {
            // Peers may still be reading this rank's slots when it has drained its last round.
            call.steps = Steps { closes: true, ..Steps::of(shared.rounds) };
        } else {
            // With pairwise counts, the proxy may have more rounds than this rank's stream.
            let rounds = HostRounds::new(op, rank, route, max_len).rounds.count;
            call.steps = Steps { closes: op.has_pairwise_counts(), ..Steps::of(rounds) };
        }
        Ok(call)
    }

    /// Whether its data passes through the ring.
    pub(crate) fn is_staged(&self) -> bool {
        self.steps.len() > 0
    }

    /// Leaves the proxy's half of a staged call to the replays of the graph that is being captured.
    pub(crate) fn capture(&mut self, rank: &Rank) -> Result<()> {
        // A replay has the communicator's current timeout.
        self.op.timeout = None;
        let call = self.clone();
        let serve = move |rank: &Rank, id| {
            // SAFETY: a staged call's buffers are on the device, so the proxy does not touch them.
            unsafe { call.serve_steps(rank, Steps { captured: Some(id), ..call.steps }) }
        };
        let key = (!self.op.vector && self.op.scale.is_none()).then_some(self.signature);
        self.steps.captured = Some(ring(rank)?.capture(key, serve)?);
        Ok(())
    }

    /// The proxy's half.
    ///
    /// # Safety
    ///
    /// If the buffers are in host memory, they are as [`iccl_backend::Backend::run`] needs them.
    pub(crate) unsafe fn serve(&self, rank: &Rank) -> Result<()> {
        if self.is_staged() {
            ring(rank)?.serve_earlier_replays(rank)?;
        }
        // SAFETY: the caller keeps the buffers in host memory valid.
        unsafe { self.serve_steps(rank, self.steps) }
    }

    /// # Safety
    ///
    /// As for [`Self::serve`].
    unsafe fn serve_steps(&self, rank: &Rank, steps: Steps) -> Result<()> {
        let Self { op, route, signature, .. } = self;
        if self.waits_for_slots {
            ring(rank)?.close(rank, steps.without_rounds(), || Ok(()))?;
        }
        let replays_library = steps.captured.is_some() && *route == Route::Islands;
        let precheck = (*route != Route::HostCall)
            .then(|| Precheck::run(op, *signature, replays_library, rank));
        let precheck = precheck.transpose()?;
        if !precheck.as_ref().map_or(uses_device(op), Precheck::is_on_any_device) {
            self.end_lease(rank);
            // SAFETY: the buffers are either in host memory, which the caller keeps valid, or
            // empty.
            return unsafe { rank.exchange(Op { memory: Memory::Host, ..op.clone() }) };
        }
        if *route == Route::Direct {
            return self.gate.map_or(Ok(()), |gate| ring(rank).map(|ring| ring.open(gate)));
        }

        let ring = self.is_staged().then(|| ring(rank)).transpose()?;
        let serve = |round, work: &mut dyn FnMut() -> Result<()>| match ring {
            Some(ring) => ring.serve(rank, steps, round, work),
            None => work(),
        };
        let close = |work: &dyn Fn() -> Result<()>| match ring.filter(|_| steps.closes) {
            Some(ring) => ring.close(rank, steps, work),
            None => work(),
        };
        let is_on_device = |peer| precheck.as_ref().is_some_and(|it| it.is_on_device(peer));
        let max_len = precheck.as_ref().map_or(longest_block(op), |it| it.max_len);
        if let Some(call) = self.shared(rank, max_len) {
            let barrier = || Precheck::barrier(op, *signature, rank);
            let are_all_on_devices = (0..rank.size()).all(is_on_device);
            for round in 0..call.rounds {
                // SAFETY: every rank runs this loop, and the caller keeps host buffers valid.
                serve(round, &mut || unsafe {
                    call.serve(round, ring.is_none(), are_all_on_devices, barrier)
                })?;
            }
            return close(&|| barrier().map(|()| self.end_lease(rank)));
        }
        let call = HostRounds::new(op, rank, *route, max_len);
        let mut state = call.proxy_state(is_on_device);
        for round in 0..call.rounds.count {
            let slot = ring.filter(|_| round < steps.rounds).map(|ring| ring.slot(round));
            // SAFETY: the ring lends the slot to the proxy, and keeps it mapped. A released stream
            // may use it meanwhile, but then the result is discarded: see `Ring::serve`. Device
            // buffers have no pieces beyond the stream's rounds, and the caller keeps host buffers
            // valid.
            serve(round, &mut || unsafe { call.serve(&mut state, round, slot) })?;
        }
        close(&|| Ok(()))
    }

    /// Enqueues what the stream must wait for before a device transport runs the call.
    pub(crate) fn enqueue_gate(&self, rank: &Rank, context: StreamContext<'_>) -> Result<()> {
        self.gate.map_or(Ok(()), |gate| ring(rank)?.wait_at(context, rank, gate))
    }

    /// The stream's half of a staged call.
    ///
    /// # Safety
    ///
    /// The buffers are on the stream's device, and stay valid until the stream has passed this. No
    /// other thread enqueues meanwhile.
    pub(crate) unsafe fn enqueue(&self, rank: &Rank, context: StreamContext<'_>) -> Result<()> {
        let (Self { op, route, steps, .. }, ring) = (self, ring(rank)?);
        if self.waits_for_slots {
            ring.enqueue_call(context, rank, steps.without_rounds(), Stages::default())?;
        }
        // SAFETY: the caller keeps the buffers valid, and the ring runs each stage when its slot is
        // ready for it. After a release it runs them at once, on slots that are still this
        // communicator's, and the failure flag has the outputs poisoned.
        unsafe {
            let leaves_own_block = if let Some(call) = self.shared(rank, longest_block(op)) {
                let fill: Stage<'_> = &|round, context| call.fill(round, context);
                let drain: Stage<'_> = &|round, context| call.drain(round, context);
                let (fill, drain) =
                    (call.sends().then_some(fill), call.receives().then_some(drain));
                ring.enqueue_call(context, rank, *steps, Stages { fill, drain, is_serial: false })?;
                true
            } else {
                let call = HostRounds::new(op, rank, *route, longest_block(op));
                let stages = Stages {
                    fill: Some(&|round, context| call.fill(round, ring.slot(round), context)),
                    drain: Some(&|round, context| call.drain(round, ring.slot(round), context)),
                    is_serial: call.library_in_rounds().is_some(),
                };
                ring.enqueue_call(context, rank, *steps, stages)?;
                if let Some(library) = call.library_after_rounds() {
                    return library.move_blocks(op, rank.number(), context);
                }
                call.leaves_own_block()
            };
            let Transfer { send, recv } = Transfer::own_block(op, rank.number());
            let len = if leaves_own_block { send.len } else { 0 };
            context.copy(recv.address, send.address, len, CopyDirection::WithinDevice)
        }
    }

    fn shared<'a>(&'a self, rank: &'a Rank, max_len: usize) -> Option<SharedCall<'a>> {
        let slots = rank.shared_slots.as_ref().filter(|_| self.route == Route::SharedSlots)?;
        Some(SharedCall::new(&self.op, rank, slots.slots(self.lease), max_len))
    }

    /// The stream must have passed its last copy from the slots, as it has in the closing step.
    fn end_lease(&self, rank: &Rank) {
        if let Some((slots, lease)) = rank.shared_slots.as_ref().zip(self.lease) {
            slots.end(lease);
        }
    }
}

pub(crate) fn ring(rank: &Rank) -> Result<&Ring> {
    Ok(&rank.device_state()?.collectives)
}
