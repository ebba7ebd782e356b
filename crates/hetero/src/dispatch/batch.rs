//! Sorts the calls of a batch by the backend that runs them.

use iccl_core::{CallTimeout, Error, ErrorDetail, Memory, Op, OpKind, Result, Signature};

use crate::dispatch::route::{Route, uses_device};
use crate::poison::MAX_TOKENS;
use crate::rank::Rank;
use crate::staging::collective::Collective;

#[derive(Default)]
pub(crate) struct Batch<'a> {
    pub on_host: Vec<Op>,
    pub staged_messages: Vec<Op>,
    /// The messages for the vendor library, each with its peer's rank in that library.
    pub library_messages: Vec<(&'a Op, usize)>,
    /// The [`announcement`]s of the library's messages whose peers are on other nodes.
    pub announcements: Vec<Op>,
    pub collectives: Vec<Step<'a>>,
    /// The timeout of the calls on device memory, which the watchdog times as one.
    pub timeout: Option<CallTimeout>,
    /// Whether its calls on device memory go into a graph.
    pub is_captured: bool,
}

/// A collective that involves a proxy or a stream.
pub(crate) struct Step<'a> {
    pub op: &'a Op,
    pub route: Route,
    /// Whether it goes to the vendor library in one group with the next step.
    pub is_grouped: bool,
    /// Whether it goes into a graph, even if this rank has no data in it.
    pub is_captured: bool,
    /// The proxy's part, once that has been posted.
    pub staged: Option<Collective>,
}

impl<'a> Batch<'a> {
    /// Sorts `ops`. If `is_proxy_idle`, a collective on host memory can bypass the proxy.
    pub(crate) fn classify(ops: &'a [Op], rank: &Rank, is_proxy_idle: bool) -> Result<Self> {
        let mut batch = Self::default();
        let on_host = |op: Op| Op { memory: Memory::Host, ..op };
        let mut messages = Vec::new();
        for op in ops {
            if !op.kind.is_collective() {
                match library_position(op, ops, rank)? {
                    Some(position) => batch.library_messages.push((op, position)),
                    None => messages.push(op.clone()),
                }
                continue;
            }
            let route = Route::of(op, rank);
            let is_next = is_proxy_idle && batch.collectives.is_empty();
            if route == Route::HostCall && !uses_device(op) && is_next {
                batch.on_host.push(on_host(op.clone()));
            } else {
                let step = Step { op, route, is_grouped: false, is_captured: false, staged: None };
                batch.collectives.push(step);
            }
        }
        if ops.iter().any(|op| op.timeout.is_some() && uses_device(op)) {
            let on_device = ops.iter().filter(|op| uses_device(op));
            batch.timeout = CallTimeout::longest(on_device, rank.service().timeout());
        }
        batch.group_collectives(rank);
        batch.announce_messages(rank)?;
        if messages.iter().any(uses_device) {
            batch.staged_messages = messages;
        } else {
            batch.on_host.extend(messages.into_iter().map(on_host));
        }
        Ok(batch)
    }

    /// Marks its calls on device memory as going into a graph. The ranks compare that too, since a
    /// library would pair the ordinary call of one with the next call of another.
    pub(crate) fn mark_captured(&mut self) {
        self.is_captured = true;
        for step in self.collectives.iter_mut().filter(|step| uses_device(step.op)) {
            step.is_captured = true;
        }
        for op in &mut self.announcements {
            op.announces = op.announces.map(Signature::captured);
        }
    }

    /// Groups consecutive collectives that each map to a single call of the vendor library.
    fn group_collectives(&mut self, rank: &Rank) {
        let mut is_next_direct = false;
        for step in self.collectives.iter_mut().rev().filter(|step| step.uses_stream()) {
            let is_direct =
                step.route == Route::Direct && rank.intra().is_some_and(|it| it.can_group(step.op));
            step.is_grouped = is_direct && is_next_direct;
            is_next_direct = is_direct;
        }
    }

    fn announce_messages(&mut self, rank: &Rank) -> Result<()> {
        let is_remote = |op: &&Op| op.peer.is_some_and(|peer| rank.is_remote(peer));
        let remote = self.library_messages.iter().map(|&(op, _)| op).filter(is_remote);
        self.announcements.extend(remote.map(announcement));
        if self.announcements.len() <= MAX_TOKENS {
            return Ok(());
        }
        Err(ErrorDetail::Usage(format!(
            "a group can give a vendor's library at most {MAX_TOKENS} messages between hosts"
        ))
        .into())
    }

