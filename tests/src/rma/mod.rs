//! The guarantees of one-sided operations, as checks that every rank of a communicator runs.

mod operations;
mod order;

use comm::Communicator;
pub use operations::*;
pub use order::*;

/// Panics unless everything holds.
pub fn check_all(comm: &Communicator) {
    check_operations(comm);
    check_order(comm);
}

fn right(comm: &Communicator) -> usize {
    (comm.rank() + 1) % comm.size()
}

fn left(comm: &Communicator) -> usize {
    (comm.rank() + comm.size() - 1) % comm.size()
}

/// Bytes that differ from those of other salts, and from themselves shifted.
fn pattern(salt: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(salt as u64).fill(&mut bytes);
    bytes
}
