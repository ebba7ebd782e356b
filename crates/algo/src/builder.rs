//! The builder with which algorithms write a plan.

use iccl_reduce::Form;

use crate::{BufferKind, ChunkRef, Plan, ScratchUsage, Source, Step};

/// A chunk of some rank, which need not be the one whose plan is being built.
#[derive(Clone)]
pub(crate) struct Location {
    rank: usize,
    chunk: ChunkRef,
}

impl ChunkRef {
    /// This chunk on `rank`.
    pub(crate) fn on(self, rank: usize) -> Location {
        Location { rank, chunk: self }
    }
}

/// Collects the steps of `rank`. Within a stage they run in the order in which they were added.
pub(crate) struct PlanBuilder {
    pub rank: usize,
    /// The pass of the steps that are added next.
    pub pass: usize,
    steps: Vec<(usize, Step)>,
}

impl PlanBuilder {
    pub(crate) fn new(rank: usize) -> Self {
        Self { rank, pass: 0, steps: Vec::new() }
    }

    fn in_pass(&self, chunk: ChunkRef) -> ChunkRef {
        ChunkRef { pass: self.pass as u32, ..chunk }
    }

    pub(crate) fn send(
        &mut self,
        stage: usize,
        chunk: ChunkRef,
        to: impl IntoIterator<Item = usize>,
    ) {
        let to: Vec<_> = to.into_iter().collect();
        if !to.is_empty() {
            self.steps.push((stage, Step::Send { chunk: self.in_pass(chunk), to }));
        }
    }

    pub(crate) fn recv(&mut self, stage: usize, chunk: ChunkRef, from: usize) {
        self.steps.push((stage, Step::Recv { chunk: self.in_pass(chunk), from }));
    }

    pub(crate) fn copy(&mut self, stage: usize, chunk: ChunkRef, from: ChunkRef) {
        if chunk != from {
            self.steps.push((stage, Step::Copy { chunk: self.in_pass(chunk), from }));
        }
    }

    /// Adds this rank's part, if it has one, in moving a chunk between two ranks or within one. The
    /// chunk is sent in `stage` and has arrived in the next.
    pub(crate) fn transfer(&mut self, stage: usize, from: Location, to: Location) {
        if from.rank == self.rank && to.rank == self.rank {
            self.copy(stage, to.chunk, from.chunk);
        } else if from.rank == self.rank {
            self.send(stage, from.chunk, [to.rank]);
        } else if to.rank == self.rank {
            self.recv(stage + 1, to.chunk, from.rank);
        }
    }

    /// Like [`Self::transfer`], into `chunk` on all `readers` but the sender. One transport must
    /// reach them all.
    pub(crate) fn multicast(
        &mut self,
        stage: usize,
        from: Location,
        readers: &[usize],
        chunk: ChunkRef,
    ) {
        if from.rank == self.rank {
            self.send(stage, from.chunk, others(readers, self.rank).map(|(_, peer)| peer));
        } else if readers.contains(&self.rank) {
            self.recv(stage + 1, chunk, from.rank);
        }
    }

    /// Reduces a message from each of `ranks` into `chunk`, with `own` in place of this rank's
    /// message.
    pub(crate) fn reduce(
        &mut self,
        stage: usize,
        chunk: ChunkRef,
        ranks: &[usize],
        own: &ChunkRef,
    ) {
        let source =
            |&rank| if rank == self.rank { Source::Local(own.clone()) } else { Source::Peer(rank) };
        self.reduce_sources(stage, chunk, ranks.iter().map(source).collect(), own.buffer.form());
    }

    /// Reduces `sources`, which all have `form`, into `chunk`.
    pub(crate) fn reduce_sources(
        &mut self,
        stage: usize,
        chunk: ChunkRef,
        sources: Vec<Source>,
        form: Form,
    ) {
        self.steps.push((stage, Step::Reduce { chunk: self.in_pass(chunk), sources, form }));
    }

    /// Returns a plan with one pass and without slices or partial results, whose [`Plan::load`] is
    /// `load`.
    pub(crate) fn finish(mut self, load: usize) -> Plan {
        self.steps.sort_by_key(|(stage, step)| (*stage, step.chunk().pass));
        Plan {
            scratch_usage: scratch_usage(&self.steps),
            steps: self.steps,
            passes: 1,
            slices: None,
            order: Vec::new(),
            load: load.max(1),
            network_stages: 0..usize::MAX,
            widens: false,
            keeps_what_it_sends: false,
            deferred_copy: None,
        }
    }
}

/// See [`Plan::scratch_usage`].
pub(crate) fn scratch_usage(steps: &[(usize, Step)]) -> Option<[ScratchUsage; 3]> {
    let usage = BufferKind::SCRATCH.map(|buffer| {
        let uses = steps.iter().flat_map(|(stage, step)| {
            let chunks = step
                .local_source()
                .into_iter()
                .chain([step.chunk()])
                .filter(|chunk| chunk.buffer == buffer);
            chunks.map(move |chunk| (*stage..stage + 1, chunk.blocks.clone()))
        });
        let extent = uses.reduce(|(stages, blocks), (later, more)| {
            (stages.start..later.end, blocks.start.min(more.start)..blocks.end.max(more.end))
        });
        extent.map_or_else(ScratchUsage::default, |(stages, blocks)| ScratchUsage {
            blocks,
            depth: stages.len(),
        })
    });
    usage.iter().any(|usage| usage.depth > 0).then_some(usage)
}

/// The other ranks of `ranks` with their positions, starting after `me`, so that not all ranks send
/// to the same rank first.
pub(crate) fn others(
    ranks: &[usize],
    me: usize,
) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
    let own = ranks.iter().position(|&rank| rank == me).unwrap_or(0);
    let positions = (own..ranks.len()).chain(0..own);
    positions.map(|position| (position, ranks[position])).filter(move |&(_, rank)| rank != me)
}
