//! What a reproducible reduction asks of the vendor library, by the stand-in's counters.

use std::env;

use comm::DataType::{Bf16, F8E4M3, F8E5M2, F16, F32, F64, I32};
use comm::ReduceOp::{Avg, Max, Prod, Sum};
use comm::{Communicator, Config, DataType, ReduceOp, Stream};
use iccl_standins::Counters;
use iccl_tests::devices::{Devices, own_counters};
use iccl_tests::reproducible::{Case, Kind};
use iccl_tests::{Hosts, as_rank};

const SMALL: usize = 14 << 10;
/// Just too large for one step on two ranks, and on more.
const LARGE: usize = 1056 << 10;

/// What one rank's library did in a call, counting a collective as a ring would run it.
struct Cost {
    launches: u64,
    sent: u64,
    received: u64,
    /// The bytes that sends have taken to other nodes, and those that a ring takes over any link.
    sent_away: u64,
    on_ring: u64,
    copied: u64,
}

/// The node of each rank.
fn placement() -> Vec<u8> {
    env::var("PLACEMENT").unwrap().into_bytes()
}

/// Runs `case`, and checks its bits.
fn measure(comm: &Communicator, case: Case) -> Cost {
    let (arrays, nodes) = (case.arrays(comm, comm.device(), 0).unwrap(), placement());
    let before = own_counters();
    case.enqueue(comm, &arrays, Stream::default()).unwrap();
    comm.synchronize().unwrap();
    let after = own_counters();
    case.expect(comm, &arrays, 0).unwrap();

    let added = |counter: &dyn Fn(&Counters) -> u64| counter(&after) - counter(&before);
    // Between nodes, the library also sums a confirmation token after every call.
    let tokens = u64::from(nodes.iter().any(|&node| node != nodes[0]));
    assert_eq!(added(&|it| it.all_reduce.bytes), 8 * tokens, "{case:?}");
    assert_eq!(added(&|it| it.reduce.calls + it.reduce_scatter.calls), 0, "{case:?}");
    let on_ring = added(&|it| it.all_gather.bytes * (nodes.len() as u64 - 1) + it.broadcast.bytes);
    let remote = (0..nodes.len()).filter(|&peer| nodes[peer] != nodes[comm.rank()]);
    Cost {
        launches: added(&|it| it.library_launches) - tokens,
        sent: added(&|it| it.send.bytes) + on_ring,
        received: added(&|it| it.recv.bytes) + on_ring,
        sent_away: remote.map(|peer| added(&|it| it.sent_to[peer])).sum(),
        on_ring,
        copied: added(&|it| it.bytes_within_device),
    }
}

/// A case of each kind with about `bytes` of input. Aligned ones cut into aligned blocks.
fn cases(ranks: usize, dtype: DataType, op: ReduceOp, bytes: usize, skew: usize) -> [Case; 3] {
    let count = (bytes / ranks / 16 * 16 / dtype.size() + skew) * ranks;
    [Kind::AllReduce, Kind::ReduceScatter, Kind::Reduce { root: 1 }].map(|kind| {
        let is_in_place = (bytes / SMALL + skew + ranks).is_multiple_of(2);
        Case { kind, dtype, op, count, skew, is_in_place }
    })
}

fn small_calls_take_one_step(comm: &Communicator) {
    for (dtype, op, skew) in [(Bf16, Sum, 0), (F32, Avg, 1), (I32, Avg, 0)] {
        for case in cases(comm.size(), dtype, op, SMALL, skew) {
            let cost = measure(comm, case);
            assert_eq!(cost.launches, 1, "{case:?}");
            assert!(skew > 0 || cost.copied == 0, "{case:?}");
        }
    }
}

/// Checks the bytes of each rank, and those that leave each node, against the busiest link of a
/// ring. They may be `limits` times as many.
fn large_calls_move_a_rings_bytes(comm: &Communicator, cases: [Case; 3], limits: [f64; 3]) {
    let (nodes, ranks) = (placement(), comm.size() as f64);
    let local = Vec::from_iter((0..nodes.len()).filter(|&it| nodes[it] == nodes[comm.rank()]));
    for (case, limit) in cases.into_iter().zip(limits) {
        let ring = (case.count * case.dtype.size()) as f64
            * match case.kind {
                Kind::AllReduce => 2.0 * (ranks - 1.0) / ranks,
                Kind::ReduceScatter => (ranks - 1.0) / ranks,
                Kind::Reduce { .. } => 1.0,
            };
        let cost = measure(comm, case);
        let mut sent_away = vec![0; comm.size()];
        comm.all_gather(&[cost.sent_away], &mut sent_away).unwrap();
        let leaving = local.iter().map(|&rank| sent_away[rank]).sum::<u64>() + cost.on_ring;
        let [sent, received, leaving] =
            [cost.sent, cost.received, leaving].map(|bytes| bytes as f64 / ring);
        let shares = format!("sent {sent:.3}, received {received:.3}, left the node {leaving:.3}");
        println!("{case:?}: {} launches, {shares}", cost.launches);

        assert!(sent.max(leaving) <= 1.001 * limit, "{case:?}: {shares}");
        // Between nodes, a root also takes its turn at reducing its node's inputs.
        let is_root = case.kind == Kind::Reduce { root: comm.rank() };
        let most = if is_root && local.len() < nodes.len() { 2.0 } else { limit } * 1.001;
        let is_even = nodes.iter().all(|a| nodes.iter().filter(|&b| a == b).count() == local.len());
        assert!(received <= most || !is_even, "{case:?}: {shares}");
        assert!(case.skew > 0 || cost.copied == 0, "{case:?}");
    }
}

