//! Seeded cases of expert parallelism and of the counted all-to-all, with naive references.

mod calls;
mod case;
mod counted;
mod reference;

use comm::experts::{CountedAllToAll, ExpertGroup};
use comm::{Communicator, Stream};

pub use self::case::Case;
pub use self::counted::Swap;
pub use self::reference::Batch;
use crate::conformance::Failure;

/// Runs the case of `seed`, with two plans in flight, and compares the bits with the reference's.
pub fn check(comm: &Communicator, seed: u64) -> Result<(), Failure> {
    let case = Case::new(seed, comm.size());
    let run = || -> Result<(), Failure> {
        let (mut group, stream) = (ExpertGroup::new(comm, case.config())?, Stream::default());
        let mut plans = [group.plan(case.layer())?, group.plan(case.layer())?];
        for steps in case.batches(comm.rank()).chunks(2) {
            let mut in_flight = Vec::new();
            for (batch, plan) in steps.iter().zip(&mut plans) {
                let arrays = batch.arrays(comm.device())?;
                batch.prepare(&mut group, plan, &arrays, stream)?;
                in_flight.push((batch, plan, arrays));
            }
            for (batch, plan, arrays) in in_flight {
                batch.transfer(&mut group, plan, &arrays, stream)?;
                comm.synchronize()?;
                arrays.expect(&batch.expected())?;
            }
        }
        let mut exchange = CountedAllToAll::new(comm, Swap::MAX_BYTES)?;
        for turn in 0..3 {
            let swap = Swap::new(comm, seed, turn);
            let arrays = swap.arrays(comm.device())?;
            swap.queue(&mut exchange, &arrays, stream)?;
            comm.synchronize()?;
            arrays.expect(&swap.expected())?;
        }
        Ok(())
    };
    run().map_err(|error| format!("rank {}, {case:?}: {error}", comm.rank()).into())
}
