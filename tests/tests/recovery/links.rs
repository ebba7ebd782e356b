//! Hosts that have several links: which of them carry the data, and what happens when one dies.
//!
//! No test depends on how soon a link is found or measured. The ranks repeat their calls until the
//! interfaces' counters show it, and the job's limit ends a run in which they never do.

use std::process::Command;
use std::{env, fs};

use comm::ReduceOp::Sum;
use comm::{Communicator, ErrorKind};
use iccl_tests::{Hosts, Job, as_rank, command};

use crate::partitions::{await_release, release};
use crate::{assert_error, assert_members, world};

const BYTES: usize = 1 << 20;

/// A percentage of [`BYTES`] that shows stripes, since making a connection takes less.
const SOME: u64 = 8;

type Call = fn(&Communicator) -> comm::Result<()>;

/// Values that differ everywhere, so that a stripe in the wrong place shows.
fn values(factor: usize) -> Vec<u64> {
    Vec::from_iter((0..BYTES / 8 + 3).map(|at| (at * factor) as u64))
}

fn all_reduce(comm: &Communicator) -> comm::Result<()> {
    let mut sums = values(comm.rank() + 1);
    comm.all_reduce_in_place(&mut sums, Sum)?;
    assert!(sums == values((1..=comm.size()).sum()));
    Ok(())
}

/// A message from rank 0 to rank 1, and one back.
fn messages(comm: &Communicator) -> comm::Result<()> {
    for from in [0, 1] {
        if comm.rank() == from {
            comm.send(&values(from + 1), 1 - from, 0)?;
        } else {
            let mut received = values(0);
            comm.recv(&mut received, from, 0)?;
            assert!(received == values(from + 1));
        }
    }
    Ok(())
}

/// The bytes that this rank's host has sent on `eth0` and on `eth1`.
fn sent() -> [u64; 2] {
    [0, 1].map(|number| {
        let path = format!("/sys/class/net/eth{number}/statistics/tx_bytes");
        fs::read_to_string(path).unwrap().trim().parse().unwrap()
    })
}

/// Repeats `call` until, in one call and on every host, each of the two interfaces has sent at least
/// its share in `percent` of [`BYTES`].
fn repeat_until_shared(comm: &Communicator, call: Call, percent: [u64; 2]) {
    loop {
        let before = sent();
        call(comm).unwrap();
        comm.barrier().unwrap();
        let shares = [0, 1].map(|at| (sent()[at] - before[at]) * 100 / BYTES as u64);
        println!("{shares:?}");
        let mut missing = [u32::from(shares[0] < percent[0] || shares[1] < percent[1])];
        comm.all_reduce_in_place(&mut missing, Sum).unwrap();
        if missing == [0] {
            return;
        }
    }
}

fn with_two_networks(rates: [&str; 2]) -> Hosts {
    let hosts = Hosts::new(2);
    hosts.add_network(1);
    (0..2).for_each(|number| hosts.limit_network_rate(number, rates[number]));
    hosts
}

