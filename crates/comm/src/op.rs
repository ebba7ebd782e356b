//! The operations as values, for use in groups, on streams and without blocking.
//!
//! Each function creates a [`Call`], and takes the same arguments as the [`Communicator`] method of
//! the same name. The difference is that buffers are passed by value. Pass references to borrow
//! them, or pass owners such as `Vec`s, which [`Communicator::start`] requires.
//!
//! ```
//! use comm::{Communicator, ReduceOp, op};
//!
//! let world = Communicator::world()?;
//! let request = world.start(op::all_reduce(vec![1_u32; 8], vec![0; 8], ReduceOp::Sum))?;
//! let (_input, output) = request.wait()?;
//! assert_eq!(output, [world.size() as u32; 8]);
//! # Ok::<(), comm::Error>(())
//! ```

use iccl_core::{Blocks, Fit, OpKind, ReduceOp};

#[cfg(doc)]
use crate::Communicator;
use crate::buffer::{Buffer, BufferMut, Data, DataMut, Region};
use crate::call::Call;
use crate::{Plain, vec_output};

/// Creates a call that does [`Communicator::all_reduce`].
#[doc(alias = "MPI_Iallreduce")]
pub fn all_reduce<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::AllReduce, input, output).reducing(op)
}

/// Creates a call that does [`Communicator::all_reduce_in_place`].
pub fn all_reduce_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::AllReduce, buffer).reducing(op)
}

/// Creates a call that does [`Communicator::reduce`].
#[doc(alias = "MPI_Ireduce")]
pub fn reduce<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Reduce, input, output).reducing(op).peer(root)
}

/// Creates a call that does [`Communicator::reduce_in_place`].
pub fn reduce_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp, root: usize) -> Call<B> {
    Call::in_place(OpKind::Reduce, buffer).reducing(op).peer(root)
}

/// Creates a call that does [`Communicator::broadcast`].
pub fn broadcast<T, I: Data<T>, O: DataMut<T>>(input: I, output: O, root: usize) -> Call<(I, O)> {
    Call::between(OpKind::Broadcast, input, output).peer(root)
}

/// Creates a call that does [`Communicator::broadcast_in_place`].
#[doc(alias = "MPI_Ibcast")]
pub fn broadcast_in_place<T, B: DataMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Broadcast, buffer).peer(root)
}

/// Creates a call that does [`Communicator::all_gather`].
#[doc(alias = "MPI_Iallgather")]
pub fn all_gather<T, I: Data<T>, O: DataMut<T>>(input: I, output: O) -> Call<(I, O)> {
    Call::between(OpKind::AllGather, input, output)
}

/// Creates a call that does [`Communicator::all_gather_in_place`].
pub fn all_gather_in_place<T, B: DataMut<T>>(buffer: B) -> Call<B> {
    Call::in_place(OpKind::AllGather, buffer)
}

/// Creates a call that does [`Communicator::all_gather_v`].
#[doc(alias = "MPI_Iallgatherv")]
pub fn all_gather_v<T, I: Data<T>, O: DataMut<T>>(
    input: I,
    output: O,
    blocks: &Blocks,
) -> Call<(I, O)> {
    Call::between(OpKind::AllGather, input, output).output_blocks(blocks)
}

/// Creates a call that does [`Communicator::all_gather_v_in_place`].
pub fn all_gather_v_in_place<T, B: DataMut<T>>(buffer: B, blocks: &Blocks) -> Call<B> {
    Call::in_place(OpKind::AllGather, buffer).output_blocks(blocks)
}

/// Creates a call that does [`Communicator::gather`].
#[doc(alias = "MPI_Igather")]
pub fn gather<T, I: Data<T>, O: DataMut<T>>(input: I, output: O, root: usize) -> Call<(I, O)> {
    Call::between(OpKind::Gather, input, output).peer(root)
}

/// Creates a call that does [`Communicator::gather_in_place`].
pub fn gather_in_place<T, B: DataMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Gather, buffer).peer(root)
}

/// Creates a call that does [`Communicator::gather_v`].
#[doc(alias = "MPI_Igatherv")]
pub fn gather_v<T, I: Data<T>, O: DataMut<T>>(
    input: I,
    output: O,
    blocks: &Blocks,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Gather, input, output).output_blocks(blocks).peer(root)
}

