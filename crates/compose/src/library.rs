//! The interface to a library of non-blocking collectives.

use iccl_core::{DataType, OpKind, ReduceOp, Result};

/// One rank's handle of a communicator of another library.
pub trait CollLibrary {
    /// A collective in flight.
    type Request;

    /// Whether the library's own reduction of `dtype` by `reduce` is correct for every input.
    fn supports_reduction(&self, dtype: DataType, reduce: ReduceOp) -> bool;

    /// Starts `collective` without waiting for any peer.
    ///
    /// # Safety
    ///
    /// Every rank starts matching collectives in the same order. The buffers are disjoint, aligned
    /// to 8 bytes and as long as the collective needs. They and the layouts stay in place and
    /// untouched until [`Self::test`] has returned `true`.
    unsafe fn start(&mut self, collective: &Collective<'_>) -> Result<Self::Request>;

    /// Drives the library's progress, and returns whether `request` has completed.
    fn test(&mut self, request: &mut Self::Request) -> Result<bool>;
}

/// A collective whose counts fit an `i32`, as any library accepts.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    /// Never a barrier, a scan or a point-to-point operation. A broadcast uses only `input`, on
    /// every rank.
    pub kind: OpKind,
    /// The type and the operator of a reduction. Other collectives move bytes.
    pub reduction: Option<(DataType, ReduceOp)>,
    /// The root, if the kind has one.
    pub root: i32,
    /// The number of elements or bytes in a block. In a vector collective, that of this rank's own
    /// block.
    pub count: i32,
    /// The layouts of the input and the output of a vector collective. The layout of a buffer that
    /// does not have a block per rank is empty.
    pub vector: Option<(&'a Layout, &'a Layout)>,
    /// The send buffer.
    pub input: *mut u8,
    /// The receive buffer.
    pub output: *mut u8,
}

/// The counts and displacements of contiguous blocks, in the unit of [`Collective::count`].
#[derive(Debug, Default)]
pub struct Layout {
    /// The length of each rank's block.
    pub counts: Vec<i32>,
    /// The start of each rank's block.
    pub offsets: Vec<i32>,
}

impl Layout {
    pub(crate) fn set(&mut self, counts: impl Iterator<Item = usize>) {
        self.counts.clear();
        self.counts.extend(counts.map(|count| count as i32));
        self.offsets.clear();
        let mut next = 0;
        for &count in &self.counts {
            self.offsets.push(next);
            next += count;
        }
    }
}
