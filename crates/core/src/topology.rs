//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// The hosts of a communicator, ordered by their lowest rank, each with its ranks ascending.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    hosts: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    places: Vec<(usize, usize)>,
}

impl Topology {
    /// Puts ranks with equal labels on one host.
    pub fn from_labels<L: Hash + Eq>(labels: impl IntoIterator<Item = L>) -> Self {
        let mut numbers = HashMap::new();
        let mut topology = Self { hosts: Vec::new(), places: Vec::new() };
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert(topology.hosts.len());
            if host == topology.hosts.len() {
                topology.hosts.push(Vec::new());
            }
            topology.places.push((host, topology.hosts[host].len()));
            topology.hosts[host].push(rank);
        }
        topology
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.places.len()
    }

    /// The ranks of each host.
    #[inline]
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// The index of `rank`'s host.
    #[inline]
    pub fn host_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The position of `rank` among the ranks of its host.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The ranks of `rank`'s host, itself included.
    #[inline]
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of(rank)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_ordered_by_their_lowest_rank() {
        let topology = Topology::from_labels("zazba".chars());
        assert_eq!(topology.hosts(), [vec![0, 2], vec![1, 4], vec![3]]);
        assert_eq!((topology.host_of(4), topology.local_rank(4)), (1, 1));
    }
}
