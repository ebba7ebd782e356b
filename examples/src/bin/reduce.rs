//! Each rank counts some numbers into a histogram, and rank 0 gets the total.

use comm::{Communicator, ReduceOp};

const ROOT: usize = 0;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    let mut histogram = [0_u64; 10];
    for number in (rank..1000).step_by(size) {
        histogram[number % 10] += 1;
    }

    // Only the root needs an output.
    let mut total = vec![0; if rank == ROOT { histogram.len() } else { 0 }];
    world.reduce(&histogram, &mut total, ReduceOp::Sum, ROOT)?;

    if rank == ROOT {
        assert_eq!(total, [100; 10]);
        println!("rank {rank} of {size}: the last digits of 0 to 999 occur {total:?} times");
    }
    Ok(())
}
