//! The pairwise tree of nodes, and the routes that items take through it.
//!
//! Each item has a home node. In every subtree one node represents the item: the home if it is in
//! the subtree, and otherwise the node that is reached by descending along the home's bits. Where
//! two subtrees join, their two representatives are joined by an [`Edge`].
//!
//! Followed towards the homes, the edges are recursive halving; followed away from them, recursive
//! doubling (Thakur, Rabenseifner and Gropp, 2005). With one home they are a binomial tree.

use std::ops::Range;

/// Where some items cross between the two halves of a subtree.
pub(super) struct Edge {
    /// The halves have up to 2^level nodes.
    pub level: usize,
    pub items: Range<usize>,
    /// The end that is nearer the items' homes.
    pub near: usize,
    pub far: usize,
}

impl Edge {
    /// Whether the path from the items' homes to `node` includes this edge.
    pub(super) fn leads_to(&self, node: usize) -> bool {
        node >> self.level == self.far >> self.level
    }
}

/// The number of levels in a tree of `nodes`.
pub(super) fn levels(nodes: usize) -> usize {
    nodes.next_power_of_two().ilog2() as usize
}

/// Items that are sorted by this key of their homes cross each edge as one contiguous range.
pub(super) fn sort_key(home: usize) -> usize {
    home.reverse_bits()
}

/// The node that represents `home` in the subtree of up to 2^`level` nodes that begins with
/// `first`. It is `first` or lies below `nodes`.
pub(super) fn representative(nodes: usize, first: usize, level: usize, home: usize) -> usize {
    let bits = (0..level).rev().map(|bit| home & (1 << bit));
    bits.fold(first, |node, bit| if node + bit < nodes { node + bit } else { node })
}

/// The edges of items numbered from `first` whose homes are `homes`, lowest level first. With a
/// `node`, only those that end on it.
pub(super) fn edges(nodes: usize, first: usize, homes: &[usize], node: Option<usize>) -> Vec<Edge> {
    let mut edges = Vec::new();
    for level in 0..levels(nodes) {
        let half = 1 << level;
        let right_halves = match node.map(|node| (node >> level | 1) << level) {
            Some(right) => right..nodes.min(right + 1),
            None => half..nodes,
        };
        let mut start = first;
        for run in homes.chunk_by(|a, b| (a ^ b) % (2 * half) == 0) {
            let (home, items) = (run[0], start..start + run.len());
            start = items.end;
            for right in right_halves.clone().step_by(2 * half) {
                let [left, right] =
                    [right - half, right].map(|first| representative(nodes, first, level, home));
                let (near, far) = if home & half == 0 { (left, right) } else { (right, left) };
                if node.is_none_or(|node| node == near || node == far) {
                    edges.push(Edge { level, items: items.clone(), near, far });
                }
            }
        }
    }
    edges
}

/// The most items that cross the edges of any one node.
pub(super) fn max_traffic(nodes: usize, homes: &[usize]) -> usize {
    let mut traffic = vec![0; nodes];
    for edge in edges(nodes, 0, homes, None) {
        traffic[edge.near] += edge.items.len();
        traffic[edge.far] += edge.items.len();
    }
    traffic.into_iter().max().unwrap_or(0)
}
