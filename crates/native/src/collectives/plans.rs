//! The plans that have been needed so far.

use std::sync::Arc;

use iccl_algo::{Algorithm, Cut, Plan, Table};
use iccl_core::{Fault, Op, OpKind, Result, Topology};

pub(crate) struct Plans {
    rank: usize,
    topology: Arc<Topology>,
    table: Table,
    longest_chunk: usize,
    /// Each with the length of its chunks in bytes.
    made: Vec<(Plan, usize)>,
    /// Positions in `made`, by kind and algorithm, then by root.
    index: Vec<Vec<Option<usize>>>,
}

/// Names one of [`Plans`].
#[derive(Clone, Copy)]
pub(super) struct PlanId(usize);

impl Plans {
    pub(crate) fn new(rank: usize, topology: Arc<Topology>, longest_chunk: usize) -> Self {
        let index = vec![Vec::new(); OpKind::ALL.len() * Algorithm::ALL.len()];
        let table = Table::new(&topology);
        Self { rank, topology, table, longest_chunk, made: Vec::new(), index }
    }

    pub(super) fn size(&self) -> usize {
        self.topology.size()
    }

    /// The plan for `op`, and how `op` is cut for it.
    #[inline]
    pub(super) fn find(&mut self, op: &Op) -> Result<(PlanId, Cut)> {
        let algorithm = self.table.choose(op);
        let (row, root) =
            (op.kind as usize * Algorithm::ALL.len() + algorithm as usize, op.peer.unwrap_or(0));
        let position = match self.index[row].get(root) {
            Some(&Some(position)) => position,
            _ => self.make(op.kind, algorithm, row, root)?,
        };
        let (plan, chunk_bytes) = &self.made[position];
        Ok((PlanId(position), Cut::new(op, plan, *chunk_bytes)))
    }

    #[inline]
    pub(super) fn get(&self, PlanId(position): PlanId) -> &Plan {
        &self.made[position].0
    }

    #[cold]
    fn make(
        &mut self,
        kind: OpKind,
        algorithm: Algorithm,
        row: usize,
        root: usize,
    ) -> Result<usize> {
        let plan = algorithm.plan(kind, root, self.rank, &self.topology);
        let plan = plan.ok_or_else(|| Fault::Internal(format!("{algorithm:?} has no {kind}")))?;
        let chunk_bytes = Cut::chunk_bytes(&plan, self.longest_chunk).ok_or_else(|| {
            Fault::Unsupported(format!("{} ranks are too many for this {kind}", self.size()))
        })?;
        tracing::debug!(rank = self.rank, %kind, root, ?algorithm, chunk_bytes, "made a plan");
        let roots = &mut self.index[row];
        roots.resize(roots.len().max(root + 1), None);
        roots[root] = Some(self.made.len());
        self.made.push((plan, chunk_bytes));
        Ok(self.made.len() - 1)
    }
}