fn use_both_links() {
    comm::init_logging().unwrap();
    let world = world();
    for call in [all_reduce, messages] {
        repeat_until_shared(&world, call, [SOME; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn equal_links_share_the_data_and_broken_ones_get_none() {
    let hosts = with_two_networks(["40mbit"; 2]);
    (2..=3).for_each(|network| hosts.add_network(network));
    hosts.cut_network(2);
    hosts.limit_network_mtu(3, 1000);
    let job = Job::new(2, as_rank(use_both_links)).env("INFINICCL_LOG", "info");
    let outcome = hosts.start(&job, &[0, 1]).wait();
    outcome.assert_success().assert_printed(0, "link=eth1 to eth1");
}

#[test]
#[ignore = "needs root"]
fn interfaces_of_one_subnet_share_the_data_if_each_answers_only_for_itself() {
    let hosts = Hosts::new(2);
    for (index, host) in hosts.iter().enumerate() {
        host.shell("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
        host.shell("echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce");
        host.shell(
            "for it in all default eth0; do echo 2 >/proc/sys/net/ipv4/conf/$it/rp_filter; done",
        );
        hosts.add_interface(index, 1, &format!("10.77.0.1{index}"), 0);
    }
    (0..2).for_each(|number| hosts.limit_network_rate(number, "40mbit"));
    hosts.start(&Job::new(2, as_rank(use_both_links)), &[0, 1]).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn the_data_leaves_a_slow_network_on_which_the_ranks_have_met() {
    let program = as_rank(|| {
        let world = world();
        for call in [all_reduce, messages] {
            repeat_until_shared(&world, call, [0, 88]);
        }
    });
    let hosts = with_two_networks(["8mbit", "80mbit"]);
    hosts.start(&Job::new(2, program), &[0, 1]).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn several_connections_share_a_long_path() {
    let program = as_rank(|| {
        let world = world();
        // Only the sockets that have carried a stripe count.
        let busy = || {
            let sockets =
                command::output_of(Command::new("ss").args(["-Htin", "state", "established"]));
            let sockets = String::from_utf8(sockets.stdout).unwrap();
            let sent = sockets.split_whitespace().filter_map(|it| it.strip_prefix("bytes_sent:"));
            sent.filter(|bytes| bytes.parse::<usize>().unwrap() > BYTES).count()
        };
        let mut missing = [1_u32];
        while missing != [0] {
            all_reduce(&world).unwrap();
            missing = [u32::from(busy() < 2)];
            world.all_reduce_in_place(&mut missing, Sum).unwrap();
        }
    });
    let hosts = Hosts::new(2);
    for host in hosts.iter() {
        host.shell("echo 4096 16384 4194304 >/proc/sys/net/ipv4/tcp_wmem");
    }
    let job = Job::new(2, program).env("INFINICCL_NETWORK_PATH", "20ms,1Gbit");
    hosts.start(&job, &[0, 1]).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn aliases_tunnels_and_excluded_interfaces_add_no_connection() {
    let program = as_rank(|| {
        let world = world();
        (0..4).try_for_each(|_| all_reduce(&world).and_then(|()| messages(&world))).unwrap();
        println!("done");
        await_release();
    });
    let hosts = with_two_networks(["200mbit"; 2]);
    for (host, last) in hosts.iter().zip([1, 2]) {
        host.shell(&format!(
            "ip address add 10.90.0.{last}/24 dev eth0 label eth0:1
             ip address add fd90::{last}/64 dev eth0 nodad
             ip link add overlay up type vxlan id 1 dstport 4789 dev eth0 remote 10.77.0.{}
             ip address add 10.91.0.{last}/24 dev overlay",
            3 - last
        ));
    }
    let job = Job::new(2, program).env("INFINICCL_SOCKET_IFNAME", "^eth1");
    let mut running = hosts.start(&job, &[0, 1]);
    (0..2).for_each(|rank| _ = running.wait_for_output(rank, "done"));
    // Each lane has one connection. Those for keepalives and status queries carry little.
    let table = hosts[0].shell("ss --tcp --numeric --no-header --info --oneline state established");
    let counts = table.split_whitespace().filter_map(|word| word.strip_prefix("bytes_sent:"));
    let large = counts.filter(|bytes| bytes.parse::<usize>().unwrap() > 60_000);
    assert_eq!(large.count(), 2, "{table}");
    assert!(hosts[0].sent_on(1) < 10_000);
    release(&hosts);
    running.wait().assert_success();
}

/// Uses both links until the one that `DEAD` numbers has died, and then goes on over the other.
fn outlive_a_link() {
    let (world, dead) = (world(), env::var("DEAD").unwrap());
    repeat_until_shared(&world, all_reduce, [SOME; 2]);
    println!("striping");
    let error = std::iter::repeat_with(|| all_reduce(&world)).find_map(Result::err).unwrap();
    assert_error(&error, ErrorKind::Network, None, &["of silence", &format!("on eth{dead})")]);
    let recovered = world.recover().unwrap().communicator;
    assert_members(&recovered, world.rank(), &Vec::from_iter(0..world.size()));
    let shrunk = world.shrink(&[]).unwrap();
    for comm in [&recovered, &shrunk] {
        (0..2).try_for_each(|_| all_reduce(comm)).unwrap();
    }
    // An exit is still known for what it is.
    if world.rank() == 0 {
        assert_error(
            &recovered.recv(&mut [0_u8], 1, 0).unwrap_err(),
            ErrorKind::PeerLost,
            Some(1),
            &[],
        );
    }
}

fn lose_a_link(dead: usize, cut: impl Fn(&Hosts)) {
    let hosts = with_two_networks(["80mbit"; 2]);
    let job = Job::new(2, as_rank(outlive_a_link))
        .env("INFINICCL_KEEPALIVE_TIMEOUT", "3")
        .env("DEAD", dead.to_string());
    let mut running = hosts.start(&job, &[0, 1]);
    (0..2).for_each(|rank| _ = running.wait_for_output(rank, "striping"));
    cut(&hosts);
    running.wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn the_job_goes_on_without_the_link_of_the_rendezvous() {
    lose_a_link(0, |hosts| hosts.cut_network(0));
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn the_job_goes_on_without_a_further_link() {
        lose_a_link(1, |hosts| hosts.cut_network(1));
    }

    #[test]
    #[ignore = "needs root"]
    fn the_job_goes_on_without_an_interface_that_is_taken_down() {
        for dead in [0, 1] {
            lose_a_link(dead, |hosts| _ = hosts[1].shell(&format!("ip link set eth{dead} down")));
        }
    }
}
