//! Runs the plans of all ranks on symbols instead of numbers, without opening a transport.

#![allow(clippy::unwrap_used, clippy::print_stdout, reason = "helpers of tests")]

mod call;
mod lag;
mod machine;
mod scale;

use iccl_algo::{Algorithm, AlgorithmTable, Plan};
use iccl_core::transport::{Credits, credits};
use iccl_core::{OpKind, Topology};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::call::Call;
use crate::machine::check;

fn collectives() -> impl Iterator<Item = OpKind> {
    OpKind::ALL.iter().copied().filter(|kind| kind.is_collective())
}

/// Every algorithm that has a plan for `kind`, whether the table would choose it or not.
fn algorithms(kind: OpKind, topology: &Topology) -> impl Iterator<Item = Algorithm> {
    let all = Algorithm::ALL.iter().copied();
    all.filter(move |algorithm| algorithm.plan(kind, 0, 0, topology).is_some())
}

fn check_all(topology: &Topology) {
    let size = topology.size();
    for kind in collectives() {
        for algorithm in algorithms(kind, topology) {
            // One round, and enough for every stage to run beside every other.
            for (count, root, in_place) in [(1, size / 2, false), (27, size - 1, true)] {
                let slices = algorithm.plan(kind, 0, 0, topology).unwrap().slices.unwrap_or(1);
                let count = (count - 1) * slices + 1;
                check(&Call::uniform(kind, root, size, count, in_place), algorithm, topology, 2);
            }
        }
    }
}

#[test]
fn one_node_of_1_to_33_ranks() {
    for size in 1..=33 {
        check_all(&Topology::from_labels(vec![0; size]));
    }
}

#[test]
fn a_node_for_each_of_2_to_33_ranks() {
    for size in 2..=33 {
        check_all(&Topology::from_labels(0..size));
    }
}

#[test]
fn interleaved_and_unequal_nodes_of_3_to_33_ranks() {
    for size in 3..=33_usize {
        check_all(&Topology::from_labels((0..size).map(|rank| rank % 3)));
        check_all(&Topology::from_labels((0..size).map(|rank| rank.isqrt())));
    }
}

/// Checks each rank's `plan` as it is, and stretched for a long path.
fn check_on_both_paths(call: &Call, plan: impl Fn(usize) -> Option<Plan>, topology: &Topology) {
    for credits in [Credits::MIN, Credits::holding(2 * credits::BYTES)] {
        let stretched = |rank| plan(rank).unwrap().stretched(rank, topology, credits);
        let plans = Vec::from_iter((0..topology.size()).map(stretched));
        machine::check_with_credits(call, &plans, topology, 2, credits);
    }
}

/// These have several digits in an all-gather, and incomplete groups and subtrees in reductions.
#[test]
fn many_nodes_of_unequal_size() {
    use {Algorithm::*, OpKind::*};
    for (nodes, size) in [(11, 30), (27, 40), (43, 43), (53, 53), (67, 70)] {
        let topology = Topology::from_labels((0..size).map(|rank| rank % nodes));
        for (kind, algorithm, count) in [
            (AllGather, Pairwise, 3),
            (ReduceScatter, Pairwise, 3),
            (AllReduce, Tree, 21),
            (Broadcast, Binary, 75),
        ] {
            let mut calls = Vec::from(
                [false, true].map(|in_place| Call::uniform(kind, size / 3, size, count, in_place)),
            );
            if algorithm == Pairwise {
                calls.push(Call::vector(kind, 0, size, &[5, 0, 1, 2], true));
            }
            for call in calls {
                println!("{algorithm:?}, {call:?}, {nodes} nodes");
                let plan = |rank| algorithm.plan(kind, call.root, rank, &topology);
                check_on_both_paths(&call, plan, &topology);
            }
        }
    }
}

/// With a low limit on packing, a few ranks get the plans of tens of thousands.
#[test]
fn plans_that_cannot_pack_every_block() {
    use {Algorithm::*, OpKind::*};
    let (even, uneven) = ((0..22).map(|rank| rank / 2), (0..23_usize).map(usize::isqrt));
    for topology in
        [Topology::from_labels(0..15), Topology::from_labels(even), Topology::from_labels(uneven)]
    {
        let size = topology.size();
        for (max_chunks, in_place) in [(1, false), (4, true), (16, false), (32, true)] {
            let check = |call: Call, algorithm: Algorithm| {
                println!("{algorithm:?}, {max_chunks} chunks, {call:?}, {:?}", topology.nodes());
                let plan = |rank| {
                    algorithm.plan_packing(max_chunks, call.kind, call.root, rank, &topology)
                };
                check_on_both_paths(&call, plan, &topology);
            };
            for (kind, algorithm, count) in [
                (AllGather, Halving, 7),
                (ReduceScatter, Halving, 7),
                (Gather, Tree, 7),
                (Scatter, Tree, 7),
                (AllToAll, Bruck, 3),
                (AllReduce, Halving, 99),
                (Reduce, Halving, 99),
                (Broadcast, Halving, 99),
                (Scan, Tree, 25),
                (ExclusiveScan, Tree, 25),
            ] {
                check(Call::uniform(kind, size - 2, size, count, in_place), algorithm);
            }
            for kind in [AllGather, ReduceScatter] {
                check(Call::vector(kind, 0, size, &[5, 0, 1, 8, 2], in_place), Halving);
            }
        }
    }
}

