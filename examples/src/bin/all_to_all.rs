//! Transposes a square matrix of which each rank holds one row, and transposes it back in place.

use comm::Communicator;

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());
    let element = |row: usize, column: usize| (row * size + column) as i64;

    let row: Vec<_> = (0..size).map(|column| element(rank, column)).collect();
    let mut column = vec![-1; size];
    world.all_to_all(&row, &mut column)?;
    assert_eq!(column, (0..size).map(|row| element(row, rank)).collect::<Vec<_>>());
    println!("rank {rank} of {size}: my row was {row:?} and my column is {column:?}");

    world.all_to_all_in_place(&mut column)?;
    assert_eq!(column, row);
    Ok(())
}
