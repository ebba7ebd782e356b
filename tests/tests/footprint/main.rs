//! How much memory, network traffic and other process resources a communicator uses.

mod network_path;
mod workers;

use std::time::Duration;
use std::{fs, thread};

use comm::{Communicator, ReduceOp, UniqueId, op};
use iccl_tests::{Hosts, Job, as_rank, is_full, probe};

fn holds_little_memory(size: usize) {
    let program = as_rank(|| {
        let mut buffer = vec![1_u32; (64 << 20) / 4];
        let before = probe::pss();
        let world = Communicator::world().unwrap();
        world.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap();
        world.all_to_all_in_place(&mut buffer).unwrap();
        assert!(buffer.iter().all(|&sum| sum as usize == world.size()));
        world.barrier().unwrap();
        let mut held = [probe::pss().saturating_sub(before) as f64 / f64::from(1 << 20)];
        world.all_reduce_in_place(&mut held, ReduceOp::Max).unwrap();
        println!("the most that a rank holds is {:.1} MiB", held[0]);
        assert!(held[0] < 16.0);
    });
    print!("{}", Job::new(size, program).run().assert_success().ranks[0].output);
}

#[test]
fn eight_ranks_hold_under_16_mib_each() {
    holds_little_memory(8);
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn sixty_four_ranks_hold_under_16_mib_each() {
    holds_little_memory(64);
}

fn split(world: &Communicator, count: usize) -> Vec<Communicator> {
    (0..count).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect()
}

#[test]
fn two_hundred_communicators_hold_under_75_mib() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let (rank, size) = (world.rank(), world.size());
        let (mut sums, mut heard) = (vec![1_u32; (1 << 20) / 4], vec![1_u32; (1 << 20) / 4]);
        let before = probe::pss();
        let groups = split(&world, 200);
        // In the second round, each has to take its pages again.
        for (number, group) in (0..).zip(groups.iter().chain(&groups)) {
            sums.fill(number);
            group.all_reduce_in_place(&mut sums, ReduceOp::Sum).unwrap();
            let mut ring = group.group();
            ring.add(op::send(&sums, (rank + 1) % size, 0)).unwrap();
            ring.add(op::recv(&mut heard, (rank + size - 1) % size, 0)).unwrap();
            ring.run().unwrap();
            assert!(heard.iter().all(|&sum| sum == number * size as u32));
        }
        let held = probe::pss().saturating_sub(before) >> 20;
        println!("rank {rank} holds {held} MiB");
        assert!(held < 75);
        world.barrier().unwrap();
    });
    for (size, transport) in [(2, "shm"), (3, "shm"), (2, "tcp")] {
        let job = Job::new(size, &program).env("INFINICCL_TRANSPORT", transport);
        let outcome = job.env("INFINICCL_SOCKET_IFNAME", "lo").run();
        print!("{transport}: {}", outcome.assert_success().ranks[0].output);
    }
}

/// How often the threads whose name starts with `prefix` have gone to sleep.
fn sleeps(prefix: &str) -> usize {
    let of_thread = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let field = |name| Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim());
        field("Name:").filter(|name| name.starts_with(prefix))?;
        field("voluntary_ctxt_switches:")?.parse::<usize>().ok()
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(of_thread).sum()
}

#[test]
fn a_call_that_is_waited_for_wakes_few_threads() {
    const GROUPS: usize = 100;
    const STEPS: usize = 10;
    let program = as_rank(|| {
        let groups = split(&Communicator::world().unwrap(), GROUPS);
        let step = || {
            for group in &groups {
                // The receive cannot finish as it is started, whatever the other rank does.
                let receive = group.start(op::recv(vec![0_u8], group.rank(), 0)).unwrap();
                group.send(&[7_u8], group.rank(), 0).unwrap();
                assert_eq!(receive.wait().unwrap(), [7]);
            }
            thread::sleep(Duration::from_millis(40));
        };
        step();
        let before = sleeps("iccl-");
        (0..STEPS).for_each(|_| step());
        let woken = sleeps("iccl-") - before;
        assert!((1..2 * GROUPS * STEPS).contains(&woken), "{woken} wake-ups");
    });
    Job::new(2, program).run().assert_success();
}