fn world() -> Communicator {
    let comm = Config::new().reproducible(true).world().unwrap();
    assert!(comm.device_path().unwrap().starts_with("vendor"));
    comm
}

/// Runs `program` with a rank for each digit of `placement`, which is its node.
fn run(program: &[std::ffi::OsString], placement: &str) {
    let devices = Devices::of(&vec!["nvidia"; placement.len()].join(" "));
    let job = devices.job(program).env("PLACEMENT", placement);
    let nodes = Vec::from_iter(placement.bytes().map(|digit| usize::from(digit - b'0')));
    let outcome = match nodes.iter().max() {
        Some(&last @ 1..) => devices.start_on(&Hosts::new(last as u8 + 1), &job, &nodes).wait(),
        _ => devices.run(&job),
    };
    println!("{placement}:\n{}", outcome.assert_success().ranks[0].output);
}

fn small_and_large() {
    let comm = &world();
    let scratch = comm.size() as u64 * (4 << 20);
    assert!((scratch..scratch + (3 << 20)).contains(&own_counters().device_bytes));
    small_calls_take_one_step(comm);
    large_calls_move_a_rings_bytes(comm, cases(comm.size(), F64, Sum, LARGE, 0), [1.0; 3]);
    large_calls_move_a_rings_bytes(comm, cases(comm.size(), F32, Avg, LARGE, 1), [1.0; 3]);
}

#[test]
fn on_one_node_small_calls_take_one_step_and_large_ones_a_rings_bytes() {
    let program = as_rank(small_and_large);
    ["00", "000", "00000"].into_iter().for_each(|placement| run(&program, placement));
}

#[test]
#[ignore = "needs root"]
fn across_nodes_small_calls_take_one_step_and_large_ones_a_rings_bytes() {
    let program = as_rank(small_and_large);
    ["0101", "01202"].into_iter().for_each(|placement| run(&program, placement));
}

#[test]
#[ignore = "needs root"]
fn sixteen_bit_floats_leave_their_node_widened() {
    let program = as_rank(|| {
        let comm = &world();
        // Without partial results, a reduce-scatter would take 1.8 times a ring's bytes away.
        let limits = [1.1, 1.2, 2.0];
        large_calls_move_a_rings_bytes(comm, cases(6, Bf16, Avg, LARGE / 3, 0), limits);
        large_calls_move_a_rings_bytes(comm, cases(6, F16, Prod, LARGE / 3, 1), limits);
    });
    run(&program, "000111");
}

#[test]
#[ignore = "needs root"]
fn eight_bit_floats_leave_a_large_node_widened() {
    let program = as_rank(|| {
        let comm = &world();
        // Two partial results of four bytes are shorter than the inputs of nine ranks.
        let [all_reduce, ..] = cases(9, F8E4M3, Avg, LARGE / 4, 1);
        let [_, reduce_scatter, _] = cases(9, F8E5M2, Sum, LARGE / 4, 0);
        for case in [all_reduce, reduce_scatter] {
            measure(comm, case);
        }
    });
    run(&program, "000001111");
}

#[test]
#[ignore = "needs root"]
fn a_graph_replays_across_nodes() {
    let (devices, hosts) = (Devices::of("nvidia nvidia nvidia"), Hosts::new(2));
    let job = devices.job([env!("CARGO_BIN_EXE_iccl-streams"), "--only", "reproducible"]);
    let outcome = devices.start_on(&hosts, &job, &[0, 1, 0]).wait();
    outcome.assert_success().assert_printed(0, "reproducible reductions in a graph: replayed");
}

#[test]
fn without_our_kernel_reductions_are_staged_with_the_same_bits() {
    let program = as_rank(|| {
        let comm = &world();
        for case in [SMALL, LARGE].into_iter().flat_map(|bytes| cases(2, F32, Sum, bytes, 0)) {
            let cost = measure(comm, case);
            assert_eq!((cost.launches, cost.sent), (0, 0), "{case:?}");
        }
    });
    let devices = Devices::of("metax metax");
    devices.run(&devices.job(program).env("PLACEMENT", "00")).assert_success();
}

mod full {
    use super::*;

    /// Each rank's share is longer than its part of the scratch memory.
    fn several_rounds() {
        let (comm, bytes) = (&world(), placement().len() * (5 << 20));
        for (op, skew) in [(Sum, 0), (Max, 1)] {
            large_calls_move_a_rings_bytes(
                comm,
                cases(comm.size(), F64, op, bytes, skew),
                [1.0; 3],
            );
        }
    }

    #[test]
    fn several_rounds_on_one_node() {
        run(&as_rank(several_rounds), "000");
    }

    #[test]
    #[ignore = "needs root"]
    fn several_rounds_on_two_nodes() {
        run(&as_rank(several_rounds), "0101");
    }

    #[test]
    #[ignore = "needs root"]
    fn several_rounds_on_more_ranks() {
        let program = as_rank(several_rounds);
        ["01202", "001122", "00001111"].into_iter().for_each(|placement| run(&program, placement));
    }
}
