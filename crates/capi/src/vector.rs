//! The vector (`v`) collectives, whose blocks may differ in length.

use std::ffi::{c_int, c_void};
use std::slice;

use comm::{Blocks, Communicator, RawBuffer, op};
use iccl_ffi::arguments::{non_null, unsigned};
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::operation::Shape;

use crate::communicator::infinicclComm_t;
use crate::operation::submit;
use crate::{infinicclDataType_t, infinicclRedOp_t, infinicclResult_t};

/// The name and the address of an argument that has an entry for each rank.
type PerRank = (&'static str, *const usize);

/// Where each rank's block lies in a buffer.
struct Layout {
    counts_name: &'static str,
    blocks: Blocks,
}

impl Layout {
    /// Reads the counts and the displacements. Without displacements, the blocks are contiguous.
    ///
    /// # Safety
    ///
    /// Unless it is null or misaligned, each array has an entry for each rank.
    unsafe fn read(comm: &Communicator, counts: PerRank, displs: Option<PerRank>) -> Outcome<Self> {
        let entries = |(name, array)| {
            // SAFETY: `non_null` checked the address, and the caller's array has an entry per rank.
            non_null(name, array)
                .map(|array| unsafe { slice::from_raw_parts(array.as_ptr(), comm.size()) })
        };
        let blocks = match displs {
            Some(displs) => Blocks::with_offsets(entries(counts)?, entries(displs)?),
            None => Blocks::packed(entries(counts)?),
        };
        let blocks = blocks.map_err(|error| CError::renamed(&error, counts.0))?;
        Ok(Self { counts_name: counts.0, blocks })
    }

    /// Reads the layout on `root`, whose own block must match `own`. Other ranks get an empty
    /// layout.
    ///
    /// # Safety
    ///
    /// As for [`Self::read`], on `root`.
    unsafe fn read_on(
        root: usize,
        comm: &Communicator,
        counts: PerRank,
        displs: *const usize,
        own: Shape,
    ) -> Outcome<Self> {
        if comm.rank() != root {
            return Ok(Self { counts_name: counts.0, blocks: Blocks::default() });
        }
        // SAFETY: this is the root, where the caller's arrays have an entry per rank.
        let layout = unsafe { Self::read(comm, counts, Some(("displs", displs))) }?;
        layout.check_own(root, own.name, own.count)?;
        Ok(layout)
    }

    /// Checks that this rank's block has the `count` elements that the argument `name` gives it.
    fn check_own(&self, rank: usize, name: &str, count: usize) -> Outcome {
        let (counts, listed) = (self.counts_name, self.count(rank));
        if count != listed {
            let problem = format_args!("is {count}, but `{counts}[{rank}]` is {listed}");
            return Err(CError::argument(name, problem));
        }
        Ok(())
    }

    fn count(&self, rank: usize) -> usize {
        self.blocks.ranges()[rank].len()
    }

    /// Returns the buffer at `address` that holds the blocks.
    ///
    /// # Safety
    ///
    /// As for [`RawBuffer::new`].
    unsafe fn at(
        &self,
        address: *const c_void,
        datatype: infinicclDataType_t,
    ) -> Outcome<RawBuffer> {
        let shape = Shape::new(self.counts_name, self.blocks.span(), datatype)?;
        // SAFETY: the caller keeps the blocks at `address` valid, and the call accesses only those.
        Ok(unsafe { shape.at(address) })
    }
}

/// Copies the `sendcount` elements of rank i's `sendbuff` to `recvbuff + displs[i]` on every rank.
/// `recvcounts[i]` must equal rank i's `sendcount`. The call is in place if `sendbuff == recvbuff +
/// displs[rank]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAllGatherv(
    sendbuff: *const c_void,
    sendcount: usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: infinicclDataType_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed. Counts and displacements have an entry per rank.
    unsafe {
        submit("infinicclAllGatherv", comm, stream, |comm| {
            let block = Shape::new("sendcount", sendcount, datatype)?;
            let layout =
                Layout::read_on(comm.rank(), comm, ("recvcounts", recvcounts), displs, block)?;
            let output = layout.at(recvbuff, datatype)?;
            Ok(op::all_gather_v(block.at(sendbuff), output, &layout.blocks).into())
        })
    }
}

/// Gathers like `infinicclAllGatherv`, but only `root` receives the result. On the other ranks,
/// `recvbuff`, `recvcounts` and `displs` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGatherv(
    sendbuff: *const c_void,
    sendcount: usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed. Counts and displacements have an entry per rank.
    unsafe {
        submit("infinicclGatherv", comm, stream, |comm| {
            let root = unsigned("root", root)?;
            let block = Shape::new("sendcount", sendcount, datatype)?;
            let layout = Layout::read_on(root, comm, ("recvcounts", recvcounts), displs, block)?;
            let output = layout.at(recvbuff, datatype)?;
            Ok(op::gather_v(block.at(sendbuff), output, &layout.blocks, root).into())
        })
    }
}

/// Copies the `sendcounts[i]` elements at the root's `sendbuff + displs[i]` to rank i, whose
/// `recvcount` must be that number. On the other ranks, `sendbuff`, `sendcounts` and `displs` may
/// be null. The call is in place if `recvbuff == sendbuff + displs[root]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclScatterv(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    displs: *const usize,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed. Counts and displacements have an entry per rank.
    unsafe {
        submit("infinicclScatterv", comm, stream, |comm| {
            let root = unsigned("root", root)?;
            let block = Shape::new("recvcount", recvcount, datatype)?;
            let layout = Layout::read_on(root, comm, ("sendcounts", sendcounts), displs, block)?;
            let input = layout.at(sendbuff, datatype)?;
            Ok(op::scatter_v(input, &layout.blocks, block.at(recvbuff), root).into())
        })
    }
}

/// Reduces every rank's `sendbuff` with `op`, and divides the result into consecutive blocks. Rank
/// i receives block i, which has `recvcounts[i]` elements. Every rank must pass the same counts.
/// The call is in place if `recvbuff` is this rank's block of `sendbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclReduceScatterv(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed. Counts and displacements have an entry per rank.
    unsafe {
        submit("infinicclReduceScatterv", comm, stream, |ranks| {
            let layout = Layout::read(ranks, ("recvcounts", recvcounts), None)?;
            let input = layout.at(sendbuff, datatype)?;
            let output =
                Shape::new("recvcounts", layout.count(ranks.rank()), datatype)?.at(recvbuff);
            Ok(op.apply(comm, |op| op::reduce_scatter_v(input, &layout.blocks, output, op))?.into())
        })
    }
}

/// Sends the `sendcounts[i]` elements at `sendbuff + sdispls[i]` to rank i, and receives the
/// `recvcounts[i]` elements from rank i at `recvbuff + rdispls[i]`. The call is in place if both
/// sides have the same buffer, counts and displacements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAllToAllv(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    sdispls: *const usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    rdispls: *const usize,
    datatype: infinicclDataType_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed. Counts and displacements have an entry per rank.
    unsafe {
        submit("infinicclAllToAllv", comm, stream, |comm| {
            let sent = Layout::read(comm, ("sendcounts", sendcounts), Some(("sdispls", sdispls)))?;
            let received =
                Layout::read(comm, ("recvcounts", recvcounts), Some(("rdispls", rdispls)))?;
            received.check_own(comm.rank(), "sendcounts[rank]", sent.count(comm.rank()))?;
            let (input, output) = (sent.at(sendbuff, datatype)?, received.at(recvbuff, datatype)?);
            Ok(op::all_to_all_v(input, &sent.blocks, output, &received.blocks).into())
        })
    }
}
