//! Measures the paths between nodes at start-up, and derives the one that all ranks plan for.
//!
//! The first rank of each node probes the next node, and one all-gather shares the results. A child
//! communicator measures nothing: it inherits from its parent.

use std::sync::Arc;

use bytemuck::Zeroable;
use iccl_bootstrap::Bootstrap;
use iccl_core::clock::Deadline;
use iccl_core::transport::Credits;
use iccl_core::{NetworkPath, Result, Settings};

use crate::control::ControlPlane;

/// What the ranks of a communicator know of the paths between their nodes. All know the same.
#[derive(Clone)]
pub(crate) enum Paths {
    /// One path stands for all.
    Uniform(NetworkPath),
    Ring {
        /// The path from each node to the next, in the communicator that measured them.
        hops: Arc<[NetworkPath]>,
        /// By rank, its node in that communicator.
        nodes: Vec<u32>,
    },
}

impl Paths {
    /// Measures the paths of a communicator that spans nodes. This is a collective.
    pub(super) fn measure(
        bootstrap: &mut Bootstrap<'_>,
        control_plane: &ControlPlane,
        settings: &Settings,
        has_provider: bool,
    ) -> Result<Self> {
        let (rank, topology) = (control_plane.peers.rank, &control_plane.peers.topology);
        let nodes = topology.nodes();
        let mine = match settings.network_path {
            None if topology.local_rank(rank) == 0 => {
                let next = nodes[(topology.node_of(rank) + 1) % nodes.len()][0];
                // The others are already waiting for this rank, against their own deadlines.
                let path = control_plane.probe(next, &Deadline::after(settings.timeout / 8));
                // A provider's network need not be the one that TCP takes, but is no nearer.
                let applies = |path: &NetworkPath| !has_provider || path.credits() > Credits::MIN;
                path.map(|path| path.map(|it| if applies(&it) { it } else { NetworkPath::ASSUMED }))
            }
            path => Ok(path),
        };
        let mine = mine.map(|path| path.unwrap_or(NetworkPath::zeroed()));
        let all = bootstrap.allgather(mine, &Deadline::after(settings.timeout))?;
        // A hop whose probe has failed must not make a long path count as a short one.
        let longest = all.iter().copied().max().filter(|&it| it != Zeroable::zeroed());
        let hop = |ranks: &Vec<usize>| {
            let known = ranks.iter().map(|&rank| all[rank]).filter(|&it| it != Zeroable::zeroed());
            known.max().or(longest).unwrap_or(NetworkPath::ASSUMED)
        };
        Ok(Self::Ring {
            hops: nodes.iter().map(hop).collect(),
            nodes: (0..topology.size()).map(|rank| topology.node_of(rank) as u32).collect(),
        })
    }

    /// What a communicator of `members` inherits.
    pub(crate) fn among(&self, members: &[usize]) -> Self {
        let Self::Ring { hops, nodes } = self else { return self.clone() };
        let nodes = members.iter().map(|&member| nodes[member]).collect();
        Self::Ring { hops: Arc::clone(hops), nodes }
    }

    /// The longest path that the ranks need, since a collective waits for that one.
    ///
    /// Their nodes cut the ring into arcs, and all arcs but one connect them. Leaving out the longest
    /// gives the ranks of one site their own path, even if the ring leads through another site.
    pub(crate) fn longest(&self) -> NetworkPath {
        let (hops, mut nodes) = match self {
            Self::Uniform(path) => return *path,
            Self::Ring { hops, nodes } => (hops, nodes.clone()),
        };
        nodes.sort_unstable();
        nodes.dedup();
        let first_again = nodes.first().map(|first| first + hops.len() as u32);
        let ends = nodes.iter().skip(1).copied().chain(first_again);
        let arc = |(&start, end)| (start..end).map(|node| hops[node as usize % hops.len()]).max();
        let mut arcs: Vec<_> = nodes.iter().zip(ends).filter_map(arc).collect();
        arcs.sort_unstable();
        arcs.iter().rev().nth(1).copied().unwrap_or(NetworkPath::ASSUMED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_within_one_site_does_not_inherit_the_path_between_sites() {
        let [near, nearer, far] =
            ["90us,9Gbit", "50us,9Gbit", "20ms,1Gbit"].map(|it| NetworkPath::parse(it).unwrap());
        // Nodes 1 to 3 are one site, and nodes 4 and 0 another. Each has two ranks.
        let hops = [far, near, nearer, far, nearer].into();
        let world = Paths::Ring { hops, nodes: (0..10).map(|rank| rank / 2).collect() };
        assert_eq!(world.longest(), far);
        for (members, path) in [
            (&[2, 3, 6][..], near),
            (&[7, 4], nearer),
            (&[0, 9], nearer),
            (&[1, 2], far),
            (&[4, 8], far),
            (&[4, 5], NetworkPath::ASSUMED),
        ] {
            assert_eq!(world.among(members).longest(), path, "{members:?}");
        }
        assert_eq!(world.among(&[8, 6, 4, 2]).among(&[1, 2]).longest(), nearer);
    }
}
