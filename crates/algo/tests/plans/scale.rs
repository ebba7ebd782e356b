//! What plans cost in a large world. `docs/scale.md` shows the tables that this calculates.

use std::collections::HashSet;
use std::fmt::Write;

use iccl_algo::{
    Algorithm, AlgorithmTable, BufferKind, ChunkSchedule, Chunking, NETWORK_CHUNK_BYTES, Source,
    Step,
};
use iccl_core::{DataType, Extent, MAX_RANKS, Op, OpKind, ReduceOp, Topology};

use crate::call::Call;

/// The maximum of each cost over the ranks or nodes.
#[derive(Debug, Default)]
struct Cost {
    /// Messages between nodes, each of which has to wait for the one before.
    steps: usize,
    rank_bytes: usize,
    node_bytes: usize,
    /// Ranks on other nodes that one rank sends to or receives from.
    connections: usize,
    /// The largest message between nodes.
    message_bytes: usize,
    scratch_bytes: usize,
}

/// An `f32` call whose larger buffer has `bytes`.
fn call(kind: OpKind, bytes: usize, size: usize) -> Op {
    let has_blocks = <[_; 2]>::from(kind.extents(true)).contains(&Extent::PerRank);
    let count = bytes / 4 / if has_blocks { size } else { 1 };
    let op = Call::uniform(kind, 0, size, count, false).op(0);
    Op { dtype: DataType::F32, reduce: op.reduce.and(Some(ReduceOp::Sum)), ..op }
}

fn cost(kind: OpKind, bytes: usize, topology: &Topology) -> (Algorithm, Cost) {
    cost_on(0..topology.nodes().len(), kind, bytes, topology)
}

/// The cost of a [`call`], as far as the plans of the ranks on `nodes` show it.
fn cost_on(
    nodes: impl IntoIterator<Item = usize>,
    kind: OpKind,
    bytes: usize,
    topology: &Topology,
) -> (Algorithm, Cost) {
    let op = call(kind, bytes, topology.size());
    let algorithm = AlgorithmTable::new(topology).choose(&op);
    let (mut cost, mut sending_stages) = (Cost::default(), HashSet::new());
    for node in nodes {
        let is_remote = |peer: &usize| topology.node_of(*peer) != node;
        let mut node_bytes = 0;
        for &rank in &topology.nodes()[node] {
            let plan = algorithm.plan(kind, 0, rank, topology).unwrap();
            let chunk_bytes = Chunking::chunk_bytes(&plan, NETWORK_CHUNK_BYTES).unwrap();
            let chunking = Chunking::new(&op, &plan, chunk_bytes);
            let ticks = (0..chunking.ticks(&plan)).rev();
            let last_round = ticks.filter_map(|tick| chunking.round(tick, 0)).next().unwrap();
            let full_chunks = last_round / plan.passes;
            let (mut sent, mut messages, mut peers) = (0, 0, Vec::new());
            for (stage, step) in &plan.steps {
                let known = peers.len();
                peers.extend(peers_of(step).filter(is_remote));
                if peers.len() == known {
                    continue;
                }
                let Step::Send { chunk, to } = step else {
                    sending_stages.insert(stage.saturating_sub(1));
                    continue;
                };
                let bytes = |index: usize| {
                    let round = index * plan.passes + chunk.pass as usize;
                    chunking.locate(&op, &plan, chunk, round).bytes.len()
                };
                sent += to.len() * (full_chunks * bytes(0) + bytes(full_chunks));
                cost.message_bytes = cost.message_bytes.max(bytes(0));
                sending_stages.insert(*stage);
                messages += 1;
            }
            peers.sort_unstable();
            peers.dedup();
            node_bytes += sent;
            cost.rank_bytes = cost.rank_bytes.max(sent);
            cost.connections = cost.connections.max(peers.len());
            cost.scratch_bytes = cost.scratch_bytes.max(chunking.scratch_bytes(&op, &plan));
            let steps = match algorithm {
                // These have one stage, whose messages follow each other.
                Algorithm::Bruck | Algorithm::Paced => messages,
                // Every stage up to the last is a step on some node, which may not be in `nodes`.
                Algorithm::Binary => sending_stages.iter().copied().max().unwrap_or(0),
                _ => sending_stages.len(),
            };
            cost.steps = cost.steps.max(steps);
        }
        cost.node_bytes = cost.node_bytes.max(node_bytes);
    }
    (algorithm, cost)
}

