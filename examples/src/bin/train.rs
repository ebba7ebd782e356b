//! Data-parallel training of a linear model.
//!
//! Each rank has its own samples and a copy of the weights. In each step the ranks average their
//! gradients. The average has the same bits on every rank, so the copies never drift apart.

use std::array;

use comm::{Communicator, ReduceOp};
use fastrand::Rng;

const FEATURES: usize = 16;
const SAMPLES_PER_RANK: usize = 256;
const STEPS: usize = 100;
const LEARNING_RATE: f32 = 0.1;

type Vector = [f32; FEATURES];

struct Sample {
    features: Vector,
    target: f32,
}

fn main() -> comm::Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());

    let truth = random_vector(&mut Rng::with_seed(0));
    let mut random = Rng::with_seed(1 + rank as u64);
    let samples: Vec<_> = (0..SAMPLES_PER_RANK).map(|_| sample(&truth, &mut random)).collect();

    // Everybody starts from rank 0's guess.
    let mut weights = random_vector(&mut random);
    world.broadcast_in_place(&mut weights, 0)?;

    let mut losses = Vec::new();
    for step in 0..STEPS {
        let (loss, mut gradient) = loss_and_gradient(&weights, &samples);
        let mut loss = [loss];
        world.all_reduce_in_place(&mut gradient, ReduceOp::Avg)?;
        world.all_reduce_in_place(&mut loss, ReduceOp::Avg)?;
        for (weight, slope) in weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * slope;
        }

        losses.push(loss[0]);
        if rank == 0 && (step % 20 == 0 || step == STEPS - 1) {
            println!("step {step:2}: loss {:.6}", loss[0]);
        }
    }
    assert!(losses[STEPS - 1] < losses[0] / 100.0, "the loss did not fall: {losses:?}");

    let bits = weights.map(f32::to_bits);
    let mut copies = vec![[0; FEATURES]; size];
    world.all_gather(&bits, copies.as_flattened_mut())?;
    assert!(copies.iter().all(|copy| *copy == bits), "the weights differ between ranks");

    if rank == 0 {
        println!("rank {rank} of {size}: the weights have the same bits on every rank");
    }
    Ok(())
}

/// The mean squared error on `samples`, and its derivative by each weight.
fn loss_and_gradient(weights: &Vector, samples: &[Sample]) -> (f32, Vector) {
    let share = 1.0 / samples.len() as f32;
    let (mut loss, mut gradient) = (0.0, [0.0; FEATURES]);
    for Sample { features, target } in samples {
        let error = dot(weights, features) - target;
        loss += share * error * error;
        for (slope, feature) in gradient.iter_mut().zip(features) {
            *slope += share * 2.0 * error * feature;
        }
    }
    (loss, gradient)
}

fn sample(truth: &Vector, random: &mut Rng) -> Sample {
    let features = random_vector(random);
    let noise = 0.1 * (random.f32() - 0.5);
    Sample { features, target: dot(truth, &features) + noise }
}

fn random_vector(random: &mut Rng) -> Vector {
    array::from_fn(|_| 2.0 * random.f32() - 1.0)
}

fn dot(a: &Vector, b: &Vector) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
