//! One rank's call, which can be made through a blocking method or as an [`op`] value.

use comm::{Blocks, Communicator, RawBuffer, ReduceOp, op};
use iccl_core::OpKind;

use super::memory::{Memory, View};
use super::scaled::OwnScale;

/// One of the API's methods.
#[derive(Clone, Copy, Debug)]
pub(super) struct Form {
    pub kind: OpKind,
    pub is_vector: bool,
    pub in_place: bool,
}

pub(super) struct Call {
    /// For the report of a failure.
    pub name: String,
    pub form: Form,
    pub op: ReduceOp,
    pub scale: Option<OwnScale>,
    /// The root, or the peer of a send or receive.
    pub peer: usize,
    pub tag: u32,
    pub memory: Memory,
    /// The input and the output. An in-place form takes the output alone.
    pub views: [View; 2],
    pub blocks: [Blocks; 2],
}

/// Accepts the values that [`op`] creates, whatever their buffer types.
pub(super) trait Sink {
    fn take<B: Send + 'static>(&mut self, call: comm::Call<B>) -> comm::Result<()>;
}

impl Sink for &Communicator {
    fn take<B: Send + 'static>(&mut self, call: comm::Call<B>) -> comm::Result<()> {
        self.run(call).map(drop)
    }
}

/// Invokes `make!` with the name and the arguments of the method for `call`.
macro_rules! dispatch {
    ($make:ident, $call:expr, $input:expr, $output:expr) => {{
        use OpKind::*;
        let Call { form: Form { kind, is_vector, in_place }, op, peer, tag, .. } = *$call;
        let [read, written] = &$call.blocks;
        match (kind, is_vector, in_place) {
            (AllReduce, _, false) => $make!(all_reduce($input, $output, op)),
            (AllReduce, _, true) => $make!(all_reduce_in_place($output, op)),
            (Reduce, _, false) => $make!(reduce($input, $output, op, peer)),
            (Reduce, _, true) => $make!(reduce_in_place($output, op, peer)),
            (Broadcast, _, false) => $make!(broadcast($input, $output, peer)),
            (Broadcast, _, true) => $make!(broadcast_in_place($output, peer)),
            (AllGather, false, false) => $make!(all_gather($input, $output)),
            (AllGather, false, true) => $make!(all_gather_in_place($output)),
            (AllGather, true, false) => $make!(all_gather_v($input, $output, written)),
            (AllGather, true, true) => $make!(all_gather_v_in_place($output, written)),
            (Gather, false, false) => $make!(gather($input, $output, peer)),
            (Gather, false, true) => $make!(gather_in_place($output, peer)),
            (Gather, true, false) => $make!(gather_v($input, $output, written, peer)),
            (Gather, true, true) => $make!(gather_v_in_place($output, written, peer)),
            (Scatter, false, false) => $make!(scatter($input, $output, peer)),
            (Scatter, false, true) => $make!(scatter_in_place($output, peer)),
            (Scatter, true, false) => $make!(scatter_v($input, read, $output, peer)),
            (Scatter, true, true) => $make!(scatter_v_in_place($output, read, peer)),
            (ReduceScatter, false, false) => $make!(reduce_scatter($input, $output, op)),
            (ReduceScatter, false, true) => $make!(reduce_scatter_in_place($output, op)),
            (ReduceScatter, true, false) => $make!(reduce_scatter_v($input, read, $output, op)),
            (ReduceScatter, true, true) => $make!(reduce_scatter_v_in_place($output, read, op)),
            (AllToAll, false, false) => $make!(all_to_all($input, $output)),
            (AllToAll, false, true) => $make!(all_to_all_in_place($output)),
            (AllToAll, true, false) => $make!(all_to_all_v($input, read, $output, written)),
            (AllToAll, true, true) => $make!(all_to_all_v_in_place($output, written)),
            (Scan, _, false) => $make!(scan($input, $output, op)),
            (Scan, _, true) => $make!(scan_in_place($output, op)),
            (ExclusiveScan, _, false) => $make!(exclusive_scan($input, $output, op)),
            (ExclusiveScan, _, true) => $make!(exclusive_scan_in_place($output, op)),
            (Barrier, ..) => $make!(barrier()),
            (Send, ..) => $make!(send($input, peer, tag)),
            (Recv, ..) => $make!(recv($output, peer, tag)),
        }
    }};
}

impl Call {
    /// Makes the call through the method that blocks.
    pub(super) fn run(&mut self, mut comm: &Communicator) -> comm::Result<()> {
        if self.scale.is_some() {
            // SAFETY: no method takes a scale, but this sink blocks as they do.
            return unsafe { self.submit(&mut comm) };
        }
        macro_rules! method {
            ($name:ident $arguments:tt) => { comm.$name $arguments };
        }
        // SAFETY: the method is done with the buffers when it returns.
        let [input, mut output] = unsafe { self.buffers() };
        dispatch!(method, self, &input, &mut output)
    }

    /// Makes the call as a value, and gives that to `sink`.
    ///
    /// # Safety
    ///
    /// `self` is neither used nor dropped until the call has finished or failed.
    pub(super) unsafe fn submit(&mut self, sink: &mut impl Sink) -> comm::Result<()> {
        let scale = self.scale.as_ref().map(|it| it.scale);
        macro_rules! value {
            ($name:ident $arguments:tt) => {
                sink.take(scale.into_iter().fold(op::$name $arguments, comm::Call::scaled))
            };
        }
        // SAFETY: the caller guarantees that `self`, which owns the memory, is not used or dropped
        // until the call has ended.
        let [input, output] = unsafe { self.buffers() };
        dispatch!(value, self, input, output)
    }

    /// # Safety
    ///
    /// As for [`Memory::raw_buffer`].
    unsafe fn buffers(&mut self) -> [RawBuffer; 2] {
        // SAFETY: the caller guarantees that `self.memory` is not used or dropped while a call has
        // the buffers.
        self.views.map(|view| unsafe { self.memory.raw_buffer(view) })
    }
}
