//! Creating, querying and destroying communicators.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use comm::{Communicator, Config, UniqueId};
use iccl_ffi::arguments::{Out, non_null, unsigned, write_result};
use iccl_ffi::error::{CError, Outcome, entry};
use iccl_ffi::handles::Table;
use iccl_ffi::ranks::{Shrink, rank_and_size};
use iccl_ffi::recording::{self, group_entry};

use crate::config::{infinicclConfig_t, read_config};
use crate::operators::OPERATORS;
use crate::versioned::Versioned;
use crate::{infinicclResult_t, world};

/// A communicator: one rank's handle on a set of ranks that communicate with each other.
pub type infinicclComm_t = *mut c_void;

/// The size of an `infinicclUniqueId`, in bytes.
pub const INFINICCL_UNIQUE_ID_BYTES: usize = 128;

/// The color of a rank that wants no communicator from `infinicclCommSplit`.
pub const INFINICCL_SPLIT_NOCOLOR: c_int = -1;

/// A flag for `infinicclCommShrink` that leaves the parent communicator unchanged.
pub const INFINICCL_SHRINK_DEFAULT: c_int = 0;

/// A flag for `infinicclCommShrink` that aborts the parent communicator first.
pub const INFINICCL_SHRINK_ABORT: c_int = 1;

/// Identifies a communicator that has yet to be created, and holds the secret with which its ranks
/// authenticate.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct infinicclUniqueId {
    internal: [c_char; INFINICCL_UNIQUE_ID_BYTES],
}

pub(crate) static COMMUNICATORS: Table<Communicator> =
    Table::new(0xC7, "comm", "a communicator that has not been destroyed");

/// Creates one communicator of all the processes that the launcher started. This differs from
/// `ncclCommInitAll`, which creates a communicator for each device. Every rank must call it.
///
/// `devlist` is null, or gives the devices of the first `ndev` ranks on each host. Any other rank
/// uses its local rank modulo the number of devices. A rank that has no device ignores its entry.
/// The rank's device becomes this thread's current device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommInitAll(
    comm: *mut infinicclComm_t,
    ndev: c_int,
    devlist: *const c_int,
) -> infinicclResult_t {
    let connect = || {
        recording::reject_in_group()?;
        let (entries, world) = (unsigned("ndev", ndev)?, world::join()?);
        let (local_rank, mut config) = (world.local_rank().unwrap_or(world.rank()), Config::new());
        if !devlist.is_null() && local_rank < entries {
            // SAFETY: the header requires `devlist` to have this rank's entry. Callers pass the
            // world's size with a list for one node, so no other entry may be read.
            let index = unsafe { non_null("devlist", devlist)?.add(local_rank).read() };
            config = config.device_index(unsigned("devlist", index)?);
        }
        COMMUNICATORS.insert(|| {
            let world = config.world()?;
            world.device().make_current()?;
            Ok(world)
        })
    };
    group_entry("infinicclCommInitAll", || {
        reject_infinicore(comm.addr())?;
        // SAFETY: the header requires `comm` to be null or writable.
        unsafe { write_result("comm", comm, connect) }
    })
}

/// Recognises a program built for InfiniCore, whose `infinicclCommInitAll` takes a device type
/// first. That is a small number where we expect an address.
fn reject_infinicore(first_argument: usize) -> Outcome {
    const FIRST_PAGE: usize = 4096;
    if !(1..FIRST_PAGE).contains(&first_argument) {
        return Ok(());
    }
    let problem = format_args!(
        "is {first_argument}, which is no address: this program seems to be built for InfiniCore's \
         libinfiniccl.so, which has other signatures; put that one first in LD_LIBRARY_PATH"
    );
    Err(CError::argument("comm", problem))
}

/// Creates a new id, which the program passes to every rank by any means. The process that created
/// it must stay alive until all ranks have joined. This does not require `infinicclInit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGetUniqueId(id: *mut infinicclUniqueId) -> infinicclResult_t {
    let make = || {
        iccl_ffi::error::init_logging()?;
        Ok(infinicclUniqueId { internal: bytemuck::cast(UniqueId::new()?.to_bytes()) })
    };
    // SAFETY: the header requires `id` to be null or writable.
    entry("infinicclGetUniqueId", || unsafe { write_result("id", id, make) })
}

