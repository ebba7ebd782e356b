//! The messages to one peer on one lane, of which large ones are striped over its connections.

use std::io::IoSlice;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_core::transport::Header;
use iccl_os::TcpFlow;

use super::DataSocket;
use super::pending_send::{self, PendingSend};
use super::scheduler::Scheduler;
use super::send_queue::{SendQueue, Stripe};
use super::stripes::{MIN_PIECE_BYTES, Stripes};
use crate::control::{MAX_CONNECTIONS, Wanted};

/// Other links are looked for once this many bytes have been sent in large messages.
const BYTES_BEFORE_SEARCH: u64 = 256 << 10;

/// Each time that this many more have been sent, the connections are checked for a long path.
const BYTES_BETWEEN_CHECKS: u64 = 1 << 20;

/// The least time between two samples of the connections, each of which takes a system call.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(100);

/// The same for the samples between messages, which show the connection that a call waits for.
const WAITING_SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

/// For this long after links were asked for or added, their rates count as unknown.
const LEARNING_TIME: Duration = Duration::from_millis(200);

/// The local and the remote address of a connection, which identify its link.
type Ends = (IpAddr, IpAddr);

fn ends_of(DataSocket { socket, .. }: &DataSocket) -> Option<Ends> {
    socket.route().zip(socket.peer_address().map(|it| it.ip().to_canonical()))
}

struct Sender {
    index: usize,
    data_socket: Arc<DataSocket>,
    queue: SendQueue,
    ends: Option<Ends>,
    /// Whether another connection over the same link has been asked for.
    has_asked: bool,
}

impl Sender {
    fn new(index: usize, data_socket: Arc<DataSocket>) -> Self {
        let ends = ends_of(&data_socket);
        Self { index, data_socket, ends, queue: SendQueue::default(), has_asked: false }
    }

    /// The connection's flow, in which the send queue counts as unsent.
    fn flow(&self) -> TcpFlow {
        let flow = self.data_socket.socket.tcp_flow().unwrap_or_default();
        TcpFlow { unsent: flow.unsent + self.queue.bytes() as u64, ..flow }
    }

    /// Writes what the kernel takes of `parts`, and returns how much that was.
    #[inline]
    fn write(&self, parts: [&[u8]; 3], joined: &[u8], is_corked: bool) -> usize {
        let sent = if !self.queue.is_empty() || is_corked {
            Ok(0)
        } else if joined.is_empty() {
            self.data_socket.try_write_vectored(&parts.map(IoSlice::new))
        } else {
            self.data_socket.try_write(joined)
        };
        // The socket has recorded an error, and the message then stays in the send queue.
        sent.unwrap_or(0)
    }
}

/// A message that is being sent.
pub(super) struct Message<'a> {
    pub header: &'a Header,
    pub payload: &'a [u8],
    /// The header and the payload in one piece, or nothing.
    pub joined: &'a [u8],
    /// Whether it goes to the send queues, to be written together with others.
    pub is_corked: bool,
}

pub(super) struct Outgoing {
    senders: Vec<Sender>,
    /// The extra connections on which the peer sends.
    reverse: Vec<(Option<Ends>, Arc<DataSocket>)>,
    /// The position in `senders` of the connection that carries the headers.
    lead: usize,
    /// It exists once there are several connections.
    scheduler: Option<Box<Scheduler>>,
    large_bytes: u64,
    /// The value of `large_bytes` at which to ask for connections next.
    next_request: u64,
    /// When links were last asked for or added, if messages wait while their rates are unknown.
    learning_since: Option<Instant>,
}

impl Outgoing {
    /// A peer on this node never gets extra connections.
    pub(super) fn new(first: Arc<DataSocket>, is_on_this_node: bool) -> Self {
        Self {
            senders: vec![Sender::new(0, first)],
            reverse: Vec::new(),
            lead: 0,
            scheduler: None,
            large_bytes: 0,
            next_request: if is_on_this_node { u64::MAX } else { BYTES_BEFORE_SEARCH },
            learning_since: None,
        }
    }

