//! The processes that the launcher started.

use std::ffi::{c_char, c_int};
use std::sync::{Mutex, MutexGuard};

use comm::World;
use iccl_core::lock;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{Outcome, entry, init_logging};

use crate::infinicclResult_t;

/// Set from `infinicclInit` to `infinicclFinalize`.
static WORLD: Mutex<Option<World>> = Mutex::new(None);

fn joined() -> MutexGuard<'static, Option<World>> {
    lock(&WORLD)
}

// InfiniCCL lets a program that has initialised MPI itself skip `infinicclInit`, so every call
// that needs the world joins it.
pub(crate) fn join() -> Outcome<World> {
    init_logging()?;
    let mut joined = joined();
    let world = joined.clone().map_or_else(World::detect, Ok)?;
    Ok(joined.insert(world).clone())
}

/// Initialises the library in a process that a launcher, such as `icclrun`, `mpirun` or `srun`, has
/// started. Those processes are called the world. Without a launcher, the world has one rank. The
/// arguments are not changed, and may be null. A second call does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclInit(
    argc: *mut c_int,
    argv: *mut *mut *mut c_char,
) -> infinicclResult_t {
    _ = (argc, argv);
    entry("infinicclInit", || join().map(drop))
}

/// Leaves the world, without waiting for any rank. Destroy its communicators first.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclFinalize() -> infinicclResult_t {
    entry("infinicclFinalize", || {
        *joined() = None;
        Ok(())
    })
}

/// Returns this process's rank within the world in `*rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGetRank(rank: *mut c_int) -> infinicclResult_t {
    // SAFETY: the header requires `rank` to be null or writable.
    entry("infinicclGetRank", || unsafe {
        write_result("rank", rank, || Ok(join()?.rank() as c_int))
    })
}

/// Returns the number of processes of the world in `*size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGetSize(size: *mut c_int) -> infinicclResult_t {
    // SAFETY: the header requires `size` to be null or writable.
    entry("infinicclGetSize", || unsafe {
        write_result("size", size, || Ok(join()?.size() as c_int))
    })
}
