//! The descriptor of an operation, which `comm` validates and backends trust.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use crate::{Accepts, Blocks, CallTimeout, DataType, Layout, Offer, RawScale, ReduceOp, Signature};

/// The kind of an operation. A vector collective, such as `all_gather_v`, has the kind of its
/// regular form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "`comm::Communicator` describes each")]
pub enum OpKind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Barrier,
    Send,
    Recv,
    Scan,
    ExclusiveScan,
}

/// How much of a buffer an operation uses on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The buffer is not used.
    Unused,
    /// The buffer holds one block.
    One,
    /// The buffer holds one block for each rank.
    PerRank,
}

impl OpKind {
    /// Every kind, in the order of the discriminants.
    pub const ALL: &[Self] = {
        use OpKind::*;
        &[
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            Gather,
            Scatter,
            ReduceScatter,
            AllToAll,
            Barrier,
            Send,
            Recv,
            Scan,
            ExclusiveScan,
        ]
    };

    /// The extents of the input and the output, on the root or on another rank.
    #[inline]
    pub const fn extents(self, is_root: bool) -> (Extent, Extent) {
        use Extent::{One, PerRank, Unused};
        match (self, is_root) {
            (Self::AllReduce | Self::Scan | Self::ExclusiveScan, _)
            | (Self::Reduce | Self::Broadcast, true) => (One, One),
            (Self::AllGather, _) | (Self::Gather, true) => (One, PerRank),
            (Self::ReduceScatter, _) | (Self::Scatter, true) => (PerRank, One),
            (Self::AllToAll, _) => (PerRank, PerRank),
            (Self::Send, _) | (Self::Reduce | Self::Gather, false) => (One, Unused),
            (Self::Recv, _) | (Self::Broadcast | Self::Scatter, false) => (Unused, One),
            (Self::Barrier, _) => (Unused, Unused),
        }
    }

    /// Whether every rank takes part.
    #[inline]
    pub const fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Recv)
    }

    /// Whether elements are combined.
    #[inline]
    pub const fn is_reduction(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter) || self.is_scan()
    }

    /// Whether each rank's result combines only the ranks up to it.
    #[inline]
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// How many ranks, from 0 on, a scan of this kind combines for `rank`.
    #[inline]
    pub const fn prefix_len(self, rank: usize) -> usize {
        if matches!(self, Self::ExclusiveScan) { rank } else { rank + 1 }
    }

    /// Whether the operation has a root rank.
    #[inline]
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// The name of the operation's function, such as `all_reduce`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Recv => "recv",
            Self::Scan => "scan",
            Self::ExclusiveScan => "exclusive_scan",
        }
    }
}

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A device stream, which orders calls on device memory. Calls on host memory ignore it.
#[doc(alias = "cudaStream_t")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a vendor's stream handle, such as a `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    ///
    /// `handle` is null or a stream of this rank's device, and stays valid until every call that
    /// is given it has finished.
    #[inline]
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// Whether this is `vendor`'s handle for the per-thread default stream.
    #[doc(hidden)]
    #[inline]
    pub fn is_per_thread(self, vendor: crate::Vendor) -> bool {
        const HANDLES: crate::PerVendor<Option<usize>> = crate::PerVendor {
            nvidia: Some(2),
            metax: Some(2),
            iluvatar: Some(2),
            moore: Some(2),
            cambricon: Some(1),
            rocm: Some(2),
            ascend: None,
            hygon: Some(2),
            thead: Some(2),
        };
        HANDLES.of(vendor) == Some(self.0)
    }

    /// Whether this is the per-thread default stream of any vendor. For the other vendors, the same
    /// handle is the legacy default stream.
    #[doc(hidden)]
    #[inline]
    pub fn may_be_per_thread(self) -> bool {
        matches!(self.0, 1 | 2)
    }

    /// The vendor's handle.
    #[inline]
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Where an operation's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// In host memory, which the CPU can read.
    Host,
    /// In the memory of this rank's device.
    Device,
}

/// The input or the output of an operation.
#[derive(Clone, Debug)]
pub struct Operand {
    /// The start of the buffer. It may have any alignment, and is null if the buffer is empty,
    /// except in a receive with an [`Allocator`](crate::Allocator).
    pub address: *mut u8,
    /// The counts and displacements of an [`Extent::PerRank`] buffer in a vector collective. A send
    /// has them only if it [has segments](Op::set_segments).
    pub blocks: Option<Blocks>,
}

