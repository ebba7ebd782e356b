//! Bounds-checked access to user buffers. The engine touches user memory nowhere else, except to
//! scale and round the pieces of a scaled sum.

use std::ops::Range;
use std::{ptr, slice};

use iccl_algo::{BufferKind, Span};
use iccl_core::transport::Lane;
use iccl_core::{Envelope, Extent, Op, ReduceOp, Result};
use iccl_reduce::{Form, Kernels, copy_non_temporal};

use crate::memory::racy::{Racy, opaquely};
use crate::transport::EngineTransport;
use crate::workers::Workers;

/// A queued operation. The engine may use its buffers for as long as this exists.
pub(crate) struct PendingOp {
    op: Op,
    lengths: Lengths,
}

/// The sizes of an operation's buffers, in bytes.
#[derive(Clone, Copy)]
struct Lengths {
    input: usize,
    output: usize,
}

/// An operation's buffers, and the scratch memory that holds every other [`BufferKind`].
pub(crate) struct Buffers<'a> {
    op: &'a Op,
    lengths: Lengths,
    scratch: &'a mut [u8],
    /// Whether to write with non-temporal stores, which bypass the cache.
    pub non_temporal: bool,
    /// The threads that share the copies and reductions.
    pub workers: &'a Workers,
}

/// The reduction kernels, and a reusable list of their operands' addresses.
pub(crate) struct Reducer {
    kernels: Kernels,
    ranks: usize,
    addresses: Vec<*const u8>,
}

// SAFETY: the addresses are only used within `Buffers::reduce`, which first replaces them.
unsafe impl Send for Reducer {}

impl Reducer {
    pub(crate) fn new(kernels: Kernels, ranks: usize) -> Self {
        Self { kernels, ranks, addresses: Vec::with_capacity(2) }
    }
}

