//! The receiver's half of a detached payload: it chooses a sink, and reads the payload into it.
//!
//! Nothing reaches the caller's memory unless this rank reads it there, after it has compared the
//! message's header. A sender that cancels closes its endpoints before its caller gets the buffer
//! back, so a read that succeeds has the data that was sent.

use iccl_core::rma::RemoteAddr;
use iccl_core::transport::{Header, Lane};
use iccl_core::{ErrorDetail, Result};
use iccl_reduce::copy_slice;

use super::endpoint::Endpoint;
use super::inbox::{Inbox, Post, Posted};
use super::packet::{PAYLOAD_OFFSET, Source};
use super::peer_state::OpContext;
use super::regions::{Memory, RegionRef};
use crate::raw::{Access, Buffer, Remote, WorkRequest};

/// The size of the reads of a payload that is striped over several routes.
const STRIPE_BYTES: usize = 128 << 10;

/// The most reads in flight on one route. A peer that has stopped cannot take all of a queue.
const MAX_READS: usize = 64;

/// One read, which is a part of the large message `number`.
#[derive(Clone, Copy)]
pub(super) struct Read {
    pub peer: usize,
    lane: Lane,
    number: usize,
    route: usize,
    offset: usize,
    len: usize,
}

impl Endpoint {
    fn inbox(&mut self, lane: Lane, peer: usize) -> &mut Inbox {
        &mut self.peer_state(peer).lanes[lane as usize].inbox
    }

    /// Handles the arrival of a large message, which has a `source` if it is detached.
    pub(super) fn accept_large(
        &mut self,
        lane: Lane,
        peer: usize,
        header: Header,
        source: Option<Source>,
    ) {
        let is_buffered = source.is_some_and(|it| it.is_buffered != 0);
        if source.is_some() && !is_buffered {
            self.peer_state(peer).close.record_received(PAYLOAD_OFFSET);
        }
        match self.inbox(lane, peer).arrive(header, source) {
            (number, Some(post)) => self.match_post(lane, peer, number, post),
            (number, None) if is_buffered => self.start_reading(lane, peer, number, None),
            _ => {}
        }
    }

    /// Posts the receive of a collective's large message.
    ///
    /// # Safety
    ///
    /// `into` has `header.len` bytes. It is left alone until [`Self::read_first`] has returned it,
    /// or this endpoint is dropped.
    pub(super) unsafe fn post_recv(&mut self, peer: usize, header: Header, into: Option<Memory>) {
        let lane = Lane::Collective;
        let into = into.and_then(|into| self.acquire_sink(lane, into));
        match self.inbox(lane, peer).post(Post { header, into }) {
            Posted::Kept => {}
            Posted::Matched(number, post) => self.match_post(lane, peer, number, post),
            Posted::TooLate(post) => post.into.into_iter().for_each(|it| self.regions.release(it)),
        }
    }

    fn acquire_sink(&mut self, lane: Lane, into: Memory) -> Option<RegionRef> {
        self.regions.acquire(lane, into, Access::SourceAndSink, &self.queues)
    }

    fn match_post(&mut self, lane: Lane, peer: usize, number: usize, post: Post) {
        // The engine reports a header that differs when it comes to the message.
        if self.inbox(lane, peer).get(number).header.overtaking(0) == post.header {
            self.start_reading(lane, peer, number, post.into);
        } else if let Some(into) = post.into {
            self.regions.release(into);
        }
    }

    /// Starts to read a payload `into` the caller's memory or else a bounce buffer, unless it has
    /// been started or came in packets.
    fn start_reading(&mut self, lane: Lane, peer: usize, number: usize, into: Option<RegionRef>) {
        let message = self.inbox(lane, peer).get(number);
        if message.source.is_none() || message.sink.is_some() {
            return into.into_iter().for_each(|into| self.regions.release(into));
        }
        let len = message.len();
        let sink = into.unwrap_or_else(|| self.regions.bounce_buffer(len));
        self.inbox(lane, peer).get(number).sink = Some(sink);
        self.transfers += 1;
        self.mark_busy(peer);
        let state = self.peer_state(peer);
        state.reading += 1;
        state.unrequested.push_back((lane, number));
        if state.unrequested.len() == 1 && !self.post_reads(peer) {
            self.stalled_readers.push(peer);
        }
    }

    /// Reads the first large message's payload, which is detached, and returns it once it is there.
    /// If no sink has been chosen, that is `into` if it can be registered.
    ///
    /// # Safety
    ///
    /// `into` is left alone until this has returned a payload, or this endpoint is dropped.
    pub(super) unsafe fn read_first(
        &mut self,
        lane: Lane,
        peer: usize,
        into: Option<Memory>,
    ) -> Option<Memory> {
        let number = self.inbox(lane, peer).first;
        let message = self.inbox(lane, peer).get(number);
        if let Some(sink) = &message.sink {
            return message.is_complete().then_some(sink.memory);
        }
        let into = into.filter(|into| into.0.len() == message.len());
        let into = into.and_then(|into| self.acquire_sink(lane, into));
        self.start_reading(lane, peer, number, into);
        None
    }