/// Creates a call that does [`Communicator::gather_v_in_place`].
pub fn gather_v_in_place<T, B: DataMut<T>>(buffer: B, blocks: &Blocks, root: usize) -> Call<B> {
    Call::in_place(OpKind::Gather, buffer).output_blocks(blocks).peer(root)
}

/// Creates a call that does [`Communicator::scatter`].
#[doc(alias = "MPI_Iscatter")]
pub fn scatter<T, I: Data<T>, O: DataMut<T>>(input: I, output: O, root: usize) -> Call<(I, O)> {
    Call::between(OpKind::Scatter, input, output).peer(root)
}

/// Creates a call that does [`Communicator::scatter_in_place`].
pub fn scatter_in_place<T, B: DataMut<T>>(buffer: B, root: usize) -> Call<B> {
    Call::in_place(OpKind::Scatter, buffer).peer(root)
}

/// Creates a call that does [`Communicator::scatter_v`].
#[doc(alias = "MPI_Iscatterv")]
pub fn scatter_v<T, I: Data<T>, O: DataMut<T>>(
    input: I,
    blocks: &Blocks,
    output: O,
    root: usize,
) -> Call<(I, O)> {
    Call::between(OpKind::Scatter, input, output).input_blocks(blocks).peer(root)
}

/// Creates a call that does [`Communicator::scatter_v_in_place`].
pub fn scatter_v_in_place<T, B: DataMut<T>>(buffer: B, blocks: &Blocks, root: usize) -> Call<B> {
    Call::in_place(OpKind::Scatter, buffer).input_blocks(blocks).peer(root)
}

/// Creates a call that does [`Communicator::reduce_scatter`].
#[doc(alias = "MPI_Ireduce_scatter_block")]
pub fn reduce_scatter<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::ReduceScatter, input, output).reducing(op)
}

/// Creates a call that does [`Communicator::reduce_scatter_in_place`].
pub fn reduce_scatter_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::ReduceScatter, buffer).reducing(op)
}

/// Creates a call that does [`Communicator::reduce_scatter_v`].
#[doc(alias = "MPI_Ireduce_scatter")]
pub fn reduce_scatter_v<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    blocks: &Blocks,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::ReduceScatter, input, output).input_blocks(blocks).reducing(op)
}

/// Creates a call that does [`Communicator::reduce_scatter_v_in_place`].
pub fn reduce_scatter_v_in_place<T, B: BufferMut<T>>(
    buffer: B,
    blocks: &Blocks,
    op: ReduceOp,
) -> Call<B> {
    Call::in_place(OpKind::ReduceScatter, buffer).input_blocks(blocks).reducing(op)
}

/// Creates a call that does [`Communicator::all_to_all`].
#[doc(alias = "MPI_Ialltoall")]
pub fn all_to_all<T, I: Data<T>, O: DataMut<T>>(input: I, output: O) -> Call<(I, O)> {
    Call::between(OpKind::AllToAll, input, output)
}

/// Creates a call that does [`Communicator::all_to_all_in_place`].
pub fn all_to_all_in_place<T, B: DataMut<T>>(buffer: B) -> Call<B> {
    Call::in_place(OpKind::AllToAll, buffer)
}

/// Creates a call that does [`Communicator::all_to_all_v`].
#[doc(alias = "MPI_Ialltoallv")]
pub fn all_to_all_v<T, I: Data<T>, O: DataMut<T>>(
    input: I,
    input_blocks: &Blocks,
    output: O,
    output_blocks: &Blocks,
) -> Call<(I, O)> {
    Call::between(OpKind::AllToAll, input, output)
        .input_blocks(input_blocks)
        .output_blocks(output_blocks)
}

/// Creates a call that does [`Communicator::all_to_all_v_in_place`].
pub fn all_to_all_v_in_place<T, B: DataMut<T>>(buffer: B, blocks: &Blocks) -> Call<B> {
    Call::in_place(OpKind::AllToAll, buffer).input_blocks(blocks).output_blocks(blocks)
}

/// Creates a call that does [`Communicator::scan`].
#[doc(alias = "MPI_Iscan")]
pub fn scan<T, I: Buffer<T>, O: BufferMut<T>>(input: I, output: O, op: ReduceOp) -> Call<(I, O)> {
    Call::between(OpKind::Scan, input, output).reducing(op)
}

/// Creates a call that does [`Communicator::scan_in_place`].
pub fn scan_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::Scan, buffer).reducing(op)
}

