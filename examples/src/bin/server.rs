//! An inference server on tokio, in which each rank holds a shard of the vocabulary.
//!
//! Rank 0 serves its clients concurrently, is idle for a while, serves more, and shuts down. An
//! argument sets the communicator's timeout in seconds, and the server is then idle for longer.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use comm::{Communicator, op};
use tokio::task::JoinSet;

const VOCABULARY: u32 = 1000;
const CLIENTS: u32 = 8;
const NEW_TOKENS: usize = 4;

/// The tag that stops a worker. Any other is the number of a client.
const STOP: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    logit: f32,
    token: u32,
}

/// The model. It returns the likeliest token to follow `text` in one of `shards` shards.
fn predict(text: &[u32], shard: usize, shards: usize) -> Candidate {
    let state = text.iter().fold(1, |state, token| (31 * state + token) % VOCABULARY);
    let score = |token| Candidate { logit: ((7 * token + state) % VOCABULARY) as f32, token };
    let tokens = (shard as u32..VOCABULARY).step_by(shards);
    tokens.map(score).fold(Candidate { logit: -1.0, token: 0 }, likelier)
}

fn likelier(a: Candidate, b: Candidate) -> Candidate {
    if b.logit > a.logit { b } else { a }
}

/// Serves one client on rank 0. Its tag keeps its messages apart from those of the other clients.
async fn generate(world: Communicator, client: u32, mut text: Vec<u32>) -> comm::Result<Vec<u32>> {
    for _ in 0..NEW_TOKENS {
        let prompt = Arc::<[u32]>::from(&text[..]);
        for worker in 1..world.size() {
            world.start(op::send(Arc::clone(&prompt), worker, client))?.await?;
        }
        let mut best = predict(&text, 0, world.size());
        for worker in 1..world.size() {
            let [reply] = world.start(op::recv([Candidate::zeroed()], worker, client))?.await?;
            best = likelier(best, reply);
        }
        text.push(best.token);
    }
    Ok(text)
}

/// Answers prompts on the other ranks until it is stopped, and returns their number.
async fn work(world: &Communicator) -> comm::Result<usize> {
    let mut answered = 0;
    loop {
        // The next prompt may be hours away. If rank 0 dies, this still fails.
        let request = world.start(op::recv_vec(Vec::new(), 0, None).timeout(Duration::MAX))?;
        request.done().await;
        let (prompt, receipt) = request.wait_with_receipt()?;
        let client = receipt.envelopes()[0].tag;
        if client == STOP {
            return Ok(answered);
        }
        world.start(op::send([predict(&prompt, world.rank(), world.size())], 0, client))?.await?;
        answered += 1;
    }
}

/// Runs a task for each client, and checks its text against the unsharded model.
async fn serve_clients(world: &Communicator) -> Result<(), Box<dyn Error>> {
    let prompt = |client| Vec::from_iter(client..=2 * client);
    let mut clients: JoinSet<_> =
        (0..CLIENTS).map(|client| generate(world.clone(), client, prompt(client))).collect();
    while let Some(text) = clients.join_next().await {
        let text = text??;
        for end in text.len() - NEW_TOKENS..text.len() {
            assert_eq!(text[end], predict(&text[..end], 0, 1).token);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let world = Communicator::world()?;
    let (rank, size, mut idle) = (world.rank(), world.size(), Duration::from_millis(50));
    if let Some(argument) = std::env::args().nth(1) {
        let seconds = argument.parse().map_err(|_| format!("expected seconds, not {argument}"))?;
        world.set_timeout(Duration::try_from_secs_f64(seconds)?)?;
        idle = world.timeout().mul_f64(1.25);
    }

    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
        if rank > 0 {
            println!("rank {rank} of {size}: answered {} prompts", work(&world).await?);
            return Ok(());
        }
        serve_clients(&world).await?;
        tokio::time::sleep(idle).await;
        serve_clients(&world).await?;
        for worker in 1..size {
            world.start(op::send([0_u32; 0], worker, STOP))?.await?;
        }
        println!("rank 0 of {size}: served {} clients, and was idle for {idle:?}", 2 * CLIENTS);
        Ok(())
    })
}
