//! The fast path for point-to-point: a small blocking send or strict receive is not queued.
//!
//! No other message may be in flight. One that does not finish within its spin budget keeps its
//! state, and must be pushed next.

use iccl_algo::BufferKind;
use iccl_core::transport::{Header, Transport};
use iccl_core::{OpKind, Result, Signature};

use super::{DATA, LANE, Peer, PointToPoint};
use crate::buffers::Buffers;
use crate::transport::Transports;
use crate::wait_policy::SpinBudget;

/// A send or a receive on the fast path.
struct FastTransfer<'a> {
    buffers: Buffers<'a>,
    transports: &'a mut Transports,
    peer: usize,
    seq: u64,
    len: usize,
    /// The bytes transferred, or `None` before the first fragment.
    done: Option<usize>,
}

impl PointToPoint {
    /// Returns whether the message has finished.
    #[inline(always)]
    pub(crate) fn try_fast_path(
        &mut self,
        buffers: Buffers<'_>,
        transports: &mut Transports,
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<bool> {
        let op = buffers.op();
        let len = op.count * op.dtype.size();
        let is_small = |&peer: &usize| len <= transports.limits(peer).eager;
        let Some(peer) = op.peer.filter(is_small).filter(|_| op.accepts.is_strict()) else {
            return Ok(false);
        };
        let Some(Peer { outbound, inbound, .. }) = self.peers[peer].as_deref_mut() else {
            return Ok(false);
        };
        let quota = &mut outbound.quota;
        let is_send = op.kind == OpKind::Send;
        if inbound.quota.pending_notice().is_some()
            || (is_send && (quota.is_paused || quota.must_read() || op.has_segments()))
        {
            return Ok(false);
        }
        let next_seq =
            if is_send { Some(&mut outbound.next_seq) } else { inbound.next_in_transport() };
        let Some(next_seq) = next_seq else { return Ok(false) };
        let mut transfer =
            FastTransfer { buffers, transports, peer, seq: *next_seq, len, done: None };
        let is_finished = if is_send { transfer.send()? } else { transfer.receive(spin_budget)? };
        if is_send && transfer.done.is_some() {
            quota.note_sent(len);
        } else if !is_send && is_finished {
            quota.note_read(len);
        }
        if is_finished {
            *next_seq += 1;
        } else {
            self.fast_path_bytes = transfer.done;
        }
        Ok(is_finished)
    }
}

impl FastTransfer<'_> {
    /// Where the next fragment starts, and its header.
    #[inline(always)]
    fn next(&self) -> Option<(usize, Header)> {
        let start = self.done.map_or(Some(0), |done| (done < self.len).then_some(done))?;
        let len = (self.len - start).min(self.transports.fragment(self.peer, self.len)) as u32;
        let signature = Signature::of(self.buffers.op());
        Some((start, Header { seq: self.seq, signature, imm: DATA, len }))
    }

    #[inline(always)]
    fn send(&mut self) -> Result<bool> {
        let peer = self.peer;
        let is_remote = self.transports.is_remote(self.peer);
        while let Some((start, header)) = self.next() {
            let end = start + header.len as usize;
            let payload = self.buffers.read(BufferKind::Input, start..end);
            // A zero-copy send needs the queues, which only pays if more than the last fragment is
            // left.
            let is_middle = start > 0 && end < self.len;
            if (is_middle && self.transports.may_send_zcopy(peer, self.seq, payload))
                || !self.transports.send(LANE, &[peer], &header, payload)?
            {
                return Ok(false);
            }
            self.done = Some(end);
        }
        if is_remote && self.transports.pending_peer(LANE, Some(peer)).is_some() {
            self.transports.flush()?;
            return Ok(self.transports.pending_peer(LANE, Some(peer)).is_none());
        }
        Ok(true)
    }

    #[inline(always)]
    fn receive(&mut self, spin_budget: &mut SpinBudget<'_>) -> Result<bool> {
        while let Some((start, header)) = self.next() {
            if self.await_header(spin_budget)? != Some(header) {
                return Ok(false);
            }
            let end = start + header.len as usize;
            if start == 0 && end < self.len {
                self.transports.publish_match(self.peer, self.seq);
            }
            if !self.transports.receive(
                LANE,
                self.peer,
                self.buffers.write(BufferKind::Output, start..end),
            )? {
                return Ok(false);
            }
            self.done = Some(end);
        }
        Ok(true)
    }

    #[inline(always)]
    fn await_header(&mut self, spin_budget: &mut SpinBudget<'_>) -> Result<Option<Header>> {
        let is_remote = self.transports.is_remote(self.peer);
        for _ in 0..SpinBudget::max_polls(is_remote) {
            if let Some(header) = self.transports.peek(LANE, self.peer)? {
                return Ok(Some(header));
            }
            if is_remote {
                self.transports.flush()?;
            }
            if spin_budget.pause(Some(self.peer)).is_none() {
                break;
            }
        }
        Ok(None)
    }
}
