//! Groups that are in flight: testing them, waiting for them and cancelling them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::time::Duration;
use std::{mem, slice};

use iccl_ffi::arguments::{Out, non_null, unsigned, write_result};
use iccl_ffi::error::{CError, Outcome, entry};
use iccl_ffi::group::{CommGroup, StartedGroup};
use iccl_ffi::handles::{HandleRef, Table};

use crate::infinicclResult_t;

/// An opaque type, which exists only to give requests a pointer type of their own.
pub struct infinicclRequest;

/// A request: the calls of a group that are in flight, from `infinicclGroupEndAsync` until
/// `infinicclWait`.
pub type infinicclRequest_t = *mut infinicclRequest;

static REQUESTS: Table<StartedGroup> =
    Table::new(0xC9, "request", "a request that has not been waited for");

/// Starts `parts`, and returns their request.
pub(crate) fn start(parts: Vec<CommGroup>) -> Outcome<infinicclRequest_t> {
    Ok(REQUESTS.insert(|| StartedGroup::start(parts))?.cast())
}

/// Blocks until the calls of `request` have finished or failed, including those on devices, and
/// returns their result. In both cases, their buffers may then be reused and the handle is no
/// longer valid. Every request must be waited for exactly once, on any thread and in any order.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclWait(request: infinicclRequest_t) -> infinicclResult_t {
    entry("infinicclWait", || REQUESTS.remove(request.cast())?.wait())
}

/// Sets `*done` to 1 if the request has finished or failed, so that `infinicclWait` would not
/// block, and otherwise to 0. The request stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclTest(
    request: infinicclRequest_t,
    done: *mut c_int,
) -> infinicclResult_t {
    let is_done = || Ok(REQUESTS.get(request.cast())?.is_done().into());
    // SAFETY: the header requires `done` to be null or writable.
    entry("infinicclTest", || unsafe { write_result("done", done, is_done) })
}

/// Waits like `infinicclWait` for at most `seconds`, which may be 0. If the request has finished or
/// failed by then, this sets `*done` to 1 and returns its result, and the handle is no longer valid.
/// Otherwise it sets `*done` to 0 and succeeds, and the calls stay in flight.
///
/// Such a wait does not count towards the timeout of a send or a receive in host memory, unless
/// `seconds` is `INFINITY`. The timeout of any other call always runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWaitTimeout(
    request: infinicclRequest_t,
    seconds: f64,
    done: *mut c_int,
) -> infinicclResult_t {
    entry("infinicclWaitTimeout", || {
        // SAFETY: the header requires `done` to be null or writable.
        let done = unsafe { Out::new("done", done) }?;
        let is_done = comm::wait_all(&[&*REQUESTS.get(request.cast())?], limit_of(seconds)?);
        done.set(is_done.into());
        if is_done { REQUESTS.remove(request.cast())?.wait() } else { Ok(()) }
    })
}

/// Waits like `infinicclWaitTimeout` for any of the `count` `requests`, which may be on different
/// communicators. Null entries are skipped. This stores the lowest index of a request that has
/// finished or failed in `*index`, sets that entry to null, and returns the request's result. If
/// `seconds` pass first, or all entries are null, it sets `*index` to -1 and succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWaitAny(
    count: c_int,
    requests: *mut infinicclRequest_t,
    seconds: f64,
    index: *mut c_int,
) -> infinicclResult_t {
    entry("infinicclWaitAny", || {
        // SAFETY: the header requires `index` to be null or writable, and `requests` to have `count`
        // writable entries.
        let (index, list) = unsafe { (Out::new("index", index)?, List::new(count, requests)?) };
        let ended = comm::wait_any(&list.groups(), limit_of(seconds)?);
        let position = ended.map(|ended| list.in_flight[ended].0);
        index.set(position.map_or(-1, |position| position as c_int));
        position.map_or(Ok(()), |position| finish(&mut list.entries[position]))
    })
}

/// Waits like `infinicclWaitTimeout` for all of the `count` `requests`, which may be on different
/// communicators. Null entries are skipped. Once all have finished or failed, this sets `*done` to 1
/// and every entry to null, and returns the first failure, if any. If `seconds` pass first, it sets
/// `*done` to 0 and succeeds, and all requests stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWaitAll(
    count: c_int,
    requests: *mut infinicclRequest_t,
    seconds: f64,
    done: *mut c_int,
) -> infinicclResult_t {
    entry("infinicclWaitAll", || {
        // SAFETY: the header requires `done` to be null or writable, and `requests` to have `count`
        // writable entries.
        let (done, list) = unsafe { (Out::new("done", done)?, List::new(count, requests)?) };
        let is_done = comm::wait_all(&list.groups(), limit_of(seconds)?);
        done.set(is_done.into());
        let mut outcome = Ok(());
        for request in list.entries.iter_mut().filter(|request| is_done && !request.is_null()) {
            outcome = outcome.and(finish(request));
        }
        outcome
    })
}

/// Cancels a request that has only receives on one communicator, if no message has matched any of
/// them, and sets `*cancelled` to 1. Their messages go to later receives. Otherwise this sets
/// `*cancelled` to 0 and changes nothing, as it does for receives that a vendor's library carries.
///
/// In both cases the request must still be waited for. A cancelled one succeeds and stores no
/// sender or envelope. It leaves host memory unchanged, and may fill device memory with 0xFF. Another thread may be
/// waiting for the request meanwhile, in any function but `infinicclWait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCancel(
    request: infinicclRequest_t,
    cancelled: *mut c_int,
) -> infinicclResult_t {
    let cancel = || Ok(REQUESTS.get(request.cast())?.cancel().into());
    // SAFETY: the header requires `cancelled` to be null or writable.
    entry("infinicclCancel", || unsafe { write_result("cancelled", cancelled, cancel) })
}

/// Converts the argument `seconds` to the timeout of a wait.
fn limit_of(seconds: f64) -> Outcome<Option<Duration>> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).ok());
    }
    Err(CError::argument("seconds", format_args!("is {seconds}, but must be 0 to INFINITY")))
}

/// Waits for `request`, and sets it to null.
fn finish(request: &mut infinicclRequest_t) -> Outcome {
    REQUESTS.remove(mem::take(request).cast())?.wait()
}

/// The argument `requests`.
struct List<'a> {
    entries: &'a mut [infinicclRequest_t],
    /// The position and the group of each entry that is not null.
    in_flight: Vec<(usize, HandleRef<'static, StartedGroup>)>,
}

impl List<'_> {
    /// # Safety
    ///
    /// Unless it is null or misaligned, `requests` has `count` entries, which nothing else uses for
    /// as long as the result lives.
    unsafe fn new(count: c_int, requests: *mut infinicclRequest_t) -> Outcome<Self> {
        let entries = match unsigned("count", count)? {
            0 => &mut [],
            // SAFETY: `non_null` checks the address, and the caller vouches for the entries.
            len => unsafe {
                slice::from_raw_parts_mut(non_null("requests", requests)?.as_ptr(), len)
            },
        };
        let (mut in_flight, mut positions) = (Vec::new(), BTreeMap::new());
        for (position, &request) in entries.iter().enumerate().filter(|it| !it.1.is_null()) {
            if let Some(first) = positions.insert(request, position) {
                let problem = format_args!("has the same request at {first} and at {position}");
                return Err(CError::argument("requests", problem));
            }
            in_flight.push((position, REQUESTS.get(request.cast())?));
        }
        Ok(Self { entries, in_flight })
    }

    fn groups(&self) -> Vec<&StartedGroup> {
        self.in_flight.iter().map(|(_, group)| &**group).collect()
    }
}
