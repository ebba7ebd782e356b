//! Plans, their steps, and the chunks that the steps refer to.

use std::collections::HashSet;
use std::ops::Range;

use iccl_reduce::Form;

/// A buffer that a plan reads or writes. All but the caller's are scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    /// Chunks that are copied side by side so that one message can carry them.
    Packed,
    /// Results over some of the ranks, not yet rounded or divided.
    Partials,
    /// Finished chunks that pass through this rank.
    Results,
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
}

impl BufferKind {
    /// The scratch buffers, in the order of the discriminants and of [`Plan::scratch_usage`].
    pub const SCRATCH: [Self; 3] = [Self::Packed, Self::Partials, Self::Results];

    /// What the buffer holds.
    #[inline]
    pub fn form(self) -> Form {
        if self == Self::Partials { Form::Partial } else { Form::Element }
    }

    pub(crate) fn block(self, index: usize) -> ChunkRef {
        self.blocks(index..index + 1)
    }

    pub(crate) fn blocks(self, blocks: Range<usize>) -> ChunkRef {
        ChunkRef { buffer: self, blocks, pass: 0 }
    }
}

/// The current round's chunks of some consecutive blocks, which are contiguous in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkRef {
    /// The buffer.
    pub buffer: BufferKind,
    /// The blocks. In the caller's buffers there is only one, unless they are slices.
    pub blocks: Range<usize>,
    /// For the [`Step::chunk`] of a step, the pass to which the step belongs.
    pub pass: u32,
}

/// An operand of a reduction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A chunk of this rank.
    Local(ChunkRef),
    /// The next message from a rank, which is read in place in the transport's buffer.
    Peer(usize),
}

/// One thing for a rank to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Step {
    /// Sends `chunk` as one message to all ranks in `to`, which one transport reaches.
    Send { chunk: ChunkRef, to: Vec<usize> },
    /// Stores the next message from a rank in `chunk`.
    Recv { chunk: ChunkRef, from: usize },
    /// Copies `from` to `chunk`, unless the call is in place and they are the same.
    Copy { chunk: ChunkRef, from: ChunkRef },
    /// Reduces `sources`, which all have `form`, from left to right into `chunk`. No peer appears
    /// twice. Without sources, it fills `chunk`, which holds elements, with the operator's identity.
    Reduce { chunk: ChunkRef, sources: Vec<Source>, form: Form },
}

impl Step {
    /// The chunk of this rank that the step reads.
    pub fn local_source(&self) -> Option<&ChunkRef> {
        match self {
            Self::Send { chunk, .. } | Self::Copy { from: chunk, .. } => Some(chunk),
            Self::Reduce { sources, .. } => sources.iter().find_map(|source| match source {
                Source::Local(chunk) => Some(chunk),
                Source::Peer(_) => None,
            }),
            Self::Recv { .. } => None,
        }
    }

    /// The chunk that the step sends or writes. After the first round, a step whose chunk is empty
    /// is skipped.
    #[inline]
    pub fn chunk(&self) -> &ChunkRef {
        let (Self::Send { chunk, .. }
        | Self::Recv { chunk, .. }
        | Self::Copy { chunk, .. }
        | Self::Reduce { chunk, .. }) = self;
        chunk
    }
}

/// How much of a scratch buffer a plan uses.
#[derive(Clone, Debug, Default)]
pub struct ScratchUsage {
    /// The range from the first block that the plan touches to the last.
    pub blocks: Range<usize>,
    /// How many rounds are using the buffer at once.
    pub depth: usize,
}

/// One rank's part in one round of a collective.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Each step with its stage, in the order of execution. Stages ascend, and so do the passes
    /// within a stage.
    pub steps: Vec<(usize, Step)>,
    /// Round `r` runs only the steps of pass `r % passes`, on chunk `r / passes` of their blocks. A
    /// plan with slices has one pass.
    pub passes: usize,
    /// If set, the buffers have no blocks of their own. Each round takes their next range of
    /// elements and divides it into this many *slices*, which serve as blocks.
    pub slices: Option<usize>,
    /// For each pass, the caller's block or slice whose length each scratch block has. It may be
    /// empty if scratch blocks are numbered like the slices, or if all blocks have the same length.
    pub order: Vec<Vec<usize>>,
    /// The use of each of [`BufferKind::SCRATCH`], if there is any.
    pub scratch_usage: Option<[ScratchUsage; 3]>,
    /// The most chunks that any rank gives to one transport in a tick.
    pub load: usize,
    /// A range that includes every stage in which any rank sends to another node. The narrower it
    /// is, the less scratch memory a [stretched](Self::stretched) plan needs.
    pub network_stages: Range<usize>,
    /// Whether any rank sends partial results, which may be wider than elements.
    pub widens: bool,
    /// Whether nothing that is sent from the caller's buffers is overwritten, even in place, before
    /// its receivers have read it.
    pub keeps_what_it_sends: bool,
    /// The index of a copy that no other step depends on, and that is best done when the rank would
    /// otherwise wait.
    pub deferred_copy: Option<usize>,
}

impl Plan {
    /// For each step, whether it writes a part of the caller's output that the plan does not read.
    pub fn final_steps(&self) -> Vec<bool> {
        let sources = self.steps.iter().filter_map(|(_, step)| step.local_source());
        let sources = sources.filter(|chunk| chunk.buffer == BufferKind::Output);
        let read: HashSet<_> = sources.flat_map(|chunk| chunk.blocks.clone()).collect();
        let is_final = |ChunkRef { buffer, blocks, .. }: &ChunkRef| {
            *buffer == BufferKind::Output && !blocks.clone().any(|block| read.contains(&block))
        };
        self.steps.iter().map(|(_, step)| is_final(step.chunk())).collect()
    }

    /// The number of sends at the start of the plan, and the number of steps up to and including
    /// its last send.
    pub fn sends(&self) -> (usize, usize) {
        let is_send = |(_, step): &(usize, Step)| matches!(step, Step::Send { .. });
        let leading = self.steps.iter().take_while(|step| is_send(step)).count();
        (leading, self.steps.iter().rposition(is_send).map_or(0, |last| last + 1))
    }

    /// The number of ticks that a round takes beyond its first.
    #[inline]
    pub fn last_stage(&self) -> usize {
        self.steps.last().map_or(0, |(stage, _)| *stage)
    }
}
