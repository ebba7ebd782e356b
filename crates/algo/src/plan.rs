//! What a plan is made of, and how algorithms write one.

use std::ops::Range;

/// A buffer that a plan reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
}

/// The current round's chunks of some consecutive blocks, which are contiguous in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The buffer.
    pub area: Area,
    /// The blocks. There is only one, unless they are slices.
    pub blocks: Range<usize>,
}

impl Area {
    pub(crate) fn block(self, index: usize) -> Piece {
        Piece { area: self, blocks: index..index + 1 }
    }
}

/// An operand of a reduction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A piece of this rank's.
    Local(Piece),
    /// The next message from a rank, read where the link holds it.
    Peer(usize),
}

/// One thing for a rank to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Step {
    /// Sends `piece` as one message to all ranks in `to`, which one link reaches.
    Send { piece: Piece, to: Vec<usize> },
    /// Stores the next message from a rank in `piece`.
    Recv { piece: Piece, from: usize },
    /// Copies `from` to `piece`, unless the call is in place and they are the same.
    Copy { piece: Piece, from: Piece },
    /// Folds `sources` from left to right into `piece`. No peer appears twice.
    Reduce { piece: Piece, sources: Vec<Source> },
}

impl Step {
    /// What the step sends or writes. After the first round, a step whose piece is empty is skipped.
    #[inline]
    pub fn piece(&self) -> &Piece {
        let (Self::Send { piece, .. }
        | Self::Recv { piece, .. }
        | Self::Copy { piece, .. }
        | Self::Reduce { piece, .. }) = self;
        piece
    }
}

/// One rank's part in one round of a collective.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Each step with its stage, in the order of execution. Stages ascend.
    pub steps: Vec<(usize, Step)>,
    /// If set, the buffers have no blocks of their own: each round takes their next stretch and
    /// divides it into this many slices, which serve as blocks.
    pub slices: Option<usize>,
    /// The most chunks that any rank of the communicator sends in one round.
    pub load: usize,
}

impl Plan {
    /// The number of ticks that a round takes beyond its first.
    #[inline]
    pub fn last_stage(&self) -> usize {
        self.steps.last().map_or(0, |(stage, _)| *stage)
    }
}

/// Collects the steps of `rank`. Within a stage they run in the order in which they were added.
pub(crate) struct Writer {
    pub rank: usize,
    steps: Vec<(usize, Step)>,
}

impl Writer {
    pub(crate) fn new(rank: usize) -> Self {
        Self { rank, steps: Vec::new() }
    }

    pub(crate) fn send(&mut self, stage: usize, piece: Piece, to: impl IntoIterator<Item = usize>) {
        let to: Vec<_> = to.into_iter().collect();
        if !to.is_empty() {
            self.steps.push((stage, Step::Send { piece, to }));
        }
    }

    pub(crate) fn recv(&mut self, stage: usize, piece: Piece, from: usize) {
        self.steps.push((stage, Step::Recv { piece, from }));
    }

    pub(crate) fn copy(&mut self, stage: usize, piece: Piece, from: Piece) {
        self.steps.push((stage, Step::Copy { piece, from }));
    }

    /// Folds a message from each of `ranks` into `piece`, with `own` standing for this rank's.
    pub(crate) fn fold(&mut self, stage: usize, piece: Piece, ranks: &[usize], own: &Piece) {
        let source =
            |&rank| if rank == self.rank { Source::Local(own.clone()) } else { Source::Peer(rank) };
        self.steps
            .push((stage, Step::Reduce { piece, sources: ranks.iter().map(source).collect() }));
    }

    pub(crate) fn finish(mut self, slices: Option<usize>, load: usize) -> Plan {
        self.steps.sort_by_key(|(stage, _)| *stage);
        Plan { steps: self.steps, slices, load }
    }
}

/// The other ranks of `ranks` with their positions, starting after `me`, so that not everybody
/// turns to the same rank first.
pub(crate) fn others(
    ranks: &[usize],
    me: usize,
) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
    let own = ranks.iter().position(|&rank| rank == me).unwrap_or(0);
    let positions = (own..ranks.len()).chain(0..own);
    positions.map(|position| (position, ranks[position])).filter(move |&(_, rank)| rank != me)
}
