//! The default build under every launcher, on one host and on two.

use std::ffi::OsString;
use std::process::Command;

use comm::{Communicator, World};
use iccl_tests::launchers::{Mpi, Slurm, run, torchrun};
use iccl_tests::{Hosts, Job, Outcome, as_rank, probe};

/// Makes two communicators, since the second must find its ranks again.
fn program() -> Vec<OsString> {
    as_rank(|| {
        let inherited = probe::listening_ports().len();
        let world = World::detect().unwrap();
        let comms = [(); 2].map(|()| Communicator::world().unwrap());
        comms.iter().for_each(probe::exercise);
        let (rank, size, ports) =
            (comms[0].rank(), comms[0].size(), probe::listening_ports().len() - inherited);
        assert_eq!((rank, size), (world.rank(), world.size()));
        println!("<{rank} of {size} under {}, {ports} ports>", world.launcher().unwrap());
    })
}

/// A job on one host listens on no port, and any other on one for each communicator.
#[track_caller]
fn assert_ran(outcome: &Outcome, size: usize, launcher: &str, hosts: usize) {
    let printed = outcome.assert_success().to_string();
    for rank in 0..size {
        let ports = if hosts == 1 { 0 } else { 2 };
        let line = format!("<{rank} of {size} under {launcher}, {ports} ports>");
        assert!(printed.contains(&line), "no {line} in\n{printed}");
    }
}

fn with(mut command: Command, words: &[OsString]) -> Command {
    command.args(words);
    command
}

fn under_mpirun(mpi: Mpi, name: &str) {
    let (program, hosts) = (program(), Hosts::new(2));
    for slots in [&[3][..], &[1, 2]] {
        assert_ran(&run([with(mpi.mpirun(&hosts, slots), &program)]), 3, name, slots.len());
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi() {
    under_mpirun(Mpi::Open, "Open MPI's mpirun");
}

#[test]
#[ignore = "needs root and MPICH"]
fn hydra() {
    under_mpirun(Mpi::Mpich, "Hydra's mpirun");
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun() {
    let (program, hosts) = (program(), Hosts::new(2));
    let slurm = Slurm::start(&hosts);
    for (nodes, mpi) in [(1, "none"), (2, "none"), (2, "pmi2"), (2, "pmix")] {
        let mut srun = slurm.srun();
        srun.args([format!("--nodes={nodes}"), format!("--mpi={mpi}")]);
        srun.args(["--ntasks=3", "--distribution=cyclic"]);
        assert_ran(&run([with(srun, &program)]), 3, "srun", nodes);
    }
}

#[test]
#[ignore = "needs root and torchrun"]
fn torchrun_with_a_script_that_runs_the_program_twice() {
    let (program, hosts) = (program(), Hosts::new(2));
    let twice = ["sh", "-c", r#""$@" >/dev/null && "$@""#, "sh"].map(OsString::from);
    let program = [&twice[..], &program].concat();
    for nodes in [1, 2] {
        let agents = (0..nodes).map(|node| with(torchrun(&hosts, node, nodes, 2), &program));
        assert_ran(&run(agents), 2 * nodes, "torchrun", nodes);
    }
}

#[test]
#[ignore = "needs root"]
fn plain_variables() {
    let (job, hosts) = (Job::new(3, program()), Hosts::new(2));
    for (placement, count) in [([0, 0, 0], 1), ([1, 0, 1], 2)] {
        assert_ran(&hosts.start(&job, &placement).wait(), 3, "RANK and WORLD_SIZE", count);
    }
}
