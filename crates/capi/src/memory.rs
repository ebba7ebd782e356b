//! Buffers from the library.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::arguments::answer;
use crate::failure::{Failure, Outcome, entry};
use crate::infinicclResult_t;

const ALIGNMENT: usize = 4096;

/// Every buffer that has not been freed, by its address.
fn allocations() -> MutexGuard<'static, BTreeMap<usize, Layout>> {
    static ALLOCATIONS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allocate(size: usize) -> Outcome<*mut c_void> {
    if size == 0 {
        return Ok(ptr::null_mut());
    }
    let layout = Layout::from_size_align(size, ALIGNMENT)
        .map_err(|_| Failure::argument("size", format_args!("is {size}, which overflows")))?;
    // SAFETY: the size is not zero.
    let address = unsafe { alloc::alloc(layout) };
    if address.is_null() {
        let message = format_args!("cannot allocate {size} bytes: out of memory");
        return Err(Failure::new(infinicclResult_t::SYSTEM_ERROR, message));
    }
    allocations().insert(address.addr(), layout);
    Ok(address.cast())
}

/// Allocates `size` bytes for use as buffers, aligned to 4096 and not initialised. A size of 0
/// gives null. Operations accept any other memory as well.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemAlloc(
    ptr: *mut *mut c_void,
    size: usize,
) -> infinicclResult_t {
    // SAFETY: the header's rule for pointers.
    entry("infinicclMemAlloc", || unsafe { answer("ptr", ptr, || allocate(size)) })
}

/// Frees what `infinicclMemAlloc` gave. Null does nothing, and any other address is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemFree(ptr: *mut c_void) -> infinicclResult_t {
    entry("infinicclMemFree", || {
        if ptr.is_null() {
            return Ok(());
        }
        let layout = allocations().remove(&ptr.addr()).ok_or_else(|| {
            let problem = "but must come from infinicclMemAlloc and not have been freed";
            Failure::argument("ptr", format_args!("is {ptr:p}, {problem}"))
        })?;
        // SAFETY: `allocate` made it with this layout, and only one caller can take its entry.
        unsafe { alloc::dealloc(ptr.cast(), layout) };
        Ok(())
    })
}
