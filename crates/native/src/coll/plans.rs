//! A cache of plans, which are built on first use.

use std::sync::Arc;

use iccl_algo::{
    Algorithm, AlgorithmTable, Chunking, NETWORK_CHUNK_BYTES, Plan, local_chunk_bytes,
    one_way_chunk_bytes,
};
use iccl_core::transport::Credits;
use iccl_core::{ErrorDetail, Op, OpKind, Result, Topology};

use super::footprint::Outline;

pub(crate) struct PlanCache {
    rank: usize,
    topology: Arc<Topology>,
    table: AlgorithmTable,
    /// The smallest per-core cache of any rank, if each has a core and shared memory is the only
    /// transport.
    cache: Option<usize>,
    /// Those of the inter-node transport.
    credits: Credits,
    plans: Vec<CachedPlan>,
    /// Positions in `plans`, by kind and algorithm, then by root.
    index: Vec<Vec<Option<usize>>>,
}

/// A plan, with the values that are derived from it.
pub(super) struct CachedPlan {
    pub plan: Plan,
    max_chunk_bytes: usize,
    /// Whether data flows one way, between ranks that run at the same time.
    is_one_way: bool,
    /// See [`Plan::final_steps`].
    pub final_steps: Vec<bool>,
    /// See [`Plan::sends`].
    pub leading_sends: usize,
    pub end_of_sends: usize,
    pub outline: Outline,
}

impl CachedPlan {
    #[inline(always)]
    pub(super) fn chunk_bytes(&self, op: &Op) -> usize {
        if !self.is_one_way {
            return self.max_chunk_bytes;
        }
        // The ranks of a vector collective have different counts, so all assume a medium size.
        let bytes = if op.vector { 256 << 10 } else { op.count * op.dtype.size() };
        self.max_chunk_bytes.min(one_way_chunk_bytes(bytes))
    }
}

/// The index of a plan in the [`PlanCache`].
#[derive(Clone, Copy)]
pub(super) struct PlanId(usize);

impl PlanCache {
    pub(crate) fn new(
        rank: usize,
        topology: Arc<Topology>,
        table: AlgorithmTable,
        cache: Option<usize>,
        credits: Credits,
    ) -> Self {
        let index = vec![Vec::new(); OpKind::ALL.len() * Algorithm::ALL.len()];
        Self { rank, topology, table, cache, credits, plans: Vec::new(), index }
    }

    #[inline]
    pub(super) fn rank_and_size(&self) -> (usize, usize) {
        (self.rank, self.topology.size())
    }

    #[inline(always)]
    pub(super) fn find(&mut self, op: &Op) -> Result<PlanId> {
        let algorithm = self.table.choose(op);
        let row = op.kind as usize * Algorithm::ALL.len() + algorithm as usize;
        let root = op.peer.unwrap_or(0);
        match self.index[row].get(root) {
            Some(&Some(position)) => Ok(PlanId(position)),
            _ => self.build(op.kind, algorithm, row, root).map(PlanId),
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, PlanId(position): PlanId) -> &CachedPlan {
        &self.plans[position]
    }

    #[cold]
    fn build(
        &mut self,
        kind: OpKind,
        algorithm: Algorithm,
        row: usize,
        root: usize,
    ) -> Result<usize> {
        let plan = algorithm.plan(kind, root, self.rank, &self.topology);
        let plan =
            plan.ok_or_else(|| ErrorDetail::Internal(format!("{algorithm:?} has no {kind}")))?;
        let plan = plan.stretched(self.rank, &self.topology, self.credits);
        let chunk_bytes =
            Chunking::chunk_bytes(&plan, self.cache.map_or(NETWORK_CHUNK_BYTES, local_chunk_bytes))
                .ok_or_else(|| {
                    ErrorDetail::Unsupported(format!(
                        "{} ranks are too many for this {kind}",
                        self.topology.size()
                    ))
                })?;
        tracing::debug!(rank = self.rank, %kind, root, ?algorithm, chunk_bytes, "built a plan");
        let roots = &mut self.index[row];
        roots.resize(roots.len().max(root + 1), None);
        roots[root] = Some(self.plans.len());
        let final_steps = plan.final_steps();
        let (leading_sends, end_of_sends) = plan.sends();
        self.plans.push(CachedPlan {
            outline: Outline::of(&plan),
            plan,
            max_chunk_bytes: chunk_bytes,
            is_one_way: kind.is_rooted() && self.cache.is_some(),
            final_steps,
            leading_sends,
            end_of_sends,
        });
        Ok(self.plans.len() - 1)
    }
}