#[test]
fn all_communicators_share_one_status_thread_that_sleeps() {
    let program = as_rank(|| {
        let groups = split(&Communicator::world().unwrap(), 10);
        groups.iter().for_each(probe::exercise);
        thread::sleep(Duration::from_millis(300));
        // A thread for each communicator would have gone to sleep ten times.
        let before = sleeps("iccl-status");
        assert!((1..10).contains(&before), "{before} sleeps");
        groups.iter().for_each(probe::exercise);
        thread::sleep(Duration::from_millis(300));
        assert_eq!(sleeps("iccl-status"), before);
    });
    Job::new(2, program).run().assert_success();
}

#[test]
fn a_call_goes_on_after_its_caller_has_waited_for_another() {
    let program = as_rank(|| {
        let groups = split(&Communicator::world().unwrap(), 2);
        let (busy, side) = (&groups[0], &groups[1]);
        for _ in 0..20 {
            // Too large to be sent before its receive has been matched.
            let long = vec![busy.rank() as u8; 1 << 20];
            if busy.rank() == 0 {
                let receive = busy.start(op::recv(long, 1, 0)).unwrap();
                busy.barrier().unwrap();
                side.barrier().unwrap();
                assert!(receive.wait().unwrap().iter().all(|&byte| byte == 1));
            } else {
                thread::sleep(Duration::from_millis(10));
                busy.barrier().unwrap();
                busy.send(&long, 0, 0).unwrap();
                side.barrier().unwrap();
            }
        }
    });
    Job::new(2, program).run().assert_success();
}

#[test]
fn communicators_leave_no_descriptor_thread_or_mapping_behind() {
    let program = as_rank(|| {
        let cycle = || {
            let world = Communicator::world().unwrap();
            let mut id = vec![0_u8; UniqueId::BYTES];
            if world.rank() == 0 {
                id = UniqueId::new().unwrap().to_bytes().into();
            }
            world.broadcast_in_place(&mut id, 0).unwrap();
            let id = UniqueId::from_bytes(&id).unwrap();
            Communicator::join(&id, world.rank(), world.size()).unwrap().barrier().unwrap();
            world
                .split(Some(0), 0)
                .unwrap()
                .unwrap()
                .start(comm::op::barrier())
                .unwrap()
                .wait()
                .unwrap();
        };
        let mappings =
            || fs::read_to_string("/proc/self/maps").unwrap().matches("infiniccl").count();
        let held = || (probe::count("fd"), probe::count("task"), mappings());
        let before = held();
        (0..if is_full() { 2000 } else { 100 }).for_each(|_| cycle());
        // The bootstrap's root thread exits shortly after its ranks have left.
        for _ in 0..1000 {
            thread::sleep(Duration::from_millis(10) * u32::from(held() != before));
        }
        assert_eq!(held(), before);
    });
    for transport in ["shm", "tcp"] {
        Job::new(2, &program)
            .env("INFINICCL_TRANSPORT", transport)
            .env("INFINICCL_SOCKET_IFNAME", "lo")
            .run()
            .assert_success();
    }
}

#[test]
#[ignore = "needs root"]
fn an_all_reduce_sends_its_bytes_between_two_hosts_once() {
    const BYTES: u64 = 32 << 20;
    let program = as_rank(|| {
        let mut buffer = vec![1.0_f32; BYTES as usize / 4];
        Communicator::world().unwrap().all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap();
    });
    let hosts = Hosts::new(2);
    hosts.start(&Job::new(5, program), &[0, 1, 0, 1, 1]).wait().assert_success();
    hosts.iter().for_each(|host| host.traffic().assert_sent_once(BYTES));
}
