//! Injects a fault into a random rank at a random moment of a random operation, round after round.
//! With `--recover`, it runs the campaign in `recovery` instead.

mod call;
mod rank;
mod recovery;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use clap::Parser;
use fastrand::Rng;
use iccl_tests::devices::Devices;
use iccl_tests::{Guests, Hosts, Job, Libfabric, Outcome, Rig, fabric};
use rustix::process::Signal;

/// Every survivor must exit by itself with an error that names the victim, and must leak nothing.
/// Each output that it reads must be correct or, on a device, poisoned.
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
    /// Run only on several hosts, whose packets are delayed and lost around the fault. This needs root
    #[arg(long)]
    lossy: bool,
    /// Give the ranks stand-in devices. This needs the feature all-devices
    #[arg(long)]
    devices: bool,
    /// With --devices, take turns among these stand-ins, each alone and mixed with NVIDIA's and MetaX's
    #[arg(long, requires = "devices", value_delimiter = ',')]
    vendors: Vec<String>,
    /// Put the ranks on this host's first NVIDIA GPU, on each path. This needs the feature all-devices
    #[arg(long, conflicts_with = "devices")]
    gpu: bool,
    /// Connect the ranks through this libfabric provider
    #[arg(long)]
    provider: Option<String>,
    /// Run only between two emulated machines, on Soft-RoCE with this libfabric. This needs root
    #[arg(long, conflicts_with_all = ["hosts", "lossy", "devices", "gpu", "provider", "recover"])]
    verbs: Option<Libfabric>,
    /// Keep each job running, with up to three faults in a round, from which its ranks must recover
    #[arg(long, conflicts_with_all = ["rounds", "lossy", "devices", "gpu", "provider"])]
    recover: bool,
    /// With --recover, start no more jobs after this many faults. Each job has the next seed
    #[arg(long, default_value_t = 1000, requires = "recover")]
    faults: usize,
    /// With --recover, the percentage of the faults on several hosts that are partitions, which take seconds
    #[arg(long, default_value_t = 3, requires = "recover", value_parser = clap::value_parser!(u8).range(..=50))]
    partitions: u8,
    /// Run as a rank of the round with this seed
    #[arg(long, hide = true)]
    rank_of: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop,
    Abort,
    Differ,
    CutOff,
}

fn main() {
    let arguments = Arguments::parse();
    let Arguments { seed, rounds, jobs, rank_of, gpu, .. } = arguments;
    match (rank_of, arguments.recover) {
        (Some(seed), false) => return rank::run(seed, gpu),
        (Some(seed), true) => return recovery::rank::run(seed),
        (None, true) => return recovery::run(&arguments),
        (None, false) => {}
    }
    // Cutting the guests off would end the other rounds too.
    let jobs = if arguments.verbs.is_some() { 1 } else { jobs };
    // For each device path: the number of rounds, and of ranks that read poison from a call that
    // had returned success.
    let (next, totals) = (AtomicU64::new(seed), Mutex::new(BTreeMap::<_, [usize; 2]>::new()));
    let guests = arguments.verbs.map(|libfabric| Guests::boot(2).with(libfabric));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for seed in seeds.take_while(|&next| next < seed + rounds) {
            let Outcome { ranks } = round(seed, &arguments, guests.as_ref());
            let path = ranks[0].output.split_once("path: ").map_or("", |(_, rest)| rest);
            let path = String::from_iter(path.chars().take_while(char::is_ascii_alphabetic));
            let silent = ranks.iter().filter(|it| it.output.contains("and 0 returned an error"));
            let mut totals = totals.lock().expect("no thread panics with it");
            let counts = totals.entry(path).or_default();
            *counts = [counts[0] + 1, counts[1] + silent.count()];
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));
    for (path, [rounds, silent]) in totals.into_inner().expect("no thread panics with it") {
        println!(
            "device path {path}: {rounds} rounds, {silent} ranks read poison before any error"
        );
    }
    println!("{rounds} rounds passed");
}

