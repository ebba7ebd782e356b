//! One unordered message, as the program's threads and the progress thread share it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::Thread;
use std::time::Duration;

use iccl_core::{Envelope, ErrorDetail, Note, Offer, OfferState, Op, OpKind, Result, Signature};
use iccl_device::{CopyDirection, DeviceGuard, Event};
use iccl_os::idle::poll;

use crate::rank::Rank;
use crate::round::Span;
use crate::staging::host_message::{HostCopy, span_of};
use crate::wait::wait_until;

/// How long a failed receive waits for the earlier work on its stream, before it gives up poisoning
/// its buffer. That stream may be held until the program has been given the error.
const POISON_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Message {
    pub(super) op: Op,
    /// For a receive that may be shorter than its buffer, the place of its envelope in its batch.
    pub(super) envelope_index: Option<usize>,
    /// `None` if the message can only go through the engine, as a small one does.
    offer: Option<Arc<Offer>>,
    /// Marks the work that was on the stream when the call was made.
    ready: Event,
    /// The buffer that the engine is given. It is not used unless an end withdraws.
    copy: HostCopy,
    /// The process of each rank.
    processes: Arc<[u64]>,
    must_settle: AtomicBool,
    is_settled: AtomicBool,
    is_cancelled: AtomicBool,
}

impl Message {
    /// The message has an offer if it has an `owner`, which is the progress thread.
    ///
    /// # Safety
    ///
    /// The buffer of `op` is on the current device, and is left to the message until it has been
    /// [finished](super::finish).
    pub(super) unsafe fn new(
        op: &Op,
        owner: Option<Thread>,
        rank: &Rank,
        current: &DeviceGuard,
    ) -> Result<Self> {
        let ready = Event::new(current)?;
        ready.record(current, op.stream)?;
        Ok(Self {
            op: op.clone(),
            envelope_index: None,
            is_settled: owner.is_none().into(),
            offer: owner.map(|owner| Arc::new(Offer::new(owner))),
            ready,
            copy: HostCopy::new(op)?,
            processes: Arc::clone(&rank.layout.processes),
            must_settle: false.into(),
            is_cancelled: false.into(),
        })
    }

    pub(super) fn is_send(&self) -> bool {
        self.op.kind == OpKind::Send
    }

    /// The buffer on the device.
    pub(super) fn span(&self) -> Span {
        span_of(&self.op)
    }

    /// The call that the engine is given.
    pub(super) fn on_host(&self) -> Op {
        self.copy.call(&self.op, self.offer.clone())
    }

    pub(super) fn state(&self) -> OfferState {
        self.offer.as_deref().map(Offer::state).unwrap_or_default()
    }

    pub(super) fn tell(&self, note: Note) {
        if let Some(offer) = &self.offer {
            offer.tell(note);
        }
    }

    pub(super) fn is_of(&self, rank: &Rank) -> bool {
        Arc::ptr_eq(&self.processes, &rank.layout.processes)
    }

    /// The process of the other end. A receive from any rank has none until it is matched.
    pub(super) fn peer_process(&self) -> Option<u64> {
        let peer = self.op.peer.or_else(|| Some(self.state().theirs?.0))?;
        Some(self.processes[peer])
    }

    /// Whether the stream has passed the work that came before the call.
    pub(super) fn is_ready(&self, current: &DeviceGuard) -> Result<bool> {
        current.ignoring_captures(|| self.ready.is_complete(current))
    }

    pub(super) fn wait_until_ready(&self, rank: &Rank) -> Result<()> {
        let current = rank.device_state()?.device.enter()?;
        wait_until(|| rank.check().and_then(|()| self.is_ready(&current)))
    }

    /// Leaves the message to the engine. A send must be [ready](Self::is_ready).
    pub(super) fn withdraw(&self, rank: &Rank) -> Result<()> {
        if self.is_send() {
            if self.offer.is_some() {
                let call = Signature::of(&self.op);
                tracing::debug!(rank = rank.number(), "{call} is sent from an unpinned copy");
            }
            self.copy(self.span().len, CopyDirection::ToHost, rank)?;
        }
        self.tell(Note::WITHDRAWN);
        self.mark_settled();
        Ok(())
    }