fn peers_of(step: &Step) -> impl Iterator<Item = usize> {
    let (ranks, sources) = match step {
        Step::Send { to, .. } => (&to[..], &[][..]),
        Step::Recv { from, .. } => (std::slice::from_ref(from), &[][..]),
        Step::Reduce { sources, .. } => (&[][..], &sources[..]),
        Step::Copy { .. } => (&[][..], &[][..]),
    };
    ranks.iter().copied().chain(sources.iter().filter_map(|source| match source {
        Source::Peer(peer) => Some(*peer),
        Source::Local(_) => None,
    }))
}

fn cluster(nodes: usize, ranks_per_node: usize) -> Topology {
    Topology::from_labels((0..nodes * ranks_per_node).map(|rank| rank / ranks_per_node))
}

fn levels(nodes: usize) -> usize {
    nodes.next_power_of_two().ilog2() as usize
}

#[test]
fn small_calls_take_a_logarithmic_number_of_steps() {
    for nodes in [2, 3, 7, 33, 100, 128] {
        for kind in crate::collectives() {
            let max = match kind {
                OpKind::AllToAll => (levels(nodes) + 1).max(4),
                _ if kind.is_scan() => 2 * levels(nodes),
                _ => levels(nodes),
            };
            let (_, cost) = cost(kind, 8 * nodes, &cluster(nodes, 2));
            assert!((1..=max).contains(&cost.steps), "{kind} on {nodes} nodes: {cost:?}");
        }
    }
}

#[test]
fn large_calls_take_few_steps_and_send_little_more_than_they_must() {
    for nodes in [2_usize, 3, 5, 6, 7, 9, 11, 15, 16, 17, 33, 100, 128] {
        let bytes = nodes << 24;
        let others = bytes / nodes * (nodes - 1);
        let is_even = nodes < 16 || nodes.is_power_of_two();
        for (kind, max) in [
            (OpKind::AllReduce, 2 * others + if is_even { 0 } else { 2 * others * 3 / 100 }),
            (OpKind::ReduceScatter, others),
            (OpKind::AllGather, others),
            (OpKind::Broadcast, bytes),
        ] {
            let (_, cost) = cost(kind, bytes, &cluster(nodes, 2));
            let is_lean = (others..=max + max / 1000).contains(&cost.node_bytes);
            let max_steps = levels(nodes) * if kind == OpKind::AllReduce { 2 } else { 1 };
            assert!(is_lean && cost.steps <= max_steps, "{kind} on {nodes} nodes: {cost:?}");
        }
    }
}

#[test]
fn a_large_scan_sends_its_bytes_once_and_needs_little_memory() {
    for kind in [OpKind::Scan, OpKind::ExclusiveScan] {
        for nodes in [2, 5, 33] {
            let (_, cost) = cost(kind, 1 << 30, &cluster(nodes, 2));
            assert!(cost.node_bytes == 1 << 30 && cost.scratch_bytes <= 1 << 20, "{cost:?}");
        }
    }
}

