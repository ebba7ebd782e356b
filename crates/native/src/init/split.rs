//! The bootstrap for a split, whose out-of-band all-gather runs on the parent communicator.

use std::net::IpAddr;

use bytemuck::Zeroable;
use iccl_bootstrap::{Oob, OobSlot};
use iccl_core::clock::Deadline;
use iccl_core::{ErrorDetail, Result};

type AllGather<'a> = &'a dyn Fn(&OobSlot) -> Result<Vec<OobSlot>>;

/// Some ranks of a parent communicator. Each all-gather spans the whole parent, and serves the
/// other subgroups at the same time.
pub(crate) struct Subgroup<'a> {
    parent_all_gather: AllGather<'a>,
    members: &'a [usize],
    route: Option<IpAddr>,
    allgathers: usize,
}

impl<'a> Subgroup<'a> {
    pub(crate) fn new(
        parent_all_gather: AllGather<'a>,
        members: &'a [usize],
        route: Option<IpAddr>,
    ) -> Self {
        Self { parent_all_gather, members, route, allgathers: 0 }
    }

    /// Takes part in the remaining all-gathers, which only other subgroups need.
    pub(crate) fn finish(mut self, max_allgathers: usize) -> Result<()> {
        let allgathers = self.allgathers;
        if allgathers > max_allgathers {
            let problem =
                format!("a split made {allgathers} all-gathers, and may make {max_allgathers}");
            return Err(ErrorDetail::Internal(problem).into());
        }
        (allgathers..max_allgathers).try_for_each(|_| self.gather(&OobSlot::zeroed()).map(drop))
    }

    fn gather(&mut self, mine: &OobSlot) -> Result<Vec<OobSlot>> {
        self.allgathers += 1;
        let all = (self.parent_all_gather)(mine)?;
        Ok(self.members.iter().map(|&member| all[member]).collect())
    }
}

impl Oob for &mut Subgroup<'_> {
    // The parent has a deadline of its own.
    fn allgather(&mut self, mine: &OobSlot, _: &Deadline) -> Result<Vec<OobSlot>> {
        self.gather(mine)
    }

    fn route(&self) -> Option<IpAddr> {
        self.route
    }
}
