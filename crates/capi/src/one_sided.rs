//! Contexts, and their operations on windows.

use std::ffi::{c_int, c_void};

use comm::rma::{Atomic, Context, Place, Signal};
use comm::{Communicator, DataType, RawBuffer};
use iccl_ffi::arguments::{unsigned, write_result};
use iccl_ffi::error::{CError, Outcome, entry};
use iccl_ffi::handles::Table;
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::enums::infinicclAtomicOp_t;
use crate::windows::{WINDOWS, infinicclWindow_t};
use crate::words::{read, with_word, write_unless_null};
use crate::{infinicclDataType_t, infinicclResult_t};

/// A context: a sequence of one-sided operations. `infinicclFence` orders the operations of one
/// context, and `infinicclQuiet` completes them, as in OpenSHMEM. Operations are otherwise
/// unordered. A context can access every window of its communicator, and threads may share it.
pub type infinicclContext_t = *mut c_void;

static CONTEXTS: Table<Context> =
    Table::new(0xCE, "context", "a context that has not been destroyed");

/// # Safety
///
/// `context` must be null or writable.
unsafe fn open(
    context: *mut infinicclContext_t,
    comm: infinicclComm_t,
    make: fn(&Communicator) -> comm::Result<Context>,
) -> Outcome {
    // SAFETY: the caller passes a `context` that is null or writable.
    unsafe {
        write_result("context", context, || {
            CONTEXTS.insert(|| Ok(make(&*COMMUNICATORS.get(comm)?)?))
        })
    }
}

/// Creates a context. No other rank takes part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclContextCreate(
    context: *mut infinicclContext_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `context` to be null or writable.
    entry("infinicclContextCreate", || unsafe { open(context, comm, Context::new) })
}

/// Creates a handle on the default context of `comm`. Every barrier on `comm` begins with a quiet
/// of that context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclContextDefault(
    context: *mut infinicclContext_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `context` to be null or writable.
    entry("infinicclContextDefault", || unsafe { open(context, comm, Context::default_of) })
}

/// Destroys the handle. For a context from `infinicclContextCreate`, this first waits for its
/// operations in flight.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclContextDestroy(context: infinicclContext_t) -> infinicclResult_t {
    entry("infinicclContextDestroy", || CONTEXTS.remove(context).map(drop))
}

/// The arguments that say which memory an operation accesses, and on which context.
struct Target {
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
}

impl Target {
    /// Runs `submit` as the exported `function`.
    #[inline(always)]
    fn run(
        self,
        function: &str,
        submit: impl FnOnce(&Context, Place<'_>) -> Outcome,
    ) -> infinicclResult_t {
        let Self { peer, window, offset, context } = self;
        group_entry(function, || {
            recording::reject_in_group()?;
            let (context, window) = (CONTEXTS.get(context)?, WINDOWS.get(window)?);
            submit(&context, window.at(unsigned("peer", peer)?, offset))
        })
    }
}

/// # Safety
///
/// The `bytes` bytes at `address` must stay valid until the operation has finished. An asynchronous
/// operation has finished after its context's next quiet.
#[inline(always)]
unsafe fn buffer(address: *const c_void, bytes: usize) -> RawBuffer {
    // SAFETY: the caller keeps the bytes valid until the operation has finished.
    unsafe { RawBuffer::new(address.cast_mut(), bytes, DataType::U8) }
}

#[inline(always)]
fn detach<T, B>(started: Result<T, comm::Failed<B>>) -> Outcome {
    started.map(drop).map_err(|failed| failed.error.into())
}

/// Copies `bytes` bytes from `sendbuff` to the target, which is `offset` bytes into rank `peer`'s
/// part of `window`. When this returns, `sendbuff` may be reused, but the data need not have
/// arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclPut(
    sendbuff: *const c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `sendbuff` until the operation has
    // finished.
    let input = unsafe { buffer(sendbuff, bytes) };
    Target { peer, window, offset, context }
        .run("infinicclPut", |context, target| Ok(context.put(&input, target)?))
}

/// Starts an `infinicclPut`, and returns without waiting for any rank. `sendbuff` may be reused
/// after the next `infinicclQuiet`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclPutAsync(
    sendbuff: *const c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `sendbuff` until the operation has
    // finished.
    let input = unsafe { buffer(sendbuff, bytes) };
    Target { peer, window, offset, context }
        .run("infinicclPutAsync", |context, target| detach(context.start_put(input, target)))
}