    /// Whether this is a receive whose data the engine has, once its request is complete.
    pub(crate) fn needs_upload(&self) -> bool {
        !self.is_send() && self.state().mine != Note::TAKEN && !self.is_cancelled.load(Acquire)
    }

    /// Whether an upload would have to wait for the stream. It would not after an error, which it
    /// would return. This calls the driver.
    pub(crate) fn is_behind_stream(&self, rank: &Rank) -> bool {
        let is_ready = || self.is_ready(&rank.device_state()?.device.enter()?);
        matches!(rank.check().and_then(|()| is_ready()), Ok(false))
    }

    /// Copies what the engine has received, if anything, to the device. The request is complete,
    /// and has returned `envelopes`.
    pub(super) fn upload_if_withdrawn(&self, envelopes: &[Envelope], rank: &Rank) -> Result<()> {
        if !self.needs_upload() {
            return Ok(());
        }
        let len = match self.envelope_index {
            Some(index) => envelopes.get(index).map(Envelope::bytes),
            None => Some(self.span().len),
        };
        // A proxy that has failed leaves no envelopes, and its failure then replaces this one.
        let len = len.ok_or_else(|| ErrorDetail::Internal("a receive has no envelope".into()))?;
        self.wait_until_ready(rank)?;
        self.copy(len, CopyDirection::ToDevice, rank)
    }

    /// Fills a failed receive's buffer with 0xFF. It has settled, and its request is complete.
    pub(super) fn poison(&self, rank: &Rank) -> Result<()> {
        let current = rank.device_state()?.device.enter()?;
        let is_ready = poll(|waited| match self.is_ready(&current) {
            Ok(false) if waited < POISON_TIMEOUT => None,
            outcome => Some(outcome),
        })?;
        if !is_ready {
            // The earlier work may still be using the buffer.
            return Ok(());
        }
        // SAFETY: the message owns its copy, which the engine has left.
        unsafe { self.copy.poison() };
        self.copy(self.span().len, CopyDirection::ToDevice, rank)
    }

    /// Copies up to `len` bytes between the start of the buffer and that of the unpinned copy.
    fn copy(&self, len: usize, direction: CopyDirection, rank: &Rank) -> Result<()> {
        let (Span { address, len: capacity }, copy) = (self.span(), self.copy.as_ptr());
        let is_upload = matches!(direction, CopyDirection::ToDevice);
        let (to, from) = if is_upload { (address, copy) } else { (copy, address) };
        if len == 0 {
            return Ok(());
        }
        let device_state = rank.device_state()?;
        let current = &device_state.device.enter()?;
        current.ignoring_captures(|| {
            let context = device_state.message_slots.stream(self.is_send(), current)?;
            // SAFETY: the message has its buffer and owns its copy, both of `capacity`. The engine
            // uses a send's copy only later and a receive's only earlier, and this waits.
            unsafe { context.copy(to, from, len.min(capacity), direction) }?;
            current.synchronize_stream(context.stream)
        })
    }

    /// Whether the message needs nothing more from the progress thread.
    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(Acquire)
    }

    pub(super) fn mark_settled(&self) {
        self.is_settled.store(true, Release);
    }

    /// Records that this receive has been cancelled, so that there is nothing to upload.
    pub(crate) fn mark_cancelled(&self) {
        self.is_cancelled.store(true, Release);
    }

    /// Makes the progress thread withdraw the message, unless its transfer has begun.
    pub(super) fn ask_to_settle(&self) {
        self.must_settle.store(true, Release);
        if let Some(offer) = &self.offer {
            offer.wake_owner();
        }
    }

    pub(super) fn must_settle(&self) -> bool {
        self.must_settle.load(Acquire)
    }
}
