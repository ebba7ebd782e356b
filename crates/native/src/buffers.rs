//! The only place where the engine touches a caller's memory.

use std::ops::Range;
use std::{ptr, slice};

use iccl_algo::{Area, Cut, Span};
use iccl_core::{Extent, Op, ReduceOp};
use iccl_reduce::{Form, Kernels};

/// An operation whose buffers are ours to use.
pub(crate) struct Buffers {
    op: Op,
    /// The bytes in the input and in the output.
    lens: (usize, usize),
    /// Holds every other [`Area`].
    pub scratch: Vec<u8>,
}

/// The kernels, and room for the addresses of their operands.
pub(crate) struct Reducer {
    kernels: Kernels,
    ranks: usize,
    addresses: Vec<*const u8>,
}

// SAFETY: the addresses are only used within `Buffers::reduce`, which first replaces them.
unsafe impl Send for Reducer {}

impl Reducer {
    pub(crate) fn new(kernels: Kernels, ranks: usize) -> Self {
        Self { kernels, ranks, addresses: Vec::new() }
    }
}

/// An operand of [`Buffers::reduce`].
pub(crate) enum Operand<'a> {
    Own(Span),
    Message(&'a [u8]),
}

impl Buffers {
    /// # Safety
    ///
    /// `op` is valid on `rank` of `size`, and the contract of `Backend::start` covers its buffers
    /// whenever a method of the result is called.
    #[inline]
    pub(crate) unsafe fn new(op: &Op, rank: usize, size: usize) -> Self {
        let len = |operand: &iccl_core::Operand, extent| {
            let elements = match (extent, &operand.blocks) {
                (Extent::Unused, _) => 0,
                (Extent::One, _) => op.count,
                (Extent::PerRank, None) => op.count * size,
                (Extent::PerRank, Some(blocks)) => blocks.span(),
            };
            elements * op.dtype.size()
        };
        let (input, output) = op.extents(rank);
        let lens = (len(&op.input, input), len(&op.output, output));
        Self { op: op.clone(), lens, scratch: Vec::new() }
    }

    #[inline]
    pub(crate) fn op(&self) -> &Op {
        &self.op
    }

    /// The address of `bytes`, which is never null.
    #[inline]
    fn locate(&self, area: Area, bytes: &Range<usize>) -> *const u8 {
        match area {
            Area::Input => within(self.op.input.address, self.lens.0, bytes),
            Area::Output => within(self.op.output.address, self.lens.1, bytes),
            _ => within(self.scratch.as_ptr().cast_mut(), self.scratch.len(), bytes),
        }
    }

    #[inline]
    fn locate_mut(&mut self, area: Area, bytes: &Range<usize>) -> *mut u8 {
        assert!(area != Area::Input);
        match area {
            Area::Output => within(self.op.output.address, self.lens.1, bytes),
            _ => within(self.scratch.as_mut_ptr(), self.scratch.len(), bytes),
        }
    }

    #[inline]
    pub(crate) fn read(&self, area: Area, bytes: Range<usize>) -> &[u8] {
        // SAFETY: `locate` kept the range within a buffer that is ours or that `new`'s caller
        // vouched for, and only methods that borrow `self` mutably write there.
        unsafe { slice::from_raw_parts(self.locate(area, &bytes), bytes.len()) }
    }

    #[inline]
    pub(crate) fn write(&mut self, area: Area, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: `locate_mut` kept the range within a writable buffer that is ours alone.
        unsafe { slice::from_raw_parts_mut(self.locate_mut(area, &bytes), bytes.len()) }
    }

    #[inline]
    pub(crate) fn copy(&mut self, to: &Span, from: &Span) {
        let len = to.bytes.len();
        assert!(len == from.bytes.len());
        let (to, from) = (self.locate_mut(to.area, &to.bytes), self.locate(from.area, &from.bytes));
        if to.cast_const() != from {
            // SAFETY: both ranges are valid, as in `read` and `write`.
            unsafe { ptr::copy(from, to, len) };
        }
    }

    /// Folds the `operand` of each of `sources`, which all have `form`, into `into`.
    #[inline]
    pub(crate) fn reduce<'a, S>(
        &mut self,
        into: &Span,
        (sources, form): (&[S], Form),
        operand: impl Fn(&Op, &S) -> Operand<'a>,
        Reducer { kernels, ranks, addresses }: &mut Reducer,
    ) {
        let (output, output_len) = (self.locate_mut(into.area, &into.bytes), into.bytes.len());
        let input_len = into.count * Cut::width(&self.op, form);
        assert!(output_len == into.count * Cut::width(&self.op, into.area.form()));
        addresses.clear();
        for source in sources {
            let (start, len) = match operand(&self.op, source) {
                Operand::Own(Span { area, bytes, .. }) => (self.locate(area, &bytes), bytes.len()),
                Operand::Message(bytes) => (bytes.as_ptr(), bytes.len()),
            };
            let is_output = start == output && len == output_len;
            let is_apart =
                start.addr() + len <= output.addr() || output.addr() + output_len <= start.addr();
            assert!(len == input_len && (is_output || is_apart));
            addresses.push(start);
        }
        assert!(!addresses.is_empty());
        let reduce = self.op.reduce.unwrap_or(ReduceOp::Sum);
        let kernel = kernels.get(self.op.dtype, reduce, form, into.area.form());
        // SAFETY: every range is valid, as in `read` and `write` or as a slice, and the assertions
        // above checked the lengths and that each operand is the output or apart from it.
        unsafe { kernel.run(output, addresses, into.count, *ranks) };
    }
}

#[inline]
fn within(start: *mut u8, len: usize, bytes: &Range<usize>) -> *mut u8 {
    if bytes.is_empty() {
        return ptr::dangling_mut();
    }
    assert!(bytes.end <= len);
    start.wrapping_add(bytes.start)
}
