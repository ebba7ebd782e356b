//! Sums each layer's gradient over the ranks while the next layer's is being computed.

use comm::{Communicator, DeviceBuffer, ReduceOp, op};

const LAYERS: usize = 8;

fn gradient(layer: usize, rank: usize) -> Vec<f32> {
    vec![(layer + rank) as f32; 50_000]
}

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size, device) = (world.rank(), world.size(), world.device());

    // A request owns its buffer, so nothing can touch the buffer while the call is in flight.
    let mut requests = Vec::new();
    for layer in 0..LAYERS {
        let gradient = DeviceBuffer::from_slice(device, &gradient(layer, rank))?;
        requests.push(world.start(op::all_reduce_in_place(gradient, ReduceOp::Sum))?);
    }

    for (layer, request) in requests.into_iter().enumerate() {
        let sum = request.wait()?.to_vec()?;
        let expected = (0..size).map(|rank| layer + rank).sum::<usize>() as f32;
        assert!(sum.iter().all(|&element| element == expected));
    }
    println!("rank {rank} of {size}: summed {LAYERS} layers");
    Ok(())
}
