//! How requests and answers are spelt in a link's messages.

use bytemuck::Zeroable;
use iccl_core::link::{Header, Lane};
use iccl_core::rma::{Atomic, Grant, Operator, Request};
use iccl_core::{Fault, Result};

/// A target always takes answers, so a lane of their own keeps them from waiting behind requests.
pub(super) const REQUESTS: Lane = Lane::PointToPoint;
pub(super) const ANSWERS: Lane = Lane::Collective;

/// The [`Header::note`] of a request.
const PUT: u32 = 0;
const GET: u32 = 1;
const UPDATE: u32 = 2;
const FETCH: u32 = 3;

/// The [`Header::note`] of an answer.
const DONE: u32 = 0;
const RELEASED: u32 = 1;

/// Passes `request` to `send`. The signature's room holds the place, and `seq` a get's length.
pub(super) fn encode<T>(
    at: Grant,
    request: Request<'_>,
    send: impl FnOnce(&Header, &[u8]) -> T,
) -> T {
    let send = |note, seq, payload: &[u8]| {
        send(
            &Header { seq, signature: bytemuck::cast(at), note, len: payload.len() as u32 },
            payload,
        )
    };
    match request {
        Request::Put(bytes) => send(PUT, 0, bytes),
        Request::Get(len) => send(GET, len as u64, &[]),
        Request::Atomic { atomic: Atomic { operator, bytes, operand, expected }, fetches } => {
            let words = [operator as u64, operand, expected];
            send(if fetches { FETCH } else { UPDATE }, bytes as u64, bytemuck::bytes_of(&words))
        }
    }
}

pub(super) fn decode<'a>(header: &Header, payload: &'a [u8]) -> Option<(Grant, Request<'a>)> {
    let request = match header.note {
        PUT => Request::Put(payload),
        GET => Request::Get(header.seq as usize),
        note => {
            let [operator, operand, expected] =
                bytemuck::try_pod_read_unaligned::<[u64; 3]>(payload).ok()?;
            let (operator, bytes) = (*Operator::ALL.get(operator as usize)?, header.seq as usize);
            Request::Atomic {
                atomic: Atomic { operator, bytes, operand, expected },
                fetches: note == FETCH,
            }
        }
    };
    Some((bytemuck::cast(header.signature), request))
}

/// Says that `count` more requests are done. The payload is what the last of them fetched.
pub(super) fn done(count: usize, fetched: &[u8]) -> Header {
    Header { seq: count as u64, note: DONE, len: fetched.len() as u32, ..Header::zeroed() }
}

pub(super) fn released(window: u64) -> Header {
    Header { seq: window, note: RELEASED, ..Header::zeroed() }
}

/// How many requests `rank` says are done.
pub(super) fn answered(header: &Header, rank: usize) -> Result<usize> {
    match header.note {
        DONE => Ok(header.seq as usize),
        _ => {
            let problem =
                format!("window #{} was accessed after rank {rank} had released it", header.seq);
            Err(Fault::Usage(problem).into())
        }
    }
}
