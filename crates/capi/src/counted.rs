//! The all-to-all whose counts are read when it runs.

use std::ffi::c_void;
use std::sync::Mutex;

use comm::DataType::I64;
use comm::experts::CountedAllToAll;
use comm::{Communicator, Stream};
use iccl_core::lock;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::entry;
use iccl_ffi::handles::Table;
use iccl_ffi::operation::DataTypeCode;
use iccl_ffi::recording::{self, group_entry};

use crate::arrays::{array, array_of};
use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::{infinicclDataType_t, infinicclResult_t};

/// The working memory of a counted all-to-all: one whose counts are in the same memory as its data,
/// which may be a device's.
pub type infinicclCounted_t = *mut c_void;

static EXCHANGES: Table<(Communicator, Mutex<CountedAllToAll>)> =
    Table::new(0xCC, "counted", "an infinicclCounted_t that has not been destroyed");

/// Creates a counted all-to-all for blocks of up to `max_bytes` bytes. Every rank of `comm` must
/// call this, with the same value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCountedCreate(
    counted: *mut infinicclCounted_t,
    comm: infinicclComm_t,
    max_bytes: usize,
) -> infinicclResult_t {
    let make = || {
        recording::reject_in_group()?;
        let comm = COMMUNICATORS.get(comm)?;
        EXCHANGES.insert(|| Ok((comm.clone(), CountedAllToAll::new(&comm, max_bytes)?.into())))
    };
    // SAFETY: the header requires `counted` to be null or writable.
    group_entry("infinicclCountedCreate", || unsafe { write_result("counted", counted, make) })
}

/// Destroys the handle, after waiting until the device has finished with it.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclCountedDestroy(counted: infinicclCounted_t) -> infinicclResult_t {
    entry("infinicclCountedDestroy", || EXCHANGES.remove(counted).map(drop))
}

/// Sends `send_counts[rank]` rows of `row_len` elements to each rank. The buffers hold `send_len`
/// and `recv_len` elements. Counts and offsets are in rows, and must be in the same memory as the
/// buffers. They are read when the call runs on its stream, so each replay of a graph reads them
/// again.
///
/// `send_offsets`, `recv_offsets`, `recv_counts` and `received` may be null. Without offsets, the
/// blocks are contiguous. `recv_counts` gives the number of rows that must arrive from each rank,
/// and `received` is set to the number that did. Errors are handled as in `infinicclEpPrepare`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCountedAllToAllv(
    sendbuff: *const c_void,
    send_counts: *const i64,
    send_offsets: *const i64,
    recv_counts: *const i64,
    recv_offsets: *const i64,
    send_len: usize,
    recv_len: usize,
    row_len: usize,
    datatype: infinicclDataType_t,
    recvbuff: *mut c_void,
    received: *mut i64,
    counted: infinicclCounted_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    group_entry("infinicclCountedAllToAllv", || unsafe {
        let (comm, exchange) = &*EXCHANGES.get(counted)?;
        // Abort on an error, since the other ranks would otherwise wait for this one.
        let dtype = recording::reject_in_group()
            .and_then(|()| datatype.check())
            .inspect_err(|_| comm.abort())?;
        let input = &array_of(sendbuff, send_len, dtype);
        let output = &mut array_of(recvbuff, recv_len, dtype);
        let [counts, send_starts, expected, recv_starts, received_array] =
            &mut [send_counts, send_offsets, recv_counts, recv_offsets, received]
                .map(|it| array(it, I64));
        let mut exchange = lock(exchange);
        let step = exchange.swap(input, counts, row_len, output);
        let step = if send_offsets.is_null() { step } else { step.send_offsets(send_starts) };
        let step = if recv_counts.is_null() { step } else { step.expect(expected) };
        let step = if recv_offsets.is_null() { step } else { step.recv_offsets(recv_starts) };
        let step = if received.is_null() { step } else { step.counts(received_array) };
        Ok(step.on(Stream::from_raw(stream)).run()?)
    })
}
