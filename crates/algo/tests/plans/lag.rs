//! Plans that are stretched for a long path.

use iccl_algo::{Algorithm, AlgorithmTable, Plan, Step};
use iccl_core::transport::{Credits, credits};
use iccl_core::{NetworkPath, OpKind, Topology};

use crate::call::Call;
use crate::machine::{check_with_credits, most_in_flight};
use crate::{algorithms, collectives};

fn times(multiple: usize) -> Credits {
    Credits::holding(multiple * credits::BYTES)
}

fn stretched(
    call: &Call,
    algorithm: Algorithm,
    topology: &Topology,
    credits: Credits,
) -> Vec<Plan> {
    println!("{algorithm:?}, {credits:?}, {call:?}, nodes {:?}", topology.nodes());
    let plan = |rank| algorithm.plan(call.kind, call.root, rank, topology).unwrap();
    (0..topology.size()).map(|rank| plan(rank).stretched(rank, topology, credits)).collect()
}

fn check(call: &Call, algorithm: Algorithm, topology: &Topology, credits: Credits) {
    check_with_credits(call, &stretched(call, algorithm, topology, credits), topology, 1, credits);
}

fn topologies() -> impl Iterator<Item = Topology> {
    let labels = ["ab", "aabb", "abcd", "abbb", "acbac", "abcdefg", "aabbccddeeff", "abcdefghijk"];
    labels.into_iter().map(|labels| Topology::from_labels(labels.chars()))
}

/// A call that takes `rounds` of `algorithm`, with chunks of one element.
fn call_of(kind: OpKind, algorithm: Algorithm, topology: &Topology, rounds: usize) -> Call {
    let slices = algorithm.plan(kind, 0, 0, topology).unwrap().slices.unwrap_or(1);
    Call::uniform(kind, topology.size() - 1, topology.size(), rounds * slices, false)
}

#[test]
fn every_plan_keeps_its_result() {
    for topology in topologies() {
        for kind in collectives() {
            for algorithm in algorithms(kind, &topology) {
                // One round, fewer than the lag, and enough for the stages to run side by side.
                for (rounds, multiple, in_place) in [(1, 2, true), (3, 4, false), (20, 2, true)] {
                    let mut call = call_of(kind, algorithm, &topology, rounds);
                    call.in_place = in_place;
                    check(&call, algorithm, &topology, times(multiple));
                }
            }
        }
    }
}

#[test]
fn the_ranks_of_a_vector_call_may_have_different_numbers_of_rounds() {
    use OpKind::*;
    for topology in topologies() {
        let (size, table) = (topology.size(), AlgorithmTable::new(&topology));
        for kind in [AllGather, Gather, Scatter, ReduceScatter, AllToAll] {
            for (counts, in_place) in [(&[1, 0, 19, 1, 1, 6, 0][..], false), (&[11, 1, 0], true)] {
                let call = Call::vector(kind, 1, size, counts, in_place);
                check(&call, table.choose(&call.op(0)), &topology, times(2));
            }
        }
    }
}

#[test]
fn an_all_to_all_with_more_peers_than_credits_postpones_within_the_round() {
    for (size, ranks_per_node) in [(10, 1), (18, 3), (37, 1), (38, 2)] {
        let topology = Topology::from_labels((0..size).map(|rank| rank / ranks_per_node));
        let call = Call::uniform(OpKind::AllToAll, 0, size, 3, true);
        let plans = stretched(&call, Algorithm::Paced, &topology, times(2));
        let leading_sends = |plan: &Plan| plan.sends().0;
        assert!(plans.iter().map(leading_sends).max() > Some(8));
        check_with_credits(&call, &plans, &topology, 1, times(2));
    }
}

/// While no message between nodes arrives, some rank sends a good part of its credits.
#[test]
fn what_is_in_flight_grows_with_the_credits() {
    for labels in ["ab", "aabb", "abcd"] {
        let topology = Topology::from_labels(labels.chars());
        let table = AlgorithmTable::new(&topology);
        for kind in collectives().filter(|&kind| kind != OpKind::Barrier) {
            let algorithm = table.rows(kind)[0].1;
            let call = call_of(kind, algorithm, &topology, 130);
            let plans = stretched(&call, algorithm, &topology, times(8));
            let (bytes, credit_bytes) = most_in_flight(&call, &plans, &topology, times(8));
            assert!(8 * bytes >= credit_bytes, "{bytes} of {credit_bytes} bytes");
        }
    }
}

#[test]
fn plans_declare_the_stages_in_which_they_send_between_nodes() {
    for topology in topologies() {
        for kind in collectives() {
            for algorithm in algorithms(kind, &topology) {
                let plan = |rank| algorithm.plan(kind, 1, rank, &topology).unwrap();
                let plans = Vec::from_iter((0..topology.size()).map(plan));
                for (rank, plan) in plans.iter().enumerate() {
                    let is_remote = |peer| topology.node_of(peer) != topology.node_of(rank);
                    let is_declared = |(stage, step): &(usize, Step)| match step {
                        Step::Send { to, .. } if is_remote(to[0]) => {
                            plan.network_stages.contains(stage)
                        }
                        _ => true,
                    };
                    assert!(plan.steps.iter().all(is_declared), "{algorithm} {kind} {topology:?}");
                    assert_eq!(plan.network_stages, plans[0].network_stages);
                }
            }
        }
    }
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_checker_notices_a_lag_beyond_the_credits() {
    let topology = Topology::from_labels([0, 1]);
    let call = Call::uniform(OpKind::AllToAll, 0, 2, 20, false);
    let plans = stretched(&call, Algorithm::Paced, &topology, times(4));
    check_with_credits(&call, &plans, &topology, 1, times(2));
}

#[test]
fn a_longer_path_keeps_the_algorithm_with_the_fewest_steps_for_longer() {
    for nodes in [2, 3, 4, 9, 64] {
        let topology = Topology::from_labels(0..nodes);
        let tree_up_to = |path| {
            let table = AlgorithmTable::on_path(&topology, NetworkPath::parse(path).unwrap());
            for kind in collectives() {
                let rows = table.rows(kind);
                assert!(rows.is_sorted_by(|a, b| a.0 > b.0), "{rows:?}");
            }
            let [.., (limit, _), (0, Algorithm::Tree)] = *table.rows(OpKind::Reduce) else {
                panic!("{table}")
            };
            limit
        };
        let limits = ["2us,1Gbit", "20us,10Gbit", "20ms,1Gbit", "900ms,99Gbit"].map(tree_up_to);
        assert_eq!(limits, [16 << 10, 32 << 10, 2 << 20, 4 << 20]);
    }
}
