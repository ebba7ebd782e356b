//! Carries out calls, on a stream's thread.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::call::Call;
use super::codes::REMOTE;
use super::wire::{Body, exchange};
use crate::memory::Span;
use crate::number::{Element, Op, Wide, for_type};
use crate::options::options;
use crate::slots::Kind;
use crate::sys::nap_until;
use crate::tally;

/// Up to this many bytes, rank 0 reduces them all, which takes the fewest messages.
const SMALL: usize = 1 << 16;

pub(super) fn run(calls: &[Call]) {
    let mut comms: Vec<_> = calls.iter().map(|call| &call.comm).collect();
    comms.sort_by_key(|comm| Arc::as_ptr(comm));
    comms.dedup_by_key(|comm| Arc::as_ptr(comm));
    let _turns: Vec<_> = comms.iter().map(|comm| comm.turn.lock()).collect();
    let has_ended = || comms.iter().any(|comm| comm.has_ended());
    // A device cannot give up: whatever has gone wrong, it spins until it is aborted.
    if !has_ended() && attempt(calls).is_none() {
        nap_until(|| has_ended().then_some(()));
    }
}

fn attempt(calls: &[Call]) -> Option<()> {
    static STARTED: AtomicU64 = AtomicU64::new(0);
    for call in calls {
        tally::add_call(call.kind, call.len);
        if options().async_error_after.is_some_and(|limit| STARTED.fetch_add(1, SeqCst) >= limit) {
            call.comm.fail(REMOTE, "the failure that was asked for");
        }
    }
    calls.iter().all(|call| call.comm.error().is_none()).then_some(())?;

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
    exchange(messages.collect::<Option<_>>()?)?;
    calls().filter(|call| !call.is_message()).try_for_each(collective)
}

/// # Safety
///
/// The stream has reached the span's call, `range` is in it, and nothing writes that meanwhile.
unsafe fn read(span: &Option<Span>, range: Range<usize>) -> Option<&[u8]> {
    // SAFETY: the caller's promise.
    Some(unsafe { slice::from_raw_parts(span.as_ref()?.pointer()?.add(range.start), range.len()) })
}

/// # Safety
///
/// As for [`Span::bytes`].
#[allow(clippy::mut_from_ref, reason = "a span is a pointer")]
unsafe fn write(span: &Option<Span>) -> Option<&mut [u8]> {
    // SAFETY: the caller's promise.
    unsafe { span.as_ref()?.bytes() }
}

/// Every collective has the same two steps. Each rank makes its share of the result, from its own
/// input or from everyone's, and then hands it to those who want it.
fn collective(call: &Call) -> Option<()> {
    let (rank, size, len) = (call.comm.rank, call.comm.size(), call.len);
    let share = |owner: usize| match call.kind {
        Kind::ReduceScatter | Kind::AllGather => owner * len..(owner + 1) * len,
        Kind::Broadcast => 0..if owner == call.peer { len } else { 0 },
        _ if len <= SMALL => 0..if owner == 0 { len } else { 0 },
        _ => {
            let step = len.div_ceil(size).next_multiple_of(8);
            len.min(owner * step)..len.min((owner + 1) * step)
        }
    };
    let others = || (0..size).filter(|&peer| peer != rank);
    // SAFETY: the ranges are within the input, and the output is not touched until they are dropped.
    let input = |range| unsafe { read(&call.input, range) };

    let own = match call.kind {
        Kind::Broadcast if rank != call.peer => Vec::new(),
        Kind::Broadcast | Kind::AllGather => input(0..len)?.to_vec(),
        _ => {
            let mut parts = vec![input(share(rank))?.to_vec(); size];
            let mut transfers = Vec::new();
            for (peer, part) in parts.iter_mut().enumerate().filter(|it| it.0 != rank) {
                if !share(peer).is_empty() {
                    transfers.push(call.transfer(peer, Body::Out(input(share(peer))?)));
                }
                if !part.is_empty() {
                    transfers.push(call.transfer(peer, Body::In(part)));
                }
            }
            exchange(transfers)?;
            for_type!(call.dtype, reduce(parts, call.op))
        }
    };

    let is_wanted_by = |peer: &usize| match call.kind {
        Kind::Reduce => *peer == call.peer,
        _ => call.kind != Kind::ReduceScatter,
    };
    let takers = others().filter(is_wanted_by).filter(|_| !own.is_empty());
    let mut transfers: Vec<_> = takers.map(|peer| call.transfer(peer, Body::Out(&own))).collect();
    if call.output.is_some() {
        // SAFETY: the stream has reached the call, and the input is no longer borrowed.
        let mut rest = unsafe { write(&call.output) }?;
        for owner in (0..size).filter(|&it| it == rank || call.kind != Kind::ReduceScatter) {
            let place = rest.split_off_mut(..share(owner).len())?;
            if owner == rank {
                place.copy_from_slice(&own);
            } else if !place.is_empty() {
                transfers.push(call.transfer(owner, Body::In(place)));
            }
        }
    }
    exchange(transfers)
}

/// Legal for a vendor, and unlike our own arithmetic in every way: from the last rank to the first,
/// rounding or wrapping at each step, and dropping NaNs from comparisons.
fn reduce<E: Element>(mut parts: Vec<Vec<u8>>, op: Op) -> Vec<u8> {
    let (ranks, size) = (parts.len(), size_of::<E>());
    let mut total = parts.pop().expect("there is a rank");
    for part in parts.iter().rev() {
        for (to, from) in total.chunks_exact_mut(size).zip(part.chunks_exact(size)) {
            let result = match (op, E::load(to), E::load(from)) {
                (Op::Max | Op::Min, nan, other) if nan.is_nan() => other,
                (Op::Max | Op::Min, other, nan) if nan.is_nan() => other,
                (_, left, right) => left.combine(right, op),
            };
            E::store(to, result);
        }
    }
    if op == Op::Avg {
        total.chunks_exact_mut(size).for_each(|it| E::store(it, E::load(it).divide(ranks)));
    }
    total
}
