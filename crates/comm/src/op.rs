//! The operations as values, for groups, streams and calls that do not block.
//!
//! Each function takes the arguments of the [`Communicator`] method of its name, but takes buffers
//! by value: pass references to borrow them, or owners such as `Vec`s for
//! [`Communicator::start`].

use iccl_core::{Blocks, OpKind, ReduceOp};

#[cfg(doc)]
use crate::Communicator;
use crate::buffer::{Buffer, BufferMut, Region};
use crate::call::Call;

/// See [`Communicator::all_reduce`].
pub fn all_reduce<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::AllReduce, input, output).reducing(op)
}

/// See [`Communicator::all_reduce_in_place`].
pub fn all_reduce_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::AllReduce, buffer).reducing(op)
}

/// See [`Communicator::reduce`].
pub fn reduce<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Reduce, input, output).reducing(op).peer(root)
}

/// See [`Communicator::reduce_in_place`].
pub fn reduce_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp, root: usize) -> Call<B> {
    Call::in_place(OpKind::Reduce, buffer).reducing(op).peer(root)
}

/// See [`Communicator::broadcast`].
pub fn broadcast<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Broadcast, input, output).peer(root)
}

/// See [`Communicator::broadcast_in_place`].
pub fn broadcast_in_place<T, B: BufferMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Broadcast, buffer).peer(root)
}

/// See [`Communicator::all_gather`].
pub fn all_gather<T, I: Buffer<T>, O: BufferMut<T>>(input: I, output: O) -> Call<(I, O)> {
    Call::between(OpKind::AllGather, input, output)
}

/// See [`Communicator::all_gather_in_place`].
pub fn all_gather_in_place<T, B: BufferMut<T>>(buffer: B) -> Call<B> {
    Call::in_place(OpKind::AllGather, buffer)
}

/// See [`Communicator::all_gather_v`].
pub fn all_gather_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    blocks: &Blocks,
) -> Call<(I, O)> {
    Call::between(OpKind::AllGather, input, output).output_blocks(blocks)
}

/// See [`Communicator::all_gather_v_in_place`].
pub fn all_gather_v_in_place<T, B: BufferMut<T>>(buffer: B, blocks: &Blocks) -> Call<B> {
    Call::in_place(OpKind::AllGather, buffer).output_blocks(blocks)
}

/// See [`Communicator::gather`].
pub fn gather<T, I: Buffer<T>, O: BufferMut<T>>(input: I, output: O, root: usize) -> Call<(I, O)> {
    Call::between(OpKind::Gather, input, output).peer(root)
}

/// See [`Communicator::gather_in_place`].
pub fn gather_in_place<T, B: BufferMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Gather, buffer).peer(root)
}

/// See [`Communicator::gather_v`].
pub fn gather_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    blocks: &Blocks,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Gather, input, output).output_blocks(blocks).peer(root)
}

/// See [`Communicator::gather_v_in_place`].
pub fn gather_v_in_place<T, B: BufferMut<T>>(buffer: B, blocks: &Blocks, root: usize) -> Call<B> {
    Call::in_place(OpKind::Gather, buffer).output_blocks(blocks).peer(root)
}

/// See [`Communicator::scatter`].
pub fn scatter<T, I: Buffer<T>, O: BufferMut<T>>(input: I, output: O, root: usize) -> Call<(I, O)> {
    Call::between(OpKind::Scatter, input, output).peer(root)
}

/// See [`Communicator::scatter_in_place`].
pub fn scatter_in_place<T, B: BufferMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Scatter, buffer).peer(root)
}

/// See [`Communicator::scatter_v`].
pub fn scatter_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    blocks: &Blocks,
    output: O,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Scatter, input, output).input_blocks(blocks).peer(root)
}

/// See [`Communicator::scatter_v_in_place`].
pub fn scatter_v_in_place<T, B: BufferMut<T>>(buffer: B, blocks: &Blocks, root: usize) -> Call<B> {
    Call::in_place(OpKind::Scatter, buffer).input_blocks(blocks).peer(root)
}

/// See [`Communicator::reduce_scatter`].
pub fn reduce_scatter<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::ReduceScatter, input, output).reducing(op)
}

/// See [`Communicator::reduce_scatter_in_place`].
pub fn reduce_scatter_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::ReduceScatter, buffer).reducing(op)
}

/// See [`Communicator::reduce_scatter_v`].
pub fn reduce_scatter_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    blocks: &Blocks,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::ReduceScatter, input, output).input_blocks(blocks).reducing(op)
}

/// See [`Communicator::reduce_scatter_v_in_place`].
pub fn reduce_scatter_v_in_place<T, B: BufferMut<T>>(
    buffer: B,
    blocks: &Blocks,
    op: ReduceOp,
) -> Call<B> {
    Call::in_place(OpKind::ReduceScatter, buffer).input_blocks(blocks).reducing(op)
}

/// See [`Communicator::all_to_all`].
pub fn all_to_all<T, I: Buffer<T>, O: BufferMut<T>>(input: I, output: O) -> Call<(I, O)> {
    Call::between(OpKind::AllToAll, input, output)
}

/// See [`Communicator::all_to_all_in_place`].
pub fn all_to_all_in_place<T, B: BufferMut<T>>(buffer: B) -> Call<B> {
    Call::in_place(OpKind::AllToAll, buffer)
}

/// See [`Communicator::all_to_all_v`].
pub fn all_to_all_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    input_blocks: &Blocks,
    output: O,
    output_blocks: &Blocks,
) -> Call<(I, O)> {
    Call::between(OpKind::AllToAll, input, output)
        .input_blocks(input_blocks)
        .output_blocks(output_blocks)
}

/// See [`Communicator::all_to_all_v_in_place`].
pub fn all_to_all_v_in_place<T, B: BufferMut<T>>(buffer: B, blocks: &Blocks) -> Call<B> {
    Call::in_place(OpKind::AllToAll, buffer).input_blocks(blocks).output_blocks(blocks)
}

/// See [`Communicator::barrier`].
pub fn barrier() -> Call<()> {
    Call::new(OpKind::Barrier, (), |()| (Region::NONE, Region::NONE))
}

/// See [`Communicator::send`].
pub fn send<T, I: Buffer<T>>(input: I, peer: usize, tag: u32) -> Call<I> {
    Call::new(OpKind::Send, input, |input| (input.region(), Region::NONE)).peer(peer).tag(tag)
}

/// See [`Communicator::recv`].
pub fn recv<T, O: BufferMut<T>>(output: O, peer: usize, tag: u32) -> Call<O> {
    recv_any(output, tag).peer(peer)
}

/// See [`Communicator::recv_any`]. The [`Receipt`](crate::Receipt) names the sender.
pub fn recv_any<T, O: BufferMut<T>>(output: O, tag: u32) -> Call<O> {
    Call::new(OpKind::Recv, output, |output| (Region::NONE, output.region_mut())).tag(tag)
}
