//! Runs calls on a vendor's collective library. Operations that the library lacks are built from
//! its other primitives.

mod blocks;
mod pipeline;
mod reducer;
mod scaled;
mod scan;
mod shares;

use std::sync::Arc;
use std::time::Duration;

use iccl_ccl::{Call, Comm};
use iccl_core::{ErrorDetail, Op, OpKind, ReduceOp, Result, Topology};
use iccl_device::{Device, DeviceGuard, DeviceMemory, ReduceKernel};

use self::reducer::{MAX_GATHERED_BYTES, Reducer};
use super::scanner::Scanner;
use super::{StreamBackend, StreamContext};
use crate::round::Span;
use crate::setup::layout::{Layout, Reductions};
use crate::wait::run_abandonable;

/// The parts of the scratch memory start at multiples of this.
const PART_ALIGN: usize = 256;

/// Destroying a communicator may block until the node's other ranks destroy theirs.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(2);

/// An island's two communicators. A library matches sends and receives by their order alone, so the
/// caller's messages are kept apart from those that make up a collective such as a gather.
#[derive(Clone)]
pub(crate) struct Comms {
    pub collectives: Arc<Comm>,
    pub messages: Arc<Comm>,
}

impl Comms {
    pub(crate) fn status(&self) -> Result<()> {
        self.collectives.status().and_then(|()| self.messages.status())
    }

    /// Starts the aborts. They end only when the graphs that use the communicators are gone.
    pub(crate) fn abort(&self) {
        self.collectives.abort();
        self.messages.abort();
    }

    /// Drops the last references, waiting at most [`DESTROY_TIMEOUT`] for the peers.
    pub(crate) fn close(self, device: Device) {
        let keep_waiting = |waited| {
            if waited < DESTROY_TIMEOUT {
                Ok(())
            } else {
                Err(ErrorDetail::Usage("it waits for other ranks".into()).into())
            }
        };
        if let Err(error) =
            run_abandonable(move || device.enter().map(|_current| drop(self)), keep_waiting)
        {
            tracing::debug!(%error, "stopped waiting for the vendor's communicator to be destroyed");
        }
    }
}

pub(crate) struct VendorCcl {
    pub comms: Comms,
    /// The island's ranks, and this rank's index among them, which is its rank in the library.
    pub members: Vec<usize>,
    pub position: usize,
    /// The reductions that every island's library gets right.
    reductions: Reductions,
    /// It holds an island's chunk with its padding, the pieces of an in-place all-to-all, the
    /// inputs of our reduce kernel, or the products of a scaled sum. Its length is the same on all members.
    scratch: DeviceMemory,
    scratch_len: usize,
    reducer: Option<Reducer>,
}

impl VendorCcl {
    /// Creates the backend of `rank`. If `kernel` is given, its island must have all ranks. `chunk`
    /// is the chunk size of staged collectives.
    pub(crate) fn new(
        current: &DeviceGuard,
        comms: Comms,
        layout: &Layout,
        topology: &Topology,
        rank: usize,
        kernel: Option<&'static ReduceKernel>,
        chunk: usize,
    ) -> Result<Self> {
        let (members, reductions) = (layout.island(rank).to_vec(), layout.reductions);
        let position = members.partition_point(|&member| member < rank);
        let reducer = kernel.map(|kernel| Reducer::new(current, kernel, topology)).transpose()?;
        let scratch_len = if layout.is_single_island() {
            scratch_for(members.len(), reducer.is_some() && reductions.is_empty())
        } else {
            // A chunk, with each member's slice padded.
            chunk + members.len() * PART_ALIGN
        };
        let scratch = DeviceMemory::new(current, scratch_len)?;
        Ok(Self { comms, members, position, reductions, scratch, scratch_len, reducer })
    }

    pub(crate) fn scratch(&self) -> *mut u8 {
        self.scratch.as_ptr()
    }

    /// The operator, if `op` is a reduction that the library must not be given.
    #[inline]
    fn missing_reduction(&self, op: &Op) -> Option<ReduceOp> {
        let is_plain = op.scale.is_none() && !op.kind.is_scan();
        op.reduce.filter(|&reduce| !is_plain || !self.reductions.has(op.dtype, reduce))
    }

