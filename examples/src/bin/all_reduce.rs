//! Every rank gets the sum of all ranks' vectors, and then their maximum in place.

use comm::{Communicator, ReduceOp};

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    let mut mine = vec![(rank + 1) as f32; 100_000];
    let mut sum = vec![0.0; mine.len()];
    world.all_reduce(&mine, &mut sum, ReduceOp::Sum)?;
    assert!(sum.iter().all(|&element| element == (size * (size + 1) / 2) as f32));

    world.all_reduce_in_place(&mut mine, ReduceOp::Max)?;
    assert!(mine.iter().all(|&element| element == size as f32));

    println!("rank {rank} of {size}: the sum is {} and the maximum is {}", sum[0], mine[0]);
    Ok(())
}
