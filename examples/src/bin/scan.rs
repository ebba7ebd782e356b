//! Each rank has a shard of a vocabulary. A scan tells it where that shard starts, and a maximum with
//! its index then picks the token with the greatest logit.

use comm::{Communicator, Indexed, ReduceOp, bf16};

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    // The shards differ in length, so a rank's first token is the number of tokens before it.
    let (tokens, mut first) = ([100 + rank as i32], [0]);
    world.exclusive_scan(&tokens, &mut first, ReduceOp::Sum)?;
    let shard = first[0]..first[0] + tokens[0];

    // The logits peak at the token 70 * size.
    let peak = 70 * size as i32;
    let logits = shard.clone().map(|token| (token, bf16::from_f32(-(token - peak).abs() as f32)));
    let candidates = logits.map(|(index, logit)| Indexed { value: logit.to_f32(), index });
    let mut best = [candidates.max_by(|a, b| a.value.total_cmp(&b.value)).unwrap_or_default()];
    world.all_reduce_in_place(&mut best, ReduceOp::Max)?;

    assert_eq!(best[0].index, peak);
    println!("rank {rank} of {size}: has the tokens {shard:?}, and the next one is {peak}");
    Ok(())
}