    /// Rejects a batch that a graph could not replay. `first` is its first call on the device.
    pub(crate) fn check_capturable(&self, first: &Op, rank: &Rank) -> Result<()> {
        let collectives = self.collectives.iter().filter(|step| step.route != Route::Direct);
        let mut staged = collectives.map(|step| step.op).chain(&self.staged_messages);
        let has_host_part = |op: &&Op| !uses_device(op) || op.peer.is_none();
        if let Some(op) = self.staged_messages.iter().find(has_host_part) {
            return Err(not_capturable(op, "its caller waits for it on the host", rank));
        }
        let device_state = rank.device_state()?;
        let (op, why) = match staged.find(|op| uses_device(op)) {
            _ if device_state.checker.blocks() => (first, "its caller checks its outcome"),
            Some(op) if op.kind.is_collective() && rank.layout.is_single_island() => {
                (op, "it is staged through the host")
            }
            // Another runtime may run stream waits and writes at once instead of capturing them.
            Some(op) if !device_state.replays.order.has_event_nodes() => {
                (op, "it is staged through the host, which only NVIDIA's runtime can replay")
            }
            Some(op) if !device_state.collectives.has_stream_waits() => {
                (op, "it is staged through the host, for which its caller waits")
            }
            _ if rank.library().is_some_and(|it| !it.comms.collectives.can_be_captured()) => {
                (first, "its library needs a stream that we can abort")
            }
            _ => return Ok(()),
        };
        Err(not_capturable(op, why, rank))
    }
}

#[cold]
pub(crate) fn not_capturable(op: &Op, why: &str, rank: &Rank) -> Error {
    let (call, path) = (op.describe(), &rank.layout.description);
    ErrorDetail::Usage(format!("{call} cannot be captured in a graph: {why} (the path is {path})"))
        .into()
}

impl Step<'_> {
    /// A rank with nothing to move must still end the library's group where its peers do.
    #[inline]
    pub(crate) fn uses_stream(&self) -> bool {
        uses_device(self.op) || self.route == Route::Direct
    }

    /// Tells the island's backend, if the call is its own, that this rank enqueues nothing for it.
    pub(crate) fn skip(&self, rank: &Rank) {
        if let Some(intra) = rank.intra().filter(|_| self.route == Route::Direct) {
            intra.skip(self.is_captured);
        }
    }

    /// Whether every rank's device runs it. A call with pairwise counts may leave some out.
    #[inline]
    pub(crate) fn is_on_all_devices(&self) -> bool {
        self.route == Route::Direct && !self.op.has_pairwise_counts()
    }

    /// What the ranks compare, if it [is on all devices](Self::is_on_all_devices).
    #[inline]
    pub(crate) fn signature(&self) -> Signature {
        let signature = self.marked(Signature::of(self.op).announced(true));
        if self.is_grouped { signature.grouped() } else { signature }
    }

    /// Adds to `signature` whether the call is captured, if the ranks must agree on that.
    #[inline]
    pub(crate) fn marked(&self, signature: Signature) -> Signature {
        if self.is_captured && self.route == Route::Direct {
            signature.captured()
        } else {
            signature
        }
    }
}

/// An empty message that the host backend carries alongside `op`. It lets an error name both calls
/// if they differ, and its receive detects a peer that has died.
fn announcement(op: &Op) -> Op {
    let (announces, timeout) = (Some(message_signature(op)), op.timeout.clone());
    Op { kind: op.kind, peer: op.peer, announces, timeout, ..Op::barrier() }
}

/// What the two ends of a message through the library compare.
pub(crate) fn message_signature(op: &Op) -> Signature {
    Signature::of(op).announced(true)
}

/// The peer's rank in the vendor library, if that library carries the message. It carries those
/// that stay within the island and have tag 0.
pub(crate) fn library_position(op: &Op, batch: &[Op], rank: &Rank) -> Result<Option<usize>> {
    let is_eligible = |op: &Op| !op.kind.is_collective() && op.tag == 0 && uses_device(op);
    let Some(library) = rank.library().filter(|_| is_eligible(op)) else {
        return Ok(None);
    };
    let Some(peer) = op.peer else {
        let problem =
            "is 0, which on these devices goes to a library that cannot receive from any rank";
        return Err(ErrorDetail::argument("tag", problem));
    };
    // A library delivers a message to its own sender only if both ends are in one group.
    let own = |kind| {
        batch.iter().filter(|it| it.kind == kind && it.peer == op.peer && is_eligible(it)).count()
    };
    let is_possible = peer != rank.number() || own(OpKind::Send) == own(OpKind::Recv);
    Ok(library.members.binary_search(&peer).ok().filter(|_| is_possible))
}
