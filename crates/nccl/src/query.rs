//! What a program can ask about the library and a communicator.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;

use bytemuck::{Pod, Zeroable};
use comm::Communicator;
use iccl_ffi::Status;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::{Outcome, entry};
use iccl_ffi::handles::Handle;

use crate::config::Header;
use crate::export::export;
use crate::result::report;
use crate::state::{COMMS, Flag, Ready};
use crate::{NCCL_VERSION, set_up};

/// The fields of an `ncclCommProperties_t`, up to the last that is not zero here. Zero says that
/// there is no device API, multimem, GIN, CFT or one-sided operation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Properties {
    rank: c_int,
    size: c_int,
    device: c_int,
    nvml_device: c_int,
    unsupported: [c_int; 2],
    /// How many sets of ranks there are whose kernels can address each other's memory.
    lsa_teams: c_int,
    more_unsupported: [c_int; 3],
    id: u64,
}

const _: () = assert!(size_of::<Header>() + offset_of!(Properties, id) == 56);

/// An `ncclTeam_t`: every `stride`th rank, `size` in all, among which the caller is `rank`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

impl Team {
    /// No kernel can address another rank's memory, so that team has only the caller.
    const ALONE: Self = Self { size: 1, rank: 0, stride: 1 };

    /// All ranks of `comm`, or none if it is no communicator.
    fn world(comm: Handle) -> Self {
        let mut team = Self { size: 0, rank: 0, stride: 1 };
        entry("ncclTeamWorld", || {
            let comm = Ready::started(comm)?;
            (team.size, team.rank) = (comm.size() as c_int, comm.rank() as c_int);
            Ok(())
        });
        team
    }

    /// Returns the number in `other` of this team's `rank`.
    fn translate(self, rank: c_int, other: Self) -> c_int {
        other.rank.wrapping_add(rank.wrapping_sub(self.rank).wrapping_mul(self.stride))
    }
}

fn device_index(comm: &Communicator) -> c_int {
    comm.device().index().map_or(-1, |index| index as c_int)
}

fn async_error(comm: Handle) -> Outcome<Status> {
    let comm = COMMS.get(comm)?;
    if comm.has_jobs() && (comm.is_non_blocking || comm.communicator().is_err()) {
        return Ok(Status::IN_PROGRESS);
    }
    let status = comm.communicator().and_then(|communicator| {
        // Revoking may have aborted it, but NCCL's clients wait for it to report success.
        if comm.has(Flag::Revoked) { Ok(()) } else { Ok(communicator.status()?) }
    });
    Ok(status.map_or_else(report, |()| Status::SUCCESS))
}

export! {
    fn ncclGetVersion(version: *mut c_int) {
        // A malformed variable is left for a call that depends on it.
        _ = set_up();
        // SAFETY: `version` is null or writable.
        unsafe { write_result("version", version, || Ok(NCCL_VERSION)) }
    }

    fn ncclCommGetAsyncError(comm: Handle, asyncError: *mut Status) {
        // SAFETY: `asyncError` is null or writable.
        unsafe { write_result("asyncError", asyncError, || async_error(comm)) }
    }

    fn ncclCommCount(comm: Handle, count: *mut c_int) {
        // SAFETY: `count` is null or writable.
        unsafe { write_result("count", count, || Ok(Ready::started(comm)?.size() as c_int)) }
    }

    fn ncclCommUserRank(comm: Handle, rank: *mut c_int) {
        // SAFETY: `rank` is null or writable.
        unsafe { write_result("rank", rank, || Ok(Ready::started(comm)?.rank() as c_int)) }
    }

    /// A CPU rank gets -1.
    fn ncclCommCuDevice(comm: Handle, device: *mut c_int) {
        // SAFETY: `device` is null or writable.
        unsafe { write_result("device", device, || Ok(device_index(&*Ready::started(comm)?))) }
    }

    fn ncclCommQueryProperties(comm: Handle, props: *mut Header) {
        let comm = Ready::started(comm)?;
        let known = Properties {
            rank: comm.rank() as c_int,
            size: comm.size() as c_int,
            device: device_index(&comm),
            // We do not load NVML.
            nvml_device: -1,
            lsa_teams: comm.size() as c_int,
            id: comm.id(),
            ..Properties::zeroed()
        };
        // SAFETY: `props` is null or as long as it claims, and no more than that is written.
        unsafe {
            let len = Header::fields_len("props", props)?;
            let fields = props.add(1).cast::<u8>();
            fields.write_bytes(0, len);
            ptr::copy_nonoverlapping((&raw const known).cast(), fields, len.min(size_of_val(&known)));
        }
        Ok(())
    }

    fn ncclTeamWorld(comm: Handle) -> Team { Team::world(comm) }

    /// A rail has one rank of each team whose kernels share memory.
    fn ncclTeamRail(comm: Handle) -> Team { Team::world(comm) }

    fn ncclTeamLsa(_comm: Handle) -> Team { Team::ALONE }

    fn ncclTeamCft(_comm: Handle, _mode: c_int) -> Team { Team::ALONE }

    fn ncclTeamCftMultimem(_comm: Handle) -> Team { Team::ALONE }

    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
        team.translate(rank, Team::world(comm))
    }

    fn ncclTeamRankToLsa(_comm: Handle, team: Team, rank: c_int) -> c_int {
        team.translate(rank, Team::ALONE)
    }
}
