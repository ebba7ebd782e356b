//! How the ranks that are left meet, without their communicator's links.

use std::time::{Duration, Instant};

use iccl_bootstrap::{Key, Meeting};
use iccl_core::{Fault, Result};

use crate::connect::Connection;
use crate::switchboard::Service;

/// The meeting of `members` for a communicator's shrink of this `number`, which has this key.
pub(crate) fn meet(
    parent: &Connection,
    members: &[usize],
    (key, number): (Key, u64),
    timeout: Duration,
) -> Result<Meeting<'static>> {
    let (roster, deadline) = (&parent.driver.roster, Instant::now() + timeout);
    let (rank, size) = (members.partition_point(|&member| member < roster.rank), members.len());
    let spans_hosts = members.iter().any(|&member| roster.seat(member).is_none());
    let mut meeting =
        match parent.service.as_ref().map(Service::switchboard).filter(|_| spans_hosts) {
            None => Meeting::on_this_host(key, rank, size),
            Some(switchboard) if rank == 0 => {
                let root = Meeting::open(&key, size, deadline)?;
                switchboard.invite(&members[1..], number, root);
                Meeting::at(root, key, rank, size)
            }
            Some(switchboard) => {
                let root = switchboard.await_invitation(number, deadline).ok_or_else(|| {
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
    let digest = key.derive("members", bytemuck::cast_slice(members)).fingerprint();
    let digests = meeting.swap_cards(Ok(digest), deadline)?;
    let Some(odd) = digests.iter().position(|other| *other != digests[0]) else {
        return Ok(meeting);
    };
    let claims = format!("new ranks 0 and {odd} leave out different ones");
    Err(Fault::Disagreement { subject: "which ranks are left".into(), rank: members[odd], claims }
        .into())
}
