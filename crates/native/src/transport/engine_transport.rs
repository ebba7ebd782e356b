//! What the executor and the receive path ask of a transport beyond the traits of `iccl-core`.

use iccl_core::transport::{Header, Lane, ZcopyTransport};
use iccl_core::{Op, OpKind, Result};

use super::shm::MIN_ZCOPY_BYTES;
use crate::cpu::per_core_cache_bytes;
use crate::memory::racy::Racy;
use crate::workers::Workers;

/// A transport that the engine calls without dynamic dispatch: all of a rank's
/// [`Transports`](super::Transports), or shared memory alone on the fast path.
pub(crate) trait EngineTransport: ZcopyTransport {
    /// `Transport::send`, or [`ZcopyTransport::send_zcopy`] if `is_zcopy`. `workers` share a copy
    /// to shared memory.
    ///
    /// # Safety
    ///
    /// If `is_zcopy`, as for [`ZcopyTransport::send_zcopy`].
    unsafe fn send_with(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        is_zcopy: bool,
        workers: &Workers,
    ) -> Result<bool>;

    /// [`ZcopyTransport::receive_zcopy`]. `workers` share a copy from a local peer.
    ///
    /// # Safety
    ///
    /// As for [`ZcopyTransport::receive_zcopy`].
    unsafe fn receive_with(
        &mut self,
        lane: Lane,
        peer: usize,
        into: &mut [u8],
        workers: &Workers,
    ) -> Result<bool>;

    /// Whether `peer` is reached through the inter-node transport.
    #[inline(always)]
    fn is_remote(&self, _peer: usize) -> bool {
        false
    }

    /// After a send to `peer` and others has found no room on [`Lane::Collective`], returns the
    /// rank that must receive before there is room again.
    fn blocking_peer(&self, peer: usize) -> usize;

    /// Whether a zero-copy send to `peer` is worthwhile for `len` bytes of the collective `op`. The
    /// data `is_fresh` if this rank has only just written it.
    #[inline(always)]
    fn prefers_zcopy(&mut self, op: &Op, peer: usize, len: usize, is_fresh: bool) -> bool {
        len >= MIN_ZCOPY_BYTES
            && (!is_small_broadcast(op) || (self.is_remote(peer) && self.rdma().is_some()))
            && (!is_fresh || self.prefers_zcopy_of_fresh_data(peer, len))
    }

    /// The part of [`Self::prefers_zcopy`] that is measured at run time.
    fn prefers_zcopy_of_fresh_data(&mut self, peer: usize, len: usize) -> bool;

    /// Whether the peeked message's payload can be fetched without being copied.
    fn is_in_memory(&mut self, lane: Lane, peer: usize) -> bool;

    /// The fetched payload, if it lies in its sender's own buffer. `Transport::payload` would have
    /// to copy it, since a sender that fails reuses that buffer at once.
    fn zcopy_payload(&self, lane: Lane, peer: usize) -> Option<Racy<'_>>;
}

/// A broadcast that fits the root's cache is copied. With zero-copy, the readers would fetch every
/// line from that cache while the root sat idle, whereas copying shares the work between them. With
/// RDMA no core does that work, so this does not apply.
#[inline]
fn is_small_broadcast(op: &Op) -> bool {
    op.kind == OpKind::Broadcast && op.count * op.dtype.size() <= per_core_cache_bytes()
}
