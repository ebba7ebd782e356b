//! The message sizes at which the library's behaviour changes.

use comm::DataType;
use iccl_core::{NetworkPath, OpKind, Topology};

use super::Suite;

/// The length of a block, independent of its element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Count {
    bytes: usize,
    more_elements: isize,
}

impl Count {
    pub(super) fn of(self, dtype: DataType) -> usize {
        (self.bytes / dtype.size()).saturating_add_signed(self.more_elements)
    }
}

/// Returns zero, a few tiny counts, both sides of every threshold that the library reports for
/// `kind`, and several times the largest threshold.
pub(super) fn interesting(kind: OpKind, suite: &Suite<'_>) -> Vec<Count> {
    let (nodes, mut thresholds) =
        (&suite.nodes, [&iccl_native::thresholds(), iccl_ofi::THRESHOLDS].concat());
    if suite.options.devices {
        thresholds = iccl_hetero::thresholds(kind, suite.comm.size());
    } else if kind.is_collective() {
        let path = suite.comm.network_path().and_then(|path| NetworkPath::parse(&path));
        thresholds.extend(iccl_algo::thresholds(
            kind,
            &Topology::from_labels(&nodes.labels),
            path.unwrap_or(NetworkPath::ASSUMED),
            iccl_native::per_core_cache_bytes(),
        ));
    }
    let ranks = nodes.labels.len() as isize;
    let few = [0, 1, ranks - 1, ranks + 1, 333].map(|elements| (0, elements));
    let around = thresholds.iter().flat_map(|&bytes| [(bytes, -1), (bytes, 0), (bytes, 1)]);
    let rounds = thresholds.iter().max().map(|bytes| (5 * bytes, 3));
    let counts = few.into_iter().chain(around).chain(rounds);
    let mut counts: Vec<_> =
        counts.map(|(bytes, more_elements)| Count { bytes, more_elements }).collect();
    counts.sort();
    counts.dedup();
    counts
}