/// Creates a call that does [`Communicator::exclusive_scan`].
#[doc(alias = "MPI_Iexscan")]
pub fn exclusive_scan<T, I: Buffer<T>, O: BufferMut<T>>(
    input: I,
    output: O,
    op: ReduceOp,
) -> Call<(I, O)> {
    Call::between(OpKind::ExclusiveScan, input, output).reducing(op)
}

/// Creates a call that does [`Communicator::exclusive_scan_in_place`].
pub fn exclusive_scan_in_place<T, B: BufferMut<T>>(buffer: B, op: ReduceOp) -> Call<B> {
    Call::in_place(OpKind::ExclusiveScan, buffer).reducing(op)
}

/// Creates a call that does [`Communicator::barrier`].
#[doc(alias = "MPI_Ibarrier")]
pub fn barrier() -> Call<()> {
    Call::new(OpKind::Barrier, (), |()| (Region::NONE, Region::NONE))
}

/// Creates a call that does [`Communicator::send`].
#[doc(alias = "MPI_Isend")]
pub fn send<T, I: Data<T>>(input: I, peer: usize, tag: u32) -> Call<I> {
    Call::new(OpKind::Send, input, |input| (input.region(), Region::NONE)).peer(peer).tag(tag)
}

/// Creates a call that does [`Communicator::recv`].
#[doc(alias = "MPI_Irecv")]
pub fn recv<T, O: DataMut<T>>(output: O, peer: usize, tag: u32) -> Call<O> {
    recv_any(output, tag).peer(peer)
}

/// Creates a call that does [`Communicator::recv_any`].
/// The [`Receipt`](crate::Receipt) tells which rank sent the message.
pub fn recv_any<T, O: DataMut<T>>(output: O, tag: u32) -> Call<O> {
    Call::new(OpKind::Recv, output, |output| (Region::NONE, output.region_mut())).tag(tag)
}

/// Creates a call that does [`Communicator::recv_up_to`].
/// The [`Receipt`](crate::Receipt) has the message's envelope.
pub fn recv_up_to<T, O: DataMut<T>>(
    output: O,
    peer: impl Into<Option<usize>>,
    tag: impl Into<Option<u32>>,
) -> Call<O> {
    recv_any(output, 0).matching(peer.into(), tag.into(), Fit::UpTo)
}

/// Creates a call that does [`Communicator::recv_vec`], into `output`. That is a `Vec` or a reference
/// to one, whose contents the message replaces. The [`Receipt`](crate::Receipt) has its envelope.
///
/// ```
/// use comm::{Communicator, op};
///
/// let world = Communicator::world()?;
/// let request = world.start(op::recv_vec(Vec::<u8>::new(), None, None))?;
/// world.send(b"hello", world.rank(), 7)?;
/// let (text, receipt) = request.wait_with_receipt()?;
/// assert_eq!((&text[..], receipt.envelopes()[0].tag), (&b"hello"[..], 7));
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("MPI_Improbe", "MPI_Imrecv"))]
pub fn recv_vec<T: Plain, O: AsMut<Vec<T>>>(
    output: O,
    peer: impl Into<Option<usize>>,
    tag: impl Into<Option<u32>>,
) -> Call<O> {
    let locate = |output: &mut O| vec_output::regions(output.as_mut());
    Call::new(OpKind::Recv, output, locate).matching(peer.into(), tag.into(), Fit::AnyLength)
}

/// Creates a call that does [`Communicator::probe`].
/// The [`Receipt`](crate::Receipt) has the message's envelope.
pub fn probe(peer: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Call<()> {
    let call = Call::new(OpKind::Recv, (), |()| (Region::NONE, Region::NONE));
    call.matching(peer.into(), tag.into(), Fit::Probe)
}

/// Like [`recv`], for bindings in which `None` stands for any rank or any tag.
#[doc(hidden)]
pub fn recv_exactly<T, O: DataMut<T>>(output: O, peer: Option<usize>, tag: Option<u32>) -> Call<O> {
    recv_any(output, 0).matching(peer, tag, Fit::Exact)
}

/// Like [`recv_vec`], for bindings that take the type from the message, and get its bytes.
#[doc(hidden)]
pub fn recv_any_type<O: AsMut<Vec<u8>>>(
    bytes: O,
    peer: Option<usize>,
    tag: Option<u32>,
) -> Call<O> {
    recv_vec(bytes, peer, tag).matching(peer, tag, Fit::AnyType)
}
