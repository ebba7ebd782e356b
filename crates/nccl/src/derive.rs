//! Creating a communicator from another: split, shrink and grow.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use comm::{Communicator, UniqueId};
use iccl_core::lock;
use iccl_ffi::arguments::{Out, unsigned, write_result};
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::handles::Handle;
use iccl_ffi::ranks::Shrink;

use crate::config::{self, Header};
use crate::export::export;
use crate::init::{self, RawId};
use crate::result::Progress;
use crate::state::{Comm, Flag, Ready};
use crate::{close, jobs};

const SPLIT_NOCOLOR: c_int = -1;

/// Returns a communicator of `parent`'s ranks that takes collectives. Revoking may have made the
/// parent's own fail, on any rank.
fn usable(parent: &Comm) -> Outcome<Communicator> {
    let communicator = parent.communicator()?;
    Ok(if parent.has(Flag::Revoked) { communicator.shrink(&[])? } else { communicator.clone() })
}

/// Submits the job in which `derive` makes the child of `parent` that is stored in `newcomm`.
///
/// # Safety
///
/// As for [`jobs::create`] and [`config::is_non_blocking`].
unsafe fn create_child(
    parent: &Ready,
    newcomm: *mut Handle,
    config: *const Header,
    derive: impl FnOnce(&Comm) -> Outcome<Communicator> + Send + 'static,
) -> Outcome<Progress> {
    let state = Arc::clone(&parent.state);
    // SAFETY: the caller keeps `newcomm` writable and `config` readable.
    unsafe {
        let is_non_blocking = config::is_non_blocking(config, state.is_non_blocking)?;
        jobs::create(("newcomm", newcomm), is_non_blocking, Some(&parent.state), move || {
            derive(&state)
        })
    }
}

/// Returns the id of the lowest rank that has one.
fn share_id(parent: &Communicator, own: Option<UniqueId>) -> Outcome<UniqueId> {
    let none = [0; UniqueId::BYTES];
    let mut ids = vec![none; parent.size()];
    parent.all_gather(&own.map_or(none, |id| id.to_bytes()), ids.as_flattened_mut())?;
    let missing = || CError::argument("uniqueId", "is null on every rank, but one must pass it");
    RawId(ids.into_iter().find(|id| *id != none).ok_or_else(missing)?).parse()
}

export! {
    fn ncclCommSplit(
        comm: Handle, color: c_int, key: c_int, newcomm: *mut Handle, config: *const Header,
    ) {
        let parent = Ready::of(comm)?;
        if color == SPLIT_NOCOLOR {
            // SAFETY: `newcomm` is null or writable.
            unsafe { Out::new("newcomm", newcomm) }?.set(ptr::null_mut());
            let take_part = |parent: &Comm| Ok(usable(parent)?.split(None, 0).map(drop)?);
            return jobs::submit_on(&parent.state, take_part);
        }
        // NCCL takes any other number for a color, a negative one too.
        let split = move |parent: &Comm| {
            let child = usable(parent)?.split(Some(color.cast_unsigned()), key.into())?;
            child.ok_or_else(|| CError::usage("the split has left out a rank with a color"))
        };
        // SAFETY: `newcomm` is null or writable, and `config` is null or as long as it claims.
        unsafe { create_child(&parent, newcomm, config, split) }
    }

    fn ncclCommShrink(
        comm: Handle, excludeRanksList: *const c_int, excludeRanksCount: c_int,
        newcomm: *mut Handle, config: *const Header, shrinkFlags: c_int,
    ) {
        let parent = Ready::of(comm)?;
        // SAFETY: the list has that many entries.
        let Shrink { excluded, aborts_parent } =
            unsafe { Shrink::read(&parent, excludeRanksList, excludeRanksCount, shrinkFlags) }?;
        if aborts_parent {
            close::end_calls(&parent.state);
        }
        let shrink = move |parent: &Comm| Ok(parent.communicator()?.shrink(&excluded)?);
        // SAFETY: `newcomm` is null or writable, and `config` is null or as long as it claims.
        unsafe { create_child(&parent, newcomm, config, shrink) }
    }

    fn ncclCommGetUniqueId(comm: Handle, uniqueId: *mut RawId) {
        let make = || {
            let (parent, id) = (Ready::of(comm)?, UniqueId::new()?);
            Ok(RawId(lock(&parent.state.grow_id).insert(id).to_bytes()))
        };
        // SAFETY: `uniqueId` is null or writable.
        unsafe { write_result("uniqueId", uniqueId, make) }
    }

    /// The old ranks learn the id from the one that has it, and then join it as the new ones do.
    fn ncclCommGrow(
        comm: Handle, nRanks: c_int, uniqueId: *const RawId, rank: c_int, newcomm: *mut Handle,
        config: *const Header,
    ) {
        // SAFETY: `uniqueId` is null or readable, and needs no alignment.
        let id = unsafe { uniqueId.as_ref() };
        if comm.is_null() {
            let id = id.ok_or_else(|| CError::argument("uniqueId", "is null, and so is `comm`"))?;
            // SAFETY: `newcomm` is null or writable, and `config` is null or as long as it claims.
            return unsafe { init::init_rank(("newcomm", newcomm), id, (rank, nRanks), config) };
        }
        let (parent, size) = (Ready::of(comm)?, unsigned("nRanks", nRanks)?);
        if rank != -1 {
            return Err(CError::argument("rank", format_args!("is {rank}, but an old rank passes -1")));
        }
        if size <= parent.size() {
            let problem = format_args!("is {size}, but `comm` already has {}", parent.size());
            return Err(CError::argument("nRanks", problem));
        }
        let options = init::options()?.device(parent.device());
        let id = id.map(RawId::parse).transpose()?.or(lock(&parent.state.grow_id).take());
        let grow = move |parent: &Comm| {
            let parent = usable(parent)?;
            Ok(options.join(&share_id(&parent, id)?, parent.rank(), size)?)
        };
        // SAFETY: `newcomm` is null or writable, and `config` is null or as long as it claims.
        unsafe { create_child(&parent, newcomm, config, grow) }
    }
}
