//! What the engine tells a transport that reads its peers' memory.

use std::sync::Weak;

use super::Header;

/// Whole pages of the library's own, which keep their place in memory until they are freed.
pub struct Allocation {
    /// The pages.
    pub memory: *mut [u8],
    /// Dangles once the pages have been freed.
    pub lifetime: Weak<()>,
}

/// Returns the allocation that has all of these bytes, if one does.
pub type FindAllocation = fn(*const [u8]) -> Option<Allocation>;

/// The extension of a [`ZcopyTransport`](super::ZcopyTransport) that moves large payloads with
/// RDMA. It has to register memory, which is too slow to do for each chunk. And it has to know where
/// a chunk goes before the engine waits for it, or only one would be in flight.
pub trait RdmaTransport {
    /// Lets the transport keep the allocations that `find` knows registered from call to call.
    fn keep_registered(&mut self, find: FindAllocation);

    /// Announces the buffers of the collective `seq`, which may be registered until
    /// [`Self::end_collective`]. The transport accesses only the parts that are sent or posted.
    fn begin_collective(&mut self, seq: u64, input: *const [u8], output: *mut [u8]);

    /// Posts the receive of a message from `peer` on [`Lane::Collective`](super::Lane::Collective),
    /// which may not have arrived yet. If it has `header`, its payload may be written to `into`. If
    /// there is no `into`, the transport holds the payload.
    ///
    /// A collective posts all of its messages from `peer` in order, each before it is received.
    /// One that is in another call's way may have been fetched and released by then.
    ///
    /// # Safety
    ///
    /// `into` has `header.len` bytes. It must stay valid and otherwise unused until this
    /// message has been released, or the transport has been cancelled or dropped.
    unsafe fn post_recv(&mut self, peer: usize, header: &Header, into: Option<*mut [u8]>);

    /// Ends the use of a collective's buffers. None of its messages is pending.
    fn end_collective(&mut self, seq: u64);

    /// Adds a copy of the engine's to the transport's count of the bytes that the CPU has copied.
    fn count_copy(&mut self, bytes: usize);
}
