//! Chooses how a reduction runs when the library only moves its data, and our kernel computes the
//! bits that CPUs would.
//!
//! A small call takes one step: a single launch of the library, and then the kernel. In a large
//! one, each rank sends as much as it would in a ring, through a [`Pipeline`].

use std::ptr;

use iccl_ccl::Call;
use iccl_core::{DataType, Op, OpKind, ReduceOp, Result, Topology};
use iccl_device::{
    CopyDirection, DeviceGuard, DeviceMemory, ReduceInputs, ReduceKernel, ScaleKernel,
};

use super::pipeline::Pipeline;
use super::shares::{Shares, cut};
use super::{VendorCcl, move_bytes};
use crate::intra::StreamContext;

/// A call is small if the inputs of all ranks together have at most this many bytes, which NVLink
/// moves in about the time of a second launch.
pub(super) const MAX_GATHERED_BYTES: usize = 2 << 20;

pub(super) struct Reducer {
    pub kernel: &'static ReduceKernel,
    pub scale_kernel: &'static ScaleKernel,
    /// Each rank is a group of its own, so the owners receive the inputs themselves.
    by_rank: Grouping,
    /// Each node is a group, if there are several.
    by_node: Option<Grouping>,
}

/// A division of the ranks into the groups of [`Shares`].
struct Grouping {
    groups: Topology,
    /// How an owner combines the groups' parts, unless that is from left to right.
    order: Option<DeviceMemory>,
}

impl Grouping {
    /// `parts` has a rank for each group, on the node of that group.
    fn new(current: &DeviceGuard, groups: Topology, parts: &Topology) -> Result<Self> {
        let upload =
            || DeviceMemory::from_bytes(current, bytemuck::cast_slice(&ReduceKernel::order(parts)));
        Ok(Self { groups, order: (parts.nodes().len() > 1).then(upload).transpose()? })
    }

    /// The value of [`ReduceInputs::order`].
    fn order(&self) -> *const u32 {
        self.order.as_ref().map_or(ptr::null(), |it| it.as_ptr().cast_const().cast())
    }
}

impl Reducer {
    pub(super) fn new(
        current: &DeviceGuard,
        kernel: &'static ReduceKernel,
        topology: &Topology,
    ) -> Result<Self> {
        let (apart, nodes) = (|count| Topology::from_labels(0..count), topology.nodes().len());
        let by_rank = Grouping::new(current, apart(topology.size()), topology)?;
        let by_node = (nodes > 1).then(|| Grouping::new(current, topology.clone(), &apart(nodes)));
        let scale_kernel = ScaleKernel::load(current)?;
        Ok(Self { kernel, scale_kernel, by_rank, by_node: by_node.transpose()? })
    }

    /// Enqueues `op`, whose operator is `reduce`. It uses the first `room` bytes of the scratch
    /// memory, which are at least half.
    ///
    /// # Safety
    ///
    /// The buffers are on the device until the stream has passed this. The members of `library` are
    /// all ranks, and no other thread submits to it.
    pub(super) unsafe fn enqueue(
        &self,
        library: &VendorCcl,
        op: &Op,
        reduce: ReduceOp,
        room: usize,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let ranks = library.members.len();
        let count = match op.kind {
            OpKind::ReduceScatter => (0..ranks).map(|rank| op.block(&op.input, rank).len()).sum(),
            _ => op.count,
        };
        let padded = (count * op.dtype.size()).next_multiple_of(ReduceKernel::ALIGN);
        let is_small = padded <= MAX_GATHERED_BYTES / ranks;
        let gathers = op.kind == OpKind::AllReduce && ranks > 1;
        if gathers && is_small {
            // SAFETY: the caller keeps the buffers valid and other submitters out.
            return unsafe { self.reduce_everywhere(library, op, reduce, context) };
        }
        // A node sends one partial result in place of its ranks' inputs, if that is shorter.
        let by_node = self.by_node.as_ref().zip(ReduceKernel::partial_type(op.dtype, reduce));
        let is_shorter = |&(by_node, partial): &(&Grouping, DataType)| {
            !is_small && by_node.groups.nodes().len() * partial.size() < ranks * op.dtype.size()
        };
        let (grouping, partial) = by_node.filter(is_shorter).unwrap_or((&self.by_rank, op.dtype));
        let shares = Shares::of(op, &grouping.groups, is_small);
        let pipeline = Pipeline::new(library, op, reduce, shares, partial, room, context);
        // SAFETY: the caller keeps the buffers valid and other submitters out, and `grouping` has
        // the order for the groups of `shares`.
        unsafe {
            pipeline.enqueue(self.kernel, grouping.order())?;
            if gathers { library.submit(&gather_results(library, op), context) } else { Ok(()) }
        }
    }

    /// Runs a small all-reduce as an all-gather of the inputs, which every rank then reduces.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], and the padded inputs have at most [`MAX_GATHERED_BYTES`].
    unsafe fn reduce_everywhere(
        &self,
        library: &VendorCcl,
        op: &Op,
        reduce: ReduceOp,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let (first, len) = (library.scratch(), op.count * op.dtype.size());
        let stride = len.next_multiple_of(ReduceKernel::ALIGN);
        // The library must not read the padding from beyond the caller's buffer.
        let own = first.wrapping_add(library.position * stride);
        let input = if len == stride { op.input.address } else { own };
        let (ranks, order) = (library.members.len(), self.by_rank.order());
        let inputs = ReduceInputs { first, stride, ranks, count: op.count, order };
        // SAFETY: the caller keeps the buffers valid and other submitters out. With several ranks,
        // half of the scratch memory has at least `MAX_GATHERED_BYTES`.
        unsafe {
            context.copy(input, op.input.address, len, CopyDirection::WithinDevice)?;
            library.submit(&[move_bytes(OpKind::AllGather, 0, stride, input, first)], context)?;
            let StreamContext { current, stream, .. } = context;
            self.kernel.run(current, op.output.address, inputs, op.dtype, reduce, stream)
        }
    }
}

/// The second half of a large all-reduce, once each rank has its share in the output. Unlike sends
/// and receives, the library's all-gather can multicast, and enters each node only once.
fn gather_results(library: &VendorCcl, op: &Op) -> Vec<Call> {
    let (ranks, output, width) = (library.members.len(), op.output.address, op.dtype.size());
    let each = cut(op, ranks, 0).len() * width;
    let [own, rest] = [library.position, ranks].map(|rank| output.wrapping_add(rank * each));
    let calls = [
        move_bytes(OpKind::AllGather, 0, each, own, output),
        move_bytes(OpKind::Broadcast, ranks - 1, op.count * width - ranks * each, rest, rest),
    ];
    calls.into_iter().filter(|call| call.count > 0).collect()
}
