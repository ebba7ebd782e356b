//! How the ranks that are left meet, without their communicator's links.

use std::time::{Duration, Instant};

use iccl_bootstrap::{Key, Meeting};
use iccl_core::{Fault, Result};

use crate::connect::Connection;
use crate::switchboard::Service;

/// The meeting of `members` for the shrink that has `key`.
pub(crate) fn meet(
    parent: &Connection,
    members: &[usize],
    key: Key,
    timeout: Duration,
) -> Result<Meeting<'static>> {
    let (roster, deadline) = (&parent.driver.roster, Instant::now() + timeout);
    let (rank, size) = (members.partition_point(|&member| member < roster.rank), members.len());
    let spans_hosts = members.iter().any(|&member| roster.seat(member).is_none());
    let meeting = match parent.service.as_ref().map(Service::switchboard).filter(|_| spans_hosts) {
        None => Meeting::on_this_host(key, rank, size),
        Some(switchboard) if rank == 0 => {
            let root = Meeting::open(&key, size, deadline)?;
            switchboard.invite(&members[1..], key.fingerprint(), root);
            Meeting::at(root, key, rank, size)
        }
        Some(switchboard) => {
            let root =
                switchboard.await_invitation(key.fingerprint(), deadline).ok_or_else(|| {
                    Fault::Timeout {
                        rank: roster.rank,
                        waited: timeout,
                        awaited: format!("rank {}", members[0]),
                        call: "shrink".into(),
                        advice: "check that it is running and leaves out the same ranks".into(),
                        culprit: Some(members[0]),
                    }
                })?;
            Meeting::at(root, key, rank, size)
        }
    };
    Ok(meeting)
}
