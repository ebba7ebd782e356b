//! Keeps unordered messages from deadlocking with stream-ordered calls.
//!
//! The progress thread calls the driver, so it is stuck while a `cudaFree` or a first kernel launch
//! waits for a stream. That is a deadlock if the stream waits for a peer that first needs the
//! message, even by way of other ranks. So a message depends on that thread only while the process
//! has no *busy* communicator, which is one whose streams have calls to pass:
//!
//! - A transfer does not begin while one is busy, and a send is then withdrawn at once.
//! - A stream-ordered call first *settles* the process's messages: each is withdrawn, or its
//!   transfer runs to the end.
//! - A graph may be replayed at any time, so a communicator that has captured a call is always busy.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use iccl_core::{ErrorDetail, Op, OpKind, Result, Signature, lock};
use iccl_os::idle::poll;
use iccl_os::process::PerProcess;

use super::Message;
use crate::dispatch::submit::Dispatcher;
use crate::rank::Rank;

/// The process's communicators. They are upgraded only under this lock.
static COMMUNICATORS: PerProcess<Mutex<Vec<Weak<Dispatcher>>>> = PerProcess::new();

/// The process's messages that have not settled, and their number.
static UNSETTLED: PerProcess<Mutex<Vec<Arc<Message>>>> = PerProcess::new();
static UNSETTLED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Stands for a count in [`LibraryCounts`] if the vendor library must not be used.
pub(super) const NO_LIBRARY: u64 = u64::MAX;

/// Counts the stream-ordered messages through the vendor library. That matches by order alone, so
/// it can take an unordered message only if both ends have made equally many.
#[derive(Default)]
pub(crate) struct LibraryCounts {
    counts: HashMap<(Option<usize>, OpKind), u64>,
}

impl LibraryCounts {
    pub(crate) fn add(&mut self, op: &Op) {
        *self.counts.entry((op.peer, op.kind)).or_default() += 1;
    }

    fn get(&self, peer: usize, kind: OpKind) -> u64 {
        self.counts.get(&(Some(peer), kind)).copied().unwrap_or(0)
    }
}

pub(crate) fn add_communicator(dispatcher: &Arc<Dispatcher>) {
    lock(COMMUNICATORS.get()).push(Arc::downgrade(dispatcher));
}

/// Once this returns, no other thread has a reference to `dispatcher` from here.
pub(crate) fn remove_communicator(dispatcher: &Arc<Dispatcher>) {
    lock(COMMUNICATORS.get()).retain(|it| it.as_ptr() != Arc::as_ptr(dispatcher));
}

pub(super) fn add_message(message: &Arc<Message>) {
    let mut unsettled = lock(UNSETTLED.get());
    unsettled.push(Arc::clone(message));
    UNSETTLED_COUNT.store(unsettled.len(), SeqCst);
}

pub(super) fn remove_settled_messages() {
    let mut unsettled = lock(UNSETTLED.get());
    let settled = Vec::from_iter(unsettled.extract_if(.., |message| message.is_settled()));
    UNSETTLED_COUNT.store(unsettled.len(), SeqCst);
    // Dropping a message may call the driver.
    drop((unsettled, settled));
}

/// Whether a communicator has captured a call, so that no transfer can begin until it is destroyed.
pub(super) fn has_captured() -> bool {
    let communicators = lock(COMMUNICATORS.get());
    let mut all = communicators.iter().filter_map(Weak::upgrade);
    all.any(|it| it.rank.replays().is_some_and(|replays| replays.order.has_captured()))
}

/// If no communicator is busy, returns the [`LibraryCounts`] of `rank` for `peer` and `kind`.
pub(super) fn count_if_idle(rank: &Rank, peer: usize, kind: OpKind) -> Result<Option<u64>> {
    let (communicators, mut count) = (lock(COMMUNICATORS.get()), NO_LIBRARY);
    for dispatcher in communicators.iter().filter_map(Weak::upgrade) {
        let other = &*dispatcher.rank;
        let Some(device_state) = &other.device_state else { continue };
        let Some(order) = dispatcher.try_order() else { return Ok(None) };
        if std::ptr::eq(other, rank) {
            count = order.library_counts.get(peer, kind);
        }
        drop(order);
        if device_state.replays.order.has_captured() {
            return Ok(None);
        }
        if device_state.events.oldest().is_some() {
            let current = device_state.device.enter()?;
            if !current.ignoring_captures(|| device_state.events.is_complete(&current, u64::MAX))? {
                return Ok(None);
            }
        }
    }
    Ok(Some(count))
}

/// Whether a new send can be left to the progress thread. Calls that keep a communicator busy are
/// usually earlier on the send's own stream, so this may wait for that.
pub(super) fn may_defer(send: &Message, rank: &Rank) -> Result<bool> {
    let peer = send.op.peer.unwrap_or(rank.number());
    let is_idle = || count_if_idle(rank, peer, OpKind::Send).map(|count| count.is_some());
    Ok(is_idle()? || send.wait_until_ready(rank).and_then(|()| is_idle())?)
}

/// Settles the messages of every communicator. The caller holds the order lock of `rank`, which
/// keeps later messages from beginning their transfers.
#[inline]
pub(crate) fn settle_messages(rank: &Rank) -> Result<()> {
    if UNSETTLED_COUNT.load(SeqCst) == 0 {
        return Ok(());
    }
    settle_if(rank, |_| true)
}

/// Settles the messages that are `wanted`, within the timeout of `rank`.
#[cold]
pub(super) fn settle_if(rank: &Rank, wanted: impl Fn(&Message) -> bool) -> Result<()> {
    let processes = &rank.layout.processes;
    let mut messages = lock(UNSETTLED.get()).clone();
    messages.retain(|message| wanted(message));
    messages.iter().for_each(|message| message.ask_to_settle());
    let timeout = rank.service().timeout();
    let timed_out = |message: &Message, waited| {
        let culprit = processes.iter().position(|&it| Some(it) == message.peer_process());
        rank.fail(
            ErrorDetail::Timeout {
                rank: rank.number(),
                waited,
                awaited: culprit.map_or("another rank".into(), |peer| format!("rank {peer}")),
                call: Signature::for_display(&message.op).to_string(),
                advice: "a later call on the device needs this one's data to have moved".into(),
                culprit,
            }
            .into(),
        )
    };
    messages.iter().try_for_each(|message| {
        poll(|waited| match rank.check() {
            Ok(()) if message.is_settled() => Some(Ok(())),
            Ok(()) => (waited >= timeout).then(|| Err(timed_out(message, waited))),
            failed => Some(failed),
        })
    })
}
