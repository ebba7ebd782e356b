//! Which algorithm serves which call.

use std::fmt;

use iccl_core::settings::parse_bytes;
use iccl_core::{NetworkPath, Op, OpKind, Topology};

use crate::all_to_all::MAX_EXCHANGES;
use crate::chunking::{NETWORK_CHUNK_BYTES, ONE_WAY_CHUNK_BYTES, largest_block, local_chunk_bytes};
use crate::hierarchical::{pairwise, pipeline};
use crate::{Algorithm, Chunking};

/// A reduction within one node is sliced once that saves a rank from reading this many bytes, which
/// is about what the second step costs.
const MIN_SLICING_GAIN_BYTES: usize = 16 << 10;

/// Between two ranks, slices move no fewer bytes, but they halve the arithmetic, and allow
/// zero-copy sends even in place. From this size on, that makes up for the second step.
const PAIR_SLICING_BYTES: usize = 512 << 10;

/// A sliced scan makes this many passes over a rank's bytes, and a direct one up to one for each rank.
const SLICED_SCAN_PASSES: usize = 6;

/// The most bytes that a network moves while a rank posts one message. Unlike the latency, that time
/// does not grow with the path.
const MESSAGE_COST_BYTES: usize = 32 << 10;

/// The delay that each node adds while a broadcast's pipeline fills, as bytes moved. On a long path
/// it is the latency instead.
const CHAIN_FILL_BYTES: usize = 512 << 10;

/// From this size, a chunk is worth a message of its own between nodes, which costs about as much as
/// packing and unpacking it.
const OWN_MESSAGE_BYTES: usize = 16 << 10;

/// The more blocks are packed, the smaller and the costlier are their chunks. So blocks of at least
/// an eighth of [`OWN_MESSAGE_BYTES`] are packed only up to this total.
const MAX_PACKED_BYTES: usize = 8 << 20;

/// The algorithms for one collective, each with the smallest block size in bytes for which it is
/// chosen. The first row that fits is used.
type Rows = Vec<(usize, Algorithm)>;

/// The algorithm selection of one communicator. It depends only on what all ranks agree on.
///
/// It prints as a line for each collective, such as `all_reduce=direct,sliced@8192`: the algorithm
/// for small blocks, and each later one with the size in bytes from which it takes over.
#[derive(Clone, Debug)]
pub struct AlgorithmTable {
    by_size: Vec<Rows>,
    /// The rows for vector collectives, by their largest block. There is only one where the ranks
    /// know different counts, since the choice cannot depend on those.
    vector: Vec<Rows>,
}

impl AlgorithmTable {
    /// The library's choices for `topology`, on a network that has not been measured.
    pub fn new(topology: &Topology) -> Self {
        Self::on_path(topology, NetworkPath::ASSUMED)
    }

    /// The library's choices for `topology`, whose nodes are `path` apart.
    pub fn on_path(topology: &Topology, path: NetworkPath) -> Self {
        let by_size: Vec<_> = OpKind::ALL.iter().map(|&kind| rows(kind, topology, path)).collect();
        let for_vector = |(kind, rows): (&OpKind, &Rows)| match kind {
            OpKind::AllGather | OpKind::ReduceScatter => rows.clone(),
            _ => Vec::from_iter(rows.first().map(|&(_, for_largest)| (0, for_largest))),
        };
        Self { vector: OpKind::ALL.iter().zip(&by_size).map(for_vector).collect(), by_size }
    }

    /// Replaces the choices for the collectives that `text` names, in the printed form, separated
    /// by white space or `;`. Vector collectives keep theirs.
    ///
    /// An algorithm that does not suit `topology` is skipped, so that one text can serve a
    /// communicator and those split from it. The error says what would be accepted.
    pub fn apply_overrides(&mut self, text: &str, topology: &Topology) -> Result<(), String> {
        for entry in text.split([';', ' ', '\t', '\r', '\n']).filter(|entry| !entry.is_empty()) {
            let form =
                || "entries like all_reduce=direct,sliced@8K, with sizes that ascend".to_owned();
            let (name, choices) = entry.split_once('=').ok_or_else(form)?;
            let kind = named(name, OpKind::ALL.iter().filter(|kind| kind.is_collective()))?;
            let suits = |it: &Algorithm, topology| it.plan(kind, 0, 0, topology).is_some();
            let shapes = [[0, 0], [0, 1]].map(Topology::from_labels);
            let known =
                Algorithm::ALL.iter().filter(|it| shapes.iter().any(|shape| suits(it, shape)));

            let mut rows = Rows::new();
            for choice in choices.split(',') {
                let (name, min_bytes) = choice.split_once('@').unwrap_or((choice, "0"));
                let ascends = |min_bytes: &usize| rows.first().is_none_or(|row| row.0 < *min_bytes);
                let min_bytes = parse_bytes(min_bytes).filter(ascends).ok_or_else(form)?;
                let algorithm =
                    named(name, known.clone()).map_err(|all| format!("for {kind} {all}"))?;
                rows.insert(0, (min_bytes, algorithm));
            }
            rows.retain(|(_, algorithm)| suits(algorithm, topology));
            let lowest = rows.last().map_or(usize::MAX, |row| row.0);
            let own = &mut self.by_size[kind as usize];
            own.retain(|row| row.0 < lowest);
            own.splice(..0, rows);
        }
        Ok(())
    }

