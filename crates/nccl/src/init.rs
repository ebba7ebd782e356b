//! Creating a communicator from a unique id.

use std::ffi::c_int;
use std::sync::Once;
use std::time::Duration;
use std::{ptr, slice};

use comm::{Config, UniqueId};
use iccl_core::settings::Env;
use iccl_ffi::arguments::{list, non_null, unsigned, write_result};
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::handles::Handle;
use iccl_ffi::ranks::rank_and_size;
use iccl_ffi::recording;

use crate::config::{self, Header};
use crate::export::export;
use crate::result::Progress;
use crate::state::COMMS;
use crate::{group, jobs, set_up};

/// An `ncclUniqueId`. It has the bytes of ours, so ranks on `libinfiniccl` can join too.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawId(pub [u8; UniqueId::BYTES]);

impl RawId {
    pub(crate) fn parse(&self) -> Outcome<UniqueId> {
        Ok(UniqueId::from_bytes(&self.0)?)
    }
}

/// Returns the options that make a communicator behave as NCCL's do, on this thread's device.
pub(crate) fn options() -> Outcome<Config> {
    set_up()?;
    let mut config = Config::new().order_host_memory().hold_poisoned_integers(explain_held_stream);
    // NCCL waits for as long as it takes, and its clients keep deadlines of their own.
    if Env::process().get("INFINICCL_TIMEOUT").is_none() {
        config = config.timeout(Duration::MAX);
    }
    Ok(config.current_device()?)
}

/// NCCL's clients do not expect a failed call to end, and would use its integers.
fn explain_held_stream(failure: &comm::Error) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing::warn!("a stream is waiting for ncclCommAbort, since {failure}"));
}

/// Submits the job that joins `id` as `rank` of `nranks`.
///
/// # Safety
///
/// As for [`jobs::create`].
pub(crate) unsafe fn join(
    handle: (&str, *mut Handle),
    id: UniqueId,
    (rank, nranks): (c_int, c_int),
    options: Config,
    is_non_blocking: bool,
) -> Outcome<Progress> {
    let (rank, size) = rank_and_size(rank, nranks)?;
    // SAFETY: the caller keeps `handle` writable.
    unsafe {
        jobs::create(handle, is_non_blocking, None, move || Ok(options.join(&id, rank, size)?))
    }
}

/// # Safety
///
/// As for [`jobs::create`] and [`config::is_non_blocking`].
pub(crate) unsafe fn init_rank(
    handle: (&str, *mut Handle),
    id: &RawId,
    place: (c_int, c_int),
    config: *const Header,
) -> Outcome<Progress> {
    let options = options()?;
    // SAFETY: the caller keeps `handle` writable and `config` readable.
    unsafe { join(handle, id.parse()?, place, options, config::is_non_blocking(config, false)?) }
}

export! {
    fn ncclGetUniqueId(uniqueId: *mut RawId) {
        let make = || set_up().and_then(|()| Ok(RawId(UniqueId::new()?.to_bytes())));
        // SAFETY: `uniqueId` is null or writable.
        unsafe { write_result("uniqueId", uniqueId, make) }
    }

    fn ncclCommInitRank(comm: *mut Handle, nranks: c_int, id: RawId, rank: c_int) {
        // SAFETY: `comm` is null or writable.
        unsafe { init_rank(("comm", comm), &id, (rank, nranks), ptr::null()) }
    }

    fn ncclCommInitRankConfig(
        comm: *mut Handle, nranks: c_int, id: RawId, rank: c_int, config: *const Header,
    ) {
        // SAFETY: `comm` is null or writable, and `config` is null or as long as it claims.
        unsafe { init_rank(("comm", comm), &id, (rank, nranks), config) }
    }

    /// One root serves any number of ranks, so only the first id is used. The others expire.
    fn ncclCommInitRankScalable(
        newcomm: *mut Handle, nranks: c_int, rank: c_int, nId: c_int, commIds: *const RawId,
        config: *const Header,
    ) {
        if !(1..=nranks).contains(&nId) {
            let problem = format_args!("is {nId}, but must be 1 to `nranks`, which is {nranks}");
            return Err(CError::argument("nId", problem));
        }
        // SAFETY: `commIds` is null or has an id, `newcomm` is null or writable, and `config` is null
        // or as long as it claims.
        unsafe {
            let id = non_null("commIds", commIds)?.read();
            init_rank(("newcomm", newcomm), &id, (rank, nranks), config)
        }
    }

    /// Unlike in NCCL, a device may be listed more than once.
    fn ncclCommInitAll(comms: *mut Handle, ndev: c_int, devlist: *const c_int) {
        let (options, count) = (options()?, unsigned("ndev", ndev)?);
        let devices = if devlist.is_null() {
            Vec::from_iter(0..count)
        } else {
            // SAFETY: `devlist` has `ndev` entries.
            let devlist = unsafe { list("devlist", devlist, count) }?;
            devlist.iter().map(|&index| unsigned("devlist", index)).collect::<Outcome<_>>()?
        };
        // SAFETY: `comms` has room for `ndev` handles, which are made null before they are read.
        let handles = unsafe {
            let first = non_null("comms", comms)?;
            first.write_bytes(0, count);
            slice::from_raw_parts_mut(first.as_ptr(), count)
        };
        let id = UniqueId::new()?;
        recording::open();
        let submitted = (0..).zip(&mut *handles).zip(devices).try_for_each(|((rank, out), index)| {
            let options = options.clone().device_index(index);
            // SAFETY: `out` is a reference.
            unsafe { join(("comms", out), id.clone(), (rank, ndev), options, false) }.map(drop)
        });
        group::end(submitted).inspect_err(|_| {
            for handle in handles {
                _ = COMMS.remove(std::mem::replace(handle, ptr::null_mut()));
            }
        })
    }
}
