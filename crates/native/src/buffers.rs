//! The only place where the engine touches a caller's memory.

use std::ops::Range;
use std::{ptr, slice};

use iccl_algo::Area;
use iccl_core::{Extent, Op};
use iccl_reduce::Kernel;

/// An operation whose buffers are ours to use.
pub(crate) struct Buffers {
    op: Op,
    /// The elements in the input and in the output.
    lens: (usize, usize),
}

/// The addresses of a reduction's operands, kept to save an allocation per step.
#[derive(Default)]
pub(crate) struct Operands(Vec<*const u8>);

// SAFETY: the addresses are only used within `Buffers::reduce`, which first replaces them.
unsafe impl Send for Operands {}

/// An operand of [`Buffers::reduce`].
pub(crate) enum Operand<'a> {
    Own(Area, Range<usize>),
    Message(&'a [u8]),
}

impl Buffers {
    /// # Safety
    ///
    /// `op` is valid on `rank` of `size`, and the contract of `Backend::start` covers its buffers
    /// whenever a method of the result is called.
    #[inline]
    pub(crate) unsafe fn new(op: &Op, rank: usize, size: usize) -> Self {
        let len = |operand: &iccl_core::Operand, extent| match (extent, &operand.blocks) {
            (Extent::Unused, _) => 0,
            (Extent::One, _) => op.count,
            (Extent::PerRank, None) => op.count * size,
            (Extent::PerRank, Some(blocks)) => blocks.span(),
        };
        let (input, output) = op.extents(rank);
        Self { lens: (len(&op.input, input), len(&op.output, output)), op: op.clone() }
    }

    #[inline]
    pub(crate) fn op(&self) -> &Op {
        &self.op
    }

    /// The address and the length in bytes of `elements`. The address is never null.
    #[inline]
    fn locate(&self, area: Area, elements: Range<usize>) -> (*mut u8, usize) {
        let (start, len) = match area {
            Area::Input => (self.op.input.address, self.lens.0),
            Area::Output => (self.op.output.address, self.lens.1),
        };
        if elements.is_empty() {
            return (ptr::dangling_mut(), 0);
        }
        assert!(elements.end <= len);
        let size = self.op.dtype.size();
        (start.wrapping_add(elements.start * size), elements.len() * size)
    }

    #[inline]
    fn locate_mut(&mut self, area: Area, elements: Range<usize>) -> (*mut u8, usize) {
        assert!(area != Area::Input);
        self.locate(area, elements)
    }

    #[inline]
    pub(crate) fn read(&self, area: Area, elements: Range<usize>) -> &[u8] {
        let (start, len) = self.locate(area, elements);
        // SAFETY: `locate` kept the range within a buffer that `new`'s caller vouched for, and only
        // methods that borrow `self` mutably write there.
        unsafe { slice::from_raw_parts(start, len) }
    }

    #[inline]
    pub(crate) fn write(&mut self, area: Area, elements: Range<usize>) -> &mut [u8] {
        let (start, len) = self.locate_mut(area, elements);
        // SAFETY: `locate_mut` kept the range within a writable buffer, which `new`'s caller made
        // ours alone.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    #[inline]
    pub(crate) fn copy(&mut self, to: (Area, Range<usize>), from: (Area, Range<usize>)) {
        let ((to, len), (from, from_len)) =
            (self.locate_mut(to.0, to.1), self.locate(from.0, from.1));
        assert!(len == from_len);
        if to != from {
            // SAFETY: both ranges are valid, as in `read` and `write`.
            unsafe { ptr::copy(from, to, len) };
        }
    }

    /// Folds the `operand` of each source into `elements` of `area`. `kernel` is the one for this operation.
    #[inline]
    pub(crate) fn reduce<'a, S>(
        &mut self,
        (area, elements): (Area, Range<usize>),
        sources: &[S],
        operand: impl Fn(&Op, &S) -> Operand<'a>,
        addresses: &mut Operands,
        kernel: Kernel,
        ranks: usize,
    ) {
        let count = elements.len();
        let (output, len) = self.locate_mut(area, elements);
        addresses.0.clear();
        for source in sources {
            let (start, operand_len) = match operand(&self.op, source) {
                Operand::Own(area, elements) => self.locate(area, elements),
                Operand::Message(bytes) => (bytes.as_ptr().cast_mut(), bytes.len()),
            };
            assert!(
                operand_len == len
                    && (start == output || start.addr().abs_diff(output.addr()) >= len)
            );
            addresses.0.push(start);
        }
        assert!(!addresses.0.is_empty());
        // SAFETY: every range is valid, as in `read` and `write` or as a slice, and the assertions
        // above checked the lengths and that each operand is the output or apart from it.
        unsafe { kernel.run(output, &addresses.0, count, ranks) };
    }
}
