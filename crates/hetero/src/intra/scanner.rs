//! The arithmetic of a scan on a device, which our reduce kernel does on a row of slots.
//!
//! A slot holds one rank's piece as partial results, so each result is rounded only once. Slots start
//! at multiples of [`ReduceKernel::ALIGN`], and are padded to one.

use std::ptr;

use iccl_core::{Conversion, DataType, Op, OpKind, RawScale, ReduceOp, Result};
use iccl_device::{CopyDirection, ReduceInputs, ReduceKernel, Reduction, ScaleKernel};

use super::StreamContext;
use crate::round::Span;

/// Enqueues the steps of one scan.
pub(super) struct Scanner<'a> {
    pub op: &'a Op,
    pub reduce: ReduceOp,
    pub kernel: &'a ReduceKernel,
    pub scale_kernel: &'a ScaleKernel,
    pub context: StreamContext<'a>,
}

/// A slot for each of the first `ranks`, with `count` partial results in each.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub first: *mut u8,
    pub stride: usize,
    pub ranks: usize,
    pub count: usize,
}

impl Row {
    /// The row of the one slot at `first`.
    pub(super) fn single(first: *mut u8, count: usize) -> Self {
        Self { first, stride: 0, ranks: 1, count }
    }

    pub(super) fn slot(self, rank: usize) -> *mut u8 {
        self.first.wrapping_add(rank * self.stride)
    }
}

/// The type in the slots of the scan `op`.
pub(super) fn partial_type(op: &Op) -> DataType {
    op.reduce.and_then(|reduce| ReduceKernel::partial_type(op.dtype, reduce)).unwrap_or(op.dtype)
}

impl Scanner<'_> {
    /// Turns a piece of the input into the partial results at `slot`.
    ///
    /// # Safety
    ///
    /// The piece and the call's scale stay valid until the stream has passed this, and the slot is
    /// free and has room for the results.
    pub(super) unsafe fn widen(&self, piece: Span, slot: *mut u8) -> Result<()> {
        let (op, StreamContext { current, stream, .. }) = (self.op, self.context);
        // Unlike the reduce kernel, the scale kernel reads elements wherever they lie.
        // SAFETY: the bytes are those of an `f32`.
        let one = unsafe { RawScale::read(1_f32.to_ne_bytes().as_ptr(), DataType::F32) };
        let count = piece.len / op.dtype.size();
        let products = Conversion { from: piece.address, to: slot, count };
        // SAFETY: the caller vouches for the piece, the scale and the slot, and `comm` has checked
        // their alignment. A partial type that is wider than the elements is their product type.
        unsafe {
            match op.scale.or((partial_type(op) != op.dtype).then_some(one)) {
                Some(scale) => self.scale_kernel.run(current, products, op.dtype, scale, stream),
                None => {
                    self.context.copy(slot, piece.address, piece.len, CopyDirection::WithinDevice)
                }
            }
        }
    }

    /// Replaces each rank's input in `row` with that rank's result.
    ///
    /// # Safety
    ///
    /// Nothing else uses the slots until the stream has passed this.
    pub(super) unsafe fn accumulate(&self, row: Row) -> Result<()> {
        let partial = partial_type(self.op);
        // SAFETY: the caller lends the slots, and each result replaces the last of its parts.
        unsafe {
            for rank in 1..self.op.kind.prefix_len(row.ranks - 1) {
                let pair = Row { first: row.slot(rank - 1), ranks: 2, ..row };
                self.fold(pair, row.slot(rank), partial)?;
            }
            if self.op.kind == OpKind::Scan {
                return Ok(());
            }
            for rank in (1..row.ranks).rev() {
                let (to, from, len) =
                    (row.slot(rank), row.slot(rank - 1), row.count * partial.size());
                self.context.copy(to, from, len, CopyDirection::WithinDevice)?;
            }
            self.fill_with_identity(row)
        }
    }

    /// Writes the reduction of `row` to a piece of the output. If the row has no ranks, that is the
    /// identity, which passes through the first slot.
    ///
    /// # Safety
    ///
    /// Until the stream has passed this, the piece stays valid and nothing else writes the slots.
    pub(super) unsafe fn finish(&self, row: Row, piece: Span) -> Result<()> {
        // SAFETY: the caller vouches for the slots and the piece, which is not one of them.
        unsafe {
            if row.ranks == 0 {
                self.fill_with_identity(row)?;
            }
            self.fold(Row { ranks: row.ranks.max(1), ..row }, piece.address, self.op.dtype)
        }
    }

    /// # Safety
    ///
    /// The slots are valid, and so is `to`, which is outside the row or else its last slot.
    unsafe fn fold(&self, row: Row, to: *mut u8, output: DataType) -> Result<()> {
        let (Row { first, stride, ranks, count }, input) = (row, partial_type(self.op));
        let parts = ReduceInputs { first, stride, ranks, count, order: ptr::null() };
        let own = (ranks - 1, row.slot(ranks - 1).cast_const());
        let reduction = Reduction { op: self.reduce, input, output, divisor: 1, own };
        let StreamContext { current, stream, .. } = self.context;
        // SAFETY: slots are aligned and padded, and the only one that `to` may be is the own part.
        unsafe { self.kernel.compute(current, to, parts, reduction, stream) }
    }

    /// # Safety
    ///
    /// The first slot is free.
    unsafe fn fill_with_identity(&self, Row { first, count, .. }: Row) -> Result<()> {
        let (StreamContext { current, stream, .. }, dtype) = (self.context, partial_type(self.op));
        // SAFETY: the slot is aligned and padded, and the caller lends it.
        unsafe { self.kernel.fill_with_identity(current, first, count, dtype, self.reduce, stream) }
    }
}
