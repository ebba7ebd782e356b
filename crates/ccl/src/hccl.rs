//! Gives a group of calls to Ascend's HCCL, which has neither groups nor an abort.
//!
//! A group's messages go first, in batches, and its collectives follow one by one. They all run on
//! the communicator's [`AbortableStream`], so HCCL never gets the default stream, which it rejects.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{mem, thread};

use iccl_core::{OpKind, Result, Stream};
use iccl_device::{AbortableStream, CopyDirection, Device, DeviceGuard, DeviceMemory};
use iccl_os::idle::poll_uninterruptible;
use nccl_sys::hccl::{self, Item, Transfers};

use crate::Call;
use crate::handle::Handle;
use crate::library::int;

/// After this long, the stream's abort is taken to be waiting for the callers' streams.
const ABORT_TIMEOUT: Duration = Duration::from_millis(500);
/// The same for what follows it, which may be merely slow.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that one `HcclReduce` is given.
const SCRATCH_BYTES: usize = 8 << 20;

pub(crate) struct HcclSubmitter {
    api: &'static Transfers,
    device: Device,
    rank: usize,
    stream: AbortableStream,
    /// The output of a reduce on the ranks other than its root.
    scratch: DeviceMemory,
}

/// Enqueues the calls of one group. Its methods require what [`HcclSubmitter::submit`] does.
struct Enqueuer<'a> {
    api: &'static Transfers,
    rank: usize,
    handle: &'a Handle,
    current: &'a DeviceGuard,
    stream: Stream,
    scratch: *mut u8,
}

impl HcclSubmitter {
    pub(crate) fn new(api: &'static Transfers, device: Device, rank: usize) -> Result<Self> {
        let current = &device.enter()?;
        let (stream, scratch) =
            (AbortableStream::new(current)?, DeviceMemory::new(current, SCRATCH_BYTES)?);
        Ok(Self { api, device, rank, stream, scratch })
    }

