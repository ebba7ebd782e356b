//! Limits the descriptors that a process's extra connections take, since no job needs them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

/// Once a process has this many extra connections, each further peer gets at most one.
const MANY: usize = 256;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// The right to one extra connection, until this is dropped.
pub(super) struct Permit(());

impl Permit {
    /// A permit for a communicator of `ranks`, if one is left.
    pub(super) fn take(ranks: usize) -> Option<Self> {
        let budget = budget(ranks);
        let is_left = IN_USE.fetch_add(1, Relaxed) < budget;
        Some(Self(())).filter(|_| is_left)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        IN_USE.fetch_sub(1, Relaxed);
    }
}

/// Whether what is left should be spread over the peers, as one connection each.
pub(super) fn is_scarce(ranks: usize) -> bool {
    IN_USE.load(Relaxed) >= MANY.min(budget(ranks) / 2)
}

/// How many extra connections a rank may try to one peer on one lane. All `ranks` may do so at once,
/// and the peer needs a descriptor for each before it can decline it.
pub(super) fn per_peer(ranks: usize) -> usize {
    budget(ranks) / ranks.div_ceil(2)
}

/// A quarter of the descriptors that the first connections to all `ranks` would leave.
fn budget(ranks: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    limit.saturating_sub(2 * ranks) / 4
}
