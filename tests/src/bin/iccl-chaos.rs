//! Kills, stops or cuts off a random rank at a random moment of a random operation, round after round.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use clap::Parser;
use comm::{Communicator, Config, HostBuffer, ReduceOp, op};
use fastrand::Rng;
use iccl_tests::{Hosts, Job, Rig, probe};
use rustix::process::Signal;

/// Every survivor must end by itself with an error that names the victim, with no wrong result and
/// nothing left open.
#[derive(Parser)]
struct Arguments {
    /// The seed of the first round; each round has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many rounds to run
    #[arg(long, default_value_t = 1000)]
    rounds: u64,
    /// How many rounds run at once
    #[arg(long, default_value_t = 4)]
    jobs: usize,
    /// Also run on several hosts, and cut them off. This needs root
    #[arg(long)]
    hosts: bool,
    /// Be a rank of the round with this seed
    #[arg(long, hide = true)]
    rank_of: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop,
    CutOff,
}

fn main() {
    let Arguments { seed, rounds, jobs, hosts, rank_of } = Arguments::parse();
    if let Some(seed) = rank_of {
        return be_a_rank(seed);
    }
    let next = AtomicU64::new(seed);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        seeds.take_while(|&next| next < seed + rounds).for_each(|seed| round(seed, hosts));
    };
    thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));
    println!("{rounds} rounds passed");
}

fn round(seed: u64, has_hosts: bool) {
    let mut rng = Rng::with_seed(seed).fork();
    let size = rng.usize(2..=5);
    let (victim, hosts) = (rng.usize(..size), rng.usize(2..=size.min(3)));
    let rig = match rng.usize(..2 + usize::from(has_hosts)) {
        0 => Rig::Shm,
        1 => Rig::Tcp,
        _ => Rig::Hosts(Hosts::new(hosts as u8)),
    };
    let faults = [Fault::Kill, Fault::Kill, Fault::Stop, Fault::CutOff, Fault::CutOff];
    let fault = faults[rng.usize(..if matches!(rig, Rig::Hosts(_)) { 5 } else { 3 })];

    let program =
        [env::current_exe().expect("a path").into_os_string(), format!("--rank-of={seed}").into()];
    let timeout = if fault == Fault::Kill { "3600" } else { "2" };
    let mut running = rig.start(&Job::new(size, program).env("INFINICCL_TIMEOUT", timeout));
    (0..size).for_each(|rank| _ = running.wait_for_output(rank, "running"));
    thread::sleep(Duration::from_micros(rng.u64(..20_000)));
    match (fault, &rig) {
        (Fault::CutOff, Rig::Hosts(rig)) => rig.cut_off(victim % hosts),
        (Fault::Stop, _) => running.signal(victim, Signal::STOP),
        _ => running.signal(victim, Signal::KILL),
    }

    let is_lost =
        |rank: usize| rank == victim || (fault == Fault::CutOff && rank % hosts == victim % hosts);
    (0..size).filter(|&rank| rank != victim).for_each(|rank| running.wait_for_end(rank));
    // A rank that wakes up in a failed job has to end by itself too.
    running.signal(victim, Signal::CONT);
    let outcome = running.wait();
    for (rank, ending) in outcome.ranks.iter().enumerate() {
        let culprit =
            ending.output.split_once("culprit ").and_then(|(_, rest)| rest[..1].parse().ok());
        let is_right = match is_lost(rank) {
            true => fault == Fault::Kill || ending.status.success(),
            false => ending.status.success() && culprit.is_some_and(is_lost),
        };
        assert!(
            is_right,
            "--seed {seed}: {fault:?} rank {victim}, and rank {rank} got it wrong\n{outcome}"
        );
    }
}

fn be_a_rank(seed: u64) {
    let mut buffers = [(); 2].map(|()| HostBuffer::zeroed(5 << 18).expect("memory"));
    let held = || (probe::count("fd"), probe::count("task"));
    let before = held();
    let patient = Config::new().timeout(Duration::from_secs(60)).world().expect("a world");
    patient.barrier().expect("a barrier");
    let world = Communicator::world().expect("a world");
    drop(patient);
    println!("running");

    let (mut rng, mut private) = (Rng::with_seed(seed), vec![0; 5 << 18]);
    let [shared, output] = &mut buffers;
    let mut step =
        || call(&world, if rng.bool() { shared } else { &mut private }, output, &mut rng);
    let error = std::iter::repeat_with(&mut step).find_map(Result::err).expect("there is no end");
    println!("{error}; culprit {}", error.culprit().expect("somebody is to blame"));
    drop(world);
    // The root of a meeting ends just after its ranks have left.
    (0..500)
        .take_while(|_| held() != before)
        .for_each(|_| thread::sleep(Duration::from_millis(10)));
    assert_eq!(held(), before, "descriptors and threads");
}

/// Makes a random call, and panics if it succeeds with a wrong result.
fn call(
    world: &Communicator,
    input: &mut [u32],
    output: &mut [u32],
    rng: &mut Rng,
) -> comm::Result<()> {
    let (rank, size, salt) = (world.rank(), world.size(), rng.u32(..1 << 20));
    let (count, root) = (1 << rng.usize(..=18), rng.usize(..size));
    let value = |rank: usize, at: usize| salt + (rank * 1000 + at % 997) as u32;
    let sum = |at: usize| (0..size).map(|rank| value(rank, at)).sum();
    let (input, output) = (&mut input[..size * count], &mut output[..size * count]);
    input.iter_mut().enumerate().for_each(|(at, element)| *element = value(rank, at));
    let (block, left) = (&input[..count], (rank + size - 1) % size);
    let check = |found: &[u32], expected: &dyn Fn(usize) -> u32| {
        assert!(found.iter().enumerate().all(|(at, &it)| it == expected(at)), "a wrong result");
    };
    let gathered = |at: usize| value(at / count, at % count);
    let if_root = if rank == root { size * count } else { 0 };

    match rng.usize(..10) {
        0 => world.all_reduce(input, output, ReduceOp::Sum).map(|()| check(output, &sum)),
        1 => world
            .reduce(input, output, ReduceOp::Sum, root)
            .map(|()| check(&output[..if_root], &sum)),
        2 => world.broadcast(input, output, root).map(|()| check(output, &|at| value(root, at))),
        3 => world.all_gather(block, output).map(|()| check(output, &gathered)),
        4 => world.gather(block, output, root).map(|()| check(&output[..if_root], &gathered)),
        5 => world
            .scatter(input, &mut output[..count], root)
            .map(|()| check(&output[..count], &|at| value(root, rank * count + at))),
        6 => world
            .reduce_scatter(input, &mut output[..count], ReduceOp::Sum)
            .map(|()| check(&output[..count], &|at| sum(rank * count + at))),
        7 => world
            .all_to_all(input, output)
            .map(|()| check(output, &|at| value(at / count, rank * count + at % count))),
        8 => {
            let mut group = world.group();
            group.add(op::send(&*input, (rank + 1) % size, 0))?;
            group.add(op::recv(&mut *output, left, 0))?;
            group.run().map(|_| check(output, &|at| value(left, at)))
        }
        _ => world.start(op::barrier())?.wait().map_err(Into::into),
    }
}
