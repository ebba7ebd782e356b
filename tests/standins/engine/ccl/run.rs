//! Executes calls on a stream's thread.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, slice};

use super::call::Call;
use super::codes::REMOTE;
use super::wire::{Body, exchange};
use crate::memory::Span;
use crate::number::{Element, Op, Wide, for_type};
use crate::options::options;
use crate::slots::{Kind, Slot};
use crate::sys::sleep_until;
use crate::{counters, queue};

/// An all-reduce of up to this many bytes is not split into shares, to save messages.
const SMALL: usize = 1 << 16;

pub(super) fn run(calls: &[Call]) {
    static STARTED: AtomicU64 = AtomicU64::new(0);
    let mut comms: Vec<_> = calls.iter().map(|call| &call.comm).collect();
    comms.sort_by_key(|comm| Arc::as_ptr(comm));
    comms.dedup_by_key(|comm| Arc::as_ptr(comm));
    let _run_locks: Vec<_> = comms.iter().map(|comm| comm.run_lock.lock()).collect();
    let has_ended = || comms.iter().any(|comm| comm.has_ended());
    // Work that is enqueued behind an abort writes nothing.
    if has_ended() {
        return;
    }
    counters::add(Slot::LibraryLaunches, 1);
    for call in calls {
        counters::add_call(call.kind, call.peer, call.len);
        if options().async_error_after.is_some_and(|limit| STARTED.fetch_add(1, SeqCst) >= limit) {
            call.comm.fail(REMOTE, "the failure that was asked for");
        }
    }
    // A real kernel has no timeout: whatever has gone wrong, it spins until it is aborted.
    // Ascend's tasks do fail, and by default their stream goes on.
    let spin = || sleep_until(|| has_ended().then_some(()));
    if comms.iter().any(|comm| comm.error().is_some()) {
        if queue::skips_failures() {
            return;
        }
        spin();
    }
    if attempt(calls, has_ended).is_none() {
        spin();
    }
}

/// `None` if a buffer has been freed.
fn attempt(calls: &[Call], has_ended: impl Fn() -> bool) -> Option<()> {
    let calls = || calls.iter().filter(|call| call.len > 0);
    let messages = calls().filter(|call| call.is_message()).map(|call| {
        // SAFETY: the stream has reached the call, and a group's receives overlap nothing in it.
        let body = unsafe {
            match call.kind {
                Kind::Send => Body::Out(read(&call.input, 0..call.len)?),
                _ => Body::In(write(&call.output)?),
            }
        };
        Some(call.transfer(call.peer, body))
    });
    let messages: Vec<_> = messages.collect::<Option<_>>()?;
    let mut has_begun = !messages.is_empty();
    exchange(messages);
    for call in calls().filter(|call| !call.is_message()) {
        if mem::replace(&mut has_begun, true) && has_ended() {
            break;
        }
        collective(call)?;
    }
    Some(())
}

/// # Safety
///
/// The stream has reached the span's call, `range` is in it, and nothing writes that meanwhile.
unsafe fn read(span: &Option<Span>, range: Range<usize>) -> Option<&[u8]> {
    // SAFETY: the caller guarantees that `range` lies in the span and is not being written. The
    // span keeps its block mapped.
    Some(unsafe { slice::from_raw_parts(span.as_ref()?.pointer()?.add(range.start), range.len()) })
}

/// # Safety
///
/// As for [`Span::bytes`].
#[allow(clippy::mut_from_ref, reason = "a span is a pointer")]
unsafe fn write(span: &Option<Span>) -> Option<&mut [u8]> {
    // SAFETY: the caller guarantees that the stream has reached the span's call, and that nothing
    // else uses the bytes.
    unsafe { span.as_ref()?.bytes() }
}

/// Runs a collective on a ring, in which a rank receives only from the next higher rank. The data
/// is split into shares. Each share is reduced on the way to its owner, and then forwarded around
/// the ring.
fn collective(call: &Call) -> Option<()> {
    let (rank, size, len) = (call.comm.rank, call.comm.size(), call.len);
    // The share of the rank that is `distance` above this one.
    let share = |distance: usize| {
        let owner = (rank + distance) % size;
        match call.kind {
            Kind::ReduceScatter | Kind::AllGather => owner * len..(owner + 1) * len,
            Kind::AllReduce if len > SMALL => {
                let step = len.div_ceil(size).next_multiple_of(8);
                len.min(owner * step)..len.min((owner + 1) * step)
            }
            _ => 0..if owner == call.peer { len } else { 0 },
        }
    };
    let pass = |sent: &[u8], len: usize| {
        let mut received = vec![0; len];
        exchange(vec![
            call.transfer((rank + size - 1) % size, Body::Out(sent)),
            call.transfer((rank + 1) % size, Body::In(&mut received)),
        ]);
        received
    };
    // SAFETY: the ranges are within the input, and the output is not touched until they are dropped.
    let input = |range| unsafe { read(&call.input, range) };

    let mut held = match call.kind {
        Kind::Broadcast if rank != call.peer => Vec::new(),
        Kind::Broadcast | Kind::AllGather => input(0..len)?.to_vec(),
        _ => {
            let mut total = input(share(1))?.to_vec();
            for distance in 2..=size {
                total = pass(&total, share(distance).len());
                for_type!(call.dtype, reduce(&mut total, input(share(distance))?, call.op));
            }
            if call.op == Op::Avg {
                for_type!(call.dtype, divide(&mut total, size));
            }
            total
        }
    };

    if call.output.is_none() {
        return Some(());
    }
    // SAFETY: the stream has reached the call, and the input is no longer borrowed.
    let output = unsafe { write(&call.output) }?;
    if call.kind == Kind::Reduce && rank != call.peer {
        output.fill(0x5a);
        return Some(());
    }
    if matches!(call.kind, Kind::Reduce | Kind::ReduceScatter) {
        output.copy_from_slice(&held);
        return Some(());
    }
    output[share(0)].copy_from_slice(&held);
    for distance in 1..size {
        held = pass(&held, share(distance).len());
        output[share(distance)].copy_from_slice(&held);
    }
    Some(())
}

/// Reduces in a way that is legal for a vendor but differs from our own arithmetic in every
/// respect: it goes against rank order, rounds or wraps at each step, and ignores NaNs in
/// comparisons.
fn reduce<E: Element>(total: &mut [u8], part: &[u8], op: Op) {
    let size = size_of::<E>();
    for (to, from) in total.chunks_exact_mut(size).zip(part.chunks_exact(size)) {
        let result = match (op, E::load(to), E::load(from)) {
            (Op::Max | Op::Min, nan, other) if nan.is_nan() => other,
            (Op::Max | Op::Min, other, nan) if nan.is_nan() => other,
            (_, left, right) => left.combine(right, op),
        };
        E::store(to, result);
    }
}

fn divide<E: Element>(total: &mut [u8], ranks: usize) {
    for element in total.chunks_exact_mut(size_of::<E>()) {
        E::store(element, E::load(element).divide(ranks));
    }
}
