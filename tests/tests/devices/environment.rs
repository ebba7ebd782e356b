//! Coexisting with a program that uses devices: forks, waits, many communicators, and chaos runs.

use std::process::Command;
use std::thread;
use std::time::Duration;

use comm::{Communicator, DeviceBuffer, ErrorKind, ReduceOp};
use iccl_tests::devices::Devices;
use iccl_tests::{Running, as_rank, probe};

use crate::{on_every_path, sum_ones};

#[test]
fn a_forked_child_is_rejected_and_harms_nobody() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        println!("path: {}", comm.device_path().unwrap());
        sum_ones(&comm, 1 << 20).unwrap();
        // SAFETY: the child takes no lock, and the parent waits for it.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let errors = [comm.barrier(), comm.synchronize(), comm.status()]
                    .map(|it| it.unwrap_err().kind());
                comm.abort();
                drop(comm);
                libc::_exit((errors != [ErrorKind::InvalidUsage; 3]).into());
            }
            libc::waitpid(child, &raw mut status, 0);
            assert_eq!(status, 0);
        }
        sum_ones(&comm, 1 << 20).unwrap();
    });
    on_every_path(&program, &[], &[]);
}

#[test]
fn communicators_leave_nothing_behind() {
    let program = as_rank(|| {
        let cycle = || {
            let comm = Communicator::world().unwrap();
            println!("path: {}", comm.device_path().unwrap());
            sum_ones(&comm.split(Some(0), 0).unwrap().unwrap(), 1 << 20).unwrap();
        };
        let held = || [probe::count("fd"), probe::count("task")];
        (0..2).for_each(|_| cycle());
        let before = held();
        (0..8).for_each(|_| cycle());
        // The last communicators' resources may linger, but the total must not grow with each one.
        assert!(
            held().iter().zip(before).all(|(&now, before)| now < before + 6),
            "{before:?} {:?}",
            held()
        );
    });
    on_every_path(&program, &[], &[]);
}

#[test]
fn a_late_peer_is_awaited_with_almost_no_cpu() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        println!("path: {}", comm.device_path().unwrap());
        let mut buffer = DeviceBuffer::<f32>::zeroed(comm.device(), 10_000).unwrap();
        let share = probe::cpu_share(|| {
            thread::sleep(Duration::from_secs(2) * u32::from(comm.rank() == 1));
            comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)
                .and_then(|()| comm.synchronize())
                .unwrap();
        });
        println!("{:.2}% of a core", 100.0 * share);
        assert!(share < 0.05);
    });
    on_every_path(&program, &[], &[])
        .iter()
        .for_each(|outcome| print!("{}", outcome.ranks[0].output));
}

fn chaos(flags: &str) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_iccl-chaos"));
    command.arg("--devices").args(flags.split(' '));
    Running::start([command], Duration::from_secs(1800))
        .wait()
        .assert_success()
        .assert_printed(0, "rounds passed");
}

#[test]
#[ignore = "needs root"]
fn a_little_chaos() {
    chaos("--seed 7000 --rounds 24 --jobs 3 --hosts");
}

#[test]
#[ignore = "needs root"]
fn a_little_chaos_with_delayed_and_lost_packets() {
    chaos("--seed 7100 --rounds 12 --jobs 4 --lossy");
}

#[test]
fn a_little_chaos_on_ascend_hygon_and_thead() {
    chaos("--vendors ascend,hygon,thead --seed 7200 --rounds 6 --jobs 2");
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn chaos_on_ascend_hygon_and_thead() {
        chaos("--vendors ascend,hygon,thead --rounds 120 --hosts");
    }

    #[test]
    fn three_hundred_rounds_of_chaos() {
        chaos("--rounds 300 --hosts");
    }

    #[test]
    #[ignore = "needs root"]
    fn two_hundred_rounds_with_delayed_and_lost_packets() {
        chaos("--rounds 200 --jobs 8 --lossy");
    }

    #[test]
    fn more_than_2_to_the_31_bytes_are_staged() {
        let program = as_rank(|| {
            let comm = Communicator::world().unwrap();
            let mut buffer = DeviceBuffer::from_slice(
                comm.device(),
                &vec![3 + comm.rank() as u8; (1 << 31) + 5],
            )
            .unwrap();
            comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)
                .and_then(|()| comm.synchronize())
                .unwrap();
            if comm.rank() == 0 {
                assert!(buffer.to_vec().unwrap().iter().all(|&sum| sum == 7));
            }
        });
        let devices = Devices::of("nvidia cpu");
        devices.run(&devices.job(program)).assert_success();
    }
}
