//! The messages from one peer on one lane, which may arrive in stripes on several connections.

use std::sync::Arc;

use iccl_core::transport::{Header, MessageBuffer};

use super::DataSocket;
use super::recv_state::RecvState;
use crate::memory::pool::Pool;

struct Receiver {
    data_socket: Arc<DataSocket>,
    state: RecvState,
}

pub(super) struct Incoming {
    /// By index. A stripe may be announced before its connection has got here.
    receivers: Vec<Option<Receiver>>,
    /// The connection on which the next header arrives.
    lead: usize,
    /// Where the payload of the peeked message goes, if it was fetched.
    buffer: Option<MessageBuffer>,
}

impl Incoming {
    pub(super) fn new(first: Arc<DataSocket>) -> Self {
        let mut incoming = Self { receivers: Vec::new(), lead: 0, buffer: None };
        incoming.add(0, first);
        incoming
    }

    pub(super) fn add(&mut self, index: usize, data_socket: Arc<DataSocket>) {
        self.receivers.resize_with(self.receivers.len().max(index + 1), || None);
        self.receivers[index] = Some(Receiver { data_socket, state: RecvState::new() });
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &DataSocket> {
        self.receivers.iter().flatten().map(|it| &*it.data_socket)
    }

    pub(super) fn bytes_received(&self) -> u64 {
        self.receivers.iter().flatten().map(|it| it.state.bytes_received).sum()
    }

    /// The connections, by index, on which a read has found nothing since the last call.
    pub(super) fn take_awaited(&mut self) -> impl Iterator<Item = (usize, &DataSocket)> {
        self.receivers.iter_mut().enumerate().filter_map(|(index, receiver)| {
            let Receiver { data_socket, state } = receiver.as_mut()?;
            let is_awaited = std::mem::take(&mut state.would_block) && !state.has_ended;
            is_awaited.then_some((index, &**data_socket))
        })
    }

    #[inline]
    fn receiver(&mut self, index: usize) -> Option<&mut Receiver> {
        self.receivers.get_mut(index)?.as_mut()
    }

    #[inline]
    pub(super) fn peek(&mut self) -> Option<Header> {
        let lead = self.receiver(self.lead)?;
        lead.state.peek(&lead.data_socket)
    }

    #[inline]
    pub(super) fn fetch(&mut self, pool: &mut Pool) -> bool {
        let Some(header) = self.peek() else { return false };
        let mut buffer = self.buffer.take().unwrap_or_else(|| pool.take(header.len as usize));
        let is_complete = self.fill(buffer.prepare(&header));
        self.buffer = Some(buffer);
        is_complete
    }

    #[inline]
    pub(super) fn payload(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], MessageBuffer::payload)
    }

    #[inline]
    pub(super) fn release(&mut self, pool: &mut Pool) {
        if let Some(stripes) = self.receiver(self.lead).and_then(|lead| lead.state.finish()) {
            for (index, _) in stripes.ranges(0, self.lead) {
                self.receiver(index).map(|it| it.state.finish());
            }
            self.lead = stripes.next_lead as usize;
        }
        if let Some(buffer) = self.buffer.take() {
            pool.put(buffer);
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, into: &mut [u8], pool: &mut Pool) -> bool {
        let is_complete = if self.buffer.is_none() {
            self.fill(into)
        } else if self.fetch(pool) {
            into.copy_from_slice(self.payload());
            true
        } else {
            false
        };
        if is_complete {
            self.release(pool);
        }
        is_complete
    }

    /// Goes on filling `payload`, and returns whether it is full.
    #[inline]
    fn fill(&mut self, payload: &mut [u8]) -> bool {
        let Some(lead) = self.receiver(self.lead) else { return false };
        let Some(stripes) = lead.state.stripes else {
            return lead.state.fill(&lead.data_socket, payload);
        };
        let mut is_complete = true;
        for (index, range) in stripes.ranges(payload.len(), self.lead) {
            is_complete &= self.receiver(index).is_some_and(|Receiver { data_socket, state }| {
                data_socket.note_use();
                state.peek(data_socket).is_some() && state.fill(data_socket, &mut payload[range])
            });
        }
        is_complete
    }
}
