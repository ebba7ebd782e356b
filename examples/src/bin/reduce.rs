//! Each rank counts some numbers into a histogram, and rank 0 gets the total.

use comm::{Communicator, DeviceBuffer, ReduceOp};

const ROOT: usize = 0;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size, device) = (world.rank(), world.size(), world.device());

    let mut histogram = [0_u64; 10];
    for number in (rank..1000).step_by(size) {
        histogram[number % 10] += 1;
    }

    let histogram = DeviceBuffer::from_slice(device, &histogram)?;

    // Only the root needs an output.
    let mut total = DeviceBuffer::zeroed(device, if rank == ROOT { histogram.len() } else { 0 })?;
    world.reduce(&histogram, &mut total, ReduceOp::Sum, ROOT)?;
    world.synchronize()?;

    if rank == ROOT {
        let total = total.to_vec()?;
        assert_eq!(total, [100; 10]);
        println!("rank {rank} of {size}: the last digits of 0 to 999 occur {total:?} times");
    }
    Ok(())
}
