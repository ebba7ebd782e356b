//! Windows, and a rank's own words in them.

use std::ffi::{c_int, c_void};

use comm::rma::Window;
use iccl_ffi::arguments::{Out, unsigned, write_result};
use iccl_ffi::error::{CError, entry};
use iccl_ffi::handles::Table;
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::enums::infinicclCompare_t;
use crate::words::{read, with_word, write_unless_null};
use crate::{infinicclDataType_t, infinicclResult_t};

/// A window for one-sided communication (RMA). Each rank contributes a region of host memory,
/// called its part, which all ranks can access without any call by its owner.
pub type infinicclWindow_t = *mut c_void;

pub(crate) static WINDOWS: Table<Window> =
    Table::new(0xCD, "window", "a window that has not been released");

/// Creates a window in which this rank's part is `bytes` bytes of zeroed, page-aligned memory, and
/// stores its address in `*base`. Every rank of `comm` must call this. Their sizes may differ, and
/// may be 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWindowAllocate(
    window: *mut infinicclWindow_t,
    comm: infinicclComm_t,
    bytes: usize,
    base: *mut *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `window` and `base` to be null or writable.
    group_entry("infinicclWindowAllocate", || unsafe {
        recording::reject_in_group()?;
        let (comm, base) = (COMMUNICATORS.get(comm)?, Out::new("base", base)?);
        let make = || Ok(Window::new(&comm, bytes).inspect(|it| base.set(it.as_mut_ptr()))?);
        write_result("window", window, || WINDOWS.insert(make))
    })
}

/// Creates a window like `infinicclWindowAllocate`, with the existing `bytes` bytes at `buff` as
/// this rank's part. They must stay valid until the window is released and no rank accesses it. The
/// other ranks on this host access them directly only if they come from `infinicclMemAlloc`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWindowRegister(
    window: *mut infinicclWindow_t,
    comm: infinicclComm_t,
    buff: *mut c_void,
    bytes: usize,
) -> infinicclResult_t {
    // SAFETY: the header requires `window` to be null or writable, and `buff` to stay valid for as
    // long as the window can be accessed.
    group_entry("infinicclWindowRegister", || unsafe {
        recording::reject_in_group()?;
        let comm = COMMUNICATORS.get(comm)?;
        let make =
            || Window::from_raw(&comm, buff, bytes).map_err(|it| CError::renamed(&it, "buff"));
        write_result("window", window, || WINDOWS.insert(make))
    })
}

/// Releases this rank's part of the window. No other rank takes part. Call this only when no rank
/// accesses that part any more, for example after a barrier, because a later access is an error.
/// The rank does not leave the communicator while it has a window.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclWindowRelease(window: infinicclWindow_t) -> infinicclResult_t {
    entry("infinicclWindowRelease", || WINDOWS.remove(window).map(drop))
}

/// Returns in `*bytes` the size of rank `peer`'s part of the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWindowSize(
    window: infinicclWindow_t,
    peer: c_int,
    bytes: *mut usize,
) -> infinicclResult_t {
    let size = || {
        let size = WINDOWS.get(window)?.bytes(unsigned("peer", peer)?);
        size.ok_or_else(|| CError::argument("peer", format_args!("is {peer}, which is no rank")))
    };
    // SAFETY: the header requires `bytes` to be null or writable.
    entry("infinicclWindowSize", || unsafe { write_result("bytes", bytes, size) })
}

/// Blocks until the word at `offset` in this rank's part satisfies `compare` with `*value`, and
/// stores the word in `*seen` unless that is null. A word is an aligned 32-bit or 64-bit integer.
/// Any data that a signal or a fence ordered before that value can be read afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWindowWait(
    window: infinicclWindow_t,
    offset: usize,
    datatype: infinicclDataType_t,
    compare: infinicclCompare_t,
    value: *const c_void,
    seen: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `value` and `seen` to be null or to point to a word of
    // `datatype`.
    group_entry("infinicclWindowWait", || unsafe {
        recording::reject_in_group()?;
        let (window, compare) = (WINDOWS.get(window)?, compare.check()?);
        with_word!(datatype, W => {
            write_unless_null(seen, window.wait::<W>(offset, compare, read("value", value)?)?)
        })
    })
}

/// Reads the word at `offset` in this rank's part into `*seen`, with the same ordering as
/// `infinicclWindowWait` but without waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclWindowLoad(
    window: infinicclWindow_t,
    offset: usize,
    datatype: infinicclDataType_t,
    seen: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `seen` to be null or to point to a word of `datatype`.
    entry("infinicclWindowLoad", || unsafe {
        let window = WINDOWS.get(window)?;
        with_word!(datatype, W => write_result("seen", seen.cast(), || Ok(window.load::<W>(offset)?))?)
    })
}
