//! Kills, stops or cuts off a random rank at a random moment of a random operation, round after round.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use clap::Parser;
use comm::{
    Communicator, Config, DataType, Device, DeviceBuffer, HostBuffer, RawBuffer, ReduceOp, op,
};
use fastrand::Rng;
use iccl_tests::devices::Devices;
use iccl_tests::{Hosts, Job, Rig, fabric, probe};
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
    /// Give the ranks stand-in devices. This needs the feature all-devices
    #[arg(long)]
    devices: bool,
    /// Join the ranks through this provider of libfabric's
    #[arg(long)]
    provider: Option<String>,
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
    let arguments = Arguments::parse();
    let Arguments { seed, rounds, jobs, rank_of, .. } = arguments;
    if let Some(seed) = rank_of {
        return be_a_rank(seed);
    }
    let next = AtomicU64::new(seed);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        seeds.take_while(|&next| next < seed + rounds).for_each(|seed| round(seed, &arguments));
    };
    thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));
    println!("{rounds} rounds passed");
}

fn round(seed: u64, arguments: &Arguments) {
    let Arguments { hosts: has_hosts, devices: has_devices, ref provider, .. } = *arguments;
    let mut rng = Rng::with_seed(seed).fork();
    let size = rng.usize(2..=5);
    let (victim, hosts) = (rng.usize(..size), rng.usize(2..=size.min(3)));
    let rig = match rng.usize(..2 + usize::from(has_hosts)) {
        0 => Rig::Shm,
        1 if provider.is_none() => Rig::Tcp,
        1 if !has_hosts => Rig::Shm,
        _ => Rig::Hosts(Hosts::new(hosts as u8)),
    };
    let faults = [Fault::Kill, Fault::Kill, Fault::Stop, Fault::CutOff, Fault::CutOff];
    let fault = faults[rng.usize(..if matches!(rig, Rig::Hosts(_)) { 5 } else { 3 })];

    let program =
        [env::current_exe().expect("a path").into_os_string(), format!("--rank-of={seed}").into()];
    let devices = has_devices.then(|| {
        let mixed = ["nvidia", "nvidia", "metax", "cpu", "metax"];
        let worlds = [
            ["nvidia"; 5],
            ["nvidia:0"; 5],
            ["rocm"; 5],
            mixed,
            mixed,
            ["nvidia", "cpu", "metax", "moore", "cpu"],
        ];
        Devices::of(&worlds[rng.usize(..worlds.len())][..size].join(" "))
    });
    // A vendor's library does not tell a host that has died from one that has left.
    let is_noticed = fault == Fault::Kill && !(has_devices && matches!(rig, Rig::Hosts(_)));
    let job = devices.as_ref().map_or_else(|| Job::new(size, &program), |it| it.job(&program));
    let job = job.env("INFINICCL_TIMEOUT", if is_noticed { "3600" } else { "2" });
    let job = match provider {
        Some(provider) if matches!(rig, Rig::Hosts(_)) && rng.bool() => {
            fabric::between_hosts(job, provider)
        }
        Some(provider) => fabric::forced(job, provider),
        None => job,
    };
    let mut running = rig.start_with(&job, |rank, command| match &devices {
        Some(devices) => devices.equip(rank, command),
        None => command,
    });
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
    let patiently = Config::new().timeout(Duration::from_secs(60));
    // A runtime keeps the threads that its first use starts.
    DeviceBuffer::<u8>::zeroed(patiently.world().expect("a world").device(), 1).expect("memory");
    thread::sleep(Duration::from_millis(50));
    let before = probe::Holdings::now();
    let patient = patiently.world().expect("a world");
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
    // libfabric's `tcp` never closes a connection that it has not accepted by the time it is closed.
    let callers =
        if env::var_os("FI_PROVIDER").is_some_and(|it| it == "tcp") { world.size() - 1 } else { 0 };
    drop(world);
    before.assert_regained(callers);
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
    let (left, if_root) = ((rank + size - 1) % size, if rank == root { size * count } else { 0 });
    let gathered = |at: usize| value(at / count, at % count);
    let scattered = |at: usize| value(root, rank * count + at);
    let swapped = |at: usize| value(at / count, rank * count + at % count);
    let upload = |it: &[u32]| DeviceBuffer::from_slice(world.device(), it);
    let mut on_device = (world.device() != Device::CPU).then(|| [&*input, &*output].map(upload));
    let addresses = match &mut on_device {
        Some([input, output]) => {
            [input, output].map(|it| it.as_mut().expect("memory").as_mut_ptr())
        }
        None => [input.as_mut_ptr().cast(), output.as_mut_ptr().cast()],
    };
    let [[input, block], [mut whole, mut part]] = addresses.map(|address| {
        // SAFETY: both buffers have `size * count` elements, and outlive the call.
        [size * count, count].map(|len| unsafe { RawBuffer::new(address, len, DataType::U32) })
    });

    let (outcome, len, expected): (_, _, &dyn Fn(usize) -> u32) = match rng.usize(..10) {
        0 => (world.all_reduce(&input, &mut whole, ReduceOp::Sum), size * count, &sum),
        1 => (world.reduce(&input, &mut whole, ReduceOp::Sum, root), if_root, &sum),
        2 => (world.broadcast(&input, &mut whole, root), size * count, &|at| value(root, at)),
        3 => (world.all_gather(&block, &mut whole), size * count, &gathered),
        4 => (world.gather(&block, &mut whole, root), if_root, &gathered),
        5 => (world.scatter(&input, &mut part, root), count, &scattered),
        6 => (world.reduce_scatter(&input, &mut part, ReduceOp::Sum), count, &|at| {
            sum(rank * count + at)
        }),
        7 => (world.all_to_all(&input, &mut whole), size * count, &swapped),
        8 => {
            let mut group = world.group();
            group.add(op::send(input, (rank + 1) % size, 0))?;
            group.add(op::recv(whole, left, 0))?;
            (group.run().map(drop), size * count, &|at| value(left, at))
        }
        _ => return world.start(op::barrier())?.wait().map_err(Into::into),
    };
    outcome?;
    if let Some([_, Ok(on_device)]) = &on_device {
        world.synchronize()?;
        output.copy_from_slice(&on_device.to_vec()?);
    }
    assert!(output[..len].iter().enumerate().all(|(at, &it)| it == expected(at)), "a wrong result");
    Ok(())
}
