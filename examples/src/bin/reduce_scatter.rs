//! The ranks add up their gradients, and each keeps only the shard that it is in charge of.

use comm::{Communicator, ReduceOp};

const SHARD: usize = 3;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    let gradient: Vec<_> = (0..size * SHARD).map(|index| (index + rank) as f64).collect();
    let mut shard = [f64::NAN; SHARD];
    world.reduce_scatter(&gradient, &mut shard, ReduceOp::Sum)?;

    for (index, sum) in (rank * SHARD..).zip(shard) {
        assert_eq!(sum, (0..size).map(|rank| (index + rank) as f64).sum());
    }
    println!("rank {rank} of {size}: my shard of the sum is {shard:?}");
    Ok(())
}
