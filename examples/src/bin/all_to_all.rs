//! Transposes a square matrix of which each rank holds one row, and transposes it back in place.

use comm::{Communicator, DeviceBuffer};

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size, device) = (world.rank(), world.size(), world.device());
    let element = |row: usize, column: usize| (row * size + column + 1) as i64;

    let row: Vec<_> = (0..size).map(|column| element(rank, column)).collect();
    let input = DeviceBuffer::from_slice(device, &row)?;
    let mut output = DeviceBuffer::zeroed(device, size)?;
    world.all_to_all(&input, &mut output)?;
    world.synchronize()?;
    let column = output.to_vec()?;
    assert_eq!(column, (0..size).map(|row| element(row, rank)).collect::<Vec<_>>());
    println!("rank {rank} of {size}: my row was {row:?} and my column is {column:?}");

    world.all_to_all_in_place(&mut output)?;
    world.synchronize()?;
    assert_eq!(output.to_vec()?, row);
    Ok(())
}
