//! Splits a communicator by host, and at random. The suite runs again on each random part.

use fastrand::Rng;

use super::reference::Nodes;
use super::{Checked, Options, Suite, expect_eq, pick};

/// The maximum number of random cases in each part.
const CASES: usize = 30;

pub(super) fn check(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank) = (suite.comm, suite.comm.rank());
    let colors = [None, Some(0), Some(0), Some(0), Some(0), Some(u32::MAX), Some(u32::MAX)];
    let keys = [i64::MIN, -1, 0, 0, 5, i64::MAX];
    let specs: Vec<_> = (0..comm.size()).map(|_| (pick(&colors, rng), pick(&keys, rng))).collect();
    let (color, key) = specs[rank];
    let part = comm.split(color, key)?;
    expect_eq("having a part", part.is_some(), color.is_some())?;
    let Some(part) = &part else { return Ok(comm.barrier()?) };

    let mut members: Vec<_> = (0..comm.size()).filter(|&other| specs[other].0 == color).collect();
    members.sort_by_key(|&member| (specs[member].1, member));
    let mut gathered = vec![0; part.size()];
    part.all_gather(&[rank as u64], &mut gathered)?;
    expect_eq("the part", gathered, members.iter().map(|&member| member as u64).collect())?;
    expect_eq("the member that has this rank's number", members[part.rank()], rank)?;

    // A call of the parent stays in flight meanwhile, and must not mix with the part's.
    let parent = comm.start(comm::op::barrier())?;
    let cases = Some(suite.options.cases.map_or(CASES, |cases| CASES.min(cases / 4)));
    let options =
        &Options { seed: rng.u64(..), cases, full: false, only: None, ..suite.options.clone() };
    let nodes = Nodes::new(members.iter().map(|&member| suite.nodes.labels[member]).collect());
    Suite { comm: part, options, nodes, depth: suite.depth + 1 }
        .run()
        .map_err(|(_, failure)| format!("among ranks {members:?}, {failure}"))?;
    Ok(parent.wait()?)
}

/// The hosts are those that the library has found, since `--hosts` need only give the same order of
/// reductions.
pub(super) fn by_host(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank) = (suite.comm, suite.comm.rank());
    let keys = Vec::from_iter((0..comm.size()).map(|_| rng.i64(-1..=1)));
    let mut members = comm.topology().local_peers(rank).to_vec();
    members.sort_by_key(|&member| keys[member]);
    let host = comm.split_by_host(keys[rank])?;
    expect_eq("the number of the part's hosts", host.topology().nodes().len(), 1)?;
    expect_eq("the part", host.all_gather_vec(&[rank])?.0, members)
}