    /// The algorithms for non-vector calls of `kind`, each with the smallest size for which it is
    /// chosen.
    pub fn rows(&self, kind: OpKind) -> &[(usize, Algorithm)] {
        &self.by_size[kind as usize]
    }

    /// The algorithm for `op`.
    #[inline]
    pub fn choose(&self, op: &Op) -> Algorithm {
        if op.vector {
            return match &self.vector[op.kind as usize][..] {
                &[(_, only)] => only,
                rows => first_fit(rows, largest_block(op) * op.dtype.size()),
            };
        }
        first_fit(self.rows(op.kind), op.count * op.dtype.size())
    }
}

#[inline]
fn first_fit(rows: &[(usize, Algorithm)], bytes: usize) -> Algorithm {
    let row = rows.iter().find(|(min_bytes, _)| bytes >= *min_bytes);
    row.map_or(Algorithm::Direct, |(_, algorithm)| *algorithm)
}

fn named<'a, T: Copy + fmt::Display + 'a>(
    name: &str,
    all: impl Iterator<Item = &'a T> + Clone,
) -> Result<T, String> {
    let found = all.clone().find(|it| it.to_string().eq_ignore_ascii_case(name));
    found
        .copied()
        .ok_or_else(|| format!("one of {}", Vec::from_iter(all.map(T::to_string)).join(", ")))
}

impl fmt::Display for AlgorithmTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, rows) in
            OpKind::ALL.iter().zip(&self.by_size).filter(|(_, rows)| !rows.is_empty())
        {
            let choices = rows.iter().rev().map(|(min_bytes, algorithm)| match min_bytes {
                0 => algorithm.to_string(),
                _ => format!("{algorithm}@{min_bytes}"),
            });
            writeln!(f, "{kind}={}", Vec::from_iter(choices).join(","))?;
        }
        Ok(())
    }
}

fn rows(kind: OpKind, topology: &Topology, path: NetworkPath) -> Rows {
    use {Algorithm::*, OpKind::*};
    let (size, nodes) = (topology.size(), topology.nodes().len());
    let step_bytes = path.step_bytes();
    let message_bytes = step_bytes.min(MESSAGE_COST_BYTES);
    let fill_bytes = CHAIN_FILL_BYTES.max(2 * step_bytes);
    // Forwarding a block saves messages, and adds its bytes to each of a logarithmic number of steps.
    let worth_forwarding = message_bytes / 8 / (size.ilog2() as usize).max(1);
    let mut rows = match kind {
        Send | Recv => vec![],
        AllReduce | Reduce if nodes == 1 && size > 2 => {
            vec![(MIN_SLICING_GAIN_BYTES / (size - 2), Sliced), (0, Direct)]
        }
        AllReduce if nodes == 1 && size == 2 => vec![(PAIR_SLICING_BYTES, Sliced), (0, Direct)],
        Scan | ExclusiveScan if nodes == 1 && size > SLICED_SCAN_PASSES => {
            // Its second step has four parts for each rank.
            vec![(4 * MIN_SLICING_GAIN_BYTES / (size - SLICED_SCAN_PASSES), Sliced), (0, Direct)]
        }
        _ if nodes == 1 => vec![(0, Direct)],
        Barrier => vec![(0, Tree)],
        AllReduce | Reduce => {
            let mut rows = vec![(step_bytes, Halving), (0, Tree)];
            if let Some(slices) = pairwise::slices(topology).filter(|_| kind == AllReduce) {
                // Up to three nodes, it sends no more messages than halving does.
                let own_messages = if nodes > 3 { slices * OWN_MESSAGE_BYTES } else { 0 };
                // From three nodes on, it takes no more steps than the tree.
                let min_bytes =
                    own_messages.max(if nodes > 2 { message_bytes } else { step_bytes });
                rows.retain(|row| row.0 < min_bytes);
                rows.insert(0, (min_bytes, Pairwise));
            }
            rows
        }
        Broadcast => {
            // A chain has the larger chunks, so it is better wherever it has no more steps.
            let steps = pipeline::tree_depth(nodes);
            let pipeline = if nodes - 1 <= steps { Chain } else { Binary };
            let filled = ((steps - 1) * fill_bytes).max(step_bytes);
            vec![(filled, pipeline), (step_bytes, Halving), (0, Tree)]
        }
        AllGather | ReduceScatter => {
            let packed = (MAX_PACKED_BYTES / size).clamp(OWN_MESSAGE_BYTES / 8, OWN_MESSAGE_BYTES);
            vec![(packed, Pairwise), (0, Halving)]
        }
        Gather | Scatter => vec![(worth_forwarding, Direct), (0, Tree)],
        AllToAll if size > MAX_EXCHANGES => vec![(worth_forwarding, Paced), (0, Bruck)],
        AllToAll => vec![(0, Paced)],
        // Among a few ranks, a chain has no more steps than the way up a tree and down again.
        Scan | ExclusiveScan if size - 1 <= 2 * pipeline::tree_depth(size) => vec![(0, Chain)],
        // The tree passes every rank's block through its root twice.
        Scan | ExclusiveScan => vec![(message_bytes / 8, Chain), (0, Tree)],
    };
    rows.dedup_by_key(|(min_bytes, _)| *min_bytes);
    rows
}