    /// `op` as a call of the library, in which its root or other end has the rank `peer`.
    #[inline]
    pub(crate) fn call(op: &Op, peer: usize) -> Call {
        let reduction = op.reduce.map(|reduce| (op.dtype, reduce));
        let count = if reduction.is_some() { op.count } else { op.count * op.dtype.size() };
        Call {
            kind: op.kind,
            reduction,
            peer,
            count,
            input: op.input.address,
            output: op.output.address,
        }
    }

    /// Enqueues the parts of a collective, as one group.
    ///
    /// # Safety
    ///
    /// As for [`Comm::submit`].
    #[inline]
    pub(crate) unsafe fn submit(&self, calls: &[Call], context: StreamContext<'_>) -> Result<()> {
        // SAFETY: the caller keeps the buffers valid until the stream has passed the calls, and no
        // other thread submits meanwhile.
        unsafe { self.comms.collectives.submit(calls, context.stream) }
    }

    /// The length of one part, when the scratch memory is divided into `parts`.
    fn stride(&self, parts: usize) -> usize {
        part_len(self.scratch_len, parts)
    }
}

/// The length of one part, when `len` bytes of the scratch memory are divided into `parts`.
fn part_len(len: usize, parts: usize) -> usize {
    len / parts / PART_ALIGN * PART_ALIGN
}

/// The bytes of scratch memory for an island that has all `ranks`. A round carries a piece for each
/// rank, and must be long enough to hide its launch. That matters most if our kernel `reduces_all`.
fn scratch_for(ranks: usize, reduces_all: bool) -> usize {
    const MIN_SCRATCH: usize = 8 << 20;
    const { assert!(MIN_SCRATCH / 2 >= MAX_GATHERED_BYTES) };
    let piece = if reduces_all { 4 << 20 } else { 2 << 20 };
    if ranks == 1 { piece } else { (ranks * piece).clamp(MIN_SCRATCH, 32 << 20) }
}

/// A call that moves blocks of `count` bytes.
fn move_bytes(kind: OpKind, peer: usize, count: usize, input: *mut u8, output: *mut u8) -> Call {
    Call { kind, reduction: None, peer, count, input, output }
}

/// A send or a receive.
fn message(kind: OpKind, peer: usize, Span { address, len }: Span) -> Call {
    move_bytes(kind, peer, len, address, address)
}

/// Unless the island has all ranks, only collectives that have no root and can be grouped are
/// enqueued here.
impl StreamBackend for VendorCcl {
    fn supports(&self, op: &Op) -> bool {
        self.reducer.is_some() || self.missing_reduction(op).is_none()
    }

    fn supports_all(&self) -> bool {
        self.reducer.is_some()
    }

    /// This holds for the collectives that are a single call of the library.
    fn can_group(&self, op: &Op) -> bool {
        !op.vector
            && !matches!(op.kind, OpKind::Gather | OpKind::Scatter | OpKind::AllToAll)
            && self.missing_reduction(op).is_none()
    }

    unsafe fn enqueue(&self, ops: &[&Op], context: StreamContext<'_>) -> Result<()> {
        // SAFETY: the caller keeps the buffers valid and is the only submitter. A collective that
        // cannot be grouped, or has a root, comes here only if the members are all ranks.
        unsafe {
            match ops {
                [op] if !self.can_group(op) => match (self.missing_reduction(op), &self.reducer) {
                    (Some(reduce), Some(reducer)) if op.kind.is_scan() => {
                        let Reducer { kernel, scale_kernel, .. } = *reducer;
                        self.scan(&Scanner { op, reduce, kernel, scale_kernel, context })
                    }
                    (Some(reduce), Some(reducer)) => match op.scale {
                        Some(scale) => self.scaled_sum(op, scale, reducer, context),
                        None => reducer.enqueue(self, op, reduce, self.scratch_len, context),
                    },
                    (Some(_), None) => Err(ErrorDetail::Internal("no kernel".into()).into()),
                    (None, _) if op.reduce.is_some() => self.reduce_blocks(op, context),
                    (None, _) => self.move_blocks(op, self.position, context),
                },
                _ => {
                    let calls = ops.iter().map(|op| Self::call(op, op.peer.unwrap_or(0)));
                    self.submit(&Vec::from_iter(calls), context)
                }
            }
        }
    }

    fn status(&self) -> Result<()> {
        self.comms.status()
    }
}