fn round(seed: u64, arguments: &Arguments, guests: Option<&Guests>) -> Outcome {
    let Arguments { hosts: has_hosts, lossy, gpu, ref provider, .. } = *arguments;
    let mut rng = Rng::with_seed(seed).fork();
    let size = rng.usize(2..=if gpu || guests.is_some() { 3 } else { 5 });
    let (victim, hosts) = (rng.usize(..size), rng.usize(2..=size.min(3)));
    let hosts = if guests.is_some() { Guests::COUNT } else { hosts };
    let rig = match rng.usize(..2 + usize::from(has_hosts)) {
        _ if guests.is_some() => Rig::Guests(guests.cloned().expect("there are guests")),
        0 if !lossy => Rig::Shm,
        1 if !lossy && provider.is_none() => Rig::Tcp,
        1 if !lossy && !has_hosts => Rig::Shm,
        _ => Rig::Hosts(Hosts::new(hosts as u8)),
    };
    let has_hosts = matches!(rig, Rig::Hosts(_) | Rig::Guests(_));
    let faults = {
        use Fault::*;
        [Kill, Kill, Stop, Abort, Abort, Differ, CutOff, CutOff]
    };
    let fault = faults[rng.usize(..if has_hosts { 8 } else { 6 })];

    let program = [env::current_exe().expect("a path").into(), format!("--rank-of={seed}").into()];
    let program = Vec::<std::ffi::OsString>::from_iter(
        program.into_iter().chain(gpu.then(|| "--gpu".into())),
    );
    let devices = arguments.devices.then(|| match &arguments.vendors[..] {
        [] => stand_ins(size, lossy, &mut rng),
        vendors => stand_ins_with(&vendors[seed as usize % vendors.len()], size, &mut rng),
    });
    // A vendor library cannot distinguish a node that has died from one that has left.
    let is_noticed = match fault {
        Fault::Kill => !(has_hosts && (gpu || devices.is_some())),
        Fault::Abort | Fault::Differ => true,
        Fault::Stop | Fault::CutOff => false,
    };
    // NCCL takes seconds to start, as does anything under emulation, and TCP takes seconds to
    // recover from an outage.
    let timeout = if guests.is_some() {
        "20"
    } else if gpu {
        "12"
    } else if lossy {
        "8"
    } else {
        "2"
    };
    let job = devices.as_ref().map_or_else(|| Job::new(size, &program), |it| it.job(&program));
    let job = job.env("INFINICCL_TIMEOUT", if is_noticed && !lossy { "3600" } else { timeout });
    let job = match provider {
        Some(provider) => fabric::forced(job, provider),
        None if guests.is_some() => {
            job.env("INFINICCL_TRANSPORT", "shm,ofi").limit(Duration::from_secs(900))
        }
        None => job,
    };
    let mut running = rig.start_with(&job, |rank, command| match &devices {
        Some(devices) => devices.equip(rank, command),
        None if gpu => on_gpu(command, seed, (rank, size), has_hosts),
        None => command,
    });
    (0..size).for_each(|rank| _ = running.wait_for_output(rank, "running"));
    thread::sleep(Duration::from_micros(rng.u64(..if gpu { 1_000_000 } else { 20_000 })));
    let outage = match &rig {
        Rig::Hosts(rig) if lossy => Some((rig, rng.usize(..hosts))),
        _ => None,
    };
    if let Some((rig, host)) = outage {
        (0..hosts).for_each(|host| rig.limit_rate(host, "80mbit", "50ms"));
        rig.cut_off(host);
    }
    match (fault, &rig) {
        (Fault::CutOff, Rig::Hosts(rig)) => rig.cut_off(victim % hosts),
        (Fault::CutOff, Rig::Guests(guests)) => guests.cut_off(),
        (Fault::Stop, _) => rig.signal(&running, victim, Signal::STOP),
        (Fault::Abort, _) => rig.signal(&running, victim, rank::ABORT),
        (Fault::Differ, _) => rig.signal(&running, victim, rank::DIFFER),
        _ => rig.signal(&running, victim, Signal::KILL),
    }
    if let Some((rig, host)) = outage.filter(|it| fault != Fault::CutOff || it.1 != victim % hosts)
    {
        thread::sleep(Duration::from_millis(rng.u64(..900)));
        rig.reconnect(host);
    }

    let is_lost =
        |rank: usize| rank == victim || (fault == Fault::CutOff && rank % hosts == victim % hosts);
    (0..size).filter(|&rank| rank != victim).for_each(|rank| running.wait_for_end(rank));
    // A rank that resumes in a failed job must also exit by itself.
    rig.signal(&running, victim, Signal::CONT);
    let outcome = running.wait();
    if let (Fault::CutOff, Rig::Guests(guests)) = (fault, &rig) {
        guests.reconnect();
    }
    for (rank, ending) in outcome.ranks.iter().enumerate() {
        let culprit =
            ending.output.split_once("culprit ").and_then(|(_, rest)| rest[..1].parse().ok());
        let has_cause = match fault {
            // A rank's failure notices may be lost when it exits. It is then correctly reported as
            // having left.
            _ if lossy => is_lost(rank) || culprit.is_some(),
            Fault::Differ => ending.output.contains("ranks disagree"),
            _ => culprit.is_some_and(|culprit| is_lost(rank) || is_lost(culprit)),
        };
        let is_killed = fault == Fault::Kill && rank == victim;
        assert!(
            is_killed || (ending.status.success() && has_cause),
            "--seed {seed}: {fault:?} rank {victim}, and rank {rank} got it wrong\n{outcome}"
        );
    }
    outcome
}

