//! Makes all devices enqueue their transfers through vendor libraries in one order.
//!
//! A library runs a communicator's calls in order, and a hardware queue may do so with those of all
//! communicators. So a transfer is enqueued only once it has had the [`Turn`]s of both its devices
//! at the same time. It takes that of the lower [`Place`] first, so waits for turns form no cycle.

use std::sync::Mutex;

use iccl_core::lock;
use iccl_os::process::PerProcess;

use crate::rank::Rank;

/// A process and its device, which are the same in every communicator.
type Place = (u64, u64);

/// The places in this process whose turn is taken.
static TAKEN: PerProcess<Mutex<Vec<Place>>> = PerProcess::new();

/// The right to enqueue a device's next transfer.
pub(super) struct Turn(Place);

impl Turn {
    /// Returns `None` if another transfer has the turn of the device of `rank`.
    pub(super) fn take(rank: &Rank) -> Option<Self> {
        let (place, mut taken) = (place_of(rank.number(), rank), lock(TAKEN.get()));
        (!taken.contains(&place)).then(|| {
            taken.push(place);
            Self(place)
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(TAKEN.get()).retain(|&place| place != self.0);
    }
}

/// Whether `rank` takes its turn before `peer` does.
pub(super) fn goes_first(rank: &Rank, peer: usize) -> bool {
    (place_of(rank.number(), rank), rank.number()) < (place_of(peer, rank), peer)
}

fn place_of(member: usize, rank: &Rank) -> Place {
    (rank.layout.processes[member], rank.layout.identities[member])
}
