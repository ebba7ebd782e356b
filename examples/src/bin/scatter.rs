//! Rank 0 cuts a batch into equal shards, and hands one to each rank.

use comm::Communicator;

const ROOT: usize = 0;
const SHARD: usize = 4;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    // Only the root needs an input.
    let batch = if rank == ROOT { (0..(size * SHARD) as i32).collect() } else { Vec::new() };
    let mut shard = [-1; SHARD];
    world.scatter(&batch, &mut shard, ROOT)?;

    assert_eq!(shard, std::array::from_fn(|index| (rank * SHARD + index) as i32));
    println!("rank {rank} of {size}: my shard is {shard:?}");
    Ok(())
}
