//! Every rank gets every rank's list: first their lengths, then the lists, which are uneven.

use comm::{Blocks, Communicator};

fn list_of(rank: usize) -> Vec<u32> {
    vec![rank as u32; rank % 3 + 1]
}

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());
    let mine = list_of(rank);

    let mut lengths = vec![0; size];
    world.all_gather(&[mine.len() as u64], &mut lengths)?;

    let lengths: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
    let blocks = Blocks::packed(&lengths)?;
    let mut all = vec![u32::MAX; blocks.span()];
    world.all_gather_v(&mine, &mut all, &blocks)?;

    assert_eq!(all, (0..size).flat_map(list_of).collect::<Vec<_>>());
    println!("rank {rank} of {size}: the lists are {all:?}");
    Ok(())
}