// SAFETY: an operand is only an address. Whoever reads or writes through it does so under the
// contract of `Backend::start`, which holds on any thread.
unsafe impl Send for Operand {}
// SAFETY: sharing an operand shares only its address, and `Blocks` is `Sync`.
unsafe impl Sync for Operand {}

/// A validated operation.
///
/// The input and the output are disjoint, or in place: one of them is exactly this rank's block of
/// the other, or all their blocks coincide. Output blocks are disjoint from each other.
#[derive(Clone, Debug)]
pub struct Op {
    /// The kind of operation.
    pub kind: OpKind,
    /// Whether this is a vector collective, in which the ranks' blocks may differ in length.
    pub vector: bool,
    /// The type of both buffers.
    pub dtype: DataType,
    /// How the program interprets those elements. Only the signature depends on it.
    pub layout: Layout,
    /// The operator of a reduction.
    pub reduce: Option<ReduceOp>,
    /// What this rank's input is multiplied by, if the operator is a sum. It has the type of the
    /// buffers or their [product type](DataType::product_type), and is on the device only if they
    /// are, or if they are empty.
    pub scale: Option<RawScale>,
    /// The root of a rooted collective, or the peer of a send or a receive. A receive with `None`
    /// matches any source.
    pub peer: Option<usize>,
    /// The tag of a send or a receive. A collective's tag is 0, or an
    /// [`ExpertTag`](crate::ExpertTag).
    pub tag: u32,
    /// Which messages a receive accepts besides those with its tag, type and count.
    pub accepts: Accepts,
    /// The number of elements in a block. In a vector collective, this is the count of this rank's
    /// own block.
    pub count: usize,
    /// The send buffer.
    pub input: Operand,
    /// The receive buffer.
    pub output: Operand,
    /// Where both buffers are. Only a backend that has a device is given device memory.
    pub memory: Memory,
    /// The stream that orders the operation, if its buffers are on a device.
    pub stream: Stream,
    /// If set, this barrier or empty message is a consistency check for the call that has this
    /// signature. The ranks compare that signature, and errors show it.
    pub announces: Option<Signature>,
    /// Whether this is the library's own exchange, such as one that creates a communicator or a
    /// window, and not a call of the program.
    pub is_internal: bool,
    /// Whether this is in a batch of sends and receives that streams do not wait for. Those on
    /// device memory start after their streams' earlier work, and only their request covers them.
    pub is_unordered: bool,
    /// Set on a send or a receive whose data may bypass the engine.
    pub offer: Option<Arc<Offer>>,
    /// The call's own timeout. An operation that is derived from this one keeps it.
    pub timeout: Option<CallTimeout>,
}

// Up to this size, an `Op` is copied without a call of `memcpy`.
const _: () = assert!(size_of::<Op>() <= 128);

impl Op {
    /// A barrier. It has no arguments, so it is also the base from which to build any other
    /// operation.
    pub fn barrier() -> Self {
        let nothing = || Operand { address: ptr::null_mut(), blocks: None };
        Self {
            kind: OpKind::Barrier,
            vector: false,
            dtype: DataType::U8,
            layout: Layout::default(),
            reduce: None,
            scale: None,
            peer: None,
            tag: 0,
            accepts: Accepts::STRICT,
            count: 0,
            input: nothing(),
            output: nothing(),
            memory: Memory::Host,
            stream: Stream::default(),
            announces: None,
            is_internal: false,
            is_unordered: false,
            offer: None,
            timeout: None,
        }
    }

    /// The extents of the input and the output on `rank`.
    #[inline]
    pub fn extents(&self, rank: usize) -> (Extent, Extent) {
        self.kind.extents(self.peer == Some(rank))
    }

    /// Whether this is among the collectives that a communicator counts as completed.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.kind.is_collective() && !self.is_internal
    }

    /// Whether a block's length is known only to its sender and its receiver.
    #[inline]
    pub fn has_pairwise_counts(&self) -> bool {
        self.vector && !matches!(self.kind, OpKind::AllGather | OpKind::ReduceScatter)
    }

    /// The range of elements of block `index` in `operand`, which is this operation's input or
    /// output.
    #[inline]
    pub fn block(&self, operand: &Operand, index: usize) -> Range<usize> {
        match &operand.blocks {
            Some(blocks) => blocks.ranges()[index].clone(),
            None => index * self.count..(index + 1) * self.count,
        }
    }
}