fn stand_ins(size: usize, is_mixed: bool, rng: &mut Rng) -> Devices {
    let worlds = [
        ["nvidia", "nvidia", "metax", "cpu", "metax"],
        ["metax", "metax", "nvidia", "nvidia", "nvidia"],
        ["rocm", "rocm", "cambricon", "rocm", "cambricon"],
        ["nvidia", "cpu", "metax", "moore", "cpu"],
        ["nvidia"; 5],
        ["rocm"; 5],
        ["nvidia:0"; 5],
    ];
    Devices::of(&worlds[rng.usize(..worlds.len() - usize::from(is_mixed))][..size].join(" "))
}

fn stand_ins_with(vendor: &str, size: usize, rng: &mut Rng) -> Devices {
    let worlds = [
        [vendor; 5],
        [vendor; 5],
        [vendor, vendor, "nvidia", "nvidia", "metax"],
        ["metax", vendor, vendor, "metax", "nvidia"],
        [vendor, "nvidia", "metax", "cpu", vendor],
    ];
    Devices::of(&worlds[rng.usize(..worlds.len())][..size].join(" "))
}

/// Sets the variables of `rank` on `command`, for the device path that `seed` selects.
fn on_gpu(
    mut command: Command,
    seed: u64,
    (rank, size): (usize, usize),
    has_hosts: bool,
) -> Command {
    command.env("INFINICCL_DEVICE", "nvidia:0");
    command.env("NCCL_SOCKET_IFNAME", if has_hosts { "eth0" } else { "lo" });
    match seed % 4 {
        0 if !has_hosts => command.env("INFINICCL_DEVICE_PATH", "ipc"),
        1 => command.env("INFINICCL_DEVICE_PATH", "staged"),
        2 if rank + 1 == size => command.env("INFINICCL_DEVICE", "cpu"),
        // NCCL accepts two ranks on one GPU only if it believes that they are on different nodes.
        _ => command.env("NCCL_HOSTID", format!("rank{rank}")),
    };
    command
}
