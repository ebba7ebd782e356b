//! The feature `mpi`, with whichever MPI it was built for.

#![cfg(feature = "mpi")]

use std::ffi::{OsString, c_char, c_int};
use std::process::Command;
use std::{ptr, thread};

use comm::{Communicator, ErrorKind, ReduceOp, op};
use iccl_bootstrap::mpi::{Family, Library};
use iccl_tests::conformance::Options;
use iccl_tests::launchers::{Mpi, run};
use iccl_tests::{Hosts, Outcome, as_rank, block_on, is_full, probe};

unsafe extern "C" {
    fn MPI_Init(argc: *mut c_int, argv: *mut *mut *mut c_char) -> c_int;
    fn MPI_Finalize() -> c_int;
}

fn built_for() -> Mpi {
    if Library::loaded().unwrap().family() == Family::OpenMpi { Mpi::Open } else { Mpi::Mpich }
}

fn launch(mpi: Mpi, slots: &[usize], settings: &str, program: &[OsString]) -> Outcome {
    let hosts = Hosts::new(slots.len() as u8);
    let mut mpirun: Command = mpi.mpirun(&hosts, slots);
    mpirun.args(["env", "INFINICCL_TIMEOUT=60"]).args(settings.split_whitespace()).args(program);
    run([mpirun])
}

fn conforms(slots: &[usize], settings: &str, backend: &str) {
    let hosts = slots.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]).collect();
    let seed = slots.iter().fold(settings.len() as u64, |seed, &ranks| 10 * seed + ranks as u64);
    let (full, foreign_arithmetic) = (is_full(), backend == "mpi");
    let flags = Options { seed, hosts, full, foreign_arithmetic, ..Options::default() }.to_string();
    let words = [env!("CARGO_BIN_EXE_iccl-conformance")].into_iter().chain(flags.split(' '));
    let outcome = launch(built_for(), slots, settings, &Vec::from_iter(words.map(OsString::from)));
    outcome.assert_success().assert_printed(0, &format!("ranks of backend {backend}"));
}

#[test]
fn conforms_as_the_transport_within_a_host() {
    conforms(&[2], "INFINICCL_TRANSPORT=mpi", "native");
}

#[test]
fn conforms_as_the_transport_between_hosts() {
    conforms(&[2, 1], "", "native");
}

#[test]
fn conforms_as_the_backend() {
    conforms(&[2], "INFINICCL_BACKEND=mpi", "mpi");
}

#[test]
fn conforms_as_the_backend_between_hosts() {
    conforms(&[1, 2], "INFINICCL_BACKEND=mpi", "mpi");
}

#[test]
fn a_split_leaves_the_messages_in_flight_alone() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let peer = 1 - world.rank();
        for number in 0..4_u64 {
            world.send(&[number; 5], peer, 0).unwrap();
            let mut received = [u64::MAX; 5];
            let _part = world.split(Some(0), 0).unwrap();
            world.recv(&mut received, peer, 0).unwrap();
            assert_eq!(received, [number; 5]);
        }
    });
    launch(built_for(), &[2], "INFINICCL_BACKEND=mpi", &program).assert_success();
}

#[test]
fn experts_give_the_references_bits() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        (0..8).for_each(|seed| iccl_tests::experts::check(&comm, seed).unwrap());
    });
    for (ranks, role) in
        [(1, "BACKEND"), (2, "TRANSPORT"), (3, "BACKEND"), (5, "TRANSPORT"), (8, "BACKEND")]
    {
        launch(built_for(), &[ranks], &format!("INFINICCL_{role}=mpi"), &program).assert_success();
    }
}

#[test]
fn one_sided_operations_travel_as_messages() {
    let program = as_rank(|| iccl_tests::rma::check_all(&Communicator::world().unwrap()));
    launch(built_for(), &[2, 1], "", &program).assert_success();
}

#[test]
fn the_transport_is_the_default_between_hosts() {
    let program = as_rank(|| {
        comm::init_logging().unwrap();
        probe::exercise(&Communicator::world().unwrap());
    });
    for (slots, transport) in [(&[1, 1][..], "Mpi"), (&[2], "Shm")] {
        let outcome = launch(built_for(), slots, "INFINICCL_LOG=info", &program);
        outcome.assert_success().assert_printed(0, &format!("transport={transport}"));
    }
}

