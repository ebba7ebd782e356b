//! Allocating, registering and suspending memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use comm::{HostBuffer, Stream};
use iccl_core::{Settings, lock};
use iccl_device::{Device, DeviceMemory, Runtime};
use iccl_ffi::arguments::{choose, write_result};
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::handles::Handle;
use iccl_hetero::DeviceSelection;

use crate::export::export;
use crate::set_up;
use crate::state::{COMMS, Flag, Ready};

const SUSPEND_MEM: c_int = 1;

/// The owner of every allocation that has not been freed, by its address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

/// Allocates on this thread's current device. A process without devices gets host memory, which is
/// what its ranks take.
fn allocate(size: usize) -> Outcome<*mut c_void> {
    set_up()?;
    if size == 0 {
        return Ok(ptr::null_mut());
    }
    let selection = DeviceSelection::new(&Settings::from_env()?.device).or_current();
    let (address, owner): (*mut u8, Box<dyn Send>) = match selection.vendor() {
        Some(vendor) => {
            let current =
                Device::open(Runtime::of(vendor)?, selection.index().unwrap_or(0))?.enter()?;
            let memory = current.ignoring_captures(|| DeviceMemory::new(&current, size))?;
            (memory.as_ptr(), Box::new(memory))
        }
        None => {
            let renamed = |error| CError::renamed(&error, "size");
            let mut buffer = HostBuffer::<u8>::zeroed(size).map_err(renamed)?;
            (buffer.as_mut_ptr(), Box::new(buffer))
        }
    };
    lock(&ALLOCATIONS).insert(address.addr(), owner);
    Ok(address.cast())
}

/// Records the program's `event` on `stream`.
///
/// # Safety
///
/// `event` is the address of a live event of `device`.
#[cold]
pub(crate) unsafe fn record_event(device: comm::Device, event: usize, stream: Stream) -> Outcome {
    let (Some(vendor), Some(index)) = (device.vendor(), device.index()) else {
        let problem = "is set, but this rank has no device";
        return Err(CError::argument("config->launchCompletionEvent", problem));
    };
    let current = Device::open(Runtime::of(vendor)?, index)?.enter()?;
    // SAFETY: the caller passes a live event of this device.
    Ok(unsafe { current.record_event(ptr::with_exposed_provenance_mut(event), stream) }?)
}

/// Answers a registration with a null handle, as NCCL does when it has no use for one. This works
/// on a communicator that has failed, and never waits.
///
/// # Safety
///
/// As for [`write_result`].
unsafe fn register(comm: Handle, name: &str, handle: *mut Handle) -> Outcome {
    // SAFETY: the caller keeps `handle` writable.
    unsafe { write_result(name, handle, || COMMS.get(comm).map(|_| ptr::null_mut())) }
}

#[derive(Clone, Copy)]
enum Statistic {
    SuspendableBytes,
    IsSuspended,
    PersistentBytes,
    TotalBytes,
}

fn statistic(comm: Handle, stat: c_int) -> Outcome<u64> {
    use Statistic::*;
    let comm = Ready::of(comm)?;
    match choose("stat", stat, &[SuspendableBytes, IsSuspended, PersistentBytes, TotalBytes])? {
        SuspendableBytes => Ok(0),
        IsSuspended => Ok(comm.state.has(Flag::Suspended).into()),
        PersistentBytes | TotalBytes => Err(CError::usage(
            "InfiniCCL's communicators share their device memory, so it is not counted for each",
        )),
    }
}

export! {
    fn ncclMemAlloc(ptr: *mut *mut c_void, size: usize) {
        // SAFETY: `ptr` is null or writable.
        unsafe { write_result("ptr", ptr, || allocate(size)) }
    }

    fn ncclMemFree(ptr: *mut c_void) {
        // The memory is freed after the lock, since that waits for the device.
        let owner = lock(&ALLOCATIONS).remove(&ptr.addr());
        if owner.is_none() && !ptr.is_null() {
            let problem = "but must come from ncclMemAlloc and not have been freed";
            return Err(CError::argument("ptr", format_args!("is {ptr:p}, {problem}")));
        }
        Ok(())
    }

    fn ncclCommRegister(comm: Handle, _buff: *mut c_void, _size: usize, handle: *mut Handle) {
        // SAFETY: `handle` is null or writable.
        unsafe { register(comm, "handle", handle) }
    }

    fn ncclCommDeregister(comm: Handle, _handle: Handle) {
        COMMS.get(comm).map(drop)
    }

    fn ncclCommWindowRegister(
        comm: Handle, _buff: *mut c_void, _size: usize, win: *mut Handle, _winFlags: c_int,
    ) {
        // SAFETY: `win` is null or writable.
        unsafe { register(comm, "win", win) }
    }

    fn ncclCommWindowDeregister(comm: Handle, _win: Handle) {
        COMMS.get(comm).map(drop)
    }

    /// This waits for the communicator's calls, and frees nothing.
    fn ncclCommSuspend(comm: Handle, flags: c_int) {
        let comm = Ready::of(comm)?;
        if flags & SUSPEND_MEM != 0 {
            comm.state.check_open()?;
            comm.synchronize()?;
            comm.state.set(Flag::Suspended);
        }
        Ok(())
    }

    fn ncclCommResume(comm: Handle) {
        let was_suspended = Ready::of(comm)?.state.clear(Flag::Suspended);
        was_suspended.then_some(()).ok_or_else(|| CError::usage("the communicator is not suspended"))
    }

    fn ncclCommMemStats(comm: Handle, stat: c_int, value: *mut u64) {
        // SAFETY: `value` is null or writable.
        unsafe { write_result("value", value, || statistic(comm, stat)) }
    }
}
