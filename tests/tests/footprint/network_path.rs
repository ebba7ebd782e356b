//! What ranks on several hosts learn of the path between them, and how much they keep in flight.

use comm::{Communicator, ReduceOp};
use iccl_core::NetworkPath;
use iccl_tests::{Hosts, Job, as_rank};

/// Asserts that all ranks have the same path and the same table, and returns the path.
fn agreed_path(comm: &Communicator) -> Option<String> {
    let path = comm.network_path();
    let mine = format!("{:1000}", format!("{path:?} {}", comm.algorithms())).into_bytes();
    let mut all = vec![0; mine.len() * comm.size()];
    comm.all_gather(&mine, &mut all).unwrap();
    assert!(all == mine.repeat(comm.size()), "{}", String::from_utf8_lossy(&all));
    path
}

#[test]
#[ignore = "needs root"]
fn ranks_agree_on_a_measured_path() {
    let program = as_rank(|| {
        // On a busy machine, a probe may give up.
        let mut paths = (0..10).map(|_| agreed_path(&Communicator::world().unwrap()).unwrap());
        let measured = paths.find(|path| NetworkPath::parse(path) != Some(NetworkPath::ASSUMED));
        println!("measured {}", NetworkPath::parse(&measured.unwrap()).unwrap());
    });
    let hosts = Hosts::new(3);
    let outcome = hosts.start(&Job::new(4, program), &[0, 1, 2, 1]).wait();
    print!("{}", outcome.assert_success().ranks[0].output);
}

#[test]
#[ignore = "needs root"]
fn children_inherit_the_path_without_measuring() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let path = agreed_path(&world).unwrap();
        for _ in 0..4 {
            let child = world.split(Some(0), 0).unwrap().unwrap();
            assert_eq!(agreed_path(&child).unwrap(), path);
        }
        assert_eq!(agreed_path(&world.shrink(&[]).unwrap()).unwrap(), path);
    });
    let hosts = Hosts::new(2);
    let job = Job::new(3, program);
    hosts.start(&job, &[0, 1, 0]).wait().assert_success();
    // Each probe sends 512 KiB. Ranks that wait also answer status queries.
    for traffic in hosts.iter().map(|host| host.traffic()) {
        assert!(traffic.sent < (1 << 20) + traffic.accepted * (20 << 10), "{traffic:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_longest_path_counts_and_a_child_inherits_only_its_own() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        assert_eq!(agreed_path(&world).unwrap(), "20ms,1Gbit");
        assert!(world.algorithms().contains("@2097152"), "{}", world.algorithms());
        let site = world.split(Some((world.rank() / 2) as _), 0).unwrap().unwrap();
        assert_eq!(agreed_path(&site).as_deref(), (world.rank() < 2).then_some("30us,9Gbit"));

        // More rounds than the transport's smallest credits hold.
        let mut sums = Vec::from_iter((0..1_u32 << 20).map(|at| at + world.rank() as u32));
        world.all_reduce_in_place(&mut sums, ReduceOp::Sum).unwrap();
        assert!(sums.iter().zip(0..).all(|(&sum, at)| sum == 3 * at + 3));
    });
    let (hosts, job) = (Hosts::new(3), Job::new(3, program));
    let port = hosts.port();
    let running = job.start_with(|rank, program| {
        let mut command = hosts.rank(&[0, 1, 2], rank, port, program);
        command.env("INFINICCL_NETWORK_PATH", if rank == 0 { "30us,9Gbit" } else { "20ms,1Gbit" });
        command
    });
    running.wait().assert_success();
}