/// Creates a communicator of the `nranks` processes or threads that pass the same `id`, in which
/// the caller is `rank`. This does not require `infinicclInit`, and uses the thread's current
/// device. Inside a group, one thread can join as several ranks, and `*comm` is set by the call
/// that ends the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommInitRank(
    comm: *mut infinicclComm_t,
    nranks: c_int,
    id: infinicclUniqueId,
    rank: c_int,
) -> infinicclResult_t {
    // SAFETY: the header requires `comm` to be null, or writable until the join has finished.
    group_entry("infinicclCommInitRank", || unsafe {
        join(Out::new("comm", comm)?, nranks, &id, rank, Config::new())
    })
}

/// Does what `infinicclCommInitRank` does, with options. `config` must not be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommInitRankConfig(
    comm: *mut infinicclComm_t,
    nranks: c_int,
    id: infinicclUniqueId,
    rank: c_int,
    config: *const infinicclConfig_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `comm` to be null, or writable until the join has finished, and
    // `config` to be null or as long as it claims.
    group_entry("infinicclCommInitRankConfig", || unsafe {
        join(Out::new("comm", comm)?, nranks, &id, rank, read_config(config)?)
    })
}

fn join(
    comm: Out<infinicclComm_t>,
    nranks: c_int,
    id: &infinicclUniqueId,
    rank: c_int,
    config: Config,
) -> Outcome {
    iccl_ffi::error::init_logging()?;
    let (rank, size) = rank_and_size(rank, nranks)?;
    let id = UniqueId::from_bytes(bytemuck::bytes_of(&id.internal))?;
    let config = config.current_device()?;
    recording::submit_job(Box::new(move || {
        COMMUNICATORS.insert(|| Ok(config.join(&id, rank, size)?)).map(|handle| comm.set(handle))
    }))
}

/// Creates a communicator of the ranks that pass the same `color`, ordered by `key` and then by
/// their rank in `comm`. Every rank of `comm` must call this. A rank that passes
/// `INFINICCL_SPLIT_NOCOLOR` gets null. The new communicator inherits the options of `comm`, so
/// `config` must be null or set no option.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommSplit(
    comm: infinicclComm_t,
    color: c_int,
    key: c_int,
    newcomm: *mut infinicclComm_t,
    config: *const infinicclConfig_t,
) -> infinicclResult_t {
    let split = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        let color = (color != INFINICCL_SPLIT_NOCOLOR).then(|| unsigned("color", color));
        // SAFETY: the header requires `config` to be null or as long as it claims.
        unsafe { reject_options(config) }?;
        let child = parent.split(color.transpose()?, key.into())?;
        child.map_or(Ok(ptr::null_mut()), |child| COMMUNICATORS.insert(|| Ok(child)))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommSplit", || unsafe { write_result("newcomm", newcomm, split) })
}

/// Does an `infinicclCommSplit` into the ranks of each host, which are those that can share memory.
/// This is `MPI_Comm_split_type` with `MPI_COMM_TYPE_SHARED`. A rank that wants no communicator
/// calls `infinicclCommSplit` with `INFINICCL_SPLIT_NOCOLOR` instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommSplitByHost(
    comm: infinicclComm_t,
    key: c_int,
    newcomm: *mut infinicclComm_t,
    config: *const infinicclConfig_t,
) -> infinicclResult_t {
    let split = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        // SAFETY: the header requires `config` to be null or as long as it claims.
        unsafe { reject_options(config) }?;
        let child = parent.split_by_host(key.into())?;
        COMMUNICATORS.insert(|| Ok(child))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommSplitByHost", || unsafe { write_result("newcomm", newcomm, split) })
}

/// Creates a communicator of the ranks of `comm` that are not in `excludeRanksList`, in the same
/// order. Every remaining rank must call this with the same list. The excluded ranks need not be
/// alive, and this works after a failure.
///
/// With `INFINICCL_SHRINK_ABORT`, `comm` is aborted first, which releases ranks that are still
/// waiting in it. The handle `comm` stays valid. The new communicator inherits its options, so
/// `config` must be null or set no option.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommShrink(
    comm: infinicclComm_t,
    excludeRanksList: *const c_int,
    excludeRanksCount: c_int,
    newcomm: *mut infinicclComm_t,
    config: *const infinicclConfig_t,
    shrinkFlags: c_int,
) -> infinicclResult_t {
    let shrink = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        // SAFETY: the header requires `config` to be null or as long as it claims, and the list to
        // have `excludeRanksCount` entries.
        let Shrink { excluded, aborts_parent } = unsafe {
            reject_options(config)?;
            Shrink::read(&parent, excludeRanksList, excludeRanksCount, shrinkFlags)?
        };
        if aborts_parent {
            parent.abort();
        }
        COMMUNICATORS.insert(|| Ok(parent.shrink(&excluded)?))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommShrink", || unsafe { write_result("newcomm", newcomm, shrink) })
}