#[test]
fn a_large_all_gather_copies_only_its_own_block_and_keeps_large_chunks() {
    for (nodes, ranks_per_node) in [(2, 1), (5, 3), (100, 8), (MAX_RANKS, 1)] {
        let topology = cluster(nodes, ranks_per_node);
        let op = call(OpKind::AllGather, topology.size() << 20, topology.size());
        let algorithm = AlgorithmTable::new(&topology).choose(&op);
        let plan = algorithm.plan(op.kind, 0, 1, &topology).unwrap();
        assert!(plan.scratch_usage.is_none() && plan.keeps_what_it_sends);
        let copies = plan.steps.iter().filter(|(_, step)| matches!(step, Step::Copy { .. }));
        let copied = Vec::from_iter(copies.map(|(_, step)| step.local_source().unwrap().buffer));
        assert_eq!(copied, [BufferKind::Input]);
        assert!(Chunking::chunk_bytes(&plan, NETWORK_CHUNK_BYTES).unwrap() >= 64 << 10);
    }
}

/// Every plan of the table exists, has chunks of a useful size, and grows only with the number of
/// ranks. The last rank stands for all, since all have the same chunk size.
#[test]
fn no_call_is_refused_on_the_most_ranks() {
    let one_large_node = (0..MAX_RANKS).map(|rank| rank.saturating_sub(2047).div_ceil(8));
    for topology in [
        cluster(MAX_RANKS - 1, 1),
        cluster(8191, 8),
        cluster(31, 2048),
        Topology::from_labels(one_large_node),
    ] {
        let (table, size) = (AlgorithmTable::new(&topology), topology.size());
        for kind in crate::collectives() {
            for &(_, algorithm) in table.rows(kind) {
                let plan = algorithm.plan(kind, 0, size - 1, &topology).unwrap();
                let chunk_bytes = Chunking::chunk_bytes(&plan, NETWORK_CHUNK_BYTES);
                let (steps, nodes) = (plan.steps.len(), topology.nodes().len());
                assert!(
                    chunk_bytes >= Some(128) && steps <= 5 * size,
                    "{algorithm} {kind} on {nodes} nodes: {steps} steps of {chunk_bytes:?} bytes"
                );
            }
        }
    }
}

/// Checks the manual's table for `nodes` of 8 ranks.
fn check_the_manual(nodes: usize, sizes: [usize; 2]) {
    let (topology, mut table) = (cluster(nodes, 8), String::new());
    // No node of a scan stands for the others, so the manual describes those in words.
    for kind in crate::collectives().filter(|kind| !kind.is_scan()) {
        // With a power of two, all nodes are alike, or none has more to do than both the root's and
        // the next one.
        let sample =
            0..if nodes.is_power_of_two() { 1 + usize::from(kind.is_rooted()) } else { nodes };
        for &bytes in if kind == OpKind::Barrier { &[0][..] } else { &sizes } {
            let (algorithm, cost) = cost_on(sample.clone(), kind, bytes, &topology);
            let Cost { steps, connections, .. } = cost;
            let [bytes, rank, node, message, scratch] =
                [bytes, cost.rank_bytes, cost.node_bytes, cost.message_bytes, cost.scratch_bytes]
                    .map(in_units);
            let figures =
                format!("{steps} | {rank} | {node} | {message} | {connections} | {scratch}");
            writeln!(table, "| `{kind}` | {bytes} | {algorithm} | {figures} |").unwrap();
        }
    }
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/scale.md");
    let manual = std::fs::read_to_string(manual).unwrap_or_default();
    assert!(manual.contains(&table), "docs/scale.md should have these rows:\n{table}");
}

#[test]
fn the_manual_shows_the_costs_of_1024_ranks() {
    check_the_manual(128, [4 << 10, 1 << 30]);
}

#[test]
fn the_manual_shows_the_costs_of_100_nodes() {
    check_the_manual(100, [4 << 10, 800 << 20]);
}

#[test]
fn the_manual_shows_the_costs_of_65536_ranks() {
    check_the_manual(8192, [256 << 10, 16 << 30]);
}

fn in_units(bytes: usize) -> String {
    let power = bytes.max(1).ilog2() / 10;
    let value = bytes as f64 / f64::from(1 << (10 * power));
    let digits = if value < 10.0 && value.fract() != 0.0 { 2 } else { 0 };
    format!("{value:.digits$} {}", ["B", "KiB", "MiB", "GiB"][power as usize])
}
