//! Allocation of host memory that local peers can read directly.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use comm::HostBuffer;
use iccl_core::lock;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{CError, Outcome, entry};

use crate::infinicclResult_t;

/// Every buffer that has not been freed, by its address.
fn allocations() -> MutexGuard<'static, BTreeMap<usize, HostBuffer<u8>>> {
    static ALLOCATIONS: Mutex<BTreeMap<usize, HostBuffer<u8>>> = Mutex::new(BTreeMap::new());
    lock(&ALLOCATIONS)
}

fn allocate(size: usize) -> Outcome<*mut c_void> {
    if size == 0 {
        return Ok(ptr::null_mut());
    }
    let mut buffer = HostBuffer::zeroed(size).map_err(|error| CError::renamed(&error, "size"))?;
    let address: *mut u8 = buffer.as_mut_ptr();
    allocations().insert(address.addr(), buffer);
    Ok(address.cast())
}

/// Allocates `size` bytes of zeroed, page-aligned host memory, which the other ranks on this host
/// can read directly. That saves one copy of a large input, but operations accept any other memory
/// as well. A forked child shares the memory instead of getting a copy. A size of 0 gives null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemAlloc(
    ptr: *mut *mut c_void,
    size: usize,
) -> infinicclResult_t {
    // SAFETY: the header requires `ptr` to be null or writable.
    entry("infinicclMemAlloc", || unsafe { write_result("ptr", ptr, || allocate(size)) })
}

/// Frees memory from `infinicclMemAlloc`. Null is ignored, and any other address is rejected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemFree(ptr: *mut c_void) -> infinicclResult_t {
    entry("infinicclMemFree", || {
        if ptr.is_null() {
            return Ok(());
        }
        let buffer = allocations().remove(&ptr.addr());
        buffer.map(drop).ok_or_else(|| {
            let problem = "but must come from infinicclMemAlloc and not have been freed";
            CError::argument("ptr", format_args!("is {ptr:p}, {problem}"))
        })
    })
}