#[test]
fn a_program_may_start_mpi_for_one_thread_and_end_it() {
    let program = as_rank(|| {
        // SAFETY: this is the first call to MPI.
        assert_eq!(unsafe { MPI_Init(ptr::null_mut(), ptr::null_mut()) }, 0);
        let [world, other] = [(); 2].map(|()| Communicator::world().unwrap());
        probe::exercise(&world);
        let request = world.start(op::all_reduce_in_place(vec![1_i32; 1 << 20], ReduceOp::Sum));
        thread::sleep(std::time::Duration::from_millis(20));
        assert!(request.unwrap().wait().unwrap().iter().all(|&sum| sum == 2));
        // With no thread to drive the engine, a future or a wait is woken to do that.
        let start = || world.start(op::all_reduce_in_place(vec![1_i32; 1 << 20], ReduceOp::Sum));
        assert!(block_on(start().unwrap()).unwrap().iter().all(|&sum| sum == 2));
        thread::sleep(std::time::Duration::from_millis(20 * world.rank() as u64));
        assert!(comm::wait_all(&[start().unwrap(), start().unwrap()], None));
        iccl_tests::rma::check_operations(&world);
        world.barrier().unwrap();
        drop(world);
        // MPICH over TCP needs every rank to be out of MPI before one finalizes it.
        thread::sleep(std::time::Duration::from_millis(300));
        // SAFETY: MPI is running, and this thread started it.
        assert_eq!(unsafe { MPI_Finalize() }, 0);
        let error = other.all_reduce_in_place(&mut [1_i32], ReduceOp::Sum).unwrap_err();
        assert!(error.to_string().contains("finalized MPI"), "{error}");
    });
    for settings in ["INFINICCL_TRANSPORT=mpi", "INFINICCL_BACKEND=mpi"] {
        launch(built_for(), &[2], settings, &program).assert_success();
    }
}

#[test]
fn what_was_sent_outlives_a_rank_that_exits_without_a_destroy() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        if world.rank() == 1 {
            world.send(&[0_u8], 0, 9).unwrap();
            thread::sleep(std::time::Duration::from_secs(1));
        }
        for number in 0..50_u32 {
            let mut message = [if world.rank() == 0 { number } else { 99 }; 2000];
            world.broadcast_in_place(&mut message[..1000], 0).unwrap();
            match world.rank() {
                0 => world.send(&message[1000..], 1, 0).unwrap(),
                _ => world.recv(&mut message[1000..], 0, 0).unwrap(),
            }
            assert_eq!(message, [number; 2000]);
        }
        std::mem::forget(world);
    });
    for (slots, settings) in [(&[1, 1][..], ""), (&[2], "INFINICCL_TRANSPORT=mpi")] {
        launch(built_for(), slots, settings, &program).assert_success();
    }
}

#[test]
fn another_mpis_launcher_is_rejected_by_naming_the_library() {
    let program = as_rank(|| println!("{:?}", Communicator::world().unwrap_err()));
    let other = if built_for() == Mpi::Open { Mpi::Mpich } else { Mpi::Open };
    let outcome = launch(other, &[2], "", &program);
    let library = Library::loaded().unwrap().path().display().to_string();
    outcome.assert_printed(0, "started 2 processes").assert_printed(0, &library);
}

#[test]
fn the_backend_shows_both_calls() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let mut buffer = vec![0_f32; 5 + world.rank()];
        let error = world.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        println!("{error}");
    });
    let outcome = launch(built_for(), &[2], "INFINICCL_BACKEND=mpi", &program);
    outcome
        .assert_printed(0, "all_reduce(5 x f32, sum)")
        .assert_printed(0, "all_reduce(6 x f32, sum)");
}

#[test]
fn the_backend_keeps_our_deadline_and_names_the_late_rank() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        while world.rank() == 2 && world.status().is_ok() {
            thread::sleep(std::time::Duration::from_millis(10));
        }
        let error = world.all_reduce_in_place(&mut [1_i32], ReduceOp::Sum).unwrap_err();
        println!("{:?} {:?}", error.kind(), error.culprit());
    });
    let outcome =
        launch(built_for(), &[1, 2], "INFINICCL_BACKEND=mpi INFINICCL_TIMEOUT=4", &program);
    outcome.assert_printed(0, "Timeout Some(2)");
}

mod full {
    use super::*;

    #[test]
    fn more_than_2_to_the_31_bytes() {
        let program =
            as_rank(|| probe::exercise_beyond_2_to_the_31(&Communicator::world().unwrap()));
        for settings in ["INFINICCL_TRANSPORT=mpi", "INFINICCL_BACKEND=mpi"] {
            launch(built_for(), &[2], settings, &program).assert_success();
        }
    }
}