#[test]
fn the_table_has_a_plan_for_every_length() {
    for (size, nodes) in (1..=33).flat_map(|size| (1..=size).map(move |nodes| (size, nodes))) {
        let topology = Topology::from_labels((0..size).map(|rank| rank % nodes));
        let table = AlgorithmTable::new(&topology);
        for kind in collectives() {
            let rows = table.rows(kind);
            assert!(rows.is_sorted_by(|a, b| a.0 > b.0) && rows.last().unwrap().0 == 0, "{rows:?}");
            assert!(rows.iter().all(|row| algorithms(kind, &topology).any(|a| a == row.1)));
        }
    }
}

#[test]
#[should_panic(expected = "wrong output")]
fn the_checker_notices_another_order_of_reduction() {
    let (real, planned) = (Topology::from_labels([0, 1, 2]), Topology::from_labels([0, 1, 1]));
    let plans = (0..3).map(|rank| Algorithm::Tree.plan(OpKind::AllReduce, 0, rank, &planned));
    let plans: Vec<_> = plans.flatten().collect();
    machine::check_plans(&Call::uniform(OpKind::AllReduce, 0, 3, 9, false), &plans, &real, 2);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_checker_notices_an_understated_load() {
    let topology = Topology::from_labels([0; 8]);
    let plans = (0..8).map(|rank| Algorithm::Direct.plan(OpKind::AllToAll, 0, rank, &topology));
    let plans: Vec<_> = plans.flatten().map(|plan| Plan { load: 6, ..plan }).collect();
    machine::check_plans(&Call::uniform(OpKind::AllToAll, 0, 8, 9, false), &plans, &topology, 2);
}

#[test]
#[should_panic(expected = "overwrites an unread message")]
fn the_checker_notices_an_unsafe_zero_copy_send() {
    let topology = Topology::from_labels([0; 2]);
    let plans =
        (0..2).filter_map(|rank| Algorithm::Direct.plan(OpKind::AllReduce, 0, rank, &topology));
    let plans = Vec::from_iter(plans.map(|plan| Plan { keeps_what_it_sends: true, ..plan }));
    machine::check_plans(&Call::uniform(OpKind::AllReduce, 0, 2, 9, true), &plans, &topology, 2);
}

/// The ranks have different counts of their own, but must choose the same algorithm.
#[test]
fn a_vector_call_is_chosen_by_its_largest_block() {
    let table = AlgorithmTable::new(&Topology::from_labels(0..3));
    for kind in [OpKind::AllGather, OpKind::ReduceScatter] {
        for (largest, algorithm) in [(9, Algorithm::Halving), (1 << 20, Algorithm::Pairwise)] {
            let call = Call::vector(kind, 0, 3, &[0, largest, 5], false);
            assert_eq!([0, 1, 2].map(|rank| table.choose(&call.op(rank))), [algorithm; 3]);
        }
    }
}

fn topologies() -> impl Strategy<Value = Topology> {
    let labels = (1..10_u8).prop_flat_map(|nodes| prop::collection::vec(0..nodes, 1..=24));
    labels.prop_map(Topology::from_labels)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: if std::env::var_os("ICCL_TEST_FULL").is_some() { 5000 } else { 200 },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn uniform_calls(
        topology in topologies(),
        root: prop::sample::Index,
        count in prop_oneof![0..4_usize, 0..200_usize],
        chunk in 1..40_usize,
        in_place: bool,
    ) {
        let size = topology.size();
        for kind in collectives() {
            let call = Call::uniform(kind, root.index(size), size, count, in_place);
            algorithms(kind, &topology).for_each(|algorithm| check(&call, algorithm, &topology, chunk));
        }
    }

    #[test]
    fn vector_calls(
        topology in topologies(),
        root: prop::sample::Index,
        counts in prop::collection::vec(prop_oneof![Just(0), 0..4_usize, 0..60_usize], 1..50),
        chunk in 1..20_usize,
        in_place: bool,
    ) {
        use OpKind::*;
        let (size, table) = (topology.size(), AlgorithmTable::new(&topology));
        for kind in [AllGather, Gather, Scatter, ReduceScatter, AllToAll] {
            let call = Call::vector(kind, root.index(size), size, &counts, in_place);
            match kind {
                AllGather | ReduceScatter => algorithms(kind, &topology)
                    .for_each(|algorithm| check(&call, algorithm, &topology, chunk)),
                _ => check(&call, table.choose(&call.op(0)), &topology, chunk),
            }
        }
    }
}