    /// Consumes the first large message, whose payload has arrived.
    pub(super) fn release_large(&mut self, lane: Lane, peer: usize) -> Result<()> {
        let early = || ErrorDetail::Internal("a message was released before it was read".into());
        let has_posts = self.has_collectives && lane == Lane::Collective;
        if let Some(sink) = self.inbox(lane, peer).pop(has_posts).ok_or_else(early)?.sink {
            if !self.regions.is_bounce_buffer(&sink) {
                self.counters.zero_copy += sink.memory.0.len() as u64;
            }
            self.regions.release(sink);
        }
        Ok(())
    }

    /// Posts the reads that `peer`'s payloads still need, and returns whether that was all of them.
    pub(super) fn post_reads(&mut self, peer: usize) -> bool {
        while let Some(&(lane, number)) = self.peer_state(peer).unrequested.front() {
            let message = self.inbox(lane, peer).get(number);
            if message.requested == message.len() {
                self.peer_state(peer).unrequested.pop_front();
            } else if !self.post_read(lane, peer, number) {
                return false;
            }
        }
        true
    }

    /// Posts the next read of a payload on the route with the least in flight, if there is room.
    fn post_read(&mut self, lane: Lane, peer: usize, number: usize) -> bool {
        let Self { peers, regions, queues, .. } = self;
        let Some(state) = &mut peers[peer] else { return false };
        let message = state.lanes[lane as usize].inbox.get(number);
        let (Some(source), Some(sink)) = (&message.source, &message.sink) else { return false };
        let routes = &mut state.routes.open;
        let usable = routes.iter().enumerate().filter(|(_, route)| {
            source.adapters >> route.remote & 1 != 0
                && regions.register(sink, route.local, queues).is_some()
        });
        let index = usable.min_by_key(|(_, it)| (it.bytes, it.total)).map_or(0, |(index, _)| index);
        let is_striped = routes.len() > 1;
        let route = &mut routes[index];
        if route.reads >= MAX_READS || state.deferred_error.concerns(peer) {
            return false;
        }

        let offset = message.requested;
        let len = (message.len() - offset).min(if is_striped { STRIPE_BYTES } else { usize::MAX });
        let (buffer, len) = match regions.register(sink, route.local, queues) {
            Some(registration) => {
                let len = len.min(queues[route.local].domain.provider.max_message_bytes);
                // SAFETY: the message keeps its sink until all of its reads have completed, and a
                // caller's memory is left alone for as long.
                (unsafe { Buffer::borrowed(sink.memory.part(offset, len).0, registration) }, len)
            }
            // A bounce buffer that cannot be registered is filled through packets' buffers.
            None => {
                let len = len.min(self.max_packet_bytes);
                (queues[route.local].buffer(len), len)
            }
        };
        let RemoteAddr { key, address } = source.addresses[route.remote];
        let address = RemoteAddr { key, address: address + offset as u64 };
        let work = WorkRequest::Read(Remote { peer: route.peer, address });
        let op_context = OpContext::Read(Read { peer, lane, number, route: index, offset, len });
        let queue = &mut queues[route.local];
        match queue.post(0, work, buffer, op_context) {
            Ok(None) => {
                message.requested += len;
                route.reads += 1;
                route.bytes += len;
                route.total += len as u64;
                self.has_progressed = true;
                return true;
            }
            Ok(Some(buffer)) => queue.recycle(buffer),
            Err(error) => self.record_failure(op_context, &error),
        }
        false
    }

    /// Handles a read that has succeeded. `buffer` has its data, unless that went to the sink.
    pub(super) fn finish_read(&mut self, read: Read, buffer: &Buffer) {
        let Read { peer, lane, number, route, offset, len } = read;
        let Some(state) = &mut self.peers[peer] else { return };
        let route = &mut state.routes.open[route];
        route.reads -= 1;
        route.bytes -= len;
        self.counters.read_by_adapter[route.local] += len as u64;
        let inbox = &mut state.lanes[lane as usize].inbox;
        let message = inbox.get(number);
        if let Some(sink) = message.sink.as_ref().filter(|_| !buffer.bytes().is_empty()) {
            // SAFETY: the message keeps its sink, and only this read writes this part of it.
            copy_slice(buffer.bytes(), unsafe { &mut *sink.memory.part(offset, len).0 });
            self.counters.copied += len as u64;
        }
        message.arrived += len;
        if !message.is_complete() {
            return;
        }
        // A sender that is closing waits for this, and not only for the packet.
        if message.source.is_some_and(|it| it.is_buffered != 0) {
            state.close.record_received(message.len());
        }
        inbox.settle();
        state.reading -= 1;
        self.transfers -= 1;
        if !self.unanswered.contains(&peer) {
            self.unanswered.push(peer);
        }
    }
}