/// The block sizes in bytes at which a collective changes its algorithm or needs another round, for
/// tests to aim at. `cache` is as for [`local_chunk_bytes`].
pub fn thresholds(
    kind: OpKind,
    topology: &Topology,
    path: NetworkPath,
    cache: usize,
) -> Vec<usize> {
    let mut thresholds = Vec::new();
    for (min_bytes, algorithm) in rows(kind, topology, path) {
        if min_bytes > 0 {
            thresholds.push(min_bytes);
        }
        let Some(plan) = algorithm.plan(kind, 0, 0, topology) else { continue };
        let one_way = kind.is_rooted().then_some(*ONE_WAY_CHUNK_BYTES.start()).into_iter();
        for max_bytes in one_way.chain([local_chunk_bytes(cache), NETWORK_CHUNK_BYTES]) {
            let chunk_bytes = Chunking::chunk_bytes(&plan, max_bytes);
            thresholds.extend(chunk_bytes.map(|bytes| bytes * plan.slices.unwrap_or(1)));
        }
    }
    thresholds.sort_unstable();
    thresholds.dedup();
    thresholds
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overridden(text: &str, topology: &Topology) -> Result<String, String> {
        let mut table = AlgorithmTable::new(topology);
        table.apply_overrides(text, topology).map(|()| table.to_string())
    }

    #[test]
    fn what_is_printed_can_be_read() {
        for nodes in [1, 2, 5] {
            let topology = Topology::from_labels((0..10).map(|rank| rank % nodes));
            let printed = AlgorithmTable::new(&topology).to_string();
            assert_eq!(overridden(&printed, &topology).unwrap(), printed);
        }
    }

    #[test]
    fn an_entry_replaces_the_sizes_that_it_covers_where_it_suits() {
        let text = "ALL_REDUCE=Direct@1m; all_to_all=bruck,paced@1K broadcast=chain";
        let printed = overridden(text, &Topology::from_labels([0; 4])).unwrap();
        for line in [
            "all_reduce=direct,sliced@8192,direct@1048576",
            "all_to_all=bruck,paced@1024",
            "broadcast=direct",
        ] {
            assert!(printed.lines().any(|it| it == line), "{line} is not in {printed}");
        }
    }

    #[test]
    fn a_mistake_says_what_is_accepted() {
        for (text, accepted) in [
            ("allreduce=direct", "all_reduce, reduce"),
            ("all_reduce=ring", "direct, sliced, tree, halving"),
            ("all_reduce", "entries like"),
            ("all_reduce=direct@2K,sliced@1K", "ascend"),
            ("all_reduce=direct@lots", "entries like"),
        ] {
            assert!(
                overridden(text, &Topology::from_labels([0; 2])).unwrap_err().contains(accepted),
                "{text}"
            );
        }
    }
}
