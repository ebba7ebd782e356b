//! Members, and the growing and merging of jobs.

use std::ffi::{c_char, c_int, c_void};
use std::slice;

use comm::{Config, Member, MemberHandle};
use iccl_ffi::arguments::{non_null, unsigned, write_result};
use iccl_ffi::error::{CError, Outcome, entry, init_logging};
use iccl_ffi::handles::Table;
use iccl_ffi::recording::{self, group_entry};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::config::{infinicclConfig_t, read_config};
use crate::infinicclResult_t;

/// A member: a process's place in one communicator after another, whoever the other ranks are.
pub type infinicclMember_t = *mut c_void;

/// The size of an `infinicclMemberHandle`, in bytes.
pub const INFINICCL_MEMBER_HANDLE_BYTES: usize = 400;

const _: () = assert!(2 * MemberHandle::BYTES < INFINICCL_MEMBER_HANDLE_BYTES);

/// The addresses, the identity and the secret of a member. Treat it like a password.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct infinicclMemberHandle {
    /// One word that ends in a NUL, and is the same in Rust and Python. It may be surrounded by
    /// whitespace, so `fgets` can read it.
    pub text: [c_char; INFINICCL_MEMBER_HANDLE_BYTES],
}

static MEMBERS: Table<Member> = Table::new(0xCF, "member", "a member that has not been destroyed");

/// Creates a member, which has a thread and a TCP port until it is destroyed. This does not require
/// `infinicclInit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemberCreate(
    member: *mut infinicclMember_t,
) -> infinicclResult_t {
    let create = || {
        init_logging()?;
        MEMBERS.insert(|| Ok(Member::new()?))
    };
    // SAFETY: the header requires `member` to be null or writable.
    entry("infinicclMemberCreate", || unsafe { write_result("member", member, create) })
}

/// Returns in `*handle` what other processes need in order to connect with `member`. It never
/// changes, and the program passes it to them by any means.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemberGetHandle(
    member: infinicclMember_t,
    handle: *mut infinicclMemberHandle,
) -> infinicclResult_t {
    let get = || {
        let mut text = [0; INFINICCL_MEMBER_HANDLE_BYTES];
        for (to, from) in text.iter_mut().zip(MEMBERS.get(member)?.handle().to_string().bytes()) {
            *to = from as c_char;
        }
        Ok(infinicclMemberHandle { text })
    };
    // SAFETY: the header requires `handle` to be null or writable.
    entry("infinicclMemberGetHandle", || unsafe { write_result("handle", handle, get) })
}

/// Creates a communicator of the `nranks` members in `handles`, in which each one's rank is the
/// place of its handle. It uses the thread's current device. `config` may be null.
///
/// Each of them must call this with the same list and the same `epoch`. A call that differs is never
/// matched with this one, and does not disturb it. Epochs need not ascend, and one may be used
/// again, as after a failure. A member that is late or stopped gets the whole timeout, but one that
/// has exited or been destroyed makes this fail within about a second.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMemberConnect(
    member: infinicclMember_t,
    handles: *const infinicclMemberHandle,
    nranks: c_int,
    epoch: u64,
    comm: *mut infinicclComm_t,
    config: *const infinicclConfig_t,
) -> infinicclResult_t {
    let connect = || {
        recording::reject_in_group()?;
        let (member, size) = (MEMBERS.get(member)?, unsigned("nranks", nranks)?);
        let first = non_null("handles", handles)?.as_ptr();
        // SAFETY: the header requires `handles`, which is not null, to have `nranks` entries.
        let read = |rank| unsafe { read_handle(&format!("handles[{rank}]"), first.add(rank)) };
        let handles: Vec<_> = (0..size).map(read).collect::<Outcome<_>>()?;
        // SAFETY: the header requires `config` to be null or as long as it claims.
        let config = if config.is_null() { Config::new() } else { unsafe { read_config(config) }? };
        COMMUNICATORS.insert(|| Ok(config.connect(&member, &handles, epoch)?))
    };
    // SAFETY: the header requires `comm` to be null or writable.
    group_entry("infinicclMemberConnect", || unsafe { write_result("comm", comm, connect) })
}

/// Destroys the member, once its calls in other threads have returned. Its communicators stay
/// usable.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclMemberDestroy(member: infinicclMember_t) -> infinicclResult_t {
    entry("infinicclMemberDestroy", || MEMBERS.remove(member).map(drop))
}

/// Waits for another job to call `infinicclCommMerge`, and creates a communicator of both. The ranks
/// of `comm` keep their numbers, options and devices, and those of the other job follow.
///
/// Every rank of `comm` must call this. One passes a member whose handle the other job has, and the
/// others pass null. The member can be used again. `comm` stays usable, even if no job comes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommGrow(
    comm: infinicclComm_t,
    member: infinicclMember_t,
    newcomm: *mut infinicclComm_t,
) -> infinicclResult_t {
    let grow = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        let member = (!member.is_null()).then(|| MEMBERS.get(member)).transpose()?;
        COMMUNICATORS.insert(|| Ok(parent.grow(member.as_deref())?))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommGrow", || unsafe { write_result("newcomm", newcomm, grow) })
}

/// Joins the job that calls `infinicclCommGrow` with the member of `handle`, and creates the
/// communicator of both. Every rank of `comm` must call this, and all but one may pass null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclCommMerge(
    comm: infinicclComm_t,
    handle: *const infinicclMemberHandle,
    newcomm: *mut infinicclComm_t,
) -> infinicclResult_t {
    let merge = || {
        recording::reject_in_group()?;
        let parent = COMMUNICATORS.get(comm)?;
        // SAFETY: the header requires `handle` to be readable, since it is not null.
        let read = || unsafe { read_handle("handle", handle) };
        let handle = (!handle.is_null()).then(read).transpose()?;
        COMMUNICATORS.insert(|| Ok(parent.merge(handle.as_ref())?))
    };
    // SAFETY: the header requires `newcomm` to be null or writable.
    group_entry("infinicclCommMerge", || unsafe { write_result("newcomm", newcomm, merge) })
}

/// # Safety
///
/// `handle` is readable, and initialised up to its first NUL or else in full.
unsafe fn read_handle(name: &str, handle: *const infinicclMemberHandle) -> Outcome<MemberHandle> {
    let first = handle.cast::<u8>();
    // SAFETY: the search stays within the struct, and ends at the first NUL.
    let len = (0..INFINICCL_MEMBER_HANDLE_BYTES).find(|&at| unsafe { first.add(at).read() } == 0);
    let len = len.ok_or_else(|| CError::argument(name, "is not a handle, which ends in a NUL"))?;
    // SAFETY: the search has just read these bytes.
    let text = String::from_utf8_lossy(unsafe { slice::from_raw_parts(first, len) });
    text.parse().map_err(|error| CError::renamed(&error, name))
}
