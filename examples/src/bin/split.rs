//! Lays the ranks out in a grid, with a communicator for each row and each column.

use comm::{Communicator, DeviceBuffer, ReduceOp};

const WIDTH: usize = 2;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size, device) = (world.rank(), world.size(), world.device());
    let (y, x) = (rank / WIDTH, rank % WIDTH);

    // Ranks with the same colour end up together. With equal keys they keep their order.
    let row = world.split(Some(y as u32), 0)?.expect("this rank gave a colour");
    let column = world.split(Some(x as u32), 0)?.expect("this rank gave a colour");
    assert_eq!((row.rank(), column.rank()), (x, y));

    let mut members = vec![0; row.size()];
    row.all_gather(&[rank as u32], &mut members)?;
    assert!(members.iter().map(|&it| it as usize).eq((0..size).filter(|it| it / WIDTH == y)));

    let mut sum = DeviceBuffer::from_slice(device, &[rank as u64])?;
    column.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
    column.synchronize()?;
    let sum = sum.to_vec()?;
    assert_eq!(sum[0], (x..size).step_by(WIDTH).sum::<usize>() as u64);

    println!("rank {rank} of {size}: my row is {members:?}, and my column sums to {}", sum[0]);
    Ok(())
}