/// Rejects a config that sets any option, since a communicator inherits those of its parent.
///
/// # Safety
///
/// As for [`Versioned::read`].
unsafe fn reject_options(config: *const infinicclConfig_t) -> Outcome {
    // SAFETY: the caller passes a `config` with as many readable bytes as it claims.
    let read = || unsafe { infinicclConfig_t::read("config", config) };
    let Some(options) = (!config.is_null()).then(read).transpose()? else { return Ok(()) };
    let set = [
        ("timeout_seconds", options.timeout_seconds != 0.0),
        ("host_only", options.host_only != 0),
        ("reproducible", options.reproducible != 0),
    ];
    set.into_iter().find(|option| option.1).map_or(Ok(()), |(name, _)| {
        let message = format_args!("`config->{name}` must be 0: the parent's option carries over");
        Err(CError::new(infinicclResult_t::NOT_SUPPORTED, message))
    })
}

/// Returns the number of ranks of `comm` in `*count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommCount(
    comm: infinicclComm_t,
    count: *mut c_int,
) -> infinicclResult_t {
    let size = || Ok(COMMUNICATORS.get(comm)?.size() as c_int);
    // SAFETY: the header requires `count` to be null or writable.
    entry("infinicclCommCount", || unsafe { write_result("count", count, size) })
}

/// Returns this rank's number within `comm` in `*rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommUserRank(
    comm: infinicclComm_t,
    rank: *mut c_int,
) -> infinicclResult_t {
    let own = || Ok(COMMUNICATORS.get(comm)?.rank() as c_int);
    // SAFETY: the header requires `rank` to be null or writable.
    entry("infinicclCommUserRank", || unsafe { write_result("rank", rank, own) })
}

/// Returns in `*device` the number of this rank's device in its vendor's runtime, or -1 if the rank
/// has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommDevice(
    comm: infinicclComm_t,
    device: *mut c_int,
) -> infinicclResult_t {
    let index = || Ok(COMMUNICATORS.get(comm)?.device().index().map_or(-1, |index| index as c_int));
    // SAFETY: the header requires `device` to be null or writable.
    entry("infinicclCommDevice", || unsafe { write_result("device", device, index) })
}

/// Blocks until all calls of `comm` on device memory have completed on their streams, and returns
/// the communicator's first failure, if any.
///
/// A call that fails fills its outputs with 0xFF bytes before its stream continues, which is NaN in
/// every floating-point type. Integers have no NaN, so a program that synchronizes a stream by
/// itself must check `infinicclCommGetAsyncError` before it trusts an integer result.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclCommSynchronize(comm: infinicclComm_t) -> infinicclResult_t {
    entry("infinicclCommSynchronize", || Ok(COMMUNICATORS.get(comm)?.synchronize()?))
}

/// Returns in `*asyncError` the first failure of `comm`, or `infinicclSuccess`, without waiting for
/// any rank. After a failure, `infinicclGetLastError` describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommGetAsyncError(
    comm: infinicclComm_t,
    asyncError: *mut infinicclResult_t,
) -> infinicclResult_t {
    let status = || match COMMUNICATORS.get(comm)?.status() {
        Ok(()) => Ok(infinicclResult_t::SUCCESS),
        Err(error) => Ok(CError::from(error).report()),
    };
    // SAFETY: the header requires `asyncError` to be null or writable.
    entry("infinicclCommGetAsyncError", || unsafe {
        write_result("asyncError", asyncError, status)
    })
}

/// Makes `comm` fail on every rank, without waiting for any of them. Calls that are blocked in
/// other threads return. Unlike in NCCL, the handle stays valid until `infinicclCommDestroy`.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclCommAbort(comm: infinicclComm_t) -> infinicclResult_t {
    entry("infinicclCommAbort", || COMMUNICATORS.get(comm).map(|comm| comm.abort()))
}

/// Destroys the handle. This waits only for calls that are still enqueued on streams. Calls that
/// are running in other threads or as requests run to completion, and the rank leaves the
/// communicator after the last of them.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclCommDestroy(comm: infinicclComm_t) -> infinicclResult_t {
    entry("infinicclCommDestroy", || {
        OPERATORS.destroy_all(comm);
        COMMUNICATORS.remove(comm).map(drop)
    })
}