/// Copies `bytes` bytes to `recvbuff` from the source, which is `offset` bytes into rank `peer`'s
/// part of `window`. This blocks until the data has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGet(
    recvbuff: *mut c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `recvbuff` until the operation has
    // finished.
    let mut output = unsafe { buffer(recvbuff, bytes) };
    Target { peer, window, offset, context }
        .run("infinicclGet", |context, source| Ok(context.get(source, &mut output)?))
}

/// Starts an `infinicclGet`, and returns without waiting for any rank. `recvbuff` holds the data
/// after the next `infinicclQuiet`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGetAsync(
    recvbuff: *mut c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `recvbuff` until the operation has
    // finished.
    let output = unsafe { buffer(recvbuff, bytes) };
    Target { peer, window, offset, context }
        .run("infinicclGetAsync", |context, source| detach(context.start_get(source, output)))
}

/// Does an `infinicclPut`, and then signals its arrival: `op` sets or adds `value` in the
/// `uint64_t` at `word_offset` in the same rank's part of `word_window`. A rank that sees the
/// signal also sees this put, and the context's earlier puts to the same rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclPutSignal(
    sendbuff: *const c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    word_window: infinicclWindow_t,
    word_offset: usize,
    op: infinicclAtomicOp_t,
    value: u64,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `sendbuff` until the operation has
    // finished.
    let input = unsafe { buffer(sendbuff, bytes) };
    Target { peer, window, offset, context }.run("infinicclPutSignal", |context, target| {
        let (words, signal) = (WINDOWS.get(word_window)?, signal(op, value)?);
        Ok(context.put_signal(&input, target, words.at(peer as usize, word_offset), signal)?)
    })
}

/// Starts an `infinicclPutSignal`, and returns without waiting for any rank. `sendbuff` may be
/// reused after the next `infinicclQuiet`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclPutSignalAsync(
    sendbuff: *const c_void,
    bytes: usize,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    word_window: infinicclWindow_t,
    word_offset: usize,
    op: infinicclAtomicOp_t,
    value: u64,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `bytes` valid bytes at `sendbuff` until the operation has
    // finished.
    let input = unsafe { buffer(sendbuff, bytes) };
    Target { peer, window, offset, context }.run("infinicclPutSignalAsync", |context, target| {
        let (words, signal) = (WINDOWS.get(word_window)?, signal(op, value)?);
        detach(context.start_put_signal(
            input,
            target,
            words.at(peer as usize, word_offset),
            signal,
        ))
    })
}

#[inline]
fn signal(op: infinicclAtomicOp_t, value: u64) -> Outcome<Signal> {
    match op.check(|| Ok(value), || Ok(0))? {
        Atomic::Set(value) => Ok(Signal::Set(value)),
        Atomic::Add(value) => Ok(Signal::Add(value)),
        other => {
            Err(CError::argument("op", format_args!("is {other:?}, but a signal sets or adds")))
        }
    }
}

/// Applies `op` to the word at `offset` in rank `peer`'s part of `window`. The operation is atomic
/// with respect to other atomics of the same width, but not with respect to puts. `operand` and
/// `expected` must point to words if `op` uses them. If `old` is null, the call completes like a
/// put. Otherwise it blocks, and stores the word's previous value in `*old`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAtomic(
    op: infinicclAtomicOp_t,
    datatype: infinicclDataType_t,
    operand: *const c_void,
    expected: *const c_void,
    old: *mut c_void,
    peer: c_int,
    window: infinicclWindow_t,
    offset: usize,
    context: infinicclContext_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `operand`, `expected` and `old` to be null or to point to a word
    // of `datatype`.
    Target { peer, window, offset, context }.run("infinicclAtomic", |context, target| unsafe {
        with_word!(datatype, W => {
            let atomic = op.check::<W>(|| read("operand", operand), || read("expected", expected))?;
            if old.is_null() {
                context.update(target, atomic)?;
            } else {
                write_unless_null(old, context.fetch(target, atomic)?);
            }
        })
    })
}

/// Orders the context's operations: each target sees the earlier puts and atomics before any later
/// operation. A fence does not wait, and does not order operations on different targets.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclFence(context: infinicclContext_t) -> infinicclResult_t {
    entry("infinicclFence", || Ok(CONTEXTS.get(context)?.fence()?))
}

/// Blocks until all earlier operations of the context have taken effect on their targets, or have
/// failed. In both cases, their buffers may then be reused.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclQuiet(context: infinicclContext_t) -> infinicclResult_t {
    entry("infinicclQuiet", || Ok(CONTEXTS.get(context)?.quiet()?))
}
