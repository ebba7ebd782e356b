//! Communicators that outlive their ranks: recovery, shrink, growth and faults of the network.

mod agreement;
mod chaos;
mod completed;
mod connections;
mod links;
mod members;
mod merge;
mod partitions;
mod shrink;

use std::time::Duration;

use comm::ReduceOp::Sum;
use comm::{Communicator, Config, Error, ErrorKind};
use iccl_tests::raise;

/// With this timeout, a test that passes has not waited for it: the job's limit comes first.
fn world() -> Communicator {
    Config::new().timeout(Duration::from_secs(3600)).world().unwrap()
}

/// Makes checked all-reduces until one fails.
fn until_it_fails(world: &Communicator) -> Error {
    loop {
        let mut sum = [1_u64];
        match world.all_reduce_in_place(&mut sum, Sum) {
            Ok(()) => assert_eq!(sum[0], world.size() as u64),
            Err(error) => return error,
        }
    }
}

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, culprit: Option<usize>, phrases: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(culprit.is_none() || error.culprit() == culprit, "{error}");
    assert!(phrases.iter().all(|phrase| error.to_string().contains(phrase)), "{error}");
}

/// Asserts that `comm` consists of the ranks that had the numbers `expected`, in that order.
#[track_caller]
fn assert_members(comm: &Communicator, old_rank: usize, expected: &[usize]) {
    let mut members = vec![0; comm.size()];
    comm.all_gather(&[old_rank as u64], &mut members).unwrap();
    assert!(members.iter().map(|&it| it as usize).eq(expected.iter().copied()), "{members:?}");
}