    /// # Safety
    ///
    /// As for [`Comm::submit`](crate::Comm::submit), and this thread is inside the gate of `handle`,
    /// which owns `self`.
    pub(crate) unsafe fn submit(
        &self,
        handle: &Handle,
        calls: &[Call],
        outer: Stream,
    ) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let current = &self.device.enter()?;
        self.stream.run(current, outer, |stream| {
            let (api, rank, scratch) = (self.api, self.rank, self.scratch.as_ptr());
            let enqueuer = Enqueuer { api, rank, handle, current, stream, scratch };
            let mut collectives = calls.iter().filter(|call| call.kind.is_collective());
            // SAFETY: the caller keeps the buffers valid until `outer` has passed this work.
            unsafe {
                enqueuer.own_messages(calls)?;
                enqueuer.messages(calls)?;
                collectives.try_for_each(|call| match call.kind {
                    OpKind::Reduce => enqueuer.reduce(call),
                    _ => enqueuer.collective(call),
                })
            }
        })
    }

    /// Waits for the calls, which `HcclCommDestroy` is not documented to do.
    pub(crate) fn finish(&self) {
        log(self.device.enter().and_then(|current| self.stream.synchronize(&current)));
    }

    /// Ends the calls, destroys the communicator, and only then releases the callers' streams, since
    /// HCCL's internal streams may use the buffers until it is destroyed.
    ///
    /// # Safety
    ///
    /// As for [`Handle::abort`], and a thread that is inside the gate is blocked in HCCL.
    pub(crate) unsafe fn abort(&self, handle: &Handle) {
        let (report_abort, reports) = mpsc::channel();
        // A thread that synchronises the device holds a lock that an abort needs, and one that finds
        // its stream full stays inside the gate. Either waits for the callers' streams.
        let release_if_stuck = move || {
            let mut timeout = ABORT_TIMEOUT;
            loop {
                match reports.recv_timeout(timeout) {
                    Ok(()) => timeout = DESTROY_TIMEOUT,
                    Err(RecvTimeoutError::Timeout) => {
                        log(self.device.enter().and_then(|it| self.stream.release_early(&it)));
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        thread::scope(|scope| {
            _ = thread::Builder::new()
                .name("iccl-abort".into())
                .spawn_scoped(scope, release_if_stuck);
            // SAFETY: the requirements are the same.
            log(unsafe { self.end_calls(handle, report_abort) });
        });
        log(self.device.enter().and_then(|current| self.stream.release(&current)));
    }

    /// # Safety
    ///
    /// As for [`Self::abort`].
    unsafe fn end_calls(&self, handle: &Handle, report_abort: Sender<()>) -> Result<()> {
        let (current, mut is_first, mut is_destroyed) = (self.device.enter()?, true, false);
        // Aborting the stream ends a thread's wait for room in it, and destroying the communicator
        // ends its wait for a peer to connect. Until it has left, it may add work.
        poll_uninterruptible(|_| {
            let is_empty = handle.gate.is_empty();
            log(self.stream.abort(&current));
            // Each report restarts the wait for an early release.
            if mem::take(&mut is_first) {
                _ = report_abort.send(());
            }
            // SAFETY: it has not been destroyed, and the closed gate keeps later calls away.
            is_destroyed =
                is_destroyed || unsafe { handle.library.control.abort(handle.raw) } != hccl::AGAIN;
            is_empty.then_some(Ok(()))
        })
    }
}

fn log(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("the calls of an HCCL communicator may not have ended: {error}");
    }
}

impl Enqueuer<'_> {
    /// Copies the messages to this rank itself, which a communicator of one rank would not deliver.
    unsafe fn own_messages(&self, calls: &[Call]) -> Result<()> {
        let own = |kind| calls.iter().filter(move |it| it.kind == kind && it.peer == self.rank);
        own(OpKind::Send).zip(own(OpKind::Recv)).try_for_each(|(send, recv)| {
            // SAFETY: the length fits both buffers, which the caller keeps valid.
            unsafe { self.copy(recv.buffers().1, send.buffers().0, send.count.min(recv.count)) }
        })
    }

    /// Even a single message is a batch, since `HcclSend` and `HcclRecv` match only each other.
    unsafe fn messages(&self, calls: &[Call]) -> Result<()> {
        let Handle { library, raw, .. } = *self.handle;
        let item = |call: &Call| {
            let (input, output) = call.buffers();
            let (direction, buffer) =
                if call.kind == OpKind::Send { (hccl::SEND, input) } else { (hccl::RECV, output) };
            let (dtype, _) = call.numbers(library)?;
            Ok(Item { direction, buffer, count: call.count as u64, dtype, peer: call.peer as u32 })
        };
        let messages = calls.iter().filter(|it| !it.kind.is_collective() && it.peer != self.rank);
        for mut batch in batches(messages.map(item).collect::<Result<Vec<_>>>()?) {
            let (len, stream) =
                (int("the number of messages", batch.len())? as u32, self.stream.as_raw());
            let _call_lock = self.handle.lock_calls()?;
            // SAFETY: the communicator is live, the caller keeps the buffers valid, and HCCL copies
            // the `len` items before it returns.
            let code = unsafe { (self.api.batch_send_recv)(batch.as_mut_ptr(), len, raw, stream) };
            library.call_state("BatchSendRecv", code)?;
        }
        Ok(())
    }

    /// Between nodes HCCL writes to every rank's output, so all but the root give it the scratch.
    unsafe fn reduce(&self, call: &Call) -> Result<()> {
        let size = call.reduction.map_or(1, |(dtype, _)| dtype.size());
        (0..call.count).step_by(SCRATCH_BYTES / size).try_for_each(|first| {
            let count = (call.count - first).min(SCRATCH_BYTES / size);
            let [input, output] = [call.input, call.output].map(|it| it.wrapping_add(first * size));
            let output = if call.peer == self.rank { output } else { self.scratch };
            // SAFETY: the part lies within the caller's buffers, and fits the scratch, which only
            // this stream uses.
            unsafe { self.collective(&Call { count, input, output, ..*call }) }
        })
    }

    unsafe fn collective(&self, call: &Call) -> Result<()> {
        let (api, Handle { library, raw, .. }) = (self.api, self.handle);
        let ((dtype, op), (input, output)) = (call.numbers(library)?, call.buffers());
        let (count, root, comm, stream) =
            (call.count as u64, call.peer as u32, *raw, self.stream.as_raw());
        let _call_lock = self.handle.lock_calls()?;
        // SAFETY: the communicator is live, and the caller keeps the buffers valid.
        let (function, code) = unsafe {
            match call.kind {
                OpKind::AllReduce => {
                    ("AllReduce", (api.all_reduce)(input, output, count, dtype, op, comm, stream))
                }
                OpKind::Reduce => {
                    ("Reduce", (api.reduce)(input, output, count, dtype, op, root, comm, stream))
                }
                OpKind::ReduceScatter => (
                    "ReduceScatter",
                    (api.reduce_scatter)(input, output, count, dtype, op, comm, stream),
                ),
                OpKind::AllGather => {
                    ("AllGather", (api.all_gather)(input, output, count, dtype, comm, stream))
                }
                OpKind::Broadcast => {
                    // HCCL's broadcast is always in place.
                    if call.peer == self.rank {
                        self.copy(output, input, call.count)?;
                    }
                    ("Broadcast", (api.broadcast)(output, count, dtype, root, comm, stream))
                }
                _ => return Err(call.unsupported(library)),
            }
        };
        library.call_state(function, code).map(drop)
    }

    /// The ranges are the same, or do not overlap.
    unsafe fn copy(&self, to: *mut u8, from: *mut u8, len: usize) -> Result<()> {
        let len = if to == from { 0 } else { len };
        // SAFETY: the caller keeps both ranges valid, and equal ones were given the length 0.
        unsafe { self.current.copy(to, from, len, CopyDirection::WithinDevice, self.stream) }
    }
}

/// Divides `items` into as few batches as keep their order.
///
/// Messages match by their order, but HCCL sorts those of a batch that have the same peer and
/// direction by falling length. So one that is longer than the one before it goes in the next batch.
/// Two ranks that have the same messages in their groups give each the same batch.
fn batches(items: Vec<Item>) -> Vec<Vec<Item>> {
    let (mut batches, mut latest) = (Vec::<Vec<Item>>::new(), HashMap::new());
    for item in items {
        let (batch, count) = latest.entry((item.peer, item.direction)).or_insert((0, u64::MAX));
        *batch += usize::from(item.count > *count);
        *count = item.count;
        batches.resize_with(batches.len().max(*batch + 1), Vec::new);
        batches[*batch].push(item);
    }
    batches
}

#[cfg(test)]
mod tests {
    use hccl::{RECV, SEND};

    use super::*;

    #[test]
    fn only_a_longer_message_of_the_same_peer_and_direction_starts_a_batch() {
        let messages = [
            (SEND, 1, 8),
            (RECV, 1, 9),
            (SEND, 2, 10),
            (SEND, 1, 8),
            (SEND, 1, 20),
            (SEND, 1, 3),
            (RECV, 1, 1),
        ];
        let item = |(direction, peer, count)| Item {
            direction,
            buffer: std::ptr::null_mut(),
            count,
            dtype: 0,
            peer,
        };
        let counts = |batch: Vec<Item>| Vec::from_iter(batch.iter().map(|it| it.count));
        let batches = Vec::from_iter(batches(messages.map(item).into()).into_iter().map(counts));
        assert_eq!(batches, [&[8, 9, 10, 8, 1][..], &[20, 3]]);
    }
}
