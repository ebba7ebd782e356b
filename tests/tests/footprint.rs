//! What a communicator takes of memory, of the network and of the process's other resources.

use std::time::Duration;
use std::{fs, thread};

use comm::{Communicator, ReduceOp, UniqueId};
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
        // A meeting's root ends just after its ranks have left.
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
    for sent in hosts.iter().map(|host| host.traffic().sent) {
        assert!((BYTES..BYTES + BYTES / 10).contains(&sent), "{sent}");
    }
}