    pub(super) fn add(&mut self, index: usize, data_socket: Arc<DataSocket>) {
        let (sender, now) = (Sender::new(index, data_socket), Instant::now());
        let scheduler = self.scheduler.get_or_insert_with(|| {
            let mut scheduler = Box::new(Scheduler::new(now));
            scheduler.add(0, 0, self.senders[0].flow(), now);
            scheduler
        });
        let link =
            self.senders.iter().find(|it| it.ends == sender.ends).map_or(index, |it| it.index);
        scheduler.add(index, link, sender.flow(), now);
        self.senders.push(sender);
        self.learning_since = self.learning_since.map(|_| now);
    }

    /// Notes an extra connection of the peer's, whose traffic shows what its link can carry.
    pub(super) fn add_reverse(&mut self, data_socket: Arc<DataSocket>) {
        self.reverse.push((ends_of(&data_socket), data_socket));
    }

    pub(super) fn is_striped(&self) -> bool {
        self.scheduler.is_some()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.senders.iter().all(|it| it.queue.is_empty())
    }

    /// See [`SendQueue::holds_up_to`].
    pub(super) fn holds_up_to(&self, seq: u64) -> bool {
        self.senders.iter().any(|it| it.queue.holds_up_to(seq))
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.senders.iter().map(|it| it.queue.bytes()).sum()
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &DataSocket> {
        self.senders.iter().map(|it| &*it.data_socket)
    }

    /// The connections, by index, that wait for space in the kernel.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (usize, &DataSocket)> {
        let waiting = self.senders.iter().filter(|it| !it.queue.is_empty() && !it.queue.is_closed);
        waiting.map(|it| (it.index, &*it.data_socket))
    }

    /// See [`Self::is_learning`].
    pub(super) fn start_learning(&mut self) {
        self.learning_since = Some(Instant::now());
    }

    /// Whether a large message had better wait because the rates are unknown. What is queued on a
    /// link stays there, however slow that turns out to be, so no more is queued than keeps all busy.
    /// No message waits for a receiver that has stopped reading.
    pub(super) fn is_learning(&self) -> bool {
        let is_busy = |flow: TcpFlow| flow.unsent > 0 && flow.receiver_window >= flow.segment;
        self.learning_since.is_some_and(|since| since.elapsed() < LEARNING_TIME)
            && self.senders.iter().all(|it| is_busy(it.flow()))
    }

    /// Whether at least `bytes` are unacknowledged, and keep the connections busy. A message that is
    /// divided later is then divided by better estimates.
    pub(super) fn is_far_ahead(&mut self, bytes: usize) -> bool {
        self.sampled(SAMPLE_INTERVAL).is_some_and(|it| it.is_far_ahead(bytes))
    }

    /// Samples the connections between messages, and returns whether that is still of use.
    pub(super) fn watch(&mut self) -> bool {
        self.sampled(WAITING_SAMPLE_INTERVAL).is_some_and(|it| it.has_backlog())
    }

    /// The scheduler, with a sample that is younger than `max_age`.
    fn sampled(&mut self, max_age: Duration) -> Option<&mut Scheduler> {
        let (scheduler, now) = (self.scheduler.as_mut()?, Instant::now());
        if scheduler.sample_age(now) >= max_age {
            let mut flows = [TcpFlow::default(); MAX_CONNECTIONS];
            for (flow, sender) in flows.iter_mut().zip(&self.senders) {
                *flow = sender.flow();
                // What the peer sends over a link says nothing about one of several connections there.
                if self.senders.iter().filter(|it| it.ends == sender.ends).count() > 1 {
                    flow.received = 0;
                    continue;
                }
                let reverse = self.reverse.iter().filter(|(ends, _)| *ends == sender.ends);
                let reverse_flows = reverse.filter_map(|(_, it)| it.socket.tcp_flow().ok());
                flow.received += reverse_flows.map(|it| it.received).sum::<u64>();
            }
            scheduler.update(&flows, now);
        }
        Some(scheduler)
    }