/// An operand of [`Buffers::reduce`].
pub(crate) enum Operand<'a> {
    Local(Span),
    Message(&'a [u8]),
    Zcopy(Racy<'a>),
}

impl PendingOp {
    /// # Safety
    ///
    /// `op` is valid on `rank` of `size`, and the contract of `Service::start` covers its buffers
    /// whenever they are used through the result.
    #[inline]
    pub(crate) unsafe fn new(op: &Op, rank: usize, size: usize) -> Self {
        Self { op: op.clone(), lengths: lengths(op, rank, size) }
    }

    #[inline]
    pub(crate) fn op(&self) -> &Op {
        &self.op
    }

    #[inline]
    pub(crate) fn buffers<'a>(&'a mut self, scratch: &'a mut [u8]) -> Buffers<'a> {
        Buffers {
            op: &self.op,
            lengths: self.lengths,
            scratch,
            non_temporal: false,
            workers: Workers::NONE,
        }
    }

    /// Makes a receive a strict one for the message of `envelope`, which must fit it.
    pub(crate) fn narrow_to(&mut self, envelope: &Envelope) -> Result<()> {
        assert!(self.op.fits(envelope));
        // SAFETY: the assertion has checked the message, and `new`'s caller has lent the output.
        unsafe { self.op.narrow_to(envelope) }?;
        self.lengths.output = envelope.bytes();
        Ok(())
    }

    #[inline]
    pub(crate) fn output_len(&self) -> usize {
        self.lengths.output
    }
}

#[inline(always)]
fn lengths(op: &Op, rank: usize, size: usize) -> Lengths {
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
    Lengths { input: len(&op.input, input), output: len(&op.output, output) }
}

impl<'a> Buffers<'a> {
    /// # Safety
    ///
    /// `op` is valid on `rank` of `size`, and the contract of `Service::start` covers its buffers.
    #[inline(always)]
    pub(crate) unsafe fn new(op: &'a Op, rank: usize, size: usize) -> Self {
        Self {
            op,
            lengths: lengths(op, rank, size),
            scratch: &mut [],
            non_temporal: false,
            workers: Workers::NONE,
        }
    }

    #[inline(always)]
    pub(crate) fn op(&self) -> &'a Op {
        self.op
    }

    /// Lets `workers` share the copies and reductions, if the operation is large.
    #[inline(always)]
    pub(crate) fn shared_among(self, workers: &'a Workers) -> Self {
        Self { workers: workers.for_call(self.lengths.input.max(self.lengths.output)), ..self }
    }

    /// The addresses of the output.
    #[inline]
    pub(crate) fn written(&self) -> Range<usize> {
        self.op.output.address.addr()..self.op.output.address.addr() + self.lengths.output
    }

    /// The addresses of the input.
    #[inline]
    pub(crate) fn read_range(&self) -> Range<usize> {
        self.op.input.address.addr()..self.op.input.address.addr() + self.lengths.input
    }

    /// Whether the input overlaps any of `addresses`.
    #[inline]
    pub(crate) fn reads_any(&self, addresses: &[Range<usize>]) -> bool {
        let start = self.op.input.address.addr();
        addresses.iter().any(|range| start < range.end && range.start < start + self.lengths.input)
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        self.reads_any(&[self.written()])
    }

    /// All of the input and of the output.
    pub(crate) fn whole(&self) -> (*const [u8], *mut [u8]) {
        let whole = ptr::slice_from_raw_parts_mut;
        let Lengths { input, output } = self.lengths;
        (whole(self.op.input.address, input), whole(self.op.output.address, output))
    }

    pub(crate) fn addresses(&self, span: &Span) -> Range<usize> {
        let start = self.locate(span.buffer, &span.bytes).addr();
        start..start + span.bytes.len()
    }

    /// The memory of `span`, for a transport to write.
    pub(crate) fn address_mut(&mut self, span: &Span) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.locate_mut(span.buffer, &span.bytes), span.bytes.len())
    }

    /// The address of `bytes`, which is never null.
    #[inline(always)]
    fn locate(&self, buffer: BufferKind, bytes: &Range<usize>) -> *const u8 {
        match buffer {
            BufferKind::Input => within(self.op.input.address, self.lengths.input, bytes),
            BufferKind::Output => within(self.op.output.address, self.lengths.output, bytes),
            _ => within(self.scratch.as_ptr().cast_mut(), self.scratch.len(), bytes),
        }
    }

    #[inline(always)]
    fn locate_mut(&mut self, buffer: BufferKind, bytes: &Range<usize>) -> *mut u8 {
        assert!(buffer != BufferKind::Input);
        match buffer {
            BufferKind::Output => within(self.op.output.address, self.lengths.output, bytes),
            _ => within(self.scratch.as_mut_ptr(), self.scratch.len(), bytes),
        }
    }

    #[inline]
    pub(crate) fn read(&self, buffer: BufferKind, bytes: Range<usize>) -> &[u8] {
        // SAFETY: `locate` kept the range within a buffer that is ours or that `new`'s caller
        // vouched for, and only methods that borrow `self` mutably write there.
        unsafe { slice::from_raw_parts(self.locate(buffer, &bytes), bytes.len()) }
    }

    /// The `bytes` of a send's message. If that has segments, they end with the one they start in.
    #[inline]
    pub(crate) fn read_fragment(&self, bytes: Range<usize>) -> &[u8] {
        if !self.op.has_segments() {
            return self.read(BufferKind::Input, bytes);
        }
        let Some(rest) = self.op.segment_from(bytes.start) else { return &[] };
        // SAFETY: `rest` is in a segment, which is an input that `new`'s caller vouched for.
        unsafe { slice::from_raw_parts(rest.cast(), rest.len().min(bytes.len())) }
    }

    #[inline]
    pub(crate) fn write(&mut self, buffer: BufferKind, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: `locate_mut` kept the range within a writable buffer that is ours alone.
        unsafe { slice::from_raw_parts_mut(self.locate_mut(buffer, &bytes), bytes.len()) }
    }

    #[inline(always)]
    pub(crate) fn copy(&mut self, to: &Span, from: &Span) {
        let len = to.bytes.len();
        assert!(len == from.bytes.len());
        let start = self.locate_mut(to.buffer, &to.bytes);
        let from = self.locate(from.buffer, &from.bytes);
        if start.cast_const() == from {
            return;
        }
        assert!(start.addr().abs_diff(from.addr()) >= len);
        // SAFETY: `locate` checked that the source is within a valid buffer, and the assertion
        // above that it does not overlap the destination.
        self.store(to, unsafe { slice::from_raw_parts(from, len) });
    }

    /// Like [`Transport::receive`](iccl_core::transport::Transport::receive), into `span`.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        span: &Span,
        transport: &mut impl EngineTransport,
        lane: Lane,
        peer: usize,
    ) -> Result<bool> {
        let workers = self.workers;
        if !self.non_temporal || !transport.is_in_memory(lane, peer) {
            let into = self.write(span.buffer, span.bytes.clone());
            // SAFETY: `into` stays valid, because a receive does not finish before this has
            // returned `true` for its last fragment, and a failing engine cancels its transports.
            return unsafe { transport.receive_with(lane, peer, into, workers) };
        }
        if !transport.fetch(lane, peer)? {
            return Ok(false);
        }
        match transport.zcopy_payload(lane, peer) {
            Some(payload) => workers.copy_racy(
                copy_non_temporal,
                self.write(span.buffer, span.bytes.clone()),
                payload,
            ),
            None => self.store(span, transport.payload(lane, peer)),
        }
        transport.release(lane, peer).map(|()| true)
    }

    #[inline(always)]
    fn store(&mut self, into: &Span, bytes: &[u8]) {
        let Self { non_temporal, workers, .. } = *self;
        let into = self.write(into.buffer, into.bytes.clone());
        assert!(into.len() == bytes.len());
        let (to, from, len) = (into.as_mut_ptr(), bytes.as_ptr(), bytes.len());
        // SAFETY: both are slices of this length, and the mutable borrow keeps them apart.
        unsafe {
            if non_temporal {
                workers.copy_with(copy_non_temporal, to, from, len);
            } else {
                workers.copy(to, from, len);
            }
        }
    }

    /// Reduces the `operand` of each of `sources`, which all have `form`, into `into`. Without
    /// sources, the result is the identity.
    #[inline(always)]
    pub(crate) fn reduce<'b, S>(
        &mut self,
        into: &Span,
        sources: &[S],
        form: Form,
        operand: impl Fn(&S) -> Operand<'b>,
        Reducer { kernels, ranks, addresses }: &mut Reducer,
    ) {
        let (dtype, reduce) = (self.op.dtype, self.op.reduce.unwrap_or(ReduceOp::Sum));
        if sources.is_empty() {
            return reduce.fill_with_identity(dtype, self.write(into.buffer, into.bytes.clone()));
        }
        let output = self.locate_mut(into.buffer, &into.bytes);
        let output_len = into.bytes.len();
        let kernel = kernels.get(dtype, reduce, form, into.buffer.form());
        assert!(output_len == into.count * kernel.output_size());
        addresses.clear();
        let mut may_race = false;
        for source in sources {
            let (start, len) = match operand(source) {
                Operand::Local(Span { buffer, bytes, .. }) => {
                    (self.locate(buffer, &bytes), bytes.len())
                }
                Operand::Message(bytes) => (bytes.as_ptr(), bytes.len()),
                Operand::Zcopy(bytes) => {
                    may_race = true;
                    (bytes.as_ptr(), bytes.len())
                }
            };
            let is_output = start == output && len == output_len;
            let is_apart =
                start.addr() + len <= output.addr() || output.addr() + output_len <= start.addr();
            assert!(len == into.count * kernel.input_size() && (is_output || is_apart));
            addresses.push(start);
        }
        // SAFETY: `locate` and `locate_mut` checked the local ranges, and the others come from live
        // borrows. The assertions above checked the lengths, and that each operand is the output or
        // does not overlap it.
        let mut run_kernel = || unsafe {
            if self.non_temporal {
                self.workers.reduce_non_temporal(kernel, output, addresses, into.count, *ranks);
            } else {
                self.workers.reduce(kernel, output, addresses, into.count, *ranks);
            }
        };
        if may_race { opaquely(run_kernel) } else { run_kernel() }
    }
}

#[inline(always)]
fn within(start: *mut u8, len: usize, bytes: &Range<usize>) -> *mut u8 {
    if bytes.is_empty() {
        return ptr::dangling_mut();
    }
    assert!(bytes.end <= len);
    start.wrapping_add(bytes.start)
}
