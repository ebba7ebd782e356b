//! Timed waits, waits for any or all requests, futures, and cancelled receives.

use std::time::Duration;

use comm::{Communicator, Device, DeviceBuffer, ReduceOp, Request, op, wait_all, wait_any};
use fastrand::Rng;

use super::{Checked, Suite, expect_eq, pick};
use crate::block_on;

/// No other case has these tags, and no vendor's library carries them.
const TAGS: [u32; 2] = [81, 82];

/// Long enough for the waiting thread to sleep.
const BRIEFLY: Duration = Duration::from_millis(3);

/// The lengths of an eager message and of one that is too large for that, or for a slot.
const LENGTHS: [usize; 2] = [3, 300_000];

fn device(suite: &Suite<'_>) -> Device {
    if suite.options.devices { suite.comm.device() } else { Device::CPU }
}

/// The next rank and the previous one.
fn neighbours(comm: &Communicator) -> (usize, usize) {
    ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size())
}

/// Waits for `request` in one of the ways that rely on a wake-up.
fn finish<B: Send>(request: Request<B>, rng: &mut Rng) -> Checked<B> {
    let is_done = match rng.u8(..4) {
        0 => return Ok(block_on(request).map_err(comm::Error::from)?),
        1 => {
            block_on(request.done());
            true
        }
        2 => wait_any(&[&request], None) == Some(0),
        _ => request.wait_timeout(Duration::from_secs(600)),
    };
    expect_eq("the end of the wait", is_done, true)?;
    Ok(request.wait().map_err(comm::Error::from)?)
}

/// Each kind of wait ends with the result, whether the collective is small or large.
pub(super) fn waits(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, size) = (suite.comm, suite.comm.size() as u32);
    let start = |len| {
        let ones = DeviceBuffer::from_slice(device(suite), &vec![1_u32; len])?;
        Ok::<_, comm::Error>(comm.start(op::all_reduce_in_place(ones, ReduceOp::Sum))?)
    };
    let check = |sum: DeviceBuffer<u32>| {
        expect_eq("the sum's arrival", sum.to_vec()?.iter().all(|&sum| sum == size), true)
    };
    for len in [1, 5, 100, 1000, 70_000] {
        check(finish(start(len)?, rng)?)?;
    }
    let requests = [1, 70_000, 2].map(start).into_iter().collect::<Result<Vec<_>, _>>()?;
    expect_eq("the end of the wait for all", wait_all(&requests, None), true)?;
    expect_eq("that all are done", requests.iter().all(Request::is_done), true)?;
    requests.into_iter().try_for_each(|it| check(it.wait().map_err(comm::Error::from)?))
}

/// Of two receives, only the second has a message at first.
pub(super) fn any_of_two(suite: &Suite<'_>, _: &mut Rng) -> Checked {
    let (comm, (next, previous)) = (suite.comm, neighbours(suite.comm));
    let start = |tag| comm.start(op::recv([0_u32], previous, tag));
    let mut requests = TAGS.map(start).into_iter().collect::<Result<Vec<_>, _>>()?;
    expect_eq("the request without a message", wait_any(&requests, Some(BRIEFLY)), None)?;
    for index in [1, 0] {
        expect_eq("the end of the wait for all", wait_all(&requests, Some(BRIEFLY)), false)?;
        comm.barrier()?;
        comm.send(&[TAGS[index]], next, TAGS[index])?;
        expect_eq("the request with a message", wait_any(&requests, None), Some(index))?;
        expect_eq("its message", requests.remove(index).wait()?, [TAGS[index]])?;
    }
    Ok(())
}

/// A receive that is cancelled before its message is sent leaves that to the next. One that is
/// cancelled at about the time when it arrives either does the same, or gets it.
pub(super) fn cancelling(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, (next, previous)) = (suite.comm, neighbours(suite.comm));
    let text = |from: usize, len: usize| vec![(from + len) as u32; len];
    // With some runtimes, a receive on the device has ended by the time it has been started.
    let blocks = comm.device_path().is_some_and(|path| path.contains("block their caller"));
    let device = if blocks { Device::CPU } else { device(suite) };
    for (len, is_racing) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let (form, pause) = (rng.u8(..3), pick(&[Duration::ZERO, BRIEFLY], rng));
        // Only a receive of a known length is on a stream, which must then write something.
        let untouched = if device == Device::CPU || form == 2 { 0 } else { u32::MAX };
        let receive = |buffer| {
            let call = match form {
                0 => op::recv(buffer, previous, TAGS[0]),
                1 => op::recv_any(buffer, TAGS[0]),
                _ => op::recv_up_to(buffer, previous, TAGS[0]),
            };
            comm.start(call).map_err(comm::Error::from)
        };
        // Its buffer is in host memory, so that no stream puts it behind the receive.
        let send = || comm.start(op::send(text(comm.rank(), len), next, TAGS[0]));
        let early_send = is_racing.then(send).transpose()?;
        let request = receive(DeviceBuffer::<u32>::zeroed(device, len)?)?;
        let was_done = request.wait_timeout(pause);
        let cancelled = request.cancel();
        expect_eq("the cancelling of a finished receive", was_done && cancelled.is_ok(), false)?;
        expect_eq("the cancelling of an unmatched receive", is_racing || cancelled.is_ok(), true)?;
        if let Ok(buffer) = &cancelled {
            expect_eq("the cancelled buffer", buffer.to_vec()? == vec![untouched; len], true)?;
        }
        if !is_racing {
            comm.barrier()?;
        }
        let sent = early_send.map_or_else(send, Ok)?;
        let received = finish(cancelled.map_or_else(Ok, receive)?, rng)?;
        expect_eq("the message's arrival", received.to_vec()? == text(previous, len), true)?;
        sent.wait()?;
        comm.barrier()?;
    }
    Ok(())
}