    /// Sends `message`. `keep` is called for each part of it that the kernel does not take.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        message: &Message<'_>,
        mut keep: impl FnMut() -> Arc<PendingSend>,
    ) {
        let &Message { header, payload, joined, is_corked } = message;
        if payload.len() >= MIN_PIECE_BYTES {
            self.large_bytes += payload.len() as u64;
            if let Some(stripes) = self.divide(payload.len()) {
                return self.post_stripes(message, stripes, &mut keep);
            }
        }
        let (lead, parts) = (&mut self.senders[self.lead], pending_send::parts(header, payload));
        let sent = lead.write(parts, joined, is_corked);
        if sent < pending_send::len_of(parts) {
            lead.queue.push(keep(), None, sent);
        }
    }

    fn divide(&mut self, len: usize) -> Option<Stripes> {
        let lead = self.senders[self.lead].index;
        Some(self.sampled(SAMPLE_INTERVAL)?.divide(len, lead, Instant::now()))
    }

    pub(super) fn post_stripes(
        &mut self,
        &Message { header, payload, is_corked, .. }: &Message<'_>,
        stripes: Stripes,
        keep: &mut dyn FnMut() -> Arc<PendingSend>,
    ) {
        let prefix = stripes.prefix(header);
        for (index, range) in stripes.ranges(payload.len(), self.senders[self.lead].index) {
            let Some(at) = self.senders.iter().position(|it| it.index == index) else { continue };
            let stripe = Stripe { prefix, range };
            let (sender, parts) = (&mut self.senders[at], stripe.parts(payload));
            let sent = sender.write(parts, &[], is_corked);
            if sent < pending_send::len_of(parts) {
                sender.queue.push(keep(), Some(Box::new(stripe)), sent);
            }
            if index == stripes.next_lead as usize {
                self.lead = at;
            }
        }
    }

    /// Whether [`Self::wanted`] may have something.
    #[inline]
    pub(super) fn is_request_due(&self) -> bool {
        self.large_bytes >= self.next_request
    }

    /// The connections to ask for: at first those over other links, with `per_link` on each, and
    /// later one beside each that the kernel's socket buffers are about to limit.
    #[cold]
    pub(super) fn wanted(&mut self, per_link: usize) -> Vec<Wanted> {
        let is_first = self.next_request == BYTES_BEFORE_SEARCH;
        self.next_request = self.large_bytes + BYTES_BETWEEN_CHECKS;
        if is_first {
            let ends = self.senders[0].ends;
            return Vec::from_iter(ends.map(|(local, remote)| Wanted::Links {
                local,
                remote,
                per_link,
            }));
        }
        let mut wanted = Vec::new();
        for sender in self.senders.iter_mut().filter(|it| !it.has_asked) {
            let flow = sender.flow();
            let on_the_path = flow.delivery_rate as f64 * flow.min_rtt.as_secs_f64();
            sender.has_asked = on_the_path >= 0.75 * iccl_os::max_tcp_window() as f64;
            wanted.extend(sender.has_asked.then_some(Wanted::Beside(sender.index)));
        }
        wanted
    }

    /// Sends what the kernel has space for, and returns whether it had any. `recycle` gets each
    /// message that no connection needs any more.
    pub(super) fn flush(&mut self, mut recycle: impl FnMut(PendingSend)) -> bool {
        let waiting = self.senders.iter_mut().filter(|it| !it.queue.is_empty());
        waiting.fold(false, |any, it| any | it.queue.flush(&it.data_socket, &mut recycle))
    }

    pub(super) fn cancel(&mut self) {
        self.senders.iter_mut().for_each(|it| it.queue.is_closed = true);
    }
}
